"""Holding back jobs that may start only once others have finished."""

from collections import defaultdict

from elastic.sched.job import Job
from elastic.sched.sim.workload import Arrivals


class Prerequisites:
    """Many jobs may wait for one set of rows, so each set is counted down only once."""

    def __init__(self, arrivals: Arrivals) -> None:
        self._rows: list[int] = arrivals.rows.tolist()
        self._awaited = arrivals.trace.prerequisites or []
        self._unfinished = {rows: len(rows) for own in self._awaited for rows in own}
        self._sets_with: dict[int, list[frozenset[int]]] = defaultdict(list)
        for rows in self._unfinished:
            for row in rows:
                self._sets_with[row].append(rows)
        self._held: dict[frozenset[int], list[tuple[float, Job]]] = defaultdict(list)

    def holds(self, job: Job, ready_s: float) -> bool:
        """Keep the job, if it must wait. `ready_s` is when it would otherwise be eligible."""
        for rows in self._awaited[self._rows[job.key]]:
            if self._unfinished[rows]:
                self._held[rows].append((ready_s, job))
                return True
        return False

    def released_by(self, finished: Job) -> list[tuple[float, Job]]:
        """The jobs that now wait for no other, each with its `ready_s`."""
        waited: list[tuple[float, Job]] = []
        for rows in self._sets_with.pop(self._rows[finished.key], []):
            self._unfinished[rows] -= 1
            if not self._unfinished[rows]:
                waited += self._held.pop(rows, [])
        return [(ready_s, job) for ready_s, job in waited if not self.holds(job, ready_s)]
