"""A policy cannot break the rules, or see what it should not."""

import copy
import gc
import types

import pytest

from elastic.profiles.noise import NoiseTable
from elastic.sched import Policy, PolicyError, replay
from elastic.sched.sim.engine import Engine
from elastic.sched.sim.truth import TrueThroughput, TruthTable
from elastic.traces import Trace, trace_from_columns


@pytest.fixture
def play(toy_profiles):
    def play_round(schedule, profile="linear", truth=None, **attributes):
        trace = trace_from_columns(
            submit_time=[0, 0],
            duration=[4321.5, 10],
            gpus=[4, 4],
            min_gpus=[2, 2],
            profile=[profile] * 2,
        )
        policy = type("Mine", (Policy,), {"schedule": staticmethod(schedule), **attributes})()
        return replay(trace, policy, gpus=6, gpus_per_node=4, profiles=toy_profiles, truth=truth)

    return play_round


def one_at_a_time(cluster):
    for job in list(cluster.jobs)[:1]:
        cluster.run(job, 4, reason="alone")


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (4, 4, "2 are free"),
        ({0: 3}, {0: 2}, "2 GPUs on node 0"),
        ({1: 3}, 2, "3 GPUs on node 1"),
        ({2: 2}, 2, "no such node"),
        ({-1: 2}, 2, "no such node"),
        ({0: 4, 1: -1}, 2, "-1 GPUs on node 1"),
        (1, 2, "cannot run batch 400 on 1 GPUs"),
        (0, 2, "on 0 GPUs"),
        (2.0, 2, "must be ints"),
    ],
)
def test_overbooking_and_leaving_a_range_are_refused(play, first, second, message):
    def schedule(cluster):
        for job, gpus in zip(cluster.jobs, (first, second), strict=True):
            cluster.run(job, gpus, reason="too much")

    with pytest.raises(PolicyError, match=message):
        play(schedule)


def test_a_fixed_batch_cannot_change(play):
    with pytest.raises(PolicyError, match="cannot run batch 200"):
        play(lambda cluster: cluster.run(cluster.arrived[0], 4, 200, reason="smaller"))


def test_a_finished_job_cannot_run_again(play):
    def schedule(cluster):
        cluster.run((cluster.departed or cluster.arrived)[0], 4, reason="again")

    with pytest.raises(PolicyError, match="has finished"):
        play(schedule)


def test_a_policy_that_never_starts_a_job_is_told_so(play):
    with pytest.raises(PolicyError, match="2 jobs waiting on an idle cluster"):
        play(lambda cluster: None)
    with pytest.raises(PolicyError, match="2 jobs waiting on an idle cluster"):
        play(lambda cluster: cluster.wake_at(cluster.now_s + 60))


def test_a_job_is_read_only(play):
    with pytest.raises(AttributeError):
        play(lambda cluster: setattr(cluster.arrived[0], "gpus", 4))


def test_a_policy_may_try_its_moves_on_a_copy(play):
    def schedule(cluster):
        one_at_a_time(twin := copy.deepcopy(cluster))
        assert twin.free_gpus == cluster.free_gpus - (4 if cluster.jobs else 0)
        for job, copied in zip(cluster.jobs, twin.jobs, strict=True):
            assert twin.remaining_s(copied) == cluster.remaining_s(job)
        one_at_a_time(cluster)

    assert play(schedule, knows_lengths=True).metrics.completed == 2


def test_remaining_work_is_only_for_a_policy_that_declares_it(play):
    seen = []

    def schedule(cluster):
        seen.extend(cluster.remaining_samples(job) for job in cluster.arrived)
        one_at_a_time(cluster)

    with pytest.raises(PolicyError, match="knows_lengths"):
        play(schedule)
    outcome = play(schedule, knows_lengths=True)
    assert seen == pytest.approx([4321.5 * 400, 10 * 400])
    assert "exact remaining work" in outcome.assumptions[-1]


def test_no_reference_leads_from_the_cluster_to_a_length_or_the_truth(play, write):
    write("truth/noisy.csv", "gpus,local_batch,step_time\n1,100,1\n4,100,1\n")
    reached = {}

    def schedule(cluster):
        one_at_a_time(cluster)
        todo = [cluster]
        while todo:
            thing = todo.pop()
            if id(thing) not in reached and not isinstance(thing, type | types.ModuleType):
                reached[id(thing)] = thing
                todo += gc.get_referents(thing)

    play(schedule, profile="noisy", truth="truth")
    hidden = Engine | TrueThroughput | Trace | TruthTable | NoiseTable
    assert len(reached) > 100
    assert not [thing for thing in reached.values() if isinstance(thing, hidden)]
    assert 4321.5 not in [thing for thing in reached.values() if isinstance(thing, float)]
