"""Tuning the rules and our agent by one search, with the same number of trials for each."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from elastic.bench.agents import TUNABLE, Tuning, entrant
from elastic.bench.interface import Terms
from elastic.bench.runs import EpisodeInputs, EpisodeRun
from elastic.bench.scoring import SLA_TARGET, score
from elastic.bench.workloads import CLASSES, FIRST_TRAINING_SEED, Workload, named
from elastic.common.errors import InputError
from elastic.common.sweep import Execution, Sweep
from elastic.common.tables import Floats

# Each is searched on a logarithmic scale. Counts of workers are shares of the mean demand.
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
_IN_WORKERS = ("workers", "min_replicas", "min_executors")
_STEPS = (0.2, 0.13, 0.08, 0.05)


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
    """For the least cost at this attainment, on seeds that the benchmark never scores.

    A third of the trials are spread over the ranges, and the rest close in on the best so far.
    """
    if not (
        set(agents) <= set(_RANGES)
        and 6 <= trials <= 10_000
        and 1 <= seeds <= 1000
        and 0 < sla <= 1
    ):
        raise InputError(
            f"Tuning takes --agents from {', '.join(_RANGES)}, 6 to 10,000 --trials, "
            "1 to 1,000 --seeds, and an --sla up to 1."
        )
    chosen = named(workloads)
    inputs = EpisodeInputs(chosen, dict(entrant(agent, None) for agent in agents), terms or Terms())
    searches = [_Search(w, agent, seeds, sla) for w in chosen.values() for agent in agents]
    with inputs.sweep(execution) as sweep:
        later = 2 * trials // 3 // len(_STEPS)
        for step, count in [(None, trials - later * len(_STEPS)), *((s, later) for s in _STEPS)]:
            for search in searches:
                search.propose(count, step, sweep)
            sweep.run(run for search in searches for at in search.tried for run in search.runs(at))
    tuning: Tuning = {name: {} for name in chosen}
    for search in searches:
        tuning[search.workload][search.agent] = search.parameters(search.best(sweep))
    return tuning


class _Search:
    """Over the unit cube."""

    def __init__(self, workload: Workload, agent: str, seeds: int, sla: float) -> None:
        self.workload, self.agent = workload.name, agent
        self.tried: list[Floats] = []
        self._seeds, self._sla = range(FIRST_TRAINING_SEED, FIRST_TRAINING_SEED + seeds), sla
        self._random = np.random.default_rng(0)
        jobs = workload.jobs(FIRST_TRAINING_SEED)
        span_s = max(job.submit_s + job.time_s(job.width) for job in jobs)
        self._mean_workers = sum(job.time_s(1) for job in jobs) / span_s

    def propose(self, count: int, step: float | None, sweep: Sweep[EpisodeRun]) -> None:
        shape = count, len(_RANGES[self.agent])
        if step is None:  # a Latin hypercube
            points = (self._random.uniform(size=shape).argsort(axis=0) + 0.5) / count
        else:
            points = self.best(sweep) + step * self._random.normal(size=shape)
        self.tried += list(points.clip(0, 1))

    def parameters(self, at: Floats) -> dict[str, float]:
        values = {}
        for (name, (low, high)), share in zip(
            _RANGES[self.agent].items(), at.tolist(), strict=True
        ):
            value = low * (high / low) ** share
            if name in _IN_WORKERS:
                values[name] = max(1, round(value * self._mean_workers))
            else:
                values[name] = round(
                    value * (self._mean_workers if name == "least_reserve" else 1), 3
                )
        return values

    def runs(self, at: Floats) -> list[EpisodeRun]:
        parameters = tuple(self.parameters(at).items())
        return [
            EpisodeRun(self.workload, self.agent, s, parameters, is_probed=False)
            for s in self._seeds
        ]

    def best(self, sweep: Sweep[EpisodeRun]) -> Floats:
        def scored(at: Floats) -> float:
            axes = [sweep.results[run]["axes"] for run in self.runs(at)]
            met = (fmean(one["sla"][name] for one in axes) for name in ("attainment", "work_done"))
            attainment, work_done = met
            cost = fmean(one["cost"]["total"] for one in axes)
            return score(cost, attainment, work_done, self._sla)

        return min(self.tried, key=scored)
