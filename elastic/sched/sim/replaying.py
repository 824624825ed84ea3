"""Replaying a trace under a policy: preparing its jobs, running the engine, and summing up."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from elastic.clusters.describing import on_trace_clock
from elastic.clusters.eligibility import PoolEligibility
from elastic.clusters.file import read_cluster
from elastic.clusters.history import Holds, held_share, with_holds
from elastic.clusters.log_rows import EARLIER_RUN, as_replayed
from elastic.clusters.privacy import Aliases
from elastic.clusters.spec import ClusterSpec
from elastic.common.defaults import GPUS_PER_NODE
from elastic.common.diagnostics import ASSUMPTION, Diagnosed, Diagnostic
from elastic.common.errors import InputError
from elastic.common.files import StrPath
from elastic.profiles.profile import profile_doubts
from elastic.profiles.store import DEFAULT_DIRECTORY, ProfileStore
from elastic.sched.decision import Decision
from elastic.sched.policies import PolicyChoice
from elastic.sched.policy import Policy
from elastic.sched.sim import diagnostics
from elastic.sched.sim.bound import TOO_LARGE, lower_bound
from elastic.sched.sim.config import ReplayConfig, names_of
from elastic.sched.sim.engine import Engine
from elastic.sched.sim.inspection import logged_wait_s, size_for_demand
from elastic.sched.sim.metrics import JobResults, Metrics, TeamMetrics, measure, measure_team
from elastic.sched.sim.timeline import Timeline, timeline_of
from elastic.sched.sim.workload import Arrivals, prepare, rigid_rows
from elastic.sched.state import Admission
from elastic.sched.throughput.learning import LearningScope
from elastic.traces.assignment import Assignment, ElasticJobs, assign_profiles, of_accounts
from elastic.traces.trace import Trace


@dataclass(frozen=True)
class Outcome(Diagnosed):
    """The result of a replay: its `metrics`, each job's results, and the settings that it ran with.

    The fields that have no note here repeat `replay`'s arguments, with the defaults filled in.
    """

    policy: str
    gpus: int
    gpus_per_node: int
    restart_delay_s: float
    """The restart delay of the jobs whose profiles are not in `restart_delay_s_by_profile`."""
    interval_s: float
    admission: Admission
    seed: int
    metrics: Metrics
    jobs: JobResults
    skipped_by_reason: dict[str, int]
    """How many of the trace's jobs were not replayed, for each reason."""
    jobs_by_profile: dict[str, int]
    elastic_share: float = 1.0
    mix: str = "even"
    restart_delay_s_by_profile: dict[str, float] = field(default_factory=dict)
    """The restart delays that profiles measured."""
    timeline: Timeline | None = None
    """The replay over time, if that was asked for."""
    holds: Holds = "none"
    logged_wait_s: float | None = None
    """The mean wait of the replayed jobs in the log. None if the log has no waits."""
    held_share: float | None = None
    """The share of that wait which the holds give, and which is therefore not predicted."""
    pausable: bool = False
    elastic_gpu_hours_share: float = 1.0
    """The elastic jobs' share of the GPU-hours that all jobs asked for."""
    declined_calls: int = 0
    """The policy's calls of `run` and `preempt` that the cluster's rules forbade."""
    is_size_assumed: bool = False
    """Whether `gpus` was chosen from the trace's demand."""
    learn: LearningScope | None = None
    lower_bound_jct_s: float | None = None
    """No schedule has a lower average completion time. None unless `bound` was asked for."""
    alone_jct_s: float | None = None
    """The simple bound: the average completion time if each job had the cluster to itself."""
    is_bound_simple: bool | None = None
    """Whether the log was too large for any bound but the simple one."""
    own_restart_delays: int = 0
    """The count of jobs whose restart delay is in the trace."""
    team: TeamMetrics | None = None
    """The figures of the `elastic_accounts`, if any were named."""
    aliases: Aliases | None = field(default=None, compare=False, repr=False)
    """What a page shows in place of users' names."""

    def summary(self) -> dict[str, Any]:
        """What `elastic replay --json` prints: the metrics, then the settings and the notes."""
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
    elastic_accounts: Sequence[str] = (),
) -> Outcome:
    """Simulate a cluster that runs a trace's jobs under a policy.

    Args:
        trace: The jobs, from `read_trace`, `trace_from_columns` or `generate`.
        policy: A name such as `greedy:headroom=0`, a `PolicyChoice`, or an unused `Policy`.
        gpus: The cluster's size. With a `cluster` too, its pools are resized in proportion. With
            neither, the size is chosen from the trace's demand.
        gpus_per_node: The GPUs of each node, where there is no `cluster`.
        restart_delay_s: What each new placement costs a job. By default it is what the job's
            profile measured, or else 30 s.
        interval_s: The time between the policy's rounds. With 0, each event brings one.
        admission: `queue`, or `drop` to turn away each job that gets no GPU at once.
        elastic_share: The share of the suitable jobs that can be resized.
        mix: Which profiles are drawn for jobs that name none, such as `even`, `best` or `worst`.
        profiles: The folder of profiles, or a `ProfileStore`.
        truth: A folder of measurement tables with the jobs' true speeds, which no policy sees.
        seed: Seeds every random draw.
        timeline: Whether to give the outcome a `Timeline`.
        on_decision: Called with each `Decision`, in order.
        on_progress: Called now and then with the count of jobs that have arrived, and of all jobs.
        cluster: A cluster file or a `ClusterSpec`, with pools, limits and outages.
        holds: Until when each job may not run: `logged`, `inferred` or `none`. By default it is
            `logged` under the policy `slurm`, and otherwise `none`.
        pausable: Whether jobs that are not elastic may still be paused and moved.
        elastic_jobs: Which jobs are suitable for resizing: the `likely` ones, or `all`.
        learn: Correct the believed speeds from the step times that jobs report, for each `job`
            alone or for each `model`.
        bound: Whether to work out a floor under any schedule's average completion time.
        elastic_accounts: The only accounts whose jobs may be elastic. By default any may be.

    Returns:
        The metrics, each job's results, and what was assumed.

    Raises:
        InputError: An argument or a file is wrong.
        PolicyError: The policy asked for something impossible.
    """
    config = ReplayConfig(
        policy=policy,
        cluster=None if cluster is None else load_cluster(cluster),
        gpus=gpus,
        gpus_per_node=gpus_per_node,
        restart_delay_s=restart_delay_s,
        interval_s=interval_s,
        admission=admission,
        holds=holds,
        elastic_share=elastic_share,
        elastic_jobs=elastic_jobs,
        elastic_accounts=names_of(elastic_accounts),
        pausable=pausable,
        mix=mix,
        truth=truth,
        learn=learn,
        seed=seed,
        timeline=timeline,
        bound=bound,
    )
    store = profiles if isinstance(profiles, ProfileStore) else ProfileStore(profiles)
    return simulate(trace, config, store, on_decision, on_progress)


class Workload(NamedTuple):
    """A trace's jobs as one replay will run them."""

    arrivals: Arrivals
    assignment: Assignment
    cluster: ClusterSpec
    size_note: Diagnostic | None
    """How the cluster's size was chosen, if it was not given."""


def workload_of(trace: Trace, config: ReplayConfig, store: ProfileStore) -> Workload:
    """Give each job its profile, its holds and its ranges, and settle the cluster's size."""
    trace, spec, gpus, size_note = trace.in_window(), config.cluster, config.gpus, None
    if spec:
        trace = config.edit(trace, spec) if config.edit else trace
        spec = cluster_for(trace, spec, gpus)
    gpu_types = spec.gpu_types if spec else ()
    assignment = assign_profiles(trace, store, config.seed, config.mix, gpu_types)
    if spec is None:
        if gpus is None:
            gpus, size_note = size_for_demand(trace, assignment, config.gpus_per_node)
        spec = ClusterSpec.uniform(gpus, config.gpus_per_node)
    trace = with_holds(as_replayed(trace, spec), config.holds or "none", spec)
    guesses = config.elastic_jobs == "likely"
    is_rigid = rigid_rows(
        trace, config.elastic_share, config.seed, guesses=guesses, accounts=config.elastic_accounts
    )
    if is_rigid is not None and not config.delays_rigid_jobs:
        trace = replace(trace, restart_delay=np.where(is_rigid, 0, trace.amounts("restart_delay")))
    arrivals = prepare(trace, assignment, spec, config.truth, is_rigid, config.restart_delay_s)
    return Workload(arrivals, assignment, spec, size_note)


def simulate(
    trace: Trace,
    config: ReplayConfig,
    store: ProfileStore,
    on_decision: Callable[[Decision], None] | None = None,
    on_progress: Callable[[int, int], None] | None = None,
) -> Outcome:
    """Run the replay that `config` describes."""
    if isinstance(config.policy, Policy):
        policy, name, make_policy = config.policy, type(config.policy).__name__, None
    else:
        choice = PolicyChoice.of(config.policy)
        policy, name, make_policy = choice.make(), choice.name, choice.make
    holds = config.holds or policy.default_holds
    config = replace(config, holds=holds)
    arrivals, assignment, spec, size_note = workload = workload_of(trace, config, store)
    engine = Engine(arrivals, policy, spec, config, make_policy, on_decision, on_progress)
    engine.run()

    trace, rows, jobs = arrivals.trace, arrivals.rows, JobResults.of(arrivals, engine)
    assert arrivals.eligibility
    notes = list(_diagnostics(workload, config, policy, store))
    bound, is_completed = None, ~np.isnan(engine.finish_s)
    if config.bound and is_completed.any():
        bound = lower_bound(arrivals, spec, is_completed, config.interval_s)
        if bound.is_simple:
            notes.append(TOO_LARGE)
    timeline = None
    if engine.holdings is not None:
        timeline = timeline_of(jobs, rows, engine.holdings, trace.epoch_s)
    counts = np.bincount(
        assignment.profile_index[rows], minlength=len(assignment.profiles)
    ).tolist()
    names = [profile.name for profile in assignment.profiles]
    skipped = arrivals.eligibility.skipped_by_reason(trace)
    skipped.pop(EARLIER_RUN, None)
    waits = logged_wait_s(trace, rows)
    accounts = config.elastic_accounts
    return Outcome(
        policy=name,
        gpus=spec.gpus,
        gpus_per_node=spec.gpus_per_node,
        restart_delay_s=config.usual_restart_delay_s,
        interval_s=config.interval_s,
        admission=config.admission,
        seed=config.seed,
        metrics=measure(jobs, spec.cards, engine.declined),
        jobs=jobs,
        skipped_by_reason=skipped,
        jobs_by_profile=dict(sorted(zip(names, counts, strict=True))),
        diagnostics=notes,
        elastic_share=config.elastic_share,
        mix=config.mix,
        restart_delay_s_by_profile=_measured_restarts_s(assignment, config),
        timeline=timeline,
        own_restart_delays=int(np.isfinite(trace.amounts("restart_delay")[rows]).sum()),
        holds=holds,
        logged_wait_s=waits["mean"] if waits else None,
        held_share=held_share(trace, rows),
        pausable=config.pausable,
        elastic_gpu_hours_share=arrivals.elastic_work_share(),
        declined_calls=engine.state.declined_calls,
        is_size_assumed=size_note is not None and not trace.stated_gpus(),
        learn=config.learn,
        lower_bound_jct_s=bound.jct_s if bound else None,
        alone_jct_s=bound.alone_s if bound else None,
        is_bound_simple=bound.is_simple if bound else None,
        team=measure_team(jobs, of_accounts(trace, accounts)) if accounts else None,
        aliases=Aliases(trace, [spec]),
    )


def load_cluster(cluster: StrPath | ClusterSpec) -> ClusterSpec:
    """Read a cluster file, unless it has been read already."""
    return cluster if isinstance(cluster, ClusterSpec) else read_cluster(cluster)


def cluster_for(trace: Trace, cluster: StrPath | ClusterSpec, gpus: int | None) -> ClusterSpec:
    """A cluster with its outages on the trace's clock, and resized to `gpus` if that is given."""
    spec = on_trace_clock(load_cluster(cluster), trace)
    if gpus is None or gpus == spec.gpus:
        return spec
    resized = spec.resized(gpus, PoolEligibility.of(trace, spec).floors(trace, spec))
    if resized.gpus != gpus:
        raise InputError(
            f"--gpus {gpus:,} is too few for the cluster's pools to hold their largest jobs. Give "
            f"at least {resized.gpus:,}, or change the cluster file."
        )
    return resized


def _measured_restarts_s(assignment: Assignment, config: ReplayConfig) -> dict[str, float]:
    if config.restart_delay_s is not None:
        return {}
    return {one.name: one.restart.total_s for one in assignment.profiles if one.restart}


def _diagnostics(
    workload: Workload, config: ReplayConfig, policy: Policy, store: ProfileStore
) -> Iterator[Diagnostic]:
    arrivals, assignment, spec, size_note = workload
    trace = arrivals.trace
    assert arrivals.eligibility
    if size_note:
        yield size_note
    yield from trace.diagnostics
    yield from assignment.diagnostics
    yield from diagnostics.about_cluster(trace, spec, is_described=config.cluster is not None)
    yield from diagnostics.about_elasticity(arrivals, config)
    yield from diagnostics.about_holds(config.holds or "none", held_share(trace, arrivals.rows))
    yield from diagnostics.about_learning(config)
    if measured_s := _measured_restarts_s(assignment, config):
        each = [f"{name} {delay_s:.3g} s" for name, delay_s in measured_s.items()]
        yield Diagnostic("sim.measured_restarts", ASSUMPTION, profiles=each)
    yield from diagnostics.about_jobs(arrivals, assignment.in_use(), policy)
    yield from profile_doubts(assignment.in_use())
    yield from arrivals.eligibility.warnings(spec)
    yield from diagnostics.about_site_rules(trace, spec)
    yield from diagnostics.about_lost_work(trace, arrivals.eligibility.runs(trace))
    if assignment.is_drawn and config.mix == "even" and policy.resizes_jobs:
        yield from diagnostics.about_even_mix(store.assignable_names())
