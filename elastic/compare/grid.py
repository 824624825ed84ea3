"""The grid of a comparison's replays: by policy, cluster size and scenario, over seeds."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from elastic.common.sweep import Sweep
from elastic.compare.comparison import Change, Figures, GainSplit, Result, Scenario, change_of
from elastic.compare.runner import ReplayInputs, Task, WorkOnly
from elastic.profiles.measurements import MAX_GPUS
from elastic.sched.policies import policy_class
from elastic.sched.policies.slurm_elastic import SlurmElastic
from elastic.sched.sim.config import ReplayConfig
from elastic.traces.assignment import Assignment


class Cell(NamedTuple):
    """One point of the grid, which is replayed once for each seed."""

    policy: str
    gpus: int
    scenario: Scenario


@dataclass
class ReplayGrid:
    """Makes the replays that cells need, as few as it can, and keeps each cell's `Result`."""

    sweep: Sweep[Task]
    inputs: ReplayInputs
    """Its first policy is the baseline."""
    base: ReplayConfig
    """The settings that all cells share."""
    today_gpus: int
    scenarios: list[Scenario]
    """The first is the central one."""
    seeds: int
    assignment: Assignment
    """The jobs' profiles in the central scenario's first seed."""
    price_per_gpu_hour: float
    results: dict[Cell, Result] = field(default_factory=dict)
    ranking: list[str] = field(default_factory=list)
    """The policies but the baseline, from the most advisable, once `rank` has been called."""

    @property
    def baseline(self) -> str:
        """The name of the policy that stands for today."""
        return next(iter(self.inputs.policies))

    def cells(self, scenarios: Sequence[Scenario], sizes: Sequence[int] = ()) -> list[Cell]:
        """Each policy in these scenarios on today's cluster, and on these sizes in the central."""
        names = list(reversed(self.inputs.policies))  # the baseline is the quickest, so goes last
        cells = [Cell(name, self.today_gpus, scenario) for name in names for scenario in scenarios]
        cells += [Cell(name, gpus, self.scenarios[0]) for name in names for gpus in sizes]
        return [
            cell for cell in cells if cell.policy in self.main_policies or self._is_needed(cell)
        ]

    def _is_needed(self, cell: Cell) -> bool:
        """Whether a policy that is not a main one needs a cell: a share's, or any if it leads."""
        is_share = cell.scenario.differs_only_in_share(self.scenarios[0])
        return (is_share or cell.policy in self.ranking[:1]) and cell.gpus == self.today_gpus

    def rank(self, metric: str) -> None:
        """Order the policies by a metric in the central scenario, which must have been measured.

        Those go last that a real cluster could not run, or that lose more jobs. Where the question
        is one team's gain, `slurm-elastic` goes first, since a team can adopt it alone.
        """
        today = self.today(self.baseline, self.scenarios[0])

        def key(name: str) -> tuple[bool, bool, float, bool, float]:
            kind, ours = self.inputs.policies[name].kind, self.today(name, self.scenarios[0])
            return (
                bool(self.base.elastic_accounts) and kind is not SlurmElastic,
                # Slurm is told a length only in place of a missing time limit, as today's is.
                kind.knows_lengths and not kind.plans_on_time_limits,
                ours.metrics["dropped"] or 0,
                ours.cancels_more_than(today),
                ours.metrics[metric] or 0.0,
            )

        self.ranking = sorted(list(self.inputs.policies)[1:], key=key)

    @cached_property
    def main_policies(self) -> list[str]:
        """Those that are replayed in every cell. Beside others, `slurm-elastic` has fewer."""
        baseline, *others = self.inputs.policies
        main = [name for name in others if self.inputs.policies[name].kind is not SlurmElastic]
        return [baseline, *(main or others)]

    def plan(self, cells: Iterable[Cell]) -> None:
        """Announce cells that will be measured later, so that idle workers can start on them."""
        self.sweep.plan(self._tasks(cells))

    def measure(self, cells: Sequence[Cell]) -> None:
        """Replay these cells, and add them to `results`."""
        self.sweep.run(self._tasks(cells))
        for cell in cells:
            by_seed = [self._figures(config, cell.gpus) for config in self._configs(cell)]
            means = {name: _mean([one[name] for one in by_seed]) for name in by_seed[0]}
            self.results[cell] = Result(*cell, means, by_seed)

    def today(self, policy: str, scenario: Scenario) -> Result:
        """A policy's result on today's cluster."""
        return self.results[Cell(policy, self.today_gpus, scenario)]

    def main_run(self, policy: str) -> Any:
        """All that the runner gave for a policy's one replay that has a timeline."""
        cell = Cell(policy, self.today_gpus, self.scenarios[0])
        return self.sweep.results[self._configs(cell)[0]]

    def run_with_no_delay(self) -> Any:
        """What the runner gives for the baseline's main replay, if jobs start with no delay."""
        config = self._configs(Cell(self.baseline, self.today_gpus, self.scenarios[0]))[0]
        config = replace(config, restart_delay_s=0.0, timeline=False)
        self.sweep.run([config])
        return self.sweep.results[config]

    def relaxed_changes(self) -> dict[str, float]:
        """How the baseline's average completion time changes without each kind of rule."""
        config = self._configs(Cell(self.baseline, self.today_gpus, self.scenarios[0]))[0]
        if (spec := config.cluster) is None:
            return {}
        pools = tuple(replace(p, cpus_per_node=None, memory_gb_per_node=None) for p in spec.pools)
        relaxed = {"limits": replace(spec, limits=()), "stranding": replace(spec, pools=pools)}
        configs = {
            name: replace(config, cluster=one, timeline=False)
            for name, one in relaxed.items()
            if one != spec
        }
        self.sweep.run(configs.values())
        today_s = self.sweep.results[config]["metrics"]["avg_jct_s"]
        times_s = {
            name: self.sweep.results[one]["metrics"]["avg_jct_s"] for name, one in configs.items()
        }
        return {name: change_of(time_s, today_s) or 0.0 for name, time_s in times_s.items()}

    def rigid_runs(self) -> dict[str, ReplayConfig]:
        """For each policy that resizes jobs, a replay of the central scenario with none elastic."""
        configs = {}
        for name, policy in list(self.inputs.policies.items())[1:]:
            config = self._configs(Cell(name, self.today_gpus, self.scenarios[0]))[0]
            if (name, self.baseline) == ("slurm-elastic", "slurm"):  # which then decide alike
                configs[name] = replace(config, policy=self.baseline)
            elif policy.kind.resizes_jobs:
                configs[name] = replace(config, elastic_share=0.0, timeline=False)
        return configs

    def gain_split(self) -> dict[str, GainSplit]:
        """What each policy's order of the queue gives, and what elasticity adds."""
        runs, central, split = self.rigid_runs(), self.scenarios[0], {}
        self.sweep.run(runs.values())
        today_s = self.today(self.baseline, central).metrics["avg_jct_s"]
        for name, config in runs.items():
            order = change_of(self.sweep.results[config]["metrics"]["avg_jct_s"], today_s) or 0.0
            whole = change_of(self.today(name, central).metrics["avg_jct_s"], today_s) or 0.0
            split[name] = GainSplit(order, whole - order)
        return split

    def changes(self, policy: str) -> dict[str, Change]:
        """How a policy changes each metric on today's cluster, over all scenarios and seeds."""
        tried = [cell.scenario for cell in self.cells(self.scenarios) if cell.policy == policy]
        pairs = [(self.today(policy, one), self.today(self.baseline, one)) for one in tried]
        runs = [run for ours, base in pairs for run in zip(ours.by_seed, base.by_seed, strict=True)]
        (central_ours, central_base), changes = pairs[0], {}
        for name, value in central_ours.metrics.items():
            if (central := change_of(value, central_base.metrics[name])) is not None:
                each = (change_of(ours[name], base[name]) for ours, base in runs)
                known = [central, *(change for change in each if change is not None)]
                changes[name] = Change(central, min(known), max(known))
        return changes

    def _configs(self, cell: Cell) -> list[ReplayConfig]:
        """A cell's replay for each seed. If nothing is drawn at random, all have the seed 0."""
        is_main = (cell.gpus, cell.scenario) == (self.today_gpus, self.scenarios[0])
        is_random = self.assignment.is_drawn or 0 < cell.scenario.elastic_share < 1
        seeds = range(self.seeds) if is_random else [0] * self.seeds
        config = replace(self.base, policy=cell.policy, gpus=cell.gpus, **asdict(cell.scenario))
        return [replace(config, seed=seed, timeline=is_main and seed == 0) for seed in seeds]

    def _tasks(self, cells: Iterable[Cell]) -> list[Task]:
        """What the runner must do for these cells. Replays come first, as they take the longest."""
        pairs = [self._shortcut(config) for cell in cells for config in self._configs(cell)]
        return [*(replay for replay, _ in pairs), *(work for _, work in pairs if work)]

    def _shortcut(self, config: ReplayConfig) -> tuple[ReplayConfig, WorkOnly | None]:
        """The replay that stands in for this one, and any task that gives the rest of its figures.

        A policy that ignores profiles is replayed only once for each size and restart delay. Of its
        metrics, only the efficiency depends on what is drawn, through the jobs' work.
        """
        if config.policy not in self._ignore_profiles or config.restart_delay_s is None:
            return config, None
        scenario = replace(self.scenarios[0], restart_delay_s=config.restart_delay_s)
        stand_in = self._configs(Cell(str(config.policy), config.gpus or 0, scenario))[0]
        if stand_in == config:
            return config, None
        # The work is the same under any policy, size and delay, so all of those share one task.
        work = replace(config, policy=self.baseline, restart_delay_s=None, timeline=False)
        return stand_in, WorkOnly(replace(work, gpus=None if config.cluster else MAX_GPUS))

    @cached_property
    def _ignore_profiles(self) -> set[str]:
        """The names of the policies whose schedule is the same whatever is drawn for the jobs."""
        trace, base = self.inputs.trace, self.base
        lacks_durations = np.isnan(trace.duration[trace.runs_on(MAX_GPUS)]).any()
        if self.assignment.by_type or base.admission != "queue" or lacks_durations:
            return set()
        # It matters to some which jobs can be paused, and to more where that frees their nodes.
        names = ["slurm"]
        if base.pausable or not base.cluster:
            names += ["fifo", "backfill"]
        if base.pausable:
            names.append("tiresias")
        kinds = set(map(policy_class, names))
        return {name for name, policy in self.inputs.policies.items() if policy.kind in kinds}

    def _figures(self, config: ReplayConfig, gpus: int) -> Figures:
        """The metrics and costs of one replay that has been made."""
        replay, work = self._shortcut(config)
        metrics = dict(self.sweep.results[replay]["metrics"])
        if work and metrics["gpu_hours"]:
            one_gpu_hours = self.sweep.results[work]["one_gpu_hours"]
            metrics["sjs_efficiency"] = one_gpu_hours / metrics["gpu_hours"]
        del metrics["worst_job"]
        metrics["cost"] = metrics["gpu_hours"] * self.price_per_gpu_hour
        cards = self.base.cluster.resized(gpus).cards if self.base.cluster else gpus
        metrics["cluster_cost"] = cards * metrics["makespan_s"] / 3600 * self.price_per_gpu_hour
        return metrics


def _mean(values: list[float | None]) -> float | None:
    """The mean of the values that are known. Values that all agree come back as they are."""
    if len(set(values)) == 1:
        return values[0]
    return fmean(value for value in values if value is not None)
