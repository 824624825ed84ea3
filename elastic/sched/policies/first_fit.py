"""Going down a queue and taking each job that still fits, without going down it in every round."""

from bisect import bisect_left, insort
from collections import defaultdict

from elastic.sched.job import Job


class FirstFit:
    """The chosen are the front of the queue, as far as all of it fits, and a few from the rest.

    A round moves the front's end a little, and picks those few again.
    """

    def __init__(self) -> None:
        self.rank: dict[Job, int] = {}
        """The lower comes first."""
        self._front: list[tuple[int, Job]] = []
        self._front_gpus = 0
        self._rest: dict[int, list[tuple[int, Job]]] = defaultdict(list)
        """By the GPUs that they ask for."""
        self._picked: list[Job] = []
        self._verdicts: dict[Job, bool] = {}

    def add(self, job: Job, rank: int) -> None:
        self.rank[job] = rank
        self._put(job, in_front=bool(self._front) and rank < self._front[-1][0])

    def remove(self, job: Job) -> None:
        rank, gpus = self.rank.pop(job), job.request.gpus
        is_in_front = bool(self._front) and rank <= self._front[-1][0]
        entries = self._front if is_in_front else self._rest[gpus]
        del entries[bisect_left(entries, (rank,))]
        self._front_gpus -= gpus * is_in_front
        self._verdicts.pop(job, None)
        if not (is_in_front or entries):
            del self._rest[gpus]

    def choose(self, gpus: int) -> dict[Job, bool]:
        """Whether each job is chosen, of those that are new or for which that may have changed."""
        self._verdicts = {job: False for job in self._picked if job in self.rank} | self._verdicts
        while self._front_gpus > gpus:
            self._move(self._front[-1][1], to_front=False)
        while (first := self._next(-1, None)) and self._front_gpus + first.request.gpus <= gpus:
            self._move(first, to_front=True)
        room, self._picked = gpus - self._front_gpus, []
        while first and room and (first := self._next(self.rank[first], room)):
            self._picked.append(first)
            self._verdicts[first] = True
            room -= first.request.gpus
        verdicts, self._verdicts = self._verdicts, {}
        return verdicts

    def _put(self, job: Job, *, in_front: bool) -> None:
        insort(self._front if in_front else self._rest[job.request.gpus], (self.rank[job], job))
        self._front_gpus += job.request.gpus * in_front
        self._verdicts[job] = in_front

    def _move(self, job: Job, *, to_front: bool) -> None:
        rank = self.rank[job]
        self.remove(job)
        self.rank[job] = rank
        self._put(job, in_front=to_front)

    def _next(self, after: int, most_gpus: int | None) -> Job | None:
        """The first of the rest beyond a rank that asks for at most so many."""
        firsts = [
            entries[at]
            for gpus, entries in self._rest.items()
            if (most_gpus is None or gpus <= most_gpus)
            and (at := bisect_left(entries, (after + 1,))) < len(entries)
        ]
        return min(firsts)[1] if firsts else None
