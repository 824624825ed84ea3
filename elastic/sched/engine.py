"""The event loop: arrivals, completions, and rounds of the policy between them."""

import math
from array import array
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from elastic.sched.capacity import Capacity
from elastic.sched.cluster import Admission, Cluster, PolicyError
from elastic.sched.job import Job
from elastic.sched.nodes import Placement
from elastic.sched.policy import Policy
from elastic.sched.progress import SAME_TIME_S, Progress
from elastic.sched.workload import Workload
from elastic.tables import nan_as_none

_REPORT_EVERY_JOBS = 2000
_MOST_IDLE_ROUNDS = 100_000


class Decision(NamedTuple):
    """A change of one job's GPUs or batch. The placement is empty on preemption."""

    time: float
    job_id: str
    placement: Placement
    batch: int
    local_batch: int
    reason: str


class Engine:
    """Replays one workload. The lists hold the results by job, in order of arrival."""

    def __init__(
        self,
        workload: Workload,
        policy: Policy,
        *,
        gpus: int,
        gpus_per_node: int,
        restart_delay_s: float,
        interval_s: float,
        admission: Admission,
        on_decision: Callable[[Decision], None] | None,
        on_progress: Callable[[int, int], None] | None,
        keeps_holdings: bool = False,
        wakes_on_phases: bool = False,
    ) -> None:
        count = len(workload.rows)
        self.start_s = [math.nan] * count
        self.finish_s = [math.nan] * count
        self.gpu_seconds = [0.0] * count
        self.restarts = [0] * count
        self.waited_s = [0.0] * count
        self.holdings = array("d") if keeps_holdings else None
        """Fours of a job's index, a start, an end, and the GPUs that it held between them."""

        self._workload = workload
        self._policy = policy
        self._interval_s = interval_s
        self._drops = admission == "drop"
        self._on_decision = on_decision
        self._on_progress = on_progress
        self._wakes_on_phases = wakes_on_phases
        self._now_s = -math.inf
        self._progress = Progress(workload)
        self._cluster = Cluster(
            gpus=gpus,
            gpus_per_node=gpus_per_node,
            restart_delay_s=restart_delay_s,
            interval_s=interval_s,
            admission=admission,
            work_left=self._work_left if policy.knows_lengths else None,
        )
        self._finished_gpu_s = 0.0
        self._capacity = Capacity(self._cluster)
        self._arrivals_left = self._arrivals()
        self._next_arrival = next(self._arrivals_left)

    @property
    def jobs(self) -> Collection[Job]:
        """Those that are waiting or running."""
        return self._cluster.jobs

    @property
    def is_finished(self) -> bool:
        return not self._cluster._jobs and self._next_arrival[1] is None

    @property
    def online_gpus(self) -> int:
        """More than the cluster's size while a policy has yet to give some up."""
        return self._capacity.online

    def gpu_seconds_by(self, now_s: float) -> float:
        """That all jobs have held, up to a pause."""
        held_s = (job._gpu_seconds + job._gpus * (now_s - job._placed_s) for job in self.jobs)
        return self._finished_gpu_s + sum(held_s)

    def share_done(self, job: Job, now_s: float) -> float:
        return self._progress.share_done(job, now_s)

    def resize(self, now_s: float, gpus: int) -> None:
        """Up to the size that the engine began with. The policy gets a round at once."""
        self._capacity.resize(gpus)
        self._cluster._wake_s = now_s

    def run(self, pause_s: float = math.inf) -> None:
        """To the end, or through every event up to `pause_s`, from where it can go on."""
        cluster, progress, active = self._cluster, self._progress, self._cluster._jobs
        schedule, next_finish_s, never = self._policy.schedule, progress.next_finish_s, math.inf
        arrivals, (arrival_s, arrival) = self._arrivals_left, self._next_arrival
        finish_s, idle_rounds, capacity = next_finish_s(), 0, self._capacity
        while active or arrival_s != never:
            now_s = finish_s if finish_s < cluster._wake_s else cluster._wake_s
            if arrival_s <= now_s + SAME_TIME_S:
                now_s = arrival_s
            if now_s > pause_s:
                break
            if finish_s == arrival_s == never == pause_s:
                idle_rounds += 1
                if now_s == never or idle_rounds > _MOST_IDLE_ROUNDS:
                    raise PolicyError(
                        f"The policy left {len(active)} jobs waiting on an idle cluster, with no "
                        "arrival to come. It must run them."
                    )
            if self._interval_s:
                now_s = self._next_tick_s(now_s)

            departed, arrived, until_s = [], [], now_s + SAME_TIME_S
            while finish_s <= until_s:
                job = progress.finish_next()
                self._finish(job, finish_s if finish_s < now_s else now_s)
                departed.append(job)
                finish_s = next_finish_s()
            while arrival_s <= until_s and arrival:
                if arrival_s > now_s:
                    now_s = arrival_s
                active[arrival] = None
                arrived.append(arrival)
                arrival_s, arrival = next(arrivals)

            self._now_s = cluster.now_s = now_s
            cluster.arrived, cluster.departed, cluster._wake_s = arrived, departed, never
            cluster.rescaled = progress.enter_phases(now_s) if progress.phase_ends else ()
            if capacity.surplus:
                capacity.reclaim()
            schedule(cluster)
            if cluster._before:
                self._commit(now_s)
                if (finish_s := next_finish_s()) != never:
                    idle_rounds = 0
                if capacity.surplus:
                    capacity.reclaim()
            if self._wakes_on_phases:
                cluster._wake_s = min(cluster._wake_s, progress.next_phase_end_s())
            if self._drops:
                for job in arrived:
                    if not job._gpus:
                        del active[job]
        self._next_arrival = arrival_s, arrival

    def _next_tick_s(self, event_s: float) -> float:
        """The first multiple of the interval, after the last round, that needs a round."""
        if self._cluster._jobs and not self._policy.event_driven:
            event_s = self._now_s
        if phase_ends := self._progress.phase_ends:
            event_s = min(event_s, phase_ends[0][0])
        tick = math.ceil((event_s - SAME_TIME_S) / self._interval_s)
        while tick * self._interval_s <= self._now_s + SAME_TIME_S:
            tick += 1
        return tick * self._interval_s

    def _arrivals(self) -> Iterator[tuple[float, Job | None]]:
        """Jobs are made as they arrive, so memory follows the active ones."""
        trace, rows = self._workload.trace, self._workload.rows
        for index, (row, submit_s, deadline_s, pace) in enumerate(
            zip(
                rows.tolist(),
                trace.submit_time[rows].tolist(),
                nan_as_none(trace.deadline[rows]),
                self._progress.paces,
                strict=True,
            )
        ):
            if self._on_progress and not index % _REPORT_EVERY_JOBS:
                self._on_progress(index, len(rows))
            job_id, user, delay_s = trace.job_id[row], trace.user[row], pace.restart_delay_s
            request, scaling = pace.request, pace.scalings[0]
            yield (
                submit_s,
                Job(index, job_id, user, submit_s, deadline_s, request, scaling, delay_s),
            )
        yield math.inf, None

    def _finish(self, job: Job, finish_s: float) -> None:
        job._gpu_seconds += job._gpus * (finish_s - job._placed_s)
        self.finish_s[job._index], self.gpu_seconds[job._index] = finish_s, job._gpu_seconds
        self._finished_gpu_s += job._gpu_seconds
        if self.holdings is not None:
            self.holdings.extend((job._index, job._placed_s, finish_s, job._gpus))
        self._cluster._nodes.release(job._placement)
        del self._cluster._jobs[job]
        job._gpus, job._placement, job._placed_s = 0, (), finish_s

    def _commit(self, now_s: float) -> None:
        """Charge for what the round changed."""
        cluster = self._cluster
        changed = []
        for job, (gpus, placement, batch) in cluster._before.items():
            moved = job._placement != placement
            if moved:
                if not gpus:
                    self.waited_s[job._index] += now_s - job._placed_s
                else:
                    job._gpu_seconds += gpus * (now_s - job._placed_s)
                    if self.holdings is not None:
                        self.holdings.extend((job._index, job._placed_s, now_s, gpus))
                job._placed_s = now_s
                if job._gpus and math.isnan(self.start_s[job._index]):
                    self.start_s[job._index] = now_s
                elif job._gpus:
                    self.restarts[job._index] += 1
            if moved or (gpus and job._batch != batch):
                self._progress.change(job, now_s, moved)
                if self._on_decision:
                    changed.append((job._gpus > gpus, job))
        if self._on_decision:
            # Releases first, so that whoever follows the log sees GPUs freed before they are taken.
            for _, job in sorted(changed, key=lambda change: change[0]):
                self._on_decision(self._decision(job, now_s))
        cluster._before.clear()

    def _decision(self, job: Job, now_s: float) -> Decision:
        local_batch = job._scaling.local_batch(job._gpus, job._batch) if job._gpus else 0
        return Decision(now_s, job._job_id, job._placement, job._batch, local_batch, job._reason)

    def _work_left(self, job: Job) -> tuple[float, float]:
        return self._progress.work_left(job, self._now_s)
