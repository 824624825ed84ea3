"""Comparing policies on one log."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from elastic.clusters.describing import check_size, dated
from elastic.clusters.holds import Holds, with_holds
from elastic.clusters.privacy import Aliases
from elastic.clusters.seating import Seating
from elastic.clusters.spec import ClusterSpec
from elastic.clusters.writer import summary_of
from elastic.common.defaults import PRICE_PER_GPU_HOUR
from elastic.common.diagnostics import (
    ANY_WARNING,
    ASSUMED_PRICE,
    ASSUMPTION,
    NOTICE,
    Diagnostic,
    merged,
    sentences,
)
from elastic.common.errors import InputError, require_positive, suggest
from elastic.common.files import StrPath
from elastic.common.plugins import with_distinct_names
from elastic.common.sweep import Execution
from elastic.compare.baseline import about_mismatch, check_baseline
from elastic.compare.comparison import Comparison
from elastic.compare.runner import ReplayInputs, replay_runner
from elastic.compare.scenarios import scenarios_from
from elastic.compare.search import Search
from elastic.compare.study import Cell, Study, blind_policies
from elastic.compare.today import todays_cluster
from elastic.compare.what_if import LARGE_LOG_JOBS
from elastic.profiles.measurements import MAX_GPUS
from elastic.profiles.profile import doubts_of
from elastic.profiles.store import DEFAULT_DIRECTORY, RememberingStore
from elastic.sched import Policy, PolicyChoice, Timeline
from elastic.sched.sim.config import ReplayConfig
from elastic.sched.sim.diagnostics import about_holds, about_lost_work
from elastic.sched.sim.inspection import logged_wait_s
from elastic.sched.sim.kinds import USUAL_RESTART_S
from elastic.sched.state import Admission
from elastic.traces import Trace
from elastic.traces.assignment import assign_profiles
from elastic.traces.elasticity import ElasticJobs
from elastic.traces.reader import nothing_to_replay

TARGETS = ("avg_jct_s", "p50_jct_s", "p99_jct_s", "avg_wait_s", "p99_wait_s")
_OTHER_SIZES = (0.75, 1.25)
_MOST_RUNS = 100_000


def compare(
    trace: Trace,
    policies: Sequence[str | type[Policy] | PolicyChoice] = ("greedy",),
    *,
    baseline: str | type[Policy] | PolicyChoice = "slurm",
    gpus: int | Sequence[int] | None = None,
    gpus_per_node: int | None = None,
    seeds: int | None = None,
    elastic_shares: Sequence[float] = (1.0, 0.5, 0.2),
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
) -> Comparison:
    """Replay a log under each policy, and find the smallest cluster on which each meets a target.

    The first of `gpus` is today's cluster. The first elastic share, mix and restart delay make the
    central scenario; a delay of None is what each profile measured, or else 30 s.
    With no `target_s`, the target is what the baseline reaches today. With no `cluster`, one is
    inferred from the log. If the baseline does not wait as the log did, no search is made.
    """
    sizes = [gpus] if isinstance(gpus, int) else list(gpus or ())
    if not (elastic_shares and mixes and restart_delays_s):
        raise InputError("--elastic-share, --mix and --restart-delay each need a value.")
    check_size(None, gpus_per_node)
    base = ReplayConfig(
        interval_s=interval_s,
        admission=admission,
        holds=holds,
        pausable=pausable,
        elastic_jobs=elastic_jobs,
    )
    for size, share, delay_s in product(sizes or [1], elastic_shares, restart_delays_s):
        replace(base, gpus=size, elastic_share=share, restart_delay_s=delay_s)  # which checks them
    _check(seeds, target, target_s, price_per_gpu_hour)
    policies = [policies] if isinstance(policies, str) else policies
    chosen = with_distinct_names(
        (one.name, one) for one in map(PolicyChoice.of, [baseline, *policies])
    )
    names = list(chosen)
    if len(names) < 2:
        raise InputError(f"--policies has nothing to compare with {names[0]}. Name another.")

    trace, store = trace.in_window(), RememberingStore(profiles)
    spec, basis, is_size_assumed, notes, _ = todays_cluster(
        trace, cluster, sizes[0] if sizes else None, gpus_per_node, store, mixes[0]
    )
    today, gpus_per_node = spec.gpus, spec.gpus_per_node
    assignment = assign_profiles(trace, store, 0, mixes[0], spec.gpu_types)
    trace, seating = with_holds(trace, holds, spec), Seating.of(trace, spec)
    # The replays give the assumptions about the trace and its profiles.
    notes += [
        *trace.select(*ANY_WARNING),
        *assignment.select(*ANY_WARNING),
        *seating.warnings(spec),
    ]
    skipped = seating.skipped_by_reason(trace)
    if not (replayed := seating.runs(trace)).any():
        fix = " ".join(sentences(seating.warnings(spec)))
        raise nothing_to_replay(trace, skipped=skipped, fix=fix)
    floors = seating.floors(trace, spec)
    least_gpus = min(today, spec.resized(max(floors), floors).gpus)
    notes += about_lost_work(trace, replayed)
    asked, sizes = sizes, _sizes(sizes or [today], least_gpus, gpus_per_node, search, notes)
    seeds = seeds or (3 if replayed.sum() < LARGE_LOG_JOBS else 1)
    if not assignment.is_drawn:
        mixes = mixes[:1]
        notes.append(Diagnostic("compare.one_mix", ASSUMPTION))
    if not any(profile.restart for profile in assignment.profiles):
        restart_delays_s = [USUAL_RESTART_S if one is None else one for one in restart_delays_s]
    scenarios, cautious = scenarios_from(elastic_shares, mixes, restart_delays_s)
    cells = [Cell(name, today, one) for name in reversed(names) for one in scenarios]
    cells += [Cell(name, size, scenarios[0]) for name in reversed(names) for size in sizes]
    if len(cells) * seeds > _MOST_RUNS:
        raise InputError(f"That is over the limit of {_MOST_RUNS:,} replays. Lower --seeds.")
    # This also leaves the store holding all that workers need.
    doubts = doubts_of(
        profile
        for mix, seed in product(mixes, range(seeds))
        for profile in assign_profiles(trace, store, seed, mix, spec.gpu_types).in_use()
    )

    # Every size replays the same jobs, or a cluster would gain by not fitting the largest.
    same_jobs = replace(trace, gpus=np.where(replayed, trace.gpus, 0))
    described = None if basis == "uniform" else spec
    base = replace(base, cluster=described, gpus_per_node=gpus_per_node, holds="logged")
    inputs = ReplayInputs(same_jobs, store, chosen)
    price = price_per_gpu_hour or PRICE_PER_GPU_HOUR
    with replay_runner(inputs, execution) as sweep:
        study = Study(
            sweep,
            base,
            baseline=names[0],
            today_gpus=today,
            central=scenarios[0],
            seeds=seeds,
            draws_profiles=assignment.is_drawn,
            blind_policies=blind_policies(inputs, base, bool(assignment.by_type)),
            price_per_gpu_hour=price,
        )
        study.plan(cell for cell in cells if cell.gpus == today)
        study.measure(
            c for c in cells if c.gpus == today and c.scenario in (scenarios[0], *cautious)
        )
        simulated_s = study.today(names[0], scenarios[0]).metrics["avg_queue_s"]
        check = check_baseline(trace, np.flatnonzero(replayed), spec, simulated_s)
        if check.matches is False:
            search, sizes = False, [size for size in sizes if size in (today, *asked)]
            cells = [cell for cell in cells if cell.gpus in sizes]
        study.plan(cells)
        study.measure(cell for cell in cells if cell.scenario == scenarios[0])
        seeker = Search(study, target, target_s, least_gpus, gpus_per_node)
        smallest = seeker.run(names, scenarios[0], cautious) if search else []
        study.measure(cells)

    shown = {name: study.shown(name) for name in names}
    notes = [*about_mismatch(check, names[0]), *notes, *about_holds(holds, check.held_share)]
    notes += merged({name: _assumptions_in(run) for name, run in shown.items()})
    notes.append(Diagnostic("compare.same_jobs", ASSUMPTION, is_uniform=basis == "uniform"))
    if price_per_gpu_hour is None:
        notes.append(ASSUMED_PRICE)
    return Comparison(
        source=trace.source,
        jobs=len(trace),
        skipped=int((~replayed).sum()),
        skipped_by_reason=skipped,
        baseline=names[0],
        policies=names,
        gpus=today,
        is_size_assumed=is_size_assumed,
        told_lengths=[name for name, one in chosen.items() if one.kind.knows_lengths],
        sizes=sizes,
        gpus_per_node=gpus_per_node,
        seeds=seeds,
        price_per_gpu_hour=price,
        target=target,
        scenarios=scenarios,
        cautious=cautious,
        changes={name: study.changes(name, scenarios) for name in names[1:]},
        smallest=smallest,
        results=sorted(
            study.results.values(),
            key=lambda r: (names.index(r.policy), scenarios.index(r.scenario), r.gpus),
        ),
        logged_wait_s=logged_wait_s(trace, np.flatnonzero(replayed)),
        diagnostics=list(dict.fromkeys(notes + doubts)),
        # A journal may have its runs from the same jobs on other dates.
        timelines={
            name: Timeline(**run["timeline"] | {"epoch_s": trace.epoch_s})
            for name, run in shown.items()
        },
        jct_quantiles_s={name: run["jct_quantiles_s"] for name, run in shown.items()},
        baseline_check=check,
        cluster={"basis": basis} | summary_of(dated(spec, trace.epoch_s)),
        holds=holds,
        pausable=pausable,
        elastic_gpu_hours_share=shown[names[1]]["elastic_gpu_hours_share"],
        aliases=Aliases(trace, [spec]),
    )


def _check(seeds: int | None, target: str, target_s: float | None, price: float | None) -> None:
    if seeds is not None and seeds < 1:
        raise InputError(f"--seeds is how many to run, and must be at least 1, not {seeds}.")
    if target not in TARGETS:
        known = suggest(target, (name.removesuffix("_s") for name in TARGETS))
        raise InputError(f"--target {target.removesuffix('_s')} is unknown. {known}")
    if target_s is not None and not 0 <= target_s < math.inf:
        raise InputError(f"--target needs a time of 0 or more, not {target_s:g}.")
    require_positive("--price", price)


def _sizes(
    asked: list[int], largest_job: int, gpus_per_node: int, search: bool, notes: list[Diagnostic]
) -> list[int]:
    if too_small := [f"{size:,}" for size in asked if size < largest_job]:
        notes.append(
            Diagnostic("compare.size_not_tried", NOTICE, sizes=too_small, largest=largest_job)
        )
    if len(asked) == 1 and search:
        nodes = asked[0] / gpus_per_node
        asked = asked + [round(share * nodes) * gpus_per_node for share in _OTHER_SIZES]
    return sorted({size for size in asked if largest_job <= size <= MAX_GPUS})


def _assumptions_in(run: dict[str, Any]) -> list[Diagnostic]:
    """The assumptions of one replay, but for its holds, which a worker takes for logged ones."""
    return [one for one in map(Diagnostic.from_dict, run["assumptions"]) if one.code != "sim.holds"]
