"""Whatever happens to a cluster, no GPU is given twice, and every job that can run ends."""

import math
import os
import random
from collections import Counter
from functools import partial

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from users_policies import OwnQueue, Scanning

from elastic.clusters.limits import ANY, Labels, Limit
from elastic.clusters.spec import ClusterSpec, Outage, Pool, Resources
from elastic.sched import Cluster, Job, Policy, PolicyError, Request, Scaling
from elastic.sched.constraints import JobConstraints, PoolSpeed
from elastic.sched.limits import Limits
from elastic.sched.policies import BUILT_IN, policy_class
from elastic.sched.policy import connect
from elastic.sched.state import ClusterState
from elastic.sched.throughput.model import ThroughputModel

SPEC = ClusterSpec.uniform(10, 4)
POOLS = Pool("old", 10, 4, partitions=("old",)), Pool("new", 8, 4, partitions=("new",))
LIMITS = Limit({"user": (ANY,)}, max_jobs=3), Limit({"account": ("lab",)}, max_gpus=12)
picks = st.integers(0, 99)


class PowerLaw:
    def __init__(self, exponent):
        self.exponent = exponent

    def throughput(self, gpus, nodes, batch):
        return 100.0 * gpus**self.exponent / nodes**0.2 * batch**0.1


def belief(limits, exponent=0.8):
    return Scaling(ThroughputModel(limits, PowerLaw(exponent), SPEC.gpus_per_node))


def first_belief(gpus, is_elastic, pool_gpus):
    least, most = (1, pool_gpus) if is_elastic else (gpus, gpus)
    request = Request("toy", gpus, 100, least, most, 100, 400 if is_elastic else 100)
    return belief(Limits(request, (1, 100)))


def new_job(key, now_s=0.0, gpus=2, is_elastic=False):
    scaling = first_belief(gpus, is_elastic, SPEC.gpus)
    return Job(key, str(key), "", now_s, None, scaling, 30.0)


def site_job(key, now_s, spec, draw):
    """As a site's log has them: most cannot be paused, and have a time limit and a node count."""
    places = draw.choice([(0,), (1,), (0, 1)]) if len(spec.pools) > 1 else (0,)
    gpus = draw.choice([1, 1, 2, 4, 6, 8])
    is_elastic = draw.random() < 0.3
    scalings = {at: first_belief(gpus, is_elastic, spec.pools[at].gpus) for at in places}
    partition = ",".join(spec.pools[at].name for at in places)
    labels = Labels(draw.choice("abcd"), draw.choice(["lab", "course"]), partition=partition)
    nodes = draw.choice([0, math.ceil(gpus / 4), min(gpus, 2)])
    constraints = JobConstraints(
        labels,
        speeds={at: PoolSpeed(scalings[at], 1.0) for at in places} if len(spec.pools) > 1 else None,
        nodes=nodes,
        time_limit_s=draw.choice([None, 4000.0, 300_000.0]),
        is_elastic=is_elastic,
        is_pausable=is_elastic,
        node_share=Resources(gpus).per_node(nodes) if nodes and not is_elastic else None,
    )
    scaling = scalings[places[0]]
    return Job(key, str(key), labels.user, now_s, None, scaling, 30.0, constraints)


@st.composite
def sites(draw):
    """Clusters with any of pools, limits and planned outages."""
    pools = POOLS[: draw(st.integers(1, 2))]
    nodes = sum(pool.nodes for pool in pools)
    outages = [
        Outage(start_s, start_s + 6000, tuple(range(draw(st.integers(1, nodes)))))
        for start_s in draw(st.sets(st.sampled_from([3000, 12_000, 250_000])))
    ]
    return ClusterSpec(pools, tuple(outages), LIMITS[: draw(st.integers(0, 2))])


def work_left(job):
    return 1e5 * (1 + job.key % 3), 1000.0 * (1 + job.key % 3)


class Driver(RuleBasedStateMachine):
    """Any number of things may happen between two rounds."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.jobs, self.now_s = kind, [], 0.0
        self.broken, self.lost = set(), set()

    def open(self, spec, admission):
        self.spec, self.state = spec, ClusterState(spec, admission=admission)
        self.schedule = connect(self.kind(), self.state, work_left, restart_delay_s=30)

    def nodes_of(self, job):
        """Numbered through the whole cluster."""
        first = self.spec.node_ranges()[job.pool].start
        return {first + node: gpus for node, gpus in job.placement}

    def live(self):
        return [job for job in self.jobs if not job.ending]

    def running(self):
        return [job for job in self.jobs if job.gpus]

    def update_nodes(self):
        """A node is out of service while it is broken, or in a planned outage."""
        down = set(self.broken)
        for outage in self.spec.outages:
            if outage.start_s <= self.now_s < outage.end_s:
                down.update(outage.nodes)
        for node in sorted(down - self.lost):
            self.state.lose_node(node, self.now_s)
        for node in sorted(self.lost - down):
            self.state.restore_node(node)
        self.lost = down

    @precondition(lambda self: self.state.queue.held)
    @rule(pick=picks)
    def make_eligible(self, pick):
        self.state.make_eligible(_one(list(self.state.queue.held), pick))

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
    def break_or_mend_a_node(self, node):
        self.broken ^= {node}
        self.update_nodes()

    @rule(later_s=st.sampled_from([0, 10, 5000, 200_000]))
    def round(self, later_s):
        """The start and the end of each outage on the way get a round too."""
        until_s = self.now_s + later_s
        edges_s = {time_s for one in self.spec.outages for time_s in (one.start_s, one.end_s)}
        for edge_s in sorted(edges_s):
            if self.now_s < edge_s < until_s:
                self.round_at(edge_s)
        self.round_at(until_s)

    def round_at(self, now_s):
        self.now_s = now_s
        self.update_nodes()
        before = {job: self.nodes_of(job) for job in self.running() if not job.is_pausable}
        changed = [change.job for change in self.state.run_round(self.now_s, self.schedule)]
        assert not any(job.ending for job in changed)
        assert {job: self.nodes_of(job) for job in before} == before
        for job in changed:
            if job.gpus and not job.is_pausable:
                self.check_rigid_start(job)

    def check_rigid_start(self, job):
        constraints, nodes = job.constraints, set(self.nodes_of(job))
        assert not constraints.node_share or len(nodes) == constraints.nodes
        for outage in self.spec.outages:
            if self.now_s < outage.start_s < self.now_s + (constraints.time_limit_s or 0):
                assert nodes.isdisjoint(outage.nodes)

    @invariant()
    def no_gpu_is_given_twice(self):
        sizes = [
            0 if node in self.lost else size for node, size in enumerate(self.spec.node_sizes())
        ]
        used = sum((Counter(self.nodes_of(job)) for job in self.running()), Counter())
        free = [gpus for pool in self.state.pools for gpus in pool.free.by_node]
        assert [size - used[node] for node, size in enumerate(sizes)] == free
        assert min(free) >= 0
        assert sum(pool.gpus for pool in self.state.pools) == sum(sizes)
        for job in self.running():
            assert job.gpus == sum(dict(job.placement).values())
            assert (job.ending, job in self.state.queue.jobs) == (None, True)
            assert job.limits.allows(job.gpus, job.batch)

    @invariant()
    def pools_and_limits_are_kept(self):
        running = self.running()
        for job in running:
            assert set(self.nodes_of(job)) <= set(self.spec.node_ranges()[job.pool])
            assert job.pool in job.constraints.pools
        if LIMITS[0] in self.spec.limits:
            assert max(Counter(job.user for job in running).values(), default=0) <= 3
        if LIMITS[1] in self.spec.limits:
            assert sum(job.gpus for job in running if job.constraints.labels.account == "lab") <= 12

    def teardown(self):
        if not hasattr(self, "state"):
            return
        for job in list(self.state.queue.held):
            self.state.make_eligible(job)
        self.drain()
        self.check_nothing_waits_for_a_broken_node()
        self.broken.clear()
        self.round(300_000)  # past the last outage
        self.drain()
        assert not self.live()

    def check_nothing_waits_for_a_broken_node(self):
        """Only where jobs may run anywhere can their size alone tell."""

    def drain(self):
        while True:
            self.round(1)
            self.no_gpu_is_given_twice()
            self.pools_and_limits_are_kept()
            if self.running():
                self.finish_or_fail(0, "finished")
            elif self.state.queue.wake_s > self.now_s:
                return


class UniformDriver(Driver):
    """One pool with no rules, whose jobs can all be paused."""

    @initialize(admission=st.sampled_from(["queue", "queue", "drop"]))
    def begin(self, admission):
        self.open(SPEC, admission)

    @rule(sizes=st.lists(st.integers(1, 10), min_size=1, max_size=3), how=st.integers(0, 7))
    def submit(self, sizes, how):
        for gpus in sizes:
            self.jobs.append(new_job(len(self.jobs), self.now_s, gpus, is_elastic=how % 2))
            self.state.submit(self.jobs[-1], is_eligible=how < 6)

    def check_nothing_waits_for_a_broken_node(self):
        assert not [job for job in self.live() if job.request.gpus <= self.state.pools[0].gpus]


class SiteDriver(Driver):
    """Crowds, holds, rigid jobs beside elastic ones, time limits, pools, limits and outages."""

    @initialize(spec=sites(), admission=st.sampled_from(["queue"] * 5 + ["drop"]), seed=picks)
    def begin(self, spec, admission, seed):
        self.open(spec, admission)
        self.submit(40, seed)

    @rule(count=st.sampled_from([1, 3, 25]), seed=picks)
    def submit(self, count, seed):
        draw = random.Random(seed)
        for _ in range(count):
            self.jobs.append(site_job(len(self.jobs), self.now_s, self.spec, draw))
            self.state.submit(self.jobs[-1], is_eligible=draw.random() < 0.8)


def _one(jobs, pick):
    return jobs[pick % len(jobs)]


KINDS = {name: policy_class(name) for name in BUILT_IN} | {"own": OwnQueue, "scanning": Scanning}
each_policy = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
# Shrinking a failure of these machines takes many minutes, and shows nothing until it ends.
unshrunk = partial(settings, phases=[Phase.generate])


@each_policy
def test_every_policy_bears_every_event(kind):
    run_state_machine_as_test(
        lambda: UniformDriver(kind), settings=unshrunk(max_examples=40, stateful_step_count=40)
    )


@each_policy
def test_every_policy_keeps_a_crowded_sites_rules(kind):
    examples = int(os.environ.get("FUZZ_ROUNDS", 20))
    run_state_machine_as_test(
        lambda: SiteDriver(kind), settings=unshrunk(max_examples=examples, stateful_step_count=30)
    )


class Listener(Policy):
    KINDS = "submitted", "arrived", "departed", "evicted", "rescaled", "nodes_lost", "nodes_joined"

    def schedule(self, cluster):
        heard = {kind: list(getattr(cluster, kind)) for kind in self.KINDS}
        self.heard = {kind: things for kind, things in heard.items() if things}
        for job in cluster.arrived:
            cluster.run(job, job.request.gpus, reason="at once")


def test_what_a_policy_hears():
    state, policy = ClusterState(SPEC), Listener()
    cluster = Cluster(state)
    a, b, brief = (new_job(key, gpus=4) for key in range(3))

    def heard(now_s):
        state.run_round(now_s, lambda: policy.schedule(cluster))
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
    assert (a.ending, b.ending, state.queue.wake_s) == ("cancelled", "failed", math.inf)
