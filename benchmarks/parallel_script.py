"""A small language model under DDP, FSDP or tensor parallelism, which knows nothing of elastic.

Usage: parallel_script.py ddp|fsdp|tp|fsdp+tp BATCH. Rank 0 prints one line of JSON, with the
collectives and the peak tensor memory of its third step.
"""

import itertools
import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

VOCABULARY, WIDTH, LAYERS, TOKENS = 512, 256, 4, 128


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class CollectiveLog(TorchDispatchMode):
    """The kind of each collective, with the bytes of its largest buffer."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor and kind is not nn.Parameter for kind in types):
            return NotImplemented
        result, name = func(*args, **kwargs or {}), func.name().replace("_", "")
        for kind in ("all_reduce", "all_gather", "reduce_scatter"):
            if "c10d" in name and kind.replace("_", "") in name:
                tensors = [one for one in tree_leaves((args, result)) if torch.is_tensor(one)]
                self.calls.append((kind, max(tensor.nbytes for tensor in tensors)))
        return result


def build(strategy, device):
    blocks = [Block() for _ in range(LAYERS)]
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY))
    model.to(device)
    if strategy == "ddp":
        return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=2)
    ranks = dist.get_world_size()
    tp = {"fsdp": 1, "tp": ranks, "fsdp+tp": 2}[strategy]
    mesh = dist.init_device_mesh(device.type, (ranks // tp, tp), mesh_dim_names=("dp", "tp"))
    for block in blocks if tp > 1 else ():
        parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    for unit in (*blocks, model) if "fsdp" in strategy else ():
        fully_shard(unit, mesh=mesh["dp"])
    return model


def main(strategy, batch):
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)
    model = build(strategy, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, foreach=False)

    def take_step():
        tokens = torch.randint(VOCABULARY, [batch, TOKENS], device=device)
        nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

    for step in itertools.count():
        if step != 2:
            take_step()
            continue
        memory = MemTracker()
        memory.track_external(model, optimizer)
        with memory, CollectiveLog() as log:
            take_step()
        peak_bytes = memory.get_tracker_snapshot("peak")[device]["Total"]
        print(json.dumps({"collectives": log.calls, "peak_bytes": peak_bytes}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
