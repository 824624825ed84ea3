"""Every policy obeys CPUs, memory, tiers, reservations, drains and shared cards."""

import random
from collections import Counter
from dataclasses import replace
from itertools import groupby

import pytest
from users_policies import OwnQueue, Scanning

from elastic.clusters import ClusterSpec, Limit, Outage, Partition, Pool, Qos, Reservation
from elastic.sched import PolicyChoice, replay
from elastic.sched.policies import BUILT_IN
from elastic.traces import trace_from_columns

POLICIES = [*BUILT_IN, OwnQueue, Scanning]
HOST = {"cpus_per_node": 32, "memory_gb_per_node": 256}
TIERS = Partition("own", 2), Partition("spare", 1, "cancel")


def nodes(count, **rules):
    return ClusterSpec((Pool("all", 4 * count, 4, **HOST),), **rules)


def run(policy, spec, profiles, **columns):
    trace = trace_from_columns(**{"elastic": ["false"] * len(columns["gpus"])} | columns)
    choice = PolicyChoice.of("slurm:batch_sched_delay_s=0" if policy == "slurm" else policy)
    return replay(trace, choice, cluster=spec, restart_delay_s=0, profiles=profiles).jobs


def near(times_s):
    """Some policies decide only once a round, and Slurm once a second."""
    return pytest.approx(times_s, abs=400)


@pytest.mark.parametrize("policy", POLICIES)
class TestByHand:
    @pytest.mark.parametrize("hog", [{"cpus": [32, 1]}, {"memory_gb": [250, 10]}])
    def test_a_job_strands_the_gpus_beside_it(self, policy, hog, toy_profiles):
        jobs = {"submit_time": [0, 1000], "duration": [9000, 1000], "gpus": [1, 1]}
        assert run(policy, nodes(1), toy_profiles, **jobs, **hog).start_time == near([0, 9000])
        assert run(policy, nodes(2), toy_profiles, **jobs, **hog).start_time == near([0, 1000])

    def test_a_job_with_no_gpu_holds_its_cpus(self, policy, toy_profiles):
        jobs = {"submit_time": [0, 1000], "duration": [9000, 1000], "gpus": [0, 1]}
        spec = ClusterSpec((Pool("all", 4, 4, partitions=("gpu",), **HOST),))
        found = run(policy, spec, toy_profiles, **jobs, cpus=[30, 4], partition=["gpu", "gpu"])
        assert found.start_time[1] == near(9000)
        found = run(policy, spec, toy_profiles, **jobs, cpus=[30, 4], partition=["cpu", "gpu"])
        assert found.start_time[1] == near(1000)

    def test_a_higher_tier_cancels_only_what_it_needs(self, policy, toy_profiles):
        jobs = {"submit_time": [0, 1000, 2000], "duration": [9000, 9000, 1000], "gpus": [2, 2, 2]}
        partitions = ["spare", "spare", "own"]
        found = run(policy, nodes(1, partitions=TIERS), toy_profiles, **jobs, partition=partitions)
        assert found.status.tolist() == ["completed", "preempted", "completed"]
        assert found.finish_time == near([9000, 2000, 3000])

    def test_a_requeued_job_starts_again_from_nothing(self, policy, toy_profiles):
        spec = nodes(1, qos=(Qos("high", ("low",)), Qos("low", preempt="requeue")))
        jobs = {"submit_time": [0, 2000], "duration": [9000, 1000], "gpus": [4, 4]}
        found = run(policy, spec, toy_profiles, **jobs, qos=["low", "high"])
        assert found.finish_time == pytest.approx([12000, 3000], abs=800)
        assert found.restarts.tolist() == [1, 0]

    def test_a_higher_tier_goes_first_where_it_may_not_preempt(self, policy, toy_profiles):
        spec = nodes(1, partitions=(Partition("own", 2),))
        jobs = {"submit_time": [0, 1000, 2000], "duration": [5000, 1000, 3000], "gpus": [4, 4, 4]}
        found = run(policy, spec, toy_profiles, **jobs, partition=["spare", "spare", "own"])
        assert found.start_time == pytest.approx([0, 8000, 5000], abs=800)

    def test_a_reservation_is_for_those_who_name_it(self, policy, toy_profiles):
        spec = nodes(1, reservations=(Reservation(5000, 9000, (0,), name="course"),))
        jobs = {"submit_time": [0, 0, 0], "duration": [1000] * 3, "gpus": [1, 1, 1]}
        named = {"time_limit": [2000, 6000, 2000], "reservation": [None, None, "Course"]}
        found = run(policy, spec, toy_profiles, **jobs, **named)
        assert found.start_time == near([0, 9000, 5000])

    def test_a_drained_node_finishes_its_jobs_and_starts_none(self, policy, toy_profiles):
        spec = nodes(1, drains=(Outage(1000, 9000, (0,)),))
        jobs = {"submit_time": [0, 2000], "duration": [5000, 1000], "gpus": [1, 1]}
        found = run(policy, spec, toy_profiles, **jobs)
        assert found.finish_time == near([5000, 10000])

    def test_slices_share_a_card_and_its_hours(self, policy, toy_profiles):
        jobs = {"submit_time": [0] * 3, "duration": [3600] * 3, "gpus": [1] * 3}
        found = run(policy, ClusterSpec.uniform(1, 1), toy_profiles, **jobs, card_share=[0.5] * 3)
        assert found.gpu_seconds == pytest.approx([1800] * 3)
        assert sorted(found.start_time) == near([0, 0, 3600])


POOLS = (
    Pool("public", 12, 4, partitions=("gpu", "spare"), **HOST),
    Pool("lab", 8, 4, partitions=("own", "spare"), **HOST),
)
COURSE, DRAIN = Reservation(3000, 6000, (0, 1), name="course"), Outage(1000, 7000, (3,))
SITE = ClusterSpec(
    POOLS,
    outages=(Outage(8000, 8500, (2,)),),
    partitions=(Partition("gpu", 2), *TIERS),
    qos=(Qos("high", ("low",)), Qos("low", preempt="requeue")),
    reservations=(COURSE,),
    drains=(DRAIN,),
)
SITES = [SITE, replace(SITE, limits=(Limit({"user": ("*",)}, 8),)), nodes(5)]


def crowd(seed, count=70):
    draw = random.Random(seed)
    gpus = [draw.choice([1, 1, 1, 2, 3, 4, 8]) for _ in range(count)]
    partition = [draw.choice(["gpu", "own", "spare"]) for _ in gpus]
    return trace_from_columns(
        submit_time=[draw.randrange(9000) for _ in gpus],
        duration=[draw.randint(10, 1500) for _ in gpus],
        time_limit=[draw.choice([None, 1500, 3000]) for _ in gpus],
        gpus=gpus,
        nodes=[draw.choice([None, -(-n // 4)]) for n in gpus],
        cpus=[n * draw.choice([1, 8, 24 if n == 1 else 4]) for n in gpus],
        memory_gb=[n * draw.choice([8, 64, 200 if n == 1 else 32]) for n in gpus],
        profile=[draw.choice(["linear", "chatty", "noisy"]) for _ in gpus],
        elastic=[draw.choice(["true", "false"]) for _ in gpus],
        user=[draw.choice("abcd") for _ in gpus],
        partition=partition,
        qos=[draw.choice(["high", "low", None]) for _ in gpus],
        reservation=["course" if p == "gpu" and draw.random() < 0.2 else None for p in partition],
    )


def check_nodes_hold(trace, held):
    """No node has more taken than it has. An elastic job's CPUs and memory go with its GPUs."""
    for amounts, most in (trace.gpus, 4), (trace.cpus, 32), (trace.memory_gb, 256):
        used = Counter()
        for row, placement in held.items():
            used.update({node: n * amounts[row] / trace.gpus[row] for node, n in placement})
        assert max(used.values(), default=0) <= most + 1e-6


def check_closures(trace, held, moved, now_s):
    for row, placement in held.items():
        own = {node for node, _ in placement}
        if COURSE.start_s <= now_s < COURSE.end_s and not trace.reservation[row]:
            assert own.isdisjoint(COURSE.nodes)
        if row in moved and trace.reservation[row] and now_s < COURSE.end_s:
            assert COURSE.start_s <= now_s
            assert own <= set(COURSE.nodes)
        if row in moved and DRAIN.start_s <= now_s < DRAIN.end_s:
            assert own.isdisjoint(DRAIN.nodes)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("policy", POLICIES)
def test_no_rule_is_broken_and_every_job_ends(policy, seed, toy_profiles):
    trace, spec, log = crowd(seed), SITES[seed % len(SITES)], []
    setting = {"cluster": spec, "profiles": toy_profiles, "on_decision": log.append}
    found = replay(trace, PolicyChoice.of(policy), **setting)
    assert found.metrics.completed + found.metrics.preempted == len(trace)
    cancelled = (found.jobs.status == "preempted").nonzero()[0]
    assert {trace.partition[row] for row in cancelled} <= {"spare"}

    held = {}
    for now_s, decisions in groupby(log, key=lambda one: one.time):
        after = {int(one.job_id) - 1: one.placement for one in decisions}
        moved = {row for row, placement in after.items() if placement != held.get(row)}
        held = {
            row: placement
            for row, placement in (held | after).items()
            if placement and found.jobs.finish_time[row] > now_s + 1e-5
        }
        check_nodes_hold(trace, held)
        if spec.reservations:
            check_closures(trace, held, moved, now_s)
