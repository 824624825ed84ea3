"""Choosing the changes that are worth a replay, and finding nodes to retire."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from elastic.audit import proposals
from elastic.audit.counting import AuditedJobs
from elastic.audit.findings import Retirement
from elastic.audit.proposals import Proposal
from elastic.audit.purchases import NewType, purchases
from elastic.clusters.limits import LimitIndex
from elastic.common.diagnostics import ASSUMPTION, Diagnostic
from elastic.common.tables import Floats
from elastic.compare.what_if import WhatIfs, is_noticed, what_if
from elastic.sched.sim.config import ReplayConfig

_MIN_LIMIT_SHARE = 0.01  # of the logged wait, for a change to a limit to be worth a replay
_BEARABLE_S, _BEARABLE_SHARE = 600.0, 0.1  # the wait that a retirement may add for any one group


class _Budget(NamedTuple):
    """How many changes of each kind are tried, which bounds the count of replays."""

    limits: int
    pools: int
    overflows: int
    bisections: int


_USUAL_BUDGET = _Budget(limits=8, pools=8, overflows=4, bisections=5)
_LARGE_LOG_BUDGET = _Budget(limits=3, pools=4, overflows=2, bisections=2)


class Chooser:
    """Chooses the changes to try, by the limits and the pools that cause the most waiting.

    Args:
        jobs: The jobs that are replayed.
        is_large: Whether the log is so large that fewer changes are tried.
    """

    def __init__(self, jobs: AuditedJobs, is_large: bool) -> None:
        self.jobs, self._spec = jobs, jobs.spec
        self._budget = _LARGE_LOG_BUDGET if is_large else _USUAL_BUDGET
        # The log lasts from the first submission to the last, or for its longest run.
        longest_s = np.fmax.reduce(jobs.trace.duration[jobs.rows], initial=1)
        self.span_h = float(max(np.ptp(jobs.trace.submit_time[jobs.rows]), longest_s)) / 3600
        self._pool_gpus = np.array([pool.gpus for pool in jobs.spec.pools])
        self._mean_demand = (
            self._by_pool(np.nan_to_num(jobs.gpu_hours / jobs.trace.card_shares()[jobs.rows]))
            / self.span_h
        )

    def proposals(self, buy_gpus: Sequence[int], new_types: Sequence[NewType]) -> list[Proposal]:
        """The changes to replay, for the limits and pools that cause the most waiting."""
        spec, budget, crowded = self._spec, self._budget, self.pools_by_crowding()
        qos_counts = Counter(filter(None, self.jobs.trace.qos or ()))
        usual_qos = qos_counts.most_common(1)[0][0] if qos_counts else "normal"
        chosen = [proposals.elastic_scheduling(spec)]  # first, since it takes the longest
        for at in self._binding_limits()[: budget.limits]:
            chosen += proposals.raised_limit(spec, at, usual_qos)
        for at in crowded[: budget.overflows]:
            chosen += proposals.sharing(spec, at, (self._pool_gpus - self._mean_demand).tolist())
        for at in crowded[: budget.overflows]:
            chosen += proposals.cap_per_gpu(self.jobs, at)
        chosen += proposals.no_reservation(self.jobs)
        chosen += proposals.tighter_time_limits(self.jobs)
        chosen += purchases(spec, sorted(crowded[: budget.pools]), buy_gpus, new_types)
        return chosen

    def about_untried(self) -> Iterator[Diagnostic]:
        """A note if there were too many limits or pools to replay a change to each."""
        for what, count, most in (
            ("limits that bind", len(self._binding_limits()), self._budget.limits),
            ("pools", len(self._spec.pools), self._budget.pools),
        ):
            if count > most:
                yield Diagnostic("audit.untried", ASSUMPTION, count=count, what=what, most=most)

    def retirements(self, what_ifs: WhatIfs) -> list[Retirement]:
        """The nodes that each of the least crowded pools could lose by itself, by bisection."""
        pools, floors = self._spec.pools, self.jobs.eligibility.floors(self.jobs.trace, self._spec)
        needed_gpus = np.maximum(floors, self._mean_demand)
        roomiest = self.pools_by_crowding()[::-1][: self._budget.pools]
        # For each pool, a count of nodes that is known to be enough, and one known to be too few.
        enough = {at: pools[at].nodes for at in roomiest}
        too_few = {at: math.ceil(needed_gpus[at] / pools[at].gpus_per_node) - 1 for at in enough}
        for _ in range(self._budget.bisections):
            tries = {at: (n + too_few[at]) // 2 for at, n in enough.items() if n - too_few[at] > 1}
            what_ifs.measure(self._cut_to(at, nodes) for at, nodes in tries.items())
            for at, nodes in tries.items():
                if _is_harmless(what_ifs, self._cut_to(at, nodes)):
                    enough[at] = nodes
                else:
                    too_few[at] = nodes
        found = []
        for at, nodes in enough.items():
            if nodes < (pool := pools[at]).nodes:
                gpus = pool.gpus - nodes * pool.gpus_per_node
                wait_s = what_ifs.times(self._cut_to(at, nodes)).avg_wait_s
                saving = pool.monthly_cost(gpus)
                found.append(Retirement(pool.name, pool.nodes - nodes, gpus, wait_s, saving))
        return sorted(found, key=lambda one: -one.monthly_saving)

    def _cut_to(self, pool: int, nodes: int) -> ReplayConfig:
        """The replay in which one pool has only so many nodes."""
        sizes = self._pool_gpus.tolist()
        sizes[pool] = nodes * self._spec.pools[pool].gpus_per_node
        return what_if(self._spec.with_sizes(sizes))

    def _binding_limits(self) -> list[int]:
        """The indices of the limits worth raising, by falling wait or, with no starts, by work."""
        waits, limits = self.jobs.waits, self._spec.limits
        if waits:
            weights, least = waits.by_limit_s, _MIN_LIMIT_SHARE * waits.by_cause_s.sum()
        else:
            weights, least, index = np.zeros(len(limits)), 0.0, LimitIndex(limits)
            by_class = self._by_class(np.nan_to_num(self.jobs.gpu_hours, nan=1))
            for job, hours in zip(self.jobs.eligibility.job_classes, by_class, strict=True):
                weights[[at for at, _ in index.shares_of(job.labels)]] += hours
        binding = [at for at in np.argsort(-weights, kind="stable").tolist() if weights[at] > least]
        return [at for at in binding if limits[at].max_gpus or limits[at].max_jobs]

    def pools_by_crowding(self) -> list[int]:
        """The indices of the pools, by their jobs' falling wait for GPUs or, with none, by load."""
        crowding = self._mean_demand / self._pool_gpus
        if self.jobs.waits:
            crowding = self._by_pool(self.jobs.waits.for_gpus_s()[self.jobs.rows])
        return sorted(range(len(crowding)), key=lambda at: -crowding[at])

    def _by_class(self, values: Floats) -> Floats:
        """The total of the jobs' values for each `JobClass`."""
        class_of_job = self.jobs.eligibility.of_row[self.jobs.rows]
        return np.bincount(class_of_job, values, len(self.jobs.eligibility.job_classes)).astype(
            float
        )

    def _by_pool(self, values: Floats) -> Floats:
        """The total of the jobs' values for each pool. A job's pools share it by their sizes."""
        by_pools, sums = Counter[tuple[int, ...]](), np.zeros(len(self._pool_gpus))
        for job, value in zip(
            self.jobs.eligibility.job_classes, self._by_class(values), strict=True
        ):
            by_pools[job.pools] += value
        for pools, value in by_pools.items():
            sizes = self._pool_gpus[list(pools)]
            sums[list(pools)] += value * sizes / (sizes.sum() or 1)
        return sums


def _is_harmless(what_ifs: WhatIfs, config: ReplayConfig) -> bool:
    """Whether a replay delays jobs too little to notice, and no group but a user's by much."""
    if config in what_ifs.failures():
        return False
    today, then = what_ifs.times(what_ifs.today), what_ifs.times(config)
    return not is_noticed(max(then.avg_jct_s - today.avg_jct_s, 0), today.avg_wait_s) and all(
        one.jct_change_s <= max(_BEARABLE_S, _BEARABLE_SHARE * one.today_wait_s)
        for one in what_ifs.effects(config)
        if one.by != "user"
    )
