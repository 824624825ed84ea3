"""What `after` means for a run: which jobs must wait for others, and which can no longer run."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from elastic.live.jobs_file import JobSpec
from elastic.live.records import JobRecord

_NEVER_FINISHED = {"failed": "failed", "cancelled": "was cancelled", "declined": "was declined"}


class Obstacles(NamedTuple):
    """Each holds the reason, by the job's key."""

    waiting: dict[int, str]
    not_run: dict[int, str]


def obstacles_in(records: Collection[JobRecord]) -> Obstacles:
    """A job that has started waits for no other, whatever has been added to the run since."""
    dependants: dict[str, list[JobRecord]] = defaultdict(list)
    for record in records:
        if record.spec.after and record.ending in (None, "not run") and not record.has_started:
            for name in record.spec.after:
                dependants[name].append(record)
    if not dependants:
        return Obstacles({}, {})
    unfinished = {name for one in records if one.ending != "finished" for name in one.spec.names}
    waiting = {
        record.key: f"comes after {name}"
        for name in dependants
        if name in unfinished
        for record in dependants[name]
    }
    not_run: dict[int, str] = {}
    causes = [
        (one, _NEVER_FINISHED[one.ending]) for one in records if one.ending in _NEVER_FINISHED
    ]
    while causes:
        cause, what = causes.pop()
        for name in cause.spec.names:
            for record in dependants.pop(name, ()):
                if record.key not in not_run:
                    not_run[record.key] = f"comes after {cause.spec.name}, which {what}"
                    causes.append((record, "was not run"))
    return Obstacles(waiting, not_run)


def prerequisites_of(specs: Sequence[JobSpec]) -> list[list[frozenset[int]]]:
    """As a trace holds them, with a row for each job."""
    rows: dict[str, list[int]] = defaultdict(list)
    for row, spec in enumerate(specs):
        for name in spec.names:
            rows[name].append(row)
    sets = {name: frozenset(own) for name, own in rows.items()}
    return [[sets[name] for name in spec.after] for spec in specs]
