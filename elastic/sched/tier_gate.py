"""Making a policy that knows nothing of tiers start a higher one first, and preempt for it."""

from collections import Counter, defaultdict
from itertools import islice
from typing import Protocol

from elastic.sched.job import Job
from elastic.sched.state import ClusterState

_MOST_OFFERED = 20  # jobs that are held back, of each kind, in one go
_REQUEUE_S = 60.0  # before a preempted job may run again, or two could take turns for ever


class _Router(Protocol):
    def route(self, job: Job, index: int) -> None: ...
    def unroute(self, job: Job) -> None: ...
    def move(self, job: Job, index: int) -> None: ...
    def run_pool(self, index: int) -> None: ...
    def is_routed(self, job: Job) -> bool: ...
    def start_directly(self, job: Job, reason: str) -> None: ...


class TierGate:
    """Decides which of the admitted jobs each pool's policy gets to see.

    When a job can start ahead of lower ones, those that wait are taken out of its pool's queue, and
    any that it must preempt are stopped. While a pool has a higher job, a lower one is **held
    back** until it fits in what is free, so that the policy cannot give it a higher one's GPUs.
    """

    def __init__(self, state: ClusterState, router: _Router) -> None:
        self._state, self._router = state, router
        # These two have an entry for each pool, by precedence.
        self._present: list[Counter[int]] = [Counter() for _ in state.pools]
        self._waiting: list[dict[int, dict[Job, None]]] = [defaultdict(dict) for _ in state.pools]
        self._held_back: dict[tuple[int, tuple[int, ...]], dict[Job, None]] = defaultdict(dict)
        """By their precedence and their pools."""
        self._requeued_s: dict[Job, float] = {}
        """When each job that was preempted may run again."""

    def offer(self, job: Job, index: int) -> None:
        """Route an admitted job to this pool, unless it must be held back."""
        held = self._held_back[_kind_of(job)]
        if held or job in self._requeued_s or self._is_outranked(job, index):
            held[job] = None
        else:
            self._router.route(job, index)

    def note_routed(self, job: Job, sign: int) -> None:
        """Record that a job has joined its pool's queue with a `sign` of 1, or left it with -1."""
        self._present[job.pool][_precedence(job)] += sign
        self.note_waiting(job, is_waiting=sign > 0)

    def note_waiting(self, job: Job, *, is_waiting: bool) -> None:
        """Record whether a job waits in its pool's queue."""
        if is_waiting:
            self._waiting[job.pool][_precedence(job)][job] = None
        else:
            self._waiting[job.pool][_precedence(job)].pop(job, None)

    def forget(self, job: Job) -> None:
        """Forget a job that has ended."""
        self._held_back[_kind_of(job)].pop(job, None)
        self._requeued_s.pop(job, None)

    def holds(self, job: Job) -> bool:
        """Whether a job is held back."""
        return job in self._held_back[_kind_of(job)]

    def start_higher_tiers(self) -> None:
        """Clear the way for each waiting job that outranks others, until one of its tier cannot."""
        queues = [(rank, at) for at, own in enumerate(self._waiting) for rank in own if rank]
        for precedence, index in sorted(queues, reverse=True):
            waiting = self._waiting[index][precedence]
            while waiting:
                if not self._start_first(min(islice(waiting, _MOST_OFFERED), key=_seniority)):
                    break

    def release_held_back(self) -> None:
        """Give the policies the held-back jobs that they may now have, highest tier first."""
        for kind in sorted(self._held_back, reverse=True):
            held = self._held_back[kind]
            # Only a few at a time, since a higher job may soon take them all out again.
            while held:
                have_started = [self._release(job) for job in list(islice(held, _MOST_OFFERED))]
                if not all(have_started):
                    break

    def _start_first(self, job: Job) -> bool:
        """Have a job started if there is room, or can be. Returns whether it now runs."""
        pools = sorted(job.constraints.pools, key=lambda index: index != job.pool)
        for may_preempt in (False, True):
            for index in pools:
                if (victims := self._state.make_room(job, index, may_preempt)) is None:
                    continue
                self._requeued_s |= dict.fromkeys(victims, self._state.now_s + _REQUEUE_S)
                for victim in filter(self._router.is_routed, victims):
                    self._router.unroute(victim)
                for precedence in range(_precedence(job)):
                    self._hold_back(list(self._waiting[index][precedence]))
                if index != job.pool:
                    self._router.move(job, index)
                self._router.run_pool(index)
                if victims and not job.gpus and self._router.is_routed(job):
                    self._router.start_directly(job, "others were preempted for it")
                return job.gpus > 0
        return False

    def _hold_back(self, jobs: list[Job]) -> None:
        """Take waiting jobs out of their queue. They go before those that are already held back."""
        for job in jobs:
            self._router.unroute(job)
        for kind in set(map(_kind_of, jobs)):
            own = sorted((job for job in jobs if _kind_of(job) == kind), key=_seniority)
            self._held_back[kind] = dict.fromkeys(own) | self._held_back[kind]

    def _release(self, job: Job) -> bool:
        """Route a held-back job if it may be. Returns whether it has started."""
        if (due_s := self._requeued_s.get(job, 0.0)) > self._state.now_s:
            self._state.queue.wake_s = min(self._state.queue.wake_s, due_s)
            return False
        pools = sorted(job.constraints.pools, key=job.constraints.preference)
        roomy = (index for index in pools if self._state.make_room(job, index, False) is not None)
        if (index := next(roomy, None)) is None:
            index = next((at for at in pools if not self._is_outranked(job, at)), None)
        elif len(self._waiting[index][_precedence(job)]) >= _MOST_OFFERED:
            index = None if self._is_outranked(job, index) else index
        if index is None:
            return False
        self.forget(job)
        self._router.route(job, index)
        self._router.run_pool(index)
        return job.gpus > 0

    def _is_outranked(self, job: Job, index: int) -> bool:
        return any(n and rank > _precedence(job) for rank, n in self._present[index].items())


def _precedence(job: Job) -> int:
    return job.constraints.tier.precedence


def _kind_of(job: Job) -> tuple[int, tuple[int, ...]]:
    return _precedence(job), job.constraints.pools


def _seniority(job: Job) -> int:
    return job.key
