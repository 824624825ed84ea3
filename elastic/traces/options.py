"""What a user may say about a log, where the log does not say it itself."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from elastic.common.errors import InputError, suggest
from elastic.common.tables.headings import Headings
from elastic.common.tables.times import UNIT_S


def _stamps(*events: str) -> list[str]:
    forms = ("{}_timestamp", "{}_ts", "{}_datetime", "time_{}", "{}_date")
    return [form.format(event) for form in forms for event in events]


SPELLINGS = {
    "job_id": ("id", "name"),
    "user": ("username",),
    "submit_time": (
        *("submission_time", "submit", "arrival_time", "submitted_time", "submitted"),
        *("submitted_at", "creation_time", "create_time", "created_at", "arrival", "time"),
        *_stamps("submit", "submission", "arrival", "creation"),
        "queued_timestamp",
    ),
    "start_time": (
        *("start", "started", "started_at", "scheduled_time", "started_time", "scheduled_at"),
        *_stamps("start"),
    ),
    "end_time": (
        *("end", "finish_time", "finished", "finished_at", "ended_at", "deletion_time"),
        *_stamps("end", "finish"),
    ),
    "wait_time": (
        *("wait", "waiting_time", "waited", "wait_duration", "queue_wait", "queue_wait_time"),
        *("queue_time", "queueing_time", "queuing_time", "queue_duration", "time_in_queue"),
        *("queue_delay", "queueing_delay", "queuing_delay", "pending_time"),
    ),
    "state": ("status", "pod_phase", "final_status"),
    "duration": ("run_time", "elapsed", "elapsed_time"),
    "samples": (),
    "gpus": ("num_gpu", "num_gpus", "gpu_num", "n_gpus", "gpu_count", "gpu", "num_replicas"),
    "gpu_milli": (),
    "batch": ("batch_size", "global_batch", "global_batch_size"),
    "profile": (),
    "model": ("model_name", "application"),
    "min_gpus": (),
    "max_gpus": (),
    "min_batch": (),
    "max_batch": (),
    "deadline": (),
    "job_name": ("name",),
    "partition": ("partition_name", "queue_name"),
    "gpu_type": ("gpu_model",),
    "account": ("project",),
    "qos": (),
    "nodes": ("num_nodes", "node_num", "n_nodes", "nnodes", "node_count"),
    "time_limit": (
        *("requested_time", "req_time", "requested_walltime", "walltime_requested"),
        *("walltime_limit", "wall_time"),
    ),
    "eligible_time": ("eligible", "eligible_at", *_stamps("eligible")),
    "restart_delay": (),
    "elastic": ("is_elastic",),
}
CLOCK_COLUMNS = ("submit_time", "start_time", "end_time", "deadline", "eligible_time")
TIME_COLUMNS = (*CLOCK_COLUMNS, "duration", "wait_time", "time_limit", "restart_delay")
_COUNTS = ("samples", "gpus", "batch", "min_gpus", "max_gpus", "min_batch", "max_batch")


@dataclass(frozen=True)
class LogOptions:
    """Each field is a command-line option. Patterns of model names may hold `*` and `?`."""

    column: Mapping[str, str] = field(default_factory=dict)
    """Our name for a column -> the log's."""
    columns: Sequence[str] | None = None
    """The fields of a file with no header."""
    time_unit: Mapping[str, str] = field(default_factory=dict)
    """Our name for a column -> the unit of its numbers. `*` is each whose heading names none."""
    date_format: str | None = None
    timezone: str | None = None
    """Of the dates that name none."""
    model: Mapping[str, str] = field(default_factory=dict)
    """A pattern of model names -> their profile."""
    samples: Mapping[str, float] = field(default_factory=dict)
    """A pattern of model names -> the work of such a job, where the log gives none."""
    include_running: bool = False
    """Whether to replay unfinished jobs, for as long as they have run."""
    gaps: str | None = None
    """The column that holds each job's time since the one before, in place of submit times."""
    gpu_tres: Mapping[int, str] = field(default_factory=dict)
    """Where Slurm's resources are numbered: each number that counts GPUs -> their type, or ""."""

    def __post_init__(self) -> None:
        self.headings()  # refuses a column that is not one of ours
        if self.gaps and "submit_time" in self.column:
            raise InputError("--gaps and --column submit_time both give the arrivals. Drop one.")
        for ours, unit in self.time_unit.items():
            if ours not in ("*", *TIME_COLUMNS):
                raise InputError(
                    f"--time-unit: {ours} is not a time. {suggest(ours, TIME_COLUMNS)}"
                )
            if unit.lower() not in UNIT_S:
                raise InputError(f"--time-unit {unit} is unknown. Use ns, us, ms, s, min, h or d.")
        for count in self.samples.values():
            if not 0 < count < math.inf:
                raise InputError(f"--samples must be above zero, not {count:g}.")
        if self.date_format is not None:
            _check_date_format(self.date_format)
        if self.timezone is not None:
            _check_timezone(self.timezone)

    def headings(self, spellings: Mapping[str, Sequence[str]] = SPELLINGS) -> Headings:
        chosen = {**self.column, "submit_time": self.gaps} if self.gaps else self.column
        options = {"submit_time": "--gaps "} if self.gaps else {}
        units = dict.fromkeys(TIME_COLUMNS, UNIT_S)
        return Headings(spellings, chosen, units, numeric=_COUNTS, options=options)


def _check_date_format(spelling: str) -> None:
    try:
        datetime.strptime(datetime.now(UTC).strftime(spelling), spelling)
    except (ValueError, re.error):
        spelling = ""
    if "%" not in spelling:
        raise InputError("--date-format takes strptime's codes. Write it as '%d/%m/%Y %H:%M'.")


def _check_timezone(name: str) -> None:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise InputError(f"--timezone {name} is unknown. Write it as Europe/Berlin.") from None
