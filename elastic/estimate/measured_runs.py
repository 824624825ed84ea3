"""Reading the runs to calibrate with: a run table, or a measurement file of `elastic profile`."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from elastic.common.diagnostics import ASSUMPTION, Diagnostic
from elastic.common.errors import InputError
from elastic.common.files import StrPath, is_json, open_text, peek
from elastic.estimate.architectures import Model, read_model
from elastic.estimate.constants import Constants
from elastic.estimate.memory import peak_memory
from elastic.estimate.run_table import RunGroup, RunTable, read_run_table
from elastic.estimate.runs import Runs, Stack
from elastic.profiles.gpu_types import GpuType, gpu_type_of
from elastic.profiles.measurements import Measurements, Point
from elastic.profiles.parallel import ParallelConfig

_SAME_MODEL = 0.02  # the share by which counts of parameters may differ, as for a padded vocabulary
_USE_A_TABLE = "Describe the runs in a run table."


def read_measured_runs(
    path: StrPath, gpu_types: dict[str, GpuType], model: Model | None
) -> RunTable:
    """Read a run table or a measurement file. A script of `model`'s size is taken to train it."""
    with open_text(Path(path)) as stream:
        is_table = not is_json(peek(stream))
    if is_table:
        return read_run_table(path, gpu_types)

    measurements, source = Measurements.load(path), str(path)
    points = measurements.points
    if not points or any(point.device != "cuda" for point in points):
        raise InputError(
            f"{source} has no timings of a GPU, so it cannot correct a GPU's estimate."
        )
    if not (gpu := gpu_type_of(measurements.device_name, gpu_types)):
        raise InputError(
            f"{source}: its GPU, {measurements.device_name}, is not a known type. Add it with "
            "--gpu-types, and give the words of that name."
        )
    runs = _runs_of(measurements, gpu, _model_of(measurements, model, source), source)
    peak_bytes = np.array([point.peak_memory_bytes or np.nan for point in points])
    notes = []
    if not _recipe_of(measurements):
        runs = _with_likely_checkpointing(runs, peak_bytes)
        figures = {"source": source, "checkpointing": runs.config.checkpointing}
        notes.append(Diagnostic("estimate.script_runs", ASSUMPTION, **figures))
    if runs.stack.lora_rank and runs.stack.precision == "bf16":
        peak_bytes[:] = np.nan  # that recipe keeps its frozen weights in fp32
    step_s = np.array([_whole_step_s(point, runs.config) for point in points])
    groups = [RunGroup(np.arange(len(points)), runs)]
    return RunTable(source, groups, step_s, peak_bytes, np.zeros(len(points), bool), notes)


def _recipe_of(measurements: Measurements) -> str | None:
    """The `hf:NAME` that was profiled, or None for a user's own code."""
    setup = measurements.setup
    return setup.workload.model if setup and setup.workload.model.startswith("hf:") else None


def _model_of(measurements: Measurements, given: Model | None, source: str) -> Model:
    parameters = measurements.parameters or 0
    if given and abs(parameters / given.parameters - 1) <= _SAME_MODEL:
        return given
    if recipe := _recipe_of(measurements):
        return read_model(recipe)
    raise InputError(
        f"{source} does not give its model's shape, and its count of parameters is not that of "
        f"the model to estimate. {_USE_A_TABLE}"
    )


def _runs_of(measurements: Measurements, gpu: GpuType, model: Model, source: str) -> Runs:
    workload = measurements.setup.workload if measurements.setup else None
    if not workload or workload.precision not in ("bf16", "pure-bf16", "fp16"):
        raise InputError(f"{source} is not known to have run in 16 bits. {_USE_A_TABLE}")
    if not (seq_len := workload.seq_len or measurements.tokens_per_sample):
        raise InputError(f"{source} does not count tokens. {_USE_A_TABLE}")
    trainable = measurements.trainable_parameters or model.parameters
    is_partly_frozen = trainable < model.parameters / 2 and not workload.lora_rank
    if is_partly_frozen or any(point.cp > 1 for point in measurements.points):
        raise InputError(f"{source} has frozen weights or context parallelism. {_USE_A_TABLE}")

    stack = Stack(
        precision="pure-bf16" if workload.precision == "pure-bf16" else "bf16",
        lora_rank=workload.lora_rank or 0,
        lora_targets=workload.lora_targets or "attention",
    )
    points = measurements.points
    rows = [(p.gpus, p.nodes, p.mean_batch or p.local_batch, p.passes, p.tp, p.pp) for p in points]
    gpus, nodes, local_batch, passes, tp, pp = np.array(rows, dtype=float).T
    sharding = measurements.sharding.stage if measurements.sharding else "none"
    config = ParallelConfig(
        gpus, nodes, local_batch, passes, tp, pp, sharding, workload.checkpointing
    )
    gpu = gpu.in_server(int(np.ceil(config.gpus_per_node.max())), None)
    # Padding takes as long as tokens do.
    unpadded = [1 if workload.seq_len else 1 - (p.padding_share or 0) for p in points]
    return Runs(model.shape, stack, gpu, config, seq_len / np.array(unpadded, dtype=float))


def _whole_step_s(point: Point, config: ParallelConfig) -> float:
    """The time of a point's step with all of its passes, as a run table has it."""
    whole = replace(config, accumulation=point.passes)
    return float(
        whole.accumulated_step_s(point.step_time, point.sync_time or 0, point.optimizer_time or 0)
    )


def _with_likely_checkpointing(runs: Runs, peak_bytes: np.ndarray) -> Runs:
    """A script's runs with or without checkpointing, whichever is nearer to its measured memory."""

    def error(one: Runs) -> float:
        return float(np.nansum(np.log(peak_memory(one, Constants()).total_bytes / peak_bytes) ** 2))

    return min([runs, replace(runs, config=replace(runs.config, checkpointing="full"))], key=error)
