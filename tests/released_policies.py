"""Policies as a user may have written them against the first release, which had fewer events."""

from collections import deque

from elastic.sched import Policy


class OwnQueue(Policy):
    """Keeps its own books, and trusts that whatever departs was running."""

    event_driven = True

    def __init__(self):
        self.queue, self.running, self.arrivals = deque(), set(), -1

    def schedule(self, cluster):
        for job in cluster.arrived:
            assert job.index > self.arrivals
            self.arrivals = job.index
            self.queue.append(job)
        for job in cluster.departed:
            self.running.remove(job)
        assert set(cluster.rescaled) <= self.running
        for job in list(self.queue):
            _, gpus, *_ = job.request
            if gpus <= cluster.free_gpus:
                cluster.run(job, gpus, reason="it fits")
                self.running.add(job)
            if job.gpus or cluster.admission == "drop":
                self.queue.remove(job)


class Scanning(Policy):
    def schedule(self, cluster):
        for job in cluster.jobs:
            gpus, _, batch, _ = job.scaling.options[0]
            if not job.gpus and gpus <= cluster.free_gpus:
                cluster.run(job, gpus, batch, reason="its fewest GPUs")
