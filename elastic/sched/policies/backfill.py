"""EASY backfilling, with exact run times as its estimates."""

from bisect import bisect_left, insort

import numpy as np

from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.policy import Policy


class Backfill(Policy):
    """First come, first served; a later job may start early if it cannot delay the first."""

    knows_lengths = True
    event_driven = True
    resizes_jobs = False

    def __init__(self) -> None:
        self._waiting: dict[int, Job] = {}
        # GPUs and run time by job index, so that a long queue is searched at NumPy's speed.
        self._needs = np.full((2, 1024), np.inf)
        self._head = self._tail = 0
        self._ends: list[tuple[float, int, int]] = []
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
        for at in range(self._head, self._tail):
            if first := self._waiting.get(at):
                fits = first.request.gpus <= cluster.free_gpus
                if fits and self._start(first, cluster, "first in the queue"):
                    pass
                elif cluster.admission == "drop":
                    if first in new:
                        self._dequeue(first)
                elif first.request.gpus <= cluster.gpus:  # else it must wait for nodes to return
                    self._backfill(first, cluster)
                    return
            if at == self._head and at not in self._waiting:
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
        if not cluster.free_gpus:
            return
        # The first job's reservation: when enough will be free, and how many more than enough.
        spare, shadow_s = cluster.free_gpus - first.request.gpus, cluster.now_s
        for end_s, _, released in self._ends:
            if spare >= 0 and end_s > shadow_s:
                break
            spare, shadow_s = spare + released, max(shadow_s, end_s)

        at = first.index + 1
        while cluster.free_gpus and at < self._tail:
            gpus, run_s = self._needs[:, at : self._tail]
            in_time = run_s <= shadow_s - cluster.now_s
            fits = (gpus <= cluster.free_gpus) & (in_time | (gpus <= spare))
            if not fits[found := int(fits.argmax())]:
                return
            job = self._waiting[at + found]
            if self._start(job, cluster, f"backfilled, since it cannot delay job {first.job_id}"):
                spare -= 0 if in_time[found] else job.request.gpus
            at += found + 1

    def _start(self, job: Job, cluster: Cluster, reason: str) -> bool:
        if not cluster.run(job, job.request.gpus, reason=reason):
            return False
        end = cluster.now_s + float(self._needs[1, job.index]), job.index, job.gpus
        insort(self._ends, self._end_of.setdefault(job, end))
        self._dequeue(job)
        return True
