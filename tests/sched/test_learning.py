"""Beliefs that are corrected from the step times that jobs report."""

import numpy as np
import pytest
from toys import measurements

from elastic.fit import fit
from elastic.profiles import ProfileStore
from elastic.sched import Policy, replay
from elastic.sched.policies import BUILT_IN
from elastic.sched.policies.greedy import Greedy
from elastic.traces import trace_from_columns


@pytest.fixture
def world(write):
    """The profile knows one GPU alone, at 100 samples a second."""

    def make(across_s, slowdown=1.0, **fitting):
        rows = [(1, 1, batch, batch / 100) for batch in (25, 50, 100)]
        ProfileStore("profiles").save(fit(measurements(rows, "net"), **fitting))
        lines = [
            f"{gpus},{nodes},{batch},{slowdown * batch / 100 + (across_s if nodes > 1 else 0)}"
            for gpus in range(1, 17)
            for nodes in range(-(-gpus // 4), min(gpus, 4) + 1)
            for batch in (25, 50, 100)
        ]
        write("truth/net.csv", "\n".join(["gpus,nodes,local_batch,step_time", *lines]))

    return make


def run(policy, submit_s=(0,), samples=2_000_000, **setting):
    count = len(submit_s)
    same = {"samples": samples, "gpus": 4, "batch": 400, "profile": "net"}
    trace = trace_from_columns(submit_time=submit_s, **{k: [v] * count for k, v in same.items()})
    return replay(trace, policy, gpus=16, gpus_per_node=4, truth="truth", **setting)


class Watching(Policy):
    """Runs each job as it asked, and notes what is believed of that."""

    def __init__(self):
        self.believed = {}

    def schedule(self, cluster):
        for job in cluster.jobs:
            self.believed.setdefault(job.index, []).append(job.scaling.goodput(4, 1, 400))
            cluster.run(job, 4, reason="as asked")


@pytest.mark.parametrize("slowdown", [0.1, 1.3, 8])
def test_one_report_corrects_a_profile_that_is_far_off(world, slowdown):
    world(0, slowdown)
    run(policy := Watching(), learn="job")
    assert policy.believed[0][-1] == pytest.approx(400 / slowdown, rel=0.12)


@pytest.mark.parametrize("slowdown", [0.2, 5])
def test_speed_ups_are_over_the_corrected_speed_of_one_gpu(world, slowdown):
    world(0, slowdown)
    run("greedy", (0, 200 * slowdown), learn="model", on_decision=(log := []).append)
    said = [one for one in log if "speed-up of" in one.reason and one.time]
    (on_one_node,) = (one for one in said if len(one.placement) == 1)
    assert 2 < float(on_one_node.reason.split()[-1]) <= 4


@pytest.mark.parametrize(("learn", "is_shared"), [("job", False), ("model", True), (None, False)])
def test_only_model_shares_what_is_learned(world, learn, is_shared):
    world(0, slowdown=3)
    run(policy := Watching(), submit_s=(0, 1000), learn=learn)
    first, second = (policy.believed[job][0] for job in (0, 1))
    assert second == (pytest.approx(400 / 3, rel=0.12) if is_shared else first)


def test_job_shares_no_lengths_either(world):
    """So a job fares alike after any past that has left the cluster empty."""
    world(0.5)

    def last_two(past_samples):
        samples = [past_samples] * 8 + [300_000, 300_000]
        times_s = [*range(8), 10**6, 10**6 + 300]
        same = {"gpus": [4] * 10, "batch": [400] * 10, "profile": ["net"] * 10}
        trace = trace_from_columns(submit_time=times_s, samples=samples, **same)
        found = {}
        for learn in ("job", "model"):
            replay(trace, policy := Guessing(), gpus=16, gpus_per_node=4, learn=learn)
            found[learn] = policy.first_guess_s
        return found

    class Guessing(Greedy):
        def work_left_s(self, state, cluster):
            left_s = super().work_left_s(state, cluster)
            if not state.work_done_s:
                self.first_guess_s = left_s
            return left_s

    short, long = last_two(1000), last_two(3_000_000)
    assert short["job"] == long["job"]
    assert 10 * short["model"] < long["model"]


def test_greedy_leaves_a_slow_network_once_it_has_met_it(world):
    world(across_s=6.0)
    blind, learned = (run("greedy", learn=learn).metrics.avg_jct_s for learn in (None, "job"))
    assert blind > 25_000
    assert 5000 < learned < 5600


def test_a_long_job_tries_a_network_that_is_only_assumed_to_be_slow(world):
    world(across_s=0.0, parameters=400_000_000)
    blind, learned = (run("greedy", samples=20_000_000, learn=learn) for learn in (None, "job"))
    assert blind.metrics.avg_jct_s == pytest.approx(50_030)
    assert learned.metrics.avg_jct_s < 15_000


def test_a_short_job_does_not_explore(world):
    world(across_s=0.0, parameters=400_000_000)
    found = run("greedy", samples=40_000, learn="job")
    assert found.jobs.gpu_seconds[0] <= 4 * found.metrics.avg_jct_s


@pytest.mark.parametrize("policy", BUILT_IN)
def test_every_policy_can_learn_and_the_seed_fixes_the_noise(world, policy):
    world(1.0)
    first, again = (run(policy, np.arange(6) * 200, learn="model", seed=3) for _ in range(2))
    assert first.metrics.completed == 6
    assert first.summary() == again.summary()


def test_the_command_says_what_learning_assumes(elastic, write):
    write("log.csv", "submit_time,duration,gpus\n0,1000,2\n")
    found = elastic("replay", "log.csv", "--gpus", 8, "--learn", "job", "--json").json
    assert found["learn"] == "job"
    assert any("nothing to learn" in said for said in found["assumptions"])
