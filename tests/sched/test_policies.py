"""Each policy's own rule, on cases worked by hand."""

import sys
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from elastic.common.errors import InputError
from elastic.profiles import ProfileStore
from elastic.sched import replay
from elastic.sched.placement import FreeGpus
from elastic.sched.policies.dp import knapsack
from elastic.sched.policies.greedy.life_table import LifeTable, bin_of
from elastic.sched.policies.greedy.parameters import GreedyParameters
from elastic.traces import trace_from_columns


@pytest.fixture
def run(toy_profiles):
    def run_replay(policy, columns, profile="linear", **options):
        columns = {"profile": [profile] * len(columns["gpus"])} | columns
        options = {"gpus": 4, "gpus_per_node": 4, "restart_delay_s": 0} | options
        log = []
        trace = trace_from_columns(**columns)
        return replay(trace, policy, profiles=toy_profiles, on_decision=log.append, **options), log

    return run_replay


def held(log, time_s):
    now = {d.job_id: sum(count for _, count in d.placement) for d in log if d.time <= time_s}
    return [count for _, count in sorted(now.items())]


def test_backfill_starts_only_what_cannot_delay_the_first_in_the_queue(run):
    # Job 2 has a reservation at t=100, which leaves one GPU spare. Job 3 takes that one; job 4
    # would need another; job 5 ends in time.
    trace = {
        "submit_time": [0, 1, 2, 3, 4],
        "duration": [100, 50, 500, 500, 96],
        "gpus": [2, 3, 1, 1, 1],
    }
    outcome, _ = run("backfill", trace)
    assert outcome.jobs.start_time.tolist() == [0, 100, 2, 150, 4]


def test_backfill_counts_the_restart_delay(run):
    trace = {"submit_time": [0, 1, 2], "duration": [100, 50, 99], "gpus": [2, 4, 2]}
    outcome, _ = run("backfill", trace, restart_delay_s=10)
    assert outcome.jobs.start_time.tolist() == [0, 110, 170]


def test_tiresias_demotes_after_sixteen_gpu_hours_and_lets_small_jobs_pass(run):
    trace = {"submit_time": [0, 10, 20], "duration": [20_000, 100, 50], "gpus": [4, 4, 1]}
    outcome, log = run("tiresias", trace, gpus=5)
    assert outcome.jobs.start_time.tolist() == [0, 4 * 3600, 20]
    assert outcome.jobs.finish_time[0] == pytest.approx(20_100)
    assert held(log, 4 * 3600)[:2] == [0, 4]


def test_tiresias_places_on_the_emptiest_nodes(run):
    _, log = run("tiresias", {"submit_time": [0, 0], "duration": [9, 9], "gpus": [1, 1]}, gpus=8)
    assert [d.placement for d in log] == [((0, 1),), ((1, 1),)]


def test_optimus_gives_each_gpu_to_the_job_whose_time_falls_most(run):
    # A second GPU saves 2000 s or 500 s. The long job's third saves 667 s, and its fourth 333 s.
    trace = {"submit_time": [0, 0], "duration": [1000, 250], "gpus": [4, 4], "batch": [400, 400]}
    assert held(run("optimus", trace, gpus=4)[1], 0) == [3, 1]
    assert held(run("optimus", trace, gpus=5)[1], 0) == [3, 2]


def test_dp_may_change_the_batch_and_its_baseline_may_not(run):
    job = {"submit_time": [0], "samples": [32_000], "gpus": [1], "batch": [100], "max_batch": [400]}
    elastic, fixed = (run(policy, job, "chatty") for policy in ("dp", "dp-fixed-batch"))
    assert (elastic[1][0].batch, elastic[0].metrics.avg_jct_s) == (400, pytest.approx(100))
    assert (fixed[1][0].batch, fixed[0].metrics.avg_jct_s) == (100, pytest.approx(160))


def test_dp_admits_in_order_while_every_job_can_have_its_minimum(run):
    trace = {"submit_time": [0] * 3, "duration": [9] * 3, "gpus": [3, 2, 1], "min_gpus": [3, 2, 1]}
    assert run("dp", trace)[0].jobs.start_time[1:].min() > 0
    dropped = run("dp", trace, admission="drop")[0].jobs.status
    assert dropped.tolist() == ["completed", "dropped", "completed"]


@settings(max_examples=40)
@given(
    jobs=st.lists(
        st.tuples(
            st.sampled_from(["linear", "chatty"]),
            st.integers(1, 2),
            st.sampled_from([50, 200, 400]),
        ),
        min_size=1,
        max_size=4,
    ),
    gpus=st.integers(8, 10),
)
def test_dp_equals_brute_force(jobs, gpus, toy_profiles):
    names, least, batches = zip(*jobs, strict=True)
    zeros = [0] * len(jobs)
    trace = trace_from_columns(
        submit_time=zeros,
        duration=[9] * len(jobs),
        gpus=least,
        min_gpus=least,
        batch=batches,
        profile=names,
    )
    log = []
    replay(trace, "dp", gpus=gpus, gpus_per_node=4, profiles=toy_profiles, on_decision=log.append)

    factors = []
    for name, fewest, batch in jobs:
        profile = ProfileStore(toy_profiles).load(name)
        counts = np.array([n for n in range(fewest, gpus + 1) if -(-batch // n) >= 25])
        rates = profile.throughput(counts, -(-counts // 4), batch) / profile.throughput(1, 1, batch)
        factors.append(dict(zip(counts.tolist(), rates.tolist(), strict=True)))

    def total(counts):
        return sum(table[count] for table, count in zip(factors, counts, strict=True))

    best = max(total(counts) for counts in product(*factors) if sum(counts) <= gpus)
    assert total(held(log, 0)) == pytest.approx(best)


def test_greedy_decides_the_same_whatever_a_jobs_length(run):
    def first_decisions(duration_s):
        trace = {
            "submit_time": [0, 100, 700],
            "duration": [duration_s, 9e4, 9e4],
            "gpus": [4, 4, 4],
        }
        return [d for d in run("greedy", trace, gpus=8)[1] if d.time < 2000]

    assert first_decisions(5e3) == first_decisions(5e6)


def test_greedy_srpt_favours_the_job_with_less_left(run):
    trace = {"submit_time": [0, 0], "duration": [1e6, 2000], "gpus": [4, 4]}
    assert held(run("greedy-srpt", trace, gpus=6)[1], 0)[-1] >= 4


def test_a_restart_is_weighed_against_the_time_left(run):
    # The second job holds half the cluster until t=600. The first could then double its speed.
    def restarts(duration_s):
        trace = {"submit_time": [0, 0], "duration": [duration_s, 400], "gpus": [2, 2]}
        trace |= {"min_gpus": [2, 2], "max_gpus": [4, 2]}
        return run("greedy-srpt", trace, restart_delay_s=200)[0].jobs.restarts[0]

    assert (restarts(430), restarts(40_000)) == (0, 1)


def test_greedy_does_not_starve_a_long_job_under_endless_short_ones(run):
    count = 3000
    trace = {
        "submit_time": [0, *(1000 + 1000 * n for n in range(count))],
        "duration": [20_000, *[1500] * count],
        "gpus": [1] * (count + 1),
        "max_gpus": [1] * (count + 1),
    }
    for policy in ("greedy", "greedy-srpt"):
        assert run(policy, trace, gpus=1)[0].jobs.finish_time[0] < 1000 * count


def test_greedy_follows_the_noise_table_without_a_restart(run):
    job = {"submit_time": [0], "samples": [4e6], "gpus": [4], "min_gpus": [4], "min_batch": [100]}
    _, log = run("greedy", job | {"max_batch": [400]}, "chatty-noisy")
    assert len({d.placement for d in log}) == 1
    assert log[0].batch < log[-1].batch


def test_a_life_table_learns_where_jobs_end():
    table = LifeTable(GreedyParameters(priority_exponent=0.45))
    untaught_s = table.work_left_s(bin_of(900))
    for _ in range(20):
        table.advance(0, bin_of(10_000))
        table.end(bin_of(10_000))
    assert table.work_left_s(bin_of(900)) == pytest.approx(9100, rel=0.2)
    assert untaught_s < 5000
    assert table.work_left_s(bin_of(9000)) < 2500


@given(st.lists(st.tuples(st.integers(1, 10), st.integers(1, 5)), max_size=12))
def test_a_spread_placement_is_found_whenever_there_is_one(wishes):
    nodes = FreeGpus([4, 4, 4, 4, 4, 2])
    for gpus, count in wishes:
        most = sorted(filter(None, nodes.by_node), reverse=True)[:count]
        assert nodes.can_spread(gpus, count) == (len(most) == count <= gpus <= sum(most))
        if nodes.can_spread(gpus, count):
            free = nodes.total
            taken = dict(nodes.take_spread(gpus, count))
            assert (len(taken), sum(taken.values()), nodes.total) == (count, gpus, free - gpus)
            assert min(taken.values()) > 0 <= min(nodes.by_node)


def test_slowdown_and_deadlines(run):
    trace = {"submit_time": [0, 0, 0], "duration": [100, 20, 1], "gpus": [4, 4, 4]}
    metrics = run("fifo", trace | {"deadline": [100, 119, None]})[0].metrics
    # Completion times are 100, 120 and 121 s. A job under 10 s counts as 10 s long.
    assert (metrics.p50_slowdown, metrics.max_slowdown, metrics.worst_job) == (6, 12.1, "3")
    assert (metrics.deadlines, metrics.deadlines_met) == (2, 1)


def test_a_users_policy_loads_from_the_current_folder(elastic, write, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    write(
        "one_each.py",
        "from elastic.sched import Policy\n"
        "class OneEach(Policy):\n"
        "    def schedule(self, cluster):\n"
        "        for job in cluster.arrived:\n"
        "            cluster.run(job, 1, reason='mine')\n",
    )
    command = "replay", write("t.csv", "submit_time,duration,gpus\n0,9,1\n0,9,1\n"), "--policy"
    assert elastic(*command, "one_each:OneEach", "--json").json["completed"] == 2
    assert elastic(*command, "one_each:OneEach", "--gpus", 1).refused("0 are free")
    assert elastic(*command, "one_each:Policy").refused("no class Policy")
    assert elastic(*command, "absent:OneEach").refused("No module named 'absent'")


def test_dp_refuses_a_table_that_would_not_fit_in_memory():
    wide = np.arange(10_000), np.sqrt(np.arange(10_000))
    assert knapsack([wide] * 2, 20_000) == [9999, 9999]
    with pytest.raises(InputError, match="cannot share 15,000 GPUs"):
        knapsack([wide] * 2, 15_000)
