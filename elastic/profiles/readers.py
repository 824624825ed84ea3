"""Measurements and lists of configurations, from users' files."""

from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np

from elastic.common.defaults import GPUS_PER_NODE
from elastic.common.diagnostics import ASSUMPTION, Diagnostic, sentences
from elastic.common.errors import InputError
from elastic.common.files import StrPath
from elastic.common.tables import Floats, Ints, Table, nan_as_none, read_table
from elastic.profiles.batching import fewest_nodes
from elastic.profiles.measurements import MAX_GPUS, Measurements, Point
from elastic.profiles.store import name_of

Speed: TypeAlias = Literal["steps_per_s", "samples_per_s", "step_time", "step_time_ms"]

MAX_POINTS = 20_000
_LEAST_STEP_S, _MOST_STEP_S = 1e-7, 1e7

_CONFIGURATION = {
    "gpus": ("gpu", "num_gpus", "num_gpu", "n_gpus", "gpu_count", "num_replicas", "world_size"),
    "nodes": ("num_nodes", "n_nodes", "node_count", "nnodes"),
    "local_batch": ("local_batch_size", "local_bsz", "per_gpu_batch", "batch_per_gpu"),
    "batch": ("global_batch", "global_batch_size", "total_batch_size"),
    "batch_size": (),
}
_RATES = ("per_s", "per_sec", "per_second")
_SPEEDS: dict[Speed, tuple[str, ...]] = {
    "step_time": ("iteration_time", "time_per_step"),
    "step_time_ms": ("step_ms",),
    "samples_per_s": (
        *(
            f"{what}_{rate}"
            for what in ("samples", "images", "throughput_samples")
            for rate in _RATES
        ),
        "throughput",
    ),
    "steps_per_s": tuple(
        f"{what}_{rate}" for what in ("steps", "iterations", "it") for rate in _RATES
    ),
}
_EXTRAS = ("sync_time", "data_time", "peak_memory_bytes", "power_w")
_FRACTIONAL = ("step_time", "steps_per_s", "sync_time", "data_time")


def read_measurements(
    path: StrPath, *, gpus_per_node: int | None = None, values: Speed | None = None
) -> Measurements:
    """A file from `elastic profile`, or a table of speeds by GPU count and batch.

    `gpus_per_node` gives the nodes where a table does not. `values` says what the cells of a wide
    table are, which has a row for each batch and a column for each GPU count.
    """
    path = Path(path)
    if path.suffix.lower() == ".json":
        return Measurements.load(path)
    if gpus_per_node is not None and gpus_per_node < 1:
        raise InputError(f"--gpus-per-node must be at least 1, not {gpus_per_node}.")
    spellings = dict([*_CONFIGURATION.items(), *_SPEEDS.items(), *((name, ()) for name in _EXTRAS)])
    table = read_table(path, spellings, max_rows=MAX_POINTS, numbered=True)
    table.fractional = _FRACTIONAL
    if "gpus" not in table and any(map(str.isdecimal, table.columns)):
        return _read_wide(table, gpus_per_node, values)

    gpus, nodes, local_batch = _configurations(table, gpus_per_node, tuple(_SPEEDS))
    speed = next(name for name in _SPEEDS if name in table)
    batch = table.counts("batch") if "local_batch" not in table else gpus * local_batch
    step_s = _step_s(table, speed, speed, table.positive(speed), batch)
    extras = {name: table.non_negative(name, optional=True) for name in _EXTRAS}
    for part in ("sync_time", "data_time"):
        table.reject(
            extras[part] >= step_s, part, "is not less than step_time. Give it in seconds."
        )
    extras["peak_memory_bytes"] = extras["peak_memory_bytes"].round()
    columns = {"gpus": gpus, "nodes": nodes, "local_batch": local_batch, "step_time": step_s}
    rows = zip(
        *(c.tolist() for c in columns.values()), *map(nan_as_none, extras.values()), strict=True
    )
    points = (Point(**dict(zip([*columns, *extras], row, strict=True))) for row in rows)
    notes = list(table.warnings)
    if "nodes" not in table and gpus_per_node is None and gpus.max() > GPUS_PER_NODE:
        notes.append(Diagnostic("profiles.no_nodes_column", ASSUMPTION, gpus=gpus.max()))
    if table.labels[speed].lower() == "throughput":
        notes.append(Diagnostic("profiles.throughput_unit", ASSUMPTION))
    return Measurements(
        name=name_of(path), points=tuple(points), assumptions=tuple(sentences(notes))
    )


def read_configurations(path: StrPath) -> tuple[Ints, Ints, Ints]:
    """The columns `gpus`, `nodes` (1 if absent) and `local_batch` of a CSV."""
    return _configurations(read_table(Path(path), _CONFIGURATION), None)


def _configurations(
    table: Table, gpus_per_node: int | None, *also: tuple[str, ...]
) -> tuple[Ints, Ints, Ints]:
    _require_batch(table, "gpus", *also)
    gpus, nodes = table.counts("gpus"), table.counts("nodes", default=0)
    table.reject(gpus > MAX_GPUS, "gpus", f"is over the limit of {MAX_GPUS:,}. Correct it.")
    table.reject(nodes > gpus, "nodes", "is more nodes than GPUs. Count the GPUs of all nodes.")
    nodes = np.where(nodes > 0, nodes, fewest_nodes(gpus, gpus_per_node or MAX_GPUS))
    if "local_batch" in table:
        return gpus, nodes, table.counts("local_batch")
    batch = table.counts("batch")
    table.reject(batch < gpus, "batch", "is fewer samples than GPUs. Is it the local_batch?")
    return gpus, nodes, -(-batch // gpus)


def _require_batch(table: Table, *also: str | tuple[str, ...]) -> None:
    if "batch_size" in table and not ("batch" in table or "local_batch" in table):
        raise InputError(
            f"{table.source}: column {table.labels['batch_size']} could be for one GPU or for all. "
            "Rename it local_batch or global_batch."
        )
    table.require(("local_batch", "batch"), *also)


def _read_wide(table: Table, gpus_per_node: int | None, values: Speed | None) -> Measurements:
    _require_batch(table)
    is_local = "local_batch" in table
    batches = table.counts("local_batch" if is_local else "batch")
    if (values or "steps_per_s") in _FRACTIONAL:
        table.fractional = list(filter(str.isdecimal, table.columns))
    points = []
    for column in filter(str.isdecimal, table.columns):
        gpus = int(column)
        if not 1 <= gpus <= MAX_GPUS:
            raise InputError(f"{table.source}: column {column} is not a GPU count. Remove it.")
        cells = table.non_negative(column, optional=True)
        cells[cells == 0] = np.nan  # how these tables mark a run that was not made
        batch, present = batches * gpus if is_local else batches, ~np.isnan(cells)
        step_s = _step_s(table, column, values or "steps_per_s", cells, batch)
        if values is None:
            _check_slower_with_batch(table, batch[present], step_s[present])
        nodes = fewest_nodes(gpus, gpus_per_node or GPUS_PER_NODE)
        points += [
            Point(gpus=gpus, nodes=nodes, local_batch=-(-samples // gpus), step_time=time_s)
            for samples, time_s in zip(batch[present].tolist(), step_s[present], strict=True)
        ]
    notes = list(table.warnings)
    if unused := [
        cell for cell in map(str.strip, table.header) if cell not in ("", *table.labels.values())
    ]:
        notes.append(Diagnostic("profiles.unused_columns", ASSUMPTION, columns=unused))
    if values is None:
        notes.append(Diagnostic("profiles.cell_unit", ASSUMPTION))
    if gpus_per_node is None and any(point.nodes > 1 for point in points):
        notes.append(Diagnostic("profiles.node_size", ASSUMPTION, gpus=GPUS_PER_NODE))
    name = name_of(Path(table.source))
    return Measurements(name=name, points=tuple(points), assumptions=tuple(sentences(notes)))


def _check_slower_with_batch(table: Table, batch: Ints, step_s: Floats) -> None:
    if len(batch) > 1 and step_s[batch.argmax()] < 0.85 * step_s[batch.argmin()]:
        raise InputError(
            f"{table.source}: the cells rise with the batch, so they cannot be iterations a "
            "second. Say what they are with --values samples_per_s or --values step_time."
        )


def _step_s(table: Table, column: str, speed: Speed, cells: Floats, batch: Ints) -> Floats:
    with np.errstate(over="ignore"):
        step_s: Floats = {
            "step_time": cells,
            "step_time_ms": cells / 1e3,
            "samples_per_s": batch / cells,
            "steps_per_s": 1 / cells,
        }[speed]
    implausible = (step_s < _LEAST_STEP_S) | (step_s > _MOST_STEP_S)
    table.reject(implausible, column, f"is not a plausible {speed}. Check its unit.")
    return step_s
