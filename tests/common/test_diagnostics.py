"""Diagnostics are data, the catalogue words every one, and the wording decides nothing."""

import ast
import json
import pickle
import re
import string
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

from elastic.common.diagnostics import (
    ASSUMPTION,
    MESSAGES,
    NOTICE,
    WARNING,
    Diagnostic,
    templates_of,
)
from elastic.sched import replay
from elastic.traces import trace_from_columns

PACKAGES = [path.stem for path in MESSAGES.glob("*.toml")]
CATALOGUE = {f"{p}.{name}": text for p in PACKAGES for name, text in templates_of(p).items()}


@pytest.fixture(scope="module")
def source_nodes():
    texts = (path.read_text() for path in MESSAGES.parents[1].rglob("*.py"))
    trees = (
        ast.parse(text) for text in texts if "common.diagnostics" in text or "Severity" in text
    )
    return [node for tree in trees for node in ast.walk(tree)]


def fields_of(template):
    for _, name, spec, _ in string.Formatter().parse(template):
        if name:
            yield name.partition("[")[0]
            yield from fields_of(spec)


def test_the_source_and_the_catalogue_have_the_same_codes(source_nodes):
    code = re.compile(rf"({'|'.join(PACKAGES)})\.[a-z_]+")
    texts = {str(node.value) for node in source_nodes if isinstance(node, ast.Constant)}
    assert set(filter(code.fullmatch, texts)) == set(CATALOGUE)


def test_each_template_is_given_its_figures(source_nodes):
    """For the calls that spell out both the code and the figures, which most do."""
    calls = [
        (call.args[0].value, {keyword.arg for keyword in call.keywords})
        for call in source_nodes
        if isinstance(call, ast.Call) and ast.unparse(call.func).endswith(("Diagnostic", ".note"))
        if isinstance(call.args[0], ast.Constant)
    ]
    assert len(calls) > 100
    for code, figures in calls:
        assert None in figures or set(fields_of(CATALOGUE[code])) == figures, code


def test_rewording_a_message_does_not_move_it(elastic, write, monkeypatch):
    notice, caution = "Some ids repeat.", "2 of the rows repeat a job_id, says the model."
    monkeypatch.setitem(templates_of("traces"), "repeated_ids", f"Caution: {notice}")
    monkeypatch.setitem(templates_of("traces"), "unknown_models", caution)
    log = write("log.csv", "job_id,submit_time,duration,gpus,model\na,0,500,2,x\na,9,500,4,x\n")
    shown = elastic("replay", log, "--gpus", 8, "--report", "page.html")
    assert (notice in shown.out, notice in shown.err) == (False, True)
    assert f"Caution: {caution}" in shown.out
    page = Path("page.html").read_text()
    assert re.findall(r"<p class=caution>(.*)</p>", page) == [f"Caution: {caution}"]
    assert f"<li>Caution: {notice}</li>" in page


@pytest.mark.parametrize(("lost_s", "severity"), [(1, NOTICE), (100, WARNING)])
def test_the_figures_decide_the_severity(lost_s, severity):
    trace = trace_from_columns(submit_time=[0, 0], duration=[1000, lost_s], gpus=[8, 16])
    found = {one.code: one.severity for one in replay(trace, "fifo", gpus=8).diagnostics}
    assert found["sim.lost_work"] == severity


def test_a_users_text_stays_text():
    name = "{jobs:count(job)} {0} )|("
    found = Diagnostic("audit.over_capacity", WARNING, peak=9, pool=name, gpus=8)
    assert f"at once, and {name} is taken to have 8." in str(found)


def test_a_diagnostic_survives_pickle_and_json_and_can_be_masked():
    inner = Diagnostic("traces.unknown_models", WARNING, jobs=np.int64(1), models=["ann's"])
    found = Diagnostic("common.only_for", ASSUMPTION, names=["a", "b"], diagnostic=inner)
    through_json = Diagnostic.from_dict(json.loads(json.dumps(asdict(found))))
    assert {found, through_json, pickle.loads(pickle.dumps(found))} == {found}
    masked = found.with_text(lambda text: text.replace("ann", "#1"))
    assert str(masked).startswith(
        "a, b: The model of 1 job has no profile, so one is assumed: #1's."
    )
