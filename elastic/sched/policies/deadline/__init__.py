"""Admitting jobs by their deadlines, after ElasticFlow (Gu et al., ASPLOS 2023).

The policy here decides which jobs are promised a finish. `planning` works out the GPUs that each
needs over time, and `placement` puts them on nodes.
"""

import math

from elastic.common.errors import InputError, require_positive
from elastic.common.formatting import counted
from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.policies.deadline import planning
from elastic.sched.policies.deadline.placement import place
from elastic.sched.policies.deadline.planning import NO_PLAN, JobState, Timetable
from elastic.sched.policies.replanning import pinned_jobs
from elastic.sched.policy import Policy
from elastic.sched.router import PoolRouter
from elastic.sched.throughput.scaling import Option

_OVERDUE_SHARE = 0.25  # of the cluster, that jobs with no deadline may be promised at once
_LEAST_REVIEW_S = 60.0  # between checks that a job is keeping up
_LEAST_WAKE_S = 1.0  # since a job that is slower than believed is always just about to finish
_LATE_COST = 1e6  # of a move that would make a job late


class _DeadlineRouter(PoolRouter):
    """Leaves a job that has a deadline in the pool that has promised to run it."""

    def moves_while_waiting(self, job: Job) -> bool:
        return job.deadline_s is None and super().moves_while_waiting(job)


class Deadline(Policy):
    """Keeps a timetable in which every admitted job is on time, and declines those that do not fit.

    Args:
        margin: The share by which a job may be slower than believed, and still be on time.
        patience_s: The age at which a waiting job with no deadline is promised a finish too.
    """

    knows_lengths = event_driven = True
    pool_router = _DeadlineRouter

    def __init__(self, *, margin: float = 0.03, patience_s: float = 3600.0) -> None:
        if not 0 <= margin <= 10:
            raise InputError(f"deadline's margin must be from 0 to 10, not {margin}.")
        require_positive("patience_s", patience_s)
        self._margin, self._patience_s = margin, patience_s
        self._states: dict[Job, JobState] = {}

    def schedule(self, cluster: Cluster) -> None:
        known, node_room = self._states, _room_beside_pinned_jobs(cluster)
        self._states = {job: known.get(job) or JobState(job, self._margin) for job in cluster.jobs}
        states = self._states.values()
        for state in states:
            state.refresh(cluster, node_room)
        table = self._plan_from_scratch(cluster) or self._repair_plans(cluster)
        for job in cluster.arrived:
            if job.deadline_s is not None:
                table = self._admit(self._states[job], job.deadline_s, table, cluster)
        self._promise_the_overdue(table, cluster)
        planning.start_best_effort([state for state in states if not state.is_guaranteed], table)
        planning.speed_up([state for state in states if state.plan is not NO_PLAN], table)
        self._follow_plans(cluster)

    def _guaranteed(self) -> list[JobState]:
        """The jobs that must have a plan: the pinned ones, and then by earliest deadline."""
        states = [state for state in self._states.values() if state.is_guaranteed]
        return sorted(states, key=lambda state: (not state.is_pinned, state.promise_s))

    def _plan_from_scratch(self, cluster: Cluster) -> Timetable | None:
        """Plan every guaranteed job anew. If one would be late, change nothing and return None."""
        table, plans = _empty_timetable(cluster), {}
        for state in self._guaranteed():
            plans[state] = state.minimal_plan(table)
            if plans[state] is NO_PLAN:
                return None
            table.reserve(plans[state].reservations)
        for state, plan in plans.items():
            state.plan = plan
        return table

    def _repair_plans(self, cluster: Cluster) -> Timetable:
        """Keep the last round's plans where they still hold, and renew them one at a time."""
        table, guaranteed = _empty_timetable(cluster), self._guaranteed()
        for state in guaranteed:
            if state.plan.finish_s <= cluster.now_s or not table.has_room(state.plan.reservations):
                state.plan = NO_PLAN
            table.reserve(state.plan.reservations)
        for state in guaranteed:
            table.release(state.plan.reservations)
            if (plan := state.minimal_plan(table)) is not NO_PLAN:
                state.plan = plan
            elif state.plan is NO_PLAN:
                state.promise_s = math.inf  # the promise is broken, and the job goes on without it
            table.reserve(state.plan.reservations)
        return table

    def _admit(
        self, state: JobState, deadline_s: float, table: Timetable, cluster: Cluster
    ) -> Timetable:
        """Promise a new job its deadline, or decline it. Returns the timetable to go on with."""
        state.promise_s = deadline_s
        if state.minimal_plan(_empty_timetable(cluster)) is NO_PLAN:
            why = "it could not meet its deadline with the cluster to itself"
            if deadline_s <= cluster.now_s:
                why = "its deadline had passed before it could be considered"
            elif state.most_promised_gpus < state.counts[-1]:
                why = "under a limit only its request can be promised, and that is too slow"
        elif new_table := self._plan_from_scratch(cluster):
            return new_table
        elif (plan := state.minimal_plan(table)) is not NO_PLAN:
            state.plan = plan
            table.reserve(plan.reservations)
            return table
        else:
            why = "the GPUs that its deadline needs are promised to other jobs"
        cluster.decline(state.job, reason=f"is declined: {why}")
        del self._states[state.job]
        return table

    def _promise_the_overdue(self, table: Timetable, cluster: Cluster) -> None:
        """Promise long-waiting jobs, the oldest first, twice the time that they would now need."""
        spare_gpus = _OVERDUE_SHARE * cluster.gpus
        for state in self._guaranteed():
            if state.job.deadline_s is None and not state.is_pinned:
                spare_gpus -= state.counts[0]
        for job, state in self._states.items():
            if spare_gpus <= 0 or cluster.now_s < job.submit_s + self._patience_s:
                return
            if not (job.gpus or state.is_guaranteed):
                state.plan = state.plan_up_to(table, 0)
                state.promise_s = 2 * state.plan.finish_s - cluster.now_s
                table.reserve(state.plan.reservations)
                spare_gpus -= state.counts[0]

    def _follow_plans(self, cluster: Cluster) -> None:
        """Give each job what its plan has for now, and ask for a round when one is next needed."""
        now_s, options, reasons = cluster.now_s, {}, {}
        for job, state in self._states.items():
            gpus = job.gpus if state.is_pinned else state.plan.gpus_at(now_s)
            if gpus in state.counts:
                options[job] = state.options[state.counts.index(gpus)]
            elif gpus:
                options[job] = Option(gpus, len(job.placement), job.batch, 0.0)
            elif job.gpus:
                cluster.preempt(job, reason="more urgent jobs need its GPUs")
            if gpus and gpus != job.gpus:
                reasons[job] = _reason(state, gpus)
        place(cluster, options, reasons, lambda job: _cost_of_moving(self._states[job], now_s))
        wake_s = min((_review_s(state, now_s) for state in self._states.values()), default=math.inf)
        if now_s < wake_s < math.inf:
            cluster.wake_at(max(wake_s, now_s + _LEAST_WAKE_S))


def _room_beside_pinned_jobs(cluster: Cluster) -> list[int]:
    """Each node's GPUs less those of pinned jobs, in falling order. Empty if no job is pinned."""
    if not (pinned := pinned_jobs(cluster)):
        return []
    room = list(cluster.spec.node_sizes())
    for job in pinned:
        for node, gpus in job.placement:
            room[node] -= gpus
    return sorted(room, reverse=True)


def _empty_timetable(cluster: Cluster) -> Timetable:
    """The cluster's GPUs from now on, less its announced outages and any other lost nodes."""
    now_s, sizes = cluster.now_s, cluster.spec.node_sizes()
    table = Timetable(now_s, cluster.most_gpus, cluster.interval_s)
    for outage in cluster.spec.outages:
        start_s, gpus = outage.start_s, sum(sizes[node] for node in outage.nodes)
        if cluster.interval_s:  # from the round before it, since an evicted job waits for the next
            start_s = table.next_round_s(start_s + 1e-6) - cluster.interval_s
        table.reserve([(start_s, table.next_round_s(outage.end_s), gpus)])
    table.reserve([(now_s, math.inf, max(0, table.free[0] - cluster.gpus))])
    return table


def _reason(state: JobState, gpus: int) -> str:
    """Why a job gets so many GPUs, for the decision log."""
    if state.promise_s == math.inf:
        how = "has no deadline" if state.job.deadline_s is None else "can no longer be on time"
        return f"{how}, and shares the GPUs that are left"
    what = "the finish earned by its long wait" if state.job.deadline_s is None else "its deadline"
    slack_s = state.promise_s - state.plan.finish_s
    return f"{counted(gpus, 'GPU')} will meet {what}, with {slack_s:,.0f} s to spare"


def _cost_of_moving(state: JobState, now_s: float) -> float:
    """The GPU-seconds that a move would waste, or far more if it would make the job late."""
    job = state.job
    if job.placed_s < now_s and state.plan.finish_s + job.restart_delay_s > state.promise_s:
        return _LATE_COST
    return job.gpus * (job.restart_delay_s + 1)


def _review_s(state: JobState, now_s: float) -> float:
    """When a job next needs a round: as its plan changes, or halfway to a promised finish."""
    plan = state.plan
    if plan.gpus_at(now_s) > state.job.gpus:  # the cluster's rules forbade it, so try again
        return now_s + _LEAST_REVIEW_S
    review_s = plan.next_change_s(now_s)
    if review_s >= plan.finish_s:  # its end brings a round anyway
        review_s = max(review_s, now_s + _LEAST_REVIEW_S)
    half_left_s = (plan.finish_s - now_s) / 2
    if state.promise_s < math.inf and half_left_s > _LEAST_REVIEW_S:
        return min(review_s, now_s + half_left_s)
    return review_s
