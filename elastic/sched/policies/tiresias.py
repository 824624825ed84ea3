"""Tiresias (Gu et al., NSDI 2019): two first-come queues, split by the service a job has had."""

from itertools import chain

from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.policy import Policy

_DEMOTION_GPU_SECONDS = 16 * 3600
_ROUNDING_GPU_SECONDS = 1.0


class Tiresias(Policy):
    event_driven = True

    def __init__(self) -> None:
        self._young: dict[Job, None] = {}
        self._old: dict[Job, None] = {}
        self._running: dict[Job, None] = {}

    def schedule(self, cluster: Cluster) -> None:
        for job in cluster.departed:
            del (self._young if job in self._young else self._old)[job], self._running[job]
        self._young |= dict.fromkeys(cluster.arrived)
        for job in [job for job in self._young if job.gpus]:
            if cluster.gpu_seconds(job) > _DEMOTION_GPU_SECONDS - _ROUNDING_GPU_SECONDS:
                self._old[job] = self._young.pop(job)

        room, chosen = cluster.gpus, dict[Job, None]()
        for job in chain(self._young, self._old):
            if (gpus := job.request.gpus) <= room:
                chosen[job], room = None, room - gpus
                if not room:
                    break
        for job in self._running:
            if job not in chosen:
                cluster.preempt(job, reason="jobs ahead of it need its GPUs")
        for job in chosen:
            if not job.gpus:
                reason = f"fits, in the {'first' if job in self._young else 'second'} queue"
                cluster.run(job, _emptiest(cluster, job.request.gpus), reason=reason)
        self._running = chosen

        if cluster.admission == "drop":
            for job in cluster.arrived:
                if not job.gpus:
                    del self._young[job]
        for job in self._young:
            if job.gpus:
                left = _DEMOTION_GPU_SECONDS - cluster.gpu_seconds(job)
                cluster.wake_at(cluster.now_s + max(left, _ROUNDING_GPU_SECONDS) / job.gpus)


def _emptiest(cluster: Cluster, gpus: int) -> dict[int, int]:
    free, placement = cluster.free_by_node(), {}
    while gpus:
        node = free.index(max(free))
        placement[node], free[node] = min(free[node], gpus), 0
        gpus -= placement[node]
    return placement
