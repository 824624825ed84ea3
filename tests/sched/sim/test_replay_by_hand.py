"""Replays whose every figure is worked out in the comments."""

import csv
import json
import math
from pathlib import Path

import pytest

from elastic.sched import Policy, replay
from elastic.traces import trace_from_columns


@pytest.fixture
def run(toy_profiles):
    def run_replay(policy, columns, **options):
        options = {"gpus": 4, "gpus_per_node": 4, "restart_delay_s": 0} | options
        return replay(trace_from_columns(**columns), policy, profiles=toy_profiles, **options)

    return run_replay


def scripted(*steps):
    """A policy that gives the first job these (time, gpus, batch); 0 GPUs preempts it."""

    class Scripted(Policy):
        def schedule(self, cluster):
            for time_s, gpus, batch in steps:
                for job in list(cluster.jobs)[:1]:
                    if time_s > cluster.now_s:
                        cluster.wake_at(time_s)
                    elif time_s == cluster.now_s and gpus:
                        cluster.run(job, gpus, batch, reason="scripted")
                    elif time_s == cluster.now_s:
                        cluster.preempt(job, reason="scripted")

    return Scripted()


def one_job(profile, **columns):
    columns = {"submit_time": 0, "profile": profile} | columns
    return {name: [value] for name, value in columns.items()}


def test_sjs_efficiency_and_drop_ratio(elastic, write, toy_profiles):
    # a: a step on 2 GPUs takes 1.25 s where one GPU needs 2 s, so its one-GPU length is 160 s.
    #    It holds 2 GPUs for 10 + 100 s.
    # b: wants 4 GPUs while a runs, and is dropped.
    # c: holds 1 GPU for 10 + 50 s.
    # d: arrives just as a finishes. 4 GPUs take 1.25 s for one GPU's 4 s, so its one-GPU length
    #    is 128 s. It holds 4 GPUs for 10 + 40 s.
    # e: is larger than the cluster, so it never arrives.
    trace = write(
        "trace.csv",
        "job_id,submit_time,duration,gpus,batch,profile\n"
        "a,0,100,2,200,chatty\nb,20,10,4,400,chatty\nc,20,50,1,100,chatty\n"
        "d,110,40,4,400,chatty\ne,0,5,5,500,chatty\n",
    )
    result = elastic(
        *("replay", trace, "--policy", "fifo", "--gpus", 4, "--restart-delay", 10, "--json"),
        *("--admission", "drop", "--profiles", toy_profiles),
        *("--jobs-out", "jobs.csv", "--decisions-out", "decisions.jsonl"),
    ).json
    assert [result[key] for key in ("jobs", "completed", "dropped", "skipped")] == [5, 3, 1, 1]
    assert result["sjs_efficiency"] == pytest.approx((160 + 50 + 128) / (220 + 60 + 200), abs=1e-12)
    assert result["drop_ratio"] == 1 / 4
    assert result["avg_jct_s"] == (110 + 60 + 50) / 3
    assert result["makespan_s"] == 160
    assert result["gpu_hours"] == 480 / 3600
    assert result["utilisation"] == 480 / (4 * 160)
    assert [row[:7] for row in csv.reader(Path("jobs.csv").read_text().splitlines())] == [
        ["job_id", "submit_time", "start_time", "finish_time", "status", "gpu_seconds", "restarts"],
        ["a", "0", "0", "110", "completed", "220", "0"],
        ["b", "20", "", "", "dropped", "0", "0"],
        ["c", "20", "20", "80", "completed", "60", "0"],
        ["d", "110", "110", "160", "completed", "200", "0"],
        ["e", "0", "", "", "skipped", "0", "0"],
    ]
    decisions = [json.loads(line) for line in Path("decisions.jsonl").read_text().splitlines()]
    assert [decision["job_id"] for decision in decisions] == ["a", "c", "d"]
    assert decisions[0] == {
        "time": 0,
        "job_id": "a",
        "placement": {"0": 2},
        "batch": 200,
        "local_batch": 100,
        "reason": "first in the queue",
    }


def test_fifo_lets_nobody_pass_and_breaks_ties_in_file_order(run):
    trace = {"submit_time": [5, 0, 5, 5], "duration": [10, 100, 1, 1], "gpus": [4, 3, 1, 4]}
    outcome = run("fifo", trace)
    assert outcome.jobs.start_time.tolist() == [100, 0, 110, 111]
    assert outcome.metrics.avg_queue_s == (95 + 0 + 105 + 106) / 4


def test_with_an_interval_freed_gpus_idle_until_the_next_tick(run):
    trace = {"submit_time": [10, 70, 1000], "duration": [100, 5, 1], "gpus": [4, 4, 1]}
    jobs = run("fifo", trace, interval_s=60, restart_delay_s=30).jobs
    assert jobs.start_time.tolist() == [60, 240, 1020]
    assert jobs.finish_time.tolist() == [190, 275, 1051]


def test_a_duration_holds_wherever_the_request_is_placed_but_samples_follow_the_nodes(run):
    apart = (0, {0: 1, 1: 1}, None)
    by_duration = run(scripted(apart), one_job("chatty", duration=100, gpus=2), gpus=8)
    assert by_duration.jobs.finish_time.tolist() == [100]
    # 80 steps of 200 samples, at 2 s a step across nodes and 1.25 s on one.
    by_samples = one_job("chatty", samples=16_000, gpus=2, batch=200)
    assert run(scripted(apart), by_samples, gpus=8).metrics.avg_jct_s == pytest.approx(160)
    assert run("fifo", by_samples, gpus=8).metrics.avg_jct_s == pytest.approx(100)


def test_preemption_keeps_progress_and_each_new_placement_pays_the_delay(run):
    # 40 s of work by t=50. At t=100 it resumes on twice the GPUs: 10 + 60 / 2 s more.
    policy = scripted((0, 1, None), (50, 0, None), (100, 2, None))
    jobs = run(policy, one_job("linear", duration=100, gpus=1), restart_delay_s=10).jobs
    assert jobs.finish_time[0] == pytest.approx(140)
    assert jobs.gpu_seconds[0] == pytest.approx(50 + 2 * 40)
    assert jobs.restarts[0] == 1


def test_a_change_of_batch_alone_is_free_and_does_not_shorten_a_restart(run):
    # Batch 100 on 2 GPUs does 100 samples in 0.75 s; batch 200 does 200 in 1.25 s.
    job = one_job("chatty", samples=16_000, gpus=2, batch=100, max_batch=200)
    jobs = run(scripted((0, 2, 100), (4, 2, 200)), job, restart_delay_s=10).jobs
    assert jobs.finish_time[0] == pytest.approx(110)
    assert jobs.restarts[0] == 0


def test_a_change_undone_within_its_round_is_free(run):
    policy = scripted((0, 1, None), (50, 0, None), (50, 1, None))
    jobs = run(policy, one_job("linear", duration=100, gpus=1), restart_delay_s=10).jobs
    assert (jobs.finish_time[0], jobs.restarts[0]) == (110, 0)


def test_accumulated_passes_communicate_once(run):
    # Batch 600 on 2 GPUs is 3 passes of 100: 1.25 + 2 * 1 s.
    outcome = run("fifo", one_job("chatty", samples=6000, gpus=2, batch=600))
    assert outcome.metrics.avg_jct_s == pytest.approx(32.5)


def test_a_request_below_the_profiles_range_is_timed_at_its_least(run):
    outcome = run("fifo", one_job("linear", samples=100, gpus=1, batch=10))
    assert outcome.metrics.avg_jct_s == pytest.approx(10 * 0.25)


def test_statistical_efficiency_follows_the_phases(run):
    # 400 samples/s, worth 1/2 and then 4/5: 4000 / 200 + 4000 / 320 s.
    job = one_job("noisy", samples=8000, gpus=4, batch=400, min_batch=100)
    outcome = run("fifo", job)
    assert outcome.metrics.avg_jct_s == pytest.approx(32.5)
    # 25 s leave 2400 samples; at the base batch they take 2400 / 400 s.
    switched = run(scripted((0, 4, 400), (25, 4, 100)), job)
    assert switched.metrics.avg_jct_s == pytest.approx(31)
    # One GPU does best at the base batch: 8000 / 100 s.
    assert outcome.jobs.one_gpu_length_s[0] == pytest.approx(80, rel=0.01)


def test_truth_tables_set_the_speed_in_place_of_the_profile(run, write):
    write("truth/linear.csv", "gpus,nodes,local_batch,step_time\n1,1,25,1\n1,1,100,4\n4,1,100,9\n")
    between = run("fifo", one_job("linear", samples=500, gpus=1, batch=50), truth="truth")
    assert between.metrics.avg_jct_s == pytest.approx(10 * 2)
    nearest = run("fifo", one_job("linear", samples=300, gpus=3, batch=300), truth="truth")
    assert nearest.metrics.avg_jct_s == pytest.approx(9)


def test_truth_is_linear_in_all_three_between_measured_placements(run, write):
    rows = [(g, n, b, g + 2 * n + b / 100) for g in (2, 4) for n in (1, 2) for b in (25, 100)]
    lines = "".join(",".join(map(str, row)) + "\n" for row in rows)
    write("truth/linear.csv", "gpus,nodes,local_batch,step_time\n" + lines)
    outcome = run("fifo", one_job("linear", samples=150, gpus=3, batch=150), truth="truth")
    assert outcome.metrics.avg_jct_s == pytest.approx(3 + 2 + 0.5)


def test_the_last_node_may_be_partial(run):
    decisions = []
    run("fifo", one_job("linear", duration=1, gpus=6), gpus=6, on_decision=decisions.append)
    assert decisions[0].placement == ((0, 4), (1, 2))


def test_small_jobs_share_a_node_to_keep_others_whole(run):
    decisions = []
    trace = {"submit_time": [0, 0, 0], "duration": [9, 9, 9], "gpus": [1, 2, 4]}
    run("fifo", trace, gpus=8, on_decision=decisions.append)
    assert [d.placement for d in decisions] == [((0, 1),), ((0, 2),), ((1, 4),)]


def test_the_default_size_holds_the_largest_job_and_the_usual_demand(run):
    steady = {"submit_time": [0] * 10, "duration": [1000] * 10, "gpus": [1] * 10}
    assert run("fifo", steady, gpus=None).gpus == 12
    spike = {"submit_time": [0, 5, 5], "duration": [1000, 1, 1], "gpus": [1, 17, 17]}
    outcome = run("fifo", spike, gpus=None)
    assert (outcome.gpus, outcome.metrics.completed) == (20, 3)
    assert "the cluster has 20" in outcome.assumptions[0]


def test_when_no_job_can_run_the_times_are_unknown_and_not_zero(run):
    outcome = run("greedy", {"submit_time": [0, 1], "duration": [5, 5], "gpus": [0, 9]})
    assert outcome.skipped_by_reason == {"no GPU": 1, "larger than the cluster": 1}
    assert outcome.metrics.avg_jct_s is None
    assert outcome.metrics.sjs_efficiency is None
    assert math.isnan(outcome.jobs.start_time[0])


def test_greedy_gives_idle_gpus_to_a_job_that_scales(run):
    outcome = run("greedy", one_job("linear", duration=4000, gpus=1), restart_delay_s=30)
    assert outcome.metrics.avg_jct_s == pytest.approx(30 + 1000)


def test_greedy_shrinks_a_job_to_start_a_newcomer(run):
    trace = {"submit_time": [0, 100], "duration": [9000, 100], "gpus": [4, 1]}
    trace["profile"] = ["linear"] * 2
    assert run("greedy", trace, restart_delay_s=30).jobs.start_time.tolist() == [0, 100]
