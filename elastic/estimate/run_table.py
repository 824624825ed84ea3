"""Reading a run table: a CSV with a row for each training run, and perhaps what it measured."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np

from elastic.common.diagnostics import WARNING, Diagnostic
from elastic.common.errors import suggest
from elastic.common.files import StrPath
from elastic.common.tables import Bools, Floats, Ints, Table, read_table
from elastic.estimate.runs import Attention, Kernels, ModelShape, Norm, Precision, Runs, Stack
from elastic.profiles.gpu_types import GpuType, gpu_type_of
from elastic.profiles.measurements import MAX_GPUS, LoraTargets
from elastic.profiles.parallel import Checkpointing, ParallelConfig, ShardingStage

MAX_RUNS = 20_000
_SIZES = ("layers", "hidden", "heads", "ffn", "vocab", "seq_len")
_LAYOUT = ("gpus", "micro_batch", "accumulation", "tp", "pp")
_SWITCHES = (
    "gated_mlp",
    "tied_embeddings",
    "sequence_parallel",
    "fused_loss",
    "fused_optimizer",
    "grouped_experts",
    "qk_norm",
    "capped_logits",
)
# The first of each is the default.
_CHOICES: dict[str, tuple[str, ...]] = {
    "sharding": ("none", *get_args(ShardingStage)),
    "checkpointing": get_args(Checkpointing),
    "attention": get_args(Attention),
    "kernels": get_args(Kernels),
    "precision": get_args(Precision),
    "lora_targets": get_args(LoraTargets),
    "status": ("ok", "oom"),
}
_SYNONYMS = {"ddp": "none", "zero3": "fsdp", "purebf16": "pure-bf16", "fp16": "bf16"}
_COLUMNS = (
    *("gpu", "gpus_per_node", "network_gbps", "step_time", "peak_memory_bytes", *_SIZES, *_LAYOUT),
    *(field.name for field in (*fields(ModelShape), *fields(Stack))),
    *_CHOICES,
)


class RunGroup(NamedTuple):
    """The rows of a table that differ only in their counts."""

    rows: Ints
    runs: Runs


@dataclass(frozen=True)
class RunTable:
    """Some training runs, and what they measured. An array has NaN where that is not known."""

    source: str
    groups: list[RunGroup]
    step_s: Floats
    peak_memory_bytes: Floats
    ran_out: Bools
    """Whether each run ran out of memory."""
    diagnostics: Sequence[Diagnostic] = ()

    def __len__(self) -> int:
        return len(self.step_s)

    def in_row_order(self, by_group: Sequence[Any]) -> Any:
        """One array for all of the rows, from one for each group."""
        return np.concatenate(by_group)[np.argsort(np.concatenate([g.rows for g in self.groups]))]

    def take(self, rows: Ints) -> "RunTable":
        """A table of only these rows, which must be in increasing order."""
        groups = []
        for group in self.groups:
            if (is_kept := np.isin(group.rows, rows)).any():
                places = np.searchsorted(rows, group.rows[is_kept])
                groups.append(RunGroup(places, group.runs.take(is_kept)))
        measured = self.step_s[rows], self.peak_memory_bytes[rows], self.ran_out[rows]
        return RunTable(self.source, groups, *measured)


def read_run_table(path: StrPath, gpu_types: dict[str, GpuType]) -> RunTable:
    """Read a run table, whose GPUs are among these types. A run that cannot exist is refused."""
    table = read_table(Path(path), dict.fromkeys(_COLUMNS, ()), MAX_RUNS)
    table.fractional = ("step_time",)
    table.require("gpu", *_SIZES)
    columns = _read_columns(table)
    for is_impossible, column, problem in _impossibilities(columns):
        table.reject(is_impossible, column, problem)

    gpus = _read_gpus(table, gpu_types)
    names = [field.name for field in (*fields(ModelShape), *fields(Stack))]
    shared = [columns[name].tolist() for name in (*names, "sharding", "checkpointing")]
    rows_by_key = defaultdict(list)
    for row, key in enumerate(zip(gpus, *shared, strict=True)):
        rows_by_key[key].append(row)
    groups = [_group(np.array(rows), gpus[rows[0]], columns) for rows in rows_by_key.values()]

    measured = [
        table.non_negative(name, optional=True) for name in ("step_time", "peak_memory_bytes")
    ]
    step_s, peak_bytes = (np.where(values > 0, values, np.nan) for values in measured)
    table.reject(peak_bytes < 1e6, "peak_memory_bytes", "is under a megabyte. Give it in bytes.")
    ran_out = columns["status"] == "oom"
    step_s[ran_out] = peak_bytes[ran_out] = np.nan
    used = {heading.strip().lower() for heading in table.labels.values()} | {"model", ""}
    notes = list(table.warnings)
    if unused := [cell.strip() for cell in table.header if cell.strip().lower() not in used]:
        notes.append(Diagnostic("estimate.unused_columns", WARNING, names=unused))
    return RunTable(table.source, groups, step_s, peak_bytes, ran_out, notes)


def run_columns(runs: Runs, row: int) -> dict[str, Any]:
    """One of the runs as a row of a run table."""
    config, gpu = runs.config, runs.gpu
    counts = config.gpus, config.local_batch, config.accumulation, config.tp, config.pp
    stack = asdict(runs.stack)
    if not runs.stack.lora_rank:
        stack |= dict.fromkeys(("lora_rank", "lora_targets", "base_bits"))
    return {
        "gpu": gpu.name,
        "gpus_per_node": gpu.gpus_per_node,
        "network_gbps": gpu.network_gbps,
        **asdict(runs.shape),
        "seq_len": int(runs.seq_len[row]),
        **{name: int(count[row]) for name, count in zip(_LAYOUT, counts, strict=True)},
        "sharding": config.sharding,
        "checkpointing": config.checkpointing,
        **stack,
    }


def _read_columns(table: Table) -> dict[str, Any]:
    """Every column but the GPU's and the measured ones, with its defaults filled in."""
    columns: dict[str, Any] = {name: table.counts(name) for name in _SIZES}
    ones = (*_LAYOUT, "experts", "active_experts", "activation_tensors")
    columns |= {name: table.counts(name, default=1) for name in ones}
    zeros = "kv_heads", "head_dim", "lora_rank", "sliding_window", "windowed_layers", "dropouts"
    columns |= {name: table.counts(name, least=0, default=0) for name in zeros}
    columns["norms"] = table.counts("norms", default=2)
    columns["base_bits"] = table.counts("base_bits", default=16)
    columns |= {name: table.flags(name) == 1 for name in _SWITCHES}
    columns["causal"] = table.flags("causal") != 0
    columns |= {name: _read_choice(table, name, known) for name, known in _CHOICES.items()}

    usual = {
        "kv_heads": columns["heads"],
        "head_dim": -(-columns["hidden"] // columns["heads"]),
        "windowed_layers": np.where(columns["sliding_window"], columns["layers"], 0),
    }
    columns |= {name: np.where(columns[name], columns[name], one) for name, one in usual.items()}
    # Models with a gated MLP follow Llama in their norms too.
    norm = _read_choice(table, "norm", ("", *get_args(Norm)))
    columns["norm"] = np.where(norm != "", norm, np.where(columns["gated_mlp"], "rms", "layer"))
    return columns


def _read_choice(table: Table, column: str, known: Sequence[str]) -> Any:
    spellings = _SYNONYMS | {name.replace("-", ""): name for name in known} | {"": known[0]}
    cells = ("".join(filter(str.isalnum, cell.lower())) for cell in table.text(column))
    values = np.array([spellings.get(cell, "?") for cell in cells])
    choices = ", ".join(filter(None, known))
    table.reject(~np.isin(values, known), column, f"is not known. Write one of {choices}.")
    return values


def _impossibilities(columns: dict[str, Any]) -> Iterator[tuple[Bools, str, str]]:
    """For each rule of a run: the rows that break it, the column to blame, and the problem."""
    c, tp, pp = columns, columns["tp"], columns["pp"]
    yield c["gpus"] > MAX_GPUS, "gpus", f"is over the limit of {MAX_GPUS:,}. Correct it."
    yield c["heads"] % c["kv_heads"] > 0, "kv_heads", "does not divide the heads. Correct one."
    yield c["heads"] % tp > 0, "tp", "does not divide the heads, so no such run can exist."
    # With fewer heads of keys than GPUs, each is copied to several.
    is_split = (c["kv_heads"] % tp > 0) & (tp % c["kv_heads"] > 0)
    yield is_split, "tp", "does not divide the kv_heads, so no such run can exist."
    yield pp > c["layers"], "pp", "is more stages than layers, so no such run can exist."
    for column in ("tp", "pp"):
        is_left_over = (c["gpus"] % (tp * pp) > 0) & (c[column] > 1)
        yield is_left_over, column, "leaves GPUs over. Make gpus a multiple of tp times pp."
    yield c["active_experts"] > c["experts"], "active_experts", "is more than the experts."
    yield c["windowed_layers"] > c["layers"], "windowed_layers", "is more than the layers."
    yield ~np.isin(c["base_bits"], (4, 8, 16)), "base_bits", "is not 4, 8 or 16. Correct it."
    is_trained = (c["base_bits"] < 16) & (c["lora_rank"] == 0)
    yield is_trained, "base_bits", "needs a lora_rank, since quantised weights cannot be trained."


def _read_gpus(table: Table, gpu_types: dict[str, GpuType]) -> list[GpuType]:
    """Each row's type of GPU, in the node and on the network that the row gives it."""
    per_node, gbps = (
        table.counts("gpus_per_node", default=0),
        table.non_negative("network_gbps", optional=True),
    )
    table.reject(gbps == 0, "network_gbps", "is no network at all. Leave it empty for the usual.")
    servers = list(
        zip(table.text("gpu"), per_node.tolist(), np.nan_to_num(gbps).tolist(), strict=True)
    )
    types = {}
    for row, server in enumerate(servers):
        if server not in types:
            name, gpus, network_gbps = server
            if not (gpu := gpu_type_of(name, gpu_types)):
                problem = f"is not a known type. {suggest(name, gpu_types)} --gpu-types adds one."
                raise table.error(row, "gpu", problem)
            types[server] = gpu.in_server(gpus, network_gbps)
    return [types[server] for server in servers]


def _group(rows: Ints, gpu: GpuType, columns: dict[str, Any]) -> RunGroup:
    def shared(kind: Any) -> Any:
        return kind(**{field.name: columns[field.name][rows[0]].item() for field in fields(kind)})

    gpus, *counts = (columns[name][rows].astype(float) for name in _LAYOUT)
    modes = {name: columns[name][rows[0]].item() for name in ("sharding", "checkpointing")}
    config = ParallelConfig(gpus, np.ceil(gpus / gpu.gpus_per_node), *counts, **modes)
    seq_len = columns["seq_len"][rows].astype(float)
    return RunGroup(rows, Runs(shared(ModelShape), shared(Stack), gpu, config, seq_len))
