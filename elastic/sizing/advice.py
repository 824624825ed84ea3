"""`size`: checking the user's options, and recommending sizes for every category of a log."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias, TypeVar, get_args

import numpy as np

from elastic.common.diagnostics import Diagnosed, sentences
from elastic.common.errors import InputError, require_known, require_seed, suggest
from elastic.common.tables import Ints
from elastic.sizing import diagnostics
from elastic.sizing.allocation import Allocation, allocate
from elastic.sizing.first_allocation import Mode
from elastic.sizing.rule import Rule
from elastic.sizing.samples import rows_by_category, sample_of, split_by_gpus, without_stray_load
from elastic.sizing.usage import POOLED, RESOURCES, Usage

T = TypeVar("T")
PerResource: TypeAlias = T | Mapping[str, T] | None
"""One value, or a value for each resource. The key `*` stands for a value that is given alone."""

_MAX_SIZE = 1e12


@dataclass(frozen=True)
class Sizing(Diagnosed):
    """The sizes recommended for a log's tasks, with their `assumptions` and `warnings`.

    Attributes:
        source: The names of the logs.
        mode: The paper's formula that chose the sizes, or None for the default method.
        allocations: For each resource, the pool of all tasks and then the categories by name.
        unsplit: For each name that was split by GPU count, one size for all of its tasks.
    """

    source: str
    mode: Mode | None
    allocations: tuple[Allocation, ...]
    unsplit: tuple[Allocation, ...] = ()

    def of(self, resource: str, category: str = POOLED) -> Allocation:
        """Look up the allocation of a `resource` for a `category`, by default for all tasks.

        Raises:
            InputError: That resource was not sized for that category.
        """
        for allocation in (*self.allocations, *self.unsplit):
            if (allocation.resource, allocation.category) == (resource, category):
                return allocation
        raise InputError(f"{resource} was not sized for {category}.")

    def summary(self) -> list[dict[str, Any]]:
        """What `--json` prints: an object for each resource and category."""
        return [allocation.summary() for allocation in self.allocations]


def size(
    usage: Usage,
    resources: str | Iterable[str] | None = None,
    *,
    mode: Mode | None = None,
    resolution: PerResource[float] = None,
    time_resolution_s: float | None = None,
    headroom: PerResource[float] = None,
    maximum: PerResource[float] = None,
    sizes: PerResource[Sequence[float]] = None,
    max_retry_rate: float | None = None,
    ladder: bool | None = None,
    last: int | None = None,
    seed: int = 0,
    on_progress: Callable[[int, int], None] | None = None,
) -> Sizing:
    """Choose each category's first allocation and retry size, and score them on held-out tasks.

    Sizes are in MB or cores. `resolution`, `headroom`, `maximum` and `sizes` may each map
    resources to values. If several resources are sized, a value that is given alone is for all
    but cores (`resolution`, `headroom`) or for memory (`maximum`, `sizes`).

    Args:
        usage: The past tasks, from `read_usage` or `usage_from_columns`.
        resources: Any of `memory`, `cores`, `disk` and `gpu_memory`. By default, all that the log
            measures.
        mode: `waste`, `throughput` or `fixed`, for the paper's exact formula. By default, the
            sizes have the least waste to expect on new tasks.
        resolution: Recommend only multiples of this.
        time_resolution_s: With a `mode`, round durations up to multiples of this.
        headroom: The share to add to every peak, as 0.1. By default it follows from the peaks'
            number and spread, and is zero with a `mode` or for cores.
        maximum: A node's size, which becomes the size of the last try.
        sizes: The only sizes that may be requested.
        max_retry_rate: The largest share of new tasks that may need a retry.
        ladder: Whether to use more than two tries, where held-out tasks favour that. By default,
            only with a `maximum` and no `mode`, where a retry would take a whole node.
        last: Learn only from so many of each category's latest tasks.
        seed: Chooses the folds of the cross-validation.
        on_progress: Called with the number of allocations that are done, and their total.

    Returns:
        An allocation for each resource and category, and for all tasks pooled.

    Raises:
        InputError: An option is wrong, or the log has no reading of a resource to size.
    """
    if last is not None and (last < 1 or not usage.is_in_order):
        cause = "must be at least 1" if last < 1 else "needs a log in order of time, unlike this"
        raise InputError(f"--last {cause}. Change or drop it.")
    if ladder and mode in ("throughput", "fixed"):
        raise InputError(f"--ladder minimises waste, so cannot go with --mode {mode}. Drop one.")
    require_seed(seed)
    usage, split_from = split_by_gpus(usage)
    if last:
        latest = [rows[-last:] for rows in rows_by_category(usage).values()]
        usage = usage.take(np.sort(np.concatenate(latest)))
    sized = _resources_to_size(usage, resources)
    rules = _rules(
        sized, mode, resolution, time_resolution_s, headroom, maximum, sizes, max_retry_rate
    )
    categories = rows_by_category(usage)
    groups = _groups(usage, categories, split_from)

    allocations, unsplit, is_missing = list[Allocation](), list[Allocation](), {}
    for resources_done, (resource, rule) in enumerate(rules.items()):
        tasks = sample_of(usage, resource, categories.values())
        if resource == "cores" and mode is None:
            tasks = without_stray_load(tasks)
        is_missing[resource] = np.isnan(tasks.peak)
        use_ladder = bool(rule.node_size and not mode) if ladder is None else ladder
        for groups_done, (name, rows, check_drift, is_unsplit) in enumerate(groups, 1):
            rows = rows[~is_missing[resource][rows]]
            if len(rows):
                allocation = allocate(name, tasks[rows], rule, use_ladder, check_drift, seed)
                gpus = np.fmax.reduce(usage.gpus_per_node[rows])
                allocation = replace(
                    allocation,
                    gpus=None if np.isnan(gpus) else int(gpus),
                    part_of=split_from.get(name),
                    one_task_per_node=bool((usage.ranks_per_node[rows] == 1).any()),
                )
                (unsplit if is_unsplit else allocations).append(allocation)
            if on_progress:
                on_progress(resources_done * len(groups) + groups_done, len(rules) * len(groups))
    notes = [*diagnostics.assumptions(usage, rules, allocations), *usage.diagnostics]
    notes += diagnostics.reading_warnings(usage, is_missing, by_default=resources is None)
    notes += diagnostics.advice_warnings(rules, allocations, max_retry_rate)
    return Sizing(usage.source, mode, tuple(allocations), tuple(unsplit), diagnostics=notes)


class _Group(NamedTuple):
    """Rows of the log that get one allocation of each resource."""

    name: str
    rows: Ints
    check_drift: bool
    is_unsplit: bool = False


def _groups(usage: Usage, categories: dict[str, Ints], split_from: dict[str, str]) -> list[_Group]:
    """The pool of all tasks, each named category, and each name that was split by GPU count."""
    named = [_Group(name, rows, usage.is_in_order) for name, rows in categories.items() if name]
    # A pipeline runs its stages in turn, so a pool of categories would always seem to drift.
    groups = [_Group(POOLED, np.arange(len(usage)), usage.is_in_order and not named), *named]
    parts: dict[str, list[Ints]] = {}
    for category, name in split_from.items():
        parts.setdefault(name, []).append(categories[category])
    for name, rows in parts.items():
        groups.append(_Group(name, np.sort(np.concatenate(rows)), usage.is_in_order, True))
    return groups


def _resources_to_size(usage: Usage, named: str | Iterable[str] | None) -> list[str]:
    """The resources that the user named, or else all that the log measures."""
    if named is None:
        resources = [name for name in RESOURCES if usage.has(name) and name not in usage.opt_in]
        if not resources:
            dropped = (name for name in RESOURCES if diagnostics.dropped_readings(usage, name))
            raise _no_readings_error(usage, next(dropped, "memory"))
        return resources
    names = [named] if isinstance(named, str) else named
    resources = list(dict.fromkeys(_resource_named("--resource", name) for name in names))
    if not resources:
        raise InputError(f"--resource is empty. Choose from {', '.join(RESOURCES)}.")
    for resource in resources:
        if not usage.has(resource):
            raise _no_readings_error(usage, resource)
    return resources


def _resource_named(option: str, name: str) -> str:
    resource = name.strip().lower().replace("-", "_").replace(" ", "_")
    if resource not in RESOURCES:
        raise InputError(f"{option}: {name} is not a resource. {suggest(resource, RESOURCES)}")
    return resource


def _no_readings_error(usage: Usage, resource: str) -> InputError:
    why_dropped = " ".join(sentences(diagnostics.dropped_readings(usage, resource)))
    fix = why_dropped or usage.fixes.get(resource, "Leave it out.")
    return InputError(f"{usage.source}: no task has a reading of {resource}. {fix}")


def _rules(
    resources: Sequence[str],
    mode: Mode | None,
    resolution: PerResource[float],
    time_resolution_s: float | None,
    headroom: PerResource[float],
    maximum: PerResource[float],
    sizes: PerResource[Sequence[float]],
    max_retry_rate: float | None,
) -> dict[str, Rule]:
    """Check the options of `size`, and make a rule of them for each resource."""
    if mode is not None:
        require_known("--mode", mode, get_args(Mode))
    elif time_resolution_s is not None:
        raise InputError("--time-resolution is part of the paper's formula. Give --mode with it.")
    if max_retry_rate is not None and not 0 <= max_retry_rate <= 1:
        raise InputError("--max-retry-rate must be from 0 to 100%. Write it as 2% or 0.02.")
    # A step or a margin for sizes in MB means nothing for cores, and a node's size fits only one.
    in_mb = [resource for resource in resources if resource != "cores"] or resources
    main_resource = resources if len(resources) == 1 else ["memory"]
    resolutions = _by_resource("--resolution", resolution, resources, in_mb)
    headrooms = _by_resource("--headroom", headroom, resources, in_mb)
    node_sizes = _by_resource("--max", maximum, resources, main_resource)
    listed_sizes = _by_resource("--sizes", sizes, resources, main_resource)

    _check_sizes("--time-resolution", [1 if time_resolution_s is None else time_resolution_s])
    _check_sizes("--resolution", resolutions.values())
    _check_sizes("--max", node_sizes.values())
    if not all(0 <= share <= 100 for share in headrooms.values()):
        raise InputError("--headroom must be from 0 to 10,000%. Write it as 10% or 0.1.")
    rules = {}
    for resource in resources:
        node_size, listed = node_sizes.get(resource), listed_sizes.get(resource, ())
        _check_sizes("--sizes", listed)
        allowed = sorted({float(one) for one in listed if one <= (node_size or math.inf)})
        if resource in listed_sizes and not allowed:
            raise InputError(f"--sizes: none is within --max for {resource}. Add one that is.")
        rules[resource] = Rule(
            resource,
            mode,
            resolution=resolutions.get(resource, 1 if resource == "cores" else None),
            time_resolution_s=time_resolution_s or 1.0,
            headroom=headrooms.get(resource, 0 if resource == "cores" else None),
            node_size=float(node_size) if node_size else None,
            allowed_sizes=tuple(allowed),
            max_retry_rate=max_retry_rate,
        )
    return rules


def _by_resource(
    option: str, value: PerResource[T], sized: Sequence[str], default_resources: Sequence[str]
) -> dict[str, T]:
    """An option's value for each resource. One that names none is for the `default_resources`."""
    if value is None:
        return {}
    given: dict[str, T] = dict(value) if isinstance(value, Mapping) else {"*": value}
    values = dict.fromkeys(default_resources, given.pop("*")) if "*" in given else {}
    values |= {_resource_named(option, name): one for name, one in given.items()}
    if unsized := [resource for resource in values if resource not in sized]:
        raise InputError(
            f"{option} is given for {unsized[0]}, but only {', '.join(sized)} can be sized here. "
            f"Write it as {option} {sized[0]}=..., or choose with --resource."
        )
    return values


def _check_sizes(option: str, values: Iterable[float]) -> None:
    for value in values:
        if not 1 / _MAX_SIZE <= value <= _MAX_SIZE:
            raise InputError(f"{option} must be above zero and at most 1e12, not {value:g}.")
