"""How much work each row of a log holds, and which rows cannot say."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from itertools import compress
from typing import NamedTuple, TypeVar

import numpy as np

from elastic.common.diagnostics import ASSUMPTION
from elastic.common.tables import Bools, Floats, Table
from elastic.traces.clock import Times
from elastic.traces.formats.log import (
    INCOMPLETE,
    NEVER_STARTED,
    RUNNING_STATES,
    STILL_RUNNING,
    WAITING_STATES,
    Log,
    one_reason_each,
)
from elastic.traces.options import LogOptions
from elastic.traces.run_times import run_times_s
from elastic.traces.window import rejoin

T = TypeVar("T")

BEGAN_BEFORE = "began before the log"


class Work(NamedTuple):
    duration_s: Floats
    samples: Floats
    left_out: dict[str, Bools]


def read_work(log: Log, times: Times, options: LogOptions) -> Work:
    table = log.table
    samples = table.non_negative("samples", optional=True)
    duration_s = run_times_s(log, times, ~np.isnan(samples), options)
    if log.is_export:
        rejoin(log, times, duration_s)
    if options.samples:
        given = by_model(options.samples, table.text("model"))
        told = np.array([given.get(model, np.nan) for model in table.text("model")])
        samples = np.where(np.isnan(samples) & np.isnan(duration_s), told, samples)

    started, ended = ~np.isnan(times.start_s), ~np.isnan(times.end_s)
    unknown = np.isnan(duration_s) & np.isnan(samples)
    waiting, running = _in_state(table, WAITING_STATES), _in_state(table, RUNNING_STATES)
    never = waiting & ~started
    if "start_time" in table and started.any():
        did_nothing = unknown | (duration_s == 0)
        never |= ~started & (did_nothing if log.trusts_duration else did_nothing | ended)
    elif "start_time" in table:
        never |= unknown
    elif started.any():  # by their waits
        never |= unknown & ~started
    unfinished = running & ~ended
    if "end_time" in table and "state" not in table:
        unfinished |= started & ~ended & unknown

    if options.include_running and (rows := unfinished & ~never).any():
        last_s = np.nanmax([times.submit_s, times.start_s, times.end_s])
        duration_s = np.where(rows & unknown, last_s - times.start_s, duration_s)
        unknown, unfinished = unknown & np.isnan(duration_s), unfinished & ~rows
        log.note("traces.unfinished_jobs", ASSUMPTION, jobs=rows.sum())
    if count := int((running & ended & ~never).sum()):
        log.note("traces.running_with_end", ASSUMPTION, jobs=count)

    reasons = [
        *log.left_out.items(),
        (BEGAN_BEFORE, never & np.isnan(times.submit_s) & ~waiting),
        (NEVER_STARTED, never),
        (STILL_RUNNING, unfinished),
        ("ends before it starts", unknown & (times.end_s < times.start_s)),
        (INCOMPLETE, unknown & started & ("end_time" in table)),
    ]
    left_out, usable = one_reason_each(reasons, len(table))
    _reject_workless(table, unknown & usable, options)
    return Work(np.where(usable, duration_s, np.nan), np.where(usable, samples, np.nan), left_out)


def by_model(patterns: Mapping[str, T], models: Iterable[str]) -> dict[str, T]:
    """For each model, what its own name is given, or else the first pattern that it matches."""
    found = {}
    for model in set(models):
        name = model.casefold()
        matches = [key for key in patterns if key.casefold() == name]
        matches += [key for key in patterns if fnmatchcase(name, key.casefold())]
        if matches:
            found[model] = patterns[matches[0]]
    return found


def _in_state(table: Table, states: tuple[str, ...]) -> Bools:
    if "state" not in table:
        return np.zeros(len(table), bool)
    return np.array([state.strip().lower() in states for state in table.columns["state"]], bool)


def _reject_workless(table: Table, rows: Bools, options: LogOptions) -> None:
    if options.samples and "model" in table:
        models = ", ".join(list(dict.fromkeys(compress(table.text("model"), rows)))[:20])
        table.reject(rows, "model", f"has no work. Give --samples MODEL=COUNT for: {models}.")
    column = next(name for name in ("duration", "samples", "gpus") if name in table)
    table.reject(
        rows,
        column,
        "leaves the job with no work. Give its duration or samples, or delete the row.",
    )
