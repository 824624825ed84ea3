"""What happened to each job, the figures that sum it up, and the files that hold the results."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from elastic.clusters.log_rows import EARLIER_RUN
from elastic.common.files import StrPath, atomic_writer
from elastic.common.tables import Bools, Floats, Ints, write_table
from elastic.sched.decision import Decision
from elastic.sched.sim.engine import Engine
from elastic.sched.sim.progress import SAME_TIME_S
from elastic.sched.sim.workload import Arrivals

_SHORTEST_JOB_S = 10.0  # or jobs that die at once would set every percentile of slowdown
_MOST_QUANTILES = 1000
_COLUMNS = ("submit_time", "start_time", "finish_time", "status", "gpu_seconds", "restarts")
_LABELS = ("user", "account", "partition")


@dataclass(frozen=True, eq=False)
class JobResults:
    """What happened to each job: a column for each field, in the order of the trace's rows.

    Times are in seconds on the trace's clock. A time that never came is NaN.

    Attributes:
        job_id: The job's ID in the trace.
        status: `completed`; `preempted` if a higher tier cancelled it; `dropped` if it was turned
            away; or `skipped` if it was not replayed. The earlier rows of a requeued job are
            `requeued`, and its last row has its results.
        submit_time: When it was submitted.
        start_time: When it first got GPUs.
        finish_time: When its work was done, or it was cancelled.
        gpu_seconds: The GPUs that it held, times the time that it held them, restarts included.
        restarts: Its placements after the first.
        length_s: Its run time on the GPUs and batch that it asked for.
        one_gpu_length_s: Its run time on one GPU, at its best allowed batch.
        deadline: When it was due, or NaN if it had no deadline.
        waited_s: All the time that it held no GPU: before its start, and while preempted.
        is_elastic: Whether it could be resized, by a policy that does so.
        user: Who submitted it, or "" where the trace does not say.
        account: Its account. The whole column is None if the trace has no accounts.
        partition: Its partition. The whole column is None if the trace has no partitions.
    """

    job_id: list[str]
    status: NDArray[np.str_]
    submit_time: Floats
    start_time: Floats
    finish_time: Floats
    gpu_seconds: Floats
    restarts: Ints
    length_s: Floats
    one_gpu_length_s: Floats
    deadline: Floats
    waited_s: Floats
    is_elastic: Bools
    user: list[str] | None
    account: list[str] | None
    partition: list[str] | None

    @classmethod
    def of(cls, arrivals: Arrivals, engine: Engine) -> "JobResults":
        """Put the results of an engine that has run back in the order of the trace's rows."""
        trace = arrivals.trace

        def by_row(values: Sequence[float] | Floats, otherwise: float = math.nan) -> Floats:
            column = np.full(len(trace), otherwise)
            column[arrivals.rows] = values
            return column

        finish_s, length_s = by_row(engine.finish_s), by_row(arrivals.length_s)
        is_skipped, is_unfinished = np.isnan(length_s), np.isnan(finish_s)
        is_requeued = trace.left_out.get(EARLIER_RUN, np.zeros(len(trace), bool))
        endings = [is_requeued, is_skipped, is_unfinished, by_row(engine.is_cancelled, 0.0) > 0]
        return cls(
            job_id=trace.job_id,
            status=np.select(endings, ["requeued", "skipped", "dropped", "preempted"], "completed"),
            submit_time=trace.submit_time,
            start_time=by_row(engine.start_s),
            finish_time=finish_s,
            gpu_seconds=by_row(engine.gpu_seconds, 0.0) * trace.card_shares(),
            restarts=by_row(engine.restarts, 0.0).astype(np.int64),
            length_s=length_s,
            one_gpu_length_s=by_row(arrivals.one_gpu_length_s()) * trace.card_shares(),
            deadline=trace.deadline,
            waited_s=by_row(engine.waited_s, 0.0),
            is_elastic=by_row(arrivals.is_elastic().astype(float), 0.0) > 0,
            user=trace.user,
            account=trace.account,
            partition=trace.partition,
        )


@dataclass(frozen=True)
class Metrics:
    """The figures that sum up a replay or a live run.

    Times are in seconds. Averages and percentiles are over the completed jobs, and are None if
    there are none. Those of waits also take in the `preempted` jobs.

    Attributes:
        jobs: The jobs of the trace, which are `completed` + `preempted` + `dropped` + `skipped`.
        completed: The jobs that finished their work.
        dropped: The jobs that were turned away, by the policy or under `admission="drop"`.
        skipped: The jobs that were not replayed, such as those larger than the cluster.
        avg_jct_s, p50_jct_s, p99_jct_s: Job completion time, from submission to finish.
        avg_queue_s, p99_queue_s: The time from submission to the first start.
        makespan_s: The time from the first submission to the last finish.
        gpu_hours: The GPUs held, times the time that they were held, restarts included.
        utilisation: That, over the cluster's GPUs times the makespan.
        sjs_efficiency: The completed jobs' run times on one GPU, over the GPU time that was held.
        drop_ratio: `dropped` over all the jobs that were not skipped.
        restarts: The placements after each job's first.
        p50_slowdown, p95_slowdown, p99_slowdown, max_slowdown: A job's completion time over its
            run time as it asked, which counts as at least 10 s.
        worst_job: The ID of the job with the largest slowdown.
        deadlines: The jobs that arrived with a deadline.
        deadlines_met: The jobs that finished by their deadlines.
        avg_wait_s, p99_wait_s: All the time that a job held no GPU, with its pauses.
        declined: Of the dropped jobs, those that the policy turned away, as `deadline` does.
        preempted: The jobs that a higher tier cancelled.
    """

    jobs: int
    completed: int
    dropped: int
    skipped: int
    avg_jct_s: float | None
    p50_jct_s: float | None
    p99_jct_s: float | None
    avg_queue_s: float | None
    p99_queue_s: float | None
    makespan_s: float
    gpu_hours: float
    utilisation: float | None
    sjs_efficiency: float | None
    drop_ratio: float
    restarts: int
    p50_slowdown: float | None
    p95_slowdown: float | None
    p99_slowdown: float | None
    max_slowdown: float | None
    worst_job: str | None
    deadlines: int
    deadlines_met: int
    avg_wait_s: float | None
    p99_wait_s: float | None
    declined: int
    preempted: int = 0


def measure(jobs: JobResults, gpus: float, declined: int) -> Metrics:
    """Sum up the jobs of a cluster of so many GPUs, of which the policy `declined` so many."""
    done, arrived = jobs.status == "completed", ~np.isnan(jobs.length_s)
    ran = done | (jobs.status == "preempted")
    completed, ended, dropped = int(done.sum()), int(ran.sum()), int((arrived & ~ran).sum())
    jct_s = (jobs.finish_time - jobs.submit_time)[done]
    queue_s = (jobs.start_time - jobs.submit_time)[ran]
    slowdown = jct_s / np.maximum(jobs.length_s[done], _SHORTEST_JOB_S)
    gpu_seconds = float(jobs.gpu_seconds.sum())
    makespan_s = 0.0
    if completed:
        makespan_s = float(jobs.finish_time[done].max() - jobs.submit_time[arrived].min())
    return Metrics(
        jobs=int((jobs.status != "requeued").sum()),
        completed=completed,
        dropped=dropped,
        skipped=int((jobs.status == "skipped").sum()),
        avg_jct_s=_ratio(jct_s.sum(), completed),
        p50_jct_s=_percentile(jct_s, 50),
        p99_jct_s=_percentile(jct_s, 99),
        avg_queue_s=_ratio(queue_s.sum(), ended),
        p99_queue_s=_percentile(queue_s, 99),
        makespan_s=makespan_s,
        gpu_hours=gpu_seconds / 3600,
        utilisation=_ratio(gpu_seconds, gpus * makespan_s),
        sjs_efficiency=_ratio(jobs.one_gpu_length_s[done].sum(), gpu_seconds),
        drop_ratio=_ratio(dropped, ended + dropped) or 0.0,
        restarts=int(jobs.restarts.sum()),
        p50_slowdown=_percentile(slowdown, 50),
        p95_slowdown=_percentile(slowdown, 95),
        p99_slowdown=_percentile(slowdown, 99),
        max_slowdown=_percentile(slowdown, 100),
        worst_job=jobs.job_id[np.flatnonzero(done)[slowdown.argmax()]] if completed else None,
        deadlines=int((arrived & ~np.isnan(jobs.deadline)).sum()),
        deadlines_met=int((done & (jobs.finish_time <= jobs.deadline + SAME_TIME_S)).sum()),
        avg_wait_s=_ratio(jobs.waited_s[ran].sum(), ended),
        p99_wait_s=_percentile(jobs.waited_s[ran], 99),
        declined=declined,
        preempted=ended - completed,
    )


@dataclass(frozen=True)
class TeamMetrics:
    """How the elastic accounts' jobs did, and how all others did.

    Attributes:
        team_jobs: How many jobs of those accounts completed.
        team_jct_s: Their average completion time, or None if there are none.
        others_jct_s: The same for all other jobs.
        team_gpu_hours: The GPU-hours that those accounts held.
    """

    team_jobs: int
    team_jct_s: float | None
    others_jct_s: float | None
    team_gpu_hours: float


def measure_team(jobs: JobResults, is_team: Bools) -> TeamMetrics:
    """Sum up the jobs that are one team's, apart from the rest."""
    jct_s, done = jobs.finish_time - jobs.submit_time, jobs.status == "completed"
    team_s, others_s = jct_s[done & is_team], jct_s[done & ~is_team]
    return TeamMetrics(
        team_jobs=team_s.size,
        team_jct_s=_ratio(team_s.sum(), team_s.size),
        others_jct_s=_ratio(others_s.sum(), others_s.size),
        team_gpu_hours=float(jobs.gpu_seconds[is_team].sum()) / 3600,
    )


def _ratio(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None


def _percentile(values: Floats, percent: float) -> float | None:
    return float(np.percentile(values, percent)) if values.size else None


def completion_quantiles_s(jobs: JobResults) -> list[float]:
    """The completed jobs' completion times, thinned by `quantiles_of`."""
    return quantiles_of((jobs.finish_time - jobs.submit_time)[jobs.status == "completed"])


def quantiles_of(values: Floats) -> list[float]:
    """Up to 1,000 of the values in rising order, at even steps of rank."""
    count = min(len(values), _MOST_QUANTILES)
    ranks = -(-np.arange(1, count + 1) * len(values) // max(count, 1))
    quantiles: list[float] = np.sort(values)[ranks - 1].tolist()
    return quantiles


def write_jobs(jobs: JobResults, path: StrPath) -> None:
    """Write each job's results as a row of a CSV file, as `--jobs-out` does.

    The columns are `job_id`, `submit_time`, `start_time`, `finish_time`, `status`, `gpu_seconds`,
    `restarts`, `user`, `account`, `partition` and `elastic`.

    Args:
        jobs: The `jobs` of an `Outcome`.
        path: The file, which appears only once it is whole.
    """
    columns = {name: getattr(jobs, name).tolist() for name in _COLUMNS}
    columns |= {name: getattr(jobs, name) or [""] * len(jobs.job_id) for name in _LABELS}
    columns["elastic"] = np.where(jobs.is_elastic, "true", "false").tolist()
    is_job = (jobs.status != "requeued").tolist()
    cells = {
        name: compress(one, is_job) for name, one in {"job_id": jobs.job_id, **columns}.items()
    }
    with atomic_writer(Path(path)) as stream:
        write_table(stream, cells)


@contextmanager
def decision_log(path: StrPath) -> Iterator[Callable[[Decision], None]]:
    """Write a replay's decisions to a file as JSON Lines, as `--decisions-out` does.

        with decision_log("decisions.jsonl") as write:
            replay(trace, on_decision=write)

    Args:
        path: The file, which appears once the block ends without an error.

    Yields:
        A function that writes one `Decision` as one line.
    """
    with atomic_writer(Path(path)) as stream:

        def write(decision: Decision) -> None:
            line = decision._asdict() | {"placement": dict(decision.placement)}
            stream.write(json.dumps(line) + "\n")

        yield write
