"""One round of `greedy` in one pool: which jobs are valued again, trade, and are placed."""

import math
from collections.abc import Callable

from mypy_extensions import mypyc_attr

from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.policies.greedy.heap import Heap
from elastic.sched.policies.greedy.market import Market, lightness
from elastic.sched.policies.greedy.parameters import GreedyParameters
from elastic.sched.policies.greedy.placement import (
    Placer,
    StrandedJobs,
    UnpausableJobs,
    follow_best_batch,
)
from elastic.sched.policies.greedy.valuation import JobState, Valuer
from elastic.sched.quotas import UNLIMITED


@mypyc_attr(serializable=True)
class Allocator:
    """Runs the rounds of one pool: value the jobs that need it, let them trade, and place them."""

    def __init__(
        self,
        cluster: Cluster,
        parameters: GreedyParameters,
        work_left_s: Callable[[JobState, Cluster], float],
    ) -> None:
        self.parameters = parameters
        self.market = Market.of(cluster, parameters)
        if self.market.headroom_gpus:
            parameters = parameters._replace(review_ages=parameters.review_ages_with_headroom)
        # In a large pool, stopping a job for a newcomer mostly churns: GPUs soon come free.
        start_bonus = max(parameters.start_bonus, self.market.outbid)
        self.valuer = Valuer(cluster, parameters, work_left_s, start_bonus)
        self._unpausable = UnpausableJobs(cluster, parameters.most_recalled)
        self._states: dict[Job, JobState] = {}
        self._placer = Placer(self.market.outbid, parameters)
        self._reviews: Heap[JobState] = Heap()
        self._review_slack_s = parameters.review_slack_s if self.market.headroom_gpus else 0.0
        self._now_s = 0.0
        self._stranded = StrandedJobs(parameters.most_recalled) if cluster.has_node_rules else None
        self._is_short_of_room, self._drops = False, cluster.admission == "drop"
        self._has_limits, self._learns = cluster.has_limits, cluster.learn is not None

    def run_round(self, cluster: Cluster) -> None:
        """Revalue the jobs that need it, let all trade, and place those whose counts changed.

        Then a reviewed job may move to a better layout, and any GPUs left go to waiting jobs.
        """
        market, reviews = self.market, self._reviews
        self._now_s = cluster.now_s
        self._note_events(cluster)
        reviewed = self._review(cluster)
        if traded := market.trade(cluster.free_gpus):
            self._place(traded, cluster)
        for state in reviewed:
            if state.utility.prefers_another_layout():
                self._place([state], cluster)
        self._fill(cluster)
        if self._stranded is not None and self._stranded.has_any() != self._is_short_of_room:
            self._limit_growth(cluster)
        if self._drops:
            for job in cluster.arrived:
                if not job.gpus:
                    self.remove(job)
        if reviews.lowest < math.inf:
            cluster.wake_at(reviews.lowest + self._review_slack_s)

    def add(self, state: JobState) -> None:
        """Use this state for a job that is about to arrive, in place of a new one."""
        self._states[state.job] = state

    def remove(self, job: Job) -> JobState:
        """Forget a job, and return its state."""
        state = self._states.pop(job)
        self.valuer.forget(state)
        self._placer.follow(state, ())
        state.leave_market()
        state.review.leave()
        if not job.constraints.is_pausable:
            self._unpausable.remove(job)
        if self._stranded is not None:
            self._stranded.remove(job)
        return state

    def is_stranded(self, job: Job) -> bool:
        """Whether a job has left the market, since the free GPUs are of no use to it."""
        return self._stranded is not None and self._stranded.has(job)

    def set_gpu_speed(self, state: JobState, gpu_speed: float, cluster: Cluster) -> None:
        """Revalue a job between rounds, because this pool's GPUs have proved faster or slower."""
        state.count_work(cluster.now_s)
        state.gpu_speed, self._now_s = gpu_speed, cluster.now_s
        self._revalue(state, cluster)

    def _limit_growth(self, cluster: Cluster) -> None:
        """Keep jobs to their requests for as long as any is stranded, or let them grow again.

        A stranded job does not bid, so the GPUs that it lacks would otherwise seem to cost nothing.
        """
        self._is_short_of_room = not self._is_short_of_room
        running = [state for job, state in self._states.items() if job.gpus and job.is_pausable]
        for state in running:
            self._revalue(state, cluster, is_changed=False)
        grown = [state for state in running if state.gpus > state.most_gpus]
        for state in grown:
            state.gpus = state.most_gpus
            self._place([state], cluster)
        if grown:
            self._note_room(cluster)
            self._fill(cluster)

    def _fill(self, cluster: Cluster) -> None:
        while starter := self.market.fill(cluster.free_gpus):
            self._place([starter], cluster)

    def _note_room(self, cluster: Cluster) -> None:
        if self._stranded is not None:
            for job in self._stranded.recall(cluster):
                self._revalue(self._states[job], cluster)

    def _note_events(self, cluster: Cluster) -> None:
        states = self._states
        self._unpausable.note_outages(cluster)
        for job in cluster.departed:
            if job in states:  # if not, the router has moved it to another pool
                state = self.remove(job)
                state.count_work(job.placed_s)
                has_run = state.work_done_s > 0 or job.ending not in ("cancelled", None)
                if has_run and job.constraints.is_pausable:
                    state.life_table.end(state.work_bin)
        for job in cluster.evicted:
            states[job].count_work(job.placed_s)
            states[job].speedup = 0.0
            self._unpausable.remove(job)
            self._revalue(states[job], cluster)
        for job in cluster.arrived:
            if job not in states:
                states[job] = self.valuer.new_state(job, job.request.profile)
            self._revalue(states[job], cluster)

    def _review(self, cluster: Cluster) -> list[JobState]:
        """Revalue the jobs whose values are stale. Returns those that may want another layout."""
        states, reviews, reviewed = self._states, self._reviews, []
        for job in cluster.rescaled:
            if job.gpus:
                follow_best_batch(job, cluster, self.parameters.least_batch_gain)
                if job.constraints.is_pausable:
                    reviewed.append(states[job])
            self._revalue(states[job], cluster)
        if self._unpausable.sidelined:
            for job in self._unpausable.recall(cluster):
                self._revalue(states[job], cluster)
        self._note_room(cluster)
        while reviews.lowest <= self._now_s:
            state = reviews.first()
            self._revalue(state, cluster, is_changed=self._learns)
            if state.job.gpus and state.job.constraints.is_pausable:
                reviewed.append(state)
        if self.valuer.congestion.has_shifted():
            for state in states.values():
                self._revalue(state, cluster, is_changed=False)
        return reviewed

    def _revalue(self, state: JobState, cluster: Cluster, is_changed: bool = True) -> None:
        job = state.job
        if is_changed:
            self._placer.follow(state, job.placement)
        is_out = self._stranded is not None and self._stranded.holds(job, cluster)
        if not (is_out or job.constraints.is_pausable):
            is_out = job.gpus > 0 or self._unpausable.sidelines(job, cluster)
        if is_out:
            state.leave_market()
            state.review.leave()
            state.has_traded = False
            return
        state.most_gpus = job.request.gpus if self._is_short_of_room else UNLIMITED
        review_s = self.valuer.revalue(state, cluster, self._now_s, is_changed)
        self.market.quote(state)
        if not self._now_s < state.review.key <= review_s:
            self._reviews.put(state.review, review_s, state)

    def _place(self, traded: list[JobState], cluster: Cluster) -> None:
        """Free these jobs' GPUs, and give each the count that it has won, the weightiest first."""
        if self._is_short_of_room and len(traded) > 1:
            # Not every winner will have room. So sellers go first, and then the oldest.
            for state in sorted(traded, key=_turn):
                self._place([state], cluster)
            return
        if len(traded) > 1:
            traded.sort(key=lightness)
        old_placements = [state.job.placement for state in traded]
        for state in traded:
            if state.job.gpus:
                cluster.preempt(state.job, reason="other jobs gain more from its GPUs")
        # Jobs that can never move choose first. Any that they push aside are placed again too.
        for state in traded.copy():
            if state.gpus and not state.job.constraints.is_pausable:
                for job, old in self._unpausable.start(state.job, cluster):
                    traded.append(self._states[job])
                    old_placements.append(old)
        for at, state in enumerate(traded):
            has_won = state.gpus > 0
            if state.gpus and state.job.constraints.is_pausable:
                if self._has_limits:
                    state.gpus = min(state.gpus, cluster.most_for(state.job))
                if self._stranded is not None:
                    state.gpus = cluster.room_for(state.job, state.gpus)
                if moved := self._placer.place(state, old_placements[at], cluster):
                    self._revalue(moved, cluster)
            if has_won and self._stranded is not None and not state.job.gpus:
                self._stranded.add(state.job)
            self._revalue(state, cluster)


def _turn(state: JobState) -> tuple[bool, int]:
    return state.gpus >= state.job.gpus, state.job.index
