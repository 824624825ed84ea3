"""The waits at a larger demand, and the cheapest purchase that then meets a target."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import TypeAlias

from elastic.audit.findings import Growth, Purchase, WaitRange
from elastic.clusters.spec import ClusterSpec
from elastic.common.errors import InputError
from elastic.compare.what_if import NOTICED_S, NOTICED_SHARE, WhatIfs, what_if
from elastic.profiles.measurements import MAX_GPUS
from elastic.sched.sim.config import ReplayConfig
from elastic.traces.growing import grown
from elastic.traces.trace import Trace

_Edit: TypeAlias = Callable[[Trace, ClusterSpec], Trace]

_MOST_GROWTH = 10.0
_DRAWS, _LARGE_LOG_DRAWS = 7, 3
_MOST_TIMES_TODAY = 4  # a pool is grown by at most so many times its size, times the demand's
_TOLERATED_SHARE = 0.03  # of a purchase. The search stops that near the least


def check_growth(share: float | None, target: str, target_s: float | None) -> None:
    """Refuse a growth or a target that cannot be tried."""
    if share is not None and not 0 <= share <= _MOST_GROWTH:
        raise InputError(f"--growth must be from 0% to {_MOST_GROWTH:,.0%}. Write it as 30%.")
    if not re.fullmatch(r"(avg|p[1-9]\d?)_wait_s", target):
        name = target.removesuffix("_s")
        raise InputError(f"--target {name} is unknown. Write it as avg_wait=30m or p90_wait=1h.")
    if target_s is not None and not 0 <= target_s < math.inf:
        raise InputError(f"--target needs a time of 0 or more, not {target_s:g}.")


@dataclass(frozen=True)
class _GrowDemand:
    """An edit that adds a share to the demand, after any other edit."""

    share: float
    seed: int
    edit: _Edit | None = None

    def __call__(self, trace: Trace, spec: ClusterSpec) -> Trace:
        trace = self.edit(trace, spec) if self.edit else trace
        return grown(trace, self.share, self.seed) if self.share else trace


@dataclass(frozen=True)
class GrowthPlanner:
    """Replays a log at a grown demand, on today's cluster and on larger ones.

    Attributes:
        what_ifs: The replays of the log, among which today's has been made.
        spec: Today's cluster.
        share: By how much the demand grows.
        target: The figure of the waits that is to be kept, such as `p90_wait_s`.
    """

    what_ifs: WhatIfs
    spec: ClusterSpec
    share: float
    target: str

    def plan(
        self, target_s: float | None, crowded_pools: Sequence[int], change: ReplayConfig | None
    ) -> Growth:
        """Predict the waits, with and without a change. Try buying for these pools, and for all."""
        today_s = self.what_ifs.target_wait_s(self.what_ifs.today, self.target)
        limit_s = (
            today_s + max(NOTICED_S, NOTICED_SHARE * today_s) if target_s is None else target_s
        )
        wait, purchase = self._wait(self.spec, self.target), None
        if wait.mean_s > limit_s and crowded_pools:
            ways: list[tuple[Callable[[int], ClusterSpec], int]] = [
                (partial(self._with_nodes, at), self.spec.pools[at].nodes) for at in crowded_pools
            ]
            if len(self.spec.pools) > 1:
                ways.append((self._with_nodes_everywhere, len(self.spec.node_sizes())))
            found = [self._least_purchase(grow, nodes, limit_s) for grow, nodes in ways]
            purchase = min(filter(None, found), key=lambda one: one.monthly_cost, default=None)
        with_change = None
        if change and change.cluster:
            with_change = self._wait(change.cluster, self.target, change.edit)
        return Growth(
            share=self.share,
            draws=len(self._edits()),
            target=self.target,
            target_s=limit_s,
            is_target_todays=target_s is None,
            today_s=today_s,
            wait=wait,
            avg_wait=self._wait(self.spec, "avg_wait_s"),
            wait_with_change=with_change,
            purchase=purchase,
        )

    def _least_purchase(
        self, grow: Callable[[int], ClusterSpec], nodes: int, limit_s: float
    ) -> Purchase | None:
        """The fewest nodes to add to so many, for the waits to meet a limit. None if none do."""

        def is_enough(added: int) -> bool:
            return self._wait(grow(added), self.target).mean_s <= limit_s

        room = (MAX_GPUS - self.spec.gpus) // self.spec.gpus_per_node
        most = min(math.ceil(_MOST_TIMES_TODAY * (1 + self.share) * nodes), room)
        too_few, enough = 0, min(max(1, round(self.share * nodes)), most)
        if not is_enough(enough):
            if not is_enough(most):  # as where jobs wait at a limit
                return None
            too_few, enough = enough, min(2 * enough, most)
            while not is_enough(enough):
                too_few, enough = enough, min(2 * enough, most)
        while enough - too_few > max(1, _TOLERATED_SHARE * enough):
            middle = (enough + too_few) // 2
            too_few, enough = (too_few, middle) if is_enough(middle) else (middle, enough)
        pairs = zip(self.spec.pools, grow(enough).pools, strict=True)
        added = {old: new.gpus - old.gpus for old, new in pairs if new.gpus > old.gpus}
        return Purchase(
            {pool.name: gpus for pool, gpus in added.items()},
            sum(pool.monthly_cost(gpus) for pool, gpus in added.items()),
            self._wait(grow(enough), self.target),
        )

    def _with_nodes(self, pool: int, nodes: int) -> ClusterSpec:
        sizes = [one.gpus for one in self.spec.pools]
        sizes[pool] += nodes * self.spec.pools[pool].gpus_per_node
        return self.spec.with_sizes(sizes)

    def _with_nodes_everywhere(self, nodes: int) -> ClusterSpec:
        share = nodes / len(self.spec.node_sizes())
        pools = self.spec.pools
        return self.spec.with_sizes(
            [p.gpus + round(share * p.nodes) * p.gpus_per_node for p in pools]
        )

    def _edits(self, first: _Edit | None = None) -> list[_GrowDemand]:
        draws = _LARGE_LOG_DRAWS if self.what_ifs.is_large else _DRAWS
        return [_GrowDemand(self.share, seed, first) for seed in range(draws if self.share else 1)]

    def _wait(self, spec: ClusterSpec, figure: str, first: _Edit | None = None) -> WaitRange:
        """A figure of the waits on a cluster, over the draws of the demand."""
        configs = [what_if(spec, edit) for edit in self._edits(first)]
        self.what_ifs.measure(configs)
        waits_s = [self.what_ifs.target_wait_s(config, figure) for config in configs]
        return WaitRange(fmean(waits_s), min(waits_s), max(waits_s))
