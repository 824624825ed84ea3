"""Replaying a trace under a policy."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, get_args

import numpy as np

from elastic.defaults import GPUS_PER_NODE
from elastic.errors import InputError, require_known, require_seed
from elastic.files import StrPath
from elastic.profiles.measurements import MAX_GPUS
from elastic.profiles.profile import doubts_of
from elastic.profiles.store import DEFAULT_DIRECTORY, ProfileStore
from elastic.sched.decision import Decision
from elastic.sched.policies import PolicyChoice
from elastic.sched.policy import Policy
from elastic.sched.spec import ClusterSpec
from elastic.sched.state import Admission
from elastic.sim.assumptions import assumptions_of
from elastic.sim.demand import size_for_demand
from elastic.sim.engine import Engine
from elastic.sim.metrics import JobResults, Metrics, measure
from elastic.sim.timeline import Timeline, timeline_of
from elastic.sim.workload import USUAL_RESTART_S, Arrivals, prepare, rigid_rows
from elastic.tables import Floats
from elastic.traces.assignment import assign_profiles
from elastic.traces.trace import Trace

_LEAST_INTERVAL_S = 1e-3
_MOST_DELAY_S = 1e9


@dataclass(frozen=True)
class Outcome:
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
    assumptions: list[str]
    warnings: list[str]
    elastic_share: float = 1.0
    mix: str = "even"
    restart_delay_s_by_profile: dict[str, float] = field(default_factory=dict)
    timeline: Timeline | None = None
    """Only if the replay was asked for one."""
    doubts: list[str] = field(default_factory=list)
    """Those of the assumptions that could undo the result: that each profile is right."""

    def summary(self) -> dict[str, Any]:
        """What `elastic replay --json` prints: the metrics, then the setting and the notes."""
        bulky = ("metrics", "jobs", "timeline")
        return asdict(self.metrics) | {k: v for k, v in vars(self).items() if k not in bulky}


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
) -> Outcome:
    """Simulate a cluster. With no `gpus`, its size is chosen from the trace's demand.

    With no `restart_delay_s`, a job's is the one measured in its profile, or else 30 s.
    `on_progress` is told now and then how many jobs have arrived, and how many there are.
    """
    check_setting(gpus, gpus_per_node, restart_delay_s, interval_s, admission, elastic_share, seed)
    if isinstance(policy, Policy):
        name, scheduler = type(policy).__name__, policy
    else:
        name, scheduler = (choice := PolicyChoice.of(policy)).name, choice.make()
    trace = trace.in_window()
    store = profiles if isinstance(profiles, ProfileStore) else ProfileStore(profiles)
    assignment = assign_profiles(trace, store, seed, mix)
    assumptions = [*trace.assumptions, *assignment.assumptions]
    if gpus is None:
        gpus, why = size_for_demand(trace, assignment, gpus_per_node)
        assumptions.insert(0, why)
    if elastic_share < 1:
        assumptions.append(
            f"Only {elastic_share:.0%} of jobs, drawn by the seed, may be resized. The others run "
            "as they asked, though a policy may pause them."
        )
    truth = Path(truth) if truth else None
    spec = ClusterSpec.uniform(gpus, gpus_per_node)
    is_rigid = rigid_rows(trace, elastic_share, seed)
    arrivals = prepare(trace, assignment, spec, truth, is_rigid, restart_delay_s)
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
    )
    earlier_gpu_s = 0.0
    if trace.window_start_s is not None:
        engine.run(trace.window_start_s)
        earlier_gpu_s = engine.gpu_seconds_by(trace.window_start_s)
    engine.run()

    jobs = _results(arrivals, engine)
    measured_s = {
        profile.name: profile.restart.total_s
        for profile in assignment.profiles
        if profile.restart and restart_delay_s is None
    }
    if measured_s:
        each = ", ".join(f"{name} {delay_s:.3g} s" for name, delay_s in measured_s.items())
        assumptions.append(
            f"A restart takes as long as its profile measured (--restart-delay): {each}."
        )
    doubts = doubts_of(assignment.profiles)
    counts = np.bincount(assignment.of_job[arrivals.rows], minlength=len(assignment.profiles))
    by_profile = zip(
        (profile.name for profile in assignment.profiles), counts.tolist(), strict=True
    )
    return Outcome(
        policy=name,
        gpus=gpus,
        gpus_per_node=gpus_per_node,
        **setting,
        seed=seed,
        metrics=measure(jobs, gpus, trace.window_start_s, earlier_gpu_s),
        jobs=jobs,
        skipped_by_reason=trace.skipped_by_reason(gpus),
        jobs_by_profile=dict(sorted(by_profile)),
        assumptions=assumptions + assumptions_of(arrivals, assignment.profiles, scheduler) + doubts,
        doubts=doubts,
        warnings=[*trace.warnings, *assignment.warnings],
        elastic_share=elastic_share,
        mix=mix,
        restart_delay_s_by_profile=measured_s,
        timeline=timeline_of(jobs, arrivals.rows, engine.holdings or ()) if timeline else None,
    )


def check_setting(
    gpus: int | None,
    gpus_per_node: int,
    delay_s: float | None,
    interval_s: float,
    admission: str,
    elastic_share: float,
    seed: int,
) -> None:
    for option, count in (("--gpus", gpus), ("--gpus-per-node", gpus_per_node)):
        if count is not None and not 1 <= count <= MAX_GPUS:
            raise InputError(f"{option} must be from 1 to {MAX_GPUS:,}, not {count}.")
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
    )
