"""A replay that fails costs an audit only what that replay would have shown."""

import os
from pathlib import Path

import made_up_site
import pytest

from elastic.compare import runner
from elastic.sched.policies import policy_class


@pytest.fixture
def audit(elastic, write):
    log, cluster = write("jobs.txt", made_up_site.export(80)), made_up_site.cluster_file()
    arguments = "audit", log, "--cluster", write("cluster.toml", cluster), "--journal", "journal"
    return lambda *more, workers=1: elastic(*arguments, "--workers", workers, *more)


def broken(self, cluster):
    raise AttributeError("no curve")


def test_the_other_changes_stand_and_the_failure_is_named_and_not_kept(audit, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(policy_class("slurm-elastic"), "schedule", broken)
        partial, said = audit("--json").json, audit("--report", "page.html").out
    (failure,) = partial["failed_replays"]
    assert failure["what"].endswith("lend them idle GPUs")
    assert failure["error"] == "AttributeError: no curve"
    assert "AttributeError: no curve" in said.partition("\n\n")[0]
    assert "AttributeError: no curve" in Path("page.html").read_text()

    whole = audit("--json").json
    assert whole["failed_replays"] == []
    assert partial["changes"] == [one for one in whole["changes"] if one["kind"] != "elastic"]
    assert len(whole["changes"]) == len(partial["changes"]) + 1


def test_with_no_baseline_the_counted_parts_are_still_shown(audit, monkeypatch):
    counted = audit("--json", "--no-changes").json
    monkeypatch.setattr(policy_class("slurm"), "schedule", broken)
    found = audit("--json").json
    assert [one["what"] for one in found["failed_replays"]] == ["Today's cluster"]
    assert found | {"failed_replays": [], "doubts": counted["doubts"]} == counted
    assert "Why jobs waited" in audit().out


def test_a_worker_that_dies_is_named_too(audit, monkeypatch):
    monkeypatch.setattr(runner, "_run_or_error", lambda inputs, run: os._exit(9))
    found = audit("--json", workers=2).json
    assert "A worker process died" in found["failed_replays"][0]["error"]
    assert found["wait_shares"]
