"""Joining logs of one cluster, such as an export for each month, so that no job counts twice."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from elastic.common.diagnostics import DOUBT, Diagnostic
from elastic.common.errors import InputError
from elastic.sites.slurm import states
from elastic.traces.trace import Trace
from elastic.traces.work import EXPORT_GAP_S, first_runs

_MIN_GAP_S, _MIN_GAP_SHARE = 86_400, 0.1  # of the shorter log's span


def join_traces(traces: Sequence[Trace]) -> Trace:
    """One trace of the jobs of several logs. A job that several list is taken once, and whole.

    Args:
        traces: Logs of one cluster, in any order. They may overlap.

    Raises:
        InputError: There is no log, or only some of them have dates.
    """
    if not traces:
        raise InputError("There is no log. Name at least one.")
    if len(traces) == 1:
        return traces[0]
    parts = sorted(_on_one_clock(traces), key=lambda one: one.span_s())
    joined = Trace.concatenated(parts)
    log_of_row = np.repeat(np.arange(len(parts)), list(map(len, parts)))
    rows_of_job: dict[Hashable, list[int]] = defaultdict(list)
    for row, key in enumerate(key for part in parts for key in _job_keys(part)):
        rows_of_job[key].append(row)

    merger = _RowMerger(joined)
    for rows in rows_of_job.values():
        if log_of_row[rows[0]] != log_of_row[rows[-1]]:
            merger.merge(rows)
    merger.drop_pending_arrays(log_of_row)
    trace = merger.trace()
    start_s = np.where(trace.has_work(), trace.submit_time + trace.amounts("logged_wait_s"), np.nan)
    # Each log's own start is no longer the start of anything.
    notes = [one for one in trace.diagnostics if one.code != "traces.export_window"]
    gaps = list(_gaps_s(parts))
    doubts = [
        Diagnostic("traces.gap_between_logs", DOUBT, gap_s=end_s - start_s, log=name)
        for name, (start_s, end_s) in gaps
    ]
    return replace(
        trace,
        source=" + ".join(Path(part.source).name for part in parts),
        first_run=first_runs(trace.job_id, trace.texts("state"), start_s),
        window_start_s=parts[0].window_start_s,
        window_end_s=max(parts, key=lambda one: one.span_s()[1]).window_end_s,
        gaps_s=tuple(gap_s for _, gap_s in gaps),
        diagnostics=list(dict.fromkeys([*doubts, *notes])),
    )


def _on_one_clock(traces: Sequence[Trace]) -> list[Trace]:
    epochs_s = [trace.epoch_s for trace in traces if trace.epoch_s is not None]
    if not epochs_s:
        return list(traces)
    for trace in traces:
        if trace.epoch_s is None:
            raise InputError(f"{trace.source} has no dates, and another log has. Give it dates.")
    first_s = min(epochs_s)
    return [
        replace(trace.shifted(epoch_s - first_s), epoch_s=first_s)
        for trace, epoch_s in zip(traces, epochs_s, strict=True)
    ]


def _job_keys(trace: Trace) -> Iterator[Hashable]:
    """What tells each row's job from all others. Ids are reused, so its submission is a part."""
    submit_s = np.nan_to_num(trace.submit_time).round().tolist()
    if trace.job_id != [str(number) for number in range(1, len(trace) + 1)]:
        yield from zip(trace.job_id, submit_s, strict=True)
        return
    seen = Counter[Hashable]()  # the ids are only the rows' numbers
    for key in zip(submit_s, trace.user, trace.gpus.tolist(), strict=True):
        seen[key] += 1
        yield key, seen[key]


class _RowMerger:
    """Keeps one row for each run of a job that several logs list."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._states = trace, trace.texts("state")
        self._start_s = trace.submit_time + trace.amounts("logged_wait_s")
        self._duration_s = trace.duration.copy()
        self._is_kept = np.ones(len(trace), bool)

    def merge(self, rows: list[int]) -> None:
        """Merge one job's rows: those where it still waited or ran, or was cut by --truncate."""
        start_s, duration_s = self._start_s, self._duration_s
        ran = [row for row in rows if not np.isnan(start_s[row] + duration_s[row])]
        self._is_kept[rows] = False
        self._is_kept[ran or rows[-1:]] = True
        for row, later in pairwise(sorted(ran, key=lambda at: (start_s[at], duration_s[at]))):
            end_s = start_s[row] + duration_s[row]
            is_rerun = states.canonical_name(self._states[row]) in states.MAY_RUN_AGAIN
            goes_on = not is_rerun and start_s[later] <= end_s + EXPORT_GAP_S
            if goes_on or start_s[later] == start_s[row]:
                duration_s[later] = max(start_s[later] + duration_s[later], end_s) - start_s[row]
                start_s[later], self._is_kept[row] = start_s[row], False

    def drop_pending_arrays(self, log_of_row: np.ndarray) -> None:
        """Drop each row such as `12_[4-9]` if a later log has that array's own tasks."""
        trace, last_log = self._trace, dict[str, int]()
        for job_id, log in zip(trace.job_id, log_of_row.tolist(), strict=True):
            if "_" in job_id:
                last_log[job_id.partition("_")[0]] = log
        for row, job_id in enumerate(trace.job_id):
            if "_[" in job_id and last_log[job_id.partition("_")[0]] > log_of_row[row]:
                self._is_kept[row] &= states.canonical_name(self._states[row]) != states.PENDING

    def trace(self) -> Trace:
        """The rows that are left."""
        trace = replace(self._trace, duration=self._duration_s)
        if trace.logged_wait_s is not None:
            trace = replace(trace, logged_wait_s=self._start_s - trace.submit_time)
        return trace.take(np.flatnonzero(self._is_kept))


def _gaps_s(parts: Sequence[Trace]) -> Iterator[tuple[str, tuple[float, float]]]:
    """Each stretch between two logs that neither covers, after the name of the later log."""
    spans_s = [part.span_s() for part in parts]
    for at, (start_s, end_s) in enumerate(spans_s[1:], 1):
        covered_s = max(last_s for _, last_s in spans_s[:at])
        shorter_s = min(end_s - start_s, spans_s[at - 1][1] - spans_s[at - 1][0])
        if start_s - covered_s > max(_MIN_GAP_S, _MIN_GAP_SHARE * shorter_s):
            yield Path(parts[at].source).name, (covered_s, start_s)
