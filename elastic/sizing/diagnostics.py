"""What the advice on sizes rests on, and what should make its reader wary."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from elastic.common.diagnostics import ASSUMPTION, NOTICE, WARNING, Diagnostic
from elastic.common.tables import Bools
from elastic.sizing.allocation import FEW_TASKS, Allocation
from elastic.sizing.rule import Rule
from elastic.sizing.samples import KILLED_NEEDS
from elastic.sizing.usage import POOLED, Doubt, Ending, Usage

_NOTABLE_SHARE = 0.1
_MANY_RETRIES = 0.25
_PLAUSIBLE_MB = {"memory": (1, 2**23), "gpu_memory": (100, 2**22), "disk": (0, 2**30)}
_WHY_LEFT_OUT = {
    Doubt.NO_CPU_TIME: "sizing.no_cpu_time",
    Doubt.SIGNALLED: "sizing.signalled",
    Doubt.OVER_ALLOCATION: "sizing.over_allocation",
    Doubt.OVER_HARDWARE: "sizing.over_hardware",
}
_WHY_DOUBTED = {
    Doubt.BETTER_FIELD: "sizing.better_field",
    Doubt.SHARED_PAGES: "sizing.shared_pages",
    Doubt.PARTS_OVER_LIMIT: "sizing.parts_over_limit",
    Doubt.EVEN_SPREAD: "sizing.even_spread",
    Doubt.AT_LIMIT: "sizing.at_limit",
    Doubt.OVER_REQUEST: "sizing.over_request",
}


def by_category(allocations: Sequence[Allocation]) -> list[Allocation]:
    """The allocations less the pooled ones, unless the log has no categories."""
    return [a for a in allocations if a.category != POOLED] or list(allocations)


def about_some_tasks(code: str, count: int, usage: Usage, **figures: object) -> Diagnostic:
    """A warning about `count` of the tasks. If they are few, it is only a notice."""
    severity = WARNING if count >= _NOTABLE_SHARE * len(usage) else NOTICE
    return Diagnostic(code, severity, count=count, tasks=len(usage), **figures)


def assumptions(
    usage: Usage, rules: Mapping[str, Rule], allocations: Sequence[Allocation]
) -> Iterator[Diagnostic]:
    """What the method takes for granted, and how the readings that it sized were come by."""
    yield Diagnostic("sizing.like_past_tasks", ASSUMPTION)
    if any(a.fallbacks for a in allocations):
        yield Diagnostic("sizing.fallbacks", ASSUMPTION)
    if assumed := sum(a.assumed_peaks for a in allocations if a.category == POOLED):
        yield Diagnostic("sizing.assumed_peaks", ASSUMPTION, count=assumed, times=KILLED_NEEDS)
    if split := list(dict.fromkeys(a.part_of for a in allocations if a.part_of)):
        yield Diagnostic("sizing.split_by_gpus", ASSUMPTION, names=split)
    if "cores" in rules:
        yield Diagnostic("sizing.cores_as_retries", ASSUMPTION)
    yield from (usage.notes[resource] for resource in rules if resource in usage.notes)


def reading_warnings(
    usage: Usage, unread: Mapping[str, Bools], *, is_all: bool
) -> Iterator[Diagnostic]:
    """Warnings about readings that are missing, impossible or misleading.

    `unread` has, for each resource that was sized, the tasks that it was sized without.
    `is_all` says that the user named no resource.
    """
    for resource in usage.readings:
        if resource in unread or (is_all and resource not in usage.on_request):
            refuted = list(left_out(usage, resource))
            yield from (*refuted, *_doubted(usage, resource))
            if resource == "memory" and resource not in unread and not refuted:
                yield Diagnostic("sizing.no_memory", WARNING, fix=usage.fixes.get("memory"))
    if cut := (usage.ending == Ending.CUT_SHORT).sum():
        yield about_some_tasks("sizing.cut_short", cut, usage)
    finished = usage.ending == Ending.FINISHED
    for resource, rows in unread.items():
        is_unexplained = rows & finished & (usage.readings[resource].doubt == Doubt.NONE)
        # Most of a log's tasks may well use no GPU.
        if resource != "gpu_memory" and (count := is_unexplained.sum()):
            yield about_some_tasks("sizing.no_reading", count, usage, resource=resource)


def left_out(usage: Usage, resource: str) -> Iterator[Diagnostic]:
    """A warning for each reason that readings of this resource cannot be true."""
    for doubt, code in _WHY_LEFT_OUT.items():
        if (rows := usage.readings_of(resource).doubt == doubt).any():
            figures = {"names": _categories(usage, rows), "reason": Diagnostic(code, WARNING)}
            yield about_some_tasks(
                "sizing.reading_left_out", rows.sum(), usage, resource=resource, **figures
            )


def _doubted(usage: Usage, resource: str) -> Iterator[Diagnostic]:
    """A warning for each reason that readings which are used may mislead."""
    for doubt, code in _WHY_DOUBTED.items():
        rows = usage.readings_of(resource).doubt == doubt
        # Among peaks that spread widely, a few lie about the limit by chance.
        if rows.any() and (doubt not in (Doubt.AT_LIMIT, Doubt.OVER_REQUEST) or _many(usage, rows)):
            figures = {"count": rows.sum(), "tasks": len(usage), "names": _categories(usage, rows)}
            reason = Diagnostic(code, WARNING, resource=resource)
            yield Diagnostic("sizing.reading_kept", WARNING, reason=reason, **figures)


def _many(usage: Usage, rows: Bools) -> bool:
    """Whether the rows are a notable share of any one category."""
    _, codes = np.unique(np.array(usage.category, object), return_inverse=True)
    return bool((np.bincount(codes, rows) >= _NOTABLE_SHARE * np.bincount(codes)).any())


def _categories(usage: Usage, rows: Bools) -> list[str]:
    return sorted({usage.category[at] for at in np.flatnonzero(rows).tolist()} - {""})


def advice_warnings(
    rules: Mapping[str, Rule], allocations: Sequence[Allocation]
) -> Iterator[Diagnostic]:
    """Warnings about sizes that may serve badly, or that rest on too little."""
    own = by_category(allocations)

    def names(where: Callable[[Allocation], object]) -> list[str]:
        return list(dict.fromkeys(a.category for a in own if where(a)))

    yield from _worse_than_requested(own)
    if few := names(lambda a: a.too_few_tasks):
        yield Diagnostic("sizing.few_tasks", WARNING, least=FEW_TASKS, names=few)
    if drifting := [
        f"{a.category} ({a.resource} {a.drift.change:+.0%} in the last {a.drift.latest:,})"
        for a in own
        if a.drift
    ]:
        yield Diagnostic("sizing.drift", WARNING, categories=drifting)
    rate = next(iter(rules.values())).max_retry_rate
    busy = [
        f"{a.category} ({a.resource}, {a.in_sample.recommended.retry_rate:.0%})"
        for a in own
        if a.resource != "cores" and a.in_sample.recommended.retry_rate > _MANY_RETRIES
    ]
    if busy and rate is None:
        yield Diagnostic("sizing.many_retries", NOTICE, categories=busy)
    if unsure := names(lambda a: a.assumed_peaks):
        yield Diagnostic("sizing.killed", WARNING, names=unsure)
    for resource, rule in rules.items():
        pool = next((a for a in allocations if a.resource == resource), None)
        if pool and pool.too_large:
            large = [a.category for a in own if a.too_large and a.resource == resource]
            limit = {"resource": resource, "largest": rule.ceiling, "unit": pool.unit}
            yield Diagnostic(
                "sizing.too_large", WARNING, count=pool.too_large, names=large, **limit
            )
        low_mb, high_mb = _PLAUSIBLE_MB.get(resource, (0, np.inf))
        if pool and (peak_mb := pool.largest_peak) and not low_mb <= peak_mb <= high_mb:
            yield Diagnostic("sizing.implausible_peak", WARNING, resource=resource, peak_mb=peak_mb)
    if rate is not None and (unproven := names(lambda a: (a.count + 1) * rate < 1)):
        yield Diagnostic("sizing.unproven_rate", WARNING, percent=100 * rate, names=unproven)


def _worse_than_requested(allocations: Sequence[Allocation]) -> Iterator[Diagnostic]:
    worse, killed = list[str](), list[str]()
    for a in allocations:
        both = (s for s in (a.held_out, a.in_sample) if s and s.is_worse_than_requested())
        if (scores := next(both, None)) and scores.requested:
            ours, theirs = scores.recommended.waste_pct, scores.requested.waste_pct
            text = f"{a.category} ({a.resource}, {ours:.1f}% against {theirs:.1f}%)"
            (killed if a.assumed_peaks else worse).append(text)
    if killed:
        yield Diagnostic("sizing.worse_than_fatal_requests", NOTICE, categories=killed)
    if worse:
        yield Diagnostic("sizing.worse_than_requests", WARNING, categories=worse)
