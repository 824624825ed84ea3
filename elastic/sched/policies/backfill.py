"""EASY backfilling, with exact run times as its estimates."""

from bisect import bisect_left, insort

import numpy as np

from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.policy import Policy


class Backfill(Policy):
    """Starts jobs in order of arrival, and a later one early if that cannot delay the first."""

    knows_lengths = True
    event_driven = True
    resizes_jobs = False

    def __init__(self) -> None:
        self._waiting: dict[int, Job] = {}
        """By the jobs' indexes, which all lie from `_head` up to `_tail`."""
        self._head = self._tail = 0
        self._needs = np.full((2, 1024), np.inf)
        """GPUs and run time by job index, so that a long queue is searched at NumPy's speed."""
        self._ends: list[tuple[float, int, int]] = []
        """Each running job's end, index and GPUs, in order."""
        self._end_of: dict[Job, tuple[float, int, int]] = {}

    def schedule(self, cluster: Cluster) -> None:
        for job in (*cluster.departed, *cluster.evicted):
            if job in self._end_of:
                del self._ends[bisect_left(self._ends, self._end_of.pop(job))]
            else:
                self._dequeue(job)
        for job in (*cluster.arrived, *cluster.evicted):
            self._enqueue(job, cluster)

        new = set(cluster.arrived) if cluster.admission == "drop" else ()
        for index in range(self._head, self._tail):
            first = self._waiting.get(index)
            if first and not self._try_start(first, cluster, "first in the queue"):
                if first in new:
                    self._dequeue(first)
                # One that is too large for the nodes in service blocks nothing.
                elif cluster.admission == "queue" and first.request.gpus <= cluster.gpus:
                    self._backfill(first, cluster)
                    return
            if index == self._head and index not in self._waiting:
                self._head += 1

    def _enqueue(self, job: Job, cluster: Cluster) -> None:
        while job.index >= self._needs.shape[1]:
            self._needs = np.hstack([self._needs, np.full_like(self._needs, np.inf)])
        self._needs[0, job.index] = job.request.gpus
        self._needs[1, job.index] = job.restart_delay_s + cluster.remaining_s(job)
        self._waiting[job.index] = job
        self._head, self._tail = min(self._head, job.index), max(self._tail, job.index + 1)

    def _dequeue(self, job: Job) -> None:
        self._needs[0, job.index] = np.inf
        del self._waiting[job.index]

    def _backfill(self, first: Job, cluster: Cluster) -> None:
        """Start the jobs that will end before the first can start, or use GPUs that it leaves."""
        if not cluster.free_gpus:
            return
        # The first job's reservation: when enough will be free, and how many more than enough.
        shadow_s, extra_gpus = cluster.now_s, cluster.free_gpus - first.request.gpus
        for end_s, _, gpus in self._ends:
            if extra_gpus >= 0 and end_s > shadow_s:
                break
            shadow_s = max(shadow_s, end_s)
            extra_gpus += gpus

        index, reason = first.index + 1, f"backfilled, since it cannot delay job {first.job_id}"
        while cluster.free_gpus and index < self._tail:
            needed, run_s = self._needs[:, index : self._tail]
            ends_in_time = run_s <= shadow_s - cluster.now_s
            fits = (needed <= cluster.free_gpus) & (ends_in_time | (needed <= extra_gpus))
            offset = int(fits.argmax())
            if not fits[offset]:
                return
            job = self._waiting[index + offset]
            if self._try_start(job, cluster, reason) and not ends_in_time[offset]:
                extra_gpus -= job.request.gpus
            index += offset + 1

    def _try_start(self, job: Job, cluster: Cluster, reason: str) -> bool:
        gpus = job.request.gpus
        if gpus > cluster.free_gpus or not cluster.run(job, gpus, reason=reason):
            return False
        self._end_of[job] = cluster.now_s + float(self._needs[1, job.index]), job.index, gpus
        insort(self._ends, self._end_of[job])
        self._dequeue(job)
        return True
