"""A user's own workload, in real workers."""

import json
import sys
from pathlib import Path

import pytest

from elastic.profiles import Measurements

CPU = ("--device", "cpu", "--budget", 1)
FAULTY = """
def faulty():
    def loss(model, batch):
        return helper(model(batch["x"]))
    return Recipe(**vars(build()) | {"loss": loss})

def helper(output):
    return output @ torch.ones(7)
"""


@pytest.mark.slow
def test_an_error_shows_the_users_traceback_once(elastic, tiny):
    tiny.write_text(tiny.read_text() + FAULTY)
    found = elastic("profile", "--model", "tiny:faulty", *CPU, "--gpus", 2, "--batch-sizes", "2,4")
    assert found.refused("--model tiny:faulty failed on 2 CPU workers, batch 2", "size mismatch")
    assert found.err.count("Traceback") == found.err.count("output @ torch.ones(7)") == 1
    frames = [line for line in found.err.splitlines() if line.startswith("  File")]
    assert [frame.rpartition(" in ")[2] for frame in frames] == ["loss", "helper"]


@pytest.mark.slow
def test_a_loss_that_goes_round_ddp_is_an_error(elastic, tiny):
    tiny.write_text(tiny.read_text().replace('model(batch["x"])', 'model.module(batch["x"])'))
    found = elastic("profile", "--model", "tiny.py:build", *CPU, "--gpus", 2, "--batch-sizes", 2)
    assert found.refused("not model.module")


BURSTS = """
import itertools, time

class SlowStorage(torch.utils.data.Dataset):
    def __len__(self):
        return 100_000

    def __getitems__(self, indices):
        time.sleep(1.0)
        return [torch.ones(4)] * len(indices)

def bursts():
    steps = itertools.count()

    def loss(model, batch):
        time.sleep(0.04 + 3 * (next(steps) == 25))
        return model(batch).square().mean()

    def batches(size):
        yield from torch.utils.data.DataLoader(SlowStorage(), size, num_workers=8)

    return Recipe(model=torch.nn.Linear(4, 4), loss=loss, batches=batches)

def by_turns():
    def batches(size):
        for at in itertools.count(10 * int(os.environ["RANK"])):
            time.sleep(0.3 * (at % 20 == 0))
            yield torch.ones(size, 4)

    def loss(model, batch):
        time.sleep(0.02)
        return model(batch).square().mean()

    return Recipe(model=torch.nn.Linear(4, 4), loss=loss, batches=batches)
"""


@pytest.mark.slow
@pytest.mark.alone
def test_ranks_that_stall_by_turns_each_hold_the_others_up(elastic, tiny):
    tiny.write_text(tiny.read_text() + BURSTS)
    command = ("profile", "--model", "tiny.py:by_turns", *CPU, "--gpus", 2, "--batch-sizes", 8)
    (point,) = elastic(*command, "--json").json["points"]
    assert point["data_time"] == pytest.approx(2 * 0.3 / 20, rel=0.25)


@pytest.mark.slow
@pytest.mark.alone
def test_loaders_that_deliver_in_bursts_set_the_pace_and_a_stray_pause_does_not(elastic, tiny):
    tiny.write_text(tiny.read_text() + BURSTS)
    command = ("profile", "--model", "tiny.py:bursts", *CPU, "--gpus", 1, "--batch-sizes", 8)
    (point,) = elastic(*command, "--json").json["points"]
    assert max(point["step_times"]) > 3
    assert point["step_time"] == pytest.approx(0.125, rel=0.2)
    assert point["data_time"] > point["compute_time"]


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (["--model", "tiny.py"], "names no function"),
        (["--model", "gone.py:build"], "there is no file gone.py"),
        (["--model", "gone.away:build"], "there is no module gone.away"),
        (["--model", "tiny.py:build", "--download"], "means nothing"),
        (["--model", "tiny.py:build", "--nodes", "2"], "torchrun --nnodes"),
        (["--model", "tiny.py:build", "--checkpoint-dir", "gone"], "not a folder"),
        (["--model", "tiny.py:build", "--strategy", "fsdp", "--channels-last"], "Drop one"),
        (["--model", "resnet18"], "needs a --dataset"),
    ],
)
def test_bad_options_start_no_worker(elastic, tiny, options, phrase):
    assert elastic("profile", *CPU, *options).refused(phrase)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory limit")
def test_a_model_too_large_for_one_worker_gets_a_least_count(elastic, tiny, write):
    # 17 million weights with their gradients and Adam's state are 280 MB.
    tiny.write_text(tiny.read_text() + "def large(): return build(600, 48)")
    command = ["profile", "--model", "tiny.py:large", "--name", "large", *CPU, "--strategy", "fsdp"]
    command += ["--gpus", "1,2", "--batch-sizes", "2", "--memory-limit", 0.28]
    found = elastic(*command)
    assert "tokens/s" in found.out, found.err
    saved = Measurements.load("profiles/large.measurements.json")
    assert [(f.gpus, f.kind) for f in saved.failures] == [(1, "out_of_memory")]
    assert [(p.gpus, p.local_batch) for p in saved.points] == [(2, 2)]
    for point in saved.points:
        assert point.tokens_per_s == pytest.approx(10 * point.samples_per_s)
        assert 0 < point.sync_time < point.step_time
    assert saved.restarts[0].checkpoint_bytes > 200e6
    size_bytes = 4 * 48 * 601 * 600
    assert (saved.gradient_bytes, saved.sharding.traffic_bytes) == (size_bytes, 1.5 * size_bytes)
    assert saved.sharding.state_bytes == pytest.approx(4 * size_bytes, rel=1e-4)

    assert "needs at least 2 CPU workers" in elastic("fit").out
    advice = elastic("advise", "large", "--json").json
    assert (advice["choices"][0]["gpus"], advice["samples"]) == (2, 5000)
    crowd = write("t.csv", "submit_time,duration,gpus,profile\n" + "0,900,4,large\n" * 6)
    assert elastic("replay", crowd, "--gpus", 4, "--decisions-out", "d").status == 0
    held = {
        sum(json.loads(line)["placement"].values()) for line in Path("d").read_text().splitlines()
    }
    assert 1 not in held
    assert 2 in held

    tiny.write_text(tiny.read_text() + "  # edited")
    assert elastic(*command).refused("definition_digest", "--overwrite")
