"""No policy, and no schedule at all, has an average completion time below the bound."""

from functools import cache
from itertools import product

import numpy as np
import pytest

from elastic.clusters import ClusterSpec, Pool
from elastic.profiles import ProfileStore
from elastic.sched import replay
from elastic.sched.policies import BUILT_IN
from elastic.sched.sim import bound
from elastic.traces import trace_from_columns

ROUNDING = 1 + 1e-9


def test_each_job_alone_by_hand(toy_profiles):
    """At batch 100 a sample is worth 1, and 4 GPUs do 400 a second; at 400, 1/2 and then 4/5."""
    trace = trace_from_columns(
        submit_time=[10, 10**6],
        samples=[40_000] * 2,
        gpus=[1, 1],
        batch=[100, 400],
        profile=["noisy"] * 2,
    )
    found = replay(trace, gpus=4, profiles=toy_profiles, interval_s=60, bound=True)
    assert found.alone_jct_s == pytest.approx((50 + 30 + 100 + 20 + 30 + 100 + 62.5) / 2)
    assert found.lower_bound_jct_s == pytest.approx(found.alone_jct_s)


def test_a_queue_of_like_jobs_is_bounded_closely(toy_profiles):
    """The best is one after another: 100, 200, and so on to 1,000 s."""
    same = {"submit_time": 0, "samples": 40_000, "gpus": 4, "batch": 400, "profile": "linear"}
    trace = trace_from_columns(**{key: [value] * 10 for key, value in same.items()})
    found = replay(trace, "fifo", gpus=4, restart_delay_s=0, profiles=toy_profiles, bound=True)
    assert (found.alone_jct_s, found.metrics.avg_jct_s) == pytest.approx((100, 550))
    assert 440 < found.lower_bound_jct_s <= 550


@pytest.mark.parametrize("seed", range(6))
def test_no_policy_beats_it(toy_profiles, seed):
    random, count = np.random.default_rng(seed), 10
    gpus, by_duration = random.choice([1, 2, 3, 4], count), random.random(count) < 0.4
    batch, work = gpus * random.choice([10, 50, 150], count), random.lognormal(6, 1, count).round()
    trace = trace_from_columns(
        submit_time=random.integers(0, 1000, count).tolist(),
        duration=np.where(by_duration, work, None).tolist(),
        samples=np.where(by_duration, None, 300 * work).tolist(),
        gpus=gpus.tolist(),
        batch=batch.tolist(),
        max_batch=(batch * random.choice([1, 4], count)).tolist(),
        profile=random.choice(["linear", "chatty", "chatty-noisy"], count).tolist(),
    )
    pools = (Pool("a", 4, 4, speed=2.5), Pool("b", 6, 2))[: 1 + seed % 2]
    setting = {"cluster": ClusterSpec(pools), "profiles": toy_profiles}
    setting |= {"interval_s": 0 if seed % 3 else 60, "restart_delay_s": 20 if seed > 2 else 0}
    found = replay(trace, bound=True, **setting)
    assert found.lower_bound_jct_s > 1.05 * found.alone_jct_s
    for policy in BUILT_IN:
        average_s = replay(trace, policy, **setting).metrics.avg_jct_s
        assert found.lower_bound_jct_s <= ROUNDING * average_s, policy


def best_total_s(submit_s, samples, rates):
    """Over every way to share the GPUs anew at each arrival, each finish, and a few ticks."""
    events_s = sorted({*submit_s, *range(0, 200, 100)})

    @cache
    def best(now_s, left):
        if not any(left):
            return 0.0
        next_s = next((time_s for time_s in events_s if time_s > now_s), np.inf)
        is_ready = [work and time_s <= now_s for work, time_s in zip(left, submit_s, strict=True)]
        totals_s = []
        for counts in product(*(range(len(rates)) if ready else [0] for ready in is_ready)):
            runs_s = [work / rates[n] for work, n in zip(left, counts, strict=True) if n]
            if sum(counts) < len(rates) and (step_s := min([next_s - now_s, *runs_s])) < np.inf:
                after = [round(w - step_s * rates[n], 6) for w, n in zip(left, counts, strict=True)]
                totals_s.append(
                    step_s * sum(map(bool, is_ready)) + best(now_s + step_s, tuple(after))
                )
        return min(totals_s)

    return best(0, tuple(samples))


@pytest.mark.parametrize("seed", range(6))
def test_no_schedule_of_a_tiny_case_beats_it(toy_profiles, seed):
    random, name = np.random.default_rng(seed), ("linear", "chatty")[seed % 2]
    submit_s, samples = (
        [0, *random.choice([0, 50], 2).tolist()],
        random.integers(2e4, 6e4, 3).tolist(),
    )
    profile = ProfileStore(toy_profiles).load(name)
    rates = [0, *(float(profile.throughput(gpus, 1, 300)) for gpus in (1, 2, 3))]
    same = {"gpus": [1] * 3, "batch": [300] * 3, "profile": [name] * 3}
    trace = trace_from_columns(submit_time=submit_s, samples=samples, **same)
    found = replay(trace, gpus=3, restart_delay_s=0, profiles=toy_profiles, bound=True)
    best_s = best_total_s(submit_s, samples, rates) / 3
    assert 0.7 * best_s < found.lower_bound_jct_s <= ROUNDING * best_s


def test_it_goes_by_the_true_speeds_and_not_by_the_profile(toy_profiles, write):
    write("truth/linear.csv", "gpus,nodes,local_batch,step_time\n1,1,100,1\n2,1,50,1\n2,2,50,0.1\n")
    job = {"submit_time": [0], "samples": [10_000], "gpus": [1], "max_gpus": [2], "batch": [100]}
    trace = trace_from_columns(**job, profile=["linear"])
    setting = {"gpus": 8, "gpus_per_node": 4, "restart_delay_s": 0, "profiles": toy_profiles}
    assert replay(trace, truth="truth", bound=True, **setting).alone_jct_s == pytest.approx(10)


def test_a_large_log_gets_the_simple_bound_and_is_told_so(elastic, write):
    rows = "0,100,1,1\n" * (bound.MOST_PRICED_JOBS + 1)
    write("log.csv", "submit_time,duration,gpus,max_gpus\n" + rows)
    arguments = "replay", "log.csv", "--gpus", 8, "--policy", "fifo"
    found = elastic(*arguments, "--bound", "--json").json
    assert (found["lower_bound_jct_s"], found["is_bound_simple"]) == (pytest.approx(130), True)
    assert any("simple bound" in said for said in found["warnings"])
    assert "simple bound" in elastic(*arguments, "--bound").out
    assert elastic(*arguments, "--json").json["lower_bound_jct_s"] is None
