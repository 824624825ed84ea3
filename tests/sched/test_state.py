"""Whatever happens to a cluster, no GPU is given twice, and every job that can run ends."""

import math
from collections import Counter
from functools import partial

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from released_policies import OwnQueue, Scanning

from elastic.sched import Cluster, Job, Policy, PolicyError, Request, Scaling
from elastic.sched.beliefs import Throughputs
from elastic.sched.limits import Limits
from elastic.sched.policies import BUILT_IN, policy_class
from elastic.sched.spec import ClusterSpec
from elastic.sched.state import ClusterState

SPEC = ClusterSpec.uniform(10, 4)
picks = st.integers(0, 99)


class PowerLaw:
    def __init__(self, exponent):
        self.exponent = exponent

    def throughput(self, gpus, nodes, batch):
        return 100.0 * gpus**self.exponent / nodes**0.2 * batch**0.1


def belief(limits, exponent=0.8):
    return Scaling(Throughputs(limits, PowerLaw(exponent), SPEC.gpus_per_node))


def new_job(key, now_s=0.0, gpus=2, is_elastic=False):
    least, most = (1, 10) if is_elastic else (gpus, gpus)
    request = Request("toy", gpus, 100, least, most, 100, 400 if is_elastic else 100)
    return Job(key, str(key), "", now_s, None, request, belief(Limits(request, (1, 100))), 30.0)


class Driver(RuleBasedStateMachine):
    """Any number of things may happen between two rounds."""

    def __init__(self, kind):
        super().__init__()
        self.policy, self.jobs, self.now_s, self.lost = kind(), [], 0.0, set()

    @initialize(admission=st.sampled_from(["queue", "queue", "drop"]))
    def begin(self, admission):
        self.state = ClusterState(SPEC, admission=admission, hears_events=self.policy.hears_events)
        self.cluster = Cluster(
            state=self.state,
            restart_delay_s=30,
            interval_s=0,
            work_left=lambda job: (1e5 * (1 + job.key % 3), 1000.0 * (1 + job.key % 3)),
        )

    def live(self):
        return [job for job in self.jobs if not job.ending]

    def running(self):
        return [job for job in self.jobs if job.gpus]

    @rule(sizes=st.lists(st.integers(1, 10), min_size=1, max_size=3), how=st.integers(0, 7))
    def submit(self, sizes, how):
        for gpus in sizes:
            self.jobs.append(new_job(len(self.jobs), self.now_s, gpus, is_elastic=how % 2))
            self.state.submit(self.jobs[-1], is_eligible=how < 6)

    @precondition(lambda self: self.state.held)
    @rule(pick=picks)
    def make_eligible(self, pick):
        self.state.make_eligible(_one(list(self.state.held), pick))

    @precondition(lambda self: self.live())
    @rule(pick=picks)
    def cancel(self, pick):
        self.state.end(_one(self.live(), pick), self.now_s, "cancelled")

    @precondition(lambda self: self.running())
    @rule(pick=picks, ending=st.sampled_from(["finished", "failed"]))
    def finish_or_fail(self, pick, ending):
        self.state.end(_one(self.running(), pick), self.now_s, ending)

    @precondition(lambda self: self.running())
    @rule(pick=picks)
    def evict(self, pick):
        self.state.evict(_one(self.running(), pick), self.now_s)

    @precondition(lambda self: self.live())
    @rule(pick=picks, exponent=st.sampled_from([0.0, 0.5, 1.0]))
    def correct_speeds(self, pick, exponent):
        job = _one(self.live(), pick)
        self.state.rescale(job, belief(job.limits, exponent))

    @rule(node=st.integers(0, 2))
    def lose_or_regain_a_node(self, node):
        if node in self.lost:
            self.state.restore_node(node)
        else:
            self.state.lose_node(node, self.now_s)
        self.lost ^= {node}

    @rule(later_s=st.sampled_from([0, 10, 5000, 200_000]))
    def round(self, later_s):
        self.now_s += later_s
        changes = self.state.round(self.now_s, partial(self.policy.schedule, self.cluster))
        assert not any(job.ending for job, *_ in changes)

    @invariant()
    def no_gpu_is_given_twice(self):
        sizes = [size * (node not in self.lost) for node, size in enumerate(SPEC.node_sizes())]
        used = sum((Counter(dict(job.placement)) for job in self.jobs), Counter())
        assert [size - used[node] for node, size in enumerate(sizes)] == self.cluster.free_by_node()
        assert (min(self.cluster.free_by_node()) >= 0, self.cluster.gpus) == (True, sum(sizes))
        for job in self.running():
            assert job.gpus == sum(dict(job.placement).values())
            assert (job.ending, job in self.cluster.jobs) == (None, True)
            assert job.limits.allows(job.gpus, job.batch)

    def teardown(self):
        if not hasattr(self, "state"):
            return
        for job in list(self.state.held):
            self.state.make_eligible(job)
        self.drain()
        assert not [job for job in self.live() if job.request.gpus <= self.cluster.gpus]
        for node in list(self.lost):
            self.lose_or_regain_a_node(node)
        self.drain()
        assert not self.live()

    def drain(self):
        while True:
            self.round(1)
            self.no_gpu_is_given_twice()
            if self.running():
                self.finish_or_fail(0, "finished")
            elif self.state.wake_s > self.now_s:
                return


def _one(jobs, pick):
    return jobs[pick % len(jobs)]


@pytest.mark.parametrize("kind", [*map(policy_class, BUILT_IN), OwnQueue, Scanning])
def test_every_policy_bears_every_event(kind):
    run_state_machine_as_test(
        lambda: Driver(kind), settings=settings(max_examples=60, stateful_step_count=40)
    )


class Listener(Policy):
    hears_events = True
    KINDS = "submitted", "arrived", "departed", "evicted", "rescaled", "nodes_lost", "nodes_joined"

    def schedule(self, cluster):
        heard = {kind: list(getattr(cluster, kind)) for kind in self.KINDS}
        self.heard = {kind: things for kind, things in heard.items() if things}
        for job in cluster.arrived:
            cluster.run(job, job.request.gpus, reason="at once")


def test_what_a_policy_hears():
    state, policy = ClusterState(SPEC, hears_events=True), Listener()
    cluster = Cluster(state=state, restart_delay_s=0, interval_s=0, work_left=None)
    a, b, brief = (new_job(key, gpus=4) for key in range(3))

    def heard(now_s):
        state.round(now_s, partial(policy.schedule, cluster))
        return policy.heard

    state.submit(a)
    state.submit(b, is_eligible=False)
    state.submit(brief)
    state.end(brief, 0, "cancelled")
    assert (heard(0), list(cluster.held)) == ({"submitted": [a, b], "arrived": [a]}, [b])
    with pytest.raises(PolicyError, match="not eligible"):
        cluster.run(b, 4, reason="too soon")
    state.make_eligible(b)
    state.lose_node(0, 5)
    state.rescale(a, belief(a.limits, 0.5))
    assert heard(10) == {"arrived": [b], "evicted": [a], "rescaled": [a], "nodes_lost": [0]}
    state.restore_node(0)
    assert (state.end(a, 20, "cancelled"), state.end(b, 20, "failed")) == (4 * 5, 4 * 10)
    assert heard(20) == {"departed": [a, b], "nodes_joined": [0]}
    assert (a.ending, b.ending, state.wake_s) == ("cancelled", "failed", math.inf)
