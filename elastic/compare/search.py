"""The search for the smallest cluster on which each policy meets a target.

A size's **excess** is the logarithm of the target's metric over its limit. So a size meets the
target if its excess is 0 or less. The search is the secant method, with bisection to fall back on.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from elastic.compare.comparison import Result, Scenario, Smallest
from elastic.compare.grid import Cell, ReplayGrid
from elastic.profiles.batching import fewest_nodes
from elastic.profiles.measurements import MAX_GPUS

_MAX_TIMES_TODAY = 8
_MAX_SLOW_GUESSES = 4  # that fail to halve the range, before the search bisects
_ROUNDING_ERROR = 1e-9
_MIN_TIME_S = 1e-3  # so that a time of zero has a logarithm


@dataclass(frozen=True)
class CapacitySearch:
    """Finds each policy's smallest cluster, by measuring more cells of a grid."""

    grid: ReplayGrid
    metric: str
    target_s: float | None
    """The metric's limit. None is what the baseline reaches today, in the same scenario."""
    min_gpus: int
    """The smallest cluster that holds every job."""
    step_gpus: int
    """The sizes that are tried are multiples of this, which is of whole nodes."""
    _found: dict[tuple[str, Scenario], Smallest] = field(default_factory=dict)
    """Each search's answer, under its policy and its first scenario."""

    def run(self, cautious: Sequence[Scenario]) -> list[Smallest]:
        """Each policy's smallest cluster in the central scenario, and then in the cautious ones."""
        policies = self.grid.main_policies
        plans = [(policy, self.grid.scenarios[:1]) for policy in policies]
        if cautious:
            plans += [(policy, list(cautious)) for policy in policies[1:]]
        searches = [self._search(policy, scenarios) for policy, scenarios in plans]
        # The searches advance in step, so the sizes that are tried do not depend on the workers.
        while cells := list(filter(None, (next(search, None) for search in searches))):
            self.grid.measure(cells)
        return [self._found[policy, scenarios[0]] for policy, scenarios in plans]

    def _search(self, policy: str, scenarios: Sequence[Scenario]) -> Iterator[Cell]:
        """Yield each cell to measure, until it is known which scenario needs the most GPUs."""
        min_gpus, today, per_node = self.min_gpus, self.grid.today_gpus, self.step_gpus
        for at, scenario in enumerate(scenarios):
            if at > 0:  # it matters only if what was enough so far is too little for it
                yield Cell(policy, min_gpus, scenario)
            while gpus := next_size(self._excesses(policy, scenario), min_gpus, today, per_node):
                if gpus > MAX_GPUS:
                    break
                yield Cell(policy, gpus, scenario)
            gpus = smallest_meeting(self._excesses(policy, scenario))
            if at == 0 or gpus is None or gpus > min_gpus:
                is_floor = gpus is not None and (gpus - 1) // per_node * per_node < self.min_gpus
                smallest = Smallest(policy, scenario, self._limit_s(scenario), gpus, is_floor)
                self._found[policy, scenarios[0]] = smallest
            if gpus is None:
                return
            min_gpus = max(min_gpus, gpus)

    def _limit_s(self, scenario: Scenario) -> float:
        if self.target_s is None:
            return self.grid.today(self.grid.baseline, scenario).metrics[self.metric] or 0.0
        return self.target_s

    def _excesses(self, policy: str, scenario: Scenario) -> dict[int, float]:
        """The excess of each size that has been measured, in the order that they were."""
        return {
            cell.gpus: self._excess(result)
            for cell, result in self.grid.results.items()
            if (cell.policy, cell.scenario) == (policy, scenario)
        }

    def _excess(self, result: Result) -> float:
        # Dropping jobs would be an easy way to shorten the others' times.
        max_dropped = self.grid.today(self.grid.baseline, result.scenario).metrics["dropped"] or 0
        time_s, limit_s = result.metrics[self.metric], self._limit_s(result.scenario)
        if time_s is None or (result.metrics["dropped"] or 0) > max_dropped:
            return math.inf
        excess = math.log(max(time_s, _MIN_TIME_S) / max(limit_s, _MIN_TIME_S))
        return 0.0 if abs(excess) < _ROUNDING_ERROR else excess


def next_size(
    excess: Mapping[int, float], min_gpus: int, today_gpus: int, gpus_per_node: int
) -> int | None:
    """The size to try next, in whole nodes, given the excess of each one tried so far, in order.

    It is None when the search is over. That is when a size meets the target, and the next smaller
    one does not or is below `min_gpus`; or when even a far larger cluster than today's does not.
    """
    too_few, enough = _bracket(excess)
    if enough is None:
        if too_few >= _MAX_TIMES_TODAY * today_gpus:
            return None
        return 2 * fewest_nodes(too_few, gpus_per_node) * gpus_per_node
    # From here on, sizes are in nodes. Those from `first` to `last` are still open.
    first = max(fewest_nodes(min_gpus, gpus_per_node), too_few // gpus_per_node + 1)
    last = (enough - 1) // gpus_per_node
    if first > last:
        return None
    # Until some size misses the target, go down by at most a third at a time.
    lowest = first if too_few else max(first, 2 * last // 3)
    guess = _secant_guess(excess) / gpus_per_node
    if _is_slow(excess) or not first - 1 <= guess <= enough / gpus_per_node:
        guess = (first + last) / 2 if too_few else lowest
    return min(max(round(guess), lowest), last) * gpus_per_node


def smallest_meeting(excess: Mapping[int, float]) -> int | None:
    """The smallest size tried that meets the target, if any does."""
    return min((gpus for gpus, own in excess.items() if own <= 0), default=None)


def _bracket(excess: Mapping[int, float]) -> tuple[int, int | None]:
    """The largest size tried below the smallest that meets the target, or 0; and that smallest."""
    enough = smallest_meeting(excess)
    return max((gpus for gpus in excess if enough is None or gpus < enough), default=0), enough


def _secant_guess(excess: Mapping[int, float]) -> float:
    """Where the line through the two sizes nearest the target meets it, or NaN if it does not."""
    if len(excess) < 2:
        return math.nan
    a, b = sorted(excess, key=lambda gpus: abs(excess[gpus]))[:2]
    if not 0 < abs(excess[b] - excess[a]) < math.inf:
        return math.nan
    # Times go roughly as a power of the size.
    return a * math.exp(min(1.0, math.log(b / a) * excess[a] / (excess[a] - excess[b])))


def _is_slow(excess: Mapping[int, float]) -> bool:
    """Whether the last few guesses failed to halve the range, as on a curve that bends sharply."""
    earlier = dict(list(excess.items())[:-_MAX_SLOW_GUESSES])
    now, before = ((high or math.inf) - low for low, high in map(_bracket, (excess, earlier)))
    return 2 * now > before
