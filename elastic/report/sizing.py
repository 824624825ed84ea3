"""The sentences and tables of `elastic size`, for the terminal and for its page."""

from collections.abc import Iterator, Sequence

from elastic.common.diagnostics import WARNING
from elastic.common.formatting import counted, figure, first_few, more_or_less, percent
from elastic.report import terminal
from elastic.report.cautions import cautions
from elastic.report.grid import Grid
from elastic.sizing import Allocation, Score, Scores, Sizing
from elastic.sizing.diagnostics import without_pool
from elastic.sizing.scoring import FOLDS, total_scores
from elastic.sizing.usage import POOLED

TITLES = {"memory": "Memory", "cores": "Cores", "disk": "Disk", "gpu_memory": "GPU memory"}
_CATEGORIES_SHOWN = 30
_NEGLIGIBLE_SHARE = 1e-4


def print_sizing(sizing: Sizing) -> None:
    """Print the verdict and the cautions, and then a table for each resource."""
    terminal.say_answer(sizing_answer(sizing))
    for allocations in by_resource(sizing):
        terminal.say("")
        terminal.say(TITLES[allocations[0].resource], style="bold")
        terminal.say(*about_waste(sizing, allocations))
        terminal.print_table(allocations_grid(sizing, allocations, _CATEGORIES_SHOWN))
        if (hidden := len(allocations) - 1 - _CATEGORIES_SHOWN) > 0:
            terminal.say(f"Smaller categories, in --json and --emit alone: {hidden:,}.")
        terminal.say(*about_kills(allocations[: _CATEGORIES_SHOWN + 1]))
        if offers := ladder_offers(allocations[: _CATEGORIES_SHOWN + 1]):
            terminal.print_notes("With --ladder, more tries would waste less:", offers)
            terminal.say("")
    terminal.say(basis(sizing))
    terminal.print_notes("Assumed:", sizing.assumptions)


def by_resource(sizing: Sizing) -> list[list[Allocation]]:
    """Each resource's allocations: the pooled one, and then the categories that hold most first."""
    groups: dict[str, list[Allocation]] = {}
    for allocation in sizing.allocations:
        groups.setdefault(allocation.resource, []).append(allocation)
    for group in groups.values():
        group[1:] = sorted(group[1:], key=lambda one: -one.in_sample.recommended.held)
    return list(groups.values())


def basis(sizing: Sizing) -> str:
    """The footnote that says how the scores were made, and what the table's columns mean."""
    scored = f"Scores are predicted: each task runs at sizes learned without it ({FOLDS} folds)."
    if sizing.mode:
        scored = (
            f"Scores are of --mode {sizing.mode} on the tasks that it learned from, but for the "
            "column marked held-out."
        )
    return (
        f"{scored} Waste is the share of what is held that goes unused. The speed-up is over "
        "always asking for the maximum, on nodes that this resource fills. "
        "A retry in brackets is only for a task larger than any seen. "
        f"{POOLED} is one size for every task. 1 GB is 1,024 MB."
    )


def sizing_answer(sizing: Sizing) -> list[str]:
    """A line on each resource's sizes and saving, with the cautions under the first."""
    first, *others = (_verdict(sizing, own) for own in by_resource(sizing))
    return [first, *cautions(sizing.select(WARNING)), *others]


def _verdict(sizing: Sizing, allocations: Sequence[Allocation]) -> str:
    """What the largest categories should first ask for, and what all of the sizes would save."""
    own, unit = without_pool(allocations), allocations[0].unit
    if len(own) == 1:
        sizes = ", then ".join(amount(size, unit) for size in own[0].tries[:2])
    else:
        each = [f"{amount(one.first_allocation, unit)} for {one.category}" for one in own[:2]]
        sizes = " and ".join(each) if len(own) == 2 else f"{', '.join(each)}, and the rest as below"
    verdict = f"{TITLES[own[0].resource]}: ask for {sizes}."
    if not (total := _total(sizing, own)):
        return verdict
    baseline, name = _baseline(total)
    moved = total.recommended.held / baseline.held - 1 if baseline.held else 0
    return f"{verdict} That is predicted to hold {more_or_less(moved)} {name}."


def _total(sizing: Sizing, own: Sequence[Allocation]) -> Scores | None:
    """The scores of these categories together, if any has one that means something."""
    parts = [scores for one in own if (scores := _shown_scores(sizing, one))]
    total = total_scores(parts) if parts else None
    return total if total and total.speedup is not None else None


def _baseline(scores: Scores) -> tuple[Score, str]:
    """What the advice is set against: the log's requests, or the maximum if some task lacks one."""
    if scores.requested and scores.requested.count == scores.recommended.count:
        return scores.requested, "today's requests"
    return scores.always_maximum, "always asking for the maximum"


def about_kills(allocations: Sequence[Allocation]) -> Iterator[str]:
    """For each category whose first try is a size at which a task was killed, why that pays."""
    for one in without_pool(allocations):
        if one.above_kills and one.killed_at:
            ours = one.in_sample.recommended
            yield (
                f"{one.category}: a task was killed at {amount(one.killed_at, one.unit)}, and the "
                f"first try is {amount(one.first_allocation, one.unit)}. That holds "
                f"{percent(1 - ours.retry_rate, 0)} of the tasks. With the retries of the rest it "
                f"wastes {_waste(ours)}, and starting above the kill would waste "
                f"{_waste(one.above_kills)}. To avoid retries, give --max-retry-rate 0."
            )


def about_waste(sizing: Sizing, allocations: Sequence[Allocation]) -> list[str]:
    """Sentences on what one resource's sizes waste and save."""
    own, resource, lines = without_pool(allocations), allocations[0].resource, []
    if worse := [one.category for one in own if one.worse_than_requested]:
        which = f" for {first_few(worse)}" if len(own) > 1 else ""
        lines.append(f"The advice wastes more than the log's own requests{which}.")
    if not (total := _total(sizing, own)):
        return lines

    ours, requested = total.recommended, total.requested
    tasks = "these tasks" if sizing.mode else "held-out tasks"
    exceed = "want more" if resource == "cores" else "are retried"
    lines.append(
        f"On {tasks} the waste is {_waste(ours)}, and {percent(ours.retry_rate)} {exceed}. Always "
        f"asking for the maximum wastes {_waste(total.always_maximum)}."
    )
    if resource == "cores" and ours.retries:
        lines.append("That is if too few cores fail a task. Under most schedulers it runs slower.")
    if requested and requested.held:
        if requested.count < ours.count:
            detail = f"over the {counted(requested.count, 'task')} with one"
        else:
            detail = f"and held {requested.held / ours.held:,.2f} times as much"
        lines.append(f"The log's own requests wasted {_waste(requested)}, {detail}.")
    return [*lines, _saving(total, resource)]


def _saving(scores: Scores, resource: str) -> str:
    """What the advice saves, in the resource's own unit."""
    baseline, name = _baseline(scores)
    unit, scale = ("core-hours", 3600) if resource == "cores" else ("GB-hours", 1024 * 3600)
    saved, held = (baseline.held - scores.recommended.held) / scale, baseline.held / scale
    if abs(saved) <= _NEGLIGIBLE_SHARE * held:
        effect = "saves no"
    elif saved > 0:
        effect = f"saves {figure(saved)} of {figure(held)}"
    else:
        effect = f"adds {figure(-saved)} to {figure(held)}"
    return f"Against {name}, the advice {effect} {unit} on the log's tasks."


def allocations_grid(sizing: Sizing, allocations: Sequence[Allocation], max_rows: int) -> Grid:
    """One resource's table: a row for each of up to `max_rows` categories, and one for the pool."""
    pool, *own = allocations
    rows = [_cells(sizing, allocation) for allocation in [*own[:max_rows], pool]]
    return Grid.of(rows, left=1)


def _cells(sizing: Sizing, one: Allocation) -> dict[str, str]:
    """An allocation's row of the table, by the columns' headings."""
    scores, peak = _shown_scores(sizing, one), one.largest_peak
    unit, retried = ("", "want\nmore") if one.resource == "cores" else (f", {one.unit}", "retried")
    retries = ", ".join(map(amount, one.tries[1:]))
    if not retries and one.fallbacks:
        retries = f"({amount(one.fallbacks[0])})"
    return {
        "category": one.category,
        "tasks": f"{one.count:,}",
        "killed": f"{one.killed:,}" if one.killed else "",
        "too\nlarge": f"{one.too_large:,}" if one.too_large else "",
        f"largest\npeak{unit}": "" if peak is None else amount(round(peak, 2 if peak < 100 else 0)),
        f"asked for\ntoday{unit}": ""
        if one.usual_request is None
        else amount(round(one.usual_request, 2)),
        f"first\ntry{unit}": amount(one.first_allocation),
        f"retry\nat{unit}": retries,
        retried: percent(scores.recommended.retry_rate) if scores else "",
        "waste": _waste(scores.recommended) if scores else "",
        "held-out\nwaste": _waste(one.held_out.recommended) if sizing.mode and one.held_out else "",
        "waste at\nmaximum": _waste(scores.always_maximum) if scores else "",
        "waste as\nrequested": _waste(one.in_sample.requested),
        "speed-up": f"{scores.speedup:.2f}x" if scores and scores.speedup else "",
    }


def ladder_offers(allocations: Sequence[Allocation]) -> list[str]:
    """A sentence for each allocation that does not use the ladder that held-out tasks favour."""
    return [
        f"{one.category}: {', '.join(map(amount, one.ladder.tries))} {one.unit} wastes "
        f"{_waste(one.ladder.held_out)} in place of {_waste(one.held_out.recommended)}, and "
        f"retries {percent(one.ladder.held_out.retry_rate)} of held-out tasks."
        for one in allocations
        if one.ladder and one.held_out and one.ladder.tries != one.tries
    ]


def amount(size: float, unit: str = "") -> str:
    """A size written in full, with its unit if one is given: `16,192 MB`, or `1 core`."""
    if size == 1 and unit == "cores":
        return "1 core"
    return f"{size:,.10g} {unit}".strip()


def _shown_scores(sizing: Sizing, allocation: Allocation) -> Scores | None:
    """The scores to lead with: in sample for the paper's formula, and otherwise held out."""
    return allocation.in_sample if sizing.mode else allocation.held_out


def _waste(score: Score | None) -> str:
    return "" if score is None or score.waste_pct is None else percent(score.waste_pct / 100)
