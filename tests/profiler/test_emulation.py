"""One rank of many, over the fake process group; and scripts whose ranks share a batch."""

import json
import re
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

from elastic.profiler.grid import RankLayout
from elastic.profiler.timing.collectives import CollectiveCall
from elastic.profiler.timing.emulation import CollectiveTrace
from elastic.profiler.timing.steps import StepRecord
from elastic.profiles import Measurements

PARALLEL_SCRIPT = Path(__file__).parents[2] / "benchmarks/parallel_script.py"
QUICK = "--device", "cpu", "--no-restart-cost", "--budget", 1, "--json"


def test_a_collective_on_another_stream_is_needed_when_compute_waits_for_that_stream(monkeypatch):
    class Stream:
        def record_event(self):
            return SimpleNamespace()

        def wait_event(self, event):
            pass

    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    compute, gathering, relay = Stream(), Stream(), Stream()
    now_s, current = defaultdict(float), [compute]
    device = SimpleNamespace(
        stream=lambda: current[0],
        mark=lambda stream=None: SimpleNamespace(at_s=now_s[stream or current[0]]),
        seconds_between=lambda start, end: end.at_s - start.at_s,
    )
    trace, step = CollectiveTrace(device, RankLayout(16, 2)), StepRecord(device.mark())
    buffer = [torch.ones(4)]
    call = CollectiveCall("all_gather", buffer, buffer, (0, 8), {"async_op": False})
    with trace.watching_waits():
        now_s[compute], now_s[gathering], current[0] = 3, 1, gathering
        trace.run(call, lambda: None)
        relay.wait_event(gathering.record_event())
        now_s[compute], current[0] = 5, compute
        compute.wait_event(relay.record_event())
        trace.run(call, lambda: now_s.update({compute: 7}))  # which blocks, and takes 2 s to fill
        now_s[compute] = 8
        trace.run(call, lambda: None)
    step.end = device.mark()
    found = trace.last_pass(step, lambda ranks: False)
    assert [(one.start_s, one.needed_s) for one in found] == [(1, 5), (5, 5), (6, 6)]
    assert (found[0].size_bytes, found[0].gpus, found[0].nodes, trace.fill_s()) == (16, 2, 2, 2)


@pytest.mark.parametrize(("gpus", "nodes"), [(16, 2), (12, 5), (3, 3)])
def test_each_rank_is_on_the_node_that_holds_it(gpus, nodes):
    layout = RankLayout(gpus, nodes)
    assert all(rank in layout.ranks_on(layout.node_of(rank)) for rank in range(gpus))


VALUES = """
import torch, torch.distributed as dist
from elastic.profiler.grid import RankLayout
from elastic.profiler.timing.emulation import FakeWorld

world = FakeWorld(RankLayout(4, 1, "emulated"))
dist.init_process_group("nccl")
assert (dist.get_world_size(), dist.get_backend()) == (4, "nccl")
own, stale = torch.tensor([1.0, 2.0]), lambda size: torch.full([size], torch.nan)
dist.all_gather_into_tensor(whole := stale(8), own)
dist.all_gather(parts := [stale(2) for _ in range(4)], own)
dist.reduce_scatter_tensor(shard := stale(2), torch.arange(1.0, 9))
dist.all_to_all_single(swapped := stale(8), whole)
assert whole.tolist() == swapped.tolist() == torch.cat(parts).tolist() == [1, 2] * 4
assert shard.tolist() == [1, 2]
dist.all_reduce(tokens := torch.tensor(10))
dist.all_reduce(longest := torch.tensor(10), dist.ReduceOp.MAX, async_op=True).wait()
assert (tokens, longest) == (40, 10)
dist.broadcast(received := stale(9), src=1)
assert received.isfinite().all() and received.all()
dist.all_gather_object(names := [None] * 4, "a")
assert names == ["a"] * 4
dist.monitored_barrier(dist.new_group(backend="gloo"))
dist.barrier()
"""


@pytest.mark.slow
def test_collectives_give_plausible_values(write):
    done = subprocess.run([sys.executable, write("v.py", VALUES)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_an_emulated_script_sends_and_holds_what_a_real_rank_does(elastic):
    options = "--name", "t", "--gpus", 2, "--emulate-gpus", 2, "--batch-sizes", 2, *QUICK
    saved = elastic("profile", *options, "--", PARALLEL_SCRIPT, "fsdp", "{batch}").json
    logs = sorted(Path("profiles/t.logs").glob("*/rank-0.log"))
    real, own = (json.loads(re.search(r'\{"coll.*', log.read_text())[0]) for log in logs)
    emulated, measured = saved["points"]
    assert (emulated["basis"], measured["basis"]) == ("emulated", "measured")
    recorded = Counter((one["kind"], one["size_bytes"]) for one in emulated["collectives"])
    assert recorded == Counter(map(tuple, real["collectives"]))
    assert own["peak_bytes"] == pytest.approx(real["peak_bytes"], rel=0.03)
    assert (saved["tokens_per_sample"], len(saved["all_gather"])) == (128, len(saved["all_reduce"]))
    assert "these measurements" in emulated["network"]


@pytest.mark.slow
def test_a_recipe_under_fsdp_and_tp_is_emulated_fitted_and_advised_on(elastic):
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 99}
    transformers.LlamaConfig(
        **shape, num_attention_heads=4, tie_word_embeddings=True
    ).save_pretrained("m")
    options = "--model", "hf:m", "--seq-len", 16, "--strategy", "fsdp", "--tp", 4, "--lora", 2
    found = elastic("profile", *options, "--emulate-gpus", 64, "--batch-sizes", 2, *QUICK).json
    (point,) = Measurements.model_validate(found).points
    assert (point.gpus, point.nodes, point.tp, point.basis) == (64, 8, 4, "emulated")
    assert point.samples_per_s == pytest.approx(16 * 2 / point.step_time)
    groups = {(one.gpus, one.nodes, one.is_within_replica) for one in point.collectives}
    assert groups == {(4, 1, True), (16, 8, False)}
    assert elastic("fit", "--network", "nvlink-h100", "--network", "cluster-h100").status == 0
    choices = elastic("advise", "m-seq16-lora2-tp4", "--json").json["choices"]
    assert [(one["gpus"], one["batch"], one["basis"]) for one in choices] == [(64, 32, "emulated")]


SHARED = """
import sys, time, torch, torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

way = sys.argv[1]
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
model = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 16), nn.Linear(16, 16))
run = lambda tokens: model(tokens).square().mean().backward()
if way == "dtensor":
    from torch.distributed.tensor import parallel
    styles = {"1": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, dist.init_device_mesh("cpu", (ranks,)), styles)
elif way == "by-hand":
    model[2].register_forward_hook(lambda _, __, output: dist.all_reduce(output.detach()))
elif way == "context":
    model = nn.parallel.DistributedDataParallel(model)
    run = lambda tokens: model(tokens.chunk(ranks, 1)[rank]).square().mean().backward()
elif way == "pipeline":
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
    model = model[2:] if rank else model[:2]
    stage = PipelineStage(model, rank, ranks, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 2, loss_fn=lambda output, _: output.square().mean())
    run = lambda tokens: schedule.step(target=tokens) if rank else schedule.step(tokens)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for tokens in DataLoader(torch.arange(12).repeat(99_999, 1), 8):
    time.sleep(0.1)
    run(tokens)
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "degree"), [("dtensor", "tp"), ("by-hand", "tp"), ("context", "cp"), ("pipeline", "pp")]
)
def test_ranks_that_share_a_batch_count_it_once(elastic, write, way, degree):
    saved = elastic("profile", "--gpus", 2, *QUICK, "--", write("t.py", SHARED), way).json
    (point,) = saved["points"]
    assert {name: point[name] for name in ("tp", "pp", "cp") if point[name] > 1} == {degree: 2}
    assert (point["local_batch"], saved["tokens_per_sample"], saved["sharding"]) == (8, 12, None)
    assert point["samples_per_s"] == pytest.approx(8 / point["step_time"])
    # By hand, each rank holds its own part.
    assert saved["parameters"] == (2 if way == "by-hand" else 1) * (50 * 16 + 2 * 17 * 16)


@pytest.mark.slow
def test_a_pipeline_cannot_be_emulated(elastic, write):
    found = elastic("profile", "--emulate-gpus", 2, *QUICK, "--", write("t.py", SHARED), "pipeline")
    assert found.refused("pipeline", "Measure it on real GPUs")


LIKE_NANOGPT = """
import os, torch
if "RANK" in os.environ:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
model = torch.nn.Embedding(9, 4)
optimizer = torch.optim.SGD(model.parameters())
while True:
    model(torch.arange(9).repeat(3, 1)).sum().backward()
    optimizer.step()
"""


@pytest.mark.slow
def test_a_script_that_wants_cuda_under_torchrun_is_timed_on_one_cpu_worker(elastic, write):
    saved = elastic("profile", "--gpus", 1, *QUICK, "--", write("t.py", LIKE_NANOGPT)).json
    assert (saved["points"][0]["local_batch"], saved["tokens_per_sample"]) == (3, 9)
