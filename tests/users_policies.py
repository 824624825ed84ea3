"""Policies as a user might write them, from the manual alone."""

from elastic.sched import Policy


class OwnQueue(Policy):
    """Keeps its own queue, from the events."""

    event_driven = True

    def __init__(self):
        self.queue, self.arrivals = [], -1

    def schedule(self, cluster):
        for job in cluster.arrived:
            assert job.index > self.arrivals
            self.arrivals = job.index
        self.queue = [job for job in self.queue if job not in cluster.departed]
        self.queue += [*cluster.evicted, *cluster.arrived]
        for job in list(self.queue):
            _, gpus, *_ = job.request
            if gpus <= cluster.free_gpus:
                cluster.run(job, gpus, reason="it fits")
            if job.gpus or (cluster.admission == "drop" and job in cluster.arrived):
                self.queue.remove(job)


class Scanning(Policy):
    """Looks at every job in every round, and at no event."""

    def schedule(self, cluster):
        for job in cluster.jobs:
            gpus, _, batch, _ = job.scaling.options[0]
            if not job.gpus and gpus <= cluster.free_gpus:
                cluster.run(job, gpus, batch, reason="its fewest GPUs")
