"""The one runner of many replays of a trace, which `compare` and `audit` share."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from elastic.common.diagnostics import ANY_ASSUMPTION
from elastic.common.errors import InputError
from elastic.common.sweep import Execution, Sweep, digest_of
from elastic.common.tables import Ints, nan_as_none, zero_as_nan
from elastic.profiles.store import CachingStore
from elastic.sched import PolicyChoice, PolicyError
from elastic.sched.sim.config import ReplayConfig
from elastic.sched.sim.metrics import JobResults, completion_quantiles_s
from elastic.sched.sim.replaying import simulate, workload_of
from elastic.traces import Trace
from elastic.traces.trace import Grouping, grouping_by, grouping_by_size

LARGE_LOG_JOBS = 20_000  # in so many jobs, random draws even out within one seed


class WorkOnly(NamedTuple):
    """A task that replays nothing, and only finds how long the jobs would take on one GPU."""

    config: ReplayConfig


Task: TypeAlias = ReplayConfig | WorkOnly


@dataclass(frozen=True)
class ReplayInputs:
    """What all the replays of a sweep share, which each worker is sent once."""

    trace: Trace
    store: CachingStore
    policies: dict[str, PolicyChoice]
    """The policies, under the names that the configs give as their `policy`."""
    rows: Ints | None = None
    """If given, each result also has the times of these jobs, in all and by each grouping."""
    groupings: Sequence[Grouping] = ()
    target_rows: Ints | None = None
    """If given, each result also has the mean and every percentile of these jobs' waits."""

    def digest_of(self, task: Task) -> str | None:
        """A digest of only the inputs that a task uses, so a new policy keeps the others' runs."""
        config = task.config if isinstance(task, WorkOnly) else task
        return self._digests[str(config.policy)]

    @cached_property
    def _digests(self) -> dict[str, str | None]:
        digest = hashlib.sha256(ascii((self.trace.assumptions, self.store.digest())).encode())
        for column in (
            *vars(self.trace).values(),
            self.trace.has_work(),
            self.rows,
            self.target_rows,
        ):
            if isinstance(column, np.ndarray):
                digest.update(column.tobytes())
            elif isinstance(column, list):
                digest.update(ascii(column).encode())
        return {
            name: digest_of([policy.kind], policy.parameters, digest.hexdigest())
            for name, policy in self.policies.items()
        }


def only_rows(trace: Trace, rows: Ints) -> Trace:
    """A copy of a trace in which the other rows have no GPUs, so that every replay skips them."""
    gpus = np.zeros_like(trace.gpus)
    gpus[rows] = trace.gpus[rows]
    return replace(trace, gpus=gpus)


def replay_runner(
    inputs: ReplayInputs, execution: Execution | None, *, survives_failures: bool = False
) -> Sweep[Task]:
    """A sweep whose `run` takes any `ReplayConfig`s, and whose `results` are their figures.

    With `survives_failures`, a replay that crashes gives `{"error": ...}`, and the others go on.
    """
    return Sweep(
        _run_or_error if survives_failures else _run,
        inputs,
        inputs.digest_of,
        [policy.kind for policy in inputs.policies.values()],
        execution or Execution(),
        is_lasting=lambda result: "error" not in result,
    )


def _run_or_error(inputs: ReplayInputs, task: Task) -> dict[str, Any]:
    try:
        return _run(inputs, task)
    except InputError:
        raise
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}".removesuffix(".")}


def _run(inputs: ReplayInputs, task: Task) -> dict[str, Any]:
    """Do one task in a worker, and give its result as JSON can hold it."""
    if isinstance(task, WorkOnly):
        arrivals = workload_of(inputs.trace, task.config, inputs.store).arrivals
        return {"one_gpu_hours": float(arrivals.one_gpu_length_s().sum()) / 3600}
    policy = inputs.policies[str(task.policy)]
    try:
        outcome = simulate(inputs.trace, replace(task, policy=policy), inputs.store)
    except PolicyError as error:
        where = f" on {task.gpus:,} GPUs" if task.gpus else ""
        raise PolicyError(f"{policy.name}{where}: {error}") from None
    result: dict[str, Any] = {
        "metrics": asdict(outcome.metrics),
        "assumptions": [asdict(one) for one in outcome.select(*ANY_ASSUMPTION)],
        "elastic_gpu_hours_share": outcome.elastic_gpu_hours_share,
    }
    if outcome.team:
        result["metrics"] |= asdict(outcome.team)
    if inputs.trace.logged_wait_s is not None and len(outcome.jobs.job_id) == len(inputs.trace):
        result["queue_s"] = _queue_s_by_group(inputs.trace, outcome.jobs)
    if outcome.timeline:
        result["timeline"] = asdict(outcome.timeline)
        result["jct_quantiles_s"] = completion_quantiles_s(outcome.jobs)
    if inputs.rows is not None:
        result |= _times_of(outcome.jobs, inputs.rows, inputs.groupings)
    if inputs.target_rows is not None:
        wait_s = outcome.jobs.waited_s[inputs.target_rows]
        result["avg_wait_s"] = float(wait_s.mean())
        result["wait_percentiles_s"] = np.percentile(wait_s, range(100)).tolist()
    return result


def checked_groupings(trace: Trace) -> list[Grouping]:
    """The groupings in which a baseline is checked: by partition, if any, and by size."""
    by_partition = [grouping_by(trace, "partition")] if trace.partition else []
    return [*by_partition, grouping_by_size(trace.gpus)]


def _queue_s_by_group(trace: Trace, jobs: JobResults) -> dict[str, list[float | None]]:
    """Each group's mean wait for its first start, over the jobs whose logged wait is known."""
    queue_s, means_s = jobs.start_time - jobs.submit_time, {}
    rows = np.flatnonzero(np.isfinite(queue_s + trace.amounts("logged_wait_s")))
    for grouping in checked_groupings(trace):
        counts = zero_as_nan(grouping.sums(rows))
        means_s[grouping.by] = nan_as_none(grouping.sums(rows, queue_s[rows]) / counts)
    return means_s


def _times_of(jobs: JobResults, rows: Ints, groupings: Sequence[Grouping]) -> dict[str, Any]:
    """The fields of `JobTimes` under `times`, and each group's total wait and completion time."""
    wait_s, jct_s = jobs.waited_s[rows], (jobs.finish_time - jobs.submit_time)[rows]
    gpu_hours = jobs.gpu_seconds[rows].sum() / 3600
    times = np.array([wait_s.mean(), np.percentile(wait_s, 99), jct_s.mean(), gpu_hours])
    return {"times": times.tolist()} | {
        grouping.by: [grouping.sums(rows, wait_s).tolist(), grouping.sums(rows, jct_s).tolist()]
        for grouping in groupings
    }
