"""Optimus (Peng et al., EuroSys 2018), at a fixed batch and blind to restart cost."""

from heapq import heappop, heappush

from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.policies.allocation import admit, apply
from elastic.sched.policy import Policy


class Optimus(Policy):
    """The fewest GPUs each, then one at a time to the job whose remaining time falls most."""

    knows_lengths = True

    def schedule(self, cluster: Cluster) -> None:
        menus, room = admit(cluster, lambda job: job.scaling.at_fixed_batch.options)
        rung = dict.fromkeys(menus, 0)
        samples = {job: cluster.remaining_samples(job) for job in menus}
        gains: list[tuple[float, int, int, Job]] = []

        def offer(job: Job) -> None:
            if rung[job] + 1 < len(menus[job]):
                now, then = menus[job][rung[job] : rung[job] + 2]
                step, saved_s = (
                    then.gpus - now.gpus,
                    samples[job] * (1 / now.goodput - 1 / then.goodput),
                )
                if saved_s > 0:
                    heappush(gains, (-saved_s / step, job.index, step, job))

        for job in menus:
            offer(job)
        while gains and room:
            _, _, step, job = heappop(gains)
            if step <= room:
                room, rung[job] = room - step, rung[job] + 1
                offer(job)
        chosen = {job: menu[rung[job]] for job, menu in menus.items()}
        apply(cluster, chosen, "GPUs go one at a time to where remaining time falls most")
