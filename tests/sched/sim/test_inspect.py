from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from elastic.sched import inspect_trace
from elastic.traces import trace_from_columns
from elastic.traces.arrivals import burstiness_of

# Demand: 4 GPUs for 50 minutes, 7 for 10, 3 for 20, none until hour 3, and 1 for 20 minutes.
LOG = """job_id,user,submit_time,start_time,end_time,gpus
c,bob,10800,10800,12000,1
never,eve,50,,60,2
=1+1,ann,0,600,4200,4
cpu,eve,70,70,80,0
b,ann,3000,3300,5100,3
"""


def test_an_export_whose_only_gpu_job_is_left_over_from_before():
    trace = trace_from_columns(submit_time=[0, 9000], duration=[36_000, 60], gpus=[2, 0])
    found = inspect_trace(replace(trace, window_start_s=8000.0))
    assert (found.usable, found.gpu_hours, found.burstiness.busiest_hour_jobs) == (1, 20, 1)


def test_a_log_worked_by_hand(elastic, write):
    found = elastic("inspect", write("log", LOG), "--json").json
    assert (found["jobs"], found["usable"], found["users"], found["span_s"]) == (5, 3, 2, 10_800)
    assert found["skipped_by_reason"] == {"never started": 1, "no GPU": 1}
    assert found["gpu_hours"] == pytest.approx(4 + 1.5 + 1 / 3)
    assert found["demand_gpus"] == {"mean": 21_000 / 12_000, "p50": 4, "p90": 4, "p99": 7, "max": 7}
    assert (found["duration_s"]["p50"], found["logged_wait_s"]["mean"]) == (1800, 300)
    assert [(s["min_gpus"], s["max_gpus"], s["jobs"]) for s in found["sizes"]] == [
        (1, 1, 1),
        (3, 4, 2),
    ]
    assert found["burstiness"]["hourly_cv"] == pytest.approx(np.std([2, 0, 0, 1]) / 0.75)
    assert found["burstiness"]["gap_cv"] == pytest.approx(2400 / 5400)
    assert "Left out, never started: 1" in elastic("inspect", "log").out


def test_the_native_trace_replays_as_the_log_does(elastic, write):
    assert elastic("inspect", write("log", LOG), "--out", "native.csv").status == 0
    assert "'=1+1" in Path("native.csv").read_text()
    replays = [
        elastic("replay", f, "--elastic-share", 0.5, "--json").json for f in ("log", "native.csv")
    ]
    for key in ("avg_jct_s", "gpu_hours", "jobs_by_profile"):
        assert replays[0][key] == replays[1][key]
    assert elastic("inspect", "log", "--out", "log").refused("overwrite")


def test_poisson_arrivals_score_what_poisson_should():
    found = burstiness_of(np.random.default_rng(0).uniform(0, 3600 * 2000, 50_000))
    assert found.gap_cv == pytest.approx(1, rel=0.03)
    assert found.hourly_cv == pytest.approx(found.poisson_hourly_cv, rel=0.05)


def test_one_instant_job(elastic, write):
    assert elastic("inspect", write("log", "submit_time,duration,gpus\n5,0,1\n")).status == 0
