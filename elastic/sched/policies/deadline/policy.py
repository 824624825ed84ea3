"""The `deadline` policy. It keeps a timetable in which every promise is kept."""

import math

from elastic.common.errors import InputError, require_positive
from elastic.common.phrases import counted
from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.policies.deadline import packing, spare
from elastic.sched.policies.deadline.claim import NO_PLAN, Claim, Itinerary
from elastic.sched.policies.deadline.timetable import Timetable
from elastic.sched.policy import Policy
from elastic.sched.router import PoolRouter
from elastic.sched.throughput.scaling import Option

_OVERDUE_SHARE = 0.25  # of the cluster, that jobs with no deadline may be promised at once
_LEAST_REVIEW_S = 60.0
_LEAST_STEP_S = 1.0  # a job that is slower than believed is always just about to finish
_LAST_RESORT = 1e6


class _DeadlineRouter(PoolRouter):
    """Leaves a job that has a deadline in the pool that has promised to run it."""

    def moves_while_waiting(self, job: Job) -> bool:
        return job.deadline_s is None and super().moves_while_waiting(job)


class Deadline(Policy):
    """Promises allow for a job that runs slower than believed by the share `margin`.

    A job with no deadline that is left waiting at an age of `patience_s` gets a promise too.
    """

    knows_lengths = event_driven = True
    pool_router = _DeadlineRouter

    def __init__(self, *, margin: float = 0.03, patience_s: float = 3600.0) -> None:
        if not 0 <= margin <= 10:
            raise InputError(f"deadline's margin must be from 0 to 10, not {margin}.")
        require_positive("patience_s", patience_s)
        self._margin, self._patience_s = margin, patience_s
        self._claims: dict[Job, Claim] = {}

    def schedule(self, cluster: Cluster) -> None:
        claims = self._claims = {
            job: self._claims.get(job) or Claim(job, self._margin) for job in cluster.jobs
        }
        room = _room_around_the_pinned(cluster)
        for claim in claims.values():
            claim.update(cluster, room)
        table = self._plan_promises(cluster)
        for job in cluster.arrived:
            if job.deadline_s is not None:
                table = self._admit(claims[job], job.deadline_s, table, cluster)
        self._promise_the_overdue(table, cluster)
        spare.start_unpromised([one for one in claims.values() if not _is_owed(one)], table)
        spare.speed_up([one for one in claims.values() if one.plan is not NO_PLAN], table)
        self._carry_out(cluster)

    def _plan_promises(self, cluster: Cluster) -> Timetable:
        """Anew if that works. It may not, though the last plans hold, and then those are kept."""
        for claim in self._claims.values():
            claim.plan = claim.plan if _is_owed(claim) else NO_PLAN
        if table := self._plan_anew(cluster):
            return table
        table, owed = _empty_table(cluster), self._owed()
        for claim in owed:
            if claim.plan.finish_s <= cluster.now_s or not table.has_room(claim.plan.stretches):
                claim.plan = NO_PLAN
            table.book(claim.plan.stretches)
        for claim in owed:
            table.book(claim.plan.stretches, -1)
            if (plan := _least_plan(claim, table)) is not NO_PLAN:
                claim.plan = plan
            elif claim.plan is NO_PLAN:
                claim.promise_s = math.inf  # it is broken, and the job goes on with no promise
            table.book(claim.plan.stretches)
        return table

    def _plan_anew(self, cluster: Cluster) -> Timetable | None:
        """By earliest deadline. Unless every promise is kept, nothing changes."""
        table, plans = _empty_table(cluster), {}
        for claim in self._owed():
            plans[claim] = plan = _least_plan(claim, table)
            if plan is NO_PLAN:
                return None
            table.book(plan.stretches)
        for claim, plan in plans.items():
            claim.plan = plan
        return table

    def _owed(self) -> list[Claim]:
        owed = filter(_is_owed, self._claims.values())
        return sorted(owed, key=lambda claim: (not claim.is_pinned, claim.promise_s))

    def _admit(
        self, claim: Claim, deadline_s: float, table: Timetable, cluster: Cluster
    ) -> Timetable:
        claim.promise_s = deadline_s
        if claim.least_plan(_empty_table(cluster)) is NO_PLAN:
            why = "it could not meet its deadline with the cluster to itself"
            if deadline_s <= cluster.now_s:
                why = "its deadline had passed before it could be considered"
            elif claim.is_limited:
                why = "under a limit only its request can be promised, and that is too slow"
        elif anew := self._plan_anew(cluster):
            return anew
        elif (plan := claim.least_plan(table)) is not NO_PLAN:
            claim.plan = plan
            table.book(plan.stretches)
            return table
        else:
            why = "the GPUs that its deadline needs are promised to other jobs"
        cluster.decline(claim.job, reason=f"is declined: {why}")
        del self._claims[claim.job]
        return table

    def _promise_the_overdue(self, table: Timetable, cluster: Cluster) -> None:
        """The oldest first, each with twice the time that it would now need."""
        own = [one for one in self._owed() if one.job.deadline_s is None and not one.is_pinned]
        room = _OVERDUE_SHARE * cluster.gpus - sum(claim.counts[0] for claim in own)
        for job, claim in self._claims.items():
            if room <= 0 or cluster.now_s < job.submit_s + self._patience_s:
                return
            if not (job.gpus or _is_owed(claim)):
                claim.plan = claim.plan_up_to(table, 0)
                claim.promise_s = 2 * claim.plan.finish_s - cluster.now_s
                table.book(claim.plan.stretches)
                room -= claim.counts[0]

    def _carry_out(self, cluster: Cluster) -> None:
        now_s, wanted = cluster.now_s, dict[Job, tuple[Option, str]]()
        for job, claim in self._claims.items():
            if gpus := job.gpus if claim.is_pinned else claim.plan.gpus_at(now_s):
                option = next((one for one in claim.options if one.gpus == gpus), None)
                option = option or Option(gpus, len(job.placement), job.batch, 0.0)
                wanted[job] = option, _reason(claim, gpus) if gpus != job.gpus else ""
            elif job.gpus:
                cluster.preempt(job, reason="more urgent jobs need its GPUs")
        packing.place(cluster, wanted, lambda job: _cost_of_moving(self._claims[job], cluster))
        wake_s = min((_review_s(one, now_s) for one in self._claims.values()), default=math.inf)
        if now_s < wake_s < math.inf:
            cluster.wake_at(max(wake_s, now_s + _LEAST_STEP_S))


def _is_owed(claim: Claim) -> bool:
    return claim.promise_s < math.inf or claim.is_pinned


def _least_plan(claim: Claim, table: Timetable) -> Itinerary:
    return claim.plan_up_to(table, 0) if claim.is_pinned else claim.least_plan(table)


def _room_around_the_pinned(cluster: Cluster) -> list[int]:
    if not (pinned := [job for job in cluster.jobs if job.gpus and not job.is_pausable]):
        return []
    room = list(cluster.spec.node_sizes())
    for job in pinned:
        for node, gpus in job.placement:
            room[node] -= gpus
    return sorted(room, reverse=True)


def _empty_table(cluster: Cluster) -> Timetable:
    """Less the outages that are announced, and any nodes that are lost beyond those."""
    now_s, sizes = cluster.now_s, cluster.spec.node_sizes()
    table = Timetable(now_s, cluster.most_gpus, cluster.interval_s)
    for outage in cluster.spec.outages:
        # From the round before it, since a job that is evicted waits for the next.
        start_s = (
            table.next_round_s(outage.start_s + 1e-6) - cluster.interval_s
            if cluster.interval_s
            else outage.start_s
        )
        table.book(
            [(start_s, table.next_round_s(outage.end_s), sum(sizes[node] for node in outage.nodes))]
        )
    table.book([(now_s, math.inf, max(0, table.free[0] - cluster.gpus))])
    return table


def _reason(claim: Claim, gpus: int) -> str:
    if claim.promise_s == math.inf:
        how = "has no deadline" if claim.job.deadline_s is None else "can no longer be on time"
        return f"{how}, and shares the GPUs that are left"
    what = "the finish earned by its long wait" if claim.job.deadline_s is None else "its deadline"
    spare_s = claim.promise_s - claim.plan.finish_s
    return f"{counted(gpus, 'GPU')} will meet {what}, with {spare_s:,.0f} s to spare"


def _cost_of_moving(claim: Claim, cluster: Cluster) -> float:
    job = claim.job
    if job.placed_s < cluster.now_s and claim.plan.finish_s + job.restart_delay_s > claim.promise_s:
        return _LAST_RESORT
    return job.gpus * (job.restart_delay_s + 1)


def _review_s(claim: Claim, now_s: float) -> float:
    """When its plan changes; or halfway to its finish, to see that it is keeping up."""
    plan, job = claim.plan, claim.job
    if plan.gpus_at(now_s) > job.gpus:  # the cluster's rules would not have it
        return now_s + _LEAST_REVIEW_S
    halfway_s = (plan.finish_s - now_s) / 2
    is_watched = claim.promise_s < math.inf and halfway_s > _LEAST_REVIEW_S
    if (change_s := plan.next_change_s(now_s)) >= plan.finish_s:  # its end brings a round anyway
        change_s = max(change_s, now_s + _LEAST_REVIEW_S)
    return min(change_s, now_s + halfway_s if is_watched else math.inf)
