"""Requested GPUs, strictly in order of arrival."""

from bisect import insort
from collections import deque
from operator import attrgetter

from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.policy import Policy

_REASON = "first in the queue"


class Fifo(Policy):
    """An evicted job keeps its place. One that the cluster is now too small for is passed."""

    event_driven = True
    resizes_jobs = False

    def __init__(self) -> None:
        self._queue: deque[Job] = deque()

    def schedule(self, cluster: Cluster) -> None:
        queue = self._queue
        for job in cluster.departed:
            if not job.ending:  # it has moved to another pool
                queue.remove(job)
        queue += cluster.arrived
        for job in cluster.evicted:
            insort(queue, job, key=attrgetter("index"))
        at = 0
        while at < len(queue):
            job = queue[at]
            gpus = job.request.gpus
            if job.ending or (gpus <= cluster.free_gpus and cluster.run(job, gpus, reason=_REASON)):
                del queue[at]
            elif cluster.admission == "queue" and gpus <= cluster.gpus:
                return
            elif cluster.admission == "drop" and job in cluster.arrived:
                del queue[at]
            else:
                at += 1
