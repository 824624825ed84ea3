"""The manual's links lead somewhere, its examples run, and it lists the public names."""

import importlib
import inspect
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
PUBLIC = [
    "elastic",
    *(
        f"elastic.{m}"
        for m in (
            "estimate",
            "profiler",
            "profiles",
            "fit",
            "traces",
            "sched",
            "clusters",
            "compare",
            "audit",
            "bench",
            "bench.env",
            "live",
            "sizing",
            "report.html",
        )
    ),
]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([\w-]*)\)", page.read_text()):
        text = (page.parent / file if file else page).read_text(errors="replace")
        headings = {
            re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
            for title in re.findall(r"^#+ (.+)", text, re.M)
        }
        assert not anchor or anchor in headings, f"{file}#{anchor}"


@each_page
def test_examples_run(page, elastic, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    shutil.copytree(ROOT / "examples", "examples")
    # Profiling takes minutes and has tests of its own, so a table stands in for its result.
    Path("profiles").mkdir()
    shutil.copy("examples/timings.csv", "profiles/resnet50-food101.measurements.csv")
    for line in "".join(blocks(page, "sh")).splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] == ["elastic"] and words[1] != "profile":
            result = elastic(*words[1:])
            assert result.status == 0, f"{line}: {result.err}"
    for code in blocks(page, "python"):
        exec(code, {})


@pytest.mark.parametrize(
    ("page", "file"),
    [
        ("policies.md", "smallest_first.py"),
        ("agents.md", "backlog_agent.py"),
        ("own-models.md", "my_model.py"),
    ],
)
def test_an_example_is_shown_as_it_is(page, file):
    assert blocks(ROOT / "docs" / page, "python") == [(ROOT / "examples" / file).read_text()]


@pytest.mark.parametrize("module", PUBLIC)
def test_every_public_name_is_listed(module):
    page = (ROOT / "docs" / "python.md").read_text()
    assert [
        name for name in importlib.import_module(module).__all__ if f"`{name}`" not in page
    ] == []


@pytest.mark.parametrize("module", PUBLIC)
def test_every_public_class_and_function_is_explained(module):
    module, unexplained = importlib.import_module(module), []
    for name in module.__all__:
        thing = getattr(module, name)
        if inspect.isclass(thing) or inspect.isfunction(thing):
            text = thing.__doc__ or ""
            if not text or text.startswith(f"{name}("):  # which dataclasses make up
                unexplained.append(name)
        if inspect.isfunction(thing):
            arguments = inspect.signature(thing).parameters
            unexplained += [f"{name}({one})" for one in arguments if one not in text]
    assert unexplained == []
