"""Tiresias (Gu et al., NSDI 2019): two first-come queues, split by the service a job has had."""

from heapq import heappop, heappush
from itertools import count

from elastic.common.errors import require_positive
from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.policies.first_fit import FirstFit
from elastic.sched.policy import Policy

_ROUNDING_GPU_SECONDS = 1.0
_SECOND_QUEUE = 2**60  # ranks from here on


class Tiresias(Policy):
    """A job drops to the second queue once it has had `demotion_gpu_hours`."""

    event_driven = True
    resizes_jobs = False

    def __init__(self, *, demotion_gpu_hours: float = 16.0) -> None:
        require_positive("demotion_gpu_hours", demotion_gpu_hours)
        self._demotion_gpu_seconds = demotion_gpu_hours * 3600
        self._queues = FirstFit()
        self._second_ranks = count(_SECOND_QUEUE)
        # When each running job of the first queue is due to drop. One lapses if the job stops.
        self._demotions: list[tuple[float, int, float, Job]] = []
        # Jobs that cannot be paused leave the queues when they start, and their GPUs with them.
        self._pinned: set[Job] = set()
        self._pinned_gpus = 0

    def schedule(self, cluster: Cluster) -> None:
        queues = self._queues
        for job in cluster.departed:
            self._remove(job)
        for job in cluster.evicted:
            queues.add(job, self._remove(job))
        for job in cluster.arrived:
            queues.add(job, job.index)
        demoted = self._due_to_drop(cluster)
        for job in demoted:
            queues.remove(job)
            queues.add(job, next(self._second_ranks))

        verdicts = queues.choose(cluster.gpus - self._pinned_gpus)
        stopping = [job for job, is_chosen in verdicts.items() if job.gpus and not is_chosen]
        for job in sorted(stopping, key=lambda j: j.index if j in demoted else queues.rank[j]):
            cluster.preempt(job, reason="jobs ahead of it need its GPUs")
        starting = [job for job, is_chosen in verdicts.items() if is_chosen and not job.gpus]
        for job in sorted(starting, key=queues.rank.__getitem__):
            self._start(job, cluster)

        if cluster.admission == "drop":
            for job in cluster.arrived:
                if not job.gpus:
                    queues.remove(job)
        while self._demotions and not self._stands(self._demotions[0], cluster):
            heappop(self._demotions)
        if self._demotions:
            cluster.wake_at(self._due_s(self._demotions[0][-1], cluster))

    def _remove(self, job: Job) -> int:
        """Gives its rank."""
        if job in self._pinned:
            self._pinned.remove(job)
            self._pinned_gpus -= job.request.gpus
            return job.index
        rank = self._queues.rank[job]
        self._queues.remove(job)
        return rank

    def _start(self, job: Job, cluster: Cluster) -> None:
        is_young = self._queues.rank[job] < _SECOND_QUEUE
        reason = f"fits, in the {'first' if is_young else 'second'} queue"
        if not cluster.run(job, cluster.emptiest(job.request.gpus), reason=reason):
            self._queues.add(job, self._remove(job))  # so that it is chosen again
        elif not job.is_pausable:
            self._remove(job)
            self._pinned.add(job)
            self._pinned_gpus += job.gpus
        elif is_young:
            heappush(self._demotions, (self._due_s(job, cluster), job.index, cluster.now_s, job))

    def _due_to_drop(self, cluster: Cluster) -> dict[Job, None]:
        """In order of arrival."""
        near, demoted = [], []
        while self._demotions and self._demotions[0][0] <= cluster.now_s + _ROUNDING_GPU_SECONDS:
            near.append(heappop(self._demotions))
        for entry in near:
            if not self._stands(entry, cluster):
                continue
            if cluster.gpu_seconds(entry[-1]) > self._demotion_gpu_seconds - _ROUNDING_GPU_SECONDS:
                demoted.append(entry[-1])
            else:
                heappush(self._demotions, entry)
        return dict.fromkeys(sorted(demoted, key=lambda job: job.index))

    def _stands(self, entry: tuple[float, int, float, Job], cluster: Cluster) -> bool:
        *_, started_s, job = entry
        is_current = started_s in (job.placed_s, cluster.now_s)
        is_in_first_queue = self._queues.rank.get(job, _SECOND_QUEUE) < _SECOND_QUEUE
        return bool(job.gpus) and is_current and is_in_first_queue

    def _due_s(self, job: Job, cluster: Cluster) -> float:
        left = self._demotion_gpu_seconds - cluster.gpu_seconds(job)
        return cluster.now_s + max(left, _ROUNDING_GPU_SECONDS) / job.gpus
