"""`sacct --json`, turned into the rows that `--parsable2` gives."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from elastic.tables import Table
from elastic.tables.headings import Headings
from elastic.tables.layout import table_of
from elastic.traces.formats.records import Entry, checked

_NO_VALUE = 0xFFFFFFFE
_HEADER = (
    *("JobID", "JobName", "User", "Account", "Partition", "State", "Submit", "Eligible"),
    *("Start", "End", "ElapsedRaw", "AllocTRES", "ReqTRES", "NCPUS", "NNodes"),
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


class _Times(Entry):
    submission: _Number
    eligible: _Number = None
    start: _Number = None
    end: _Number = None
    elapsed: _Number = None


class _State(Entry):
    current: _Flags = ()


class _Resource(Entry):
    type: str
    name: str | None = None
    count: _Number = None


class _Resources(Entry):
    allocated: tuple[_Resource, ...] = ()
    requested: tuple[_Resource, ...] = ()


class _Job(Entry):
    job_id: str
    name: str | None = None
    user: str | None = None
    account: str | None = None
    partition: str | None = None
    state: _State = _State()
    time: _Times
    tres: _Resources = _Resources()


def recognises(content: Any) -> bool:
    return isinstance(content, dict) and isinstance(content.get("jobs"), list)


def read_rows(source: str, content: Any, headings: Headings) -> Table:
    rows = ((number, _row(job)) for number, job in checked(source, _Job, content["jobs"]))
    return table_of(source, _HEADER, rows, headings, place="job")


def _row(job: _Job) -> list[str]:
    time, held = job.time, _by_name(job.tres.allocated)
    cells = (
        *(job.job_id, job.name, job.user, job.account, job.partition),
        next(iter(job.state.current), None),
        *(moment or None for moment in (time.submission, time.eligible, time.start, time.end)),
        time.elapsed,
        *(_spelled(_by_name(part)) for part in (job.tres.allocated, job.tres.requested)),
        *(held.get("cpu"), held.get("node")),
    )
    return ["" if cell is None else str(cell) for cell in cells]


def _by_name(resources: tuple[_Resource, ...]) -> dict[str, int]:
    return {"/".join(filter(None, (r.type, r.name))): r.count or 0 for r in resources}


def _spelled(counts: dict[str, int]) -> str:
    return ",".join(f"{name}={count}" for name, count in counts.items())
