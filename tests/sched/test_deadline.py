"""The `deadline` policy. On `linear`, n GPUs do n seconds of one GPU's work in a second."""

import numpy as np
import pytest

from elastic.clusters import ClusterSpec, Limit, Outage, Pool
from elastic.sched import replay
from elastic.sched.policies.deadline import Deadline
from elastic.traces import trace_from_columns


@pytest.fixture
def run(toy_profiles):
    def run_jobs(jobs, policy="deadline:margin=0", columns=None, **setting):
        """A job is its submission, its one-GPU seconds, its deadline and its most GPUs."""
        submit_s, work_s, deadline_s, most = zip(*jobs, strict=True)
        trace = trace_from_columns(
            **{
                "job_id": range(len(jobs)),
                "submit_time": submit_s,
                "samples": [round(100 * time_s) for time_s in work_s],
                "deadline": deadline_s,
                "max_gpus": most,
                "gpus": [1] * len(jobs),
                "batch": [400] * len(jobs),
                "profile": ["linear"] * len(jobs),
            }
            | (columns or {})
        )
        size = {} if "cluster" in setting else {"gpus": 4, "gpus_per_node": 4}
        setting, log = size | {"restart_delay_s": 0, "profiles": toy_profiles} | setting, []
        return replay(trace, policy, on_decision=log.append, **setting), log

    return run_jobs


def test_a_job_is_declined_if_it_would_break_a_promise_or_cannot_be_done(run):
    found, log = run([(0, 3900, 1000, 4), (10, 500, 800, 4), (20, 900, 200, 4), (30, 400, 1200, 4)])
    assert found.jobs.status.tolist() == ["completed", "dropped", "dropped", "completed"]
    assert found.jobs.finish_time[[0, 3]] == pytest.approx([975, 1075])
    assert (found.metrics.declined, found.metrics.deadlines_met, found.metrics.deadlines) == (
        2,
        2,
        4,
    )
    reasons = {one.job_id: one.reason for one in log}
    assert "promised to other jobs" in reasons["1"]
    assert "with the cluster to itself" in reasons["2"]


def test_a_job_that_is_ahead_gives_way_to_an_urgent_one(run):
    found, _ = run([(0, 4000, 5000, 4), (100, 1950, 600, 4)])
    assert found.jobs.finish_time == pytest.approx([1487.5, 587.5])


def test_a_job_with_no_deadline_does_not_starve(run):
    stream = [(100 * at, 396, 100 * at + 100, 4) for at in range(60)]
    found, _ = run([*stream, (50, 400, None, 4)], "deadline:margin=0:patience_s=1000")
    assert 1050 < found.jobs.finish_time[-1] < 2100
    assert found.metrics.deadlines_met == 60 - found.metrics.declined >= 52


def test_an_announced_outage_is_planned_around(run):
    spec = ClusterSpec((Pool("all", 4, 4),), (Outage(100, 600, (0,)),))
    found, _ = run([(0, 800, 650, 4), (0, 800, 750, 4)], cluster=spec)
    assert found.jobs.status.tolist() == ["dropped", "completed"]
    assert found.jobs.finish_time[1] == pytest.approx(700)


def test_another_pool_is_tried_before_a_job_is_declined(run):
    spec = ClusterSpec((Pool("a", 4, 4), Pool("b", 4, 4)), limits=(Limit({"user": ("x",)}, 8),))
    found, _ = run([(0, 3900, 1000, 4)] * 3, cluster=spec)
    assert (found.metrics.deadlines_met, found.metrics.declined) == (2, 1)


def test_a_job_that_runs_slower_than_believed_gets_more_gpus(run, write):
    rows = "".join(f"{n},1,100,1.3\n" for n in (1, 2, 3, 4))
    write("truth/linear.csv", "gpus,nodes,local_batch,step_time\n" + rows)
    rival = (0, 20_000, None, 4)
    found, _ = run([(0, 9000, 10_000, 4), rival], "deadline:patience_s=1e6", truth="truth")
    assert found.metrics.deadlines_met == 1


def test_a_job_with_no_work_starts_at_the_next_tick(run):
    found, _ = run([(50, 0, None, 4)], interval_s=60)
    assert found.jobs.finish_time.tolist() == [60]


def test_a_job_that_is_always_about_to_finish_brings_few_rounds(run, write):
    class Counting(Deadline):
        def schedule(self, cluster):
            times_s.append(cluster.now_s)
            super().schedule(cluster)

    times_s = []
    write("truth/linear.csv", "gpus,nodes,local_batch,step_time\n1,1,100,50\n")
    found, _ = run([(0, 10, None, 1)], Counting, truth="truth")
    assert found.jobs.finish_time == pytest.approx([500])
    assert len(times_s) < 20


@pytest.mark.parametrize("seed", range(12))
def test_admitted_deadlines_are_met_on_the_fewest_nodes(run, seed):
    random, count = np.random.default_rng(seed), 80
    submit_s, work_s = np.sort(random.integers(0, 15_000, count)), random.lognormal(7.5, 1, count)
    deadline_s = submit_s + 200 + work_s * random.uniform(0.1, 1.2, count)
    deadlines = [time_s if random.random() < 0.8 else None for time_s in deadline_s.tolist()]
    jobs = zip(submit_s.tolist(), work_s, deadlines, random.choice([2, 8], count), strict=True)
    setting = {"gpus": 16, "restart_delay_s": 15, "interval_s": 60 * (seed % 2)}
    found, log = run(list(jobs), "deadline", **setting)
    m = found.metrics
    assert m.deadlines_met == m.deadlines - m.declined > 0.6 * m.deadlines
    assert m.completed == count - m.declined
    assert all(len(one.placement) == -(-sum(dict(one.placement).values()) // 4) for one in log)


def test_jobs_that_cannot_pause_are_promised_an_unbroken_run(run):
    jobs = [(0, 2000, 2000, 2), (100, 400, 1150, 4), (200, 400, 400, 4), (300, 1500, 3000, 2)]
    columns = {"gpus": [2, 4, 4, 2], "elastic": ["false"] * 4}
    found, _ = run(jobs, columns=columns)
    assert found.jobs.status.tolist() == ["completed", "completed", "dropped", "completed"]
    assert found.jobs.finish_time[[0, 1, 3]] == pytest.approx([1000, 1100, 1850])


def test_the_count_that_a_job_asked_for_is_an_option(run):
    jobs = [(0, 3000, 1100, 8), (0, 3000, 1100, 8), (0, 2000, 1100, 8)]
    found, _ = run(jobs, columns={"gpus": [3, 3, 2], "batch": [600] * 3}, gpus=8, gpus_per_node=8)
    assert found.metrics.deadlines_met == 3


@pytest.mark.parametrize("deadline_s", range(900, 2000, 150))
def test_a_promise_allows_for_nodes_that_rigid_jobs_have_split(run, deadline_s):
    jobs = [
        (0, 90_000, None, 2),
        (1, 20, None, 2),
        (2, 90_000, None, 2),
        (500, 1200, deadline_s, 4),
    ]
    columns = {"gpus": [2, 2, 2, 4], "elastic": ["false"] * 3 + ["true"], "profile": ["chatty"] * 4}
    m = run(jobs, columns=columns, gpus=8)[0].metrics
    assert m.deadlines_met + m.declined == 1


def test_the_command_says_how_many_were_declined(elastic, write):
    write("log.csv", "submit_time,duration,gpus,max_gpus,deadline\n0,100,1,1,50\n0,100,1,1,500\n")
    arguments = "replay", "log.csv", "--gpus", 2, "--policy", "deadline"
    found = elastic(*arguments, "--json").json
    assert (found["declined"], found["deadlines_met"]) == (1, 1)
    assert any("exact remaining work" in said for said in found["assumptions"])
    assert "leave out 1 job that the policy declined" in elastic(*arguments).out
