"""Which of a log's tasks are sized together, and what each task is taken to need."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from elastic.common.errors import InputError
from elastic.common.formatting import counted
from elastic.common.tables import Bools, Floats, Ints
from elastic.sizing.usage import KILLED_FOR, Ending, Readings, Usage

MAX_CATEGORIES = 100_000
KILLED_NEED_FACTOR = 2.0
"""What a task that was killed for memory is assumed to need, as a multiple of its limit."""
_STRAY_CORES = 0.1  # load this far above a whole number of cores is taken for noise


def rows_by_category(usage: Usage) -> dict[str, Ints]:
    """Each category's rows in the log's order, with the categories sorted by name."""
    names = sorted(set(usage.category))
    if len(names) > MAX_CATEGORIES:
        raise InputError(
            f"{usage.source}: {len(names):,} categories are over the limit of {MAX_CATEGORIES:,}. "
            "Merge them with --category-pattern, or choose them with --column category=NAME."
        )
    code_of = {name: code for code, name in enumerate(names)}
    codes = np.fromiter(map(code_of.__getitem__, usage.category), np.int64, len(usage))
    ends = np.cumsum(np.bincount(codes))[:-1]
    return dict(zip(names, np.split(np.argsort(codes, kind="stable"), ends), strict=True))


def split_by_gpus(usage: Usage) -> tuple[Usage, dict[str, str]]:
    """Make a category of each GPU count under one name, since a job's needs grow with its GPUs.

    Returns:
        The regrouped tasks, and for each new category the name that it was split from.
    """
    gpus, split_from = usage.gpus_per_node, dict[str, str]()
    if np.isnan(gpus).all():
        return usage, split_from
    categories = list(usage.category)
    for name, rows in rows_by_category(usage).items():
        if name and np.fmin.reduce(gpus[rows]) < np.fmax.reduce(gpus[rows]):
            for row in rows.tolist():
                categories[row] = f"{name} ({_gpu_label(gpus[row])})"
                split_from[categories[row]] = name
    return replace(usage, category=categories), split_from


def _gpu_label(gpus: float) -> str:
    """A GPU count as part of a category's name. `templates/submit.sh` must spell it the same."""
    if np.isnan(gpus):
        return "GPUs unknown"
    return counted(int(gpus), "GPU") if gpus else "no GPU"


@dataclass(frozen=True)
class Sample(Readings):
    """The tasks from which one resource is sized. Each peak is what its task is taken to need."""

    time_s: Floats
    is_assumed: Bools
    """Whether the task was killed, so that its peak is assumed and not measured."""

    def __len__(self) -> int:
        return len(self.time_s)


def sample_of(usage: Usage, resource: str, categories: Iterable[Ints]) -> Sample:
    """What each of the log's tasks needs of a resource, with a peak of NaN if it tells nothing.

    A task that ended early shows only a lower bound on its need. So it is judged against the
    finished tasks of its category. `categories` has the rows of each.
    """
    readings = usage.readings[resource]
    peak, time_s = readings.peak.copy(), usage.time_s.copy()
    if resource == "gpu_memory":
        peak[peak == 0] = np.nan  # the task used no GPU
    is_finished = usage.ending == Ending.FINISHED
    is_killed = usage.ending == KILLED_FOR.get(resource, -1)
    peak[np.isnan(time_s) & ~is_killed] = np.nan
    largest_in_log = np.fmax.reduce(peak)

    for rows in categories:
        if is_finished[rows].all():
            continue
        finished = rows[is_finished[rows] & ~np.isnan(peak[rows])]
        cut_short = rows[~is_finished[rows] & ~is_killed[rows]]
        killed = rows[is_killed[rows]]
        if len(finished):
            # A lower bound is kept only where it can raise the advice.
            peak[cut_short[peak[cut_short] <= np.median(peak[finished])]] = np.nan
        largest_finished = np.fmax.reduce(peak[finished], initial=np.nan)
        # With no limit in the log, the limit at least held all the tasks that did finish.
        default_limit = largest_finished if len(finished) else largest_in_log
        limit = np.nan_to_num(readings.requested[killed], nan=default_limit)
        peak[killed] = np.fmax(KILLED_NEED_FACTOR * np.fmax(limit, peak[killed]), largest_finished)
        time_s[killed] = np.fmax(time_s[killed], time_s[finished].mean() if len(finished) else 0)

    # A killed task held its request for nothing, for as long as it really ran.
    held = np.where(is_killed, np.nan_to_num(readings.requested * usage.time_s), 0)
    tasks = Sample(**vars(readings), time_s=time_s, is_assumed=is_killed)
    killed_tries, killed_held = tasks.killed_tries + is_killed, tasks.killed_held + held
    killed_at = np.fmax(tasks.killed_at, np.where(is_killed, readings.requested, 0))
    return replace(
        tasks, peak=peak, killed_tries=killed_tries, killed_held=killed_held, killed_at=killed_at
    )


def without_stray_load(tasks: Sample) -> Sample:
    """Round cores down where they barely exceed a whole number: one thread often shows as 101%."""
    bounds = np.array([tasks.peak, tasks.peak + tasks.undercount])
    peak, upper = np.where((bounds > 1) & (bounds % 1 <= _STRAY_CORES), np.floor(bounds), bounds)
    return replace(tasks, peak=peak, undercount=upper - peak)
