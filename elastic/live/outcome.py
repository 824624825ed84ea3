"""What a run leaves: a replay's metrics, a trace, a decision log, and measurements for `fit`."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from elastic.common.diagnostics import ASSUMPTION, Diagnostic
from elastic.common.files import atomic_writer
from elastic.common.tables import write_table
from elastic.live.mailbox import Results, read_results
from elastic.live.records import JobRecord, RunInfo
from elastic.live.store import StateStore
from elastic.profiles import Measurements, Point
from elastic.sched import JobResults, Outcome, decision_log, write_jobs
from elastic.sched.decision import Decision
from elastic.sched.sim.metrics import measure
from elastic.sched.sim.timeline import timeline_of
from elastic.sched.throughput.learning import LearningScope

_REPLAY_STATUS = {"finished": "completed", "declined": "dropped", None: "waiting"}
_SPEC_COLUMNS = (
    *("submit_time", "gpus", "batch", "min_gpus", "max_gpus", "min_batch", "max_batch"),
    *("profile", "deadline", "user", "account"),
)


@dataclass(frozen=True)
class RunOutcome(Outcome):
    """The result of a real run: a replay's `Outcome` with measured figures, and how jobs ended."""

    device: str = "cuda"
    """What the jobs ran on: `cuda` or `cpu`."""
    failed: int = 0
    """The count of jobs that failed, with no retries left."""
    cancelled: int = 0
    """The count of jobs that their user cancelled."""
    failures: list[dict[str, str]] = field(default_factory=list)
    """The `name`, the `reason` and the path of the `log` of each job that failed."""
    not_run: list[dict[str, str]] = field(default_factory=list)
    """The `name` and `reason` of each job that comes after one that did not finish."""
    waiting: list[dict[str, str]] = field(default_factory=list)
    """The `name` and `reason` of each job that was edited while paused, or comes after one."""
    results: dict[str, Results] = field(default_factory=dict)
    """The values that each job reported, by the job's name."""
    state: str = ""
    """The state folder, which holds the run's files."""

    @property
    def is_success(self) -> bool:
        """Whether no job failed, was not run, or still waits."""
        return not (self.failed or self.not_run or self.waiting)


def finish_run(store: StateStore, info: RunInfo, learn: LearningScope | None) -> RunOutcome:
    """Measure a run that is over, and write its files into the state folder."""
    records = store.records()
    outcome = replace(_outcome_of(records, store, info), learn=learn)
    write_jobs(outcome.jobs, store.folder / "jobs.csv")
    decisions = [decision for record in records for decision in _decisions_of(record)]
    with decision_log(store.folder / "decisions.jsonl") as write:
        for decision in sorted(decisions, key=lambda one: (one.time, bool(one.placement))):
            write(decision)
    _write_trace([record for record in records if record.ending == "finished"], store, info)
    _write_measurements(records, store, info)
    return outcome


def _outcome_of(records: Sequence[JobRecord], store: StateStore, info: RunInfo) -> RunOutcome:
    by_ending: dict[str | None, list[dict[str, str]]] = defaultdict(list)
    results, restarts_s = {}, []
    for record in records:
        summary = {"name": record.spec.name, "reason": record.reason}
        if record.ending == "failed":
            summary["log"] = str(store.log_of(record))
        by_ending[record.ending].append(summary)
        if reported := read_results(store.results_of(record)):
            results[record.spec.name] = reported
        if (restart_s := record.measured_restart_s(info)) is not None:
            restarts_s.append(restart_s)

    jobs, declined = _job_results(records, info), len(by_ending["declined"])
    metrics = replace(measure(jobs, info.gpus, declined), sjs_efficiency=None)
    # A replay counts the jobs that did not finish in other ways, since none of its jobs can fail.
    metrics = replace(metrics, dropped=declined, drop_ratio=declined / len(records), skipped=0)
    arrival_order = np.argsort(jobs.submit_time, kind="stable")
    holdings: list[float] = []
    for index, row in enumerate(arrival_order):
        for attempt in records[row].started_attempts:
            holdings += [index, attempt.started_s or 0, attempt.ended_s or 0, attempt.gpus]
    has_elastic_jobs = any(record.spec.elastic for record in records)
    return RunOutcome(
        policy=info.policy,
        gpus=info.gpus,
        gpus_per_node=info.gpus_per_node,
        restart_delay_s=float(np.median(restarts_s)) if restarts_s else None,  # type: ignore[arg-type]
        interval_s=0.0,
        admission="queue",
        seed=0,
        metrics=metrics,
        jobs=jobs,
        skipped_by_reason={},
        jobs_by_profile=dict(Counter(one.spec.profile for one in records if one.spec.profile)),
        diagnostics=[Diagnostic("live.slowdown", ASSUMPTION)] if has_elastic_jobs else [],
        timeline=timeline_of(jobs, arrival_order, holdings, info.began_s),
        device=info.device,
        failed=len(by_ending["failed"]),
        cancelled=len(by_ending["cancelled"]),
        failures=by_ending["failed"],
        not_run=by_ending["not run"],
        waiting=by_ending[None],
        results=results,
        state=str(store.folder),
    )


def _job_results(records: Sequence[JobRecord], info: RunInfo) -> JobResults:
    """Each job's times, as a replay gives them. An array of floats turns None into NaN."""
    specs = [record.spec for record in records]
    started = [record.started_attempts for record in records]
    ends_s = [one.attempts[-1].ended_s if one.ending == "finished" else None for one in records]
    finish_s = np.array(ends_s, float)
    submit_s = np.array([spec.submit_time for spec in specs], float)
    length_s = np.array([_length_s(record, info) for record in records], float)
    run_time_s = [sum(one.run_time_s for one in attempts) for attempts in started]
    gpu_seconds = [sum(one.gpus * one.run_time_s for one in attempts) for attempts in started]
    return JobResults(
        job_id=[spec.name for spec in specs],
        status=np.array([_REPLAY_STATUS.get(record.ending, record.ending) for record in records]),
        submit_time=submit_s,
        start_time=np.array([own[0].started_s if own else None for own in started], float),
        finish_time=finish_s,
        gpu_seconds=np.array(gpu_seconds, float),
        restarts=np.array([record.restarts for record in records]),
        length_s=length_s,
        one_gpu_length_s=length_s * [spec.gpus for spec in specs],
        deadline=np.array([spec.deadline for spec in specs], float),
        waited_s=np.nan_to_num(finish_s - submit_s - run_time_s),
        is_elastic=np.array([spec.elastic for spec in specs], bool),
        user=[spec.user or "" for spec in specs],
        account=[spec.account or "" for spec in specs],
        partition=[spec.partition or "" for spec in specs],
    )


def _length_s(record: JobRecord, info: RunInfo) -> float:
    """A job's run time on the GPUs and batch that it asked for: measured, or else estimated."""
    spec, last_status, attempts = record.spec, record.status, record.current_attempts
    if not last_status:
        return record.started_attempts[-1].run_time_s if record.started_attempts else 0.0
    for attempt in attempts:
        is_as_asked = attempt.gpus == spec.gpus and spec.batch in (None, attempt.batch)
        if is_as_asked and attempt.status and attempt.status.step_s:
            return last_status.samples / attempt.status.batch * attempt.status.step_s
    restart_s = record.measured_restart_s(info) or 0
    gpu_seconds = sum(one.gpus * max(0, one.run_time_s - restart_s) for one in attempts)
    return spec.duration or gpu_seconds / spec.gpus


def _decisions_of(record: JobRecord) -> Iterator[Decision]:
    """A job's lines of the decision log: each launch, each early stop, and any refusal."""
    name = record.spec.name
    for attempt in record.attempts:
        if attempt.end == "void":
            continue
        per_node, extra = divmod(attempt.gpus, attempt.nodes)
        counts = [per_node + 1 if node < extra else per_node for node in range(attempt.nodes)]
        placement, status = tuple(enumerate(counts)), attempt.status
        batch, local_batch = (status.batch, status.local_batch) if status else (None, None)
        yield Decision(attempt.launched_s, name, placement, batch, local_batch, attempt.reason)
        if attempt.end != "finished":
            reason = attempt.stop_reason or str(attempt.end)
            yield Decision(attempt.ended_s or 0, name, (), batch, 0, reason)
    if record.ending == "declined":
        yield Decision(record.spec.submit_time, name, (), 0, 0, record.reason)


def _write_trace(finished: Sequence[JobRecord], store: StateStore, info: RunInfo) -> None:
    """Write the finished jobs as a trace for `replay`, without the columns that no job fills."""
    specs = [record.spec for record in finished]
    optional = {name: [getattr(spec, name) for spec in specs] for name in _SPEC_COLUMNS}
    optional["eligible_time"] = _eligible_times_s(finished)
    columns: dict[str, Sequence[str | float]] = {"job_id": [spec.name for spec in specs]}
    for name, cells in optional.items():
        if any(cell is not None for cell in cells):
            columns[name] = ["" if cell is None else cell for cell in cells]
    columns["duration"] = [_length_s(record, info) for record in finished]
    columns["elastic"] = [str(spec.elastic).lower() for spec in specs]
    columns["restart_delay"] = [record.measured_restart_s(info) or 0 for record in finished]
    with atomic_writer(store.folder / "trace.csv") as stream:
        write_table(stream, columns)


def _eligible_times_s(finished: Sequence[JobRecord]) -> list[float | None]:
    """When each job could first run. A trace has no `after`, so these times stand in for it."""
    finish_s: dict[str, float] = defaultdict(float)
    for record in finished:
        for name in record.spec.names:
            finish_s[name] = max(finish_s[name], record.attempts[-1].ended_s or 0)
    times_s = []
    for spec in (record.spec for record in finished):
        waits_s = [finish_s[name] for name in spec.after]
        times_s.append(max(spec.ready_s, *waits_s) if waits_s else spec.eligible_time)
    return times_s


def _write_measurements(records: Sequence[JobRecord], store: StateStore, info: RunInfo) -> None:
    """Write the step times that jobs reported: a file for each profile, or each job with none."""
    points: dict[str, list[Point]] = defaultdict(list)
    for record in records:
        for attempt in record.attempts:
            status = attempt.status
            # A step of several passes does not tell the time of one pass with its communication.
            if not (status and status.step_s) or (status.passes > 1 and attempt.gpus > 1):
                continue
            point = Point(
                gpus=attempt.gpus,
                nodes=attempt.nodes,
                local_batch=status.local_batch,
                step_time=status.step_s / status.passes,
                passes=status.passes,
                device=info.device,
            )
            points[record.spec.profile or store.folder_of(record).name].append(point)
    for name, own in points.items():
        path = store.folder / "measurements" / f"{name}.measurements.json"
        Measurements(name=name, points=tuple(own)).save(path)
