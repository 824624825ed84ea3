"""The `slurm` policy, on cases worked by hand and against the real thing."""

from pathlib import Path

import numpy as np
import pytest
from real_slurm import exported, replayed, run_busy_site, run_jobs, waits_by_partition

from elastic.clusters import ClusterSpec, Outage, Partition, Pool
from elastic.sched import replay
from elastic.traces import read_trace, trace_from_columns

WAITS = Path(__file__).parent / "waits"
PACED = "slurm:batch_sched_delay_s=3"


@pytest.mark.parametrize("log", sorted(WAITS.glob("*.txt")), ids=lambda path: path.stem)
def test_a_worked_log_replays_to_its_logged_starts(log):
    trace, file = read_trace(log), log.with_suffix(".toml")
    where = {"cluster": file} if file.exists() else {"gpus": 16 if log.stem == "fragment" else 8}
    found = replay(trace, "slurm", restart_delay_s=0, **where)
    assert (found.jobs.start_time - trace.submit_time).tolist() == trace.logged_wait_s.tolist()
    assert found.logged_wait_s == found.metrics.avg_queue_s


def test_holds_are_counted_and_can_be_left_out():
    trace = read_trace(WAITS / "eligible.txt")
    assert (replay(trace, "slurm").gpus, replay(trace, "slurm").held_share) == (8, 1)
    free = replay(trace, "slurm", gpus=48, holds="none")
    assert (free.metrics.avg_queue_s, free.held_share) == (0, 0)
    assert replay(trace, "greedy", gpus=48, holds="logged").metrics.avg_queue_s == 18_000


def starts(policy="slurm", cluster=None, **columns):
    where = {"cluster": cluster} if cluster else {"gpus": 8}
    found = replay(trace_from_columns(**columns), policy, restart_delay_s=0, **where)
    return found.jobs.start_time.tolist()


QUEUE = {"submit_time": [0, 100, 200], "duration": [9000, 900, 600], "gpus": [4, 6, 2]}


@pytest.mark.parametrize(
    ("policy", "columns", "third_start_s"),
    [
        ("slurm", {}, 200),
        ("slurm:backfill=false", {}, 9000),
        # It would run beside the second job, but that one reserves its whole node.
        ("slurm", {"time_limit": [None, None, 20_000]}, 200),
        ("slurm", {"time_limit": [None, None, 20_000], "nodes": [1] * 3}, 9000),
        ("slurm:bf_window_s=1h", {"time_limit": [None, None, 20_000], "nodes": [1] * 3}, 200),
        ("slurm:bf_max_job_test=1", {}, 9000),
    ],
)
def test_backfilling(policy, columns, third_start_s):
    assert starts(policy, **QUEUE, **columns) == [0, 9000, third_start_s]


@pytest.mark.parametrize(
    ("policy", "order"),
    [
        ("slurm", [0, 1000, 2000]),
        ("slurm:priority_weight_fairshare=1000:priority_weight_age=10", [0, 2000, 1000]),
        ("slurm:priority_weight_job_size=10", [0, 2000, 1000]),
        ("slurm:priority_weight_job_size=10:priority_favor_small=true", [0, 1000, 2000]),
    ],
)
def test_priority(policy, order):
    jobs = {"submit_time": [0, 1, 2], "duration": [1000] * 3, "gpus": [8, 7, 8]}
    assert starts(policy, **jobs, account=["heavy", "heavy", "light"]) == order


def test_passes_are_no_closer_than_the_delay():
    jobs = {"submit_time": [0, 1, 2, 9], "duration": [100] * 4, "gpus": [1] * 4}
    # A pass that was waited for runs a millisecond early.
    assert starts(f"{PACED}:backfill=false", **jobs) == [0, 2.999, 2.999, 9]


@pytest.mark.parametrize(("first_s", "second_start_s"), [(100, 100.999), (2, 2.999), (3, 5.998)])
def test_a_pass_misses_a_job_that_ends_in_its_own_second(first_s, second_start_s):
    # The second job's arrival brings a pass at t=3.
    jobs = {"submit_time": [0, 1], "duration": [first_s, 10], "gpus": [8, 8]}
    assert starts(PACED, **jobs) == pytest.approx([0, second_start_s], abs=1e-9)
    assert starts(**jobs) == [0, first_s]


def test_backfill_keeps_its_beat_where_passes_are_spaced():
    jobs = {"submit_time": [0, 10, 100], "duration": [1000, 100, 10], "gpus": [4, 8, 4]}
    assert (starts(PACED, **jobs)[2], starts(**jobs)[2]) == (120, 100)


def test_no_job_starts_whose_limit_reaches_into_an_outage():
    spec = ClusterSpec((Pool("all", 8, 8),), (Outage(1000, 2000, (0,)),))
    jobs = {"submit_time": [0, 0], "duration": [500] * 2, "gpus": [1, 1]}
    assert starts(cluster=spec, **jobs, time_limit=[1001, 1000]) == [2000, 0]


def test_an_inferred_hold_ends_at_the_last_chance_that_the_job_passed_up():
    # The second job could have run for its 100 s until t=900, and then not before t=3000.
    jobs = {"submit_time": [0, 0, 1000], "duration": [10, 100, 2000], "gpus": [1, 8, 8]}
    trace = trace_from_columns(**jobs, wait_time=[0, 3000, 0])
    found = replay(trace, "slurm", gpus=8, holds="inferred", restart_delay_s=0)
    assert (found.jobs.start_time[1], found.held_share) == (900, 0.3)


@pytest.mark.slow
def test_against_a_real_slurm(tmp_path):
    run_jobs(tmp_path, 30, gap_s=1, longest_s=20, cycle_s=2)
    spec, logged_s, simulated_s, off_s = replayed(tmp_path)
    assert [(pool.name, pool.gpus) for pool in spec.pools] == [("big", 12), ("small", 8)]
    assert (list(map(str, spec.limits)), spec.slurm["bf_interval_s"]) == (
        ["4 GPUs for account bio"],
        2,
    )
    assert logged_s > 5
    assert simulated_s == pytest.approx(logged_s, rel=0.35)
    assert np.median(off_s) <= 10


@pytest.mark.slow
def test_against_a_real_slurm_with_few_cpus_and_a_scavenger(tmp_path):
    run_busy_site(tmp_path, 36, gap_s=0.5, longest_s=12, cycle_s=2)
    trace, spec = exported(tmp_path)
    assert (spec.pools[0].cpus_per_node, spec.partitions) == (
        32,
        (Partition("scavenger", 0, "cancel"),),
    )
    assert [(one.name, one.nodes) for one in spec.reservations] == [("course", (3,))]
    assert {one.slurm_limit for one in spec.limits} == {"MaxJobs", "MaxJobsPerUser"}
    for logged_s, simulated_s in waits_by_partition(trace, spec).values():
        assert logged_s > 5
        assert simulated_s == pytest.approx(logged_s, rel=0.5)
