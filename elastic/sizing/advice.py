"""What each category of a log should ask for."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from elastic.errors import InputError, require_seed
from elastic.sizing import notes
from elastic.sizing.allocation import Allocation, allocate
from elastic.sizing.histogram import Mode
from elastic.sizing.options import Each, resources_to_size, rules_for
from elastic.sizing.samples import Sample, sample_of
from elastic.sizing.usage import POOLED, Usage
from elastic.tables import Ints

MAX_CATEGORIES = 100_000
_STRAY_LOAD = 0.1


@dataclass(frozen=True)
class Sizing:
    source: str
    mode: Mode | None
    allocations: tuple[Allocation, ...]
    """For each resource, the pool of all tasks and then the categories by name."""
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...]

    def of(self, resource: str, category: str = POOLED) -> Allocation:
        for allocation in self.allocations:
            if (allocation.resource, allocation.category) == (resource, category):
                return allocation
        raise InputError(f"{resource} was not sized for {category}.")

    def summary(self) -> list[dict[str, Any]]:
        return [allocation.summary() for allocation in self.allocations]


def size(
    usage: Usage,
    resources: str | Iterable[str] | None = None,
    *,
    mode: Mode | None = None,
    resolution: Each[float] = None,
    time_resolution_s: float | None = None,
    headroom: Each[float] = None,
    maximum: Each[float] = None,
    sizes: Each[Sequence[float]] = None,
    max_retry_rate: float | None = None,
    ladder: bool | None = None,
    last: int | None = None,
    seed: int = 0,
    on_progress: Callable[[int, int], None] | None = None,
) -> Sizing:
    """Choose each category's first allocation and retry size, and score them on held-out tasks.

    Sizes are in MB or cores, and `headroom` and `max_retry_rate` are shares. `resolution`,
    `headroom`, `maximum` and `sizes` may each map a resource to its value. A `ladder` is by
    default only offered, but is used where the retry would otherwise take a node of `maximum`.
    """
    if last is not None and (last < 1 or not usage.is_in_order):
        cause = "must be at least 1" if last < 1 else "needs a log in order of time, unlike this"
        raise InputError(f"--last {cause}. Change or drop it.")
    if ladder and mode in ("throughput", "fixed"):
        raise InputError(f"--ladder minimises waste, so cannot go with --mode {mode}. Drop one.")
    require_seed(seed)
    if last:
        usage = usage.take(np.sort(np.concatenate([r[-last:] for r in _rows(usage).values()])))
    sized = resources_to_size(usage, resources)
    rules = rules_for(
        sized, mode, resolution, time_resolution_s, headroom, maximum, sizes, max_retry_rate
    )
    categories = _rows(usage)
    groups = {POOLED: np.arange(len(usage))} | {n: rows for n, rows in categories.items() if n}

    allocations, unread = [], {}
    for done, (resource, rule) in enumerate(rules.items()):
        tasks = sample_of(usage, resource, categories.values())
        if resource == "cores" and mode is None:
            tasks = _less_stray_load(tasks)
        use_ladder = bool(rule.node and not mode) if ladder is None else ladder
        is_known = ~np.isnan(tasks.peak)
        unread[resource] = ~is_known
        for place, (name, rows) in enumerate(groups.items(), done * len(groups) + 1):
            if len(rows := rows[is_known[rows]]):
                # A pipeline runs its stages in turn, so a pool of categories always drifts.
                check_drift = usage.is_in_order and (name != POOLED or len(groups) == 1)
                allocations.append(
                    allocate(name, resource, tasks[rows], rule, use_ladder, check_drift, seed)
                )
            if on_progress:
                on_progress(place, len(rules) * len(groups))
    return Sizing(
        usage.source,
        mode,
        tuple(allocations),
        tuple(notes.assumptions(usage, rules, allocations)),
        tuple(notes.warnings(usage, rules, allocations, unread, is_all=resources is None)),
    )


def _rows(usage: Usage) -> dict[str, Ints]:
    """Of each category, in the log's order."""
    names = sorted(set(usage.category))
    if len(names) > MAX_CATEGORIES:
        raise InputError(
            f"{usage.source}: {len(names):,} categories are over the limit of {MAX_CATEGORIES:,}. "
            "Merge them with --category-pattern, or choose them with --column category=NAME."
        )
    number = {name: at for at, name in enumerate(names)}
    codes = np.fromiter(map(number.__getitem__, usage.category), np.int64, len(usage))
    ends = np.cumsum(np.bincount(codes))[:-1]
    return dict(zip(names, np.split(np.argsort(codes, kind="stable"), ends), strict=True))


def _less_stray_load(tasks: Sample) -> Sample:
    """A single thread shows as 101% or so, which is no reason to give it a second core."""
    seen, at_most = (
        np.where((cores > 1) & (cores % 1 <= _STRAY_LOAD), np.floor(cores), cores)
        for cores in (tasks.peak, tasks.peak + tasks.readings.rounding)
    )
    return replace(tasks, readings=replace(tasks.readings, peak=seen, rounding=at_most - seen))
