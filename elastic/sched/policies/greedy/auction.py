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

_MOST_APPRAISALS: Final = 10_000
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
        self._contenders: dict[Job, Contender] = {}
        self._reviews: Heap[Contender] = Heap()
        self._curves: dict[Scaling, SpeedCurve] = {}
        self._appraisals: dict[object, Appraisal] = {}
        self._lifetimes: dict[str, Lifetimes] = defaultdict(partial(Lifetimes, priority_exponent))

    def round(self, cluster: Cluster) -> None:
        market, contenders, reviews = self._market, self._contenders, self._reviews
        self._now_s = cluster.now_s

        for job in cluster.departed:
            finished = self._forget(job)
            finished.account(job.placed_s)
            if job.ending != "cancelled" or finished.work_s:
                finished.lifetimes.end(finished.bin)
        for job in cluster.evicted:
            contenders[job].account(job.placed_s)
            contenders[job].speed = 0.0
            self._appraise(contenders[job], cluster)
        for job in cluster.arrived:
            contenders[job] = Contender(job, self._lifetimes[job.request.profile])
            self._appraise(contenders[job], cluster)
        for job in cluster.rescaled:
            if job.gpus:
                contenders[job].retune(cluster)
            self._appraise(contenders[job], cluster)
        while reviews.lowest <= self._now_s:
            self._appraise(reviews.first(), cluster)

        if changed := market.trade(cluster.free_gpus):
            self._place(changed, cluster)
        while cluster.free_gpus and (starter := market.fill(cluster.free_gpus)):
            self._place([starter], cluster)
        if cluster.admission == "drop":
            for job in cluster.arrived:
                if not job.gpus:
                    self._forget(job)
        if reviews.lowest < math.inf:
            cluster.wake_at(reviews.lowest)

    def _place(self, changed: list[Contender], cluster: Cluster) -> None:
        if len(changed) > 1:
            changed.sort(key=lambda contender: -contender.appraisal.move_weight)
        before = []
        for contender in changed:
            before.append((contender, old := contender.job.placement))
            if old:
                cluster.preempt(contender.job, reason="other jobs gain more from its GPUs")
        for contender, old in before:
            if contender.gpus:
                contender.place(cluster, old)
            self._appraise(contender, cluster)

    def _appraise(self, contender: Contender, cluster: Cluster) -> None:
        """Find anew what GPUs are worth to a job, and when to look at it again."""
        job, now_s = contender.job, self._now_s
        if contender.speed:
            contender.account(now_s)
        left_s, gpus, delay_s = self._work_left_s(contender, cluster), job.gpus, job.restart_delay_s
        if gpus:
            resume_s = job.placed_s + delay_s
            contender.since_s = now_s if now_s > resume_s else resume_s
        urgency, review_s = contender.urgency(now_s)
        alike: object = left_s, job.scaling, gpus, len(job.placement), job.batch, delay_s, urgency
        if (worth := self._appraisals.get(alike)) is None:
            if len(self._appraisals) > _MOST_APPRAISALS:
                self._appraisals.clear()
            worth = self._appraisals[alike] = self._worth(job, cluster, left_s, urgency)
        contender.appraisal, contender.speed = worth, worth.speed
        self._market.quote(contender)
        if not now_s < contender.review.key <= review_s:
            self._reviews.put(contender.review, review_s, contender)

    def _worth(self, job: Job, cluster: Cluster, left_s: float, urgency: float) -> Appraisal:
        gpus, scaling, delay_s = job.gpus, job.scaling, job.restart_delay_s
        if (curve := self._curves.get(scaling)) is None:
            curve = self._curves[scaling] = curve_of(job, cluster.most_gpus, cluster.gpus_per_node)
        left_s += _LEAST_LEFT_S
        weight, speed, lost = math.pow(left_s, -self._exponent), 0.0, 0.0
        if gpus:
            speed = scaling.goodput(gpus, len(job.placement), job.batch) / scaling.one_gpu_goodput
            lost = delay_s / (delay_s + min(self._horizon_s, left_s / speed))
        return Appraisal(
            curve,
            held=gpus,
            speed=speed,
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
