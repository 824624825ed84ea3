"""On `linear`, n GPUs do n seconds of one GPU's work in a second."""

import numpy as np
import pytest

from elastic.sched import replay
from elastic.traces import trace_from_columns


def makespan_s(profiles, policy, gpus, **columns):
    count = len(columns["duration"])
    trace = trace_from_columns(**{"submit_time": [0] * count, "gpus": [1] * count} | columns)
    setting = {"gpus": gpus, "restart_delay_s": 0, "profiles": profiles}
    return replay(trace, policy, **setting).metrics.makespan_s


def test_the_longest_rigid_job_starts_first(toy_profiles):
    jobs = {"duration": [100, 100, 100, 300], "elastic": ["false"] * 4}
    found = [makespan_s(toy_profiles, policy, 2, **jobs) for policy in ("makespan", "fifo")]
    assert found == pytest.approx([300, 400])


def test_elastic_jobs_end_together(toy_profiles):
    jobs = {"duration": [100, 300], "profile": ["linear"] * 2, "batch": [1200] * 2}
    assert makespan_s(toy_profiles, "makespan", 4, **jobs) == pytest.approx(100, rel=0.02)


def test_it_ends_a_queue_sooner_than_greedy_does(toy_profiles):
    ratios = []
    for seed in range(8):
        lengths_s = np.random.default_rng(seed).lognormal(8, 1, 10).tolist()
        jobs = {"duration": lengths_s, "profile": ["chatty"] * 10, "batch": [800] * 10}
        ours, theirs = (makespan_s(toy_profiles, one, 8, **jobs) for one in ("makespan", "greedy"))
        ratios.append(ours / theirs)
    assert max(ratios) < 1.02
    assert np.mean(ratios) < 0.99
