"""The answers of `elastic estimate`. Its sentences and tables also fill the HTML page."""

from collections.abc import Iterator

import numpy as np

from elastic.common.diagnostics import ASSUMPTION, DOUBT, KEY_ASSUMPTION, WARNING
from elastic.common.formatting import (
    change,
    counted,
    format_duration,
    format_short_duration,
    percent,
    size,
)
from elastic.common.money import money
from elastic.estimate import Layout, Misfit, Remedy, TableEstimate, TrainingEstimate
from elastic.estimate.ranking import standing, wants_speed
from elastic.estimate.search import MOST_GPUS, NEAR_TIE
from elastic.report import terminal
from elastic.report.advice import cost_in_words, with_interval
from elastic.report.cautions import cautions
from elastic.report.estimate_settings import (
    FRAMEWORK_NAMES,
    Snippet,
    confirming_command,
    settings_for,
)
from elastic.report.grid import Grid
from elastic.report.measurements import STRATEGY_NAMES
from elastic.report.profiles import evenly_spaced

CAPTION = "All figures are estimated, and none is measured. In brackets are 90% intervals."
_WORTH_THE_SPEED = 1.15  # a faster run is named if it costs at most this many times as much
_COUNTS_SHOWN, _RUNNERS_UP, _RUNS_SHOWN = 3, 2, 50
_NOTABLE_SHARE = 0.005
_PART_NAMES = {
    "element_wise": "norms, activations and loss",
    "launching": "waiting for the host",
    "pipeline": "the pipeline's bubble",
    "data_parallelism": "exchanging weights and gradients",
    "stragglers": "waiting for the slowest GPU",
}


def print_estimate(found: TrainingEstimate) -> None:
    """Print the recommendation, the other layouts, what does not fit, and the settings."""
    terminal.say_answer(estimate_answer(found))
    if found.layouts:
        best = found.layouts[0]
        terminal.print_table(layouts_grid(found, layouts_to_show(found)))
        terminal.say(CAPTION, memory_in_words(best), step_in_words(best))
    terminal.print_notes("What does not fit:", map(misfit_in_words, found.misfits))
    for title, lines in snippets(found):
        terminal.say(title, style="bold")
        terminal.say(*(f"    {line}" for line in lines))
    terminal.print_notes("Assumed:", found.select(ASSUMPTION))


def snippets(found: TrainingEstimate) -> list[Snippet]:
    """The settings of the recommended layout, and the command that would confirm it."""
    if not found.layouts:
        return []
    return [
        *settings_for(found.job.model, found.layouts[0]),
        confirming_command(found.job.model, found.layouts[0]),
    ]


def estimate_answer(found: TrainingEstimate) -> list[str]:
    """The sentences that lead: what to use, why, how it is laid out, and the doubts."""
    model = found.job.model
    doubts = cautions([*found.select(WARNING, DOUBT), *found.select(KEY_ASSUMPTION)])
    work = (
        f"The work is {found.tokens:,.0f} tokens for {model.name} ({model.parameters:,} "
        f"parameters), in {counted(found.steps, 'step')} of "
        f"{counted(found.job.batch, 'sequence')} of {found.job.seq_len:,}."
    )
    if not found.layouts:
        where = " or ".join(_gpus_in_words(misfit.smallest) for misfit in found.misfits)
        return [f"{model.name} is estimated not to fit on {where}.", work, *doubts]

    best = found.layouts[0]
    time, cost = format_duration(best.time_s.value), money(best.cost.value, found.currency)
    intervals = (
        f"With their 90% intervals, that is {with_interval(best.time_s, format_duration)} and "
        f"{cost_in_words(best.cost, found.currency)}, at an MFU of {percent(best.mfu, 0)}."
    )
    if found.meets_goal:
        use = f"Use {_gpus_in_words(best)}. That is estimated to take {time}, and to cost {cost}."
        verdict = [use, intervals, _reason(found)]
    else:
        verdict = [_missed_goal(found), intervals, *_what_limits_the_count(found)]
    layout = (
        f"The layout is {layout_in_words(best)}, with a micro-batch of "
        f"{best.config.local_batch:,} and accumulation of {best.config.accumulation:,}."
    )
    return [*verdict, layout, *_faster_run(found), work, *doubts]


def _missed_goal(found: TrainingEstimate) -> str:
    """The part of the goal that cannot be met, or the whole, and the run that comes nearest."""
    best, goal = found.layouts[0], found.goal
    for part in (goal._replace(deadline_s=None), goal._replace(budget=None)):
        if all(standing(one, part).misses_goal for one in found.layouts):
            goal = part
            break
    figures = []
    if goal.deadline_s:
        figures.append(f"in an estimated {format_duration(best.time_s.value)}")
    if goal.budget:
        figures.append(f"for an estimated {money(best.cost.value, found.currency)}")
    nearest = f"The nearest is {_gpus_in_words(best)}, {' and '.join(figures)}."
    return f"No layout {goal.in_words(found.currency)}. {nearest}"


def _what_limits_the_count(found: TrainingEstimate) -> Iterator[str]:
    """What would let more GPUs work on a run that misses its deadline on the most that can."""
    best, deadline_s = found.layouts[0], found.goal.deadline_s
    is_largest = best.config.gpus == max(one.config.gpus for one in found.layouts)
    if deadline_s and best.time_s.value > deadline_s and is_largest:
        yield (
            "To try more GPUs, name them with --gpus, and raise --batch so that each has enough "
            f"to do. Unless they are named, at most {MOST_GPUS:,} are tried."
        )


def _reason(found: TrainingEstimate) -> str:
    best, goal = found.layouts[0], found.goal
    text = "the fastest" if wants_speed(goal) else "the cheapest"
    if any(standing(one, goal) < standing(best, goal) for one in found.layouts):
        text = f"the simplest within {NEAR_TIE - 1:.0%} of {text}"
    if not any(goal):
        return f"It is {text}. A --deadline or a --budget would change the choice."
    is_safe = goal.shortfall_of(best.time_s.high, best.cost.high) <= 1
    end = "even at" if is_safe else "but not at"
    return f"It is {text} that {goal.in_words(found.currency)}, {end} the slow end of its interval."


def _faster_run(found: TrainingEstimate) -> Iterator[str]:
    """A sentence on the fastest run that costs little more, if it is much faster."""
    best = found.layouts[0]
    if found.goal.budget or not found.meets_goal:
        return
    affordable = [
        one for one in found.best_by_count if one.cost.value <= _WORTH_THE_SPEED * best.cost.value
    ]
    fastest = min(affordable, key=lambda one: one.time_s.value)
    if fastest.time_s.value < best.time_s.value / 1.5:
        yield (
            f"If you can get them, {_gpus_in_words(fastest)} would take "
            f"{format_duration(fastest.time_s.value)}, for "
            f"{money(fastest.cost.value, found.currency)}."
        )


def _gpus_in_words(layout: Layout) -> str:
    return counted(layout.config.gpus, f"{layout.gpu.name} GPU")


def layout_in_words(layout: Layout) -> str:
    """A layout's framework and its parts, as in `torchtitan, tp 2, FSDP, full checkpointing`."""
    config, parts = layout.config, [FRAMEWORK_NAMES[layout.framework]]
    parts += [f"{name} {n}" for name, n in (("tp", config.tp), ("pp", config.pp)) if n > 1]
    if config.replicas > 1:
        parts.append("DDP" if config.sharding == "none" else STRATEGY_NAMES[config.sharding])
    if config.checkpointing != "none":
        parts.append(f"{config.checkpointing} checkpointing")
    return ", ".join(parts)


def layouts_to_show(found: TrainingEstimate) -> list[Layout]:
    """The first layout, its runners-up on the same GPUs, and the best of other counts and types."""
    if not found.layouts:
        return []
    best = found.layouts[0]
    same = [
        one for one in found.layouts if (one.gpu, one.config.gpus) == (best.gpu, best.config.gpus)
    ]
    shown = same[: 1 + _RUNNERS_UP]
    others = [one for one in found.best_by_count if one.gpu == best.gpu and one is not best]
    fewer = [one for one in others if one.config.gpus < best.config.gpus]
    more = [one for one in others[len(fewer) :] if one.cost.value <= 2 * best.cost.value]
    shown += [
        *evenly_spaced(fewer, _COUNTS_SHOWN),
        *evenly_spaced(more or others[len(fewer) :], _COUNTS_SHOWN),
    ]
    best_by_type = {one.gpu.name: one for one in reversed(found.layouts)}
    return shown + [one for one in reversed(best_by_type.values()) if one.gpu != best.gpu]


def layouts_grid(found: TrainingEstimate, layouts: list[Layout]) -> Grid:
    """A table of these layouts, in which the recommended one is marked."""
    mark = "use" if found.meets_goal else "nearest"
    rows = [
        {
            "": mark if one is found.layouts[0] else "",
            "type": one.gpu.name if len(found.prices) > 1 else "",
            "layout": layout_in_words(one),
            "GPUs": f"{one.config.gpus:,}",
            "micro-batch\nx passes": f"{one.config.local_batch:,} x {one.config.accumulation:,}",
            "memory": ("tight, " if one.is_tight else "") + size(one.peak_memory_bytes),
            "time": with_interval(one.time_s, format_duration),
            "cost": money(one.cost.value, found.currency),
            "MFU": percent(one.mfu, 0),
        }
        for one in layouts
    ]
    return Grid.of(rows, left=3)


def part_name(field: str) -> str:
    """The words for a field of `StepParts` or `MemoryParts`."""
    return _PART_NAMES.get(field, field.replace("_", " "))


def _notable_parts(parts: dict[str, float]) -> list[tuple[str, float]]:
    least = _NOTABLE_SHARE * sum(parts.values())
    named = [(part_name(field), amount) for field, amount in parts.items() if amount >= least]
    return sorted(named, key=lambda part: -part[1])


def memory_in_words(layout: Layout) -> str:
    """What the fullest GPU holds at its peak."""
    parts = (f"{name} {size(held)}" for name, held in _notable_parts(layout.memory_parts._asdict()))
    return (
        f"Memory peaks at {size(layout.peak_memory_bytes)} of a usable "
        f"{size(layout.usable_bytes)}: {'; '.join(parts)}."
    )


def step_in_words(layout: Layout) -> str:
    """Where the time of a step goes."""
    step_s = layout.step_s.value
    parts = (f"{name} {s / step_s:.0%}" for name, s in _notable_parts(layout.step_parts._asdict()))
    return f"A step takes {format_short_duration(step_s)}: {'; '.join(parts)}."


def misfit_in_words(misfit: Misfit) -> str:
    """By how much a count of GPUs is too small, and what would make the job fit."""
    smallest = misfit.smallest
    text = (
        f"On {_gpus_in_words(smallest)} it needs at least {size(smallest.peak_memory_bytes)} a GPU "
        f"({layout_in_words(smallest)}), which is "
        f"{size(smallest.peak_memory_bytes - smallest.usable_bytes)} too much."
    )
    if not misfit.remedies:
        return f"{text} No one change would make it fit. It needs GPUs with more memory."
    return f"{text} It would fit with {', or with '.join(map(_remedy_in_words, misfit.remedies))}."


def _remedy_in_words(remedy: Remedy) -> str:
    words = {
        "gpus": "--gpus {}",
        "fused_loss": "--fused-loss",
        "pure_bf16": "--precision pure-bf16",
        "seq_len": "--seq-len {}",
        "lora": "--lora {}",
        "qlora": "--lora {} --base-bits 4",
    }
    return words[remedy.kind].format(remedy.value)


def print_table_estimate(found: TableEstimate) -> None:
    """Print the estimate of each row of a run table, beside what it measured."""
    table, estimates = found.table, found.estimates
    step_errors = estimates.step_time / table.step_s - 1
    memory_errors = estimates.peak_memory_bytes / table.peak_memory_bytes - 1
    fits = estimates.fits
    lines = [f"{fits.sum():,} of {counted(len(table), 'run')} are estimated to fit."]
    for what, errors in (("step time", step_errors), ("peak memory", memory_errors)):
        if known := np.isfinite(errors).sum():
            error = percent(float(np.nanmean(np.abs(errors))))
            lines.append(
                f"Against {counted(known, 'measured run')}, {what} is {error} off on average."
            )
    terminal.say_answer(lines)
    ends_s = estimates.low, estimates.high
    rows = [
        {
            "run": f"{row + 1:,}",
            "step": format_short_duration(estimates.step_time[row]),
            "90% interval": " to ".join(format_short_duration(end_s[row]) for end_s in ends_s),
            "against\nmeasured": _error_text(step_errors[row]),
            "memory": size(estimates.peak_memory_bytes[row]),
            "against\nits peak": _error_text(memory_errors[row]),
            "fits": "yes" if fits[row] else "no",
            "ran out": "yes" if table.ran_out[row] else "",
        }
        for row in range(min(len(table), _RUNS_SHOWN))
    ]
    terminal.print_table(Grid.of(rows))
    if len(table) > _RUNS_SHOWN:
        terminal.say(f"The first {_RUNS_SHOWN} runs are shown. --json gives them all.")
    terminal.print_notes("Assumed:", found.select(ASSUMPTION))


def _error_text(share: float) -> str:
    return change(share) if np.isfinite(share) else ""
