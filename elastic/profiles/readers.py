"""Measurements and lists of configurations, from users' files."""

from pathlib import Path

from elastic.files import StrPath
from elastic.profiles.measurements import MAX_GPUS, Measurements, Point
from elastic.profiles.store import name_of
from elastic.tables import Ints, Table, nan_as_none, read_table

MAX_POINTS = 20_000
_LEAST_STEP_S, _MOST_STEP_S = 1e-7, 1e7

_CONFIGURATION = {
    "gpus": ("gpu", "num_gpus", "num_gpu", "n_gpus", "num_replicas", "world_size"),
    "nodes": ("num_nodes", "n_nodes", "nnodes"),
    "local_batch": ("local_batch_size", "local_bsz", "per_gpu_batch", "batch_per_gpu"),
}
_TIMINGS = {"step_time": (), "sync_time": ()}


def read_measurements(path: StrPath) -> Measurements:
    """A file from `elastic profile`, or a CSV of `gpus, nodes, local_batch, step_time`."""
    path = Path(path)
    if path.suffix.lower() == ".json":
        return Measurements.load(path)
    table = read_table(path, _CONFIGURATION | _TIMINGS, max_rows=MAX_POINTS)
    table.require("gpus", "local_batch", "step_time")
    gpus, nodes, local_batch = _configurations(table)
    step_s = table.positive("step_time")
    table.reject(
        (step_s < _LEAST_STEP_S) | (step_s > _MOST_STEP_S),
        "step_time",
        "is not a plausible step. Give it in seconds.",
    )
    sync_s = table.non_negative("sync_time", optional=True)
    table.reject(
        sync_s >= step_s, "sync_time", "is not less than step_time, of which it is a part."
    )
    columns = (column.tolist() for column in (gpus, nodes, local_batch, step_s))
    points = (
        Point(gpus=g, nodes=n, local_batch=b, step_time=step, sync_time=sync)
        for g, n, b, step, sync in zip(*columns, nan_as_none(sync_s), strict=True)
    )
    return Measurements(name=name_of(path), points=tuple(points))


def read_configurations(path: StrPath) -> tuple[Ints, Ints, Ints]:
    """The columns `gpus`, `nodes` (1 if absent) and `local_batch` of a CSV."""
    table = read_table(Path(path), _CONFIGURATION)
    table.require("gpus", "local_batch")
    return _configurations(table)


def _configurations(table: Table) -> tuple[Ints, Ints, Ints]:
    gpus, nodes = table.counts("gpus"), table.counts("nodes", default=1)
    table.reject(gpus > MAX_GPUS, "gpus", f"is over the limit of {MAX_GPUS:,}. Correct it.")
    table.reject(nodes > gpus, "nodes", "is more nodes than GPUs. Count the GPUs of all nodes.")
    return gpus, nodes, table.counts("local_batch")
