"""A run's jobs in the controller's memory: which are running, which are due, and which must wait.

They are indexed so that a tick costs nothing for the jobs that only wait.
"""

from collections import defaultdict
from collections.abc import Collection
from heapq import heappop, heappush

from elastic.live.records import JobRecord

_UNFINISHED_ENDINGS = {"failed": "failed", "cancelled": "was cancelled", "declined": "was declined"}


class JobTable:
    """All the jobs of a run. Its owner calls `update` whenever it changes one."""

    def __init__(self) -> None:
        self.records: dict[int, JobRecord] = {}
        self.last_key = 0
        self._running: dict[int, JobRecord] = {}
        self._upcoming: list[tuple[float, int]] = []
        """A heap of the ready time and key of each job still to be submitted. Some are stale."""
        self._blocked: dict[int, str] = {}
        """The reason of each job that waits for another to finish."""
        self._needs_review = False

    @property
    def running(self) -> list[JobRecord]:
        """The jobs that have an active attempt."""
        return list(self._running.values())

    @property
    def has_upcoming(self) -> bool:
        """Whether any job may still become due without its user's help."""
        while self._upcoming and self._is_stale(*self._upcoming[0]):
            heappop(self._upcoming)
        return bool(self._upcoming) or self._needs_review

    def update(self, record: JobRecord) -> None:
        """Index a job that is new, was edited, has ended, or has started or stopped running."""
        self.records[record.key] = record
        self.last_key = max(self.last_key, record.key)
        if record.active_attempt:
            self._running[record.key] = record
            return
        self._running.pop(record.key, None)
        self._needs_review = True
        if not record.ending:
            heappush(self._upcoming, (record.spec.ready_s, record.key))

    def review_dependencies(self) -> list[tuple[JobRecord, bool]]:
        """Mark the jobs that come after a failed one as `not run`, or revive them after a retry.

        Returns the records whose reason has changed, each with whether its ending has too.
        """
        if not self._needs_review:
            return []
        blocked, not_run = _unmet_dependencies(self.records.values())
        changed = []
        for key, record in self.records.items():
            was_not_run = record.ending == "not run"
            is_affected = key in blocked or key in self._blocked or was_not_run
            if not is_affected or record.active_attempt or (record.ending and not was_not_run):
                continue
            reason = not_run.get(key) or blocked.get(key, "")
            if reason != record.reason:
                record.ending, record.reason = "not run" if key in not_run else None, reason
                changed.append((record, was_not_run != (key in not_run)))
        self._blocked, self._needs_review = blocked, False
        return changed

    def pop_due(self, now_s: float) -> list[JobRecord]:
        """Take the waiting jobs that may now run, in the order of their submission."""
        due: dict[int, JobRecord] = {}
        while self._upcoming and self._upcoming[0][0] <= now_s:
            ready_s, key = heappop(self._upcoming)
            if not self._is_stale(ready_s, key):
                due[key] = self.records[key]
        return sorted(due.values(), key=lambda record: (record.spec.submit_time, record.key))

    def _is_stale(self, ready_s: float, key: int) -> bool:
        record = self.records[key]
        if record.ending or record.active_attempt or record.is_held or key in self._blocked:
            return True
        return ready_s != record.spec.ready_s


def _unmet_dependencies(records: Collection[JobRecord]) -> tuple[dict[int, str], dict[int, str]]:
    """The jobs that wait for another, and those that cannot run. Each maps a key to a reason.

    A job that has started waits for no other, whatever has been added to the run since.
    """
    dependants: dict[str, list[JobRecord]] = defaultdict(list)
    for record in records:
        if record.spec.after and record.ending in (None, "not run") and not record.has_started:
            for name in record.spec.after:
                dependants[name].append(record)
    if not dependants:
        return {}, {}
    unfinished = {name for one in records if one.ending != "finished" for name in one.spec.names}
    blocked: dict[int, str] = {}
    for name, waiting in dependants.items():
        if name in unfinished:
            blocked |= {record.key: f"comes after {name}" for record in waiting}
    not_run: dict[int, str] = {}
    causes = [record for record in records if record.ending in _UNFINISHED_ENDINGS]
    while causes:
        cause = causes.pop()
        fate = _UNFINISHED_ENDINGS.get(cause.ending or "", "was not run")
        for name in cause.spec.names:
            for record in dependants.pop(name, ()):
                if record.key not in not_run:
                    not_run[record.key] = f"comes after {cause.spec.name}, which {fate}"
                    causes.append(record)
    return blocked, not_run
