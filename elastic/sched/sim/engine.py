"""The event loop: arrivals, completions and outages, with rounds of the policy between them."""

import math
from array import array
from collections import Counter
from collections.abc import Callable, Collection
from functools import partial
from heapq import heappop, heappush
from typing import Final

from elastic.clusters.spec import ClusterSpec
from elastic.sched.decision import Decision, PolicyError
from elastic.sched.job import Job
from elastic.sched.policy import Policy, connect
from elastic.sched.sim.config import ReplayConfig
from elastic.sched.sim.prerequisites import Prerequisites
from elastic.sched.sim.progress import SAME_TIME_S, Progress
from elastic.sched.sim.reports import Reports
from elastic.sched.sim.submissions import submissions
from elastic.sched.sim.workload import Arrivals
from elastic.sched.state import Change, ClusterState

_MOST_IDLE_ROUNDS: Final = 100_000


class Engine:
    """Replays some arrivals on a cluster. The lists hold the results by job, in that order."""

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
        self.declined = 0
        """The count of jobs that the policy turned away."""
        self.holdings = array("d") if config.timeline else None
        """Fours of a job's key, a start, an end, and the GPUs that it held between them."""

        self._policy = policy
        self._interval_s = float(config.interval_s)
        self._on_decision = on_decision
        self._wakes_on_phases = wakes_on_phases
        self._state = ClusterState(spec, admission=config.admission, learn=config.learn)
        self._reports = Reports(self._state, config.seed) if config.learn else None
        self._progress = Progress(arrivals, self._state)
        self._schedule = connect(
            policy,
            self._state,
            partial(Progress.work_left, self._progress),
            restart_delay_s=config.usual_restart_delay_s,
            interval_s=config.interval_s,
            make_policy=make_policy,
        )
        self._round_s = -math.inf
        self._finished_gpu_s = 0.0
        self._to_come = submissions(
            arrivals, on_progress, pausable=config.pausable, keeps_nodes=config.cluster is not None
        )
        self._next_arrival = next(self._to_come)
        self._holds: list[tuple[float, int, Job]] = []
        self._prerequisites = Prerequisites(arrivals) if arrivals.trace.prerequisites else None
        # The latest first: a time, and +1 or -1 for the outages that each of some nodes is in.
        edges = [(one.start_s, 1, one.nodes) for one in spec.outages]
        edges += [(one.end_s, -1, one.nodes) for one in spec.outages]
        self._outage_edges = sorted(edges, key=lambda edge: (-edge[0], edge[1]))
        self._outages_of = Counter[int]()

    @property
    def jobs(self) -> Collection[Job]:
        """Those that are waiting or running."""
        return self._state.queue.jobs.keys()

    @property
    def is_finished(self) -> bool:
        return (
            not (self._state.queue.jobs or self._state.queue.held) and self._next_arrival[2] is None
        )

    @property
    def declined_calls(self) -> int:
        return self._state.declined_calls

    @property
    def online_gpus(self) -> int:
        """More than the cluster's size while a policy has yet to give some up."""
        return self._state.pools[0].gpus + self._state.pools[0].surplus

    def gpu_seconds_by(self, now_s: float) -> float:
        """That all jobs have held, up to a pause."""
        return self._finished_gpu_s + sum(self._state.gpu_seconds(job, now_s) for job in self.jobs)

    def share_done(self, job: Job, now_s: float) -> float:
        return self._progress.share_done(job, now_s)

    def resize(self, now_s: float, gpus: int) -> None:
        """Up to the size that the engine began with. The policy gets a round at once."""
        self._state.resize(gpus, now_s)

    def run(self, pause_s: float = math.inf) -> None:
        """To the end, or through every event up to `pause_s`, from where it can go on."""
        state, progress, edges, never = self._state, self._progress, self._outage_edges, math.inf
        queue, schedule, next_finish_s = state.queue, self._schedule, progress.next_finish_s
        to_come, holds, reports = self._to_come, self._holds, self._reports
        prerequisites = self._prerequisites
        arrival_s, ready_s, arrival = self._next_arrival
        finish_s, idle_rounds = next_finish_s(), 0
        while queue.jobs or queue.held or arrival is not None:
            now_s = finish_s if finish_s < queue.wake_s else queue.wake_s
            if edges and edges[-1][0] < now_s:
                now_s = edges[-1][0]
            if holds and holds[0][0] < now_s:
                now_s = holds[0][0]
            if self._wakes_on_phases:
                now_s = min(now_s, progress.next_phase_end_s())
            if reports is not None:
                now_s = min(now_s, reports.next_s())
            if arrival_s <= now_s + SAME_TIME_S:
                now_s = arrival_s
            if now_s > pause_s:
                break
            if finish_s == arrival_s == never == pause_s and not holds:
                if prerequisites is not None and not queue.jobs:
                    break  # those that are held wait for a job that was turned away
                idle_rounds += 1
                is_ticking = self._interval_s and not self._policy.event_driven
                if (now_s == never and not is_ticking) or idle_rounds > _MOST_IDLE_ROUNDS:
                    raise PolicyError(
                        f"The policy left {len(queue.jobs)} jobs waiting on an idle cluster, with "
                        "no arrival to come. It must run them, and those in cluster.evicted too."
                    )
            if self._interval_s:
                now_s = self._next_tick_s(now_s)

            until_s = now_s + SAME_TIME_S
            while edges and edges[-1][0] <= until_s:
                finish_s = self._pass_outage_edge(*edges.pop())
            while finish_s <= until_s:
                finish_s = self._finish(finish_s if finish_s < now_s else now_s)
            while holds and holds[0][0] <= until_s:
                state.make_eligible(heappop(holds)[2])
            while arrival_s <= until_s and arrival:
                if arrival_s > now_s:
                    now_s = arrival_s
                is_held = prerequisites is not None and prerequisites.holds(arrival, ready_s)
                state.submit(arrival, is_eligible=ready_s <= until_s and not is_held)
                if ready_s > until_s and not is_held:
                    heappush(holds, (ready_s, arrival.key, arrival))
                arrival_s, ready_s, arrival = next(to_come)
            if progress.phase_ends:
                progress.enter_phases(now_s)
            if reports is not None:
                reports.deliver(until_s)

            self._round_s = now_s
            if changes := state.run_round(now_s, schedule):
                self._charge(changes, now_s)
                if (finish_s := next_finish_s()) != never:
                    idle_rounds = 0
        self._next_arrival = arrival_s, ready_s, arrival

    def _next_tick_s(self, event_s: float) -> float:
        """The first multiple of the interval, after the last round, that needs a round."""
        if self._state.queue.jobs and not self._policy.event_driven:
            event_s = self._round_s
        if phase_ends := self._progress.phase_ends:
            event_s = min(event_s, phase_ends[0][0])
        tick = math.ceil((event_s - SAME_TIME_S) / self._interval_s)
        while tick * self._interval_s <= self._round_s + SAME_TIME_S:
            tick += 1
        return tick * self._interval_s

    def _finish(self, finish_s: float) -> float:
        """The job that is due first. Gives when the next one is."""
        job = self._progress.finish_next()
        if self.holdings is not None:
            self.holdings.extend((job.key, job.placed_s, finish_s, job.gpus))
        self.finish_s[job.key] = finish_s
        self.gpu_seconds[job.key] = gpu_seconds = self._state.end(job, finish_s)
        self._finished_gpu_s += gpu_seconds
        if self._prerequisites is not None:
            for ready_s, released in self._prerequisites.released_by(job):
                heappush(self._holds, (max(ready_s, finish_s), released.key, released))
        return self._progress.next_finish_s()

    def _pass_outage_edge(self, time_s: float, change: int, nodes: tuple[int, ...]) -> float:
        """Gives when the next job now finishes."""
        state, finish_s = self._state, self._progress.next_finish_s()
        while finish_s <= time_s + SAME_TIME_S:
            finish_s = self._finish(min(finish_s, time_s))
        for node in nodes:
            self._outages_of[node] += change
            if not self._outages_of[node]:
                state.restore_node(node)
            else:
                self._charge(state.lose_node(node, time_s), time_s)
        return self._progress.next_finish_s()

    def _charge(self, changes: list[Change], now_s: float) -> None:
        for change in changes:
            job, gpus, since_s = change.job, change.gpus, change.placed_s
            key = job.key
            if moved := change.has_moved():
                if not gpus:
                    self.waited_s[key] += now_s - since_s
                elif self.holdings is not None:
                    self.holdings.extend((key, since_s, now_s, gpus))
                if job.gpus and math.isnan(self.start_s[key]):
                    self.start_s[key] = now_s
                elif job.gpus:
                    self.restarts[key] += 1
            elif job.ending == "declined":
                self.declined += 1
            self._progress.change(job, now_s, moved)
            if self._reports is not None and job.gpus:
                self._reports.expect(job, now_s, self._progress.step_s(job))
        if self._on_decision:
            # Releases first, so that whoever follows the log sees GPUs freed before they are taken.
            for change in sorted(changes, key=lambda change: change.job.gpus > change.gpus):
                self._on_decision(self._state.decision(change, now_s))
