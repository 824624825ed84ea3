"""The event loop: arrivals, completions and outages, with rounds of the policy between them."""

import math
from array import array
from collections import Counter
from collections.abc import Callable, Collection
from functools import partial
from typing import Final

from elastic.clusters.cpu_jobs import cpu_jobs_by_pools, cpu_jobs_under_limits
from elastic.clusters.spec import ClusterSpec
from elastic.common.formatting import counted
from elastic.sched.decision import Decision, PolicyError
from elastic.sched.job import Ending, Job
from elastic.sched.policy import Policy, connect
from elastic.sched.sim.config import ReplayConfig
from elastic.sched.sim.cpu_jobs import CpuJobs
from elastic.sched.sim.progress import SAME_TIME_S, Progress, StepReports
from elastic.sched.sim.submissions import Submissions
from elastic.sched.sim.workload import Arrivals
from elastic.sched.state import Change, ClusterState

_MOST_IDLE_ROUNDS: Final = 100_000


class Engine:
    """A discrete-event simulation of some jobs on a cluster, under one policy.

    Each list of results has an entry for each job, in order of arrival. With `wakes_on_phases`, the
    policy also gets a round whenever a job enters a new phase of its work.
    """

    def __init__(
        self,
        arrivals: Arrivals,
        policy: Policy,
        spec: ClusterSpec,
        config: ReplayConfig,
        make_policy: Callable[[], Policy] | None = None,
        on_decision: Callable[[Decision], None] | None = None,
        on_progress: Callable[[int, int], None] | None = None,
        *,
        wakes_on_phases: bool = False,
    ) -> None:
        count = len(arrivals.rows)
        self.start_s = [math.nan] * count
        self.finish_s = [math.nan] * count
        self.gpu_seconds = [0.0] * count
        self.restarts = [0] * count
        self.waited_s = [0.0] * count
        self.is_cancelled = [False] * count
        """Whether each job was preempted for good, at its `finish_s`."""
        self.declined = 0
        """The count of jobs that the policy turned away."""
        self.holdings = array("d") if config.timeline else None
        """Four numbers for each placement that has ended: the job's key, start, end and GPUs."""

        shares_cards = bool((arrivals.card_shares(spec) < 1).any())
        self.state = ClusterState(
            spec, admission=config.admission, learn=config.learn, shares_cards=shares_cards
        )
        rows_by_pools = cpu_jobs_by_pools(arrivals.trace, spec)
        self._cpu_jobs: CpuJobs | None = None
        under_limits = cpu_jobs_under_limits(arrivals.trace, spec)
        if rows_by_pools or under_limits:
            self._cpu_jobs = CpuJobs(arrivals.trace, rows_by_pools, under_limits, self.state)
            self.state.cpu_load = self._cpu_jobs
        self._progress = Progress(arrivals, self.state)
        self._submissions = Submissions(arrivals, self.state, config, on_progress)
        self._reports = StepReports(self.state, config.seed) if config.learn else None
        self._schedule = connect(
            policy,
            self.state,
            partial(Progress.work_left, self._progress),  # a policy may deep-copy this
            restart_delay_s=config.usual_restart_delay_s,
            interval_s=config.interval_s,
            make_policy=make_policy,
        )
        self._on_decision, self._wakes_on_phases = on_decision, wakes_on_phases
        self._interval_s = float(config.interval_s)
        self._runs_every_tick = config.interval_s > 0 and not policy.event_driven
        self._last_round_s = -math.inf
        self._idle_rounds = 0
        self._finished_gpu_seconds = 0.0
        events = [(outage.start_s, 1, outage.nodes) for outage in spec.outages]
        events += [(outage.end_s, -1, outage.nodes) for outage in spec.outages]
        self._outage_events = sorted(events, key=lambda event: (-event[0], event[1]))
        """The latest first: a time, +1 if an outage starts or -1 if it ends, and its nodes."""
        self._outages_by_node = Counter[int]()
        closures = *spec.reservations, *spec.drains
        times_s = {time_s for one in closures for time_s in (one.start_s, one.end_s)}
        self._closure_times_s: list[float] = sorted(times_s, reverse=True)

    def run(self, pause_s: float = math.inf) -> None:
        """Simulate to the end, or through every event up to `pause_s`. A later call goes on."""
        while not self.is_finished:
            now_s = self._next_event_s()
            if now_s > pause_s:
                return
            if pause_s == math.inf and self._is_idle():
                if not self.state.queue.jobs:
                    return  # the held jobs depend on one that was turned away
                self._check_not_stuck(now_s)
            if self._interval_s:
                now_s = self._next_tick_s(now_s)

            until_s = now_s + SAME_TIME_S
            if self._cpu_jobs is not None:
                self._cpu_jobs.advance(now_s - SAME_TIME_S)
            self._apply_outages(until_s)
            self._finish_jobs(now_s)
            if self._cpu_jobs is not None:
                self._cpu_jobs.start_waiting(now_s)
                self._cpu_jobs.advance(until_s)
            now_s = self._submissions.submit_due(now_s, until_s)
            self._progress.enter_phases(now_s)
            if self._reports is not None:
                self._reports.deliver(until_s)

            self._last_round_s = now_s
            if changes := self.state.run_round(now_s, self._schedule):
                self._apply_changes(changes, now_s)
                if self._progress.next_finish_s() != math.inf:
                    self._idle_rounds = 0
                while self.state.cancelled:
                    job = self.state.cancelled.pop()
                    self.is_cancelled[job.key] = True
                    self._end(job, now_s, "preempted")

    # For a caller that pauses the simulation, as the autoscaling benchmark does.

    @property
    def jobs(self) -> Collection[Job]:
        """The jobs that are waiting or running."""
        return self.state.queue.jobs.keys()

    @property
    def is_finished(self) -> bool:
        """Whether every job has been submitted, and has ended."""
        queue = self.state.queue
        return not (queue.jobs or queue.held) and self._submissions.next_submit_s == math.inf

    @property
    def online_gpus(self) -> int:
        """The GPUs in service, with those that the policy has yet to give up after a resize."""
        return self.state.pools[0].gpus + self.state.pools[0].surplus

    def gpu_seconds_by(self, now_s: float) -> float:
        """The GPU-seconds that all jobs have held, up to the time of the pause."""
        unfinished = sum(self.state.gpu_seconds(job, now_s) for job in self.jobs)
        return self._finished_gpu_seconds + unfinished

    def share_done(self, job: Job, now_s: float) -> float:
        """The share of its work that a waiting or running job has really done."""
        return self._progress.share_done(job, now_s)

    def resize(self, now_s: float, gpus: int) -> None:
        """Resize the cluster, up to its first size. The policy gets a round at once."""
        self.state.resize(gpus, now_s)

    # The steps of `run`.

    def _next_event_s(self) -> float:
        event_s = min(self._progress.next_finish_s(), self.state.queue.wake_s)
        event_s = min(event_s, self._submissions.next_eligible_s())
        if self._outage_events:
            event_s = min(event_s, self._outage_events[-1][0])
        if self._closure_times_s:
            event_s = min(event_s, self._closure_times_s[-1])
        # CPU-only jobs matter at their own moments only to a job that waits.
        if self._cpu_jobs is not None and len(self.state.queue.jobs) > self._progress.running:
            event_s = min(event_s, self._cpu_jobs.next_event_s())
        if self._wakes_on_phases:
            event_s = min(event_s, self._progress.next_phase_end_s())
        if self._reports is not None:
            event_s = min(event_s, self._reports.next_s())
        # A submission at about the same time sets the clock, so no job starts before its own.
        submit_s = self._submissions.next_submit_s
        return submit_s if submit_s <= event_s + SAME_TIME_S else event_s

    def _is_idle(self) -> bool:
        """Whether no job is running, and none is due to be submitted or to become eligible."""
        return (
            self._submissions.next_submit_s == math.inf
            and self._submissions.next_eligible_s() == math.inf
            and self._progress.next_finish_s() == math.inf
        )

    def _check_not_stuck(self, next_event_s: float) -> None:
        """Raise if the policy will get no further round, or has had many and started nothing."""
        if self._cpu_jobs is None or self._cpu_jobs.next_event_s() == math.inf:
            self._idle_rounds += 1
        has_next_round = next_event_s != math.inf or self._runs_every_tick
        if not has_next_round or self._idle_rounds > _MOST_IDLE_ROUNDS:
            raise PolicyError(
                f"The policy left {counted(len(self.jobs), 'job')} waiting on an idle cluster, "
                "with no arrival to come. If it keeps its own queue, that must hold the jobs in "
                "cluster.evicted, and those for which run gave False. See Events, in policies.md."
            )

    def _next_tick_s(self, event_s: float) -> float:
        """The first multiple of the interval, after the last round, that needs a round."""
        if self._runs_every_tick and self.state.queue.jobs:
            event_s = self._last_round_s
        if phase_ends := self._progress.phase_ends:
            event_s = min(event_s, phase_ends[0][0])
        tick = math.ceil((event_s - SAME_TIME_S) / self._interval_s)
        while tick * self._interval_s <= self._last_round_s + SAME_TIME_S:
            tick += 1
        return tick * self._interval_s

    def _apply_outages(self, until_s: float) -> None:
        """Start and end the outages, reservations and drains that are due.

        A node is back once all of its own outages have ended.
        """
        while self._closure_times_s and self._closure_times_s[-1] <= until_s:
            time_s = self._closure_times_s.pop()
            self._finish_jobs(time_s)
            self._apply_changes(self.state.update_closures(time_s), time_s)
        while self._outage_events and self._outage_events[-1][0] <= until_s:
            time_s, change, nodes = self._outage_events.pop()
            self._finish_jobs(time_s)
            for node in nodes:
                self._outages_by_node[node] += change
                if self._outages_by_node[node]:
                    self._apply_changes(self.state.lose_node(node, time_s), time_s)
                else:
                    self.state.restore_node(node)

    def _finish_jobs(self, now_s: float) -> None:
        """End each job whose work is done by now, at the time when it was done."""
        while (due_s := self._progress.next_finish_s()) <= now_s + SAME_TIME_S:
            job, finish_s = self._progress.pop_finished(), min(due_s, now_s)
            if self.holdings is not None:
                self.holdings.extend((job.key, job.placed_s, finish_s, job.gpus))
            self._end(job, finish_s, "finished")

    def _end(self, job: Job, time_s: float, ending: Ending) -> None:
        self.finish_s[job.key] = time_s
        self.gpu_seconds[job.key] = gpu_seconds = self.state.end(job, time_s, ending)
        self._finished_gpu_seconds += gpu_seconds
        self._submissions.release_dependents(job, time_s)

    def _apply_changes(self, changes: list[Change], now_s: float) -> None:
        """Work out the changed jobs' new finishes, and record and log the changes."""
        for change in changes:
            job, has_moved = change.job, change.has_moved()
            if has_moved:
                self._record_move(change, now_s)
            elif job.ending == "declined":
                self.declined += 1
            self._progress.update(job, now_s, has_moved)
            if self._reports is not None and job.gpus:
                self._reports.schedule(job, now_s, self._progress.step_s(job))
        if self._on_decision:
            # Releases first, so that whoever follows the log sees GPUs freed before they are taken.
            for change in sorted(changes, key=_has_grown):
                self._on_decision(self.state.decision(change, now_s))

    def _record_move(self, before: Change, now_s: float) -> None:
        job = before.job
        if not before.gpus:
            self.waited_s[job.key] += now_s - before.placed_s
        elif self.holdings is not None:
            self.holdings.extend((job.key, before.placed_s, now_s, before.gpus))
        if job.gpus and math.isnan(self.start_s[job.key]):
            self.start_s[job.key] = now_s
        elif job.gpus:
            self.restarts[job.key] += 1


def _has_grown(change: Change) -> bool:
    return change.job.gpus > change.gpus
