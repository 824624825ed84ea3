"""Turning `sacct --json` into the rows that `--parsable2` gives.

The classes mirror the JSON's objects, with only the keys that we read.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field

from elastic.common.records import JsonEntry, validated_jobs
from elastic.common.tables import Table
from elastic.common.tables.headings import Headings
from elastic.common.tables.layout import table_from_rows

_NO_VALUE, _UNLIMITED = 0xFFFFFFFE, 0xFFFFFFFF
_START_FIXED_IN = (22, 5, 8)
_HEADER = (
    *("JobID", "JobName", "User", "Account", "Partition", "State", "Submit", "Eligible"),
    *("Start", "End", "ElapsedRaw", "AllocTRES", "ReqTRES", "NCPUS", "NNodes"),
    *("NTasks", "TotalCPU", "MaxRSS", "MaxDiskWrite", "TRESUsageInMax", "TRESUsageInTot"),
    *("ExitCode", "Suspended", "TimelimitRaw", "QOS", "NodeList", "Reservation"),
)


def _unwrapped(value: Any) -> Any:
    """A number, or None if it is unset. From release 23.02, 5 may be {"set": true, "number": 5}."""
    if isinstance(value, dict):
        is_set = value.get("set", True) and not value.get("infinite")
        value = value.get("number") if is_set else None
    return None if value in (_NO_VALUE, _UNLIMITED) else value


_Number = Annotated[
    Annotated[int, Field(gt=-(2**64), le=2**64)] | None, BeforeValidator(_unwrapped)
]
_Flags = Annotated[
    tuple[str, ...], BeforeValidator(lambda one: [one] if isinstance(one, str) else one)
]


class _Times(JsonEntry):
    """A job's `time`: moments in seconds since 1970, lengths in seconds, its limit in minutes."""

    submission: _Number
    eligible: _Number = None
    start: _Number = None
    end: _Number = None
    elapsed: _Number = None
    suspended: _Number = None
    limit: _Number = None

    @property
    def since_start_s(self) -> int:
        return (self.elapsed or 0) + (self.suspended or 0)

    @property
    def latest_s(self) -> int:
        """The latest moment that the job's record shows to have passed."""
        return max(self.submission or 0, self.end or (self.start or 0) + self.since_start_s)

    @property
    def starts_too_early(self) -> bool:
        """Whether `start` holds the Eligible time, and the job's end shows a later one."""
        if not (self.start and self.end and self.elapsed is not None):
            return False
        is_eligible_time = not self.eligible or self.start == self.eligible
        return is_eligible_time and self.start < self.end - self.since_start_s


class _State(JsonEntry):
    """A job's `state`, with its flags after it."""

    current: _Flags = ()


class _Resource(JsonEntry):
    """One entry of a list of TRES."""

    type: str
    name: str | None = None
    count: _Number = None


class _Resources(JsonEntry):
    """A job's `tres`."""

    allocated: tuple[_Resource, ...] = ()
    requested: tuple[_Resource, ...] = ()


class _Used(JsonEntry):
    """The resources that a step used: the most of any task, and the total."""

    max: tuple[_Resource, ...] = ()
    total: tuple[_Resource, ...] = ()


class _StepResources(JsonEntry):
    """A step's `tres`."""

    allocated: tuple[_Resource, ...] = ()
    # Despite their names, these are sacct's TRESUsageIn and TRESUsageOut.
    requested: _Used = _Used()
    consumed: _Used = _Used()


class _CpuTime(JsonEntry):
    """A step's CPU time."""

    seconds: _Number = None
    microseconds: _Number = None


class _StepTimes(JsonEntry):
    """A step's `time`."""

    start: _Number = None
    elapsed: _Number = None
    total: _CpuTime = _CpuTime()


class _Count(JsonEntry):
    """A step's `nodes` or `tasks`."""

    count: _Number = None


class _StepName(JsonEntry):
    """A step's `step`, which names it."""

    name: str | None = None


class _Step(JsonEntry):
    """One of a job's `steps`."""

    step: _StepName = _StepName()
    state: _Flags = ()
    nodes: _Count = _Count()
    tasks: _Count = _Count()
    time: _StepTimes = _StepTimes()
    tres: _StepResources = _StepResources()

    def row(self, job_id: str, number: int) -> dict[str, object]:
        name = self.step.name if self.step.name in ("batch", "extern") else number
        held, peak = _counts(self.tres.allocated), _usage(self.tres.requested.max)
        return {
            "JobID": f"{job_id}.{name}",
            "State": next(iter(self.state), None),
            "Start": self.time.start or None,
            "ElapsedRaw": self.time.elapsed,
            "AllocTRES": _tres_text(held),
            "NCPUS": held.get("cpu"),
            "NNodes": self.nodes.count,
            "NTasks": self.tasks.count,
            "TotalCPU": (self.time.total.seconds or 0) + (self.time.total.microseconds or 0) / 1e6,
            "MaxRSS": peak.get("mem"),
            "MaxDiskWrite": _counts(self.tres.consumed.max).get("fs/disk"),
            "TRESUsageInMax": _tres_text(peak),
            "TRESUsageInTot": _tres_text(_usage(self.tres.requested.total)),
        }


class _Reservation(JsonEntry):
    """A job's `reservation`."""

    name: str | None = None


class _SacctJob(JsonEntry):
    """One of the export's `jobs`, without its steps, which are slow to validate."""

    job_id: str
    name: str | None = None
    user: str | None = None
    account: str | None = None
    partition: str | None = None
    qos: str | None = None
    nodes: str | None = None
    reservation: _Reservation = _Reservation()
    state: _State = _State()
    time: _Times
    tres: _Resources = _Resources()

    def rows(self) -> list[dict[str, object]]:
        time, held = self.time, _counts(self.tres.allocated)
        row: dict[str, object] = {
            "JobID": self.job_id,
            "JobName": self.name,
            "User": self.user,
            "Account": self.account,
            "Partition": self.partition,
            "State": next(iter(self.state.current), None),
            "Submit": time.submission or None,
            "Eligible": time.eligible or None,
            "Start": time.start or None,
            "End": time.end or None,
            "ElapsedRaw": time.elapsed,
            "Suspended": time.suspended,
            "TimelimitRaw": time.limit if time.limit and time.limit > 0 else None,
            "QOS": self.qos,
            "NodeList": self.nodes,
            "Reservation": self.reservation.name,
            "AllocTRES": _tres_text(held),
            "ReqTRES": _tres_text(_counts(self.tres.requested)),
            "NCPUS": held.get("cpu"),
            "NNodes": held.get("node"),
        }
        return [row]


class _Signal(JsonEntry):
    """The signal that ended a job."""

    id: _Number = Field(default=None, validation_alias=AliasChoices("id", "signal_id"))


class _Exit(JsonEntry):
    """A job's `exit_code`."""

    return_code: _Number = None
    signal: _Signal = _Signal()


class _JobWithSteps(_SacctJob):
    """One of the export's `jobs`, with its exit code and its steps."""

    exit_code: _Exit = _Exit()
    steps: tuple[_Step, ...] = ()

    def rows(self) -> list[dict[str, object]]:
        (row,) = super().rows()
        code, signal = self.exit_code.return_code, self.exit_code.signal.id
        if signal:
            row["ExitCode"] = f"0:{signal}"
        # Up to release 23.02 the code is 0 after any exit, which a failed job cannot have had.
        elif code or "FAILED" not in self.state.current:
            row["ExitCode"] = f"{code or 0}:0"
        return [row, *(step.row(self.job_id, number) for number, step in enumerate(self.steps))]


def recognises(content: Any) -> bool:
    """Whether parsed JSON is the output of `sacct --json`."""
    return isinstance(content, dict) and isinstance(content.get("jobs"), list)


def read_rows(source: str, content: Any, headings: Headings, *, steps: bool = False) -> Table:
    """A row for each job of the parsed JSON. With `steps`, each has its exit code and its steps."""
    jobs = validated_jobs(source, _JobWithSteps if steps else _SacctJob, content["jobs"])
    _correct_starts([job.time for job in jobs], _is_before_start_fix(content))
    rows = (
        (number, ["" if cell is None else str(cell) for cell in map(row.get, _HEADER)])
        for number, job in enumerate(jobs, 1)
        for row in job.rows()
    )
    table = table_from_rows(source, _HEADER, rows, headings, place="job")
    return replace(table, warnings=())  # no user misspelt these headings


def _is_before_start_fix(content: Any) -> bool:
    """Whether the export says that it is from a release that gives Eligible as a job's start."""
    release = re.search(r"'release': '(\d\d)\.(\d\d?)\.(\d\d?)", str(content.get("meta")))
    return release is not None and tuple(map(int, release.groups())) < _START_FIXED_IN


def _correct_starts(times: Sequence[_Times], is_old_release: bool) -> None:
    """Work out each start that holds the Eligible time from the job's end and elapsed time."""
    # Sites patch their releases, so the records decide.
    is_faulty = (is_old_release or any(time.starts_too_early for time in times)) and all(
        time.start == time.eligible for time in times if time.start and time.eligible
    )
    # A running job's elapsed time ends at the export, which is no earlier than anything in it.
    exported_s = max((time.latest_s for time in times if time.elapsed), default=0)
    for time in times:
        if time.end and time.starts_too_early:
            time.start = time.end - time.since_start_s
        elif is_faulty and time.start and not time.end:
            time.start = exported_s - time.since_start_s if time.elapsed else None


def _counts(resources: tuple[_Resource, ...]) -> dict[str, float]:
    """The known count of each resource, by its name in a list of TRES, such as `gres/gpu`."""
    return {
        "/".join(filter(None, (resource.type, resource.name))): resource.count
        for resource in resources
        if resource.count is not None and resource.count >= 0
    }


def _usage(resources: tuple[_Resource, ...]) -> dict[str, float]:
    """What a step used of each resource, with CPU time in seconds and not milliseconds."""
    return {name: n / 1000 if name == "cpu" else n for name, n in _counts(resources).items()}


def _tres_text(counts: Mapping[str, float]) -> str:
    return ",".join(f"{name}={count}" for name, count in counts.items())
