"""A run's jobs in memory, indexed so that a tick costs nothing for those that only wait."""

from heapq import heappop, heappush

from elastic.live.order import obstacles_in
from elastic.live.records import JobRecord


class Roster:
    def __init__(self) -> None:
        self.records: dict[int, JobRecord] = {}
        self.last_key = 0
        self._running: dict[int, JobRecord] = {}
        self._to_come: list[tuple[float, int]] = []
        """A heap of the jobs that the policy is still to hear of, by when. Some are out of date."""
        self._waiting: dict[int, str] = {}
        self._is_order_stale = False

    @property
    def running(self) -> list[JobRecord]:
        """Those with a run that has been launched, and is not over."""
        return list(self._running.values())

    @property
    def has_more_to_come(self) -> bool:
        while self._to_come and not self._is_current(*self._to_come[0]):
            heappop(self._to_come)
        return bool(self._to_come) or self._is_order_stale

    def update(self, record: JobRecord) -> None:
        """Call it when a job is new, is edited, ends, or starts or stops running."""
        self.records[record.key], self.last_key = record, max(self.last_key, record.key)
        if record.run:
            self._running[record.key] = record
            return
        self._running.pop(record.key, None)
        self._is_order_stale = True
        if not record.ending:
            heappush(self._to_come, (record.spec.ready_s, record.key))

    def review_order(self) -> list[tuple[JobRecord, bool]]:
        """Give up on the jobs that come after a failed one, and take back those that no longer do.

        Gives the records that have changed, each with whether its ending has.
        """
        if not self._is_order_stale:
            return []
        (waiting, not_run), changed = obstacles_in(self.records.values()), []
        for key, record in self.records.items():
            was_given_up = record.ending == "not run"
            is_concerned = key in waiting or key in self._waiting or was_given_up
            if not is_concerned or record.run or (record.ending and not was_given_up):
                continue
            reason = not_run.get(key) or waiting.get(key, "")
            if reason != record.reason:
                record.ending, record.reason = "not run" if key in not_run else None, reason
                changed.append((record, was_given_up != (key in not_run)))
        self._waiting, self._is_order_stale = waiting, False
        return changed

    def pop_due(self, now_s: float) -> list[JobRecord]:
        """The waiting jobs that may now run, in the order of their submission."""
        due: dict[int, JobRecord] = {}
        while self._to_come and self._to_come[0][0] <= now_s:
            ready_s, key = heappop(self._to_come)
            if self._is_current(ready_s, key):
                due[key] = self.records[key]
        return sorted(due.values(), key=lambda record: (record.spec.submit_time, record.key))

    def _is_current(self, ready_s: float, key: int) -> bool:
        record = self.records[key]
        if record.ending or record.run or record.is_held or key in self._waiting:
            return False
        return ready_s == record.spec.ready_s
