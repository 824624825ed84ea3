"""One log, replayed on today's cluster and on a changed one: what is gained, and by whom."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

from elastic.clusters.differences import differences
from elastic.clusters.eligibility import PoolEligibility
from elastic.clusters.history import Holds, with_holds
from elastic.clusters.privacy import Aliases
from elastic.clusters.spec import ClusterSpec
from elastic.common.defaults import PRICE_PER_GPU_HOUR
from elastic.common.diagnostics import ASSUMPTION, DOUBT, Diagnosed, Diagnostic
from elastic.common.errors import ElasticError, InputError, require_known, require_positive
from elastic.common.files import StrPath
from elastic.common.money import DOLLARS, assumed_price, require_currency
from elastic.common.sweep import Execution
from elastic.common.tables import Floats, Ints
from elastic.compare.baseline import BaselineCheck, about_mismatch, check_baseline
from elastic.compare.runner import LARGE_LOG_JOBS, ReplayInputs, only_rows, replay_runner
from elastic.profiles.store import DEFAULT_DIRECTORY, CachingStore
from elastic.sched import Policy, PolicyChoice
from elastic.sched.sim.config import ReplayConfig
from elastic.sched.sim.diagnostics import about_holds, about_time_limits
from elastic.sched.sim.replaying import cluster_for
from elastic.traces import Trace
from elastic.traces.assignment import assign_profiles, uniform_per_job
from elastic.traces.reader import nothing_to_replay
from elastic.traces.trace import groupings_of

NOTICED_S, NOTICED_SHARE = 60.0, 0.05  # the least change in a wait that anyone would notice
JITTER = 0.02  # the most by which a run time is changed, to measure the scatter


@dataclass(frozen=True)
class JobTimes:
    """Figures over the jobs that are compared. A wait is all the time that a job holds no GPU."""

    avg_wait_s: float
    p99_wait_s: float
    avg_jct_s: float
    gpu_hours: float


@dataclass(frozen=True)
class GroupEffect:
    """What a change does to one group of jobs, such as an account's."""

    by: str
    """The kind of group: `account`, `user`, `partition`, `gpu_type`, `qos` or `size`."""
    name: str
    jobs: int
    today_wait_s: float
    avg_wait_s: float
    """The group's average wait with the change."""
    jct_change_s: float
    """How much later its average job finishes. Below 0 is sooner."""
    scatter_s: float
    """How far its average wait moves by chance."""

    @property
    def is_noticed(self) -> bool:
        """Whether the group would notice the change."""
        return is_noticed(self.jct_change_s, self.today_wait_s, self.scatter_s)


def is_noticed(change_s: float, today_wait_s: float, scatter_s: float = 0.0) -> bool:
    """Whether a change, either way, is large beside today's wait and is more than chance."""
    return abs(change_s) > max(NOTICED_S, NOTICED_SHARE * today_wait_s, scatter_s)


def winners_and_losers(
    effects: Sequence[GroupEffect], check: BaselineCheck
) -> tuple[list[GroupEffect], list[GroupEffect]]:
    """The groups that notice a gain, and those that notice a loss, each with the largest first.

    One whose waits today's replay misses is neither.
    """
    noticed = [one for one in effects if one.is_noticed and not check.misses(one.by, one.name)]
    winners = [one for one in noticed if one.jct_change_s < 0]
    return winners, [one for one in reversed(noticed) if one.jct_change_s > 0]


def what_if(
    cluster: ClusterSpec,
    edit: Callable[[Trace, ClusterSpec], Trace] | None = None,
    elastic_share: float = 0.0,
) -> ReplayConfig:
    """A replay of the log on this cluster, with an `edit` to its jobs if one is given.

    The policy is today's, unless some share of the jobs is to be elastic. Then it is
    `slurm-elastic`.
    """
    config = ReplayConfig(cluster=cluster, edit=edit, holds="logged", delays_rigid_jobs=False)
    policy = "slurm-elastic" if elastic_share else "today"
    return replace(config, policy=policy, elastic_share=elastic_share)


@dataclass(frozen=True)
class _JitterRunTimes:
    """An edit that means nothing, but still moves the waits, since scheduling is chaotic."""

    seed: int

    def __call__(self, trace: Trace, _: ClusterSpec) -> Trace:
        ratios = 1 + JITTER * (2 * uniform_per_job(trace, self.seed, "jitter") - 1)
        return replace(trace, duration=trace.duration * ratios, samples=trace.samples * ratios)


class WhatIfs:
    """Makes the replays that `what_if` describes, and sets each against today's cluster.

    Call `measure` inside `with what_ifs.sweep:`.

    Args:
        trace: The log.
        rows: The jobs to compare, which every replay must be able to run.
        cluster: Today's cluster.
        policy: Today's policy.
        profiles: The folder of profiles.
        execution: Where the replays are made.
        target_rows: The jobs of whose waits `target_wait_s` speaks, if it will be asked.
    """

    def __init__(
        self,
        trace: Trace,
        rows: Ints,
        cluster: ClusterSpec,
        policy: PolicyChoice,
        profiles: StrPath,
        execution: Execution | None,
        target_rows: Ints | None = None,
    ) -> None:
        store = CachingStore(profiles)
        assign_profiles(trace, store, 0, "even", cluster.gpu_types)  # so that workers find them all
        rows = rows[~trace.is_earlier_run()[rows]]
        self._rows, self._groupings = rows, groupings_of(trace)
        policies = {"today": policy, "slurm-elastic": PolicyChoice.of("slurm-elastic")}
        inputs = ReplayInputs(trace, store, policies, rows, self._groupings, target_rows)
        self.sweep = replay_runner(inputs, execution, survives_failures=True)
        self.today = what_if(cluster)
        self.is_large = len(rows) >= LARGE_LOG_JOBS
        seeds = range(1 if self.is_large else 6)
        self._jittered = [what_if(cluster, _JitterRunTimes(seed)) for seed in seeds]

    def measure(self, configs: Iterable[ReplayConfig]) -> None:
        """Make these replays, and those of today's cluster if they have not been made."""
        configs = [*configs, self.today, *self._jittered]
        self.sweep.run(run for config in configs for run in self._by_seed(config))

    def failures(self) -> dict[ReplayConfig, str]:
        """The error of each replay that failed. Such a replay has no figures."""
        return {
            replace(config, seed=0): result["error"]
            for config, result in self.sweep.results.items()
            if "error" in result and isinstance(config, ReplayConfig)
        }

    def baseline_failure(self) -> str | None:
        """The error, if today's cluster or its scatter could not be replayed."""
        errors = map(self.failures().get, (self.today, *self._jittered))
        return next(filter(None, errors), None)

    def todays_result(self) -> Any:
        """The runner's result for today's cluster."""
        return self.sweep.results[self.today]

    def doubts(self, config: ReplayConfig) -> list[Diagnostic]:
        """The doubts about the profiles that a replay used."""
        assumptions = map(Diagnostic.from_dict, self.sweep.results[config]["assumptions"])
        return [one for one in assumptions if one.severity == DOUBT]

    def times(self, config: ReplayConfig) -> JobTimes:
        """A replay's figures over all the jobs that are compared."""
        return JobTimes(*self._mean(config, "times").tolist())

    def target_wait_s(self, config: ReplayConfig, figure: str) -> float:
        """A replay's `avg_wait_s`, or a percentile such as `p90_wait_s`, over the target's jobs."""
        result = self.sweep.results[config]
        if "error" in result:
            raise ElasticError(result["error"])
        name = figure.removesuffix("_wait_s")
        return float(
            result[figure] if name == "avg" else result["wait_percentiles_s"][int(name[1:])]
        )

    def scatter_s(self) -> float:
        """How far today's average wait moves by chance."""
        return float(self._scatter("times")[0])

    def effects(self, config: ReplayConfig) -> list[GroupEffect]:
        """What a replay does to every group. Those whose jobs gain the most in all come first."""
        effects = []
        for grouping in self._groupings:
            today_wait_s, today_jct_s = self._mean(self.today, grouping.by)
            wait_s, jct_s = self._mean(config, grouping.by)
            scatter_s, counts = self._scatter(grouping.by)[0], grouping.sums(self._rows)
            sums_s = np.array([today_wait_s, wait_s, jct_s - today_jct_s, scatter_s])
            for at in np.flatnonzero(counts):
                name, means_s = grouping.names[at], (sums_s[:, at] / counts[at]).tolist()
                effects.append(GroupEffect(grouping.by, name, int(counts[at]), *means_s))
        return sorted(effects, key=lambda one: one.jobs * one.jct_change_s)

    def _by_seed(self, config: ReplayConfig) -> list[ReplayConfig]:
        seeds = 3 if config.elastic_share and not self.is_large else 1
        return [replace(config, seed=seed) for seed in range(seeds)]

    def _mean(self, config: ReplayConfig, key: str) -> Floats:
        """One entry of a replay's result, as the mean over its seeds."""
        mean: Floats = np.mean([self.sweep.results[run][key] for run in self._by_seed(config)], 0)
        return mean

    def _scatter(self, key: str) -> Floats:
        """Twice the root mean square of how far jitter moves one entry of today's result."""
        moves = [self._mean(one, key) - self._mean(self.today, key) for one in self._jittered]
        scatter: Floats = 2 * np.sqrt(np.mean(np.square(moves), axis=0))
        return scatter


def about_what_ifs(
    trace: Trace, rows: Ints, holds: Holds, held_share: float | None
) -> Iterator[Diagnostic]:
    """The assumptions behind any replay of these rows with a change."""
    yield Diagnostic("compare.separate_changes", ASSUMPTION)
    yield from about_holds(holds, held_share)
    yield from about_time_limits(trace, rows)


@dataclass(frozen=True)
class ClusterResult:
    """How one cluster of a `ClusterComparison` does."""

    name: str
    gpus: int
    monthly_cost: float
    times: JobTimes
    refused_by_reason: dict[str, int]
    """How many of the jobs that run today never could here, by the reason."""
    groups: list[GroupEffect]
    """What it does to each group, against today. Those that gain the most come first."""
    differences: list[str]
    """How its file differs from today's, in words."""


@dataclass(frozen=True)
class ClusterComparison(Diagnosed):
    """What `compare_clusters` found. Every figure is over the jobs that all clusters can run."""

    source: str
    """Where the log came from."""
    jobs: int
    """All of the log's jobs, including those that were `skipped` on today's cluster."""
    skipped: int
    skipped_by_reason: dict[str, int]
    policy: str
    baseline_check: BaselineCheck
    today: ClusterResult
    scatter_s: float
    """How far today's average wait moves by chance."""
    proposals: list[ClusterResult]
    currency: str
    aliases: Aliases = field(compare=False, repr=False)
    """What a page shows in place of users' names."""

    def summary(self) -> dict[str, Any]:
        """What `elastic compare --json` prints, given two cluster files."""
        return self._summary("assumptions", "warnings", omit=["aliases"])


def compare_clusters(
    trace: Trace,
    today: StrPath | ClusterSpec,
    *proposed: StrPath | ClusterSpec,
    policy: str | type[Policy] | PolicyChoice = "slurm",
    holds: Holds = "logged",
    price_per_gpu_hour: float | None = None,
    profiles: StrPath = DEFAULT_DIRECTORY,
    execution: Execution | None = None,
    currency: str = DOLLARS,
) -> ClusterComparison:
    """Replay a log's jobs, as they asked, on today's cluster and on each proposed one.

    Args:
        trace: The log.
        today: The cluster file or `ClusterSpec` of the cluster that the log came from.
        proposed: One or more clusters to set against it.
        policy: The policy of all the replays.
        holds: Until when each job may not run: `logged`, `inferred` or `none`.
        price_per_gpu_hour: The price for pools that have none. By default 2 is assumed.
        profiles: The folder of profiles.
        execution: Where the replays are made, and whether they are kept.
        currency: That of the prices, as a code such as `EUR`.

    Returns:
        Each cluster's waits and cost, and which groups of jobs gain or lose by it.

    Raises:
        InputError: An argument or a file is wrong, or no job can run on every cluster.
        ElasticError: A replay failed.
    """
    require_known("--holds", holds, get_args(Holds))
    require_positive("--price", price_per_gpu_hour)
    require_currency(currency)
    if not proposed:
        raise InputError("There is no cluster to compare with today's. Give a second --cluster.")
    trace, choice = trace.in_window(), PolicyChoice.of(policy)
    specs = [cluster_for(trace, one, None) for one in (today, *proposed)]
    trace, on_today = with_holds(trace, holds, specs[0]), PoolEligibility.of(trace, specs[0])
    todays_rows, skipped = np.flatnonzero(on_today.runs(trace)), on_today.skipped_by_reason(trace)

    same_jobs = only_rows(trace, todays_rows)
    on_each = [PoolEligibility.of(same_jobs, spec) for spec in specs]
    warnings = [w for one, spec in zip(on_each, specs, strict=True) for w in one.warnings(spec)]
    rows = np.flatnonzero(np.all([one.runs(same_jobs) for one in on_each], axis=0))
    if not rows.size:
        for one in on_each:
            skipped |= one.refused_by_reason()
        raise nothing_to_replay(trace, skipped=skipped, fix=" ".join(map(str, warnings)))

    what_ifs = WhatIfs(same_jobs, rows, specs[0], choice, profiles, execution)
    configs = [what_ifs.today, *(what_if(spec, _RescaleRunTimes(specs[0])) for spec in specs[1:])]
    with what_ifs.sweep:
        what_ifs.measure(configs)
    if errors := list(what_ifs.failures().values()):
        raise ElasticError(f"A replay under {choice.name} failed: {errors[0]}.")

    price, results = price_per_gpu_hour or PRICE_PER_GPU_HOUR, []
    for at, name in enumerate(_names([today, *proposed])):
        cost = sum(pool.monthly_cost(pool.gpus, price) for pool in specs[at].pools)
        times, refused = what_ifs.times(configs[at]), on_each[at].refused_by_reason()
        groups = what_ifs.effects(configs[at]) if at > 0 else []
        changed = list(differences(specs[0], specs[at]))
        results.append(ClusterResult(name, specs[at].gpus, cost, times, refused, groups, changed))
    check = check_baseline(trace, todays_rows, specs[0], what_ifs.todays_result())
    notes = [*about_mismatch(check, choice.name), *trace.diagnostics, *dict.fromkeys(warnings)]
    notes += about_what_ifs(trace, rows, holds, check.held_share)
    if price_per_gpu_hour is None and any(p.price is None for spec in specs for p in spec.pools):
        notes.append(assumed_price(currency))
    return ClusterComparison(
        source=trace.source,
        jobs=len(trace),
        skipped=len(trace) - len(todays_rows),
        skipped_by_reason=skipped,
        policy=choice.name,
        baseline_check=check,
        today=results[0],
        scatter_s=what_ifs.scatter_s(),
        proposals=results[1:],
        currency=currency,
        diagnostics=notes,
        aliases=Aliases(trace, specs),
    )


def _names(clusters: Sequence[StrPath | ClusterSpec]) -> list[str]:
    """A name for each cluster: its file's, with the folders only if those tell them apart."""
    names = ["today", *(f"proposal {at}" for at in range(1, len(clusters)))]
    for at, cluster in enumerate(clusters):
        if not isinstance(cluster, ClusterSpec):
            names[at] = str(cluster)
    short = [Path(name).name for name in names]
    return short if len(set(short)) == len(short) else names


@dataclass(frozen=True)
class _RescaleRunTimes:
    """An edit for a pool whose speed changes, since its jobs' run times were logged at today's."""

    today: ClusterSpec

    def __call__(self, trace: Trace, proposed: ClusterSpec) -> Trace:
        ratios = _logged_speeds(trace, self.today) / _logged_speeds(trace, proposed)
        limit_s = None if trace.time_limit is None else trace.time_limit * ratios
        return replace(trace, duration=trace.duration * ratios, time_limit=limit_s)


def _logged_speeds(trace: Trace, spec: ClusterSpec) -> Floats:
    """The speed at which a replay on this cluster takes each job's run time to have been logged."""
    eligibility = PoolEligibility.of(trace, spec)
    speeds = [
        spec.pools[one.pools[0]].speed if one.is_named and one.pools else 1.0
        for one in eligibility.job_classes
    ]
    return np.take(speeds, eligibility.of_row)
