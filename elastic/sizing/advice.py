"""What each category of a log should ask for."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from elastic.common.diagnostics import Diagnosed
from elastic.common.errors import InputError, require_seed
from elastic.common.tables import Ints
from elastic.sizing.allocation import Allocation, allocate
from elastic.sizing.categories import rows_by_category, split_by_gpus
from elastic.sizing.diagnostics import advice_warnings, assumptions, reading_warnings
from elastic.sizing.histogram import Mode
from elastic.sizing.options import Each, resources_to_size, rules_for
from elastic.sizing.samples import Sample, sample_of
from elastic.sizing.usage import POOLED, Usage

_STRAY_LOAD = 0.1


@dataclass(frozen=True)
class Sizing(Diagnosed):
    source: str
    mode: Mode | None
    allocations: tuple[Allocation, ...]
    """For each resource, the pool of all tasks and then the categories by name."""
    whole_names: tuple[Allocation, ...] = ()
    """For each name that was split by its counts of GPUs, one size for all its tasks."""

    def of(self, resource: str, category: str = POOLED) -> Allocation:
        for allocation in (*self.allocations, *self.whole_names):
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
    usage, origins = split_by_gpus(usage)
    if last:
        latest = [rows[-last:] for rows in rows_by_category(usage).values()]
        usage = usage.take(np.sort(np.concatenate(latest)))
    sized = resources_to_size(usage, resources)
    rules = rules_for(
        sized, mode, resolution, time_resolution_s, headroom, maximum, sizes, max_retry_rate
    )
    categories, shapes = rows_by_category(usage), usage.known_shapes()
    groups = {POOLED: np.arange(len(usage))} | {n: rows for n, rows in categories.items() if n}
    parts: dict[str, list[Ints]] = {}
    for part, name in origins.items():
        parts.setdefault(name, []).append(categories[part])
    wholes = {name: np.sort(np.concatenate(rows)) for name, rows in parts.items()}
    todo = [*groups.items(), *wholes.items()]

    allocations, whole_names, unread = [], [], {}
    for done, (resource, rule) in enumerate(rules.items()):
        tasks = sample_of(usage, resource, categories.values())
        if resource == "cores" and mode is None:
            tasks = _less_stray_load(tasks)
        use_ladder = bool(rule.node and not mode) if ladder is None else ladder
        is_known = ~np.isnan(tasks.peak)
        unread[resource] = ~is_known
        for place, (name, rows) in enumerate(todo):
            if len(rows := rows[is_known[rows]]):
                # A pipeline runs its stages in turn, so a pool of categories always drifts.
                check_drift = usage.is_in_order and (name != POOLED or len(groups) == 1)
                found = allocate(name, resource, tasks[rows], rule, use_ladder, check_drift, seed)
                gpus = np.fmax.reduce(shapes.gpus[rows])
                found = replace(
                    found,
                    gpus=None if np.isnan(gpus) else int(gpus),
                    part_of=origins.get(name),
                    one_task_a_node=bool((shapes.ranks[rows] == 1).any()),
                )
                if place < len(groups):
                    allocations.append(found)
                else:
                    whole_names.append(found)
            if on_progress:
                on_progress(done * len(todo) + place + 1, len(rules) * len(todo))
    notes = [*assumptions(usage, rules, allocations), *usage.diagnostics]
    notes += reading_warnings(usage, unread, is_all=resources is None)
    notes += advice_warnings(rules, allocations)
    return Sizing(usage.source, mode, tuple(allocations), tuple(whole_names), diagnostics=notes)


def _less_stray_load(tasks: Sample) -> Sample:
    """A single thread shows as 101% or so, which is no reason to give it a second core."""
    seen, at_most = (
        np.where((cores > 1) & (cores % 1 <= _STRAY_LOAD), np.floor(cores), cores)
        for cores in (tasks.peak, tasks.peak + tasks.readings.rounding)
    )
    return replace(tasks, readings=replace(tasks.readings, peak=seen, rounding=at_most - seen))
