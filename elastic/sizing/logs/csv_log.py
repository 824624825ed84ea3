"""A plain table with a row for each task, as `category,cores,memory,disk,cpu_time,wall_time`."""

from collections.abc import Collection, Mapping

import numpy as np

from elastic.common.diagnostics import ASSUMPTION, Diagnostic
from elastic.common.errors import InputError
from elastic.common.tables import Floats, Ints, Table
from elastic.common.tables.cells import UNIT_MB, UNIT_S
from elastic.common.tables.headings import Headings, heading_unit
from elastic.sizing.logs.common import mean_load, parse_endings
from elastic.sizing.usage import KILLED_FOR, RESOURCES, Ending, Readings, Usage, unknown

# A resource's bare name or alias could head either what a task used or what it requested.
_ALIASES = {"memory": ("mem",), "cores": (), "disk": (), "gpu_memory": ("gpu_mem", "vram")}
_PEAK_FORMS = ("peak_{}", "max_{}", "{}_peak", "{}_used")
_REQUEST_FORMS = ("requested_{}", "{}_requested", "{}_request", "req_{}", "{}_limit")


def _spellings(forms: tuple[str, ...], resource: str) -> tuple[str, ...]:
    return tuple(form.format(name) for name in (resource, *_ALIASES[resource]) for form in forms)


SPELLINGS = {
    "category": ("process", "rule", "task_type", "job_name", "kind", "type", "name"),
    **_ALIASES,
    **{f"peak_{resource}": _spellings(_PEAK_FORMS, resource) for resource in RESOURCES},
    **{f"requested_{resource}": _spellings(_REQUEST_FORMS, resource) for resource in RESOURCES},
    "peak_memory": (*_spellings(_PEAK_FORMS, "memory"), "peak_rss", "max_rss", "rss"),
    "cpus": ("cpu",),
    "gpus": ("num_gpus", "n_gpus", "gpu_count"),
    "wall_time": ("duration", "run_time", "elapsed", "time"),
    "cpu_time": (),
    "state": ("status", "exit_type"),
    "reason": (),
    "exit_code": ("exit", "exit_status"),
    "killed": ("oom", "oom_killed", "out_of_memory"),
}
_SIZE_COLUMNS = [name for name in SPELLINGS if name.endswith(("memory", "disk"))]
_UNITS = dict.fromkeys(_SIZE_COLUMNS, UNIT_MB) | {"wall_time": UNIT_S, "cpu_time": UNIT_S}
_FIX = "Add a column {0}, or name one with --column {0}=NAME."


def headings(chosen: Mapping[str, str]) -> Headings:
    """The columns to read from a plain table. `chosen` has those that the user named."""
    return Headings(SPELLINGS, chosen, _UNITS)


def to_usage(table: Table, chosen: Collection[str] = (), kill_codes: Collection[int] = ()) -> Usage:
    """The tasks of a plain table. The `chosen` columns, which the user named, are never doubted."""
    columns = {resource: _columns_for(table, resource, chosen) for resource in RESOURCES}
    if not any(columns.values()):
        fix = "Name one with --column memory=NAME."
        raise table.missing_error(["memory, cores, disk or gpu_memory"], fix)
    table.require("wall_time", fix="Name it with --column wall_time=NAME.")
    time_s, readings, notes = _times_s(table, "wall_time"), {}, dict[str, Diagnostic]()
    for resource, pair in columns.items():
        if pair is None:
            continue
        used, asked = pair
        if used == "cpu_time":
            peak = mean_load(_times_s(table, used), time_s)
            notes[resource] = Diagnostic("sizing.table_cores", ASSUMPTION)
        else:
            peak = _amounts(table, used, resource)
        if not asked.startswith("requested"):
            names = {"used": table.labels[used], "asked": table.labels[asked], "resource": resource}
            note = notes.get(resource)
            notes[resource] = Diagnostic("sizing.table_request", ASSUMPTION, note=note, **names)
        readings[resource] = Readings.of(peak, _amounts(table, asked, resource))

    no_category = [] if "category" in table else [Diagnostic("sizing.no_category", ASSUMPTION)]
    return Usage(
        table.source,
        table.text("category"),
        time_s,
        _endings(table, kill_codes),
        readings,
        diagnostics=[*no_category, *table.warnings],
        task_key=[""] * len(table),
        gpus_per_node=_gpu_counts(table),
        ranks_per_node=unknown(len(table)),
        notes=notes,
        fixes={resource: _FIX.format(resource) for resource in RESOURCES},
    )


def _columns_for(table: Table, resource: str, chosen: Collection[str]) -> tuple[str, str] | None:
    """The columns for what a task used and what it requested, if the table has the first.

    Beside a column that is surely the peak, a bare `memory` or `cpus` is taken for the request.
    """
    request = f"requested_{resource}"
    candidates = [f"peak_{resource}", resource]
    if resource == "cores":
        candidates += ["cpu_time", "cpus"]
    present = [column for column in candidates if column in table]
    if not present:
        return None
    if resource in chosen:
        return resource, request
    bare = [column for column in present[1:] if column != "cpu_time"]
    if bare and present[0] != resource and request not in table:
        request = bare[0]
    return present[0], request


def _endings(table: Table, kill_codes: Collection[int]) -> Ints:
    """How each task ended, by its state and exit code, unless `reason` or `killed` shows a kill."""
    ending = parse_endings(table.text("state"), table.text("exit_code"), kill_codes)
    by_reason = parse_endings(table.text("reason"), [""] * len(table))
    ending = np.where(np.isin(by_reason, list(KILLED_FOR.values())), by_reason, ending)
    ending[table.flags("killed", "yes or no") == 1] = Ending.KILLED
    return ending


def _gpu_counts(table: Table) -> Floats:
    try:
        return np.ceil(table.non_negative("gpus", optional=True))
    except InputError:  # The column may hold the GPUs' names, and sizing can do without it.
        return unknown(len(table))


def _times_s(table: Table, column: str) -> Floats:
    return table.durations_s(column, heading_unit(table.labels[column]))


def _amounts(table: Table, column: str, resource: str) -> Floats:
    if resource == "cores":
        return table.non_negative(column, optional=True)
    return table.sizes_mb(column)
