"""What a run leaves: a replay's metrics, a trace, a decision log, and measurements for `fit`."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from elastic.common.diagnostics import ASSUMPTION, Diagnostic
from elastic.common.files import atomic_writer
from elastic.common.tables import Floats, write_table
from elastic.live import estimates
from elastic.live.ledger import Ledger
from elastic.live.records import JobRecord, Run, Setting
from elastic.live.reporting import Results, read_results
from elastic.profiles import Measurements, Point
from elastic.sched import JobResults, Outcome, decision_log, write_jobs
from elastic.sched.decision import Decision
from elastic.sched.sim.metrics import measure
from elastic.sched.sim.timeline import timeline_of
from elastic.sched.throughput.learning import LearningScope

_STATUS = {"finished": "completed", "declined": "dropped", None: "waiting"}
_SLOWDOWN = Diagnostic("live.slowdown", ASSUMPTION)
_AS_GIVEN = (
    *("submit_time", "gpus", "batch", "min_gpus", "max_gpus", "min_batch", "max_batch"),
    *("profile", "deadline", "user", "account"),
)


@dataclass(frozen=True)
class RunOutcome(Outcome):
    """Measured, where an `Outcome` is simulated."""

    device: str = "cuda"
    failed: int = 0
    cancelled: int = 0
    failures: list[dict[str, str]] = field(default_factory=list)
    """Each with the job's `name`, the `reason` and its `log`."""
    not_run: list[dict[str, str]] = field(default_factory=list)
    """Each with the `name` and the `reason` of a job that comes after one that did not finish."""
    waiting: list[dict[str, str]] = field(default_factory=list)
    """The same, of paused jobs that were edited, and of those that come after them."""
    results: dict[str, Results] = field(default_factory=dict)
    """What jobs have reported, by their names."""
    state: str = ""
    """The folder that holds the run's files."""

    @property
    def is_success(self) -> bool:
        return not (self.failed or self.not_run or self.waiting)


def outcome_of(ledger: Ledger, setting: Setting, learn: LearningScope | None) -> RunOutcome:
    records = ledger.records()
    jobs, endings = _results(records, setting), [record.ending for record in records]
    declined = endings.count("declined")
    metrics = replace(
        measure(jobs, setting.gpus, declined),
        dropped=declined,
        skipped=0,
        drop_ratio=declined / len(records),
        sjs_efficiency=None,
    )
    order = np.argsort(jobs.submit_time, kind="stable")
    holdings = [
        value
        for index, row in enumerate(order)
        for run in records[row].started
        for value in (index, run.started_s or 0, run.ended_s or 0, run.gpus)
    ]
    delays_s = [
        s for one in records if (s := estimates.measured_restart_s(one, setting)) is not None
    ]
    return RunOutcome(
        policy=setting.policy,
        gpus=setting.gpus,
        gpus_per_node=setting.gpus_per_node,
        restart_delay_s=float(np.median(delays_s)) if delays_s else None,  # type: ignore[arg-type]
        interval_s=0.0,
        admission="queue",
        seed=0,
        metrics=metrics,
        jobs=jobs,
        skipped_by_reason={},
        jobs_by_profile=dict(Counter(one.spec.profile for one in records if one.spec.profile)),
        diagnostics=[_SLOWDOWN] if any(one.spec.elastic for one in records) else [],
        timeline=timeline_of(jobs, order, holdings, setting.began_s),
        learn=learn,
        device=setting.device,
        failed=endings.count("failed"),
        cancelled=endings.count("cancelled"),
        failures=[
            {"name": one.spec.name, "reason": one.reason, "log": str(ledger.log_of(one))}
            for one in records
            if one.ending == "failed"
        ],
        not_run=_reasons(one for one in records if one.ending == "not run"),
        waiting=_reasons(one for one in records if one.ending is None),
        results={
            one.spec.name: own for one in records if (own := read_results(ledger.results_of(one)))
        },
        state=str(ledger.folder),
    )


def _reasons(records: Iterable[JobRecord]) -> list[dict[str, str]]:
    return [{"name": record.spec.name, "reason": record.reason} for record in records]


def write_files(ledger: Ledger, setting: Setting, outcome: RunOutcome) -> None:
    records, folder = ledger.records(), ledger.folder
    write_jobs(outcome.jobs, folder / "jobs.csv")
    with decision_log(folder / "decisions.jsonl") as write:
        for decision in sorted(
            (one for record in records for one in _decisions(record)),
            key=lambda one: (one.time, bool(one.placement)),
        ):
            write(decision)
    finished = [record for record in records if record.ending == "finished"]
    with atomic_writer(folder / "trace.csv") as stream:
        columns = {name: [getattr(one.spec, name) for one in finished] for name in _AS_GIVEN}
        columns["eligible_time"] = _eligible_s(finished)
        columns = {
            name: ["" if cell is None else cell for cell in cells]
            for name, cells in columns.items()
            if any(cell is not None for cell in cells)
        }
        columns["duration"] = [_length_s(one, setting) for one in finished]
        columns["elastic"] = [str(one.spec.elastic).lower() for one in finished]
        columns["restart_delay"] = [
            estimates.measured_restart_s(one, setting) or 0 for one in finished
        ]
        write_table(stream, {"job_id": [one.spec.name for one in finished], **columns})
    points: dict[str, list[Point]] = defaultdict(list)
    for record in records:
        name = record.spec.profile or ledger.folder_of(record).name
        points[name] += [point for run in record.runs if (point := _point(run, setting))]
    for name, own in points.items():
        if own:
            Measurements(name=name, points=tuple(own)).save(
                folder / "measurements" / f"{name}.measurements.json"
            )


def _eligible_s(finished: Sequence[JobRecord]) -> list[float | None]:
    """A trace has no `after`, so a job is eligible from when those before it had finished."""
    finish_s: dict[str, float] = defaultdict(float)
    for record in finished:
        for name in record.spec.names:
            finish_s[name] = max(finish_s[name], record.runs[-1].ended_s or 0)
    return [
        max(spec.ready_s, *(finish_s[name] for name in spec.after))
        if spec.after
        else spec.eligible_time
        for spec in (record.spec for record in finished)
    ]


def _results(records: Sequence[JobRecord], setting: Setting) -> JobResults:
    def column(values: Iterable[float | None]) -> Floats:
        return np.array([math.nan if value is None else value for value in values], float)

    finish_s = column(one.runs[-1].ended_s if one.ending == "finished" else None for one in records)
    submit_s = column(one.spec.submit_time for one in records)
    length_s = column(_length_s(one, setting) for one in records)
    return JobResults(
        job_id=[one.spec.name for one in records],
        status=np.array([_STATUS.get(one.ending, one.ending) for one in records]),
        submit_time=submit_s,
        start_time=column(one.started[0].started_s if one.started else None for one in records),
        finish_time=finish_s,
        gpu_seconds=column(sum(run.gpus * _held_s(run) for run in one.started) for one in records),
        restarts=np.array([max(0, len(one.started) - 1) for one in records]),
        length_s=length_s,
        one_gpu_length_s=length_s * [one.spec.gpus for one in records],
        deadline=column(one.spec.deadline for one in records),
        waited_s=np.nan_to_num(
            finish_s - submit_s - column(sum(map(_held_s, one.started)) for one in records)
        ),
        user=[one.spec.user or "" for one in records],
        account=[one.spec.account or "" for one in records],
        partition=[one.spec.partition or "" for one in records],
    )


def _held_s(run: Run) -> float:
    return (run.ended_s or 0) - (run.started_s or 0)


def _length_s(record: JobRecord, setting: Setting) -> float:
    """On the GPUs and batch that it asked for."""
    spec, last = record.spec, record.status
    if not (last and record.started):
        return _held_s(record.started[-1]) if record.started else 0.0
    for run in record.current_runs:
        if (
            run.gpus == spec.gpus
            and spec.batch in (None, run.batch)
            and run.status
            and run.status.step_s
        ):
            return last.samples / run.status.batch * run.status.step_s
    delay_s = estimates.measured_restart_s(record, setting) or 0
    return (
        spec.duration
        or sum(run.gpus * max(0, _held_s(run) - delay_s) for run in record.current_runs) / spec.gpus
    )


def _decisions(record: JobRecord) -> Iterator[Decision]:
    name = record.spec.name
    for run in record.runs:
        if run.end == "void":
            continue
        share, rest = divmod(run.gpus, run.nodes)
        placement = tuple((node, share + (node < rest)) for node in range(run.nodes))
        batch, local_batch = (
            (run.status.batch, run.status.local_batch) if run.status else (None, None)
        )
        yield Decision(run.launched_s, name, placement, batch, local_batch, run.reason)
        if run.end != "finished":
            yield Decision(run.ended_s or 0, name, (), batch, 0, run.stop_reason or str(run.end))
    if record.ending == "declined":
        yield Decision(record.spec.submit_time, name, (), 0, 0, record.reason)


def _point(run: Run, setting: Setting) -> Point | None:
    """A step that accumulates does not tell the time of one pass with its communication."""
    status = run.status
    if not (status and status.step_s) or (status.passes > 1 and run.gpus > 1):
        return None
    return Point(
        gpus=run.gpus,
        nodes=run.nodes,
        local_batch=status.local_batch,
        step_time=status.step_s / status.passes,
        passes=status.passes,
        device=setting.device,
    )
