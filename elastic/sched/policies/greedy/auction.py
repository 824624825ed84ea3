"""One round: appraise the jobs that need it, let them trade, and place those that did."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Final

from mypy_extensions import mypyc_attr

from elastic.sched.beliefs import Scaling, Throughputs
from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.placement import Placement
from elastic.sched.policies.greedy import tidying
from elastic.sched.policies.greedy.appraisal import Appraisal
from elastic.sched.policies.greedy.contender import Contender
from elastic.sched.policies.greedy.crowd import Crowd
from elastic.sched.policies.greedy.curves import SpeedCurve, curve_of
from elastic.sched.policies.greedy.heap import Heap
from elastic.sched.policies.greedy.lifetimes import Lifetimes
from elastic.sched.policies.greedy.market import Market
from elastic.sched.policies.greedy.pinned import Pinned
from elastic.sched.policies.greedy.prices import Prices

_DISPLACED: Final = "other jobs gain more from its GPUs"
_MOST_CURVES: Final = 10_000
_WORTH_TIDYING: Final = 0.05
_LEAST_LEFT_S: Final = 150.0  # added to each job's work left, as no guess is sharper
_SHORTEST_RUN_S: Final = 28.0  # no job bids for a speed at which it would be over in less
_START_BONUS: Final = 2.5  # as a speed-up: running at all is worth more than one more GPU
_START_BAR: Final = 1.04  # or a newcomer would displace its equal
_FIRST_RESTART_SHARE: Final = 0.9
_HORIZON_BY_RESTART: Final = 1.6  # a job that is slow to restart is left in place for longer
_EXPLORING_RESTARTS: Final = 30.0  # the work left that repays a wasted restart, in restarts
_HOPE: Final = 0.35  # standard deviations, and up to three times that for the longest jobs
_UNSHARED_EXPONENT: Final = 0.45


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
        self._horizon_s = horizon_s
        self.crowd = Crowd(cluster.most_gpus, priority_exponent, is_blind=cluster.learn == "job")
        self._worth_a_move, self._work_left_s = 1 + least_gain, work_left_s
        nodes = int(headroom * cluster.most_gpus / cluster.gpus_per_node)
        self.market = Market(headroom=nodes * cluster.gpus_per_node)
        # On a large cluster, stopping a job for a newcomer mostly churns: GPUs soon come free.
        self._start_bonus = max(_START_BONUS, self.market.outbid)
        self._now_s = 0.0
        self._has_limits, self._learns = cluster.has_limits, cluster.learn is not None
        self._pinned = Pinned(cluster)
        self._contenders: dict[Job, Contender] = {}
        self._misplaced: list[Contender] = []
        self._reviews: Heap[Contender] = Heap()
        self._curves: dict[tuple[Throughputs, int], SpeedCurve] = {}
        self._lifetimes: dict[object, Lifetimes] = defaultdict(
            partial(Lifetimes, priority_exponent)
        )
        self._unshared = (
            Lifetimes(_UNSHARED_EXPONENT, learns=False) if cluster.learn == "job" else None
        )

    def round(self, cluster: Cluster) -> None:
        market, contenders, reviews = self.market, self._contenders, self._reviews
        self._now_s = cluster.now_s
        self._pinned.note_outages(cluster)

        for job in cluster.departed:
            if job not in contenders:  # it goes on in another pool
                continue
            finished = self._forget(job)
            if not job.constraints.is_pausable:
                self._pinned.leave(job)
            finished.account(job.placed_s)
            if job.constraints.is_pausable and (
                job.ending not in ("cancelled", None) or finished.work_s
            ):
                finished.lifetimes.end(finished.bin)
        for job in cluster.evicted:
            contenders[job].account(job.placed_s)
            contenders[job].speed = 0.0
            self._pinned.leave(job)
            self._appraise(contenders[job], cluster)
        for job in cluster.arrived:
            if job not in contenders:
                contenders[job] = self.contender_for(job, job.request.profile)
            self._appraise(contenders[job], cluster)
        for job in cluster.rescaled:
            if job.gpus:
                contenders[job].retune(cluster)
                self._misplaced += [contenders[job]] * job.constraints.is_pausable
            self._appraise(contenders[job], cluster)
        if self._pinned.benched:
            for job in self._pinned.recalled(cluster):
                self._appraise(contenders[job], cluster)
        while reviews.lowest <= self._now_s:
            self._appraise(contender := reviews.first(), cluster, is_changed=self._learns)
            self._misplaced += [contender] * (
                contender.job.gpus > 0 and contender.job.constraints.is_pausable
            )
        if self.crowd.take_news():
            for contender in contenders.values():
                self._appraise(contender, cluster, is_changed=False)

        if changed := market.trade(cluster.free_gpus):
            self._place(changed, cluster)
        if self._misplaced:
            misplaced, self._misplaced = self._misplaced, []
            for contender in misplaced:
                if contender.appraisal.would_rather_move():
                    self._place([contender], cluster)
        while cluster.free_gpus and (starter := market.fill(cluster.free_gpus)):
            self._place([starter], cluster)
        if cluster.admission == "drop":
            for job in cluster.arrived:
                if not job.gpus:
                    self._forget(job)
                    self._pinned.leave(job)
        if reviews.lowest < math.inf:
            cluster.wake_at(reviews.lowest)

    # For an `Exchange` between pools.

    def contender_for(self, job: Job, kind: object) -> Contender:
        """Jobs of one kind are expected to have much the same lengths."""
        return Contender(job, self._unshared or self._lifetimes[kind])

    def expect(self, contender: Contender) -> None:
        """Its job is about to arrive."""
        self._contenders[contender.job] = contender

    def let_go(self, contender: Contender, now_s: float) -> None:
        """Its job is about to depart, unfinished."""
        self._forget(contender.job).account(now_s)

    def set_pace(self, contender: Contender, pace: float, cluster: Cluster) -> None:
        contender.account(cluster.now_s)
        contender.pace, self._now_s = pace, cluster.now_s
        self._appraise(contender, cluster)

    def left_s(self, contender: Contender, cluster: Cluster) -> float:
        head_start = 1e-6 * math.log1p(contender.work_s)  # settles ties: who has done more leads
        return (self._work_left_s(contender, cluster) + _LEAST_LEFT_S) * (1 - head_start)

    def curve_for(self, contender: Contender, scaling: Scaling, cluster: Cluster) -> SpeedCurve:
        """A job that is long enough to repay a wasted restart goes by its hopes, and explores."""
        speeds = scaling.throughputs
        room = contender.left_s / (contender.job.restart_delay_s + 1) / _EXPLORING_RESTARTS
        if self._learns and room > 1:
            speeds = speeds.hopeful(_HOPE * min(3, 1 + int(math.log(room, 4))))
        if (curve := self._curves.get(key := (speeds, scaling.stage))) is None:
            if len(self._curves) > _MOST_CURVES:
                self._curves.clear()
            scaling = scaling if speeds is scaling.throughputs else scaling.with_speeds(speeds)
            curve = self._curves[key] = curve_of(scaling, cluster.most_gpus, cluster.gpus_per_node)
        return curve

    def best_offer(
        self,
        outsider: Contender,
        curve: SpeedCurve,
        pace: float,
        prices: Prices,
        most: int,
        now_s: float,
    ) -> tuple[float, int]:
        """The most that a job would have left here after paying, and on how many GPUs."""
        worth, best, best_gpus = self._worth(outsider, curve, pace, 0, 0.0, now_s), -math.inf, 0
        for at in range(min(worth.useful, bisect_right(curve.counts, most))):
            if (left := worth.moved(curve.speeds[at]) - prices.cost(curve.counts[at])) > best:
                best, best_gpus = left, curve.counts[at]
        return best, best_gpus

    def _place(self, changed: list[Contender], cluster: Cluster) -> None:
        if len(changed) > 1:
            changed.sort(key=_turn_to_choose)
        before = [contender.job.placement for contender in changed]
        for contender in changed:
            if contender.job.gpus:
                cluster.preempt(contender.job, reason=_DISPLACED)
        # Those that can never move choose first. Any that they push aside are added to the list.
        for contender in changed.copy():
            if contender.gpus and not contender.job.constraints.is_pausable:
                for job, placement in self._pinned.start(contender.job, cluster):
                    changed.append(self._contenders[job])
                    before.append(placement)
        for at, contender in enumerate(changed):
            if contender.gpus and contender.job.constraints.is_pausable:
                if self._has_limits:
                    contender.gpus = min(contender.gpus, cluster.most_for(contender.job))
                self._settle(contender, before[at], cluster)
            self._appraise(contender, cluster)

    def _settle(self, contender: Contender, old: Placement, cluster: Cluster) -> None:
        if (ideal := contender.ideal()) is None:
            return
        best = contender.best_free(cluster)
        missed = ideal.goodput - (best.goodput if best else 0.0)
        if missed > _WORTH_TIDYING * ideal.goodput and ideal.gpus <= cluster.free_gpus:
            speed = contender.pace * ideal.goodput / contender.curve.scaling.one_gpu_goodput
            work_s = min(contender.left_s, speed * self._horizon_s) * missed / ideal.goodput
            gain = contender.weight * work_s / self.market.outbid
            if moved := tidying.make_room(ideal, gain, self._contenders.values(), cluster):
                self._appraise(moved, cluster)
                best = contender.best_free(cluster)
        contender.place(cluster, old, best, ideal)

    def _appraise(self, contender: Contender, cluster: Cluster, is_changed: bool = True) -> None:
        """Find anew what GPUs are worth to a job, and when to look at it again."""
        job, now_s = contender.job, self._now_s
        if not job.constraints.is_pausable and (job.gpus or self._pinned.benches(job, cluster)):
            contender.withdraw()
            contender.review.leave()
            contender.has_traded = False
            return
        if contender.speed:
            contender.account(now_s)
        if contender.weight:
            self.crowd.leave(contender.left_s)
        contender.left_s = self.left_s(contender, cluster)
        if is_changed:
            self._observe(contender, cluster)
        contender.weight = self.crowd.weight(contender.curve, contender.pace, contender.left_s)
        self.crowd.enter(contender.left_s)
        if job.gpus:
            resume_s = job.placed_s + job.restart_delay_s
            contender.since_s = now_s if now_s > resume_s else resume_s
        urgency, review_s = contender.urgency(now_s)
        curve = contender.curve
        if self._has_limits and (most := max(job.gpus, cluster.most_for(job))) < curve.counts[-1]:
            curve = curve.up_to(most)
        contender.appraisal = self._worth(
            contender, curve, contender.pace, job.gpus, urgency, now_s
        )
        self.market.quote(contender)
        if not now_s < contender.review.key <= review_s:
            self._reviews.put(contender.review, review_s, contender)

    def _observe(self, contender: Contender, cluster: Cluster) -> None:
        """The job's speed as it is placed now, and what other placements would give."""
        job = contender.job
        contender.curve, contender.speed = self.curve_for(contender, job.scaling, cluster), 0.0
        if job.gpus:
            scaling = contender.curve.scaling
            goodput = scaling.goodput(job.gpus, len(job.placement), job.batch)
            contender.speed = goodput / scaling.one_gpu_goodput

    def _worth(
        self,
        contender: Contender,
        curve: SpeedCurve,
        pace: float,
        held: int,
        urgency: float,
        now_s: float,
    ) -> Appraisal:
        job, speed = contender.job, contender.speed
        weight, left_s = contender.weight * pace, contender.left_s / pace
        least_lost, lost_by_speed, bar = (
            0.0,
            _FIRST_RESTART_SHARE * job.restart_delay_s / left_s,
            _START_BAR,
        )
        if job.gpus:
            # A move wastes no more of a restart than has passed.
            wasted_s = min(job.restart_delay_s, now_s - job.placed_s)
            least_lost = wasted_s / (self._horizon_s + _HORIZON_BY_RESTART * job.restart_delay_s)
            lost_by_speed, bar = wasted_s / left_s, self._worth_a_move
        lost = max(least_lost, lost_by_speed * speed)
        return Appraisal(
            curve,
            held=held,
            useful=bisect_right(curve.speeds, left_s / _SHORTEST_RUN_S) or 1,
            keep_value=weight * speed,
            move_weight=weight / bar,
            least_lost=least_lost,
            lost_by_speed=lost_by_speed,
            stop_value=-weight * (self._start_bonus / pace + speed * lost / (1 + lost))
            - urgency * (1 + self.crowd.price),
        )

    def _forget(self, job: Job) -> Contender:
        contender = self._contenders.pop(job)
        if contender.weight:
            self.crowd.leave(contender.left_s)
        contender.withdraw()
        contender.review.leave()
        return contender


def _turn_to_choose(contender: Contender) -> float:
    return -contender.appraisal.move_weight
