"""Requested GPUs, strictly in order of arrival."""

from collections import deque

from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.policy import Policy


class Fifo(Policy):
    event_driven = True

    def __init__(self) -> None:
        self._queue: deque[Job] = deque()

    def schedule(self, cluster: Cluster) -> None:
        queue = self._queue
        queue.extend(cluster.arrived)
        while queue:
            gpus = queue[0].request.gpus
            if gpus <= cluster.free_gpus:
                cluster.run(queue[0], gpus, reason="first in the queue")
            elif cluster.admission == "queue":
                break
            queue.popleft()
