"""Nextflow's trace file, with its units spelled out or raw (bytes and milliseconds)."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from elastic.common.diagnostics import ASSUMPTION, WARNING, Diagnostic
from elastic.common.tables import Bools, Floats, Ints, Table
from elastic.common.tables.headings import Headings, plain
from elastic.common.tables.sizes import BYTE_MB, split_unit
from elastic.sizing.checks import most_cores
from elastic.sizing.logs.endings import endings
from elastic.sizing.usage import Doubt, Ending, Readings, Usage, if_sampled

SPELLINGS = {
    "category": ("process",),
    "task_name": ("name",),
    "wall_time": ("realtime", "duration"),
    "peak_rss": ("rss",),
    "%cpu": (),
    "written": ("write_bytes", "wchar"),
    # These four are what the task asked for.
    **dict.fromkeys(("memory", "cpus", "disk", "time"), ()),
    **dict.fromkeys(("task_id", "hash", "native_id", "status", "exit", "attempt"), ()),
}
NO_EXIT_STATUS = (-1, 2**31 - 1)
"""Of a task whose wrapper was killed while or before it wrote one. A trace shows the last as -."""
_NEAR_TIME_LIMIT = 0.95
_TAG = re.compile(r"\s\(.*", re.S)
_FIELDS = "Add {} to trace.fields, and run the pipeline again."


def recognises(header: Sequence[str]) -> bool:
    names = set(map(plain, header))
    is_its_own = names & {"hash", "nativeid"} or {"name", "status", "exit", "peakrss"} <= names
    if "realtime" in names:
        return bool(is_its_own or names & {"peakrss", "rss", "cpu"})
    return bool(is_its_own and "duration" in names)


def headings(chosen: Mapping[str, str]) -> Headings:
    return Headings(SPELLINGS, chosen)


def usage_in(table: Table, kill_codes: Collection[int]) -> Usage:
    table.require("wall_time")
    table = table.dashes_as_blanks()
    loads = table.derived("%cpu", "%cpu", [cell.rstrip("% ") for cell in table.text("%cpu")])
    names = table.text("task_name")
    categories = table.text("category") if "category" in table else [_TAG.sub("", n) for n in names]
    memory = Readings.of(
        if_sampled(table.sizes_mb("peak_rss", BYTE_MB)), table.sizes_mb("memory", BYTE_MB)
    )
    cores = Readings.of(
        loads.non_negative("%cpu", optional=True) / 100, table.non_negative("cpus", optional=True)
    )
    time_s = table.durations_s("wall_time", 1e-3)
    vanished = _vanished(table, time_s, memory.requested)
    ending = endings(table.text("status"), table.text("exit"), kill_codes)
    usage = Usage(
        table.source,
        categories,
        time_s,
        np.where(vanished, Ending.KILLED, ending),
        {
            "memory": replace(memory, rounding=_rounding_mb(table.text("peak_rss"))),
            "cores": cores.without(cores.peak > most_cores(cores.requested), Doubt.OVER_ALLOCATION),
            "disk": Readings.of(
                table.sizes_mb("written", BYTE_MB), table.sizes_mb("disk", BYTE_MB)
            ),
        },
        # A resumed run lists the tasks that it took from the cache again.
        identity=[key and f"{key} {n}" for key, n in zip(table.text("hash"), names, strict=True)],
        notes={
            "cores": Diagnostic("sizing.nextflow_cores", ASSUMPTION),
            "disk": Diagnostic("sizing.nextflow_disk", ASSUMPTION),
        },
        on_request=frozenset({"disk"}),
        fixes={
            "memory": _FIELDS.format("peak_rss"),
            "cores": _FIELDS.format("%cpu"),
            "disk": _FIELDS.format("write_bytes"),
            "gpu_memory": "Nextflow does not trace it. Under Slurm, sacct may have it.",
        },
    )
    if count := vanished.sum():
        usage = usage.with_diagnostics(Diagnostic("sizing.nextflow_vanished", WARNING, count=count))
    # Rows are written as tasks end, which would put long ones last.
    order = np.argsort(table.numbers("task_id", optional=True), kind="stable")
    attempts = table.numbers("attempt", optional=True)[order]
    return _with_tries_merged(usage.take(order), [names[at] for at in order], attempts)


def _vanished(table: Table, time_s: Floats, limit_mb: Floats) -> Bools:
    """The tasks that the scheduler ended, where the trace shows no cause other than memory."""
    states = np.array([state.upper() for state in table.text("status")], object)
    unknown = {"", *map(str, NO_EXIT_STATUS)} if "exit" in table else set()
    found: Bools = (states == "FAILED") & [code in unknown for code in table.text("exit")]
    if not found.any():
        return found
    if "native_id" in table:  # with none, it was never submitted
        found &= list(map(bool, table.text("native_id")))
    found &= ~(time_s >= _NEAR_TIME_LIMIT * table.durations_s("time", 1e-3))
    # One that then finished with no more memory had lost its node, or run out of time.
    names = table.text("task_name")
    finished = np.flatnonzero((states == "COMPLETED") | (states == "CACHED")).tolist()
    counts = Counter(names[at] for at in finished)
    enough_mb = {names[at]: limit_mb[at] for at in finished if counts[names[at]] == 1}
    is_cleared = np.array([enough_mb.get(name, np.nan) for name in names]) <= limit_mb
    return found & ~is_cleared


def _rounding_mb(cells: Sequence[str]) -> Floats:
    """Nextflow prints one decimal, so `1.2 GB` may be 1.25."""
    return np.array([0.05 * (split_unit(cell)[1] or 0) for cell in cells])


def _with_tries_merged(usage: Usage, names: Sequence[str], attempts: Floats) -> Usage:
    """A task's last try stands for it, and needs more than any earlier one was killed at."""
    memory, superseded = usage.readings["memory"], np.zeros(len(usage), bool)
    killed_at_mb = np.full(len(usage), np.nan)
    for earlier, later in _retries(names, usage.ending, attempts):
        superseded[earlier] = True
        memory.lost[later] = memory.lost[earlier]
        memory.lost_tries[later] = memory.lost_tries[earlier]
        killed_at_mb[later] = killed_at_mb[earlier]
        if usage.ending[earlier] == Ending.KILLED:
            limit_mb = memory.requested[earlier]
            memory.lost[later] += np.nan_to_num(limit_mb * usage.time_s[earlier])
            memory.lost_tries[later] += 1
            killed_at_mb[later] = np.fmax(killed_at_mb[later], limit_mb)
    # Limits count page cache too, so a second try often shows less than the first was killed at.
    np.fmax(memory.peak, killed_at_mb + 1, out=memory.peak)
    return usage.take(np.flatnonzero(~superseded))


def _retries(names: Sequence[str], ending: Ints, attempts: Floats) -> list[tuple[int, int]]:
    """Each failed row, with the row of that task's next try."""
    finished = Counter(name for name, e in zip(names, ending, strict=True) if e == Ending.FINISHED)
    failed: dict[tuple[str, float | None], list[int]] = {}
    pairs = []
    for row, (name, attempt) in enumerate(zip(names, attempts.tolist(), strict=True)):
        is_numbered = not np.isnan(attempt)
        # Tasks may share a name. With no attempt numbers, theirs cannot be told apart.
        if not name or not (is_numbered or finished[name] <= 1):
            continue
        waiting = failed.get((name, attempt - 1 if is_numbered else None))
        if waiting and ending[row] in (Ending.FINISHED, Ending.KILLED):
            pairs.append((waiting.pop(), row))
        if ending[row] in (Ending.KILLED, Ending.CUT_SHORT):
            failed.setdefault((name, attempt if is_numbered else None), []).append(row)
    return pairs
