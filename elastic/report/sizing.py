"""The answer of `elastic size`."""

from collections.abc import Iterator, Sequence

from elastic.common.diagnostics import WARNING
from elastic.common.phrases import counted, first_few
from elastic.report import terminal
from elastic.report.cautions import cautions
from elastic.report.grid import Grid
from elastic.report.units import figure, percent
from elastic.sizing import Allocation, Score, Scores, Sizing
from elastic.sizing.diagnostics import by_category
from elastic.sizing.scoring import FOLDS, total
from elastic.sizing.usage import POOLED

TITLES = {"memory": "Memory", "cores": "Cores", "disk": "Disk", "gpu_memory": "GPU memory"}
_CATEGORIES_SHOWN = 30
_SAME_SHARE = 1e-4


def print_sizing(sizing: Sizing) -> None:
    for place, allocations in enumerate(by_resource(sizing)):
        first, *rest = verdict(sizing, allocations)
        terminal.say(first, "bold")
        for sentence in rest:
            terminal.say(sentence)
        for caution in () if place else cautions(sizing.select(WARNING)):
            terminal.say(caution, "bold")
        terminal.print_table(*allocations_grid(sizing, allocations, _CATEGORIES_SHOWN))
        if (hidden := len(allocations) - 1 - _CATEGORIES_SHOWN) > 0:
            terminal.say(f"Smaller categories, in --json and --emit alone: {hidden:,}.")
        if offers := list(ladder_offers(allocations[: _CATEGORIES_SHOWN + 1])):
            terminal.print_notes("With --ladder, more tries would waste less:", offers)
            terminal.say("")
    terminal.say(basis(sizing))
    terminal.print_notes("Assumed:", sizing.assumptions)


def by_resource(sizing: Sizing) -> list[list[Allocation]]:
    """For each resource, the pool and then the categories, those that use most first."""
    found: dict[str, list[Allocation]] = {}
    for allocation in sizing.allocations:
        found.setdefault(allocation.resource, []).append(allocation)
    return [
        [pool, *sorted(own, key=lambda a: -a.in_sample.recommended.held)]
        for pool, *own in found.values()
    ]


def basis(sizing: Sizing) -> str:
    scored = (
        f"Scores are of --mode {sizing.mode} on the tasks that it learned from, but for the "
        "column marked held-out."
        if sizing.mode
        else f"Scores are predicted: each task runs at sizes learned without it ({FOLDS} folds)."
    )
    return (
        f"{scored} Waste is the share of what is held that goes unused. The speed-up is over "
        "always asking for the maximum, on nodes that this resource fills. "
        "A retry in brackets is only for a task larger than any seen. "
        f"{POOLED} is one size for every task. 1 GB is 1,024 MB."
    )


def verdict(sizing: Sizing, allocations: Sequence[Allocation]) -> list[str]:
    own, title = by_category(allocations), TITLES[allocations[0].resource]
    if len(own) == 1:
        then = ", then ".join(amount(size, own[0].unit) for size in own[0].tries)
        said = [f"{title}: ask for {then}."]
    else:
        said = [f"{title}: sizes for {len(own):,} categories."]
    scored = [scores for a in own if (scores := _shown(sizing, a))]
    worse = [a.category for a in own if a.worse_than_requested]
    if worse:
        which = f" for {first_few(worse)}" * (len(own) > 1)
        said.append(f"That wastes more than the log's own requests{which}.")
    if not scored or (scores := total(scored)).speedup is None:
        return said
    mine, asked = scores.recommended, scores.requested
    tasks = "these tasks" if sizing.mode else "held-out tasks"
    exceed = "want more" if own[0].resource == "cores" else "are retried"
    said.append(
        f"On {tasks} the waste is {_waste(mine)}, and {percent(mine.retry_rate)} {exceed}. Always "
        f"asking for the maximum wastes {_waste(scores.always_maximum)}."
    )
    if own[0].resource == "cores" and mine.retries:
        said.append("That is if too few cores fail a task. Under most schedulers it runs slower.")
    if asked and asked.held:
        said.append(f"The log's own requests wasted {_waste(asked)}")
        if asked.count < mine.count:
            said[-1] += f", over the {counted(asked.count, 'task')} with one."
        else:
            said[-1] += f", and held {asked.held / mine.held:,.2f} times as much."
    return [*said, _saving(scores, own[0].resource)]


def _saving(scores: Scores, resource: str) -> str:
    """Against the log's own requests, if every task has one."""
    mine, asked = scores.recommended, scores.requested
    other, what = scores.always_maximum, "the maximum"
    if asked and asked.count == mine.count:
        other, what = asked, "those requests"
    unit, unit_s = ("core-hours", 3600) if resource == "cores" else ("GB-hours", 1024 * 3600)
    saved, held = (other.held - mine.held) / unit_s, other.held / unit_s
    effect = f"saves {figure(saved)} of" if saved > 0 else f"adds {figure(-saved)} to"
    effect = f"{effect} {figure(held)}" if abs(saved) > _SAME_SHARE * held else "saves no"
    return f"Against {what}, the advice {effect} {unit} on the log's tasks."


def retries_of(a: Allocation) -> tuple[float, ...]:
    """The later tries. With none, the size for a task that is larger than any seen."""
    return a.tries[1:] or a.fallbacks[:1]


def allocations_grid(sizing: Sizing, allocations: Sequence[Allocation], most: int) -> Grid:
    pool, *own = allocations
    retried = "want\nmore" if pool.resource == "cores" else "retried"
    unit = "" if pool.resource == "cores" else f", {pool.unit}"
    return Grid(
        [
            *(
                "category",
                "tasks",
                "killed",
                "too\nlarge",
                f"largest\npeak{unit}",
                f"first\ntry{unit}",
            ),
            *(f"retry\nat{unit}", retried, "waste", "held-out\nwaste"),
            *("waste at\nmaximum", "waste as\nrequested", "speed-up"),
        ],
        [_row(sizing, allocation) for allocation in [*own[:most], pool]],
        left=1,
    )


def ladder_offers(allocations: Sequence[Allocation]) -> Iterator[str]:
    for a in allocations:
        if a.ladder and a.held_out and a.ladder.tries != a.tries:
            yield (
                f"{a.category}: {', '.join(map(amount, a.ladder.tries))} {a.unit} wastes "
                f"{_waste(a.ladder.held_out)} in place of {_waste(a.held_out.recommended)}, and "
                f"retries {percent(a.ladder.held_out.retry_rate)} of held-out tasks."
            )


def amount(size: float, unit: str = "") -> str:
    number = f"{size:,.10g}"
    return f"{number} {'core' if (size, unit) == (1, 'cores') else unit}".strip()


def _row(sizing: Sizing, a: Allocation) -> list[str]:
    scores = _shown(sizing, a)
    peak = a.largest_peak
    return [
        a.category,
        f"{a.count:,}",
        f"{a.killed:,}" if a.killed else "",
        f"{a.too_large:,}" if a.too_large else "",
        "" if peak is None else amount(round(peak, 2 if peak < 100 else 0)),
        amount(a.first_allocation),
        ", ".join(amount(size) if a.tries[1:] else f"({amount(size)})" for size in retries_of(a)),
        percent(scores.recommended.retry_rate) if scores else "",
        _waste(scores.recommended) if scores else "",
        _waste(a.held_out.recommended) if sizing.mode and a.held_out else "",
        _waste(scores.always_maximum) if scores else "",
        _waste(a.in_sample.requested),
        f"{scores.speedup:.2f}x" if scores and scores.speedup else "",
    ]


def _shown(sizing: Sizing, allocation: Allocation) -> Scores | None:
    return allocation.in_sample if sizing.mode else allocation.held_out


def _waste(score: Score | None) -> str:
    return "" if score is None or score.waste_pct is None else percent(score.waste_pct / 100)
