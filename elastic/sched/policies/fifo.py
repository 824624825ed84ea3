"""First in, first out: each job gets the GPUs that it asked for, in order of arrival."""

from bisect import insort
from collections import deque
from operator import attrgetter

from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.policy import Policy

_REASON = "first in the queue"


class Fifo(Policy):
    """Starts jobs in order of arrival, until one does not fit.

    An evicted job keeps its place. One that is too large for the nodes in service is passed over.
    """

    event_driven = True
    resizes_jobs = False

    def __init__(self) -> None:
        self._queue: deque[Job] = deque()

    def schedule(self, cluster: Cluster) -> None:
        queue = self._queue
        for job in cluster.departed:
            # One that moved to another pool goes now. Ended ones go when they are reached, which
            # saves a search of the queue.
            if not job.ending and job in queue:
                queue.remove(job)
        queue += cluster.arrived
        for job in cluster.evicted:
            insort(queue, job, key=attrgetter("index"))
        place = 0
        while place < len(queue):
            job = queue[place]
            gpus = job.request.gpus
            if job.ending or (gpus <= cluster.free_gpus and cluster.run(job, gpus, reason=_REASON)):
                del queue[place]
            elif cluster.admission == "queue" and gpus <= cluster.gpus:
                return  # it waits, and so do all behind it
            elif cluster.admission == "drop" and job in cluster.arrived:
                del queue[place]  # it is dropped at the end of this round
            else:
                place += 1  # it waits for nodes to return, and holds up no other
