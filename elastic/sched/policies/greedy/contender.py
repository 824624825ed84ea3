"""What the greedy policies keep about one job, and how they place it."""

import math
from bisect import bisect_right

from elastic.sched.beliefs import Option
from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.placement import Placement
from elastic.sched.policies.greedy.bidder import Bidder
from elastic.sched.policies.greedy.lifetimes import Lifetimes, bin_of

_WORTH_A_NEW_BATCH = 1.02  # or the batch would flap
_PATIENCE_S = 4 * 86_400.0  # a wait this long outweighs any difference in length
_PROTECTED_SHARE = 0.25
_FIRST_REVIEW_S = 600.0


class Contender(Bidder):
    __slots__ = (
        "bin",
        "credit",
        "credit_until_s",
        "job",
        "layouts",
        "lifetimes",
        "review_s",
        "since_s",
        "speed",
        "work_s",
    )

    def __init__(self, job: Job, lifetimes: Lifetimes) -> None:
        super().__init__(job.index)
        self.job = job
        self.lifetimes = lifetimes
        self.layouts: list[list[Option]] = []
        self.bin, self.work_s = 0, 0.0
        """The work done by `since_s`, in one-GPU seconds, going by the predicted speeds."""
        self.since_s = job.submit_s
        self.speed = 0.0
        self.review_s = self.credit_until_s = -math.inf
        self.credit = 0.0

    def account(self, now_s: float) -> None:
        if self.speed and now_s > self.since_s:
            self.work_s += self.speed * (now_s - self.since_s)
            self.since_s, before, self.bin = now_s, self.bin, bin_of(self.work_s)
            if self.bin > before:
                self.lifetimes.advance(before, self.bin)

    def urgency(self, now_s: float, delay_s: float) -> tuple[float, float]:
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
            if not self.held:
                waited_s = _PATIENCE_S * math.sqrt(self.credit)
                self.credit_until_s = now_s + 2 * delay_s + _PROTECTED_SHARE * waited_s
            if now_s < self.credit_until_s:
                return self.credit, self.credit_until_s
            self.credit = 0.0
        # A job's best batch drifts as it trains; its likely length changes more slowly.
        pace = 0.25 if job.request.min_batch < job.request.max_batch else 3.0
        return 0.0, now_s + max(_FIRST_REVIEW_S, pace * (now_s - job.submit_s))

    def retune(self, cluster: Cluster) -> None:
        """Follow the best batch as training goes on, which costs no restart."""
        job = self.job
        for best in job.scaling.options_on(((job.gpus, len(job.placement)),)):
            goodput = job.scaling.goodput(best.gpus, best.nodes, job.batch)
            if best.goodput > _WORTH_A_NEW_BATCH * goodput:
                reason = f"this batch now gives {best.goodput / goodput - 1:.0%} more goodput"
                cluster.run(job, best.gpus, best.batch, reason=reason)

    def place(self, cluster: Cluster, old: Placement) -> None:
        """Take the best layout that is really free, up to the GPUs won. Its old ones are free."""
        job = self.job
        best, goodput = None, 0.0
        top = bisect_right(self.counts, self.gpus) - 1
        for at in range(top, -1, -1):
            if self.layouts[at][0].goodput <= goodput:
                break
            for option in self.layouts[at]:
                if option.goodput > goodput and cluster.can_spread(option.gpus, option.nodes):
                    best, goodput = option, option.goodput
                    break
        speed = goodput / job.scaling.one_gpu_goodput
        no_gain = 0 < self.held < self.gpus and self.move_weight * speed <= self.keep_value
        if no_gain and cluster.is_free(old):
            cluster.run(job, dict(old), reason="no free layout is worth a restart")
        elif best:
            change = "shrinks" if best.gpus < self.held else "grows" if self.held else "starts"
            reason = f"{change} to a speed-up of {speed:.1f}, where its marginal gain meets others'"
            cluster.run(job, best.gpus, best.batch, nodes=best.nodes, reason=reason)
        else:
            packed = self.layouts[top][0]
            cluster.run(job, packed.gpus, packed.batch, reason="takes the fragments that are free")
