"""The public step-time tables that the benchmarks use. docs/benchmarks.md names their sources."""

import csv
import math
import random
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from elastic.fit import plan
from elastic.profiles import Measurements, Point

POLLUX_MODELS = ("bert", "cifar10", "deepspeech2", "imagenet", "ncf", "yolov3")
_YOLO_LARGEST_BATCH = 8  # the largest that its multi-node table has
_A100S_PER_NODE = 8


def rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as stream:
        return list(csv.DictReader(stream))


def pollux_table(upstream: Path, model: str) -> Measurements:
    """T4 step times from Pollux's `simulator/` folder. Placements of one shape are averaged."""
    repeats = defaultdict(list)
    for name in ("placements.csv", "scalability.csv"):
        for row in rows(upstream / "traces" / model / name):
            if "placement" in row:  # a digit a node
                gpus, nodes = sum(map(int, row["placement"])), len(row["placement"])
            else:
                gpus, nodes = int(row["num_replicas"]), int(row["num_nodes"])
            times = float(row["step_time"]), float(row["sync_time"])
            repeats[gpus, nodes, int(row["local_bsz"])].append(times)
    points = [
        Point(
            gpus=gpus,
            nodes=nodes,
            local_batch=local_batch,
            step_time=fmean(step for step, _ in times),
            sync_time=fmean(sync for _, sync in times),
            device="cuda",
        )
        for (gpus, nodes, local_batch), times in sorted(repeats.items())
        if model != "yolov3" or local_batch <= _YOLO_LARGEST_BATCH
    ]
    return Measurements(name=model, points=points)


def sparse_draw(points: Sequence[Point], seed: int, count: int = 24) -> list[Point]:
    """Three one-GPU rows, and then rows at random: 5 on one node for each 16 on several."""
    points = sorted(points, key=lambda p: (p.gpus, p.nodes, p.local_batch))
    alone = [p for p in points if p.gpus == 1]
    ends = [alone[0], alone[len(alone) // 2], alone[-1]]
    one_node = [p for p in points if p.nodes == 1 and p.gpus > 1]
    several = [p for p in points if p.nodes > 1]
    on_one = min(len(one_node), round((count - 3) * 5 / 21))
    draw = random.Random(seed)
    return [*ends, *draw.sample(one_node, on_one), *draw.sample(several, count - 3 - on_one)]


def planned_draw(points: Sequence[Point]) -> list[Point]:
    """The 24 rows that `plan` asks for, in two turns."""
    by_place, have = {(p.gpus, p.nodes, p.local_batch): p for p in points}, []
    for _ in range(2):
        have += [by_place[pick] for pick in plan(by_place, 12, have)]
    return have


def a100_table(path: Path) -> Measurements:
    """ElasticFlow's iterations a second, by global batch (rows) and GPUs (columns)."""
    points = [
        Point(
            gpus=int(gpus),
            nodes=math.ceil(int(gpus) / _A100S_PER_NODE),
            local_batch=math.ceil(int(row["global_batch_size"]) / int(gpus)),
            step_time=1 / float(rate),
            device="cuda",
        )
        for row in rows(path)
        for gpus, rate in row.items()
        if gpus.isdigit() and float(rate or 0) > 0
    ]
    return Measurements(name=path.stem, points=points)
