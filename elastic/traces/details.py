"""What a log may add about each job: where it ran, for whom, and under what time limit.

Logs use these names for other things too, so a column that cannot be read is passed over.
"""

from collections.abc import Callable
from functools import partial
from sys import intern
from typing import Any

import numpy as np

from elastic.common.diagnostics import WARNING
from elastic.common.errors import InputError
from elastic.common.tables import Floats, Table
from elastic.traces.clock import MAX_TIME_S, Times, unit_s_of
from elastic.traces.formats.log import Log
from elastic.traces.options import LogOptions

TEXTS = ("job_name", "state", "partition", "gpu_type", "account", "qos")
_NO_LIMIT = {"unlimited", "partition_limit", "invalid", "infinite", "inf", "-", "-1"}
_FLAGS = {"": np.nan} | dict.fromkeys(("true", "yes", "y", "1", "1.0"), 1.0)
_FLAGS |= dict.fromkeys(("false", "no", "n", "0", "0.0"), 0.0)
_LONGEST_LIMIT_S = 10 * 365 * 86_400  # databases write "no limit" as their largest number
_OVERRUN_S = 300


def read_details(log: Log, times: Times, duration_s: Floats, options: LogOptions) -> dict[str, Any]:
    """By `Trace`'s names, those that any job has."""
    table = log.table
    found: dict[str, Any] = {
        name: list(map(intern, cells))
        for name in TEXTS
        if name in table and any(cells := table.text(name))
    }

    if table.labels.get("job_name") == table.labels.get("job_id"):
        found.pop("job_name", None)

    def unit_s(column: str) -> float | None:
        return unit_s_of(table, options, column) or log.units_s.get(column)

    readers: dict[str, Callable[[], Floats]] = {
        "nodes": partial(_nodes, table),
        "time_limit": partial(_time_limits_s, table, unit_s("time_limit"), duration_s),
        "restart_delay": partial(_restart_delays_s, table, unit_s("restart_delay")),
        "elastic": partial(_flags, table),
    }
    # No job starts before it is eligible, nor is eligible before it is submitted.
    eligible_s = np.fmax(np.fmin(times.eligible_s, times.submit_s + times.wait_s), times.submit_s)
    amounts = {"eligible_time": np.where(np.isnan(times.eligible_s), np.nan, eligible_s)}
    for name, read in readers.items():
        try:
            if name in table and table.labels[name] != table.labels.get("duration"):
                amounts[name] = read()
        except InputError as error:
            if name in options.column:
                raise
            log.note("traces.unused_column", WARNING, column=table.labels[name], error=str(error))
    return found | {name: values for name, values in amounts.items() if (values == values).any()}


def _nodes(table: Table) -> Floats:
    counts = table.counts("nodes", least=0, default=0)
    return np.where(counts > 0, counts, np.nan)


def _time_limits_s(table: Table, unit_s: float | None, duration_s: Floats) -> Floats:
    cells = table.text("time_limit")
    blanks = {cell: "" for cell in set(cells) if cell.lower() in _NO_LIMIT}
    cells = list(map(blanks.get, cells, cells))
    limit_s = table.derived("limit", "time_limit", cells).durations_s("limit", unit_s)
    limit_s[(limit_s == 0) | (limit_s > _LONGEST_LIMIT_S)] = np.nan
    overran = duration_s > 2 * limit_s + _OVERRUN_S
    if 4 * overran.sum() > (duration_s + limit_s > 0).sum():
        table.reject(
            overran,
            "time_limit",
            "is far less than the job ran, as are many others. If these are not seconds, give "
            "--time-unit time_limit=min or h.",
        )
    return limit_s


def _restart_delays_s(table: Table, unit_s: float | None) -> Floats:
    delay_s = table.durations_s("restart_delay", unit_s)
    table.reject(delay_s > MAX_TIME_S / 100, "restart_delay", "is decades. Correct it.")
    return delay_s


def _flags(table: Table) -> Floats:
    flags = np.array([_FLAGS.get(cell.lower(), -1) for cell in table.text("elastic")], float)
    table.reject(flags < 0, "elastic", "is not true or false. Correct it.")
    return flags
