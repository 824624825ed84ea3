"""`sacct --json`, turned into the rows that `--parsable2` gives."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field

from elastic.records import JsonEntry, checked
from elastic.tables import Table
from elastic.tables.headings import Headings
from elastic.tables.layout import table_of

_NO_VALUE = 0xFFFFFFFE
_HEADER = (
    *("JobID", "JobName", "User", "Account", "Partition", "State", "Submit", "Eligible"),
    *("Start", "End", "ElapsedRaw", "AllocTRES", "ReqTRES", "NCPUS", "NNodes"),
    *("NTasks", "TotalCPU", "MaxRSS", "MaxDiskWrite", "TRESUsageInMax", "TRESUsageInTot"),
    "ExitCode",
)


def _unwrapped(value: Any) -> Any:
    """From release 23.02, a number may come as {"set": true, "number": 5}."""
    if isinstance(value, dict):
        value = value.get("number") if value.get("set", True) else None
    return None if value == _NO_VALUE else value


_Number = Annotated[int | None, BeforeValidator(_unwrapped)]
_Flags = Annotated[
    tuple[str, ...], BeforeValidator(lambda one: [one] if isinstance(one, str) else one)
]


class _Times(JsonEntry):
    submission: _Number
    eligible: _Number = None
    start: _Number = None
    end: _Number = None
    elapsed: _Number = None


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
    rows = (
        (number, ["" if (cell := row.get(field)) is None else str(cell) for field in _HEADER])
        for number, job in checked(source, _JobWithSteps if steps else _SacctJob, content["jobs"])
        for row in _rows(job)
    )
    return replace(table_of(source, _HEADER, rows, headings, place="job"), warnings=())


def _rows(job: _SacctJob) -> Iterator[dict[str, object]]:
    if not isinstance(job, _JobWithSteps):
        yield _job_row(job)
        return
    code, signal = job.exit_code.return_code or 0, job.exit_code.signal.id
    yield _job_row(job) | {"ExitCode": f"0:{signal}" if signal else f"{code}:0"}
    yield from _step_rows(job)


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
        "AllocTRES": _spelled(held),
        "ReqTRES": _spelled(_by_name(job.tres.requested)),
        "NCPUS": held.get("cpu"),
        "NNodes": held.get("node"),
    }


def _step_rows(job: _JobWithSteps) -> Iterator[dict[str, object]]:
    for place, step in enumerate(job.steps):
        name = step.step.name if step.step.name in ("batch", "extern") else place
        most, cpu = _by_name(step.tres.requested.max), step.time.total
        yield {
            "JobID": f"{job.job_id}.{name}",
            "State": next(iter(step.state), None),
            "NCPUS": _by_name(step.tres.allocated).get("cpu"),
            "NNodes": step.nodes.count,
            "NTasks": step.tasks.count,
            "TotalCPU": (cpu.seconds or 0) + (cpu.microseconds or 0) / 1e6,
            "MaxRSS": most.get("mem"),
            "MaxDiskWrite": _by_name(step.tres.consumed.max).get("fs/disk"),
            "TRESUsageInMax": _spelled(most),
            "TRESUsageInTot": _spelled(_by_name(step.tres.requested.total)),
        }


def _by_name(resources: tuple[_Resource, ...]) -> dict[str, int]:
    return {"/".join(filter(None, (r.type, r.name))): r.count or 0 for r in resources}


def _spelled(counts: dict[str, int]) -> str:
    return ",".join(f"{name}={count}" for name, count in counts.items())
