"""One log, replayed on today's cluster and with a change: what is gained, and by whom."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from elastic.clusters.holds import Holds
from elastic.clusters.spec import ClusterSpec
from elastic.common.diagnostics import ASSUMPTION, DOUBT, Diagnostic
from elastic.common.sweep import Execution, Sweep
from elastic.common.tables import Floats, Ints
from elastic.compare.runner import ReplayInputs, Task, replay_runner
from elastic.profiles.store import RememberingStore
from elastic.sched import PolicyChoice
from elastic.sched.sim.config import ReplayConfig
from elastic.sched.sim.diagnostics import about_holds, about_time_limits
from elastic.traces import Trace
from elastic.traces.assignment import assign_profiles
from elastic.traces.draws import draws_for
from elastic.traces.groups import Grouping, groupings_of

LARGE_LOG_JOBS = 20_000  # in so many jobs, the draws even out within one seed
NOTICED_S, NOTICED_SHARE = 60.0, 0.05
JITTER = 0.02


def what_if(
    cluster: ClusterSpec,
    edit: Callable[[Trace, ClusterSpec], Trace] | None = None,
    elastic_share: float = 0.0,
) -> ReplayConfig:
    """A replay of the log on this cluster, with an `edit` to its jobs if one is given.

    The policy is today's, unless some share of the jobs is to be elastic. Then it is `greedy`.
    """
    return ReplayConfig(
        policy="greedy" if elastic_share else "today",
        cluster=cluster,
        edit=edit,
        elastic_share=elastic_share,
        holds="logged",
        delays_rigid_jobs=False,
    )


@dataclass(frozen=True)
class JobTimes:
    """Over the jobs that are compared. A wait is all the time in which a job holds no GPU."""

    avg_wait_s: float
    p99_wait_s: float
    avg_jct_s: float
    gpu_hours: float


@dataclass(frozen=True)
class GroupEffect:
    by: str
    name: str
    jobs: int
    today_wait_s: float
    avg_wait_s: float
    jct_change_s: float
    """How much later its average job finishes. Below 0 is sooner."""
    scatter_s: float
    """How far its wait moves by chance."""

    @property
    def is_noticed(self) -> bool:
        return is_noticed(self.jct_change_s, self.today_wait_s, self.scatter_s)


def is_noticed(change_s: float, today_wait_s: float, scatter_s: float = 0.0) -> bool:
    return abs(change_s) > max(NOTICED_S, NOTICED_SHARE * today_wait_s, scatter_s)


@dataclass(frozen=True)
class _Jittered:
    """Scheduling is chaotic: a change to run times that means nothing still moves the waits."""

    seed: int

    def __call__(self, trace: Trace, _: ClusterSpec) -> Trace:
        ratios = 1 + JITTER * (2 * draws_for(trace, self.seed, "jitter") - 1)
        return replace(trace, duration=trace.duration * ratios, samples=trace.samples * ratios)


class WhatIfs:
    """Runs replays made by `what_if`, and sets each against today's cluster."""

    def __init__(
        self, sweep: Sweep[Task], rows: Ints, groupings: list[Grouping], cluster: ClusterSpec
    ) -> None:
        self._sweep, self._rows, self._groupings = sweep, rows, groupings
        self.cluster, self.today = cluster, what_if(cluster)
        self._is_large = len(rows) >= LARGE_LOG_JOBS
        seeds = range(1 if self._is_large else 6)
        self._jittered = [what_if(cluster, _Jittered(seed)) for seed in seeds]

    def measure(self, variants: Iterable[ReplayConfig]) -> None:
        variants = [*variants, self.today, *self._jittered]
        self._sweep.run(run for one in variants for run in self._runs(one))

    def failures(self) -> dict[ReplayConfig, str]:
        """The error of each variant whose replay failed. Such a variant has no figures."""
        return {
            replace(config, seed=0): result["error"]
            for config, result in self._sweep.results.items()
            if "error" in result and isinstance(config, ReplayConfig)
        }

    def baseline_failure(self) -> str | None:
        """The error, if today's cluster or its scatter could not be replayed."""
        failures = self.failures()
        return next(
            (failures[one] for one in (self.today, *self._jittered) if one in failures), None
        )

    def todays_queue_s(self) -> Any:
        """The average time that all of today's jobs wait for their first start."""
        return self._sweep.results[self.today]["metrics"]["avg_queue_s"]

    def doubts(self, variant: ReplayConfig) -> list[Diagnostic]:
        """The doubts about the profiles that a variant's replay used."""
        assumptions = map(Diagnostic.from_dict, self._sweep.results[variant]["assumptions"])
        return [one for one in assumptions if one.severity == DOUBT]

    def times(self, variant: ReplayConfig) -> JobTimes:
        return JobTimes(*self._mean(variant, "times").tolist())

    def scatter_s(self) -> float:
        """How far today's average wait moves by chance."""
        return float(self._scatter("times")[0])

    def effects(self, variant: ReplayConfig) -> list[GroupEffect]:
        """On every group. Those whose jobs gain the most time in all come first."""
        found = []
        for grouping in self._groupings:
            (wait_s, jct_s), (new_wait_s, new_jct_s) = (
                self._mean(one, grouping.by) for one in (self.today, variant)
            )
            jobs, scatter_s = grouping.sums(self._rows), self._scatter(grouping.by)[0]
            means_s = np.array([wait_s, new_wait_s, new_jct_s - jct_s, scatter_s]) / np.maximum(
                jobs, 1
            )
            found += [
                GroupEffect(grouping.by, name, int(count), *own_s)
                for name, count, own_s in zip(grouping.names, jobs, means_s.T.tolist(), strict=True)
                if count
            ]
        return sorted(found, key=lambda one: one.jobs * one.jct_change_s)

    def _runs(self, variant: ReplayConfig) -> list[ReplayConfig]:
        seeds = 3 if variant.elastic_share and not self._is_large else 1
        return [replace(variant, seed=seed) for seed in range(seeds)]

    def _scatter(self, name: str) -> Floats:
        """Twice the root mean square."""
        moves = [self._mean(one, name) - self._mean(self.today, name) for one in self._jittered]
        scatter: Floats = 2 * np.sqrt(np.mean(np.square(moves), axis=0))
        return scatter

    def _mean(self, variant: ReplayConfig, name: str) -> Floats:
        mean: Floats = np.mean([self._sweep.results[run][name] for run in self._runs(variant)], 0)
        return mean


@contextmanager
def what_ifs(
    trace: Trace,
    rows: Ints,
    today: ClusterSpec,
    policy: PolicyChoice,
    store: RememberingStore,
    execution: Execution | None,
) -> Iterator[WhatIfs]:
    """`rows` are the jobs to compare, which every variant must be able to run."""
    assign_profiles(trace, store, 0, "even", today.gpu_types)  # so that workers find them all
    policies, groupings = (
        {"today": policy, "greedy": PolicyChoice.of("greedy")},
        groupings_of(trace),
    )
    inputs = ReplayInputs(trace, store, policies, rows, groupings)
    with replay_runner(inputs, execution, survives_failures=True) as sweep:
        yield WhatIfs(sweep, rows, groupings, today)


def about_what_ifs(
    trace: Trace, rows: Ints, holds: Holds, held_share: float | None
) -> Iterator[Diagnostic]:
    """The assumptions behind any replay of these rows with a change."""
    yield Diagnostic("compare.separate_changes", ASSUMPTION)
    yield from about_holds(holds, held_share)
    yield from about_time_limits(trace, rows)
