"""What must hold for every trace, checked from the decision log and not the engine's own books."""

import math
from collections import Counter, defaultdict
from itertools import groupby

import numpy as np
import pytest
import simpy
from hypothesis import given, settings
from hypothesis import strategies as st

from elastic.profiles import ProfileStore
from elastic.sched import replay
from elastic.sched.placement import FreeGpus
from elastic.sched.policies import BUILT_IN, policy_class
from elastic.traces import trace_from_columns


@st.composite
def jobs(draw):
    gpus = draw(st.integers(1, 9))
    batch = gpus * draw(st.sampled_from([10, 25, 100, 150]))
    return {
        "submit_time": draw(st.integers(0, 40)) * 50,
        "samples": draw(st.sampled_from([0, 500, 40_000, 300_000, 2_000_000])),
        "gpus": gpus,
        "batch": batch,
        "min_gpus": draw(st.none() | st.integers(1, gpus)),
        "max_gpus": draw(st.none() | st.integers(gpus, 12)),
        "min_batch": draw(st.sampled_from([None, batch // 2])),
        "max_batch": draw(st.sampled_from([None, batch * 4])),
        "profile": draw(st.sampled_from(["linear", "chatty"])),
    }


clusters = st.fixed_dictionaries(
    {
        "gpus": st.integers(1, 14),
        "gpus_per_node": st.sampled_from([1, 4, 8]),
        "restart_delay_s": st.sampled_from([0, 30]),
        "interval_s": st.sampled_from([0, 60]),
        "admission": st.sampled_from(["queue", "drop"]),
    }
)


def run(rows, policy, cluster, profiles):
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    trace = trace_from_columns(job_id=range(len(rows)), **columns)
    log = []
    return replay(trace, policy, profiles=profiles, on_decision=log.append, **cluster), log


def check_no_node_is_overbooked(log, finish_s, cluster):
    held = {}
    for time_s, decisions in groupby(log, key=lambda decision: decision.time):
        held = {job: at for job, at in held.items() if finish_s[int(job)] > time_s}
        held |= {decision.job_id: decision.placement for decision in decisions}
        used = Counter()
        for job, placement in held.items():
            used.update(dict(placement) if finish_s[int(job)] > time_s else {})
        for node, count in used.items():
            size = cluster["gpus_per_node"]
            assert 0 < count <= min(size, cluster["gpus"] - node * size)


def check_work_and_ranges(row, decisions, finish_s, gpu_seconds, profile, delay_s):
    samples = held_s = 0.0
    placement, resume_s = (), math.inf
    ends_s = [decision.time for decision in decisions[1:]] + [finish_s]
    for decision, end_s in zip(decisions, ends_s, strict=True):
        assert row["submit_time"] <= decision.time <= end_s
        assert decision.reason
        if decision.placement != placement:
            placement, resume_s = decision.placement, decision.time + delay_s
        if gpus := sum(count for _, count in placement):
            assert (row["min_gpus"] or 1) <= gpus <= (row["max_gpus"] or gpus)
            batch = decision.batch
            assert (row["min_batch"] or row["batch"]) <= batch <= (row["max_batch"] or row["batch"])
            assert decision.local_batch <= 100
            assert decision.local_batch >= 25 or (gpus, batch) == (row["gpus"], row["batch"])
            rate = profile.throughput(gpus, len(placement), batch)
            samples += rate * max(0, end_s - max(resume_s, decision.time))
            held_s += gpus * (end_s - decision.time)
    assert samples == pytest.approx(row["samples"], rel=1e-6, abs=1e-2)
    assert held_s == pytest.approx(gpu_seconds)


@pytest.mark.parametrize("policy", BUILT_IN)
@settings(max_examples=30)
@given(rows=st.lists(jobs(), min_size=1, max_size=12), cluster=clusters)
def test_the_rules_hold(policy, rows, cluster, toy_profiles):
    outcome, log = run(rows, policy, cluster, toy_profiles)
    results, metrics = outcome.jobs, outcome.metrics

    statuses = Counter(results.status.tolist())
    assert statuses.total() == metrics.jobs == len(rows)
    assert statuses == Counter(
        completed=metrics.completed, dropped=metrics.dropped, skipped=metrics.skipped
    )
    assert metrics.skipped == sum(row["gpus"] > cluster["gpus"] for row in rows)
    assert cluster["admission"] == "drop" or not metrics.dropped

    times_s = [decision.time for decision in log]
    assert times_s == sorted(times_s)
    assert not cluster["interval_s"] or all(time_s % 60 == 0 for time_s in times_s)
    check_no_node_is_overbooked(log, results.finish_time, cluster)

    by_job = defaultdict(list)
    for decision in log:
        by_job[int(decision.job_id)].append(decision)
    assert sorted(by_job) == np.flatnonzero(results.status == "completed").tolist()
    store = ProfileStore(toy_profiles)
    for at, decisions in by_job.items():
        check_work_and_ranges(
            *(rows[at], decisions, results.finish_time[at], results.gpu_seconds[at]),
            *(store.load(rows[at]["profile"]), cluster["restart_delay_s"]),
        )

    again, log_again = run(rows, policy, cluster, toy_profiles)
    assert (again.summary(), log_again) == (outcome.summary(), log)


@pytest.mark.parametrize("seed", range(3))
def test_fifo_agrees_with_an_independent_simpy_replay(seed):
    random = np.random.default_rng(seed)
    submit_s = np.sort(random.integers(0, 20_000, 400)).tolist()
    duration_s = random.integers(0, 900, 400).tolist()
    gpus = random.choice([1, 2, 4, 8, 16], 400).tolist()

    clock, finish_s = simpy.Environment(), [None] * 400
    pool = simpy.Container(clock, 48, init=48)

    def job(at):
        yield clock.timeout(submit_s[at])
        yield pool.get(gpus[at])
        yield clock.timeout(duration_s[at])
        yield pool.put(gpus[at])
        finish_s[at] = clock.now

    for at in range(400):
        clock.process(job(at))
    clock.run()

    trace = trace_from_columns(submit_time=submit_s, duration=duration_s, gpus=gpus)
    assert replay(trace, "fifo", gpus=48, restart_delay_s=0).jobs.finish_time.tolist() == finish_s


@given(st.lists(st.integers(-5, 12).filter(bool), max_size=40))
def test_a_packed_placement_uses_the_fewest_nodes(moves):
    nodes, held = FreeGpus([4, 4, 4, 4, 4, 2]), []
    for move in moves:
        if move < 0 and held:
            nodes.release(held.pop(move % len(held)))
        elif 0 < move <= nodes.total:
            fewest = np.searchsorted(np.cumsum(sorted(nodes.by_node, reverse=True)), move) + 1
            held.append(nodes.take_packed(move))
            assert (len(held[-1]), sum(count for _, count in held[-1])) == (fewest, move)
            assert min(nodes.by_node) >= 0


@pytest.mark.parametrize("policy", ["greedy", "greedy-srpt"])
@pytest.mark.parametrize("seed", range(4))
def test_greedy_leaves_no_gpu_idle_while_a_job_that_fits_waits(policy, seed, toy_profiles):
    class Watched(policy_class(policy)):
        def schedule(self, cluster):
            super().schedule(cluster)
            waiting = (job for job in cluster.jobs if not job.gpus)
            assert not [job for job in waiting if job.request.min_gpus <= cluster.free_gpus]

    random = np.random.default_rng(seed)
    gpus = random.choice([1, 2, 6, 8], 150)
    trace = trace_from_columns(
        submit_time=random.integers(0, 20_000, 150).tolist(),
        duration=random.lognormal(6.5, 1.5, 150).tolist(),
        gpus=gpus.tolist(),
        min_gpus=np.where(random.random(150) < 0.7, gpus, 1).tolist(),
        profile=random.choice(["linear", "chatty"], 150).tolist(),
    )
    outcome = replay(trace, Watched(), gpus=13, gpus_per_node=4, profiles=toy_profiles)
    assert outcome.metrics.completed == 150
