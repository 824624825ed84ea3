"""What the greedy policies keep about one job, and how they place it."""

import math
from bisect import bisect_right
from functools import lru_cache
from typing import Final

from mypy_extensions import mypyc_attr

from elastic.sched.beliefs import Option
from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.placement import Placement
from elastic.sched.policies.greedy.appraisal import Appraisal
from elastic.sched.policies.greedy.curves import SpeedCurve
from elastic.sched.policies.greedy.heap import HeapEntry
from elastic.sched.policies.greedy.lifetimes import Lifetimes, bin_of

_WORTH_A_NEW_BATCH: Final = 1.01  # or the batch would flap
_PATIENCE_S: Final = 4 * 86_400.0  # a wait this long outweighs any difference in length
_PROTECTED_SHARE: Final = 0.25
_FIRST_REVIEW_S: Final = 600.0


@mypyc_attr(serializable=True)
class Contender:
    __slots__ = (
        "appraisal",
        "ask",
        "bid",
        "bin",
        "credit",
        "credit_until_s",
        "curve",
        "gpus",
        "has_traded",
        "job",
        "left_s",
        "lifetimes",
        "need",
        "pace",
        "review",
        "review_pace",
        "since_s",
        "speed",
        "wanted",
        "weight",
        "work_s",
    )

    appraisal: Appraisal
    curve: SpeedCurve

    def __init__(self, job: Job, lifetimes: Lifetimes) -> None:
        self.job = job
        self.lifetimes = lifetimes
        self.bin, self.work_s = 0, 0.0
        """The work done by `since_s`, in one-GPU seconds, going by the predicted speeds."""
        self.since_s = job.submit_s
        self.pace = 1.0
        """One of this pool's GPUs, in those in which its work is counted."""
        self.weight = self.left_s = 0.0
        self.speed = self.credit = 0.0
        self.credit_until_s = -math.inf
        # A job's best batch drifts as it trains; its likely length changes more slowly.
        self.review_pace = 0.25 if job.request.min_batch < job.request.max_batch else 3.0
        self.gpus = 0
        """What the round's trades so far leave it."""
        self.wanted = 0
        """The count that its standing bid is for."""
        self.has_traded = False
        # Its places in the market's books. At one price, the older job buys and the younger sells.
        self.bid: HeapEntry[Contender] = HeapEntry(job.index)
        self.need: HeapEntry[Contender] = HeapEntry(job.index)
        self.ask: HeapEntry[Contender] = HeapEntry(-job.index)
        self.review: HeapEntry[Contender] = HeapEntry(job.index)

    def continued_as(self, job: Job, pace: float) -> "Contender":
        """In another pool."""
        there = Contender(job, self.lifetimes)
        there.bin, there.work_s, there.pace = self.bin, self.work_s, pace
        return there

    def withdraw(self) -> None:
        self.bid.leave()
        self.need.leave()
        self.ask.leave()

    def account(self, now_s: float) -> None:
        if self.speed and now_s > self.since_s:
            self.work_s += self.pace * self.speed * (now_s - self.since_s)
            self.since_s, before, self.bin = now_s, self.bin, bin_of(self.work_s)
            if self.bin > before:
                self.lifetimes.advance(before, self.bin)

    def urgency(self, now_s: float) -> tuple[float, float]:
        """What waiting has added to the worth of running at all, and when to look again.

        It grows alike for all jobs, so the longest wait wins in the end. It outlasts the start
        by a share of the wait, or the job would be stopped before it had got anywhere.
        """
        job = self.job
        if not job.gpus:
            waited_s = now_s - job.placed_s
            self.credit = (waited_s / _PATIENCE_S) ** 2
            return self.credit, now_s + max(_PATIENCE_S / 8, waited_s / 2)
        if self.credit:
            if not self.appraisal.held:
                waited_s = _PATIENCE_S * math.sqrt(self.credit)
                self.credit_until_s = now_s + 2 * job.restart_delay_s + _PROTECTED_SHARE * waited_s
            if now_s < self.credit_until_s:
                return self.credit, self.credit_until_s
            self.credit = 0.0
        later_s = self.review_pace * (now_s - job.submit_s)
        return 0.0, now_s + (later_s if later_s > _FIRST_REVIEW_S else _FIRST_REVIEW_S)

    def retune(self, cluster: Cluster) -> None:
        """Follow the best batch as training goes on, which costs no restart."""
        job = self.job
        for best in job.scaling.options_on(((job.gpus, len(job.placement)),)):
            goodput = job.scaling.goodput(best.gpus, best.nodes, job.batch)
            if best.goodput > _WORTH_A_NEW_BATCH * goodput:
                reason = f"this batch now gives {best.goodput / goodput - 1:.0%} more goodput"
                cluster.run(job, best.gpus, best.batch, reason=reason)

    def best_free(self, cluster: Cluster) -> Option | None:
        """The best layout that is really free, up to the GPUs won."""
        best, goodput, can_spread = None, 0.0, cluster.can_spread
        at = bisect_right(self.appraisal.counts, self.gpus) - 1
        while at >= 0 and (options := self.curve.options(at))[0].goodput > goodput:
            for option in options:
                if option.goodput > goodput and can_spread(option.gpus, option.nodes):
                    best, goodput = option, option.goodput
                    break
            at -= 1
        return best

    def ideal(self) -> Option | None:
        """The same, if the free GPUs were wherever it liked."""
        at = bisect_right(self.appraisal.counts, self.gpus) - 1
        return self.curve.options(at)[0] if at >= 0 else None

    def place(self, cluster: Cluster, old: Placement, best: Option | None, ideal: Option) -> None:
        """Its old GPUs have been freed."""
        job, worth, held = self.job, self.appraisal, self.appraisal.held
        goodput = best.goodput if best else 0.0
        speed = goodput / self.curve.scaling.one_gpu_goodput
        no_gain = 0 < held <= self.gpus and worth.moved(speed) <= worth.keep_value
        if no_gain and cluster.is_free(old):
            cluster.run(job, dict(old), reason="no free layout is worth a restart")
        elif best:
            change = "shrinks" if best.gpus < held else "grows" if held else "starts"
            reason = _reason(change, int(10 * speed + 0.5))
            cluster.run(job, best.gpus, best.batch, nodes=best.nodes, reason=reason)
        elif ideal.gpus <= cluster.free_gpus:
            cluster.run(job, ideal.gpus, ideal.batch, reason="takes the fragments that are free")


@lru_cache(maxsize=4096)
def _reason(change: str, speed_tenths: int) -> str:
    return f"{change} {'at' if change == 'starts' else 'to'} a speed-up of {speed_tenths / 10:.1f}"
