"""Optimus (Peng et al., EuroSys 2018), at a fixed batch and blind to restart cost."""

from heapq import heappop, heappush

from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.policies.replanning import admit, apply
from elastic.sched.policy import Policy


class Optimus(Policy):
    """Gives each job its fewest GPUs, and each next GPU to the job whose time left falls most."""

    knows_lengths = True

    def schedule(self, cluster: Cluster) -> None:
        options, spare_gpus = admit(cluster, lambda job: job.scaling.at_fixed_batch.options)
        samples_left = {job: cluster.remaining_samples(job) for job in options}
        chosen = dict.fromkeys(options, 0)  # the index of each job's option
        gains: list[tuple[float, int, int, Job]] = []  # a heap, the largest marginal gain first

        def push_gain(job: Job) -> None:
            if chosen[job] + 1 < len(options[job]):
                present, larger = options[job][chosen[job] : chosen[job] + 2]
                extra_gpus = larger.gpus - present.gpus
                saved_s = samples_left[job] * (1 / present.goodput - 1 / larger.goodput)
                if saved_s > 0:
                    heappush(gains, (-saved_s / extra_gpus, job.index, extra_gpus, job))

        for job in options:
            push_gain(job)
        while gains and spare_gpus:
            _, _, extra_gpus, job = heappop(gains)
            if extra_gpus <= spare_gpus:
                spare_gpus -= extra_gpus
                chosen[job] += 1
                push_gain(job)
        reason = "GPUs go one at a time to where remaining time falls most"
        apply(cluster, {job: options[job][index] for job, index in chosen.items()}, reason)
