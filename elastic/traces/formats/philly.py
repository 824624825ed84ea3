"""The JSON job log of Microsoft's Philly trace, where a job is a list of attempts."""

from typing import Any

import numpy as np

from elastic.common.diagnostics import ASSUMPTION
from elastic.common.records import JsonEntry, validated_jobs
from elastic.common.tables import Floats
from elastic.common.tables.headings import Headings
from elastic.common.tables.layout import table_from_rows
from elastic.traces.formats.log import INCOMPLETE, NEVER_STARTED, Log, LogFile

_HEADER = ("jobid", "user", "vc", "status", "submitted_time", "start_time", "run_time", "gpus")
_TIMES = ("start_time", "end_time")


class _Server(JsonEntry):
    """One server of an attempt, with the names of the GPUs that were held on it."""

    gpus: tuple[str, ...] = ()


class _Attempt(JsonEntry):
    """One run of a job."""

    start_time: str | None = None
    end_time: str | None = None
    detail: list[_Server] | None = None


class _PhillyJob(JsonEntry):
    """One entry of the log. `vc` is its virtual cluster."""

    jobid: str
    user: str | None = None
    vc: str | None = None
    status: str | None = None
    submitted_time: str | None
    attempts: list[_Attempt] | None = None


def recognises(file: LogFile) -> bool:
    """Whether the file is a JSON list whose first entry has a `submitted_time`."""
    first = file.json[0] if isinstance(file.json, list) and file.json else None
    return isinstance(first, dict) and "submitted_time" in first


def read(file: LogFile) -> Log:
    """A job's run time is the sum of its attempts, on the most GPUs that any of them held."""
    options = file.options
    jobs = validated_jobs(file.source, _PhillyJob, file.json)
    attempts = [
        (number, (attempt.start_time or "", attempt.end_time or ""))
        for number, job in enumerate(jobs, 1)
        for attempt in job.attempts or ()
    ]
    times = table_from_rows(
        file.source, _TIMES, attempts, Headings(dict.fromkeys(_TIMES, ())), place="job"
    )
    start_s, end_s = times.timestamps(
        *_TIMES, date_format=options.date_format, timezone=options.timezone
    )
    job_of_attempt = np.array(times.lines, int) - 1

    def sum_by_job(values: Any) -> Floats:
        return np.bincount(job_of_attempt, values, len(jobs)).astype(float)

    # A job's last attempt, if it has no end, has run until the last moment in the log.
    is_last = np.diff(job_of_attempt, append=len(jobs)) > 0
    is_open = is_last & ~np.isnan(start_s) & np.isnan(end_s)
    run_s = np.where(is_open, np.nanmax([*start_s, *end_s, -np.inf]), end_s) - start_s
    is_timed = run_s >= 0
    durations_s = sum_by_job(np.where(is_timed, run_s, 0)).tolist()
    rows = map(_row, jobs, durations_s, sum_by_job(is_open) > 0)
    table = table_from_rows(
        file.source, _HEADER, enumerate(rows, 1), options.headings(), place="job"
    )
    has_run_time = sum_by_job(is_timed) > 0
    never_started = sum_by_job(~np.isnan(start_s) | ~np.isnan(end_s)) == 0
    left_out = {NEVER_STARTED: never_started, INCOMPLETE: ~has_run_time}
    log = Log(table, left_out, duration_is_run_time=True)
    if untimed := int((~is_timed & has_run_time[job_of_attempt]).sum()):
        log.note("traces.untimed_attempts", ASSUMPTION, attempts=untimed)
    return log


def _row(job: _PhillyJob, duration_s: float, is_running: bool) -> list[str]:
    """A job's cells, in the order of `_HEADER`."""
    attempts = job.attempts or ()
    gpus = [sum(len(server.gpus) for server in attempt.detail or ()) for attempt in attempts]
    start = attempts[0].start_time if attempts else None
    status = "running" if is_running else job.status
    cells = job.jobid, job.user, job.vc, status, job.submitted_time, start
    return [*(cell or "" for cell in cells), str(duration_s), str(max(gpus, default=0))]
