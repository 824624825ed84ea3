"""`sacct --json`, turned into the rows that `--parsable2` gives."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field

from elastic.common.records import JsonEntry, checked
from elastic.common.tables import Table
from elastic.common.tables.headings import Headings
from elastic.common.tables.layout import table_of

_NO_VALUE, _UNLIMITED = 0xFFFFFFFE, 0xFFFFFFFF
_START_FIXED_IN = (22, 5, 8)
_HEADER = (
    *("JobID", "JobName", "User", "Account", "Partition", "State", "Submit", "Eligible"),
    *("Start", "End", "ElapsedRaw", "AllocTRES", "ReqTRES", "NCPUS", "NNodes"),
    *("NTasks", "TotalCPU", "MaxRSS", "MaxDiskWrite", "TRESUsageInMax", "TRESUsageInTot"),
    *("ExitCode", "Suspended", "TimelimitRaw", "QOS"),
)


def _unwrapped(value: Any) -> Any:
    """From release 23.02, a number may come as {"set": true, "number": 5}."""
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
    submission: _Number
    eligible: _Number = None
    start: _Number = None
    end: _Number = None
    elapsed: _Number = None
    suspended: _Number = None
    limit: _Number = None
    """In minutes."""

    @property
    def since_start_s(self) -> int:
        return (self.elapsed or 0) + (self.suspended or 0)

    @property
    def starts_too_early(self) -> bool:
        """Whether `start` holds the Eligible time, and the job's end shows a later one."""
        if not (self.start and self.end and self.elapsed is not None):
            return False
        return self.start == (self.eligible or self.start) < self.end - self.since_start_s


class _State(JsonEntry):
    current: _Flags = ()


class _Resource(JsonEntry):
    type: str
    name: str | None = None
    count: _Number = None


class _Resources(JsonEntry):
    allocated: tuple[_Resource, ...] = ()
    requested: tuple[_Resource, ...] = ()


class _Used(JsonEntry):
    max: tuple[_Resource, ...] = ()
    total: tuple[_Resource, ...] = ()


class _StepResources(JsonEntry):
    allocated: tuple[_Resource, ...] = ()
    # Despite their names, these are sacct's TRESUsageIn and TRESUsageOut.
    requested: _Used = _Used()
    consumed: _Used = _Used()


class _CpuTime(JsonEntry):
    seconds: _Number = None
    microseconds: _Number = None


class _StepTimes(JsonEntry):
    start: _Number = None
    elapsed: _Number = None
    total: _CpuTime = _CpuTime()


class _Count(JsonEntry):
    count: _Number = None


class _StepName(JsonEntry):
    name: str | None = None


class _Step(JsonEntry):
    step: _StepName = _StepName()
    state: _Flags = ()
    nodes: _Count = _Count()
    tasks: _Count = _Count()
    time: _StepTimes = _StepTimes()
    tres: _StepResources = _StepResources()


class _SacctJob(JsonEntry):
    job_id: str
    name: str | None = None
    user: str | None = None
    account: str | None = None
    partition: str | None = None
    qos: str | None = None
    state: _State = _State()
    time: _Times
    tres: _Resources = _Resources()


class _Signal(JsonEntry):
    id: _Number = Field(default=None, validation_alias=AliasChoices("id", "signal_id"))


class _Exit(JsonEntry):
    return_code: _Number = None
    signal: _Signal = _Signal()


class _JobWithSteps(_SacctJob):
    exit_code: _Exit = _Exit()
    steps: tuple[_Step, ...] = ()


def recognises(content: Any) -> bool:
    return isinstance(content, dict) and isinstance(content.get("jobs"), list)


def read_rows(source: str, content: Any, headings: Headings, *, steps: bool = False) -> Table:
    jobs = [
        job for _, job in checked(source, _JobWithSteps if steps else _SacctJob, content["jobs"])
    ]
    _correct_starts([job.time for job in jobs], _release(content))
    rows = (
        (number, ["" if (cell := row.get(field)) is None else str(cell) for field in _HEADER])
        for number, job in enumerate(jobs, 1)
        for row in _rows(job)
    )
    return replace(table_of(source, _HEADER, rows, headings, place="job"), warnings=())


def _release(content: Any) -> tuple[int, ...] | None:
    found = re.search(r"'release': '(\d\d)\.(\d\d?)\.(\d\d?)", str(content.get("meta")))
    return tuple(map(int, found.groups())) if found else None


def _correct_starts(times: Sequence[_Times], release: tuple[int, ...] | None) -> None:
    """Old releases give Eligible as the start. Sites patch theirs, so the records decide."""
    is_old = release is not None and release < _START_FIXED_IN
    is_faulty = (is_old or any(time.starts_too_early for time in times)) and all(
        time.start == time.eligible for time in times if time.start and time.eligible
    )
    # A running job's elapsed time ends at the export, which is no earlier than anything in it.
    exported = max(
        (
            max(t.submission or 0, t.end or t.since_start_s + (t.start or 0))
            for t in times
            if t.elapsed
        ),
        default=0,
    )
    for time in times:
        if time.end and time.starts_too_early:
            time.start = time.end - time.since_start_s
        elif is_faulty and time.start and not time.end:
            time.start = exported - time.since_start_s if time.elapsed else None


def _rows(job: _SacctJob) -> Iterator[dict[str, object]]:
    if not isinstance(job, _JobWithSteps):
        yield _job_row(job)
        return
    yield _job_row(job) | {"ExitCode": _exit_code(job)}
    yield from _step_rows(job)


def _exit_code(job: _JobWithSteps) -> str | None:
    code, signal = job.exit_code.return_code, job.exit_code.signal.id
    if signal:
        return f"0:{signal}"
    # Up to release 23.02 the code is 0 after any exit, which a job that failed cannot have had.
    return None if not code and "FAILED" in job.state.current else f"{code or 0}:0"


def _job_row(job: _SacctJob) -> dict[str, object]:
    time, held = job.time, _by_name(job.tres.allocated)
    return {
        "JobID": job.job_id,
        "JobName": job.name,
        "User": job.user,
        "Account": job.account,
        "Partition": job.partition,
        "State": next(iter(job.state.current), None),
        "Submit": time.submission or None,
        "Eligible": time.eligible or None,
        "Start": time.start or None,
        "End": time.end or None,
        "ElapsedRaw": time.elapsed,
        "Suspended": time.suspended,
        "TimelimitRaw": time.limit if time.limit and time.limit > 0 else None,
        "QOS": job.qos,
        "AllocTRES": _spelled(held),
        "ReqTRES": _spelled(_by_name(job.tres.requested)),
        "NCPUS": held.get("cpu"),
        "NNodes": held.get("node"),
    }


def _step_rows(job: _JobWithSteps) -> Iterator[dict[str, object]]:
    for place, step in enumerate(job.steps):
        name = step.step.name if step.step.name in ("batch", "extern") else place
        most, cpu = _used(step.tres.requested.max), step.time.total
        yield {
            "JobID": f"{job.job_id}.{name}",
            "State": next(iter(step.state), None),
            "Start": step.time.start or None,
            "ElapsedRaw": step.time.elapsed,
            "AllocTRES": _spelled(_by_name(step.tres.allocated)),
            "NCPUS": _by_name(step.tres.allocated).get("cpu"),
            "NNodes": step.nodes.count,
            "NTasks": step.tasks.count,
            "TotalCPU": (cpu.seconds or 0) + (cpu.microseconds or 0) / 1e6,
            "MaxRSS": most.get("mem"),
            "MaxDiskWrite": _by_name(step.tres.consumed.max).get("fs/disk"),
            "TRESUsageInMax": _spelled(most),
            "TRESUsageInTot": _spelled(_used(step.tres.requested.total)),
        }


def _by_name(resources: tuple[_Resource, ...]) -> dict[str, int]:
    known = (r for r in resources if r.count is not None and r.count >= 0)
    return {"/".join(filter(None, (r.type, r.name))): r.count or 0 for r in known}


def _used(resources: tuple[_Resource, ...]) -> dict[str, float]:
    """CPU time comes in milliseconds."""
    return {name: n / 1000 if name == "cpu" else n for name, n in _by_name(resources).items()}


def _spelled(counts: Mapping[str, float]) -> str:
    return ",".join(f"{name}={count}" for name, count in counts.items())
