"""Tiresias (Gu et al., NSDI 2019): two first-come queues, split by the service a job has had."""

from bisect import bisect_left, insort
from collections import defaultdict
from heapq import heappop, heappush
from itertools import count
from operator import attrgetter

from elastic.common.errors import require_positive
from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.policy import Policy

_ROUNDING_GPU_SECONDS = 1.0
_SECOND_QUEUE = 2**60  # the first rank of the second queue


class Tiresias(Policy):
    """Runs whichever jobs fit, in order of rank, and preempts the rest.

    A job drops to the end of the second queue once it has had `demotion_gpu_hours`.
    """

    event_driven = True
    resizes_jobs = False

    def __init__(self, *, demotion_gpu_hours: float = 16.0) -> None:
        require_positive("demotion_gpu_hours", demotion_gpu_hours)
        self._demotion_gpu_seconds = demotion_gpu_hours * 3600
        self._queue = _FirstFit()
        self._second_queue_ranks = count(_SECOND_QUEUE)
        self._demotions: list[tuple[float, int, float, Job]] = []
        """A heap of when each running job of the first queue drops, its index, start and job."""
        self._pinned: set[Job] = set()
        """Running jobs that cannot be paused. They leave the queue, and take their GPUs along."""
        self._pinned_gpus = 0

    def schedule(self, cluster: Cluster) -> None:
        queue = self._queue
        for job in cluster.departed:
            self._remove(job)
        for job in cluster.evicted:
            queue.add(job, self._remove(job))
        for job in cluster.arrived:
            queue.add(job, job.index)
        demoted = self._pop_due_demotions(cluster)
        for job in sorted(demoted, key=attrgetter("index")):
            queue.remove(job)
            queue.add(job, next(self._second_queue_ranks))

        should_run = queue.choose(cluster.gpus - self._pinned_gpus)
        stopping = [job for job, runs in should_run.items() if job.gpus and not runs]
        stopping.sort(key=lambda job: job.index if job in demoted else queue.rank[job])
        for job in stopping:
            cluster.preempt(job, reason="jobs ahead of it need its GPUs")
        starting = [job for job, runs in should_run.items() if runs and not job.gpus]
        for job in sorted(starting, key=queue.rank.__getitem__):
            self._start(job, cluster)

        if cluster.admission == "drop":
            for job in cluster.arrived:
                if not job.gpus:
                    queue.remove(job)
        while self._demotions and not self._is_current(self._demotions[0], cluster):
            heappop(self._demotions)
        if self._demotions:
            cluster.wake_at(self._demotion_s(self._demotions[0][-1], cluster))

    def _remove(self, job: Job) -> int:
        """Forget a job, and return the rank that it had."""
        if job not in self._pinned:
            return self._queue.remove(job)
        self._pinned.remove(job)
        self._pinned_gpus -= job.request.gpus
        return job.index

    def _start(self, job: Job, cluster: Cluster) -> None:
        is_in_first_queue = self._queue.rank[job] < _SECOND_QUEUE
        reason = f"fits, in the {'first' if is_in_first_queue else 'second'} queue"
        if not cluster.run(job, cluster.emptiest(job.request.gpus), reason=reason):
            self._queue.add(job, self._remove(job))  # so that it is chosen again
        elif not job.is_pausable:
            self._remove(job)
            self._pinned.add(job)
            self._pinned_gpus += job.gpus
        elif is_in_first_queue:
            due_s = self._demotion_s(job, cluster)
            heappush(self._demotions, (due_s, job.index, cluster.now_s, job))

    def _pop_due_demotions(self, cluster: Cluster) -> set[Job]:
        near, due = [], set()
        while self._demotions and self._demotions[0][0] <= cluster.now_s + _ROUNDING_GPU_SECONDS:
            near.append(heappop(self._demotions))
        for entry in near:
            if not self._is_current(entry, cluster):
                continue
            if cluster.gpu_seconds(entry[-1]) > self._demotion_gpu_seconds - _ROUNDING_GPU_SECONDS:
                due.add(entry[-1])
            else:
                heappush(self._demotions, entry)
        return due

    def _is_current(self, demotion: tuple[float, int, float, Job], cluster: Cluster) -> bool:
        """Whether its job is still in the first queue, and has run without a break since then."""
        _, _, started_s, job = demotion
        is_in_first_queue = self._queue.rank.get(job, _SECOND_QUEUE) < _SECOND_QUEUE
        return is_in_first_queue and job.gpus > 0 and started_s in (job.placed_s, cluster.now_s)

    def _demotion_s(self, job: Job, cluster: Cluster) -> float:
        gpu_seconds_left = self._demotion_gpu_seconds - cluster.gpu_seconds(job)
        return cluster.now_s + max(gpu_seconds_left, _ROUNDING_GPU_SECONDS) / job.gpus


class _FirstFit:
    """Goes down a queue and chooses each job that still fits, without a scan in every round.

    The chosen jobs are the front of the queue, as far as all of it fits, and a few from the rest.
    A round moves the front's end a little, and picks those few again.
    """

    def __init__(self) -> None:
        self.rank: dict[Job, int] = {}
        """Each job's place in the queue. The lower comes first."""
        self._front: list[tuple[int, Job]] = []
        self._front_gpus = 0
        self._rest_by_gpus: dict[int, list[tuple[int, Job]]] = defaultdict(list)
        self._picked: list[Job] = []
        self._changed: dict[Job, bool] = {}

    def add(self, job: Job, rank: int) -> None:
        self._insert(job, rank, in_front=bool(self._front) and rank < self._front[-1][0])

    def remove(self, job: Job) -> int:
        """Take a job out, and return its rank."""
        rank, gpus = self.rank.pop(job), job.request.gpus
        if self._front and rank <= self._front[-1][0]:
            del self._front[bisect_left(self._front, (rank,))]
            self._front_gpus -= gpus
        else:
            same_size = self._rest_by_gpus[gpus]
            del same_size[bisect_left(same_size, (rank,))]
            if not same_size:
                del self._rest_by_gpus[gpus]
        self._changed.pop(job, None)
        return rank

    def choose(self, gpus: int) -> dict[Job, bool]:
        """Whether each job should run, of those that are new or for which that may have changed."""
        self._changed = {job: False for job in self._picked if job in self.rank} | self._changed
        while self._front_gpus > gpus:
            _, last = self._front[-1]
            self._insert(last, self.remove(last), in_front=False)
        while (job := self._next(-1, None)) and self._front_gpus + job.request.gpus <= gpus:
            self._insert(job, self.remove(job), in_front=True)
        spare_gpus, self._picked = gpus - self._front_gpus, []
        while job and spare_gpus and (job := self._next(self.rank[job], spare_gpus)):
            self._picked.append(job)
            self._changed[job] = True
            spare_gpus -= job.request.gpus
        changed, self._changed = self._changed, {}
        return changed

    def _insert(self, job: Job, rank: int, *, in_front: bool) -> None:
        self.rank[job], self._changed[job] = rank, in_front
        if in_front:
            insort(self._front, (rank, job))
            self._front_gpus += job.request.gpus
        else:
            insort(self._rest_by_gpus[job.request.gpus], (rank, job))

    def _next(self, after_rank: int, most_gpus: int | None) -> Job | None:
        """The first job behind the front and after this rank that asks for at most so many GPUs."""
        firsts = []
        for gpus, same_size in self._rest_by_gpus.items():
            if (most_gpus is None or gpus <= most_gpus) and same_size[-1][0] > after_rank:
                firsts.append(same_size[bisect_left(same_size, (after_rank + 1,))])
        return min(firsts)[1] if firsts else None
