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

    event_driven = hears_events = True

    def __init__(self) -> None:
        self._queue: deque[Job] = deque()

    def schedule(self, cluster: Cluster) -> None:
        queue = self._queue
        queue += cluster.arrived
        for job in cluster.evicted:
            insort(queue, job, key=attrgetter("index"))
        at = 0
        while at < len(queue):
            job = queue[at]
            if not job.ending:
                gpus = job.request.gpus
                if gpus > cluster.free_gpus or not cluster.run(job, gpus, reason=_REASON):
                    if gpus <= cluster.gpus and cluster.admission == "queue":
                        return
                    at += 1
                    continue
            del queue[at]
