"""One log, replayed on today's cluster and with a change: what is gained, and by whom."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from elastic.clusters.holds import Holds
from elastic.common.diagnostics import ASSUMPTION, DOUBT, Diagnostic
from elastic.compare.runs import digest_of_trace
from elastic.errors import InputError
from elastic.profiles.store import RememberingStore
from elastic.sched import PolicyChoice
from elastic.sched.spec import ClusterSpec
from elastic.sim import replay
from elastic.sim.diagnostics import about_holds, about_time_limits
from elastic.sim.workload import rigid_rows
from elastic.sweep import Execution, Sweep, digest_of
from elastic.tables import Floats, Ints
from elastic.traces import Trace
from elastic.traces.assignment import assign_profiles
from elastic.traces.draws import draws_for
from elastic.traces.groups import Grouping, groupings_of

LARGE_LOG_JOBS = 20_000  # in so many jobs, the draws even out within one seed
NOTICED_S, NOTICED_SHARE = 60.0, 0.05
JITTER = 0.02


@dataclass(frozen=True)
class Variant:
    """A cluster, and what else differs from the log."""

    cluster: ClusterSpec
    edit: Callable[[Trace, ClusterSpec], Trace] | None = None
    """Its `repr` must say all that it does."""
    elastic_share: float = 0.0
    """With any, the policy is `greedy`."""

    def __hash__(self) -> int:
        return hash((self.cluster.pools, repr(self.edit), self.elastic_share))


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


@dataclass(frozen=True)
class _Inputs:
    trace: Trace
    rows: Ints
    store: RememberingStore
    policy: PolicyChoice
    groupings: list[Grouping]

    @cached_property
    def digest(self) -> str | None:
        facts = digest_of_trace(self.trace), self.rows.tolist(), self.store.digest()
        return digest_of([self.policy.kind], self.policy.parameters, facts)


class WhatIfs:
    def __init__(self, sweep: Sweep[tuple[Variant, int]], inputs: _Inputs, today: Variant) -> None:
        self._sweep, self._inputs, self.today = sweep, inputs, today
        self._is_large = len(inputs.rows) >= LARGE_LOG_JOBS
        seeds = range(1 if self._is_large else 6)
        self._jittered = [Variant(today.cluster, _Jittered(seed)) for seed in seeds]

    def measure(self, variants: Iterable[Variant]) -> None:
        variants = [*variants, self.today, *self._jittered]
        self._sweep.run(run for one in variants for run in self._runs(one))

    def failures(self) -> dict[Variant, str]:
        """The error of each variant whose replay failed. Such a variant has no figures."""
        results = self._sweep.results.items()
        return {variant: result["error"] for (variant, _), result in results if "error" in result}

    def baseline_failure(self) -> str | None:
        """The error, if today's cluster or its scatter could not be replayed."""
        failures = self.failures()
        return next(
            (failures[one] for one in (self.today, *self._jittered) if one in failures), None
        )

    def fact(self, variant: Variant, name: str) -> Any:
        """The `avg_queue_s` of all its jobs, or its `doubts`."""
        return self._sweep.results[variant, 0][name]

    def times(self, variant: Variant) -> JobTimes:
        return JobTimes(*self._mean(variant, "times").tolist())

    def scatter_s(self) -> float:
        """How far today's average wait moves by chance."""
        return float(self._scatter("times")[0])

    def effects(self, variant: Variant) -> list[GroupEffect]:
        """On every group. Those whose jobs gain the most time in all come first."""
        found = []
        for grouping in self._inputs.groupings:
            (wait_s, jct_s), (new_wait_s, new_jct_s) = (
                self._mean(one, grouping.by) for one in (self.today, variant)
            )
            jobs, scatter_s = grouping.sums(self._inputs.rows), self._scatter(grouping.by)[0]
            means_s = np.array([wait_s, new_wait_s, new_jct_s - jct_s, scatter_s]) / np.maximum(
                jobs, 1
            )
            found += [
                GroupEffect(grouping.by, name, int(count), *own_s)
                for name, count, own_s in zip(grouping.names, jobs, means_s.T.tolist(), strict=True)
                if count
            ]
        return sorted(found, key=lambda one: one.jobs * one.jct_change_s)

    def _runs(self, variant: Variant) -> list[tuple[Variant, int]]:
        seeds = 3 if variant.elastic_share and not self._is_large else 1
        return [(variant, seed) for seed in range(seeds)]

    def _scatter(self, name: str) -> Floats:
        """Twice the root mean square."""
        moves = [self._mean(one, name) - self._mean(self.today, name) for one in self._jittered]
        scatter: Floats = 2 * np.sqrt(np.mean(np.square(moves), axis=0))
        return scatter

    def _mean(self, variant: Variant, name: str) -> Floats:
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
    inputs = _Inputs(trace, rows, store, policy, groupings_of(trace))
    where = execution or Execution()
    with Sweep(
        _replay_or_error,
        inputs,
        lambda _: inputs.digest,
        [policy.kind],
        where,
        is_lasting=lambda result: "error" not in result,
    ) as sweep:
        yield WhatIfs(sweep, inputs, Variant(today))


def about_what_ifs(
    trace: Trace, rows: Ints, holds: Holds, held_share: float | None
) -> Iterator[Diagnostic]:
    """The assumptions behind any replay of these rows with a change."""
    yield Diagnostic("compare.separate_changes", ASSUMPTION)
    yield from about_holds(holds, held_share)
    yield from about_time_limits(trace, rows)


def _replay_or_error(inputs: _Inputs, run: tuple[Variant, int]) -> dict[str, Any]:
    """One replay's failure must not cost the others."""
    try:
        return _replay(inputs, run)
    except InputError:
        raise
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}".removesuffix(".")}


def _replay(inputs: _Inputs, run: tuple[Variant, int]) -> dict[str, Any]:
    (variant, seed), rows = run, inputs.rows
    trace = variant.edit(inputs.trace, variant.cluster) if variant.edit else inputs.trace
    if (is_rigid := rigid_rows(trace, variant.elastic_share, seed)) is not None:
        # A logged run time has the job's start-up in it, so only an elastic job pays for more.
        delay_s = np.where(is_rigid, 0, trace.amounts("restart_delay"))
        trace = replace(trace, restart_delay=delay_s)
    outcome = replay(
        trace,
        "greedy" if variant.elastic_share else inputs.policy,
        cluster=variant.cluster,
        holds="logged",
        elastic_share=variant.elastic_share,
        profiles=inputs.store,
        seed=seed,
    )
    jobs = outcome.jobs
    wait_s, jct_s = jobs.waited_s[rows], (jobs.finish_time - jobs.submit_time)[rows]
    times = wait_s.mean(), np.percentile(wait_s, 99), jct_s.mean(), jobs.gpu_seconds[rows].sum()
    return {
        "times": np.divide(times, [1, 1, 1, 3600]).tolist(),
        "avg_queue_s": outcome.metrics.avg_queue_s,
        "doubts": [asdict(one) for one in outcome.select(DOUBT)],
    } | {
        one.by: [one.sums(rows, time_s).tolist() for time_s in (wait_s, jct_s)]
        for one in inputs.groupings
    }
