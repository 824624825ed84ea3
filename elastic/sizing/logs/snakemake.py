"""Snakemake's benchmark files: one for each job, as a table or as JSON Lines."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath

import numpy as np

from elastic.common.diagnostics import ASSUMPTION, Diagnostic
from elastic.common.errors import InputError
from elastic.common.files import parse_json
from elastic.common.tables import Floats, Table
from elastic.common.tables.headings import Headings, plain
from elastic.common.tables.layout import table_of
from elastic.common.tables.sizes import BYTE_MB
from elastic.sizing.checks import best_of, most_cores
from elastic.sizing.usage import Doubt, Ending, Readings, Usage, if_sampled, mean_load

SPELLINGS = {
    "category": ("rule_name", "rule"),
    "wall_time": ("s",),
    **dict.fromkeys(("max_rss", "max_pss", "max_uss", "io_out", "mean_load", "cpu_time"), ()),
    **dict.fromkeys(("threads", "resources"), ()),
}
DECIMAL_MB = 1e6 * BYTE_MB
"""The unit of Snakemake's requests. Its benchmarks are in binary MB, as our sizes are."""
_FREQUENT_FOR_S, _SAMPLE_EVERY_S = 15.5, 30.0
_SHARED_LIBRARIES = 0.1
_BY_PATH = Diagnostic("sizing.snakemake_rule_by_path", ASSUMPTION)


def recognises(header: Sequence[str]) -> bool:
    return {"s", "maxrss"} <= set(map(plain, header))


def headings(chosen: Mapping[str, str]) -> Headings:
    return Headings(SPELLINGS, chosen)


def json_rows(source: str, text: str, wanted: Headings) -> Table:
    lines = [(number, line) for number, line in enumerate(text.splitlines(), 1) if line.strip()]
    records = {number: parse_json(source, line, number) for number, line in lines}
    if not all(isinstance(record, dict) for record in records.values()):
        raise InputError(f"{source}: a line is not a JSON object. Delete it.")
    header = list({key: None for record in records.values() for key in record})
    rows = ((at, [str(record.get(key, "")) for key in header]) for at, record in records.items())
    return table_of(source, header, rows, wanted)


def usage_in(table: Table, path: PurePath, *, keep_path: bool) -> Usage:
    """`path` is from the folder of benchmarks. With `keep_path`, all of it is the category."""
    table.require("wall_time")
    table = table.dashes_as_blanks()
    by_path = "category" not in table
    name = path.parts[0] if path.parts[1:] else path.name.partition(".")[0]
    time_s = table.durations_s("wall_time")
    return Usage(
        table.source,
        [path.as_posix() if keep_path else name] * len(table)
        if by_path
        else table.text("category"),
        time_s,
        np.full(len(table), Ending.FINISHED),
        {
            "memory": _memory(table),
            "cores": _cores(table, time_s),
            "disk": Readings.of(table.sizes_mb("io_out"), _asked_mb(table, "disk")),
        },
        identity=[""] * len(table),
        is_in_order=False,
        notes={
            "memory": Diagnostic("sizing.snakemake_memory", ASSUMPTION),
            "cores": Diagnostic("sizing.snakemake_cores", ASSUMPTION),
            "disk": Diagnostic("sizing.snakemake_disk", ASSUMPTION),
        },
        on_request=frozenset({"disk"}),
        fixes={
            "memory": "Snakemake cannot measure jobs that end within half a second.",
            "gpu_memory": "Snakemake does not measure it. Under Slurm, sacct may have it.",
        },
        diagnostics=[_BY_PATH] if by_path and not keep_path else [],
    )


def _memory(table: Table) -> Readings:
    """RSS counts a page for each forked process that shares it. PSS counts it once in all."""
    rss_mb = if_sampled(table.sizes_mb("max_rss"))
    # PSS is 0 off Linux, and is never less than the unshared part.
    pss_mb = if_sampled(table.sizes_mb("max_pss"))
    pss_mb = np.where(pss_mb < table.sizes_mb("max_uss"), np.nan, pss_mb)
    # A small gap is libraries shared with other programs, which a job alone would pay for.
    is_shared = pss_mb < (1 - _SHARED_LIBRARIES) * rss_mb
    peak_mb = np.where(is_shared | np.isnan(rss_mb), pss_mb, rss_mb)
    return Readings.of(peak_mb, _asked_mb(table, "mem")).doubting(is_shared, Doubt.SHARED_PAGES)


def _cores(table: Table, time_s: Floats) -> Readings:
    threads = if_sampled(table.non_negative("threads", optional=True))
    # Both are from samples, and each misses what a process did after the last.
    cores, is_over = best_of(
        mean_load(table.durations_s("cpu_time"), time_s),
        table.non_negative("mean_load", optional=True) / 100,
        most=most_cores(threads),
    )
    unseen = np.fmin(cores * time_s / _last_sample_s(time_s), threads) - cores
    found = replace(Readings.of(cores, threads), rounding=np.fmax(unseen, 0))
    found = found.doubting(is_over, Doubt.BETTER_FIELD)
    return found.without(is_over & ~(cores > 0), Doubt.OVER_ALLOCATION)


def _last_sample_s(time_s: Floats) -> Floats:
    """It looks every half second at first, and then so seldom that much CPU time goes unseen."""
    later_s = _FREQUENT_FOR_S + (time_s - _FREQUENT_FOR_S) // _SAMPLE_EVERY_S * _SAMPLE_EVERY_S
    return np.where(time_s > _FREQUENT_FOR_S, later_s, np.maximum(time_s, 1e-3))


def _asked_mb(table: Table, resource: str) -> Floats:
    """From `{'_cores': 1, 'mem_mb': 1000}`."""
    found = (re.search(rf"'{resource}_mb': ([\d.]+)", cell) for cell in table.text("resources"))
    cells = [match[1] if match else "" for match in found]
    return table.derived("asked", "resources", cells).sizes_mb("asked", DECIMAL_MB)
