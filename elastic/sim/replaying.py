"""Replaying a trace under a policy."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, get_args

import numpy as np

from elastic.clusters.describing import check_size, on_clock
from elastic.clusters.file import read_cluster
from elastic.clusters.holds import Holds, held_share, with_holds
from elastic.clusters.privacy import Aliases
from elastic.clusters.seating import Seating
from elastic.common.diagnostics import ASSUMPTION, Diagnosed, Diagnostic
from elastic.defaults import GPUS_PER_NODE
from elastic.errors import InputError, require_known, require_seed
from elastic.files import StrPath
from elastic.profiles.profile import doubts_of
from elastic.profiles.store import DEFAULT_DIRECTORY, ProfileStore
from elastic.sched.decision import Decision
from elastic.sched.policies import PolicyChoice
from elastic.sched.policies.backfill import Backfill
from elastic.sched.policies.fifo import Fifo
from elastic.sched.policies.gavel import Gavel
from elastic.sched.policies.slurm import Slurm
from elastic.sched.policies.tiresias import Tiresias
from elastic.sched.policy import Policy
from elastic.sched.spec import ClusterSpec
from elastic.sched.state import Admission
from elastic.sched.throughput.learning import LearningScope
from elastic.sim import diagnostics
from elastic.sim.bound import TOO_LARGE, lower_bound
from elastic.sim.demand import size_for_demand
from elastic.sim.engine import Engine
from elastic.sim.inspection import logged_wait_s
from elastic.sim.kinds import USUAL_RESTART_S
from elastic.sim.metrics import JobResults, Metrics, measure
from elastic.sim.timeline import Timeline, timeline_of
from elastic.sim.workload import Arrivals, prepare, rigid_rows
from elastic.tables import Floats
from elastic.traces.assignment import assign_profiles
from elastic.traces.elasticity import ElasticJobs
from elastic.traces.trace import Trace

_LEAST_INTERVAL_S = 1e-3
_MOST_DELAY_S = 1e9
_NEVER_RESIZE = (Backfill, Fifo, Gavel, Slurm, Tiresias)


@dataclass(frozen=True)
class Outcome(Diagnosed):
    policy: str
    gpus: int
    gpus_per_node: int
    restart_delay_s: float
    """Of the jobs that are not in `restart_delay_s_by_profile`."""
    interval_s: float
    admission: Admission
    seed: int
    metrics: Metrics
    jobs: JobResults
    skipped_by_reason: dict[str, int]
    jobs_by_profile: dict[str, int]
    elastic_share: float = 1.0
    mix: str = "even"
    restart_delay_s_by_profile: dict[str, float] = field(default_factory=dict)
    timeline: Timeline | None = None
    """Only if the replay was asked for one."""
    holds: Holds = "none"
    logged_wait_s: float | None = None
    """The mean, of the replayed jobs. None if the log has no waits."""
    held_share: float | None = None
    """Of that, the part that the holds give, and so is not predicted."""
    pausable: bool = False
    elastic_gpu_hours_share: float = 1.0
    declined_calls: int = 0
    """Of `run` and `preempt`, which the cluster's rules forbade."""
    is_size_assumed: bool = False
    """Whether `gpus` comes from the trace's demand."""
    learn: LearningScope | None = None
    lower_bound_jct_s: float | None = None
    """No schedule of the completed jobs has a lower average. Only if it was asked for."""
    alone_jct_s: float | None = None
    """The simple bound: their average if each had the cluster to itself."""
    is_bound_simple: bool | None = None
    """Whether the log was too large for a tighter one."""
    own_restart_delays: int = 0
    """The jobs for which the trace gives one."""
    aliases: Aliases | None = field(default=None, compare=False, repr=False)
    """What a page shows in place of users' names."""

    def summary(self) -> dict[str, Any]:
        """What `elastic replay --json` prints: the metrics, then the setting and the notes."""
        bulky = ("metrics", "jobs", "timeline", "aliases")
        return asdict(self.metrics) | self._summary("assumptions", "warnings", "doubts", omit=bulky)


def replay(
    trace: Trace,
    policy: str | Policy | PolicyChoice = "greedy",
    *,
    gpus: int | None = None,
    gpus_per_node: int = GPUS_PER_NODE,
    restart_delay_s: float | None = None,
    interval_s: float = 0.0,
    admission: Admission = "queue",
    elastic_share: float = 1.0,
    mix: str = "even",
    profiles: StrPath | ProfileStore = DEFAULT_DIRECTORY,
    truth: StrPath | None = None,
    seed: int = 0,
    timeline: bool = False,
    on_decision: Callable[[Decision], None] | None = None,
    on_progress: Callable[[int, int], None] | None = None,
    cluster: StrPath | ClusterSpec | None = None,
    holds: Holds | None = None,
    pausable: bool = False,
    elastic_jobs: ElasticJobs = "likely",
    learn: LearningScope | None = None,
    bound: bool = False,
) -> Outcome:
    """Simulate a cluster. With no `gpus` or `cluster`, its size is chosen from the trace's demand.

    With both, the cluster's pools are resized in proportion. `holds` is by default `logged` for the
    policy `slurm`, and otherwise `none`. With `pausable`, jobs that are not elastic may be paused.

    With no `restart_delay_s`, a job's is the one measured in its profile, or else 30 s.
    With `learn`, beliefs are corrected from the step times that jobs report, for each `job` alone
    or for each `model`. With `bound`, the outcome has a floor under any schedule's average.
    `on_progress` is told now and then how many jobs have arrived, and how many there are.
    """
    check_setting(gpus, gpus_per_node, restart_delay_s, interval_s, admission, elastic_share, seed)
    check_rules(holds, elastic_jobs)
    require_known("--learn", learn or "job", get_args(LearningScope))
    another: Callable[[], Policy] | None
    if isinstance(policy, Policy):
        name, scheduler, another = type(policy).__name__, policy, None
    else:
        name, scheduler, another = (
            (choice := PolicyChoice.of(policy)).name,
            choice.make(),
            choice.make,
        )
    holds = holds or ("logged" if isinstance(scheduler, Slurm) else "none")
    trace = trace.in_window()
    spec = None if cluster is None else cluster_for(trace, cluster, gpus)
    store = profiles if isinstance(profiles, ProfileStore) else ProfileStore(profiles)
    assignment = assign_profiles(trace, store, seed, mix, spec.gpu_types if spec else ())
    notes = [*trace.diagnostics, *assignment.diagnostics]
    is_size_assumed = spec is None and gpus is None and not trace.stated_gpus()
    if spec is None and gpus is None:
        gpus, why = size_for_demand(trace, assignment, gpus_per_node)
        notes.insert(0, why)
    spec = spec or ClusterSpec.uniform(gpus or 1, gpus_per_node)
    gpus, gpus_per_node = spec.gpus, spec.gpus_per_node
    trace = with_holds(trace, holds, spec)
    is_rigid = rigid_rows(trace, elastic_share, seed, guesses=elastic_jobs == "likely")
    arrivals = prepare(
        trace, assignment, spec, Path(truth) if truth else None, is_rigid, restart_delay_s
    )
    assert arrivals.seating
    notes += diagnostics.about_cluster(trace, spec, is_described=cluster is not None)
    notes += diagnostics.about_elasticity(arrivals, elastic_share, elastic_jobs, pausable)
    notes += diagnostics.about_holds(holds, held := held_share(trace, arrivals.rows))
    notes += diagnostics.about_learning(learn, has_truth=bool(truth))
    setting: dict[str, Any] = {
        "restart_delay_s": USUAL_RESTART_S if restart_delay_s is None else restart_delay_s,
        "interval_s": interval_s,
        "admission": admission,
    }
    engine = Engine(
        arrivals,
        scheduler,
        spec,
        **setting,
        on_decision=on_decision,
        on_progress=on_progress,
        keeps_holdings=timeline,
        pausable=pausable,
        keeps_nodes=cluster is not None,
        learn=learn,
        seed=seed,
        make_policy=another,
    )
    engine.run()

    jobs = _results(arrivals, engine)
    measured_s = {
        profile.name: profile.restart.total_s
        for profile in assignment.profiles
        if profile.restart and restart_delay_s is None
    }
    if measured_s:
        each = [f"{name} {delay_s:.3g} s" for name, delay_s in measured_s.items()]
        notes.append(Diagnostic("sim.measured_restarts", ASSUMPTION, profiles=each))
    notes += diagnostics.about_jobs(arrivals, assignment.in_use(), scheduler)
    notes += [*doubts_of(assignment.in_use()), *arrivals.seating.warnings(spec)]
    notes += diagnostics.about_lost_work(trace, jobs.status != "skipped")
    if assignment.is_drawn and mix == "even" and type(scheduler) not in _NEVER_RESIZE:
        notes += diagnostics.about_even_mix(store.stand_in_names())
    counts = np.bincount(assignment.of_job[arrivals.rows], minlength=len(assignment.profiles))
    by_profile = zip(
        (profile.name for profile in assignment.profiles), counts.tolist(), strict=True
    )
    floor, completed = None, ~np.isnan(engine.finish_s)
    if bound and completed.any():
        floor = lower_bound(arrivals, spec, completed, interval_s)
        if floor.is_simple:
            notes.append(TOO_LARGE)
    return Outcome(
        policy=name,
        gpus=gpus,
        gpus_per_node=gpus_per_node,
        **setting,
        seed=seed,
        metrics=measure(jobs, gpus, engine.declined),
        jobs=jobs,
        skipped_by_reason=arrivals.seating.skipped_by_reason(trace),
        jobs_by_profile=dict(sorted(by_profile)),
        diagnostics=notes,
        elastic_share=elastic_share,
        mix=mix,
        restart_delay_s_by_profile=measured_s,
        timeline=timeline_of(jobs, arrivals.rows, engine.holdings or (), trace.epoch_s)
        if timeline
        else None,
        own_restart_delays=int(np.isfinite(trace.amounts("restart_delay")[arrivals.rows]).sum()),
        holds=holds,
        logged_wait_s=waits["mean"] if (waits := logged_wait_s(trace, arrivals.rows)) else None,
        held_share=held,
        pausable=pausable,
        elastic_gpu_hours_share=arrivals.elastic_work_share(),
        declined_calls=engine.declined_calls,
        is_size_assumed=is_size_assumed,
        learn=learn,
        lower_bound_jct_s=floor.jct_s if floor else None,
        alone_jct_s=floor.alone_s if floor else None,
        is_bound_simple=floor.is_simple if floor else None,
        aliases=Aliases(trace, [spec]),
    )


def cluster_for(trace: Trace, cluster: StrPath | ClusterSpec, gpus: int | None) -> ClusterSpec:
    """On the trace's clock, and with so many GPUs in all."""
    spec = on_clock(cluster if isinstance(cluster, ClusterSpec) else read_cluster(cluster), trace)
    if gpus in (None, spec.gpus):
        return spec
    resized = spec.resized(gpus or 1, Seating.of(trace, spec).floors(trace, spec))
    if resized.gpus != gpus:
        raise InputError(
            f"--gpus {gpus:,} is too few for the cluster's pools to hold their largest jobs. Give "
            f"at least {resized.gpus:,}, or change the cluster file."
        )
    return resized


def check_rules(holds: str | None, elastic_jobs: str) -> None:
    require_known("--holds", holds or "none", get_args(Holds))
    require_known("--elastic-jobs", elastic_jobs, get_args(ElasticJobs))


def check_setting(
    gpus: int | None,
    gpus_per_node: int | None,
    delay_s: float | None,
    interval_s: float,
    admission: str,
    elastic_share: float,
    seed: int,
) -> None:
    check_size(gpus, gpus_per_node)
    for option, time_s in (("--restart-delay", delay_s or 0), ("--interval", interval_s)):
        if not 0 <= time_s <= _MOST_DELAY_S:
            raise InputError(f"{option} must be from 0 to {_MOST_DELAY_S:.0e} s, not {time_s:g}.")
    if 0 < interval_s < _LEAST_INTERVAL_S:
        raise InputError("--interval is under a millisecond. Use 0 to schedule at every event.")
    require_known("--admission", admission, get_args(Admission))
    if not 0 <= elastic_share <= 1:
        raise InputError(
            f"--elastic-share must be from 0 to 1, such as 0.5, not {elastic_share:g}."
        )
    require_seed(seed)


def _results(arrivals: Arrivals, engine: Engine) -> JobResults:
    trace = arrivals.trace

    def by_row(values: Sequence[float] | Floats, otherwise: float = math.nan) -> Floats:
        column = np.full(len(trace), otherwise)
        column[arrivals.rows] = values
        return column

    finish_s, length_s = by_row(engine.finish_s), by_row(arrivals.length_s)
    return JobResults(
        job_id=trace.job_id,
        status=np.select(
            [np.isnan(length_s), np.isnan(finish_s)], ["skipped", "dropped"], "completed"
        ),
        submit_time=trace.submit_time,
        start_time=by_row(engine.start_s),
        finish_time=finish_s,
        gpu_seconds=by_row(engine.gpu_seconds, 0.0),
        restarts=by_row(engine.restarts, 0.0).astype(np.int64),
        length_s=length_s,
        one_gpu_length_s=by_row(arrivals.one_gpu_length_s()),
        deadline=trace.deadline,
        waited_s=by_row(engine.waited_s, 0.0),
        user=trace.user,
        account=trace.account,
        partition=trace.partition,
    )
