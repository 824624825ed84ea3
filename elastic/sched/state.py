"""The one owner of who has which GPUs. A replay drives it, and so can a live controller."""

import math
from collections.abc import Callable
from typing import Literal, TypeAlias

from mypy_extensions import mypyc_attr

from elastic.sched.beliefs import Scaling
from elastic.sched.capacity import Capacity
from elastic.sched.decision import PolicyError
from elastic.sched.events import Events
from elastic.sched.job import Ending, Job
from elastic.sched.placement import Nodes, Placement
from elastic.sched.spec import ClusterSpec

Admission: TypeAlias = Literal["queue", "drop"]
Change: TypeAlias = tuple[Job, int, Placement, float, str]
"""A job whose GPUs or batch a round changed: what it held, where and since when, and the reason.

A bare tuple, because there are millions.
"""

# A job is read-only to all but this module, which writes to its slots directly.
_set_batch, _set_ending, _set_gpus, _set_index, _set_placed_s, _set_placement, _set_scaling = [
    getattr(Job, name).__set__
    for name in ("batch", "ending", "gpus", "index", "placed_s", "placement", "scaling")
]


@mypyc_attr(serializable=True)
class ClusterState:
    """A driver tells it what happens, and calls `round` to let the policy answer.

    Its public fields are for reading. Nothing here leads to a job's length or its true speed.

    A policy that does not set `hears_events` knows only of jobs that arrive, run and finish. To it,
    an evicted job departs, and then arrives as a new one. A job that is cancelled in the queue may
    still be started, and then departs at once, having held nothing.
    """

    def __init__(
        self, spec: ClusterSpec, *, admission: Admission = "queue", hears_events: bool = False
    ) -> None:
        self.spec = spec
        self.admission = admission
        self.nodes = Nodes(spec.node_sizes())
        self.capacity = Capacity(self.nodes)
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
        self._returning: list[Job] = []
        self._ghosts: set[Job] = set()

    # What a driver tells it, between rounds.

    def submit(self, job: Job, *, is_eligible: bool = True) -> None:
        self.events.submitted.append(job)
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
        _set_scaling(job, scaling)
        events = self.events
        is_heard = job.gpus or (self._hears_events and job in self.jobs)
        if is_news and is_heard and job not in events.arrived and job not in events.rescaled:
            events.rescaled.append(job)

    def jobs_on(self, node: int) -> list[Job]:
        return [job for job in self.jobs if any(node == held_on for held_on, _ in job.placement)]

    def lose_node(self, node: int, time_s: float) -> None:
        """The jobs that are on it are evicted."""
        for job in self.jobs_on(node):
            self.evict(job, time_s)
        self.capacity.lose(node)
        self.events.note_node(node, is_lost=True)

    def restore_node(self, node: int) -> None:
        self.capacity.restore(node)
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
        schedule()
        arrived = self.events.heard()
        changes = self._commit() if self._before else []
        if capacity.surplus:
            capacity.reclaim()
        if self.admission == "drop":
            for job in arrived:
                if not job.gpus:
                    _set_ending(job, "dropped")
                    del self.jobs[job]
        while self._returning:
            if (job := self._returning.pop(0)) in self.held:
                self.make_eligible(job)
                self.wake_s = now_s
        return changes

    # What a policy asks for, through its `Cluster`.

    def run(self, job: Job, gpus: int, batch: int, nodes: int | None, reason: str) -> None:
        """On the fewest nodes, or on exactly so many. A job that holds that already stays put."""
        pool, held = self.nodes, job.gpus
        self._touch(job, gpus, batch, reason)
        if gpus != held or (nodes is not None and nodes != len(job.placement)):
            if held:
                pool.release(job.placement)
            if nodes is None:
                placement = pool.take_packed(gpus)
            elif pool.can_spread(gpus, nodes):
                placement = pool.take_spread(gpus, nodes)
            else:
                pool.take(job.placement)
                raise PolicyError(f"Job {job.job_id} cannot have {gpus} GPUs on {nodes} nodes.")
            _set_placement(job, placement)
            _set_gpus(job, gpus)
        if batch != job.batch:
            _set_batch(job, batch)

    def run_at(self, job: Job, placement: Placement, batch: int, reason: str) -> None:
        free, held = self.nodes.free, dict(job.placement)
        for node, count in placement:
            if not (0 <= node < len(free) and 0 < count <= free[node] + held.get(node, 0)):
                raise PolicyError(
                    f"Job {job.job_id} cannot have {count} GPUs on node {node}: "
                    "they are not free, or there is no such node."
                )
        gpus = sum(count for _, count in placement)
        self._touch(job, gpus, batch, reason)
        self.nodes.release(job.placement)
        self.nodes.take(placement)
        _set_placement(job, placement)
        _set_gpus(job, gpus)
        _set_batch(job, batch)

    def preempt(self, job: Job, reason: str) -> None:
        self._touch(job, None, job.batch, reason)
        self.nodes.release(job.placement)
        _set_placement(job, ())
        _set_gpus(job, 0)

    def wake_at(self, time_s: float) -> None:
        if not time_s > self.now_s:
            raise PolicyError(f"Cannot wake at {time_s}: it is already {self.now_s}.")
        if time_s < self.wake_s:
            self.wake_s = time_s

    def gpu_seconds(self, job: Job, time_s: float) -> float:
        """So far, of a job that waits or runs."""
        gpus = self._before[job][0] if job in self._before else job.gpus
        return self.jobs.get(job, 0.0) + gpus * (time_s - job.placed_s)

    def _arrive(self, job: Job, gpu_seconds: float) -> None:
        if job.index != self._arrivals:
            _set_index(job, self._arrivals)
        self._arrivals += 1
        self.jobs[job] = gpu_seconds
        self.events.arrived.append(job)

    def _vacate(self, job: Job, time_s: float) -> None:
        self.jobs[job] += job.gpus * (time_s - job.placed_s)
        self.nodes.release(job.placement)
        _set_gpus(job, 0)
        _set_placement(job, ())
        _set_placed_s(job, time_s)

    def _touch(self, job: Job, gpus: int | None, batch: int, reason: str) -> None:
        """Check that a job may have this, and remember what it had."""
        if gpus is not None:
            if not job.limits.allows(gpus, batch):
                raise PolicyError(
                    f"Job {job.job_id} cannot run batch {batch} on {gpus} GPUs. Keep to its "
                    f"{job.request}, and to its profile's local batches: see job.scaling.options."
                )
            if gpus > self.nodes.total_free + job.gpus:
                raise PolicyError(
                    f"Job {job.job_id} cannot have {gpus} GPUs: it holds {job.gpus}, and "
                    f"{self.nodes.total_free} are free. Shrink or preempt another job first."
                )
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
            self.nodes.release(ghost.placement)
            _set_gpus(ghost, 0)
            _set_placement(ghost, ())
            self._ghosts.remove(ghost)
            self.events.departed.append(ghost)
            self.wake_s = self.now_s
