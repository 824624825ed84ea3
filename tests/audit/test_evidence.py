"""An audit advises only what its evidence bears."""

import io
from dataclasses import replace

import made_up_site
import pandas as pd
import pytest

from elastic.audit import audit
from elastic.clusters import ClusterSpec, Limit, Pool
from elastic.common.errors import InputError
from elastic.compare import Execution
from elastic.report.audit.answer import answer
from elastic.report.audit.predicted import about_ranking, about_retiring
from elastic.report.audit.tables import causes_grid, print_audit
from elastic.report.html import write_audit_report
from elastic.traces import read_trace, trace_from_columns

HOUR = 3600
BUSY, QUIET = Pool("busy", 8, 8, "a100", ("busy",)), Pool("quiet", 24, 8, "h100", ("quiet",))


def audited(trace, **options):
    return audit(trace, buy_gpus=[8], execution=Execution(workers=1), **options)


def box(found):
    return " ".join(answer(found))


def shown(found, capsys, folder):
    print_audit(found)
    write_audit_report(found, folder / "page.html")
    return capsys.readouterr().out, (folder / "page.html").read_text()


def pairs(**changed):
    """Every ten hours two jobs come, and the second waits an hour for the first."""
    columns = {
        "submit_time": [at // 2 * 10 * HOUR for at in range(12)],
        "wait_time": [0, HOUR] * 6,
        "duration": [HOUR] * 12,
        "gpus": [8] * 12,
        "partition": ["busy"] * 12,
        "gpu_type": ["a100"] * 12,
        "time_limit": [24 * HOUR] * 12,
    }
    return {name: cells for name, cells in (columns | changed).items() if cells}


def full_beside_idle(quiet_waits=False):
    other = pairs(partition=["quiet"] * 12, gpu_type=["h100"] * 12)
    other["submit_time"] = [5 * HOUR + at for at in other["submit_time"]]
    own = slice(None) if quiet_waits else slice(1)
    return trace_from_columns(**{k: cells + other[k][own] for k, cells in pairs().items()})


def site_without(write, *fields):
    jobs = pd.read_csv(io.StringIO(made_up_site.export(300)), sep="|", dtype=str)
    return read_trace(
        write("cut.txt", jobs.drop(columns=list(fields)).to_csv(sep="|", index=False))
    )


def test_nodes_are_retired_only_on_a_replay_that_was_checked():
    checked = audited(trace_from_columns(**pairs(wait_time=[0] * 12)), gpus=64)
    assert "48 GPUs could be retired" in box(checked)
    unchecked = audited(trace_from_columns(**pairs(wait_time=None)), gpus=64)
    assert unchecked.retirements == []
    assert "could not be checked" in about_retiring(unchecked)[0]


def test_inferred_holds_open_the_answer_and_retire_nothing():
    trace = trace_from_columns(**pairs(wait_time=[HOUR] * 12))
    found = audited(trace, gpus=64, holds="inferred")
    assert (found.baseline_check.matches, found.retirements) == (True, [])
    assert answer(found)[1].startswith("Caution: The replay takes 100% of the logged wait")
    assert "No gain can be predicted" in answer(found)[1]
    assert "matches" not in about_ranking(found)[0]


def test_unseen_gpus_are_not_put_where_jobs_queued():
    found = audited(full_beside_idle(), gpus=32)
    assert [pool["nodes"] for pool in found.cluster["pools"]] == [1, 3]
    assert (found.wait_shares["idle_elsewhere"], found.baseline_check.matches) == (1, True)
    assert "which pools have the rest is a guess" in box(found)
    assert found.retirements == []


def test_no_cause_rests_on_a_guess_of_where_gpus_are():
    found = audited(full_beside_idle(quiet_waits=True), gpus=32)
    assert found.wait_shares["idle_elsewhere"] == 1
    assert "in other pools than was guessed" in found.baseline_check.cause


def test_a_tie_goes_to_the_cheaper_change_and_no_retirement_stands_beside_it():
    found = audited(full_beside_idle(), cluster=ClusterSpec((BUSY, QUIET)))
    assert [(one.kind, one.avg_wait_s) for one in found.changes[:2]] == [
        ("overflow", 0),
        ("gpus", 0),
    ]
    assert box(found).startswith("Let the jobs of busy overflow")
    assert found.retirements
    assert "retired" not in box(found)


def test_an_inferred_limit_is_marked_wherever_it_is_named(write):
    found = audited(site_without(write))
    marked = "8 GPUs for account genomics (inferred)"
    assert box(found).count(marked) == 2
    assert any(marked in row[0] for row in causes_grid(found).rows)
    assert "check that it exists" in found.changes[0].caveat
    given = audited(site_without(write), cluster=write("c.toml", made_up_site.cluster_file()))
    assert "inferred" not in box(given)


def test_a_replay_that_misses_gives_no_line_for_slurm(capsys, tmp_path):
    trace = trace_from_columns(**pairs(wait_time=[0, 9 * HOUR] * 6, account=["bio"] * 12))
    spec = ClusterSpec((replace(BUSY, gpus=16),), (), (Limit({"account": ("bio",)}, 8),))
    found = audited(trace, cluster=spec)
    assert found.baseline_check.matches is False
    assert any(one.gain > 0.5 and one.setting for one in found.changes)
    assert not any(one.is_clear for one in found.changes)
    assert not any("sacctmgr modify" in text for text in shown(found, capsys, tmp_path))


def test_only_worthwhile_changes_get_a_line_for_slurm(capsys, tmp_path):
    found = audited(full_beside_idle(), cluster=ClusterSpec((BUSY, QUIET)))
    for text in shown(found, capsys, tmp_path):
        assert ("sbatch --partition" in text, "MaxTime" in text) == (True, False)
    (capped,) = (one for one in found.changes if "MaxTime" in (one.setting or ""))
    assert "100% of the log's jobs asked for more" in capped.caveat


def test_a_size_that_the_log_shows_is_not_blamed():
    log = full_beside_idle(quiet_waits=True)
    found = audited(replace(log, logged_wait_s=3 * log.logged_wait_s))
    assert found.baseline_check.cause.startswith("For 67% of their wait, enough GPUs stood idle")
    assert "add Eligible, Account and QOS to" in found.baseline_check.cause
    assert "--gpus" not in box(found)


@pytest.mark.parametrize(
    "changed",
    [{}, {"duration": [HOUR] * 11 + [900 * HOUR]}, {"wait_time": [0] * 11 + [None]}],
    ids=["short", "one outlasts the log", "one has no start"],
)
def test_the_periods_hold_every_gpu_hour(changed):
    found = audit(trace_from_columns(**pairs(**changed)), tries_changes=False)
    assert sum(one.gpu_hours for one in found.over_time) == pytest.approx(found.gpu_hours)


def test_a_price_may_name_a_partition():
    for trace in (full_beside_idle(), trace_from_columns(**pairs())):
        found = audit(trace, prices={"Busy": 1.5}, tries_changes=False)
        assert found.cluster["pools"][0]["price"] == 1.5
    said = box(audited(full_beside_idle(), prices={"busy": 1}))
    assert "for $5,840 a month. " in said
    shared = trace_from_columns(**pairs(partition=["long", "short"] * 6))
    spec = ClusterSpec((replace(BUSY, partitions=("long", "short")),))
    with pytest.raises(InputError, match="long and short share the GPUs"):
        audit(shared, cluster=spec, prices={"long": 1, "short": 2}, tries_changes=False)


def test_starts_are_derived_from_ends(write):
    whole, derived = site_without(write), site_without(write, "Start")
    assert derived.logged_wait_s.tolist() == whole.logged_wait_s.tolist()
    assert "Each job's start is taken to be End less Elapsed." in derived.assumptions
