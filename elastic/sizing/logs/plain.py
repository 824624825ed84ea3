"""A table with a row a task: `category,cores,memory,disk,cpu_time,wall_time`."""

from collections.abc import Collection, Mapping
from contextlib import suppress

import numpy as np

from elastic.common.diagnostics import ASSUMPTION, Diagnostic
from elastic.common.errors import InputError
from elastic.common.tables import Floats, Table
from elastic.common.tables.headings import Headings, listed, unit_in
from elastic.common.tables.sizes import UNIT_MB
from elastic.common.tables.times import UNIT_S
from elastic.sizing.logs.endings import endings
from elastic.sizing.usage import KILLS, RESOURCES, UNITS, Ending, Readings, Shapes, Usage, mean_load

# For each resource: names that could be what a task used or what it was given, and sure peaks.
_AMOUNTS = {"memory": ("mem",), "cores": (), "disk": (), "gpu_memory": ("gpu_mem", "vram")}
_PEAKS = ("peak_{}", "max_{}", "{}_peak", "{}_used")
_REQUESTS = ("requested_{}", "{}_requested", "{}_request", "req_{}", "{}_limit")


def _spelled(forms: tuple[str, ...], resource: str) -> tuple[str, ...]:
    return tuple(form.format(name) for name in (resource, *_AMOUNTS[resource]) for form in forms)


SPELLINGS = {
    "category": ("process", "rule", "task_type", "job_name", "kind", "type", "name"),
    **_AMOUNTS,
    **{f"peak_{resource}": _spelled(_PEAKS, resource) for resource in RESOURCES},
    **{f"requested_{resource}": _spelled(_REQUESTS, resource) for resource in RESOURCES},
    "peak_memory": (*_spelled(_PEAKS, "memory"), "peak_rss", "max_rss", "rss"),
    "cpus": ("cpu",),
    "gpus": ("num_gpus", "n_gpus", "gpu_count"),
    "wall_time": ("duration", "run_time", "elapsed", "time"),
    "cpu_time": (),
    "state": ("status", "exit_type"),
    "reason": (),
    "exit_code": ("exit", "exit_status"),
    "killed": ("oom", "oom_killed", "out_of_memory"),
}
_SIZES = [name for name in SPELLINGS if name.endswith(("memory", "disk"))]
_UNITS = dict.fromkeys(_SIZES, UNIT_MB) | dict.fromkeys(("wall_time", "cpu_time"), UNIT_S)
_NO_CATEGORY = Diagnostic("sizing.no_category", ASSUMPTION)
_YES, _NO = {"1", "1.0", "true", "yes", "y"}, {"", "0", "0.0", "false", "no", "n"}


def headings(chosen: Mapping[str, str]) -> Headings:
    return Headings(SPELLINGS, chosen, _UNITS)


def usage_in(table: Table, chosen: Collection[str] = (), kill_codes: Collection[int] = ()) -> Usage:
    """`chosen` are the columns that the user named, which are never second-guessed."""
    columns = {r: pair for r in RESOURCES if (pair := _used_and_asked(table, r, chosen))}
    if not columns:
        raise InputError(
            f"{table.source}: no column memory, cores, disk or gpu_memory. The header has: "
            f"{listed(table.header)}. Name one with --column memory=NAME."
        )
    table.require("wall_time", fix="Name it with --column wall_time=NAME.")
    time_s, readings, notes = _time_s(table, "wall_time"), {}, dict[str, Diagnostic]()
    for resource, (used, asked) in columns.items():
        if used == "cpu_time":
            peak = mean_load(_time_s(table, used), time_s)
            notes[resource] = Diagnostic("sizing.table_cores", ASSUMPTION)
        else:
            peak = _amounts(table, used, resource)
        if not asked.startswith("requested"):
            labels = {
                "used": table.labels[used],
                "asked": table.labels[asked],
                "resource": resource,
            }
            notes[resource] = Diagnostic(
                "sizing.table_request", ASSUMPTION, note=notes.get(resource), **labels
            )
        readings[resource] = Readings.of(peak, _amounts(table, asked, resource))

    ending = endings(table.text("state"), table.text("exit_code"), kill_codes)
    reason = endings(table.text("reason"), [""] * len(table), ())
    ending = np.where(np.isin(reason, [*KILLS.values()]), reason, ending)
    if "killed" in table:
        flags = np.array([cell.lower() for cell in table.text("killed")], object)
        table.reject(~np.isin(flags, [*_YES, *_NO]), "killed", "is not yes or no. Correct it.")
        ending[np.isin(flags, [*_YES])] = Ending.KILLED
    return Usage(
        table.source,
        table.text("category"),
        time_s,
        ending,
        readings,
        identity=[""] * len(table),
        notes=notes,
        fixes={r: f"Add a column {r}, or name one with --column {r}=NAME." for r in RESOURCES},
        diagnostics=table.warnings if "category" in table else [_NO_CATEGORY, *table.warnings],
        shapes=_shapes(table),
    )


def _shapes(table: Table) -> Shapes | None:
    """Nothing else rests on the GPUs, so a column that holds their names is passed over."""
    with suppress(InputError):
        gpus = np.ceil(table.non_negative("gpus", optional=True))
        return Shapes(gpus, np.full(len(table), np.nan))
    return None


def _used_and_asked(table: Table, resource: str, chosen: Collection[str]) -> tuple[str, str] | None:
    """The two columns. Beside a surer one, a plain `memory` or `cpus` is what a task was given."""
    peak, asked = f"peak_{resource}", f"requested_{resource}"
    order = [peak, resource, *(["cpu_time", "cpus"] if resource == "cores" else [])]
    present = [column for column in order if column in table]
    if resource in chosen or not present:
        return (resource, asked) if present else None
    given = [column for column in present[1:] if column != "cpu_time"]
    is_sure = present[0] != resource
    return present[0], given[0] if is_sure and given and asked not in table else asked


def _time_s(table: Table, column: str) -> Floats:
    return table.durations_s(column, unit_in(table.labels[column]))


def _amounts(table: Table, column: str, resource: str) -> Floats:
    if UNITS[resource] == "MB":
        return table.sizes_mb(column)
    return table.non_negative(column, optional=True)
