"""Tuning the rules and the planner with equal effort, and the file of tuned parameters."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from elastic.bench.agents import BUILT_IN, TUNABLE, AgentSpec
from elastic.bench.interface import Terms
from elastic.bench.metrics import SLA_TARGET, score
from elastic.bench.runs import EpisodeInputs, EpisodeRun
from elastic.bench.workloads import (
    CLASSES,
    FIRST_TRAINING_SEED,
    SHIFTED,
    Workload,
    workloads_by_name,
)
from elastic.common.errors import InputError
from elastic.common.files import StrPath, atomic_writer, open_text
from elastic.common.sweep import Execution, Sweep
from elastic.common.tables import Floats

Tuning: TypeAlias = dict[str, dict[str, dict[str, float]]]
"""Agents' parameters, by workload, agent and name."""

_BUNDLED = Path(__file__).parent / "agents" / "tuned.json"
_FORMAT_VERSION = 2
# Each parameter is searched on a logarithmic scale. Those that count workers are searched as
# multiples of the workload's mean demand.
_RANGES = {
    "fixed": {"workers": (0.3, 6.0)},
    "hpa": {"target": (0.5, 0.9), "min_replicas": (0.05, 3.0), "stabilization_s": (15.0, 600.0)},
    "spark": {
        "allocation_ratio": (0.1, 1.0),
        "min_executors": (0.05, 3.0),
        "idle_timeout_s": (10.0, 600.0),
    },
    "planner": {
        "pooling": (0.4, 1.3),
        "reserve": (0.1, 2.5),
        "least_reserve": (0.01, 2.0),
        "patience_s": (8.0, 300.0),
    },
}
_SIGMAS = (0.2, 0.13, 0.08, 0.05)  # of the steps from the best point, in each later round


def tune(
    workloads: Sequence[str | Workload] = CLASSES,
    agents: Sequence[str] = TUNABLE,
    *,
    trials: int = 40,
    seeds: int = 4,
    sla: float = SLA_TARGET,
    terms: Terms | None = None,
    execution: Execution | None = None,
) -> Tuning:
    """Search for each agent's cheapest parameters that meet an SLA, on each workload.

    A third of the trials are spread over the ranges, and the rest close in on the best so far.

    Args:
        workloads: Names of classes, or workloads from `workload_named` and `workload_of`.
        agents: Any of `fixed`, `hpa`, `spark` and `planner`.
        trials: How many sets of parameters to try, for each agent on each workload.
        seeds: How many runs judge a trial. Their seeds are ones that `bench` never scores.
        sla: The share of jobs that must meet their deadlines.
        terms: The timing, limits and prices. By default, `Terms()`.
        execution: Where the runs are made, and whether they can be resumed.

    Returns:
        The parameters by workload, agent and name, for `write_tuning`.

    Raises:
        InputError: An agent cannot be tuned, or a number is out of range.
    """
    are_in_range = 6 <= trials <= 10_000 and 1 <= seeds <= 1000 and 0 < sla <= 1
    if not (are_in_range and set(agents) <= set(TUNABLE)):
        raise InputError(
            f"Tuning takes --agents from {', '.join(TUNABLE)}, 6 to 10,000 --trials, "
            "1 to 1,000 --seeds, and an --sla up to 1."
        )
    chosen = workloads_by_name(workloads)
    specs = {agent: AgentSpec(BUILT_IN[agent]) for agent in agents}
    trials_a_round = 2 * trials // 3 // len(_SIGMAS)
    with EpisodeInputs(chosen, specs, terms or Terms()).sweep(execution) as sweep:
        searches = [
            _Search(sweep, one, agent, seeds, sla) for one in chosen.values() for agent in agents
        ]
        first_trials = trials - trials_a_round * len(_SIGMAS)
        sweep.run(run for search in searches for run in search.explore(first_trials))
        for sigma in _SIGMAS:
            sweep.run(run for search in searches for run in search.refine(trials_a_round, sigma))
    tuning: Tuning = {name: {} for name in chosen}
    for search in searches:
        tuning[search.workload][search.agent] = search.parameters_at(search.best_point())
    return tuning


class _Search:
    """A random search for one agent on one workload. A point is in the unit cube of its ranges."""

    def __init__(
        self, sweep: Sweep[EpisodeRun], workload: Workload, agent: str, seeds: int, sla: float
    ) -> None:
        self.workload, self.agent = workload.name, agent
        self._sweep, self._sla, self._ranges = sweep, sla, _RANGES[agent]
        self._seeds = range(FIRST_TRAINING_SEED, FIRST_TRAINING_SEED + seeds)
        self._points: list[Floats] = []
        self._random = np.random.default_rng(0)
        jobs = workload.jobs(FIRST_TRAINING_SEED)
        span_s = max(job.submit_s + job.time_s(job.width) for job in jobs)
        self._mean_demand = sum(job.time_s(1) for job in jobs) / span_s

    def explore(self, count: int) -> list[EpisodeRun]:
        """Add points that form a Latin hypercube, and return the runs that they need."""
        ranks = self._random.uniform(size=(count, len(self._ranges))).argsort(axis=0)
        return self._add((ranks + 0.5) / count)

    def refine(self, count: int, sigma: float) -> list[EpisodeRun]:
        """Add points around the best so far, and return the runs that they need."""
        steps = sigma * self._random.normal(size=(count, len(self._ranges)))
        return self._add((self.best_point() + steps).clip(0, 1))

    def best_point(self) -> Floats:
        return min(self._points, key=self._score)

    def parameters_at(self, point: Floats) -> dict[str, float]:
        parameters = {}
        for (name, (low, high)), position in zip(self._ranges.items(), point.tolist(), strict=True):
            value = low * (high / low) ** position
            if name in ("workers", "min_replicas", "min_executors"):
                parameters[name] = max(1, round(value * self._mean_demand))
            elif name == "least_reserve":
                parameters[name] = round(value * self._mean_demand, 3)
            else:
                parameters[name] = round(value, 3)
        return parameters

    def _add(self, points: Floats) -> list[EpisodeRun]:
        self._points.extend(points)
        return [run for point in points for run in self._runs_at(point)]

    def _runs_at(self, point: Floats) -> list[EpisodeRun]:
        parameters = tuple(self.parameters_at(point).items())
        return [
            EpisodeRun(self.workload, self.agent, seed, parameters, is_probed=False)
            for seed in self._seeds
        ]

    def _score(self, point: Floats) -> float:
        return score([self._sweep.results[run] for run in self._runs_at(point)], self._sla)


class TuningFile(NamedTuple):
    """Tuned parameters, and the format version of the file that they came from."""

    parameters: Tuning
    version: int

    def parameters_for(self, workload: str) -> dict[str, dict[str, float]]:
        """Each tuned agent's parameters for a workload. A shifted class gets its original's."""
        return self.parameters.get(workload.removesuffix(SHIFTED), {})


def write_tuning(tuning: Tuning, path: StrPath) -> None:
    """Save a `tuning`, which `tune` returns, to a JSON file at `path`, for `bench` to take."""
    content = {"format_version": _FORMAT_VERSION, "parameters": tuning}
    with atomic_writer(Path(path)) as stream:
        stream.write(json.dumps(content, indent=2) + "\n")


def load_tuning(path: StrPath | None = None) -> TuningFile:
    """The bundled parameters, with those of the file at `path` in their place if it is given."""
    bundled = _read_tuning(_BUNDLED)
    if not path:
        return bundled
    own, merged = _read_tuning(Path(path)), bundled.parameters
    for workload, agents in own.parameters.items():
        current = merged.setdefault(workload, {})
        if own.version == 1 and "planner" in agents:
            agents["planner"] = _migrate_planner(agents["planner"], current.get("planner", {}))
        current.update(agents)
    return TuningFile(merged, own.version)


def _migrate_planner(old: dict[str, float], bundled: dict[str, float]) -> dict[str, float]:
    """The planner's parameters from a file of version 1, with the bundled ones to fill the gaps.

    Only `patience_s` has kept its meaning. In version 1, `reserve` multiplied the mean urgent load
    and not its peak, and `pooling` had no effect on jobs that restart, so any value could win.
    """
    return bundled | {name: old[name] for name in old if name not in ("pooling", "reserve")}


def _read_tuning(file: Path) -> TuningFile:
    tuning: Tuning = {}
    try:
        with open_text(file) as stream:
            content = json.load(stream)
        version = content.get("format_version", 1)
        if version > _FORMAT_VERSION:
            raise InputError(f"{file} has format version {version}, from a newer elastic. Upgrade.")
        for workload, agents in content["parameters"].items():
            tuning[workload] = {}
            for agent, values in agents.items():
                BUILT_IN[agent](**values)  # refuses an unknown agent or parameter
                tuning[workload][agent] = {name: float(value) for name, value in values.items()}
    except (json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{file}: not a file of tuned parameters ({error}). Run `elastic bench tune` again."
        ) from None
    return TuningFile(tuning, version)
