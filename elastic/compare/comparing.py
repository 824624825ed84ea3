"""Comparing policies on one log."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from elastic.clusters.describing import check_size
from elastic.clusters.eligibility import PoolEligibility
from elastic.clusters.history import Holds, with_holds
from elastic.clusters.privacy import Aliases
from elastic.clusters.spec import ClusterSpec
from elastic.common.defaults import PRICE_PER_GPU_HOUR
from elastic.common.diagnostics import (
    ANY_WARNING,
    ASSUMPTION,
    CRITICAL,
    NOTICE,
    Diagnostic,
    merged,
)
from elastic.common.errors import InputError, require_positive, suggest
from elastic.common.files import StrPath
from elastic.common.money import DOLLARS, assumed_price, require_currency
from elastic.common.plugins import with_distinct_names
from elastic.common.sweep import Execution
from elastic.common.tables import Ints
from elastic.compare.baseline import (
    BaselineCheck,
    TodaysCluster,
    about_mismatch,
    check_baseline,
    todays_cluster,
)
from elastic.compare.comparison import Comparison, Scenario, scenarios_from
from elastic.compare.grid import ReplayGrid
from elastic.compare.runner import LARGE_LOG_JOBS, ReplayInputs, only_rows, replay_runner
from elastic.compare.search import CapacitySearch
from elastic.profiles.measurements import MAX_GPUS
from elastic.profiles.profile import profile_doubts
from elastic.profiles.store import DEFAULT_DIRECTORY, CachingStore
from elastic.sched import Policy, PolicyChoice, Timeline
from elastic.sched.sim.config import ReplayConfig, names_of
from elastic.sched.sim.diagnostics import about_holds, about_lost_work
from elastic.sched.sim.inspection import logged_wait_s
from elastic.sched.sim.workload import USUAL_RESTART_S
from elastic.sched.state import Admission
from elastic.traces import Trace
from elastic.traces.assignment import Assignment, ElasticJobs, assign_profiles, of_accounts
from elastic.traces.reader import nothing_to_replay

_TARGETS = ("avg_jct_s", "p50_jct_s", "p99_jct_s", "avg_wait_s", "p99_wait_s")
_ELASTIC_SHARES = (0.5, 1.0, 0.2)
_OTHER_SIZES = (0.75, 1.25)  # times today's
_COARSE_SHARE = 0.04  # of today's size
_MAX_REPLAYS = 100_000


def compare(
    trace: Trace,
    policies: Sequence[str | type[Policy] | PolicyChoice] = ("greedy", "slurm-elastic"),
    *,
    baseline: str | type[Policy] | PolicyChoice = "slurm",
    gpus: int | Sequence[int] | None = None,
    gpus_per_node: int | None = None,
    seeds: int | None = None,
    elastic_shares: Sequence[float] | None = None,
    mixes: Sequence[str] = ("even", "best", "worst"),
    restart_delays_s: Sequence[float | None] = (None, 300.0),
    interval_s: float = 0.0,
    admission: Admission = "queue",
    target: str = "avg_jct_s",
    target_s: float | None = None,
    search: bool = True,
    price_per_gpu_hour: float | None = None,
    profiles: StrPath = DEFAULT_DIRECTORY,
    execution: Execution | None = None,
    cluster: StrPath | ClusterSpec | None = None,
    holds: Holds = "logged",
    pausable: bool = False,
    elastic_jobs: ElasticJobs = "likely",
    currency: str = DOLLARS,
    elastic_accounts: Sequence[str] = (),
) -> Comparison:
    """Replay a log under each policy, and find the smallest cluster on which each meets a target.

    The first elastic share, mix and restart delay make the central scenario. If the baseline does
    not wait as the log's jobs did, no search is made.

    Args:
        trace: The log.
        policies: Each a name such as `greedy:headroom=0`, a `Policy` class or a `PolicyChoice`.
        baseline: The policy that stands for today.
        gpus: The size of today's cluster, and then any other sizes to try.
        gpus_per_node: The GPUs of each node, where there is no `cluster`.
        seeds: How many random draws to average. By default 3, or 1 from 20,000 jobs.
        elastic_shares: The shares of the suitable jobs that can be resized. By default they are
            0.5, 1 and 0.2, or 1 with `elastic_accounts`.
        mixes: Which profiles are drawn for jobs that name none.
        restart_delays_s: What a new placement costs. None is what a profile measured, or else 30 s.
        interval_s: The time between a policy's rounds. With 0, each event brings one.
        admission: `queue`, or `drop` to turn away each job that gets no GPU at once.
        target: The metric that a smaller cluster must keep: `avg_jct_s`, `p50_jct_s`, `p99_jct_s`,
            `avg_wait_s` or `p99_wait_s`.
        target_s: That metric's limit. By default it is what the baseline reaches today.
        search: Whether to look for each policy's smallest cluster.
        price_per_gpu_hour: The price behind every cost. By default 2 is assumed.
        profiles: The folder of profiles.
        execution: Where the replays are made, and whether they are kept.
        cluster: Today's cluster file or `ClusterSpec`. By default it is inferred from the log.
        holds: Until when each job may not run: `logged`, `inferred` or `none`.
        pausable: Whether jobs that are not elastic may still be paused and moved.
        elastic_jobs: Which jobs are suitable for resizing: the `likely` ones, or `all`.
        currency: That of the price, as a code such as `EUR`.
        elastic_accounts: The only accounts whose jobs may be elastic, to see what one team gains.

    Returns:
        Every result, each policy's changes against the baseline, and its smallest cluster.

    Raises:
        InputError: An argument or a file is wrong, or no job of the log can be replayed.
        PolicyError: A policy asked for something impossible.
    """
    asked_sizes = [gpus] if isinstance(gpus, int) else list(gpus or ())
    base = ReplayConfig(interval_s=interval_s, admission=admission, elastic_jobs=elastic_jobs)
    base = replace(base, elastic_accounts=names_of(elastic_accounts))
    if elastic_shares is None:
        elastic_shares = (1.0,) if elastic_accounts else _ELASTIC_SHARES
    _check_settings(base, asked_sizes, elastic_shares, mixes, restart_delays_s, holds)
    _check_options(seeds, target, target_s, price_per_gpu_hour)
    require_currency(currency)
    check_size(None, gpus_per_node)
    chosen = _policies_by_name(baseline, policies)
    names, price = list(chosen), price_per_gpu_hour or PRICE_PER_GPU_HOUR

    trace, store = trace.in_window(), CachingStore(profiles)
    if elastic_accounts:
        of_accounts(trace, base.elastic_accounts)  # which refuses a wrong name before any work
    today_gpus = asked_sizes[0] if asked_sizes else None
    today = todays_cluster(trace, cluster, today_gpus, gpus_per_node, store, mixes[0])
    log, spec = _prepare_log(trace, today, store, mixes[0], holds), today.spec

    sizes = _sizes_to_try(asked_sizes or [spec.gpus], log, spec.gpus_per_node, search)
    scenarios, cautious = _scenarios(log, elastic_shares, mixes, restart_delays_s)
    seeds = seeds or (1 if log.is_large else 3)
    if len(names) * (len(scenarios) + len(sizes)) * seeds > _MAX_REPLAYS:
        raise InputError(f"That is over the limit of {_MAX_REPLAYS:,} replays. Lower --seeds.")
    doubts = _load_profiles(log.trace, store, spec, scenarios, seeds)

    # Every size replays the same jobs, or a cluster would gain by not fitting the largest.
    inputs = ReplayInputs(only_rows(log.trace, log.rows), store, chosen)
    base = replace(base, gpus_per_node=spec.gpus_per_node, holds="logged", pausable=pausable)
    base = replace(base, cluster=None if today.basis == "uniform" else spec)
    with replay_runner(inputs, execution) as sweep:
        grid = ReplayGrid(sweep, inputs, base, spec.gpus, scenarios, seeds, log.assignment, price)
        check = check_baseline(log.trace, log.rows, spec, _measure_today(grid, cautious))
        if check.matches is False:
            undelayed = check_baseline(log.trace, log.rows, spec, grid.run_with_no_delay())
            if undelayed.matches:
                check = replace(check, cause=str(Diagnostic("compare.delay_misleads", CRITICAL)))
        grid.rank(target)
        if check.matches is False:
            search, sizes = False, [size for size in sizes if size in (spec.gpus, *asked_sizes)]
        grid.plan(grid.cells(scenarios, sizes))
        sweep.plan(grid.rigid_runs().values())
        grid.measure(grid.cells(scenarios=[], sizes=sizes))
        capacity = CapacitySearch(grid, target, target_s, log.min_gpus, _step_gpus(log, spec))
        smallest = capacity.run(cautious) if search else []
        grid.measure(grid.cells(scenarios))
        relaxed, gain_split = grid.relaxed_changes(), grid.gain_split()

    notes = list(_diagnostics(log, grid, check, asked_sizes, holds))
    if price_per_gpu_hour is None:
        notes.append(assumed_price(currency))
    main_runs = {name: grid.main_run(name) for name in names}
    return Comparison(
        source=trace.source,
        jobs=len(trace),
        skipped=len(trace) - len(log.rows),
        skipped_by_reason=log.skipped_by_reason,
        baseline=names[0],
        policies=names,
        ranking=grid.ranking,
        gpus=spec.gpus,
        is_size_assumed=today.is_size_assumed,
        told_lengths=[name for name, policy in chosen.items() if policy.kind.knows_lengths],
        sizes=sizes,
        gpus_per_node=spec.gpus_per_node,
        seeds=seeds,
        price_per_gpu_hour=price,
        currency=currency,
        target=target,
        scenarios=scenarios,
        cautious=cautious,
        changes={name: grid.changes(name) for name in names[1:]},
        gain_split=gain_split,
        relaxed_changes=relaxed,
        smallest=smallest,
        results=sorted(
            grid.results.values(),
            key=lambda one: (names.index(one.policy), scenarios.index(one.scenario), one.gpus),
        ),
        logged_wait_s=logged_wait_s(trace, log.rows),
        diagnostics=list(dict.fromkeys(notes + doubts)),
        # A journal may have its runs from the same jobs on other dates.
        timelines={
            name: Timeline(**run["timeline"] | {"epoch_s": trace.epoch_s})
            for name, run in main_runs.items()
        },
        jct_quantiles_s={name: run["jct_quantiles_s"] for name, run in main_runs.items()},
        baseline_check=check,
        cluster=today.summary(trace),
        holds=holds,
        pausable=pausable,
        elastic_accounts=list(base.elastic_accounts),
        elastic_gpu_hours_share=main_runs[names[1]]["elastic_gpu_hours_share"],
        aliases=Aliases(trace, [spec]),
    )


def _check_settings(
    base: ReplayConfig,
    sizes: Sequence[int],
    shares: Sequence[float],
    mixes: Sequence[str],
    delays_s: Sequence[float | None],
    holds: Holds,
) -> None:
    """Refuse, before any work, a value that some replay would. A config checks itself."""
    if not (shares and mixes and delays_s):
        raise InputError("--elastic-share, --mix and --restart-delay each need a value.")
    for size, share, delay_s in product(sizes or [1], shares, delays_s):
        replace(base, gpus=size, elastic_share=share, restart_delay_s=delay_s, holds=holds)


def _check_options(
    seeds: int | None, target: str, target_s: float | None, price: float | None
) -> None:
    if seeds is not None and seeds < 1:
        raise InputError(f"--seeds is how many to run, and must be at least 1, not {seeds}.")
    if target not in _TARGETS:
        known = suggest(target, (name.removesuffix("_s") for name in _TARGETS))
        raise InputError(f"--target {target.removesuffix('_s')} is unknown. {known}")
    if target_s is not None and not 0 <= target_s < math.inf:
        raise InputError(f"--target needs a time of 0 or more, not {target_s:g}.")
    require_positive("--price", price)


def _policies_by_name(
    baseline: str | type[Policy] | PolicyChoice, others: Sequence[str | type[Policy] | PolicyChoice]
) -> dict[str, PolicyChoice]:
    """The distinct policies under distinct names, with the baseline first."""
    choices = map(PolicyChoice.of, [baseline, *([others] if isinstance(others, str) else others)])
    chosen = with_distinct_names((choice.name, choice) for choice in choices)
    if len(chosen) < 2:
        name = next(iter(chosen))
        raise InputError(f"--policies has nothing to compare with {name}. Name another.")
    return chosen


class _Log(NamedTuple):
    """A log, as it is to be replayed on today's cluster."""

    trace: Trace
    """The jobs, with their holds."""
    rows: Ints
    """The rows that the cluster can run."""
    skipped_by_reason: dict[str, int]
    min_gpus: int
    """The smallest cluster that holds every one of those jobs."""
    assignment: Assignment
    diagnostics: list[Diagnostic]

    @property
    def is_large(self) -> bool:
        """Whether its replays are so slow that fewer are made."""
        return len(self.rows) >= LARGE_LOG_JOBS


def _prepare_log(
    trace: Trace, today: TodaysCluster, store: CachingStore, mix: str, holds: Holds
) -> _Log:
    """Give the jobs their profiles and their holds, and find which of them can run today."""
    spec = today.spec
    assignment = assign_profiles(trace, store, 0, mix, spec.gpu_types)
    trace, eligibility = with_holds(trace, holds, spec), PoolEligibility.of(trace, spec)
    is_replayed, skipped = eligibility.runs(trace), eligibility.skipped_by_reason(trace)
    warnings = list(eligibility.warnings(spec))
    if not is_replayed.any():
        raise nothing_to_replay(trace, skipped=skipped, fix=" ".join(map(str, warnings)))
    floors = eligibility.floors(trace, spec)
    min_gpus = min(spec.gpus, spec.resized(max(floors), floors).gpus)
    # The replays give the assumptions about the trace and its profiles.
    notes = today.diagnostics + trace.select(*ANY_WARNING) + assignment.select(*ANY_WARNING)
    notes += [*warnings, *about_lost_work(trace, is_replayed)]
    return _Log(trace, np.flatnonzero(is_replayed), skipped, min_gpus, assignment, notes)


def _sizes_to_try(asked: list[int], log: _Log, gpus_per_node: int, search: bool) -> list[int]:
    """The sizes on which to replay every policy. A search starts with one or two beside today's."""
    if len(asked) == 1 and search:
        nodes, shares = asked[0] / gpus_per_node, _OTHER_SIZES[: 1 if log.is_large else 2]
        asked = asked + [round(share * nodes) * gpus_per_node for share in shares]
    return sorted({size for size in asked if log.min_gpus <= size <= MAX_GPUS})


def _step_gpus(log: _Log, spec: ClusterSpec) -> int:
    """How finely the smallest cluster is sought: to a node, or less finely in a large log."""
    nodes = round(_COARSE_SHARE * spec.gpus / spec.gpus_per_node) if log.is_large else 1
    return max(1, nodes) * spec.gpus_per_node


def _scenarios(
    log: _Log,
    shares: Sequence[float],
    mixes: Sequence[str],
    delays_s: Sequence[float | None],
) -> tuple[list[Scenario], list[Scenario]]:
    """All scenarios and the cautious ones, less any that could not differ for these profiles."""
    if not any(profile.restart for profile in log.assignment.profiles):
        delays_s = [USUAL_RESTART_S if delay_s is None else delay_s for delay_s in delays_s]
    mixes = mixes if log.assignment.is_drawn else mixes[:1]
    return scenarios_from(shares, mixes, delays_s, is_brief=log.is_large)


def _load_profiles(
    trace: Trace, store: CachingStore, spec: ClusterSpec, scenarios: list[Scenario], seeds: int
) -> list[Diagnostic]:
    """Load every profile that a worker will need into the store, and give the doubts about them."""
    draws = product(dict.fromkeys(one.mix for one in scenarios), range(seeds))
    assignments = (assign_profiles(trace, store, seed, mix, spec.gpu_types) for mix, seed in draws)
    return profile_doubts(profile for one in assignments for profile in one.in_use())


def _measure_today(grid: ReplayGrid, cautious: list[Scenario]) -> Any:
    """Replay today's cluster in the scenarios that set targets, and give the baseline's result."""
    central = grid.scenarios[0]
    grid.plan(grid.cells(grid.scenarios))
    grid.measure(grid.cells([one for one in grid.scenarios if one in (central, *cautious)]))
    return grid.main_run(grid.baseline)


def _diagnostics(
    log: _Log, grid: ReplayGrid, check: BaselineCheck, asked_sizes: list[int], holds: Holds
) -> Iterator[Diagnostic]:
    """The comparison's warnings, and then what it and its replays take for granted."""
    yield from about_mismatch(check, grid.baseline)
    yield from log.diagnostics
    if small := [f"{size:,}" for size in asked_sizes if size < log.min_gpus]:
        yield Diagnostic("compare.size_not_tried", NOTICE, sizes=small, largest=log.min_gpus)
    if not log.assignment.is_drawn:
        yield Diagnostic("compare.one_mix", ASSUMPTION)
    yield from about_holds(holds, check.held_share)
    by_policy = {}
    for name in grid.inputs.policies:
        own = map(Diagnostic.from_dict, grid.main_run(name)["assumptions"])
        # A replay takes inferred holds for logged ones, so its own note on them is left out.
        by_policy[name] = [one for one in own if one.code != "sim.holds"]
    yield from merged(by_policy)
    yield Diagnostic("compare.same_jobs", ASSUMPTION, is_uniform=grid.base.cluster is None)
