"""The assumptions and warnings of a sizing. `report/messages/sizing.toml` has their wording."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from elastic.common.diagnostics import ASSUMPTION, NOTICE, WARNING, Diagnostic
from elastic.common.tables import Bools
from elastic.sizing.allocation import MIN_TRUSTED_TASKS, Allocation
from elastic.sizing.rule import Rule
from elastic.sizing.samples import KILLED_NEED_FACTOR
from elastic.sizing.usage import POOLED, Ending, Flag, Usage

_NOTABLE_SHARE = 0.1
_HIGH_RETRY_RATE = 0.25
_PLAUSIBLE_PEAK_MB = {"memory": (1, 2**23), "gpu_memory": (100, 2**22), "disk": (0, 2**30)}
_WHY_DROPPED = {
    Flag.NO_CPU_TIME: "sizing.no_cpu_time",
    Flag.SIGNALLED: "sizing.signalled",
    Flag.OVER_ALLOCATION: "sizing.over_allocation",
    Flag.OVER_HARDWARE: "sizing.over_hardware",
}
_WHY_MISLEADING = {
    Flag.BETTER_FIELD: "sizing.better_field",
    Flag.SHARED_PAGES: "sizing.shared_pages",
    Flag.PARTS_OVER_LIMIT: "sizing.parts_over_limit",
    Flag.EVEN_SPREAD: "sizing.even_spread",
    Flag.AT_LIMIT: "sizing.at_limit",
    Flag.OVER_REQUEST: "sizing.over_request",
}


def without_pool(allocations: Sequence[Allocation]) -> list[Allocation]:
    """The allocations of the log's own categories, or the pooled ones if it has no categories."""
    return [one for one in allocations if one.category != POOLED] or list(allocations)


def about_some_tasks(code: str, rows: Bools, **figures: object) -> Diagnostic:
    """A warning about the tasks that `rows` marks. If they are few, it is only a notice."""
    severity = WARNING if rows.sum() >= _NOTABLE_SHARE * len(rows) else NOTICE
    return Diagnostic(code, severity, count=rows.sum(), tasks=len(rows), **figures)


def assumptions(
    usage: Usage, rules: Mapping[str, Rule], allocations: Sequence[Allocation]
) -> Iterator[Diagnostic]:
    """What the method takes for granted, and how the log's readings were derived."""
    yield Diagnostic("sizing.like_past_tasks", ASSUMPTION)
    if any(one.fallbacks for one in allocations):
        yield Diagnostic("sizing.fallbacks", ASSUMPTION)
    if count := sum(one.assumed_peaks for one in allocations if one.category == POOLED):
        yield Diagnostic("sizing.assumed_peaks", ASSUMPTION, count=count, times=KILLED_NEED_FACTOR)
    if names := list(dict.fromkeys(one.part_of for one in allocations if one.part_of)):
        yield Diagnostic("sizing.split_by_gpus", ASSUMPTION, names=names)
    if "cores" in rules:
        yield Diagnostic("sizing.cores_as_retries", ASSUMPTION)
    yield from (usage.notes[resource] for resource in rules if resource in usage.notes)


def reading_warnings(
    usage: Usage, is_missing: Mapping[str, Bools], *, by_default: bool
) -> Iterator[Diagnostic]:
    """Warnings about readings that are missing, impossible or misleading.

    Args:
        usage: The log's tasks.
        is_missing: For each resource that was sized, the tasks that it was sized without.
        by_default: The user named no resource, and so also needs to know why any was left out.
    """
    for resource in usage.readings:
        if resource in is_missing or (by_default and resource not in usage.opt_in):
            dropped = dropped_readings(usage, resource)
            yield from dropped
            yield from _misleading_readings(usage, resource)
            if resource == "memory" and resource not in is_missing and not dropped:
                yield Diagnostic("sizing.no_memory", WARNING, fix=usage.fixes.get("memory"))
    is_cut_short = usage.ending == Ending.CUT_SHORT
    if is_cut_short.any():
        yield about_some_tasks("sizing.cut_short", is_cut_short)
    is_finished = usage.ending == Ending.FINISHED
    for resource, rows in is_missing.items():
        is_unexplained = rows & is_finished & (usage.readings[resource].flag == Flag.NONE)
        # Most of a log's tasks may well use no GPU.
        if resource != "gpu_memory" and is_unexplained.any():
            yield about_some_tasks("sizing.no_reading", is_unexplained, resource=resource)


def dropped_readings(usage: Usage, resource: str) -> list[Diagnostic]:
    """A warning for each reason that readings of this resource were dropped as impossible."""
    warnings = []
    for flag, code in _WHY_DROPPED.items():
        rows = usage.readings_of(resource).flag == flag
        if rows.any():
            names, reason = _categories_of(usage, rows), Diagnostic(code, WARNING)
            figures = {"resource": resource, "names": names, "reason": reason}
            warnings.append(about_some_tasks("sizing.reading_left_out", rows, **figures))
    return warnings


def _misleading_readings(usage: Usage, resource: str) -> Iterator[Diagnostic]:
    """A warning for each reason that readings which are used may mislead."""
    for flag, code in _WHY_MISLEADING.items():
        rows = usage.readings[resource].flag == flag
        # Among peaks that spread widely, a few lie around the limit by chance.
        may_be_chance = flag in (Flag.AT_LIMIT, Flag.OVER_REQUEST)
        if rows.any() and (not may_be_chance or _is_notable_in_a_category(usage, rows)):
            reason = Diagnostic(code, WARNING, resource=resource)
            names = _categories_of(usage, rows)
            figures = {"count": rows.sum(), "tasks": len(rows), "names": names}
            yield Diagnostic("sizing.reading_kept", WARNING, reason=reason, **figures)


def _is_notable_in_a_category(usage: Usage, rows: Bools) -> bool:
    _, codes = np.unique(np.array(usage.category, object), return_inverse=True)
    return bool((np.bincount(codes, rows) >= _NOTABLE_SHARE * np.bincount(codes)).any())


def _categories_of(usage: Usage, rows: Bools) -> list[str]:
    return sorted({usage.category[row] for row in np.flatnonzero(rows).tolist()} - {""})


def advice_warnings(
    rules: Mapping[str, Rule], allocations: Sequence[Allocation], max_retry_rate: float | None
) -> Iterator[Diagnostic]:
    """Warnings about sizes that may serve badly, or that rest on too little."""
    own = without_pool(allocations)
    worse, worse_with_kills, drifting, often_retried = list[str](), list[str](), [], []
    for one in own:
        if (scores := one.worse_scores()) and scores.requested:
            ours, theirs = scores.recommended.waste_pct, scores.requested.waste_pct
            text = f"{one.category} ({one.resource}, {ours:.1f}% against {theirs:.1f}%)"
            (worse_with_kills if one.assumed_peaks else worse).append(text)
        if one.drift:
            change = f"{one.drift.change:+.0%} in the last {one.drift.latest:,}"
            drifting.append(f"{one.category} ({one.resource} {change})")
        retry_rate = one.in_sample.recommended.retry_rate
        if one.resource != "cores" and retry_rate > _HIGH_RETRY_RATE:
            often_retried.append(f"{one.category} ({one.resource}, {retry_rate:.0%})")

    if worse_with_kills:
        yield Diagnostic("sizing.worse_than_fatal_requests", NOTICE, categories=worse_with_kills)
    if worse:
        yield Diagnostic("sizing.worse_than_requests", WARNING, categories=worse)
    if names := category_names([one for one in own if one.too_few_tasks]):
        yield Diagnostic("sizing.few_tasks", WARNING, least=MIN_TRUSTED_TASKS, names=names)
    if drifting:
        yield Diagnostic("sizing.drift", WARNING, categories=drifting)
    if often_retried and max_retry_rate is None:
        yield Diagnostic("sizing.many_retries", NOTICE, categories=often_retried)
    if names := category_names([one for one in own if one.assumed_peaks]):
        yield Diagnostic("sizing.killed", WARNING, names=names)
    for pool in allocations:
        if pool.category == POOLED:
            yield from _peak_warnings(pool, own, rules[pool.resource].ceiling)
    if max_retry_rate is not None:
        names = category_names([one for one in own if (one.count + 1) * max_retry_rate < 1])
        if names:
            percent = 100 * max_retry_rate
            yield Diagnostic("sizing.unproven_rate", WARNING, percent=percent, names=names)


def _peak_warnings(pool: Allocation, own: list[Allocation], ceiling: float) -> Iterator[Diagnostic]:
    """Warnings that one resource's peaks exceed the largest size, or seem to have another unit."""
    resource, peak_mb = pool.resource, pool.largest_peak
    if pool.too_large:
        names = [one.category for one in own if one.too_large and one.resource == resource]
        limit = {"resource": resource, "largest": ceiling, "unit": pool.unit}
        yield Diagnostic("sizing.too_large", WARNING, count=pool.too_large, names=names, **limit)
    low_mb, high_mb = _PLAUSIBLE_PEAK_MB.get(resource, (0, np.inf))
    if peak_mb and not low_mb <= peak_mb <= high_mb:
        yield Diagnostic("sizing.implausible_peak", WARNING, resource=resource, peak_mb=peak_mb)


def category_names(allocations: Sequence[Allocation]) -> list[str]:
    """The allocations' categories in their order, with each named once."""
    return list(dict.fromkeys(one.category for one in allocations))
