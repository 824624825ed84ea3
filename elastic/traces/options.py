"""Our names for the columns of a job log, and the options with which a user describes a log."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from typing import TypeVar
from zoneinfo import ZoneInfo

from elastic.common.errors import InputError, suggest
from elastic.common.tables.cells import UNIT_S
from elastic.common.tables.headings import Headings


def _timestamp_names(*events: str) -> list[str]:
    """The usual headings for the moment of an event, such as `start_ts` for `start`."""
    forms = ("{}_timestamp", "{}_ts", "{}_datetime", "time_{}", "{}_date")
    return [form.format(event) for form in forms for event in events]


SPELLINGS = {
    "job_id": ("id", "name"),
    "user": ("username",),
    "submit_time": (
        *("submission_time", "submit", "arrival_time", "submitted_time", "submitted"),
        *("submitted_at", "creation_time", "create_time", "created_at", "arrival", "time"),
        *_timestamp_names("submit", "submission", "arrival", "creation"),
        "queued_timestamp",
    ),
    "start_time": (
        *("start", "started", "started_at", "scheduled_time", "started_time", "scheduled_at"),
        *_timestamp_names("start"),
    ),
    "end_time": (
        *("end", "finish_time", "finished", "finished_at", "ended_at", "deletion_time"),
        *_timestamp_names("end", "finish"),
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
    "cpus": ("num_cpus", "cpu_num", "n_cpus", "cpu_count"),
    "memory_gb": ("mem_gb",),
    "card_share": (),
    "gpu_util": (
        *("gpu_utilization", "gpu_utilisation", "gpu_util_pct", "gpu_util_percent"),
        *("avg_gpu_util", "mean_gpu_util", "gpu_util_avg", "gpu_util_mean"),
    ),
    "reservation": (),
    "node_list": (),
    "time_limit": (
        *("requested_time", "req_time", "requested_walltime", "walltime_requested"),
        *("walltime_limit", "wall_time"),
    ),
    "eligible_time": ("eligible", "eligible_at", *_timestamp_names("eligible")),
    "restart_delay": (),
    "elastic": ("is_elastic",),
}
"""Our name for each column of a job log, with its other usual names, the likeliest first."""
TIMESTAMP_COLUMNS = ("submit_time", "start_time", "end_time", "deadline", "eligible_time")
TIME_COLUMNS = (*TIMESTAMP_COLUMNS, "duration", "wait_time", "time_limit", "restart_delay")
_COUNT_COLUMNS = ("samples", "gpus", "batch", "min_gpus", "max_gpus", "min_batch", "max_batch")


T = TypeVar("T")


@dataclass(frozen=True)
class LogOptions:
    """What a job log does not say itself. Each field is the command-line option of the same name.

    Args:
        column: The log's heading for a column, by our name for it, as `{"gpus": "NCPUS"}`.
        columns: The names of all the fields, in order, of a file with no header.
        time_unit: The unit of a column's numbers, such as `ms`, by our name for the column. The key
            `*` stands for each column whose heading names no unit.
        date_format: How dates are spelled, in the codes of `strptime`.
        timezone: The zone of the dates that name none, as `Europe/Berlin`. By default it is UTC.
        model: The profile of a model's jobs, by the model's name, which may hold `*` and `?`.
        samples: The work of a model's jobs where the log gives none, by such a name.
        include_running: Whether unfinished jobs count, for as long as they had run.
        gaps: The column that holds each job's time since the one before, in place of submit times.
        gpu_tres: The type of GPU, or "", by each id that counts GPUs in Slurm's database.

    Raises:
        InputError: A column, a unit, a format or a zone is unknown, or two options clash.
    """

    column: Mapping[str, str] = field(default_factory=dict)
    columns: Sequence[str] | None = None
    time_unit: Mapping[str, str] = field(default_factory=dict)
    date_format: str | None = None
    timezone: str | None = None
    model: Mapping[str, str] = field(default_factory=dict)
    samples: Mapping[str, float] = field(default_factory=dict)
    include_running: bool = True
    gaps: str | None = None
    gpu_tres: Mapping[int, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.headings()  # refuses a column that is not one of ours
        if self.gaps and "submit_time" in self.column:
            raise InputError("--gaps and --column submit_time both give the arrivals. Drop one.")
        for ours, unit in self.time_unit.items():
            if ours not in ("*", *TIME_COLUMNS):
                hint = suggest(ours, TIME_COLUMNS)
                raise InputError(f"--time-unit: {ours} is not a time. {hint}")
            if unit.lower() not in UNIT_S:
                raise InputError(f"--time-unit {unit} is unknown. Use ns, us, ms, s, min, h or d.")
        for count in self.samples.values():
            if not 0 < count < math.inf:
                raise InputError(f"--samples must be above zero, not {count:g}.")
        if self.date_format is not None and not _is_date_format(self.date_format):
            raise InputError("--date-format takes strptime's codes. Write it as '%d/%m/%Y %H:%M'.")
        if self.timezone is not None:
            try:
                ZoneInfo(self.timezone)
            except (KeyError, ValueError, OSError):
                fix = "Write it as Europe/Berlin."
                raise InputError(f"--timezone {self.timezone} is unknown. {fix}") from None

    def headings(self, spellings: Mapping[str, Sequence[str]] = SPELLINGS) -> Headings:
        """The columns to read: those with these `spellings`, and those that the user chose."""
        chosen, chosen_by = dict(self.column), {}
        if self.gaps:
            chosen["submit_time"], chosen_by["submit_time"] = self.gaps, "--gaps "
        units = dict.fromkeys(TIME_COLUMNS, UNIT_S)
        return Headings(spellings, chosen, units, numeric=_COUNT_COLUMNS, chosen_by=chosen_by)


def match_models(patterns: Mapping[str, T], models: Iterable[str]) -> dict[str, T]:
    """For each model, the value under its own name, or else under the first pattern it matches."""
    values = {}
    for model in set(models):
        name = model.casefold()
        keys = [key for key in patterns if key.casefold() == name]
        keys += [key for key in patterns if fnmatchcase(name, key.casefold())]
        if keys:
            values[model] = patterns[keys[0]]
    return values


def _is_date_format(date_format: str) -> bool:
    try:
        datetime.strptime(datetime.now(UTC).strftime(date_format), date_format)
    except (ValueError, re.error):
        return False
    return "%" in date_format
