"""Deciding which replays a comparison needs, and reading their results."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from elastic.compare.capacity import next_size, smallest_meeting
from elastic.compare.comparison import Change, Figures, Result, Smallest, change_of
from elastic.compare.runs import Run
from elastic.compare.scenarios import Scenario
from elastic.profiles.measurements import MAX_GPUS
from elastic.sweep import Sweep

_ROUNDING = 1e-9
_SHORTEST_S = 1e-3  # so that a time of zero has a logarithm


class Cell(NamedTuple):
    policy: str
    gpus: int
    scenario: Scenario


class Study:
    def __init__(
        self,
        sweep: Sweep[Run],
        *,
        baseline: str,
        today_gpus: int,
        central: Scenario,
        seeds: int,
        draws_profiles: bool,
        price_per_gpu_hour: float,
    ) -> None:
        self.results: dict[Cell, Result] = {}
        self._sweep = sweep
        self._baseline = baseline
        self._today_gpus = today_gpus
        self._central = central
        self._seeds = seeds
        self._draws_profiles = draws_profiles
        self._price = price_per_gpu_hour

    def measure(self, cells: Iterable[Cell]) -> None:
        runs = {cell: self._runs(cell) for cell in cells}
        self._sweep.run(run for of_cell in runs.values() for run in of_cell)
        for cell, of_cell in runs.items():
            by_seed = [self._figures(run) for run in of_cell]
            means = {name: _mean([one[name] for one in by_seed]) for name in by_seed[0]}
            self.results[cell] = Result(*cell, means, by_seed)

    def shown(self, policy: str) -> dict[str, Any]:
        """The one run of a policy that has more than its metrics."""
        run = self._runs(Cell(policy, self._today_gpus, self._central))[0]
        return dict(self._sweep.results[run])

    def changes(self, policy: str, scenarios: Sequence[Scenario]) -> dict[str, Change]:
        pairs = [(self._today(policy, one), self._today(self._baseline, one)) for one in scenarios]
        runs = [run for ours, base in pairs for run in zip(ours.by_seed, base.by_seed, strict=True)]
        changes = {}
        for name, value in pairs[0][0].metrics.items():
            if (central := change_of(value, pairs[0][1].metrics[name])) is not None:
                each = (change_of(ours[name], base[name]) for ours, base in runs)
                known = [central, *(change for change in each if change is not None)]
                changes[name] = Change(central, min(known), max(known))
        return changes

    def smallest(
        self,
        searches: Sequence[tuple[str, Scenario]],
        metric: str,
        target_s: float | None,
        least_gpus: int,
        gpus_per_node: int,
    ) -> list[Smallest]:
        """The searches advance in step, so the sizes tried do not depend on the workers."""

        def limit_s(scenario: Scenario) -> float:
            today_s = self._today(self._baseline, scenario).metrics[metric] or 0.0
            return today_s if target_s is None else target_s

        def excess(policy: str, scenario: Scenario) -> dict[int, float]:
            return {
                cell.gpus: self._excess(result, metric, limit_s(scenario))
                for cell, result in self.results.items()
                if (cell.policy, cell.scenario) == (policy, scenario)
            }

        def cells_to_try() -> Iterable[Cell]:
            for policy, scenario in searches:
                tried = excess(policy, scenario)
                gpus = next_size(tried, least_gpus, self._today_gpus, gpus_per_node)
                if gpus and gpus <= MAX_GPUS:
                    yield Cell(policy, gpus, scenario)

        while cells := list(cells_to_try()):
            self.measure(cells)
        found = []
        for policy, scenario in searches:
            gpus = smallest_meeting(excess(policy, scenario))
            is_floor = gpus is not None and (gpus - 1) // gpus_per_node * gpus_per_node < least_gpus
            found.append(Smallest(policy, scenario, limit_s(scenario), gpus, is_floor))
        return found

    def _excess(self, result: Result, metric: str, limit_s: float) -> float:
        # Dropping jobs would be an easy way to shorten the others' times.
        most_dropped = self._today(self._baseline, result.scenario).metrics["dropped"] or 0
        time_s = result.metrics[metric]
        if time_s is None or (result.metrics["dropped"] or 0) > most_dropped:
            return math.inf
        excess = math.log(max(time_s, _SHORTEST_S) / max(limit_s, _SHORTEST_S))
        return 0.0 if abs(excess) < _ROUNDING else excess

    def _today(self, policy: str, scenario: Scenario) -> Result:
        return self.results[Cell(policy, self._today_gpus, scenario)]

    def _runs(self, cell: Cell) -> list[Run]:
        is_main = (cell.gpus, cell.scenario) == (self._today_gpus, self._central)
        is_random = self._draws_profiles or 0 < cell.scenario.elastic_share < 1
        seeds = range(self._seeds) if is_random else [0] * self._seeds
        return [Run(*cell, seed, is_shown=is_main and not seed) for seed in seeds]

    def _figures(self, run: Run) -> Figures:
        metrics = dict(self._sweep.results[run]["metrics"])
        del metrics["worst_job"]
        metrics["cost"] = metrics["gpu_hours"] * self._price
        metrics["cluster_cost"] = run.gpus * metrics["makespan_s"] / 3600 * self._price
        return metrics


def _mean(values: list[float | None]) -> float | None:
    if len(set(values)) == 1:
        return values[0]
    return fmean(value for value in values if value is not None)
