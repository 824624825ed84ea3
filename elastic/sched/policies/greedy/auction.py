"""One round: appraise the jobs that need it, let them trade, and place those that did."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Final

from mypy_extensions import mypyc_attr

from elastic.sched.beliefs import Scaling
from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.policies.greedy.appraisal import Appraisal
from elastic.sched.policies.greedy.contender import Contender
from elastic.sched.policies.greedy.curves import SpeedCurve, curve_of
from elastic.sched.policies.greedy.heap import Heap
from elastic.sched.policies.greedy.lifetimes import Lifetimes
from elastic.sched.policies.greedy.market import Market
from elastic.sched.policies.greedy.pinned import Pinned

_DISPLACED: Final = "other jobs gain more from its GPUs"
_LEAST_LEFT_S: Final = 60.0
_SHORTEST_RUN_S: Final = 60.0  # no job bids for a speed at which it would be over in less
_START_BONUS: Final = 5.0  # as a speed-up: running at all is worth much more than one more GPU


@mypyc_attr(serializable=True)
class Auction:
    """`Greedy` says what the parameters mean."""

    def __init__(
        self,
        cluster: Cluster,
        priority_exponent: float,
        horizon_s: float,
        least_gain: float,
        headroom: float,
        work_left_s: Callable[[Contender, Cluster], float],
    ) -> None:
        self._exponent, self._horizon_s = priority_exponent, horizon_s
        self._worth_a_move, self._work_left_s = 1 + least_gain, work_left_s
        nodes = int(headroom * cluster.most_gpus / cluster.gpus_per_node)
        self._market = Market(headroom=nodes * cluster.gpus_per_node)
        self._now_s = 0.0
        self._has_limits = cluster.has_limits
        self._pinned = Pinned(cluster)
        self._contenders: dict[Job, Contender] = {}
        self._reviews: Heap[Contender] = Heap()
        self._curves: dict[Scaling, SpeedCurve] = {}
        self._lifetimes: dict[str, Lifetimes] = defaultdict(partial(Lifetimes, priority_exponent))

    def round(self, cluster: Cluster) -> None:
        market, contenders, reviews = self._market, self._contenders, self._reviews
        self._now_s = cluster.now_s

        for job in cluster.departed:
            finished = self._forget(job)
            if not job.booking.is_pausable:
                self._pinned.leave(job)
            finished.account(job.placed_s)
            if job.booking.is_pausable and (job.ending != "cancelled" or finished.work_s):
                finished.lifetimes.end(finished.bin)
        for job in cluster.evicted:
            contenders[job].account(job.placed_s)
            contenders[job].speed = 0.0
            self._pinned.leave(job)
            self._appraise(contenders[job], cluster)
        for job in cluster.arrived:
            contenders[job] = Contender(job, self._lifetimes[job.request.profile])
            self._appraise(contenders[job], cluster)
        for job in cluster.rescaled:
            if job.gpus:
                contenders[job].retune(cluster)
            self._appraise(contenders[job], cluster)
        if self._pinned.benched:
            for job in self._pinned.recalled(cluster):
                self._appraise(contenders[job], cluster)
        while reviews.lowest <= self._now_s:
            self._appraise(reviews.first(), cluster, is_changed=False)

        if changed := market.trade(cluster.free_gpus):
            self._place(changed, cluster)
        while cluster.free_gpus and (starter := market.fill(cluster.free_gpus)):
            self._place([starter], cluster)
        if cluster.admission == "drop":
            for job in cluster.arrived:
                if not job.gpus:
                    self._forget(job)
                    self._pinned.leave(job)
        if reviews.lowest < math.inf:
            cluster.wake_at(reviews.lowest)

    def _place(self, changed: list[Contender], cluster: Cluster) -> None:
        if len(changed) > 1:
            changed.sort(key=_turn_to_choose)
        before = [contender.job.placement for contender in changed]
        for contender in changed:
            if contender.job.gpus:
                cluster.preempt(contender.job, reason=_DISPLACED)
        # Those that can never move choose first. Any that they push aside are added to the list.
        for contender in changed.copy():
            if contender.gpus and not contender.job.booking.is_pausable:
                for job, placement in self._pinned.start(contender.job, cluster):
                    changed.append(self._contenders[job])
                    before.append(placement)
        for at, contender in enumerate(changed):
            if contender.gpus and contender.job.booking.is_pausable:
                if self._has_limits:
                    contender.gpus = min(contender.gpus, cluster.most_for(contender.job))
                contender.place(cluster, before[at])
            self._appraise(contender, cluster)

    def _appraise(self, contender: Contender, cluster: Cluster, is_changed: bool = True) -> None:
        """Find anew what GPUs are worth to a job, and when to look at it again."""
        job, now_s = contender.job, self._now_s
        if not job.booking.is_pausable and (job.gpus or self._pinned.benches(job, cluster)):
            contender.withdraw()
            contender.review.leave()
            contender.has_traded = False
            return
        if contender.speed:
            contender.account(now_s)
        left_s = self._work_left_s(contender, cluster)
        if is_changed:
            self._observe(contender, cluster)
        if job.gpus:
            resume_s = job.placed_s + job.restart_delay_s
            contender.since_s = now_s if now_s > resume_s else resume_s
        urgency, review_s = contender.urgency(now_s)
        contender.appraisal = self._worth(contender, cluster, left_s, urgency)
        self._market.quote(contender)
        if not now_s < contender.review.key <= review_s:
            self._reviews.put(contender.review, review_s, contender)

    def _observe(self, contender: Contender, cluster: Cluster) -> None:
        """The job's speed as it is placed now, and what other placements would give."""
        job, scaling = contender.job, contender.job.scaling
        if (curve := self._curves.get(scaling)) is None:
            curve = self._curves[scaling] = curve_of(job, cluster.most_gpus, cluster.gpus_per_node)
        contender.curve, contender.speed = curve, 0.0
        if job.gpus:
            goodput = scaling.goodput(job.gpus, len(job.placement), job.batch)
            contender.speed = goodput / curve.one_gpu_goodput

    def _worth(
        self, contender: Contender, cluster: Cluster, left_s: float, urgency: float
    ) -> Appraisal:
        job, curve, speed = contender.job, contender.curve, contender.speed
        if self._has_limits and (most := max(job.gpus, cluster.most_for(job))) < curve.counts[-1]:
            curve = curve.up_to(most)
        left_s += _LEAST_LEFT_S
        weight, lost = math.pow(left_s, -self._exponent), 0.0
        if job.gpus:
            delay_s = job.restart_delay_s
            lost = delay_s / (delay_s + min(self._horizon_s, left_s / speed))
        return Appraisal(
            curve,
            held=job.gpus,
            useful=bisect_right(curve.speeds, left_s / _SHORTEST_RUN_S) or 1,
            keep_value=weight * speed,
            move_weight=weight * (1 - lost) / self._worth_a_move,
            stop_value=-weight * (_START_BONUS + speed * lost) - urgency,
        )

    def _forget(self, job: Job) -> Contender:
        contender = self._contenders.pop(job)
        contender.withdraw()
        contender.review.leave()
        return contender


def _turn_to_choose(contender: Contender) -> float:
    return -contender.appraisal.move_weight
