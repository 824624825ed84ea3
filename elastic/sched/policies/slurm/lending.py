"""Lending the GPUs that Slurm leaves idle to elastic jobs, by `greedy`'s valuation and market."""

import math
from bisect import bisect_right

from mypy_extensions import mypyc_attr

from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.policies.greedy.heap import Heap
from elastic.sched.policies.greedy.market import Market, lightness
from elastic.sched.policies.greedy.parameters import GreedyParameters
from elastic.sched.policies.greedy.placement import best_free_option, follow_best_batch
from elastic.sched.policies.greedy.valuation import JobState, Valuer, guessed_work_left_s
from elastic.sched.policies.slurm.scheduler import Scheduler
from elastic.sched.quotas import Quota


@mypyc_attr(serializable=True)
class _PoolMarket:
    """One pool, with the values and the quotes of its elastic jobs."""

    def __init__(self, view: Cluster, parameters: GreedyParameters) -> None:
        self.view, self.market = view, Market.of(view, parameters)
        start_bonus = max(parameters.start_bonus, self.market.outbid)
        self.valuer = Valuer(view, parameters, guessed_work_left_s, start_bonus)
        self.states: dict[Job, JobState] = {}


@mypyc_attr(serializable=True)
class Lender:
    """Runs Slurm's passes, and then shares out what they have left among the elastic jobs.

    A job that waits keeps its place in Slurm's queue while it runs on a loan.
    """

    def __init__(self, cluster: Cluster, slurm: Scheduler, parameters: GreedyParameters) -> None:
        self._cluster, self._slurm, self._loans = cluster, slurm, slurm.loans
        self._parameters, self._now_s = parameters, 0.0
        pools = range(len(cluster.spec.pools))
        self._pools = [_PoolMarket(cluster.of_pool(pool), parameters) for pool in pools]
        self._pool_of: dict[Job, _PoolMarket] = {}
        self._reviews: Heap[JobState] = Heap()
        self._held_back: dict[Quota | None, dict[Job, None]] = {}
        """The jobs that would grow but for a quota; or, under None, but for where GPUs are free."""

    def schedule(self, cluster: Cluster) -> None:
        """Run one round."""
        self._now_s = cluster.now_s
        stale = self._note_events()
        stale += self._make_room_for_cpu_jobs()
        self._slurm.schedule(cluster)
        if not self._pool_of:
            return
        stale += self._slurm.started
        stale += self._return_unneeded_loans()
        if cluster.admission == "drop":
            for job in cluster.arrived:
                if not job.gpus and job in self._pool_of:
                    self._remove(job)
        while self._reviews.lowest <= self._now_s:
            stale.append(self._reviews.first().job)
            self._reviews.first().review.leave()
        for job in dict.fromkeys(stale):
            if job in self._pool_of:
                self._revalue(job)
        if self._slurm.is_settled:
            for pool in self._pools:
                self._lend(pool)
        if self._reviews.lowest < math.inf:
            cluster.wake_at(self._reviews.lowest)
        if (load := cluster.cpu_load) is not None and any(self._loans.gpus_by_pool):
            cluster.wake_at(load.next_event_s())

    def _note_events(self) -> list[Job]:
        """Bring the ledger up to date, and return the jobs whose values have changed."""
        cluster, stale = self._cluster, list[Job]()
        for job in cluster.departed:
            if job in self._pool_of:
                self._loans.record(job, 0, 0.0)
                state = self._remove(job)
                state.count_work(job.placed_s)
                state.life_table.end(state.work_bin)
            if self._held_back:
                for quota in cluster.quotas_of(job):
                    stale += self._release_some(quota)
        if self._held_back and (cluster.departed or cluster.has_new_room or cluster.nodes_joined):
            stale += self._release_some(None)
        for job in cluster.evicted:
            self._loans.record(job, 0, 0.0)
            stale.append(job)
        for job in cluster.arrived:
            if job.constraints.is_elastic and job.is_pausable and not job.constraints.gang:
                pool = self._pool_of[job] = self._pools[job.pool]
                pool.states[job] = pool.valuer.new_state(job, job.request.profile)
                stale.append(job)
        for job in cluster.rescaled:
            if job.gpus and job in self._pool_of:
                follow_best_batch(job, cluster, self._parameters.least_batch_gain)
            stale.append(job)
        return stale

    def _make_room_for_cpu_jobs(self) -> list[Job]:
        """Let jobs with no GPU take the CPUs and memory of loans. Returns the jobs that shrank."""
        load = self._cluster.cpu_load
        if load is None or not load.is_waiting():
            return []
        for loans in self._loans.by_pool:
            for job in list(loans):
                self._loans.recall(job)
        load.start_waiting(self._now_s)
        return self._return_unneeded_loans()

    def _return_unneeded_loans(self) -> list[Job]:
        """Put back each recalled job whose GPUs no other has taken. Returns the others."""
        recalled, self._loans.recalled = self._loans.recalled, {}
        changed = []
        for job, (pool, placement, batch) in recalled.items():
            base_gpus = self._slurm.base_gpus(job)
            is_enough = pool == job.pool and sum([gpus for _, gpus in placement]) >= base_gpus
            if is_enough and self._cluster.put_back(job, placement, batch, reason="its turn came"):
                self._loans.record(job, base_gpus, self._pool_of[job].states[job].utility.ask)
            else:
                changed.append(job)
        return changed

    def _lend(self, pool: _PoolMarket) -> None:
        """Let a pool's jobs buy its free GPUs, and each other's loans."""
        if pool.valuer.congestion.has_shifted():
            for job in pool.states:
                self._revalue(job)
        if traded := pool.market.trade(pool.view.free_gpus):
            traded.sort(key=lightness)
            sold = {state: state.gpus for state in traded if state.gpus < state.job.gpus}
            for state in sold:
                self._loans.recall(state.job)
            for state in traded:
                if state not in sold:
                    self._resize(state, state.gpus, pool.view)
            shrunk = self._return_unneeded_loans()
            for state, gpus in sold.items():
                self._revalue(state.job)
                if gpus > state.job.gpus and state.job in shrunk:
                    self._resize(state, gpus, pool.view)
        while pool.view.free_gpus and (starter := pool.market.fill(pool.view.free_gpus)):
            self._resize(starter, starter.gpus, pool.view)

    def _resize(self, state: JobState, won_gpus: int, view: Cluster) -> None:
        """Move a job to the best free layout of up to so many GPUs, if that repays its restart."""
        job, curve, utility = state.job, state.curve, state.utility
        placement, batch = job.placement, job.batch
        gpus = min(won_gpus, view.most_for(job))
        view.put_back(job, (), batch, reason="")
        gpus = view.room_for(job, gpus)
        option = best_free_option(state, bisect_right(curve.counts, gpus) - 1, view)
        reason = "borrows idle GPUs" if state.least_gpus else "runs on idle GPUs while it waits"
        speedup = 0.0
        if option and view.move(job, option, avoid=self._slurm.nodes_closing(job), reason=reason):
            goodput = curve.scaling.goodput(job.gpus, len(job.placement), job.batch)
            speedup = goodput / curve.scaling.one_gpu_goodput
        if utility.after_move(speedup) <= utility.keep_utility:
            view.put_back(job, placement, batch, reason="it may start")
        self._revalue(job)
        if job.gpus < won_gpus:
            self._hold_back(state)

    def _revalue(self, job: Job) -> None:
        """Value a job as it now runs, quote it, and tell Slurm what is base and what is loan."""
        pool = self._pools[job.pool]
        if pool is not self._pool_of[job]:  # Slurm has started it in another of its pools
            pool.states[job], self._pool_of[job] = self._remove(job).in_new_pool(1.0), pool
        state = pool.states[job]
        state.least_gpus = self._slurm.base_gpus(job)
        self._cluster.date_change(job)
        review_s = pool.valuer.revalue(state, pool.view, self._now_s, True)
        pool.market.quote(state)
        if not self._now_s < state.review.key <= review_s or state.review.heap is None:
            self._reviews.put(state.review, review_s, state)
        self._loans.record(job, state.least_gpus, state.utility.ask)
        if state.least_gpus:
            self._slurm.rebase(job, state.work_done_s / state.curve.speedups[0])
        if self._cluster.has_limits and (most := pool.view.most_for(job)) < state.curve.counts[-1]:
            for quota in self._cluster.quotas_binding(job):
                self._held_back.setdefault(quota, {})[job] = None
            if most < state.curve.counts[0]:
                self._hold_back(state)

    def _hold_back(self, state: JobState) -> None:
        """Withdraw a job's bids until more may be free."""
        state.bid.leave()
        state.start_bid.leave()
        self._held_back.setdefault(None, {})[state.job] = None

    def _release_some(self, cause: Quota | None) -> list[Job]:
        """The next few of the jobs that this has held back, which may now bid again."""
        held, released = self._held_back.get(cause, {}), list[Job]()
        while held and len(released) < self._parameters.most_recalled:
            job = next(iter(held))
            del held[job]
            if job in self._pool_of:
                released.append(job)
        return released

    def _remove(self, job: Job) -> JobState:
        pool = self._pool_of.pop(job)
        state = pool.states.pop(job)
        pool.valuer.forget(state)
        state.leave_market()
        state.review.leave()
        return state
