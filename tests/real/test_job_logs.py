"""Every command answers on every public job log, or refuses clearly, and counts as pandas does."""

import gzip
from pathlib import Path

import pytest
from public_files import files, name_of
from public_logs import known

from elastic.sched.policies import BUILT_IN

pytestmark = pytest.mark.real
each_log = pytest.mark.parametrize("log", files("traces/**/*", "waits/**/*"), ids=name_of)

# The most lines of a log that each command is given.
AUDITED_LINES, COMPARED_LINES, REPLAYED_LINES = 22_000, 600, 500
LINES_FOR_SLOW_POLICIES = {
    **dict.fromkeys(("deadline", "gavel", "makespan", "optimus"), 80),
    **dict.fromkeys(("dp", "dp-fixed-batch"), 12),  # seconds a round, on 93,312 processors
}
KEEPS_REQUESTS = ("fifo", "backfill", "slurm")
RESTART_S = 30


def first_lines(log, count):
    content = gzip.decompress(log.read_bytes()) if log.suffix == ".gz" else log.read_bytes()
    lines = content.splitlines(keepends=True)
    count += sum(line.startswith((b";", b"#")) for line in lines[:200])  # the header's
    if len(lines) <= count or log.suffix == ".json":
        return log
    (part := Path(log.name.removesuffix(".gz"))).write_bytes(b"".join(lines[:count]))
    return part


@pytest.fixture
def answer(elastic, log):
    """Gives a command's JSON and the jobs that it should have found, or None for a refusal."""
    facts = known(log)

    def run(command, *options, lines=None):
        part = first_lines(log, lines) if lines else log
        result = elastic(command, part, *options, *(facts.options.split() if facts else ()))
        if facts is None:
            assert result.status == 0 or result.refused()
        elif facts.read is None:
            assert result.refused(log.name)
        elif "The dp policies cannot share" in result.err:
            assert result.refused("Use greedy")
        else:
            assert result.status == 0, result.err
            assert "--report" not in options or Path("page.html").stat().st_size > 10**6
            return (result.json if "--json" in options else result.out), facts.read(part)
        return None

    return run


def gpu_hours(jobs):
    return pytest.approx((jobs.gpus * jobs.run_s).sum() / 3600, rel=1e-9)


def check_waits(logged, jobs):
    waits_s = jobs.wait_s.dropna().clip(lower=0)
    if waits_s.empty:
        assert logged is None
    else:
        assert (logged["mean"], logged["max"]) == pytest.approx((waits_s.mean(), waits_s.max()))


@each_log
def test_inspect(answer):
    answer("inspect", lines=COMPARED_LINES)
    if found := answer("inspect", "--json"):
        found, jobs = found
        assert (found["usable"], found["gpu_hours"]) == (len(jobs), gpu_hours(jobs))
        assert found["duration_s"]["p50"] == pytest.approx(jobs.run_s.median())
        check_waits(found["logged_wait_s"], jobs)


@each_log
def test_a_log_that_needs_options_is_refused_or_read_without_them(elastic, log):
    result = elastic("inspect", first_lines(log, COMPARED_LINES))
    assert result.status == 0 or result.refused()


@each_log
def test_cluster(elastic, answer, log):
    facts = known(log)
    if facts and facts.read and facts.read(first_lines(log, REPLAYED_LINES)).wait_s.isna().all():
        result = elastic("cluster", log, *facts.options.split())
        assert result.status == 0 or result.refused("--")
    elif found := answer("cluster", "--out", "cluster.toml", lines=COMPARED_LINES):
        options = "--cluster", "cluster.toml", "--policy", "slurm", "--json"
        replayed, _ = answer("replay", *options, lines=COMPARED_LINES)
        assert replayed["completed"] == len(found[1])


@each_log
def test_audit(answer):
    answer("audit", "--no-changes", lines=COMPARED_LINES)
    if found := answer("audit", "--json", "--report", "page.html", lines=AUDITED_LINES):
        found, jobs = found
        assert found["failed_replays"] == []
        assert sum((found["wait_shares"] or {"none": 1}).values()) == pytest.approx(1)
        sizes = [one for one in found["groups"] if one["by"] == "size"]
        assert sum(one["jobs"] for one in sizes) == found["jobs"] - found["skipped"]
        # An audit also counts the jobs that never started, and leaves out hours beyond the window.
        is_clipped = any("export" in one for one in found["assumptions"])
        have_all_run = found["jobs"] - found["skipped"] == len(jobs)
        if have_all_run:
            check_waits(found["logged_wait_s"], jobs)
        for group in sizes:
            least, _, most = group["name"].partition("-")
            own = jobs[jobs.gpus.between(int(least), int(most or least))]
            assert group["jobs"] == len(own) if have_all_run else group["jobs"] >= len(own)
            if is_clipped:
                assert group["gpu_hours"] <= 1.000001 * gpu_hours(own).expected
            else:
                assert group["gpu_hours"] == gpu_hours(own)


@each_log
def test_compare(answer):
    if found := answer("compare", "--report", "page.html", lines=COMPARED_LINES):
        said, jobs = found
        assert f"Simulated: {len(jobs):,} job" in said


@each_log
@pytest.mark.parametrize("policy", BUILT_IN)
def test_replay(answer, policy):
    options = "--policy", policy, "--json", "--report", "page.html"
    lines = LINES_FOR_SLOW_POLICIES.get(policy, REPLAYED_LINES)
    if found := answer("replay", *options, lines=lines):
        found, jobs = found
        assert found["completed"] + found["declined"] == len(jobs)
        if policy in KEEPS_REQUESTS and not any("export" in one for one in found["assumptions"]):
            assert found["gpu_hours"] == gpu_hours(jobs.assign(run_s=jobs.run_s + RESTART_S))
