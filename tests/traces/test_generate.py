import numpy as np
import pytest

from elastic.profiles import ProfileStore
from elastic.traces import generate, read_trace
from elastic.traces.generator import communication_ratio, job_classes


@pytest.mark.parametrize(("arrivals", "load"), [("low", 0.5), ("high", 1.5), ("bursty", 1.0)])
def test_the_offered_load_is_scaled_to_the_cluster(arrivals, load):
    trace, store = generate(gpus=400, arrivals=arrivals, hours=4), ProfileStore()
    profiles = {name: store.load(name) for name in set(trace.profile)}
    rates = {name: p.throughput(1, 1, p.local_range[1]) for name, p in profiles.items()}
    work_s = (trace.samples / [rates[name] for name in trace.profile]).sum()
    assert work_s / (400 * 4 * 3600) == pytest.approx(load, rel=0.08)


def test_bursts_take_turns_and_gaps_are_exponential():
    counts = np.bincount((generate(gpus=400).submit_time // 1800).astype(int))
    assert counts[:4] == pytest.approx([600, 200, 600, 200], rel=0.2)
    gaps_s = np.diff(generate(gpus=400, arrivals="high").submit_time)
    assert gaps_s.std() / gaps_s.mean() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("mix", ["t4", "torchvision"])
def test_classes_are_checked_against_their_measured_ratios(elastic, mix):
    *kinds, fixed = job_classes(mix, ProfileStore())
    compute, balanced, communication = (communication_ratio(kind.profile) for kind in kinds)
    assert compute < min(balanced, communication)
    assert mix != "t4" or balanced < communication
    assert ("do not bear out" in elastic("generate", "--mix", mix).err) == (
        balanced > communication
    )
    trace = generate(mix=mix)
    is_fixed = [job_id.startswith(fixed.name) for job_id in trace.job_id]
    assert (trace.min_batch == trace.max_batch).tolist() == is_fixed


def test_the_command_writes_a_seeded_trace_that_replays(elastic):
    assert elastic("generate", "--seed", 3, "--hours", 1, "--out", "w.csv").status == 0
    assert read_trace("w.csv").samples.tolist() == generate(seed=3, hours=1).samples.tolist()
    assert (
        elastic("generate").out == elastic("generate").out != elastic("generate", "--seed", 1).out
    )
    outcome = elastic("replay", "w.csv", "--gpus", 40, "--policy", "dp", "--json").json
    assert outcome["completed"] == outcome["jobs"] > 50
    assert elastic("generate", "--gpus", 10**6, "--hours", 99).refused("limit")
    assert elastic("generate", "--hours", 0).refused("--hours")
