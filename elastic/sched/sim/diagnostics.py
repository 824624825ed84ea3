"""What a replay takes for granted, and the warnings that could undo its result."""

from collections.abc import Iterator, Sequence

import numpy as np

from elastic.clusters.cpu_jobs import cpu_jobs_by_pools
from elastic.clusters.describing import cluster_assumptions
from elastic.clusters.history import Holds
from elastic.clusters.spec import ClusterSpec
from elastic.common.diagnostics import ASSUMPTION, KEY_ASSUMPTION, NOTICE, WARNING, Diagnostic
from elastic.common.tables import Bools, Ints
from elastic.profiles.profile import Profile
from elastic.sched.policy import Policy
from elastic.sched.sim.config import ReplayConfig
from elastic.sched.sim.progress import REPORT_NOISE
from elastic.sched.sim.workload import Arrivals
from elastic.sites.slurm.states import PREEMPTED
from elastic.traces.assignment import MIN_ELASTIC_S
from elastic.traces.trace import Trace

_FEW_PROFILES = 3
_NOTABLE_LOST_SHARE = 0.01


def about_jobs(
    arrivals: Arrivals, profiles: Sequence[Profile], policy: Policy
) -> Iterator[Diagnostic]:
    """What is assumed where the jobs or their profiles are silent, and what the policy is told."""
    trace, rows = arrivals.trace, arrivals.rows
    lacks_noise_table = [
        not kind.truth.has_phases and kind.limits.request.min_batch < kind.limits.request.max_batch
        for kind in arrivals.kinds
    ]
    lacks_gpu_range = (trace.min_gpus[rows] == 0) & (trace.max_gpus[rows] == 0)
    jobs_by_code = {
        "sim.no_batch": trace.batch[rows] == 0,
        "sim.no_gpu_range": lacks_gpu_range & arrivals.is_elastic(),
        "sim.no_noise_table": arrivals.per_job(lacks_noise_table) > 0,
    }
    for code, jobs in jobs_by_code.items():
        if jobs.any():
            yield Diagnostic(code, ASSUMPTION, jobs=jobs.sum())
    names_by_code = {
        "sim.cpu_profiles": [one.name for one in profiles if one.device == "cpu"],
        "sim.assumed_inside_node": [one.name for one in profiles if one.inside_node],
        "sim.assumed_across_nodes": [one.name for one in profiles if one.across_nodes],
    }
    for code, names in names_by_code.items():
        if names:
            yield Diagnostic(code, ASSUMPTION, profiles=sorted(names))
    if policy.plans_on_time_limits:
        yield from about_time_limits(trace, rows)
    elif policy.knows_lengths:
        yield Diagnostic("sim.known_lengths", KEY_ASSUMPTION)


def about_time_limits(trace: Trace, rows: Ints) -> Iterator[Diagnostic]:
    """The assumption that backfilling makes if any of these jobs has no time limit."""
    if jobs := np.isnan(trace.amounts("time_limit")[rows]).sum():
        yield Diagnostic("sim.no_time_limit", ASSUMPTION, jobs=jobs)


def about_cluster(trace: Trace, spec: ClusterSpec, *, is_described: bool) -> Iterator[Diagnostic]:
    """The cluster as it was described, or else what of the log one pool of GPUs leaves out."""
    if is_described:
        yield from cluster_assumptions(spec)
    elif len(types := sorted(set(trace.gpu_type or ()) - {""})) > 1:
        yield Diagnostic("sim.one_pool", KEY_ASSUMPTION, count=len(types), types=types)
    elif len(set(trace.partition or ())) > 1 or (trace.amounts("cpus") > 0).any():
        yield Diagnostic("sim.only_gpus", KEY_ASSUMPTION)


def about_site_rules(trace: Trace, spec: ClusterSpec) -> Iterator[Diagnostic]:
    """What is assumed of the jobs that have no GPU, and of those that were preempted."""
    if jobs := sum(map(len, cpu_jobs_by_pools(trace, spec).values())):
        yield Diagnostic("sim.cpu_jobs", ASSUMPTION, jobs=jobs)
    if jobs := (trace.in_state(PREEMPTED) & trace.has_work()).sum():
        yield Diagnostic("sim.preempted_runs", ASSUMPTION, jobs=jobs)
    if trace.first_run is not None:
        yield Diagnostic(
            "sim.requeued_jobs", ASSUMPTION, jobs=len(set(trace.first_run[trace.is_earlier_run()]))
        )


def about_elasticity(arrivals: Arrivals, config: ReplayConfig) -> Iterator[Diagnostic]:
    """How the elastic jobs were chosen, unless every job is elastic."""
    if arrivals.is_rigid is not None:
        trace = arrivals.trace
        yield Diagnostic(
            "sim.elastic_jobs",
            ASSUMPTION,
            work_share=arrivals.elastic_work_share(),
            has_column=trace.elastic is not None and trace.first_run is None,
            is_guessed=config.elastic_jobs == "likely" and bool(trace.state or trace.job_name),
            minutes=MIN_ELASTIC_S // 60,
            accounts=", ".join(config.elastic_accounts),
            is_drawn=config.elastic_share < 1,
            share=config.elastic_share,
            pausable=config.pausable,
        )


def about_learning(config: ReplayConfig) -> Iterator[Diagnostic]:
    """Which jobs learn their speeds together, and from how noisy reports."""
    if config.learn:
        figures = {"is_alone": config.learn == "job", "has_truth": bool(config.truth)}
        yield Diagnostic("sim.learning", ASSUMPTION, noise=REPORT_NOISE, **figures)


def about_holds(holds: Holds, held_share: float | None) -> Iterator[Diagnostic]:
    """How much of the logged wait is given to the replay, and not predicted by it."""
    if held_share:
        yield Diagnostic("sim.holds", ASSUMPTION, is_logged=holds == "logged", share=held_share)


def about_lost_work(trace: Trace, replayed: Bools) -> Iterator[Diagnostic]:
    """A warning about the GPU-hours of jobs that are not replayed, or a notice if they are few."""
    gpu_s = np.nan_to_num(trace.cards() * trace.duration)
    if lost_s := gpu_s[~replayed].sum():
        share = lost_s / gpu_s.sum()
        severity = WARNING if round(share, 3) >= _NOTABLE_LOST_SHARE else NOTICE
        yield Diagnostic("sim.lost_work", severity, share=share)


def about_even_mix(own_profiles: Sequence[str]) -> Iterator[Diagnostic]:
    """A warning if the jobs that draw a profile have only one or two to draw from."""
    if 0 < len(own_profiles) < _FEW_PROFILES:
        yield Diagnostic("sim.narrow_mix", WARNING, profiles=own_profiles)
