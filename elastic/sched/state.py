"""The one owner of who has which GPUs. A replay drives it, and so can a live controller."""

import math
from collections.abc import Callable, Collection
from typing import Literal, TypeAlias

from mypy_extensions import mypyc_attr

from elastic.sched import rules
from elastic.sched.beliefs import Scaling
from elastic.sched.capacity import Capacity
from elastic.sched.decision import PolicyError
from elastic.sched.events import Events
from elastic.sched.job import Ending, Job
from elastic.sched.learning import Learning, Scope
from elastic.sched.placement import Nodes, Placement
from elastic.sched.quotas import UNLIMITED, Quotas
from elastic.sched.spec import ClusterSpec

Admission: TypeAlias = Literal["queue", "drop"]
Change: TypeAlias = tuple[Job, int, Placement, float, str]
"""A job whose GPUs or batch a round changed: what it held, where and since when, and the reason.

A bare tuple, because there are millions.
"""

# A job is read-only to all but this module, which writes to its slots directly.
_set_batch, _set_gpus, _set_placed_s, _set_placement = [
    getattr(Job, name).__set__ for name in ("batch", "gpus", "placed_s", "placement")
]
_set_ending, _set_index, _set_limits, _set_scaling, _set_restart_delay_s = [
    getattr(Job, name).__set__
    for name in ("ending", "index", "limits", "scaling", "restart_delay_s")
]


@mypyc_attr(serializable=True)
class ClusterState:
    """A driver tells it what happens, and calls `round` to let the policy answer.

    Its public fields are for reading. Nothing here leads to a job's length or its true speed.

    A policy that does not set `hears_events` knows only of jobs that arrive, run and finish. To it,
    an evicted job departs, and then arrives as a new one. A job that is cancelled in the queue may
    still be started, and then departs at once, having held nothing.

    A call that the cluster's rules forbid is declined and counted. Such a policy may not notice, so
    a job that it could not start is started for it later, in GPUs that it leaves free.
    """

    def __init__(
        self,
        spec: ClusterSpec,
        *,
        admission: Admission = "queue",
        hears_events: bool = False,
        quotas: Quotas | None = None,
        learn: Scope | None = None,
    ) -> None:
        self.learn = learn
        self._learning = Learning(learn) if learn else None
        self.spec = spec
        self.admission = admission
        sizes, ranges = spec.node_sizes(), spec.node_ranges()
        self.pool_of = [pool for pool, nodes in enumerate(ranges) for _ in nodes]
        """By node."""
        # Each pool numbers all the cluster's nodes, and has no GPUs on the others'.
        self.pools = [
            Capacity(Nodes([size * (node in nodes) for node, size in enumerate(sizes)]))
            for nodes in ranges
        ]
        self.capacity, self.nodes = self.pools[0], self.pools[0].nodes
        """Of the first pool, which in most clusters is the only one."""
        self.declined_calls = 0
        self.events = Events()
        self.now_s = 0.0
        self.wake_s = math.inf
        """When the next round is due, if nothing happens sooner."""
        self.jobs: dict[Job, float] = {}
        """Those that wait or run, in order of arrival, with their GPU-seconds up to `placed_s`."""
        self.held: dict[Job, float] = {}
        """The same, of those that are not eligible to run."""
        self._hears_events = hears_events
        self._arrivals = 0
        # Of each job that this round has touched: its GPUs, placement and batch, and the reason.
        self._before: dict[Job, tuple[int, Placement, int, str]] = {}
        self._declined: dict[Job, str] = {}
        self._returning: list[Job] = []
        self._turned_away: list[Job] = []
        self._ghosts: set[Job] = set()
        self._quotas = quotas or (Quotas(spec.limits) if spec.limits else None)
        self.has_limits = self._quotas is not None
        self._has_rules = self.has_limits or len(ranges) > 1
        self._is_strict = self._has_rules
        # Jobs that the policy may be wrong about, and the starts that it is owed.
        self._misjudged: set[Job] = set()
        self._owed: dict[Job, tuple[int, int, str]] = {}
        self._ever_misjudged: set[int] = set()

    # What a driver tells it, between rounds.

    def submit(self, job: Job, *, is_eligible: bool = True) -> None:
        self.events.submitted.append(job)
        if not job.booking.is_elastic:
            self._is_strict = True
        if is_eligible:
            self._arrive(job, 0.0)
        else:
            self.held[job] = 0.0

    def make_eligible(self, job: Job) -> None:
        self._arrive(job, self.held.pop(job))

    def end(self, job: Job, time_s: float, ending: Ending = "finished") -> float:
        """Whether it was running, waiting or held. Gives all the GPU-seconds that it had."""
        events = self.events
        _set_ending(job, ending)
        if self._learning is not None:
            self._learning.forget(job)
        if self._misjudged:
            self._misjudged.discard(job)
            self._owed.pop(job, None)
        if job.gpus:
            self._vacate(job, time_s)
            events.departed.append(job)
            if events.rescaled:
                events.forget(job)
            return self.jobs.pop(job)
        is_known = job in self.jobs and job not in events.arrived
        events.forget(job)
        if is_known and self._hears_events:
            events.departed.append(job)
        elif is_known:
            self._ghosts.add(job)
        return self.jobs.pop(job) if job in self.jobs else self.held.pop(job)

    def evict(self, job: Job, time_s: float) -> None:
        """A running job has lost its GPUs, and waits again."""
        self._vacate(job, time_s)
        if self._hears_events:
            self.events.evicted.append(job)
        else:
            self.events.forget(job)
            self.events.departed.append(job)
            self.held[job] = self.jobs.pop(job)
            self._returning.append(job)

    def rescale(self, job: Job, scaling: Scaling, *, is_news: bool = True) -> None:
        """What is believed of a job's speed has changed."""
        _set_scaling(job, self._corrected(job, scaling))
        events = self.events
        is_heard = job.gpus or (self._hears_events and job in self.jobs)
        if is_news and is_heard and job not in events.arrived and job not in events.rescaled:
            events.rescaled.append(job)

    def report(self, job: Job, step_s: float) -> None:
        """How long a step of a running job's optimizer takes, as the job is now."""
        if (learning := self._learning) is not None and learning.hear(job, step_s):
            for one in self.jobs if self.learn == "model" else [job]:
                if learning.shares(job, one):
                    self.rescale(one, one.scaling)

    def retime(self, job: Job, restart_delay_s: float) -> None:
        """A live run has measured what a new placement costs a job."""
        _set_restart_delay_s(job, restart_delay_s)

    def jobs_on(self, node: int) -> list[Job]:
        if self.pools[self.pool_of[node]].is_idle(node):
            return []
        return [job for job in self.jobs if any(node == held_on for held_on, _ in job.placement)]

    def lose_node(self, node: int, time_s: float) -> None:
        """The jobs that are on it are evicted."""
        for job in self.jobs_on(node):
            self.evict(job, time_s)
        self.pools[self.pool_of[node]].lose(node)
        self.events.note_node(node, is_lost=True)

    def restore_node(self, node: int) -> None:
        self.pools[self.pool_of[node]].restore(node)
        self.events.note_node(node, is_lost=False)

    def resize(self, gpus: int, time_s: float) -> None:
        """To at most the spec's size, with no job evicted."""
        self.capacity.resize(gpus)
        self.wake_s = time_s

    def round(self, now_s: float, schedule: Callable[[], None]) -> list[Change]:
        """The policy's changes show at once, but count only now: one that it undoes is free."""
        capacity = self.capacity
        self.now_s, self.wake_s = now_s, math.inf
        if capacity.surplus:
            capacity.reclaim()
        if self._turned_away and (self.events.departed or self.events.nodes_joined):
            while self._turned_away:
                if (job := self._turned_away.pop(0)) in self.held:
                    self.make_eligible(job)
        schedule()
        if self._owed:
            self._start_owed()
        arrived = self.events.heard()
        changes = self._commit() if self._before else []
        if capacity.surplus:
            capacity.reclaim()
        if self._declined:
            changes += self._turn_away()
        if self.admission == "drop":
            self._drop([job for job in arrived if not (job.gpus or job.ending)])
        while self._returning:
            if (job := self._returning.pop(0)) in self.held:
                self.make_eligible(job)
                self.wake_s = now_s
        return changes

    # What a policy asks for, through its `Cluster`.

    def run(self, job: Job, gpus: int, batch: int, nodes: int | None, reason: str) -> bool:
        """On the fewest nodes, or on exactly so many. A job that holds that already stays put.

        Among several pools, it stays in its own, or else goes to the first that may take it.
        """
        held, free = job.gpus, self.nodes
        moves = gpus != held or (nodes is not None and nodes != len(job.placement))
        if self._is_strict and job not in self._ghosts:
            offers = job.booking.offers
            pool = self.pool_of[job.placement[0][0]] if held else min(offers) if offers else 0
            free = self.pools[pool].nodes
            if self._is_forbidden(job, gpus, batch, pool, moves):
                return self._refuse(job, gpus, batch, reason)
            if moves and self._is_bound(job, pool):
                return self._start_bound(job, pool, reason)
            if self._misjudged and moves and nodes is not None and not free.can_spread(gpus, nodes):
                nodes = None
        self._check(job, gpus, batch, free)
        self._touch(job, reason)
        if moves:
            if held:
                free.release(job.placement)
            if nodes is None:
                placement = free.take_packed(gpus)
            elif free.can_spread(gpus, nodes):
                placement = free.take_spread(gpus, nodes)
            else:
                free.take(job.placement)
                raise PolicyError(f"Job {job.job_id} cannot have {gpus} GPUs on {nodes} nodes.")
            self._give(job, gpus, placement)
        if batch != job.batch:
            _set_batch(job, batch)
        return True

    def run_at(self, job: Job, placement: Placement, batch: int, reason: str) -> bool:
        gpus, held = sum(count for _, count in placement), dict(job.placement)
        pools = {self.pool_of[node] for node, _ in placement if 0 <= node < len(self.pool_of)}
        free = self.pools[pool := min(pools, default=0)].nodes
        taken = [
            (node, count)
            for node, count in placement
            if not (0 <= node < len(free.free) and 0 < count <= free.free[node] + held.get(node, 0))
        ]
        if self._is_strict and job not in self._ghosts:
            moves = placement != job.placement
            is_wrong = len(pools) > 1 or bool(taken and self._misjudged)
            if is_wrong or self._is_forbidden(job, gpus, batch, pool, moves):
                return self._refuse(job, gpus, batch, reason)
            if moves and not taken and not self._suits(job, placement, pool):
                return self._start_bound(job, pool, reason)
        if taken:
            raise PolicyError(
                f"Job {job.job_id} cannot have {taken[0][1]} GPUs on node {taken[0][0]}: "
                "they are not free, or there is no such node."
            )
        self._enter(job, pool)
        self._check(job, gpus, batch, free)
        self._touch(job, reason)
        self._release(job)
        free.take(placement)
        self._give(job, gpus, placement)
        _set_batch(job, batch)
        return True

    def start(self, job: Job, pool: int, nodes: int, avoid: Collection[int], reason: str) -> bool:
        """Try to start a waiting job as it asked, on none of these nodes. To fail is no fault."""
        gpus = job.request.gpus
        if job.gpus or pool not in job.booking.pools or gpus > self.most_for(job):
            return False
        if closed := self._closed_to(job, pool):
            avoid = [*avoid, *closed]
        free = self.pools[pool].nodes
        if not (placement := rules.take_as_asked(free, gpus, nodes, avoid)):
            return False
        self._enter(job, pool)
        self._touch(job, reason)
        self._give(job, gpus, placement)
        _set_batch(job, job.request.batch)
        return True

    def preempt(self, job: Job, reason: str) -> bool:
        if self._is_strict:
            self._owed.pop(job, None)
            if self._is_pinned(job) or self._is_gone_unnoticed(job):
                return self._refuse(job, 0, 0, reason)
        self._touch(job, reason)
        self._release(job)
        self._give(job, 0, ())
        return True

    def decline(self, job: Job, reason: str) -> None:
        self._touch(job, reason)
        if job.gpus or self._before[job][0]:
            raise PolicyError(f"Job {job.job_id} is running, so it is too late to decline it.")
        self._declined[job] = reason

    def most_for(self, job: Job) -> int:
        """The GPUs that the limits let it hold now."""
        return UNLIMITED if self._quotas is None else self._quotas.most_for(job)

    def scaling_in(self, job: Job, pool: int) -> Scaling:
        offers = job.booking.offers
        if offers is None or offers[pool].scaling.limits is job.limits:
            return job.scaling
        return self._corrected(job, offers[pool].scaling.in_phase_of(job.scaling))

    def wake_at(self, time_s: float) -> None:
        if not time_s > self.now_s:
            raise PolicyError(f"Cannot wake at {time_s}: it is already {self.now_s}.")
        if time_s < self.wake_s:
            self.wake_s = time_s

    def gpu_seconds(self, job: Job, time_s: float) -> float:
        """So far, of a job that waits or runs."""
        gpus = self._before[job][0] if job in self._before else job.gpus
        return self.jobs.get(job, 0.0) + gpus * (time_s - job.placed_s)

    def _corrected(self, job: Job, scaling: Scaling) -> Scaling:
        return scaling if self._learning is None else self._learning.corrected(job, scaling)

    def _turn_away(self) -> list[Change]:
        declined, self._declined = self._declined, {}
        changes: list[Change] = []
        for job, reason in declined.items():
            if job in self.jobs and not job.gpus:
                _set_ending(job, "declined")
                del self.jobs[job]
                self._misjudged.discard(job)
                self._owed.pop(job, None)
                changes.append((job, 0, (), job.placed_s, reason))
        return changes

    def _drop(self, jobs: list[Job]) -> None:
        for job in jobs:
            if job.placed_s > job.submit_s:  # evicted, not new: it arrives again when GPUs do
                self.held[job] = self.jobs.pop(job)
                self._turned_away.append(job)
            else:
                _set_ending(job, "dropped")
                del self.jobs[job]
            self._misjudged.discard(job)
            self._owed.pop(job, None)

    def _arrive(self, job: Job, gpu_seconds: float) -> None:
        if job.index != self._arrivals:
            _set_index(job, self._arrivals)
        self._arrivals += 1
        if self._learning is not None:
            _set_scaling(job, self._learning.corrected(job, job.scaling))
        self.jobs[job] = gpu_seconds
        self.events.arrived.append(job)

    def _vacate(self, job: Job, time_s: float) -> None:
        self.jobs[job] += job.gpus * (time_s - job.placed_s)
        self._release(job)
        self._give(job, 0, ())
        _set_placed_s(job, time_s)

    def _release(self, job: Job) -> None:
        if placement := job.placement:
            self.pools[self.pool_of[placement[0][0]]].nodes.release(placement)

    def _give(self, job: Job, gpus: int, placement: Placement) -> None:
        _set_placement(job, placement)
        _set_gpus(job, gpus)
        if self._quotas is not None and not (gpus and job.ending):
            if job.ending:
                self._quotas.release(job)
            else:
                self._quotas.charge(job, gpus)

    def _is_pinned(self, job: Job) -> bool:
        if job.booking.is_pausable or not job.gpus:
            return False
        return job not in self._before or self._before[job][0] > 0

    def _is_gone_unnoticed(self, job: Job) -> bool:
        """The policy may not have seen it start, and so may think that it still waits."""
        return job.key in self._ever_misjudged and job not in self.jobs

    def _is_forbidden(self, job: Job, gpus: int, batch: int, pool: int, moves: bool) -> bool:
        """By a rule that a policy for one uniform cluster, of jobs that can pause, cannot know."""
        booking, limits = job.booking, job.limits
        if (offers := booking.offers) is not None:
            if pool not in offers:
                return True
            limits = offers[pool].scaling.limits
        if not limits.allows(gpus, batch):
            return self._has_rules or not booking.is_elastic
        if self._is_gone_unnoticed(job) or (moves and self._is_pinned(job)):
            return True
        if gpus <= job.gpus:
            return False
        is_short = gpus > self.pools[pool].nodes.total_free + job.gpus
        return gpus > self.most_for(job) or (is_short and bool(self._misjudged))

    def _closed_to(self, job: Job, pool: int) -> list[int]:
        """A job that cannot pause does not start where its time limit reaches into an outage."""
        booking = job.booking
        if booking.is_pausable or booking.time_limit_s is None or not self.spec.outages:
            return []
        run_s = job.restart_delay_s + booking.time_limit_s * booking.time_ratio(pool)
        return rules.closing(self.spec.outages, self.now_s, self.now_s + run_s)

    def _is_bound(self, job: Job, pool: int) -> bool:
        return job.booking.keeps_nodes or bool(self._closed_to(job, pool))

    def _suits(self, job: Job, placement: Placement, pool: int) -> bool:
        if job.booking.keeps_nodes and not rules.is_in_shape(job, placement):
            return False
        return set(self._closed_to(job, pool)).isdisjoint([node for node, _ in placement])

    def _start_bound(self, job: Job, pool: int, reason: str) -> bool:
        """The rules choose its nodes, whichever the policy had in mind."""
        request, nodes = job.request, job.booking.nodes if job.booking.keeps_nodes else 0
        self._check(job, request.gpus, request.batch, self.pools[pool].nodes)
        if job.gpus or self.start(job, pool, nodes, (), reason):
            return True
        return self._refuse(job, request.gpus, request.batch, reason)

    def _enter(self, job: Job, pool: int) -> None:
        if (offers := job.booking.offers) and offers[pool].scaling.limits is not job.limits:
            _set_scaling(job, self.scaling_in(job, pool))
            _set_limits(job, offers[pool].scaling.limits)

    def _refuse(self, job: Job, gpus: int, batch: int, reason: str) -> bool:
        self.declined_calls += 1
        if job in self.jobs:
            self._misjudged.add(job)
            self._ever_misjudged.add(job.key)
            if gpus and not job.gpus and not self._hears_events:
                self._owed[job] = gpus, batch, reason
        return False

    def _start_owed(self) -> None:
        """As the policy wanted, or else as the job asked."""
        calls = self.declined_calls
        for job, (gpus, batch, reason) in list(self._owed.items()):
            asked = job.request
            self._misjudged.add(job)
            if (
                not job.gpus
                and self.nodes.total_free
                and not self.run(job, gpus, batch, None, reason)
            ):
                self.run(job, asked.gpus, asked.batch, None, reason)
            if job.gpus:
                del self._owed[job]
        self.declined_calls = calls

    def _check(self, job: Job, gpus: int, batch: int, free: Nodes) -> None:
        if not job.limits.allows(gpus, batch):
            raise PolicyError(
                f"Job {job.job_id} cannot run batch {batch} on {gpus} GPUs. Keep to its "
                f"{job.request}, and to its profile's local batches: see job.scaling.options."
            )
        if gpus > free.total_free + job.gpus:
            raise PolicyError(
                f"Job {job.job_id} cannot have {gpus} GPUs: it holds {job.gpus}, and "
                f"{free.total_free} are free. Shrink or preempt another job first."
            )

    def _touch(self, job: Job, reason: str) -> None:
        """Remember what a job had before this round."""
        if before := self._before.get(job):
            self._before[job] = before[0], before[1], before[2], reason
        elif job in self.jobs or job in self._ghosts:
            self._before[job] = job.gpus, job.placement, job.batch, reason
        else:
            what = "is not eligible yet" if job in self.held else "has finished or was dropped"
            raise PolicyError(f"Job {job.job_id} {what}; it cannot change.")

    def _commit(self) -> list[Change]:
        now_s, changes = self.now_s, []
        for job, (gpus, placement, batch, reason) in self._before.items():
            since_s = job.placed_s
            if job.ending:
                self._lay_to_rest(job)
            elif job.placement != placement:
                if gpus:
                    self.jobs[job] += gpus * (now_s - since_s)
                _set_placed_s(job, now_s)
                changes.append((job, gpus, placement, since_s, reason))
            elif gpus and job.batch != batch:
                changes.append((job, gpus, placement, since_s, reason))
        self._before.clear()
        return changes

    def _lay_to_rest(self, ghost: Job) -> None:
        if ghost.gpus:
            self._release(ghost)
            self._give(ghost, 0, ())
            self._ghosts.remove(ghost)
            self.events.departed.append(ghost)
            self.wake_s = self.now_s
