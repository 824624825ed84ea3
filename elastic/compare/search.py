"""Each policy's smallest cluster, found by replaying on the sizes that `capacity` asks for."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from elastic.compare.capacity import next_size, smallest_meeting
from elastic.compare.comparison import Result, Smallest
from elastic.compare.scenarios import Scenario
from elastic.compare.study import Cell, Study
from elastic.profiles.measurements import MAX_GPUS

_ROUNDING = 1e-9
_SHORTEST_S = 1e-3  # so that a time of zero has a logarithm


@dataclass(frozen=True)
class Search:
    study: Study
    metric: str
    target_s: float | None
    """None is what the baseline reaches on today's cluster, in the same scenario."""
    largest_job_gpus: int
    gpus_per_node: int

    def run(
        self, policies: Sequence[str], central: Scenario, cautious: Sequence[Scenario]
    ) -> list[Smallest]:
        """The searches advance in step, so the sizes tried do not depend on the workers."""
        found: dict[tuple[str, bool], Smallest] = {}
        plans = [(policy, False, [central]) for policy in policies]
        plans += [(policy, True, list(cautious)) for policy in policies[1:] if cautious]
        searches = [self._neediest(*plan, found) for plan in plans]
        while cells := [cell for search in searches if (cell := next(search, None))]:
            self.study.measure(cells)
        return [found[policy, is_cautious] for policy, is_cautious, _ in plans]

    def _neediest(
        self,
        policy: str,
        is_cautious: bool,
        scenarios: Sequence[Scenario],
        found: dict[tuple[str, bool], Smallest],
    ) -> Iterator[Cell]:
        """Yields what to measure next. A later scenario matters only if it needs more GPUs."""
        least_gpus, today = self.largest_job_gpus, self.study.today_gpus
        for place, scenario in enumerate(scenarios):
            if place:
                yield Cell(policy, least_gpus, scenario)
            while gpus := next_size(
                self._excess(policy, scenario), least_gpus, today, self.gpus_per_node
            ):
                if gpus > MAX_GPUS:
                    break
                yield Cell(policy, gpus, scenario)
            gpus = smallest_meeting(self._excess(policy, scenario))
            if not place or gpus is None or gpus > least_gpus:
                found[policy, is_cautious] = Smallest(
                    policy, scenario, self._limit_s(scenario), gpus, self._is_floor(gpus)
                )
            if gpus is None:
                return
            least_gpus = max(least_gpus, gpus)

    def _is_floor(self, gpus: int | None) -> bool:
        if gpus is None:
            return False
        return (gpus - 1) // self.gpus_per_node * self.gpus_per_node < self.largest_job_gpus

    def _baseline(self, scenario: Scenario) -> Mapping[str, float | None]:
        return self.study.today(self.study.baseline, scenario).metrics

    def _limit_s(self, scenario: Scenario) -> float:
        if self.target_s is None:
            return self._baseline(scenario)[self.metric] or 0.0
        return self.target_s

    def _excess(self, policy: str, scenario: Scenario) -> dict[int, float]:
        return {
            cell.gpus: self._missed_by(result)
            for cell, result in self.study.results.items()
            if (cell.policy, cell.scenario) == (policy, scenario)
        }

    def _missed_by(self, result: Result) -> float:
        # Dropping jobs would be an easy way to shorten the others' times.
        most_dropped = self._baseline(result.scenario)["dropped"] or 0
        time_s = result.metrics[self.metric]
        if time_s is None or (result.metrics["dropped"] or 0) > most_dropped:
            return math.inf
        limit_s = self._limit_s(result.scenario)
        excess = math.log(max(time_s, _SHORTEST_S) / max(limit_s, _SHORTEST_S))
        return 0.0 if abs(excess) < _ROUNDING else excess
