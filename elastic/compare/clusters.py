"""Today's cluster against proposed ones, on one log and under one policy."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

from elastic.clusters.holds import Holds, with_holds
from elastic.clusters.privacy import Aliases
from elastic.clusters.seating import Seating
from elastic.clusters.spec import ClusterSpec
from elastic.common.defaults import MONTH_H, PRICE_PER_GPU_HOUR
from elastic.common.diagnostics import ASSUMED_PRICE, Diagnosed, sentences
from elastic.common.errors import ElasticError, InputError, require_known, require_positive
from elastic.common.files import StrPath
from elastic.common.sweep import Execution
from elastic.common.tables import Floats
from elastic.compare.baseline import BaselineCheck, about_mismatch, check_baseline
from elastic.compare.what_if import GroupEffect, JobTimes, about_what_ifs, what_if, what_ifs
from elastic.profiles.store import DEFAULT_DIRECTORY, RememberingStore
from elastic.sched import Policy, PolicyChoice
from elastic.sched.sim.replaying import cluster_for
from elastic.traces import Trace
from elastic.traces.reader import nothing_to_replay


@dataclass(frozen=True)
class ClusterResult:
    name: str
    gpus: int
    monthly_cost: float
    times: JobTimes
    refused_by_reason: dict[str, int]
    """The jobs that run today, and never could here."""
    groups: list[GroupEffect]
    """Against today. Those that gain the most come first."""


@dataclass(frozen=True)
class ClusterComparison(Diagnosed):
    """Every figure is over the jobs that all the clusters can run."""

    source: str
    jobs: int
    skipped: int
    skipped_by_reason: dict[str, int]
    policy: str
    baseline_check: BaselineCheck
    today: ClusterResult
    scatter_s: float
    """How far today's average wait moves by chance."""
    proposals: list[ClusterResult]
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
) -> ClusterComparison:
    """Replay the jobs as they asked on each cluster. The price is for pools that have none."""
    require_known("--holds", holds, get_args(Holds))
    require_positive("--price", price_per_gpu_hour)
    if not proposed:
        raise InputError("There is no cluster to compare with today's. Give a second --cluster.")
    trace, choice = trace.in_window(), PolicyChoice.of(policy)
    specs = [cluster_for(trace, one, None) for one in (today, *proposed)]
    trace, own = with_holds(trace, holds, specs[0]), Seating.of(trace, specs[0])
    skipped, runs_today = own.skipped_by_reason(trace), own.runs(trace)
    same_jobs = replace(trace, gpus=np.where(runs_today, trace.gpus, 0))
    seatings = [Seating.of(same_jobs, spec) for spec in specs]
    warnings = [w for one, spec in zip(seatings, specs, strict=True) for w in one.warnings(spec)]
    if not (rows := np.flatnonzero(np.all([one.runs(same_jobs) for one in seatings], 0))).size:
        refused = {why: int(r.sum()) for one in seatings for why, r in one.left_out.items()}
        raise nothing_to_replay(trace, skipped=skipped | refused, fix=" ".join(sentences(warnings)))
    variants = [what_if(specs[0]), *(what_if(spec, _Retimed(specs[0])) for spec in specs[1:])]
    with what_ifs(same_jobs, rows, specs[0], choice, RememberingStore(profiles), execution) as made:
        made.measure(variants)
    if errors := list(made.failures().values()):
        raise ElasticError(f"A replay under {choice.name} failed: {errors[0]}.")
    price = price_per_gpu_hour or PRICE_PER_GPU_HOUR
    results = [
        ClusterResult(
            name,
            spec.gpus,
            MONTH_H * sum(p.gpus * (price if p.price is None else p.price) for p in spec.pools),
            made.times(variant),
            {why: int(refused.sum()) for why, refused in seating.left_out.items()},
            made.effects(variant) if variant.edit else [],
        )
        for name, spec, variant, seating in zip(
            _names([today, *proposed]), specs, variants, seatings, strict=True
        )
    ]
    simulated_s = made.todays_queue_s()
    check = check_baseline(trace, np.flatnonzero(runs_today), specs[0], simulated_s)
    notes = [*about_mismatch(check, choice.name), *trace.diagnostics, *dict.fromkeys(warnings)]
    notes += about_what_ifs(trace, rows, holds, check.held_share)
    if price_per_gpu_hour is None and any(p.price is None for spec in specs for p in spec.pools):
        notes.append(ASSUMED_PRICE)
    return ClusterComparison(
        source=trace.source,
        jobs=len(trace),
        skipped=int((~runs_today).sum()),
        skipped_by_reason=skipped,
        policy=choice.name,
        baseline_check=check,
        today=results[0],
        scatter_s=made.scatter_s(),
        proposals=results[1:],
        diagnostics=notes,
        aliases=Aliases(trace, specs),
    )


def _names(clusters: Sequence[StrPath | ClusterSpec]) -> list[str]:
    names = [
        (f"proposal {at}" if at else "today") if isinstance(one, ClusterSpec) else str(one)
        for at, one in enumerate(clusters)
    ]
    short = [Path(name).name for name in names]
    return short if len(set(short)) == len(short) else names


@dataclass(frozen=True)
class _Retimed:
    """A logged run time is from today's pool, so it changes where that pool's speed does."""

    today: ClusterSpec

    def __call__(self, trace: Trace, proposed: ClusterSpec) -> Trace:
        ratios = _logged_speeds(trace, self.today) / _logged_speeds(trace, proposed)
        limit_s = None if trace.time_limit is None else trace.time_limit * ratios
        return replace(trace, duration=trace.duration * ratios, time_limit=limit_s)


def _logged_speeds(trace: Trace, spec: ClusterSpec) -> Floats:
    """At which a replay takes each job's duration to have been logged."""
    seating = Seating.of(trace, spec)
    speeds = [
        spec.pools[seat.pools[0]].speed if seat.is_named and seat.pools else 1.0
        for seat in seating.seats
    ]
    by_row: Floats = np.array(speeds)[seating.of_row]
    return by_row
