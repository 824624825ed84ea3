"""The benchmark's rules and its five axes, worked by hand."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elastic.bench import Action, Agent, Episode, JobView, Moment, Terms, workload_named
from elastic.bench.agents.rules import Fixed
from elastic.bench.episode import EpisodeRecord
from elastic.bench.metrics import measure, oscillation, responsiveness
from elastic.bench.stages import StagedJob, TaskStage
from elastic.bench.workloads import CLASSES
from elastic.sched.policies import BUILT_IN, policy_class

TERMS = Terms(interval_s=10, provisioning_s=25, max_workers=16, price_per_worker_hour=3.6)


def job(*stages, submit_s=0, deadline_factor=2, **more):
    return StagedJob("j", submit_s, stages, [1.0] * len(stages), deadline_factor, **more)


class Script(Agent):
    def __init__(self, sizes):
        self.sizes = sizes

    def decide(self, seen):
        return Action.towards(self.sizes.get(seen.time_s, seen.size), seen, "as scripted")


def played(jobs, agent, terms=TERMS, **options):
    episode = Episode(jobs, terms, **options)
    return episode, episode.run_with(agent.decide)


def test_workers_arrive_late_and_are_billed_from_their_order():
    # It starts on 2 (400 s of work, due in 200 s). Two more come at 25 s, with 350 s of work left.
    terms = Terms(10, 25, 1, 16, 3.6, price_per_gb_hour=3.6, price_per_network_gb=0.5)
    episode, reward = played(
        [job(TaskStage(4, 400), shuffle_gb=2)], Script({0: 4}), terms, reward="cost"
    )
    assert (episode.finish_s, episode.record.capacity) == ([112.5], [(0, 2), (25, 4)])
    assert measure(episode, llm_cost=0.125, tokens=7)["cost"] == pytest.approx(
        {"compute": 0.45, "storage": 0.225, "network": 1, "llm": 0.125, "total": 1.8}
        | {"worker_hours": 450 / 3600, "tokens": 7}
        | {"work_hours": 400 / 3600, "order_hours": 50 / 3600}
        | dict.fromkeys(["width_hours", "restart_hours", "idle_hours"], 0)
    )
    assert reward == pytest.approx(-450 / 400)


def test_going_down_cancels_orders_first_and_then_takes_workers_from_jobs():
    episode, _ = played([job(TaskStage(4, 400))], Script({0: 8, 10: 3, 50: 1, 100: 4}))
    assert episode.record.capacity == [(0, 2), (25, 3), (50, 1), (125, 4)]
    assert episode.finish_s == [125 + (400 - 50 - 75 - 75) / 4]


def test_stages_free_workers_as_they_narrow():
    # The first job has all four for 10 s, and then needs one. The second gets the other three.
    jobs = [
        job(TaskStage(4, 40), TaskStage(1, 100), deadline_factor=1),
        job(TaskStage(4, 300), submit_s=12, deadline_factor=1.4),
    ]
    episode, _ = played(jobs, Fixed(4))
    assert episode.record.capacity[0] == (0, 4)
    assert episode.finish_s == pytest.approx([110, 110 + (300 - 3 * 98) / 4])
    assert [moment.demand for moment in episode.record.moments[:3]] == [4, 1, 5]


def test_a_shuffle_and_a_barrier_do_not_scale():
    stage = TaskStage(16, work_s=160, shuffle_s=40, barrier_s=2)
    assert [stage.time_s(n) for n in (1, 4, 16, 99)] == [162, 57, 21.375, 21.375]


def test_sla_counts_late_jobs_and_those_that_never_finish():
    # On one worker: on time at 10 s; late at 140 s; and cut off at 1.25 times the last deadline.
    jobs = [
        job(TaskStage(1, 10)),
        job(TaskStage(4, 40), submit_s=100),
        job(TaskStage(16, 800), submit_s=200),
    ]
    episode, reward = played(jobs, Fixed(1), reward="sla")
    assert measure(episode)["sla"] == pytest.approx(
        {
            "attainment": 1 / 3,
            "success_rate": 2 / 3,
            "work_done": (10 + 40 + 180) / 850,
            "p50_jct_s": 25,
            "p95_jct_s": 38.5,
            "p99_jct_s": 39.7,
        }
    )
    assert (reward, episode.now_s) == (-2, 380)


def recorded(demands, directions, capacity):
    seen = [Moment(10 * at, 1, 1, demand, 0) for at, demand in enumerate(demands)]
    return EpisodeRecord(
        seen, [Action({"u": "up", "d": "down", "-": "hold"}[d], 1) for d in directions], capacity
    )


def test_responsiveness():
    # Demand rises at 10 s, falls at 60 s, and rises, unanswered, at 90 s. 8 to 9 is no change.
    record = recorded([2, 8, 8, 9, 8, 8, 2, 2, 2, 8], "---u---d--", [(0, 2), (55, 8), (70, 2)])
    assert responsiveness(record, TERMS, 100) == pytest.approx(
        {"up_action_s": 20, "up_capacity_s": 45, "down_action_s": 10, "down_capacity_s": 10}
        | {"answered": 2 / 3, "decisions_per_hour": 72}
    )


def test_oscillation():
    record = recorded([1] * 6, "uu-d-u", [(0, 2), (30, 6)])
    assert oscillation(record, job_s=120, span_s=60) == {
        "actions_per_job_minute": 2,
        "reversals_per_hour": 120,
        "capacity_cv": 0.5,
    }


def test_the_workers_that_a_deadline_takes():
    view = JobView("j", 0, 8, 0, 0, 0, ((1, 80), (2, 40), (4, 20), (8, 16)))
    assert [view.workers_within(s) for s in (160, 40, 80 / 3, 15, -1)] == pytest.approx(
        [0.5, 2, 3, math.inf, math.inf]
    )


@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=30),
    st.sampled_from([None, *BUILT_IN]),
    st.integers(0, 9),
)
def test_no_policy_holds_workers_that_are_not_paid_for(sizes, policy, seed):
    jobs = workload_named("mixed", {"hours": 0.4}).jobs(seed)[:12]
    episode = Episode(
        jobs, Terms(interval_s=60, max_workers=40), policy=policy and policy_class(policy)()
    )
    for size in sizes * (40 // len(sizes)):
        episode.step(Action.towards(size, episode.observation, ""))
        seen = episode.observation
        assert 0 <= seen.utilisation <= 1
        assert seen.busy <= seen.workers or policy not in (None, "dp", "tiresias", "optimus")
    assert episode.record.held_worker_s <= episode.record.billed_worker_s + 1e-6
    for one, finish_s in zip(jobs, episode.finish_s, strict=True):
        fastest_s = sum(min(map(stage.time_s, range(1, 41))) for stage in one.stages)
        assert not finish_s < one.submit_s + fastest_s - 1e-6


@pytest.mark.parametrize("name", CLASSES)
def test_a_seed_fixes_the_jobs_and_a_shifted_class_differs(name):
    plain, shifted = workload_named(name), workload_named(f"{name}-shifted")
    assert plain.jobs(3) == plain.jobs(3) != plain.jobs(4)
    assert all(ours != theirs for ours, theirs in zip(plain.specs, shifted.specs, strict=True))
