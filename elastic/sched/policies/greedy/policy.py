"""One round: appraise the jobs that need it, let them trade, and place those that did."""

import math
from bisect import bisect_right
from collections import defaultdict
from functools import partial
from heapq import heappop, heappush

from elastic.errors import InputError
from elastic.sched.beliefs import Scaling
from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.policies.greedy.appraisal import Appraisal
from elastic.sched.policies.greedy.contender import Contender
from elastic.sched.policies.greedy.curves import SpeedCurve, curve_of
from elastic.sched.policies.greedy.lifetimes import Lifetimes
from elastic.sched.policies.greedy.market import Market
from elastic.sched.policy import Policy

_MOST_APPRAISALS = 50_000
_LEAST_LEFT_S = 60.0
_SHORTEST_RUN_S = 60.0  # no job bids for a speed at which it would be over in less
_START_BONUS = 5.0  # as a speed-up: running at all is worth much more than one more GPU


class Greedy(Policy):
    """A job's weight is its work left to the power of minus `priority_exponent`.

    A new placement must repay its restart within `horizon_s`, and gain `least_gain` beyond that.
    Running jobs leave the share `headroom` of the cluster to newcomers.
    """

    event_driven = hears_events = True

    def __init__(
        self,
        *,
        priority_exponent: float = 0.45,
        horizon_s: float = 300.0,
        least_gain: float = 0.1,
        headroom: float = 0.04,
    ) -> None:
        for name, value, least, most in (
            ("priority_exponent", priority_exponent, 0.01, 4),
            ("horizon_s", horizon_s, 1, 1e9),
            ("least_gain", least_gain, 0, 100),
            ("headroom", headroom, 0, 0.5),
        ):
            if not least <= value <= most:
                raise InputError(f"greedy's {name} must be from {least} to {most:g}, not {value}.")
        self._exponent, self._horizon_s = priority_exponent, horizon_s
        self._worth_a_move, self._headroom = 1 + least_gain, headroom
        self._market: Market | None = None
        self._contenders: dict[Job, Contender] = {}
        self._reviews: list[tuple[float, int, Contender]] = []
        self._curves: dict[Scaling, SpeedCurve] = {}
        self._appraisals: dict[tuple[object, ...], Appraisal] = {}
        self._lifetimes: dict[str, Lifetimes] = defaultdict(partial(Lifetimes, priority_exponent))

    def work_left_s(self, contender: Contender, cluster: Cluster) -> float:
        """In one-GPU seconds: a guess from how far jobs of this profile have got before."""
        return contender.lifetimes.left_s(contender.bin)

    def schedule(self, cluster: Cluster) -> None:
        if self._market is None:
            nodes = int(self._headroom * cluster.most_gpus / cluster.gpus_per_node)
            self._market = Market(headroom=nodes * cluster.gpus_per_node)
        market, contenders, reviews = self._market, self._contenders, self._reviews

        for job in cluster.departed:
            finished = self._forget(job)
            finished.account(job.placed_s)
            if job.ending != "cancelled" or finished.work_s:
                finished.lifetimes.end(finished.bin)
        for job in cluster.evicted:
            contenders[job].account(job.placed_s)
            contenders[job].speed = 0.0
            self._appraise(contenders[job], cluster, market)
        for job in cluster.arrived:
            contenders[job] = Contender(job, self._lifetimes[job.request.profile])
            self._appraise(contenders[job], cluster, market)
        for job in cluster.rescaled:
            if job.gpus:
                contenders[job].retune(cluster)
            self._appraise(contenders[job], cluster, market)
        while reviews and reviews[0][0] <= cluster.now_s:
            due_s, _, contender = heappop(reviews)
            if contender.review_s == due_s:
                self._appraise(contender, cluster, market)

        if changed := market.trade(cluster.free_gpus):
            self._place(changed, cluster, market)
        while cluster.free_gpus and (starter := market.fill(cluster.free_gpus)):
            self._place([starter], cluster, market)
        if cluster.admission == "drop":
            for job in cluster.arrived:
                if not job.gpus:
                    self._forget(job)
        while reviews and reviews[0][0] != reviews[0][2].review_s:
            heappop(reviews)
        if reviews:
            cluster.wake_at(reviews[0][0])

    def _place(self, changed: list[Contender], cluster: Cluster, market: Market) -> None:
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
            self._appraise(contender, cluster, market)

    def _appraise(self, contender: Contender, cluster: Cluster, market: Market) -> None:
        """Find anew what GPUs are worth to a job, and when to look at it again."""
        job, now_s = contender.job, cluster.now_s
        if contender.speed:
            contender.account(now_s)
        left_s, gpus, delay_s = self.work_left_s(contender, cluster), job.gpus, job.restart_delay_s
        if gpus:
            resume_s = job.placed_s + delay_s
            contender.since_s = now_s if now_s > resume_s else resume_s
        urgency, review_s = contender.urgency(now_s)
        situation = left_s, job.scaling, gpus, len(job.placement), job.batch, delay_s, urgency
        if (worth := self._appraisals.get(situation)) is None:
            if len(self._appraisals) > _MOST_APPRAISALS:
                self._appraisals.clear()
            worth = self._appraisals[situation] = self._worth(job, cluster, left_s, urgency)
        contender.appraisal, contender.speed = worth, worth.speed
        market.quote(contender)
        if not now_s < contender.review_s <= review_s:
            contender.review_s = review_s
            heappush(self._reviews, (review_s, contender.order, contender))

    def _worth(self, job: Job, cluster: Cluster, left_s: float, urgency: float) -> Appraisal:
        gpus, scaling, delay_s = job.gpus, job.scaling, job.restart_delay_s
        if (curve := self._curves.get(scaling)) is None:
            curve = self._curves[scaling] = curve_of(job, cluster.most_gpus, cluster.gpus_per_node)
        left_s += _LEAST_LEFT_S
        weight, speed, lost = left_s**-self._exponent, 0.0, 0.0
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
        contender.review_s = -math.inf
        contender.version += 1
        return contender


class GreedySrpt(Greedy):
    """The same, told the work that each job has left."""

    knows_lengths = True

    def work_left_s(self, contender: Contender, cluster: Cluster) -> float:
        return cluster.remaining_samples(contender.job) / contender.job.scaling.one_gpu_goodput
