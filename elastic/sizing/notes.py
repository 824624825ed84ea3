"""What the advice rests on, and what should make its reader wary. Each names the option to try."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from elastic.phrases import counted, first_few
from elastic.sizing import doubts
from elastic.sizing.allocation import FEW_TASKS, Allocation
from elastic.sizing.rule import Rule
from elastic.sizing.samples import KILLED_NEEDS
from elastic.sizing.usage import POOLED, Doubt, Ending, Usage
from elastic.tables import Bools

_MANY_RETRIES = 0.25
_PLAUSIBLE_MB = {"memory": (1, 2**23), "gpu_memory": (100, 2**22), "disk": (0, 2**30)}


def by_category(allocations: Sequence[Allocation]) -> list[Allocation]:
    """Less the pools, unless the log has no categories."""
    return [a for a in allocations if a.category != POOLED] or list(allocations)


def assumptions(
    usage: Usage, rules: Mapping[str, Rule], allocations: Sequence[Allocation]
) -> Iterator[str]:
    yield (
        "New tasks are like these. One that outgrows a try holds it for its whole duration, and "
        "starts again. Each resource is sized and scored alone."
    )
    if any(a.fallbacks for a in allocations):
        yield "A task that outgrows the maximum goes on to twice that, or the next allowed size."
    if assumed := sum(a.assumed_peaks for a in allocations if a.category == POOLED):
        yield (
            f"For the {counted(assumed, 'task')} killed for memory with no retry in the log, the "
            f"peak is {KILLED_NEEDS:g} times the limit, and at least the largest in the category. "
            "Where the log has no limit, the limit is that largest peak."
        )
    if split := list(dict.fromkeys(a.part_of for a in allocations if a.part_of)):
        yield (
            f"Jobs of one name that had different counts of GPUs on a node are sized apart: "
            f"{first_few(split)}."
        )
    if "cores" in rules:
        yield (
            "A task that wants more cores is scored as a retry too. Most schedulers only slow it "
            "down, so --emit asks for the first try's cores throughout."
        )
    yield from (usage.notes[resource] for resource in rules if resource in usage.notes)
    yield from usage.assumptions


def warnings(
    usage: Usage,
    rules: Mapping[str, Rule],
    allocations: Sequence[Allocation],
    unread: Mapping[str, Bools],
    *,
    is_all: bool,
) -> Iterator[str]:
    """`unread` has the tasks that each resource was sized without. `is_all`: none was named."""
    yield from usage.warnings
    for resource in usage.readings:
        if resource in rules or (is_all and resource not in usage.on_request):
            refuted = list(doubts.left_out(usage, resource))
            yield from (*refuted, *doubts.kept(usage, resource))
            if resource == "memory" and resource not in rules and not refuted:
                yield f"No task has a reading of memory. {usage.fixes.get('memory', '')}".strip()
    yield from _left_out(usage, unread)
    own = by_category(allocations)

    def names(where: Callable[[Allocation], object]) -> list[str]:
        return list(dict.fromkeys(a.category for a in own if where(a)))

    yield from worse_than_requested(own)
    if few := names(lambda a: a.too_few_tasks):
        yield (
            f"Too few tasks (under {FEW_TASKS}) to trust the advice for {first_few(few)}. Add more "
            "logs, or --headroom; or merge categories with --category-pattern."
        )
    if drifting := [
        f"{a.category} ({a.resource} {a.drift.change:+.0%} in the last {a.drift.latest:,})"
        for a in own
        if a.drift
    ]:
        yield (
            f"Usage has drifted, so new tasks may do worse than the scores say: "
            f"{first_few(drifting)}. To learn from recent tasks alone, give --last N."
        )
    rate = next(iter(rules.values())).max_retry_rate
    busy = [
        f"{a.category} ({a.resource}, {a.in_sample.recommended.retry_rate:.0%})"
        for a in own
        if a.resource != "cores" and a.in_sample.recommended.retry_rate > _MANY_RETRIES
    ]
    if busy and rate is None:
        yield (
            f"Many tasks would be retried, which wastes least but delays them: {first_few(busy)}. "
            "To limit that, give --max-retry-rate 5%."
        )
    if unsure := names(lambda a: a.assumed_peaks):
        yield (
            f"Tasks of {first_few(unsure)} were killed for memory, so their need is assumed. "
            "Once they have finished, size again from a newer log, or with --last N."
        )
    for resource, rule in rules.items():
        pool = next((a for a in allocations if a.resource == resource), None)
        if pool and pool.too_large:
            large = [a.category for a in own if a.too_large and a.resource == resource]
            yield (
                f"For {counted(pool.too_large, 'task')} of {first_few(large)}, "
                f"{resource} is over the largest size, {rule.ceiling:,g} {pool.unit}. Such tasks "
                "cannot finish, and all that they hold is waste. Raise --max or --sizes."
            )
        low_mb, high_mb = _PLAUSIBLE_MB.get(resource, (0, np.inf))
        if pool and pool.largest_peak and not low_mb <= pool.largest_peak <= high_mb:
            yield (
                f"The largest peak of {resource} is {pool.largest_peak:,.3g} MB. If the log has "
                f"another unit, end the column's heading in it: {resource}_gb, {resource}_bytes."
            )
    if rate is not None and (unproven := names(lambda a: (a.count + 1) * rate < 1)):
        yield (
            f"There are too few tasks to promise a retry rate of {100 * rate:g}% for "
            f"{first_few(unproven)}. They start at a size that holds every task seen."
        )


def worse_than_requested(allocations: Sequence[Allocation]) -> Iterator[str]:
    worse, killed = list[str](), list[str]()
    for a in allocations:
        both = (s for s in (a.held_out, a.in_sample) if s and s.is_worse_than_requested())
        if (scores := next(both, None)) and scores.requested:
            ours, theirs = scores.recommended.waste_pct, scores.requested.waste_pct
            text = f"{a.category} ({a.resource}, {ours:.1f}% against {theirs:.1f}%)"
            (killed if a.assumed_peaks else worse).append(text)
    if killed:
        yield (
            f"The advice wastes more than the log's own requests for {first_few(killed)}. But "
            "those got tasks killed, and are scored as if a retry had just the right size."
        )
    if worse:
        yield (
            f"The advice is worse than today, and wastes more than the log's own requests, for "
            f"{first_few(worse)}. Keep those requests. If they "
            "follow something that the name does not show, group by it with --column category=NAME."
        )


def _left_out(usage: Usage, unread: Mapping[str, Bools]) -> Iterator[str]:
    finished = usage.ending == Ending.FINISHED
    if cut := int((usage.ending == Ending.CUT_SHORT).sum()):
        yield (
            f"Failed or cancelled, with no sign of a kill for memory: {cut:,} of "
            f"{counted(len(usage), 'task')}. Only their peaks over the median count. If an exit "
            "code means such a kill on your cluster, give it with --kill-codes."
        )
    for resource, rows in unread.items():
        is_unexplained = rows & finished & (usage.readings[resource].doubt == Doubt.NONE)
        # Most of a log's tasks may well use no GPU.
        if resource != "gpu_memory" and (count := int(is_unexplained.sum())):
            yield f"There is no reading of {resource} for {count:,} of {len(usage):,} tasks."
