"""Reading users' tables: of measurements, of configurations, and of gradient noise scales."""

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
from elastic.profiles.noise import NoiseScale, NoiseTable
from elastic.profiles.parallel import ParallelConfig
from elastic.profiles.store import name_of

Speed: TypeAlias = Literal["steps_per_s", "samples_per_s", "step_time", "step_time_ms"]

MAX_POINTS = 20_000
_LEAST_STEP_S, _MOST_STEP_S = 1e-7, 1e7
_MAX_NOISE_PHASES, _MAX_NOISE_BATCHES = 1000, 100

# Each column, with its other spellings.
_CONFIGURATION = {
    "gpus": ("gpu", "num_gpus", "num_gpu", "n_gpus", "gpu_count", "num_replicas", "world_size"),
    "nodes": ("num_nodes", "n_nodes", "node_count", "nnodes"),
    "local_batch": ("local_batch_size", "local_bsz", "per_gpu_batch", "batch_per_gpu"),
    "batch": ("global_batch", "global_batch_size", "total_batch_size"),
    "batch_size": (),
}
_LAYOUT = {
    "tp": ("tp_size", "tensor_parallel", "tensor_parallel_size", "tensor_parallel_degree"),
    "pp": ("pp_size", "pipeline_parallel", "pipeline_parallel_size", "pipeline_parallel_degree"),
    "cp": ("cp_size", "context_parallel", "context_parallel_size", "context_parallel_degree"),
}
_RATES = ("per_s", "per_sec", "per_second")
_SAMPLES, _STEPS = ("samples", "images", "throughput_samples"), ("steps", "iterations", "it")
_SPEEDS: dict[Speed, tuple[str, ...]] = {
    "step_time": ("iteration_time", "time_per_step"),
    "step_time_ms": ("step_ms",),
    "samples_per_s": (*(f"{what}_{rate}" for what in _SAMPLES for rate in _RATES), "throughput"),
    "steps_per_s": tuple(f"{what}_{rate}" for what in _STEPS for rate in _RATES),
}
_NOISE = {
    "progress": (),
    "batch": ("global_batch", "batch_size", "global_batch_size"),
    "noise_scale": ("gradient_noise_scale", "gns"),
}
_EXTRAS = ("sync_time", "data_time", "optimizer_time", "peak_memory_bytes", "power_w")
_FRACTIONAL = ("step_time", "steps_per_s", "sync_time", "data_time", "optimizer_time")


def read_measurements(
    path: StrPath, *, gpus_per_node: int | None = None, values: Speed | None = None
) -> Measurements:
    """Read a file from `elastic profile`, or a table of speeds by GPU count and batch.

    Args:
        path: A `.json` measurement file, or a table. A long table has a row for each run. A wide
            one has a row for each batch, and a column for each GPU count.
        gpus_per_node: The size of a node, for a table with no `nodes` column.
        values: What the cells of a wide table are. The default is steps a second.

    Returns:
        The measurements. Their `assumptions` say what was assumed to read a table.

    Raises:
        InputError: If the file cannot be read, or a cell is impossible.
    """
    path = Path(path)
    if path.suffix.lower() == ".json":
        return Measurements.load(path)
    if gpus_per_node is not None and gpus_per_node < 1:
        raise InputError(f"--gpus-per-node must be at least 1, not {gpus_per_node}.")
    extras = ((name, ()) for name in _EXTRAS)
    spellings = dict([*_CONFIGURATION.items(), *_LAYOUT.items(), *_SPEEDS.items(), *extras])
    table = read_table(path, spellings, max_rows=MAX_POINTS, numbered=True)
    table.fractional = _FRACTIONAL
    if "gpus" not in table and any(map(str.isdecimal, table.columns)):
        return _read_wide(table, gpus_per_node, values)
    return _read_long(table, name_of(path), gpus_per_node)


def _read_long(table: Table, name: str, gpus_per_node: int | None) -> Measurements:
    """The measurements in a table with a row for each run."""
    layout = {name: table.counts(name, default=1) for name in _LAYOUT}
    replica_gpus = layout["tp"] * layout["pp"] * layout["cp"]
    config = _read_config(table, gpus_per_node, replica_gpus, tuple(_SPEEDS))
    speed = next(name for name in _SPEEDS if name in table)
    batch = config.global_batch if "local_batch" in table else table.counts("batch")
    step_s = _step_s(table, speed, speed, table.positive(speed), batch)
    extras = {name: table.non_negative(name, optional=True) for name in _EXTRAS}
    for part in ("sync_time", "data_time"):
        table.reject(
            extras[part] >= step_s, part, "is not less than step_time. Give it in seconds."
        )
    once_s = extras["optimizer_time"] + np.nan_to_num(extras["sync_time"])
    table.reject(once_s >= step_s, "optimizer_time", "leaves no time for the pass. Give seconds.")
    extras["peak_memory_bytes"] = extras["peak_memory_bytes"].round()
    columns = {name: getattr(config, name).tolist() for name in ("gpus", "nodes", "local_batch")}
    columns |= {name: degrees.tolist() for name, degrees in layout.items()}
    columns["step_time"] = step_s.tolist()
    columns |= {name: nan_as_none(values) for name, values in extras.items()}
    rows = zip(*columns.values(), strict=True)
    points = tuple(Point(**dict(zip(columns, row, strict=True))) for row in rows)

    notes = list(table.warnings)
    if "nodes" not in table and gpus_per_node is None and config.gpus.max() > GPUS_PER_NODE:
        notes.append(Diagnostic("profiles.no_nodes_column", ASSUMPTION, gpus=config.gpus.max()))
    if table.labels[speed].lower() == "throughput":
        notes.append(Diagnostic("profiles.throughput_unit", ASSUMPTION))
    return Measurements(name=name, points=points, assumptions=tuple(sentences(notes)))


def read_configurations(path: StrPath, replica_gpus: int = 1) -> tuple[Ints, Ints, Ints]:
    """Read the configurations to predict or to plan for.

    Args:
        path: A CSV.
        replica_gpus: The GPUs that share a batch, as in `Profile.replica_gpus`.

    Returns:
        Its columns `gpus`, `nodes` (1 if absent) and `local_batch`, as arrays.
    """
    table = read_table(Path(path), _CONFIGURATION)
    _require_batch(table, "gpus")
    config = _read_config(table, None, np.minimum(table.counts("gpus"), replica_gpus))
    return config.gpus, config.nodes, config.local_batch


def _read_config(
    table: Table, gpus_per_node: int | None, replica_gpus: Ints, *also: tuple[str, ...]
) -> ParallelConfig:
    """Each row's configuration. The table must `also` have one column of each of these groups."""
    _require_batch(table, "gpus", *also)
    gpus, nodes = table.counts("gpus"), table.counts("nodes", default=0)
    table.reject(gpus > MAX_GPUS, "gpus", f"is over the limit of {MAX_GPUS:,}. Correct it.")
    table.reject(nodes > gpus, "nodes", "is more nodes than GPUs. Count the GPUs of all nodes.")
    is_split = gpus % replica_gpus > 0
    table.reject(is_split, "gpus", "is not whole replicas. Make it a multiple of tp, pp and cp.")
    nodes = np.where(nodes > 0, nodes, fewest_nodes(gpus, gpus_per_node or MAX_GPUS))
    if "local_batch" in table:
        return ParallelConfig(gpus, nodes, table.counts("local_batch"), tp=replica_gpus)
    batch, replicas = table.counts("batch"), gpus // replica_gpus
    table.reject(batch < replicas, "batch", "is fewer samples than GPUs. Is it the local_batch?")
    return ParallelConfig(gpus, nodes, -(-batch // replicas), tp=replica_gpus)


def _require_batch(table: Table, *also: str | tuple[str, ...]) -> None:
    if "batch_size" in table and not ("batch" in table or "local_batch" in table):
        raise InputError(
            f"{table.source}: column {table.labels['batch_size']} could be for one GPU or for all. "
            "Rename it local_batch or global_batch."
        )
    table.require(("local_batch", "batch"), *also)


def _read_wide(table: Table, gpus_per_node: int | None, values: Speed | None) -> Measurements:
    """The measurements in a table with a row for each batch, and a column for each GPU count."""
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
        present = ~np.isnan(cells)
        batch = batches * gpus if is_local else batches
        step_s = _step_s(table, column, values or "steps_per_s", cells, batch)
        if values is None:
            _check_slower_with_batch(table, batch[present], step_s[present])
        nodes = fewest_nodes(gpus, gpus_per_node or GPUS_PER_NODE)
        points += [
            Point(gpus=gpus, nodes=nodes, local_batch=-(-samples // gpus), step_time=time_s)
            for samples, time_s in zip(batch[present].tolist(), step_s[present], strict=True)
        ]
    notes = list(table.warnings)
    used = "", *table.labels.values()
    if unused := [cell for cell in map(str.strip, table.header) if cell not in used]:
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
    """Convert a column of speeds to step times, and refuse any that is implausible."""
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


def read_noise_table(path: Path) -> NoiseTable:
    """Read a CSV of `progress`, `batch` and `noise_scale`.

    A row holds for the phase that ends at its `progress`. A batch's last row holds to the end.
    """
    table = read_table(path, _NOISE, max_rows=_MAX_NOISE_PHASES * _MAX_NOISE_BATCHES)
    table.require(*_NOISE)
    progress, batch = table.positive("progress"), table.counts("batch")
    scale = table.non_negative("noise_scale")
    table.reject(progress > 1 + 1e-6, "progress", "is above 1. Give it as a share of the work.")
    ends, batches = np.unique(progress), np.unique(batch)
    if len(ends) > _MAX_NOISE_PHASES or len(batches) > _MAX_NOISE_BATCHES:
        raise InputError(
            f"{path}: over the limit of {_MAX_NOISE_PHASES:,} phases and {_MAX_NOISE_BATCHES} "
            "batches. Average neighbouring rows."
        )
    ends = np.append(ends[:-1][ends[:-1] < 1], 1.0)

    by_batch = []
    for size in batches:
        own_ends, phase_of_row = np.unique(progress[batch == size], return_inverse=True)
        means = np.bincount(phase_of_row, scale[batch == size]) / np.bincount(phase_of_row)
        by_batch.append(means[np.minimum(np.searchsorted(own_ends, ends), len(own_ends) - 1)])
    phases = (
        NoiseScale(batches=tuple(batches.tolist()), scales=tuple(scales))
        for scales in np.transpose(by_batch).tolist()
    )
    return NoiseTable(ends=tuple(ends.tolist()), phases=tuple(phases))
