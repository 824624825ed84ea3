"""What each count of GPUs is worth to a job, and when a change is worth its restart.

A job's **speed-up** is its goodput over its goodput on one GPU, and its work is counted in one-GPU
seconds. Its **weight** says what a second of that work is worth:

    weight = cost * work_left ** -priority_exponent * (GPUs / speedup) ** -waste_exponent

`cost` is the least of (1 + price * GPUs) / speedup over its counts, at the `CongestionPrice`, and
GPUs / speedup is at that count. So short jobs, and those that end in a crowd, count for more.

Staying as it is has the **utility** weight * speedup. A new placement has the utility

    weight * speedup / (1 + least_gain) / (1 + restart / min(horizon, run time left))

With the defaults and a restart of 30 s the horizon is 360 + 1.6 * 30 s, so a long job moves only
for 1.08 * (1 + 30 / 408) = 1.16 times its speed. Having no GPU has a negative utility.
"""

import math
from collections.abc import Callable
from typing import Final

from mypy_extensions import mypyc_attr

from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.policies.greedy.curves import SpeedupCurve, UtilityCurve
from elastic.sched.policies.greedy.heap import HeapEntry
from elastic.sched.policies.greedy.life_table import LifeTable, bin_of
from elastic.sched.policies.greedy.parameters import GreedyParameters
from elastic.sched.quotas import UNLIMITED
from elastic.sched.throughput.model import ThroughputModel
from elastic.sched.throughput.scaling import Scaling

_MOST_CACHED_CURVES: Final = 10_000


@mypyc_attr(serializable=True)
class CongestionPrice:
    """The price of a GPU: the waiting that one GPU-second causes the pool's other jobs.

    What counts for a job is the price when it ends, and by then only the jobs that are longer than
    it are left. At that price, a second of its work costs the least, over its counts of GPUs, of
    (1 + price * GPUs) / speed-up.
    """

    def __init__(self, pool_gpus: int, parameters: GreedyParameters, trust_in_order: float) -> None:
        self._parameters, self._trust = parameters, trust_in_order
        self._price_per_job = parameters.price_per_job / pool_gpus
        self._work_left_s: list[float] = []
        """Of each job that bids, in rising order."""
        self._valued_jobs, self._tolerance = 0, 0.0

    @property
    def price(self) -> float:
        """The price now, with every job that bids."""
        return self._price_per_job * len(self._work_left_s)

    def add(self, work_left_s: float) -> None:
        """Count a job with so much work left."""
        self._work_left_s.insert(_count_below(self._work_left_s, work_left_s), work_left_s)

    def remove(self, work_left_s: float) -> None:
        """Stop counting a job that was added with so much work left."""
        del self._work_left_s[_count_below(self._work_left_s, work_left_s)]

    def has_shifted(self) -> bool:
        """Whether the count of jobs has changed by much since this last gave True."""
        jobs, parameters = len(self._work_left_s), self._parameters
        if abs(jobs - self._valued_jobs) <= self._tolerance:
            return False
        share = max(parameters.least_crowd_change, parameters.crowd_change_per_job * jobs)
        self._valued_jobs, self._tolerance = jobs, jobs * min(parameters.most_crowd_change, share)
        return True

    def weight(
        self, curve: SpeedupCurve, gpu_speed: float, work_left_s: float, is_counted: bool = False
    ) -> float:
        """What a second of work is worth to a job, which may be among those that are counted."""
        parameters, jobs = self._parameters, len(self._work_left_s) - is_counted
        longer = jobs - _count_below(self._work_left_s, work_left_s)
        outlasting = parameters.jobs_to_come + self._trust * longer + (1 - self._trust) * jobs / 2
        # A faster GPU is dearer. The cost is scaled back below, so that pools' weights compare.
        dearness = math.pow(gpu_speed, parameters.gpu_speed_exponent)
        price = self._price_per_job * outlasting * dearness
        least_cost, waste, speedups = math.inf, 1.0, curve.speedups
        fastest = speedups[-1]
        for at, gpus in enumerate(curve.counts):
            paid = 1 + price * gpus
            if paid / fastest >= least_cost:
                break  # no larger count can cost less
            if (cost := paid / speedups[at]) < least_cost:
                least_cost, waste = cost, gpus / speedups[at]
        priority = math.pow(work_left_s, -parameters.priority_exponent)
        return least_cost / dearness * (priority * math.pow(waste, -parameters.waste_exponent))


def _count_below(values: list[float], bound: float) -> int:
    """`bisect_left`, which is several times as fast when it is compiled for floats."""
    low, high = 0, len(values)
    while low < high:
        if values[middle := (low + high) >> 1] < bound:
            low = middle + 1
        else:
            high = middle
    return low


@mypyc_attr(serializable=True)
class JobState:
    """All that the policy keeps about one job in one pool."""

    curve: SpeedupCurve
    utility: UtilityCurve

    def __init__(self, job: Job, life_table: LifeTable, gpu_speed: float = 1.0) -> None:
        self.job, self.life_table = job, life_table
        self.gpu_speed = gpu_speed
        """The job's speed on one GPU of this pool, over that on an average GPU of all its pools."""
        self.only_node = -1
        """The node that it is on, if that is only one."""
        self.least_gpus, self.most_gpus = 0, UNLIMITED
        """The GPUs that it never sells, and the most that it bids for."""
        self.speedup = 0.0
        """On its present placement."""
        self.work_done_s, self.work_bin, self.counted_until_s = 0.0, 0, job.submit_s
        self.work_left_s = self.weight = 0.0
        self.wait_bonus, self.wait_bonus_until_s = 0.0, -math.inf
        """What waiting has added to the utility of running at all, and when that lapses."""

        # Its part in the market. At one price, the older job buys and the younger sells.
        self.gpus = 0
        """The GPUs that the round's trades so far leave it."""
        self.wanted_gpus = 0
        """The count that its standing bid is for."""
        self.has_traded = False
        self.bid: HeapEntry[JobState] = HeapEntry(job.index)
        self.start_bid: HeapEntry[JobState] = HeapEntry(job.index)
        self.ask: HeapEntry[JobState] = HeapEntry(-job.index)
        self.review: HeapEntry[JobState] = HeapEntry(job.index)

    def in_new_pool(self, gpu_speed: float) -> "JobState":
        """The state with which the job enters another pool, where its work done still counts."""
        state = JobState(self.job, self.life_table, gpu_speed)
        state.work_done_s, state.work_bin = self.work_done_s, self.work_bin
        return state

    def count_work(self, now_s: float) -> None:
        """Add the work done up to now, going by the predicted speed-up."""
        if self.speedup and now_s > self.counted_until_s:
            self.work_done_s += self.gpu_speed * self.speedup * (now_s - self.counted_until_s)
            self.counted_until_s = now_s
            earlier_bin, self.work_bin = self.work_bin, bin_of(self.work_done_s)
            if self.work_bin > earlier_bin:
                self.life_table.advance(earlier_bin, self.work_bin)

    def leave_market(self) -> None:
        """Withdraw its bids and its ask."""
        self.bid.leave()
        self.start_bid.leave()
        self.ask.leave()


def guessed_work_left_s(state: JobState, cluster: Cluster) -> float:
    """A job's work left in one-GPU seconds, guessed from how far its profile's jobs get."""
    return state.life_table.work_left_s(state.work_bin, state.work_done_s)


@mypyc_attr(serializable=True)
class Valuer:
    """Works out the weights and the utility curves of one pool's jobs."""

    def __init__(
        self,
        cluster: Cluster,
        parameters: GreedyParameters,
        work_left_s: Callable[[JobState, Cluster], float],
        start_bonus: float,
    ) -> None:
        self._parameters, self._work_left_s = parameters, work_left_s
        self._start_bonus = start_bonus
        self._has_limits, self._learns = cluster.has_limits, cluster.learn is not None
        self._curves: dict[tuple[ThroughputModel, int, int], SpeedupCurve] = {}
        self._life_tables: dict[object, LifeTable] = {}
        self._unshared_table: LifeTable | None = None
        trust = parameters.trust_in_order
        if cluster.learn == "job":
            self._unshared_table = LifeTable(parameters, learns=False)
            trust = parameters.unshared_trust_in_order
        self.congestion = CongestionPrice(cluster.most_gpus, parameters, trust)

    def new_state(self, job: Job, kind: object) -> JobState:
        """The state of a new job. Jobs of one `kind` are expected to have like lengths."""
        if self._unshared_table is not None:
            return JobState(job, self._unshared_table)
        if kind not in self._life_tables:
            self._life_tables[kind] = LifeTable(self._parameters)
        return JobState(job, self._life_tables[kind])

    def revalue(self, state: JobState, cluster: Cluster, now_s: float, is_changed: bool) -> float:
        """Update a job's weight and utility curve, and return when to review it next.

        `is_changed` says whether its placement or its believed speeds may have changed.
        """
        job = state.job
        state.count_work(now_s)
        work_left_s = self.work_left_s(state, cluster)
        if not state.weight or work_left_s != state.work_left_s:
            self.forget(state)
            self.congestion.add(work_left_s)
            state.work_left_s = work_left_s
        if is_changed:
            state.curve, state.speedup = self.speedup_curve(state, job.scaling, cluster), 0.0
            if job.gpus:
                scaling = state.curve.scaling
                goodput = scaling.goodput(job.gpus, len(job.placement), job.batch)
                state.speedup = goodput / scaling.one_gpu_goodput
        state.weight = self.congestion.weight(state.curve, state.gpu_speed, work_left_s, True)
        if job.gpus:
            resume_s = job.placed_s + job.restart_delay_s
            state.counted_until_s = now_s if now_s > resume_s else resume_s
        review_s = self._update_wait_bonus(state, now_s)
        curve = state.curve
        most = state.most_gpus
        if self._has_limits:
            most = min(most, max(job.gpus, cluster.most_for(job)))
        if most < curve.counts[-1]:
            curve = curve.up_to(most)
        state.utility = self.utility_curve(
            state, curve, state.gpu_speed, job.gpus, state.wait_bonus, now_s
        )
        return review_s

    def forget(self, state: JobState) -> None:
        """Stop counting a job in the price of congestion."""
        if state.weight:
            self.congestion.remove(state.work_left_s)

    def work_left_s(self, state: JobState, cluster: Cluster) -> float:
        """A job's work left in one-GPU seconds, as the policy ranks it."""
        head_start = 1e-6 * math.log1p(state.work_done_s)  # settles ties: who has done more leads
        left_s = self._work_left_s(state, cluster) + self._parameters.least_left_s
        return left_s * (1 - head_start)

    def speedup_curve(self, state: JobState, scaling: Scaling, cluster: Cluster) -> SpeedupCurve:
        """A job's speed-ups. They are optimistic if it is long enough to repay a wasted restart."""
        model, parameters = scaling.model, self._parameters
        if self._learns:
            restarts_left = state.work_left_s / (state.job.restart_delay_s + 1)
            if (slack := restarts_left / parameters.exploring_restarts) > 1:
                boldness = min(3, 1 + int(math.log(slack, 4)))
                model = model.optimistic(parameters.optimism_sigmas * boldness)
        key = model, scaling.stage, state.least_gpus
        if (curve := self._curves.get(key)) is None:
            if len(self._curves) > _MOST_CACHED_CURVES:
                self._curves.clear()
            if model is not scaling.model:
                scaling = scaling.with_model(model)
            curve = SpeedupCurve.of(scaling, cluster, parameters, state.least_gpus)
            self._curves[key] = curve
        return curve

    def utility_curve(
        self,
        state: JobState,
        curve: SpeedupCurve,
        gpu_speed: float,
        held: int,
        wait_bonus: float,
        now_s: float,
    ) -> UtilityCurve:
        """A job's utilities in this pool, where it holds `held` GPUs. It may run in another."""
        job, speedup, parameters = state.job, state.speedup, self._parameters
        weight, left_s = state.weight * gpu_speed, state.work_left_s / gpu_speed
        delay_s = job.restart_delay_s
        if job.gpus:
            # A move wastes no more of the last restart than has passed.
            wasted_s = min(delay_s, now_s - job.placed_s)
            horizon_s = parameters.horizon_s + parameters.horizon_per_restart * delay_s
            least_loss, loss_per_speedup = wasted_s / horizon_s, wasted_s / left_s
            margin = 1 + parameters.least_gain
        else:
            least_loss, loss_per_speedup = 0.0, parameters.first_restart_share * delay_s / left_s
            margin = parameters.start_margin
        loss = max(least_loss, loss_per_speedup * speedup)
        # The start bonus is the same in every pool, so it sheds the GPU's speed that `weight` has.
        # The wait bonus grows with congestion as weights do, so that it can always outbid them.
        stop_cost = weight * (self._start_bonus / gpu_speed + speedup * loss / (1 + loss))
        if state.least_gpus:
            stop_cost = math.inf
        return UtilityCurve(
            curve,
            held=held,
            useful_counts=_count_below(curve.speedups, left_s / parameters.shortest_run_s) or 1,
            keep_utility=weight * speedup,
            stop_utility=-stop_cost - wait_bonus * (1 + self.congestion.price),
            move_weight=weight / margin,
            least_loss=least_loss,
            loss_per_speedup=loss_per_speedup,
        )

    def _update_wait_bonus(self, state: JobState, now_s: float) -> float:
        """Age a job's claim to run at all, and return when to review it next.

        The bonus grows alike for all jobs, so the longest wait wins in the end. It outlasts the
        start by a share of the wait, or the job would be stopped before it had got anywhere.
        """
        job, parameters = state.job, self._parameters
        if not job.gpus:
            waited_s = now_s - job.placed_s
            state.wait_bonus = (waited_s / parameters.patience_s) ** 2
            return now_s + max(parameters.patience_s / 8, waited_s / 2)
        if state.wait_bonus:
            if not state.utility.held:  # it has just started
                waited_s = parameters.patience_s * math.sqrt(state.wait_bonus)
                protected_s = parameters.protected_share * waited_s
                state.wait_bonus_until_s = now_s + 2 * job.restart_delay_s + protected_s
            if now_s < state.wait_bonus_until_s:
                return state.wait_bonus_until_s
            state.wait_bonus = 0.0
        has_batch_range = job.request.min_batch < job.request.max_batch
        ages = parameters.batch_review_ages if has_batch_range else parameters.review_ages
        return now_s + max(parameters.least_review_s, ages * (now_s - job.submit_s))
