"""Snakemake's benchmark files: one for each job, as a table or as JSON Lines."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from elastic.common.diagnostics import ASSUMPTION, Diagnostic
from elastic.common.errors import InputError
from elastic.common.files import parse_json
from elastic.common.tables import Floats, Table, zero_as_nan
from elastic.common.tables.cells import BYTE_MB
from elastic.common.tables.headings import Headings, plain
from elastic.common.tables.layout import table_from_rows
from elastic.sizing.logs.common import largest_possible, max_possible_cores, mean_load
from elastic.sizing.usage import Ending, Flag, Readings, Usage, unknown

DECIMAL_MB = 1e6 * BYTE_MB
"""The unit of Snakemake's requests. Its benchmarks are in binary MB, as our sizes are."""
_SPELLINGS = {
    "category": ("rule_name", "rule"),
    "wall_time": ("s",),
    **dict.fromkeys(("max_rss", "max_pss", "max_uss", "io_out", "mean_load", "cpu_time"), ()),
    **dict.fromkeys(("threads", "resources"), ()),
}
# Snakemake samples a job every half second at first, and from then on only seldom.
_FAST_SAMPLING_S, _SLOW_INTERVAL_S = 15.5, 30.0
_SHARED_LIBRARY_SHARE = 0.1


def recognises(header: Sequence[str]) -> bool:
    """Whether a table with this header is a Snakemake benchmark."""
    return {"s", "maxrss"} <= set(map(plain, header))


def headings(chosen: Mapping[str, str]) -> Headings:
    """The columns to read from a benchmark. `chosen` has those that the user named."""
    return Headings(_SPELLINGS, chosen)


def read_json_lines(source: str, text: str, chosen: Mapping[str, str]) -> Table:
    """A benchmark that is written as JSON Lines, as a table with a row for each line."""
    lines = [(number, line) for number, line in enumerate(text.splitlines(), 1) if line.strip()]
    records = {number: parse_json(source, line, number) for number, line in lines}
    if not all(isinstance(record, dict) for record in records.values()):
        raise InputError(f"{source}: a line is not a JSON object. Delete it.")
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    cells = [[str(record.get(key, "")) for key in header] for record in records.values()]
    return table_from_rows(source, header, zip(records, cells, strict=True), headings(chosen))


def to_usage(table: Table, path: Path, path_as_category: bool) -> Usage:
    """The jobs of one benchmark file, whose `path` is relative to the folder of benchmarks.

    If the file does not name its rule, the category is guessed from the path. With
    `path_as_category` it is the whole path, for the user's pattern to search.
    """
    table.require("wall_time")
    table = table.dashes_as_blanks()
    diagnostics = []
    if "category" in table:
        categories = table.text("category")
    elif path_as_category:
        categories = [path.as_posix()] * len(table)
    else:
        rule = path.parts[0] if len(path.parts) > 1 else path.name.partition(".")[0]
        categories = [rule] * len(table)
        diagnostics.append(Diagnostic("sizing.snakemake_rule_by_path", ASSUMPTION))
    time_s = table.durations_s("wall_time")
    memory, cores = _memory(table), _cores(table, time_s)
    disk = Readings.of(table.sizes_mb("io_out"), _requested_mb(table, "disk"))
    return Usage(
        table.source,
        categories,
        time_s,
        np.full(len(table), Ending.FINISHED),
        {"memory": memory, "cores": cores, "disk": disk},
        task_key=[""] * len(table),
        gpus_per_node=unknown(len(table)),
        ranks_per_node=unknown(len(table)),
        is_in_order=False,
        notes={
            "memory": Diagnostic("sizing.snakemake_memory", ASSUMPTION),
            "cores": Diagnostic("sizing.snakemake_cores", ASSUMPTION),
            "disk": Diagnostic("sizing.snakemake_disk", ASSUMPTION),
        },
        opt_in=frozenset({"disk"}),
        fixes={
            "memory": "Snakemake cannot measure jobs that end within half a second.",
            "gpu_memory": "Snakemake does not measure it. Under Slurm, sacct may have it.",
        },
        diagnostics=diagnostics,
    )


def _memory(table: Table) -> Readings:
    """Peak RSS, or PSS where forked processes share many pages, which RSS counts for each."""
    rss_mb = zero_as_nan(table.sizes_mb("max_rss"))
    # PSS is 0 off Linux, and is never less than the unshared part.
    pss_mb = zero_as_nan(table.sizes_mb("max_pss"))
    pss_mb = np.where(pss_mb < table.sizes_mb("max_uss"), np.nan, pss_mb)
    # A small gap is libraries shared with other programs, which a job alone would pay for.
    is_shared = pss_mb < (1 - _SHARED_LIBRARY_SHARE) * rss_mb
    peak_mb = np.where(is_shared | np.isnan(rss_mb), pss_mb, rss_mb)
    return Readings.of(peak_mb, _requested_mb(table, "mem")).flagged(is_shared, Flag.SHARED_PAGES)


def _cores(table: Table, time_s: Floats) -> Readings:
    """The mean load. Its undercount is the CPU time that a job spent after its last sample."""
    threads = zero_as_nan(table.non_negative("threads", optional=True))
    by_time = mean_load(table.durations_s("cpu_time"), time_s)
    by_percent = table.non_negative("mean_load", optional=True) / 100
    cores, is_over = largest_possible(by_time, by_percent, limit=max_possible_cores(threads))
    unseen = np.fmin(cores * time_s / _last_sample_s(time_s), threads) - cores
    readings = replace(Readings.of(cores, threads), undercount=np.fmax(unseen, 0))
    readings = readings.flagged(is_over, Flag.BETTER_FIELD)
    return readings.dropped(is_over & ~(cores > 0), Flag.OVER_ALLOCATION)


def _last_sample_s(time_s: Floats) -> Floats:
    """When Snakemake last sampled a job of each duration."""
    slow_s = _FAST_SAMPLING_S + (time_s - _FAST_SAMPLING_S) // _SLOW_INTERVAL_S * _SLOW_INTERVAL_S
    return np.where(time_s > _FAST_SAMPLING_S, slow_s, np.maximum(time_s, 1e-3))


def _requested_mb(table: Table, resource: str) -> Floats:
    """Each job's request, from a `resources` cell such as `{'_cores': 1, 'mem_mb': 1000}`."""
    pattern = re.compile(rf"'{resource}_mb': ([\d.]+)")
    return table.extracted("resources", pattern).sizes_mb("resources", DECIMAL_MB)
