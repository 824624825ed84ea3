"""The JSON job log of Microsoft's Philly trace, where a job is a list of attempts."""

from typing import Any

import numpy as np

from elastic.common.diagnostics import ASSUMPTION
from elastic.common.records import JsonEntry, checked
from elastic.common.tables import Floats
from elastic.common.tables.headings import Headings
from elastic.common.tables.layout import table_of
from elastic.traces.formats.log import INCOMPLETE, NEVER_STARTED, Log
from elastic.traces.options import LogOptions

_HEADER = ("jobid", "user", "vc", "status", "submitted_time", "start_time", "run_time", "gpus")
_TIMES = ("start_time", "end_time")


class _Server(JsonEntry):
    gpus: tuple[str, ...] = ()


class _Attempt(JsonEntry):
    start_time: str | None = None
    end_time: str | None = None
    detail: list[_Server] | None = None


class _PhillyJob(JsonEntry):
    jobid: str
    user: str | None = None
    vc: str | None = None
    status: str | None = None
    submitted_time: str | None
    attempts: list[_Attempt] | None = None


def recognises(content: Any) -> bool:
    first = content[0] if isinstance(content, list) and content else None
    return isinstance(first, dict) and "submitted_time" in first


def read(source: str, content: Any, options: LogOptions) -> Log:
    """A job's run time is the sum of its attempts, on the most GPUs that any of them held."""
    jobs = [job for _, job in checked(source, _PhillyJob, content)]
    attempts = [(row, attempt) for row, job in enumerate(jobs) for attempt in job.attempts or ()]
    times = table_of(
        source,
        _TIMES,
        ((row + 1, (one.start_time or "", one.end_time or "")) for row, one in attempts),
        Headings(dict.fromkeys(_TIMES, ())),
        place="job",
    )
    start_s, end_s = times.timestamps(
        *_TIMES, date_format=options.date_format, timezone=options.timezone
    )
    of_job = np.array([row for row, _ in attempts], int)
    is_last = np.diff(of_job, append=len(jobs)) > 0
    is_open = is_last & ~np.isnan(start_s) & np.isnan(end_s)
    last_s = np.nanmax([*start_s, *end_s, -np.inf])
    run_s = np.where(is_open, last_s, end_s) - start_s

    def total(values: Any) -> Floats:
        return np.bincount(of_job, values, len(jobs)).astype(float)

    timed, running = run_s >= 0, total(is_open) > 0
    durations_s = total(np.where(timed, run_s, 0)).tolist()
    rows = ((row + 1, _row(job, durations_s[row], running[row])) for row, job in enumerate(jobs))
    log = Log(
        table_of(source, _HEADER, rows, options.headings(), place="job"),
        left_out={
            NEVER_STARTED: total(~np.isnan(start_s) | ~np.isnan(end_s)) == 0,
            INCOMPLETE: total(timed) == 0,
        },
        trusts_duration=True,
    )
    if untimed := int((~timed & (total(timed) > 0)[of_job]).sum()):
        log.note("traces.untimed_attempts", ASSUMPTION, attempts=untimed)
    return log


def _row(job: _PhillyJob, duration_s: float, is_running: bool) -> list[str]:
    attempts = job.attempts or ()
    gpus = max((sum(len(s.gpus) for s in one.detail or ()) for one in attempts), default=0)
    start = attempts[0].start_time if attempts else None
    status = "running" if is_running else job.status
    cells = job.jobid, job.user, job.vc, status, job.submitted_time, start
    return [*(cell or "" for cell in cells), str(duration_s), str(gpus)]
