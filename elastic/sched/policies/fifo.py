"""Requested GPUs, strictly in order of arrival."""

from heapq import heappop, heappush

from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.policy import Policy


class Fifo(Policy):
    """An evicted job keeps its place. One that the cluster is now too small for is passed."""

    event_driven = hears_events = True

    def __init__(self) -> None:
        self._queue: list[tuple[int, Job]] = []

    def schedule(self, cluster: Cluster) -> None:
        queue, passed = self._queue, []
        for job in (*cluster.arrived, *cluster.evicted):
            heappush(queue, (job.index, job))
        while queue and cluster.free_gpus:
            job = queue[0][1]
            if job.ending:
                pass
            elif (gpus := job.request.gpus) <= cluster.free_gpus:
                cluster.run(job, gpus, reason="first in the queue")
            elif gpus <= cluster.gpus and cluster.admission == "queue":
                break
            else:
                passed.append(queue[0])
            heappop(queue)
        for entry in passed:
            heappush(queue, entry)
