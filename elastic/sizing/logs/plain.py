"""A table with a row a task: `category,cores,memory,disk,cpu_time,wall_time`."""

from collections.abc import Mapping

import numpy as np

from elastic.errors import InputError
from elastic.sizing.logs.endings import endings
from elastic.sizing.usage import RESOURCES, UNITS, Ending, Readings, Usage, mean_load
from elastic.tables import Floats, Table
from elastic.tables.headings import Headings, listed, unit_in
from elastic.tables.sizes import UNIT_MB
from elastic.tables.times import UNIT_S

_PEAKS = {
    "memory": ("mem", "peak_memory", "max_memory", "peak_mem", "peak_rss", "max_rss", "rss"),
    "cores": ("peak_cores", "cpus", "cpu"),
    "disk": ("peak_disk", "max_disk"),
    "gpu_memory": ("gpu_mem", "peak_gpu_memory", "max_gpu_memory", "vram"),
}
SPELLINGS = {
    "category": ("process", "rule", "task_type", "job_name", "kind", "type"),
    **_PEAKS,
    "wall_time": ("duration", "run_time", "elapsed", "time"),
    "cpu_time": (),
    **{
        f"requested_{ours}": tuple(
            spelling.format(name)
            for name in (ours, others[0])
            for spelling in ("requested_{}", "{}_requested", "{}_request", "req_{}", "{}_limit")
        )
        for ours, others in _PEAKS.items()
    },
    "state": ("status", "exit_type"),
    "exit_code": ("exit", "exit_status"),
    "killed": ("oom", "oom_killed", "out_of_memory"),
}
_SIZES = [name for name in SPELLINGS if UNITS.get(name.removeprefix("requested_")) == "MB"]
_UNITS = dict.fromkeys(_SIZES, UNIT_MB) | dict.fromkeys(("wall_time", "cpu_time"), UNIT_S)
_YES, _NO = {"1", "1.0", "true", "yes", "y"}, {"", "0", "0.0", "false", "no", "n"}


def headings(chosen: Mapping[str, str]) -> Headings:
    return Headings(SPELLINGS, chosen, _UNITS)


def usage_in(table: Table) -> Usage:
    if not any(column in table for column in (*RESOURCES, "cpu_time")):
        raise InputError(
            f"{table.source}: no column memory, cores, disk or gpu_memory. The header has: "
            f"{listed(table.header)}. Name one with --column memory=NAME."
        )
    table.require("wall_time", fix="Name it with --column wall_time=NAME.")
    time_s = _time_s(table, "wall_time")
    peaks = {name: _amounts(table, name, name) for name in RESOURCES if name in table}
    notes = {}
    if "cores" not in table and "cpu_time" in table:
        peaks["cores"] = mean_load(_time_s(table, "cpu_time"), time_s)
        notes["cores"] = "Cores are cpu_time over wall_time, so a mean and not a peak."

    ending = endings(table.text("state"), table.text("exit_code"))
    if "killed" in table:
        flags = np.array([cell.lower() for cell in table.text("killed")], object)
        table.reject(~np.isin(flags, [*_YES, *_NO]), "killed", "is not yes or no. Correct it.")
        ending[np.isin(flags, [*_YES])] = Ending.KILLED
    return Usage(
        table.source,
        table.text("category"),
        time_s,
        ending,
        {r: Readings.of(peak, _amounts(table, f"requested_{r}", r)) for r, peak in peaks.items()},
        identity=[""] * len(table),
        notes=notes,
        fixes={r: f"Add a column {r}, or name one with --column {r}=NAME." for r in RESOURCES},
        warnings=table.warnings,
    )


def _time_s(table: Table, column: str) -> Floats:
    return table.durations_s(column, unit_in(table.labels[column]))


def _amounts(table: Table, column: str, resource: str) -> Floats:
    if UNITS[resource] == "MB":
        return table.sizes_mb(column)
    return table.non_negative(column, optional=True)
