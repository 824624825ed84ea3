"""Choosing among types of GPU. `eager` is five times as fast on `new`, and `level` no faster."""

import pytest
from pinned import cases
from toys import measurements, toy_rows

from elastic.clusters import ClusterSpec, Limit, Pool
from elastic.fit import fit
from elastic.profiles import ProfileStore
from elastic.sched import replay
from elastic.traces import trace_from_columns

SPEC = ClusterSpec((Pool("old", 4, 4, "old", ("old",)), Pool("new", 4, 4, "new", ("new",))))
OLD, NEW = 0, 1  # their nodes


@pytest.fixture(scope="module")
def typed(tmp_path_factory):
    store = ProfileStore(tmp_path_factory.mktemp("typed"))
    for name, speed in {"eager.old": 1, "eager.new": 5, "level.old": 1, "level.new": 1.3}.items():
        rows = [(*row[:3], row[3] / speed, 0.0) for row in toy_rows(0, 0) if row[1] == 1]
        store.save(fit(measurements(rows, name)))
    return store


def run(store, jobs, policy="greedy", cluster=SPEC, columns=None, **setting):
    """A job is its profile, its submission, and its seconds on four old GPUs."""
    profile, submit_s, time_s = zip(*jobs, strict=True)
    trace = trace_from_columns(
        job_id=range(len(jobs)),
        profile=profile,
        submit_time=submit_s,
        samples=[400 * one for one in time_s],
        **{"gpus": [4] * len(jobs), "batch": [400] * len(jobs)} | (columns or {}),
    )
    log = []
    found = replay(
        trace, policy, cluster=cluster, profiles=store, on_decision=log.append, **setting
    )
    nodes = [
        [one.placement[0][0] for one in log if one.job_id == str(job) and one.placement]
        for job in range(len(jobs))
    ]
    return found, nodes


@pytest.mark.parametrize("policy", ["greedy", "greedy-srpt"])
def test_the_job_that_gains_most_gets_the_fast_type(typed, policy):
    found, _ = run(typed, [("level", 0, 20_000), ("eager", 100, 20_000)], policy)
    level_s, eager_s = found.jobs.finish_time
    assert eager_s < 100 + 1.3 * 4000
    assert level_s < 20_000


@pytest.mark.parametrize(("delay_s", "moves"), [(30, True), (50_000, False)])
def test_a_job_moves_to_a_faster_type_only_if_that_repays_the_restart(typed, delay_s, moves):
    columns = {
        "partition": ["new", None],
        "elastic": ["false", "true"],
        "restart_delay": [0, delay_s],
    }
    jobs = [("eager", 0, 5 * (delay_s + 1000)), ("eager", 10, 10_000)]
    _, nodes = run(typed, jobs, "greedy-srpt", columns=columns)
    assert nodes == [[NEW], [OLD, NEW] if moves else [OLD]]


@pytest.mark.parametrize("policy", ["greedy", "gavel"])
def test_partitions_and_limits_bind(typed, policy):
    spec = ClusterSpec(SPEC.pools, limits=(Limit({"account": ("bio",)}, 2),))
    columns = {"partition": ["old", None], "account": ["nlp", "bio"], "gpus": [4, 2]}
    found, nodes = run(typed, [("eager", 0, 1000)] * 2, policy, spec, columns, restart_delay_s=0)
    assert nodes == [[OLD], [NEW]]
    assert found.jobs.finish_time == pytest.approx([1000, 400])


def test_gavel_shares_the_fast_type_between_like_jobs(typed):
    found, _ = run(typed, [("eager", 0, 30_000)] * 2, "gavel", restart_delay_s=0)
    assert found.jobs.finish_time == pytest.approx([10_000] * 2, rel=0.03)


@pytest.mark.parametrize("policy", ["greedy", "gavel", "fifo", "slurm"])
def test_the_truth_does_not_steer_the_choice_of_type(typed, write, policy):
    for name, step_s in (("eager.old", 0.01), ("eager.new", 10)):
        write(f"truth/{name}.csv", f"gpus,nodes,local_batch,step_time\n4,1,100,{step_s}\n")
    assert run(typed, [("eager", 0, 100)], policy, truth="truth")[1] == [[NEW]]


def test_greedy_moves_a_small_job_so_that_a_large_one_has_one_node(toy_profiles):
    gpus = [1, 3, 3, 1, 4]
    trace = trace_from_columns(
        job_id="abcde",
        submit_time=[0, 1, 2, 3, 500],
        samples=[10**6, 10**4, 10**4, 10**6, 10**6],
        gpus=gpus,
        min_gpus=gpus,
        max_gpus=gpus,
        profile=["chatty"] * 5,
    )
    log = []
    replay(trace, gpus=8, gpus_per_node=4, profiles=toy_profiles, on_decision=log.append)
    moved, started = [one for one in log if one.time == 500]
    assert "fewer nodes" in moved.reason
    assert (started.job_id, len(started.placement)) == ("e", 1)


def test_a_reason_describes_the_change_that_is_logged(toy_profiles):
    trace, options = cases()["whole site"]
    log, held, checked = [], {}, 0
    replay(trace, profiles=toy_profiles, on_decision=log.append, **options)
    for one in log:
        before, gpus = held.get(one.job_id, 0), sum(dict(one.placement).values())
        held[one.job_id], verb = gpus, one.reason.split()[0]
        is_true = {"starts": not before, "grows": 0 < before < gpus, "shrinks": gpus < before}
        assert is_true.get(verb, True), one
        checked += verb in is_true
    assert checked > 100
