"""Deciding which replays a comparison needs, and reading their results."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from elastic.common.sweep import Sweep
from elastic.compare.comparison import Change, Figures, Result, change_of
from elastic.compare.runner import ReplayInputs, Task, WorkOnly
from elastic.compare.scenarios import Scenario
from elastic.profiles.measurements import MAX_GPUS
from elastic.sched.policies import policy_class
from elastic.sched.sim.config import ReplayConfig


class Cell(NamedTuple):
    policy: str
    gpus: int
    scenario: Scenario


class Study:
    def __init__(
        self,
        sweep: Sweep[Task],
        base: ReplayConfig,
        *,
        baseline: str,
        today_gpus: int,
        central: Scenario,
        seeds: int,
        draws_profiles: bool,
        blind_policies: Collection[str],
        price_per_gpu_hour: float,
    ) -> None:
        self.results: dict[Cell, Result] = {}
        self._sweep, self._base = sweep, base
        self.baseline = baseline
        self.today_gpus = today_gpus
        self._central = central
        self._seeds = seeds
        self._draws_profiles = draws_profiles
        self._blind_policies = blind_policies
        self._price = price_per_gpu_hour

    def plan(self, cells: Iterable[Cell]) -> None:
        self._sweep.plan(self._needs(cells))

    def measure(self, cells: Iterable[Cell]) -> None:
        runs = {cell: self._runs(cell) for cell in cells}
        self._sweep.run(self._needs(runs))
        for cell, of_cell in runs.items():
            by_seed = [self._figures(run, cell.gpus) for run in of_cell]
            means = {name: _mean([one[name] for one in by_seed]) for name in by_seed[0]}
            self.results[cell] = Result(*cell, means, by_seed)

    def shown(self, policy: str) -> dict[str, Any]:
        """The one run of a policy that has more than its metrics."""
        run = self._runs(Cell(policy, self.today_gpus, self._central))[0]
        return dict(self._sweep.results[run])

    def changes(self, policy: str, scenarios: Sequence[Scenario]) -> dict[str, Change]:
        pairs = [(self.today(policy, one), self.today(self.baseline, one)) for one in scenarios]
        runs = [run for ours, base in pairs for run in zip(ours.by_seed, base.by_seed, strict=True)]
        changes = {}
        for name, value in pairs[0][0].metrics.items():
            if (central := change_of(value, pairs[0][1].metrics[name])) is not None:
                each = (change_of(ours[name], base[name]) for ours, base in runs)
                known = [central, *(change for change in each if change is not None)]
                changes[name] = Change(central, min(known), max(known))
        return changes

    def today(self, policy: str, scenario: Scenario) -> Result:
        return self.results[Cell(policy, self.today_gpus, scenario)]

    def _runs(self, cell: Cell) -> list[ReplayConfig]:
        is_main = (cell.gpus, cell.scenario) == (self.today_gpus, self._central)
        is_random = self._draws_profiles or 0 < cell.scenario.elastic_share < 1
        seeds = range(self._seeds) if is_random else [0] * self._seeds
        config = replace(self._base, policy=cell.policy, gpus=cell.gpus, **asdict(cell.scenario))
        return [replace(config, seed=seed, timeline=is_main and not seed) for seed in seeds]

    def _needs(self, cells: Iterable[Cell]) -> list[Task]:
        """Replays first, since they take the longest."""
        pairs = [self._made_of(run) for cell in cells for run in self._runs(cell)]
        return [*(replay for replay, _ in pairs), *(work for _, work in pairs if work)]

    def _made_of(self, run: ReplayConfig) -> tuple[ReplayConfig, WorkOnly | None]:
        """A policy that ignores profiles is replayed once for each size and restart delay."""
        if run.policy not in self._blind_policies or run.restart_delay_s is None:
            return run, None
        like = replace(self._central, restart_delay_s=run.restart_delay_s)
        if (same := self._runs(Cell(str(run.policy), run.gpus or 0, like))[0]) == run:
            return run, None
        gpus = None if run.cluster else MAX_GPUS
        work = replace(run, policy=self.baseline, gpus=gpus, restart_delay_s=None, timeline=False)
        return same, WorkOnly(work)

    def _figures(self, run: ReplayConfig, gpus: int) -> Figures:
        replay, work = self._made_of(run)
        metrics = dict(self._sweep.results[replay]["metrics"])
        if work and metrics["gpu_hours"]:
            one_gpu_hours = self._sweep.results[work]["one_gpu_hours"]
            metrics["sjs_efficiency"] = one_gpu_hours / metrics["gpu_hours"]
        del metrics["worst_job"]
        metrics["cost"] = metrics["gpu_hours"] * self._price
        metrics["cluster_cost"] = gpus * metrics["makespan_s"] / 3600 * self._price
        return metrics


def blind_policies(inputs: ReplayInputs, base: ReplayConfig, has_typed_profiles: bool) -> set[str]:
    """The names of the policies whose schedule is the same whatever is drawn for the jobs."""
    trace = inputs.trace
    has_durations = not np.isnan(trace.duration[trace.runs_on(MAX_GPUS)]).any()
    if has_typed_profiles or base.admission != "queue" or not has_durations:
        return set()
    # It matters to some which jobs can be paused, and to more where that frees their nodes.
    blind = ["slurm"]
    if base.pausable or not base.cluster:
        blind += ["fifo", "backfill"]
    if base.pausable:
        blind.append("tiresias")
    kinds = set(map(policy_class, blind))
    return {name for name, policy in inputs.policies.items() if policy.kind in kinds}


def _mean(values: list[float | None]) -> float | None:
    if len(set(values)) == 1:
        return values[0]
    return fmean(value for value in values if value is not None)
