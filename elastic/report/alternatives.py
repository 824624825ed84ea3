"""Several profiles side by side, in sentences and tables."""

from collections.abc import Iterator, Sequence

from elastic.common.diagnostics import (
    ASSUMPTION,
    DOUBT,
    KEY_ASSUMPTION,
    WARNING,
    Diagnostic,
    merged,
)
from elastic.fit import Advice, AdviceBetween, SideBySide
from elastic.fit.alternatives import Speed
from elastic.fit.choices import SUPPORTED
from elastic.fit.likeness import WorkloadFacts
from elastic.profiles.measurements import device_count
from elastic.report import advice as single
from elastic.report import terminal
from elastic.report.advice import PREDICTED, cpu_doubts, with_interval
from elastic.report.cautions import cautions, major_assumptions
from elastic.report.grid import Grid
from elastic.report.units import figure, long_time

SPEEDS = "Predicted, each at its own best batch. In brackets are 90% intervals."


def print_side_by_side(found: SideBySide) -> None:
    for sentence in speed_answer(found):
        terminal.say(sentence, "bold")
    terminal.print_table(*facts_grid(found.profiles))
    terminal.print_table(*speed_grid(found))
    terminal.say(SPEEDS)


def print_advice_between(found: AdviceBetween) -> None:
    first, *rest = advice_answer(found)
    terminal.say(first, "bold")
    for sentence in rest:
        terminal.say(sentence)
    terminal.print_table(*choices_grid(found))
    terminal.say(PREDICTED)
    terminal.print_table(*facts_grid(found.profiles))
    terminal.print_notes("To try:", single.tips_in_words(winning(found)))
    terminal.print_notes("Assumed:", assumptions_of(found))


def speed_answer(found: SideBySide) -> list[str]:
    said = [one for other in found.profiles[1:] for one in _against_first(found, other)]
    on_cpu = [doubt for one in found.profiles for doubt in cpu_doubts(one.name, one.device)]
    return said + cautions([*found.select(WARNING), *found.select(DOUBT), *on_cpu])


def _against_first(found: SideBySide, other: WorkloadFacts) -> Iterator[str]:
    """At the fewest GPUs and at the most, of those that both profiles support."""
    first = found.profiles[0].name
    firm = {(one.profile, one.gpus) for one in found.speeds if one.basis in SUPPORTED}
    own = [one for one in found.speeds if one.profile == other.name and one.against_first]
    shared = [one for one in own if firm >= {(first, one.gpus), (other.name, one.gpus)}]
    if not own:
        yield f"{first} and {other.name} have no count of GPUs in common."
    for speed in dict.fromkeys(shared[:1] + shared[-1:] or own[:1]):
        ratio = speed.against_first
        assert ratio
        unsure = " The intervals do not separate them." * (ratio.low <= 1 <= ratio.high)
        beyond = " That lies beyond what was measured." * (not shared)
        yield (
            f"On {device_count(speed.gpus, other.device)}, {other.name} is predicted to be "
            f"{_times(speed)} times as fast as {first}.{unsure}{beyond}"
        )


def _times(speed: Speed) -> str:
    return with_interval(speed.against_first, lambda times: f"{times:.2f}")


def facts_grid(profiles: Sequence[WorkloadFacts]) -> Grid:
    def row(title: str, field: str, *, is_needed: bool = True) -> list[list[str]]:
        values = [getattr(one, field) for one in profiles]
        cells = [
            f"{value:,}" if isinstance(value, int) else value or "not known" for value in values
        ]
        return [[title, *cells]] * (is_needed or any(values))

    rows = [
        *row("model", "model"),
        *row("parameters", "parameters"),
        *row("sequence length", "seq_len", is_needed=False),
        *row("image size", "image_size", is_needed=False),
        *row("precision", "precision"),
        *row("strategy", "strategy", is_needed=False),
        *row("hardware", "hardware"),
    ]
    return Grid(["", *(one.name for one in profiles)], rows, left=1 + len(profiles))


def speed_grid(found: SideBySide) -> Grid:
    rows = [
        [
            one.profile,
            f"{one.gpus:,}",
            f"{one.local_batch:,}",
            with_interval(one.samples_per_s, figure),
            _times(one),
            one.basis,
        ]
        for one in found.speeds
    ]
    against = f"times\n{found.profiles[0].name}"
    return Grid(
        ["profile", _devices(found.profiles), "local\nbatch", "samples/s", against, "basis"],
        rows,
        1,
    )


def winning(found: AdviceBetween) -> Advice:
    return next(one for one in found.advice if one.profile == found.recommendation.profile)


def advice_answer(found: AdviceBetween) -> list[str]:
    pick, best = found.recommendation, winning(found)
    said = [
        f"Use {pick.profile}, on {device_count(pick.gpus, best.device)} at batch {pick.batch:,}: "
        f"{pick.reason}.",
        "The intervals separate it from the other profiles' choices."
        if pick.is_clear
        else f"The intervals do not separate it from {' or '.join(pick.too_close)}, which may be "
        "as good. Measuring both at their chosen counts would narrow them.",
    ]
    doubts = [*found.select(WARNING), *found.select(DOUBT), *single.doubts_about(best)]
    said += cautions(
        doubts + [d for one in found.advice for d in cpu_doubts(one.profile, one.device)]
    )
    for one in sorted(found.advice, key=lambda one: one is not best):
        c, misses = one.chosen, " It misses the goal." * (not one.recommendation.meets_goal)
        said.append(
            f"{one.profile} on {device_count(c.gpus, one.device)} is predicted to take "
            f"{with_interval(c.time_s, long_time)} for {one.samples:,.0f} samples, and to cost "
            f"{with_interval(c.cost, figure)} at {one.price_per_gpu_hour:g} a GPU-hour.{misses}"
            + "".join(f" {hope}" for hope in single.what_might_be(one))
        )
    return said


def choices_grid(found: AdviceBetween) -> Grid:
    best = winning(found).chosen
    rows = [
        [
            one.profile,
            f"{'use ' * (c is best)}{c.gpus:,}",
            f"{c.batch:,}",
            with_interval(c.time_s, long_time),
            with_interval(c.cost, figure),
            c.basis,
        ]
        for one in found.advice
        for c in one.choices
    ]
    return Grid(["profile", _devices(found.profiles), "batch", "time", "cost", "basis"], rows, 1)


def assumptions_of(found: AdviceBetween) -> list[Diagnostic]:
    """The assumptions of all the profiles, less those that stand beside the answer."""
    shown, each = major_assumptions(winning(found)), {}
    for advice in found.advice:
        unshown = [one for one in advice.select(KEY_ASSUMPTION) if one not in shown]
        each[advice.profile] = advice.select(ASSUMPTION) + unshown
    return merged(each)


def _devices(profiles: Sequence[WorkloadFacts]) -> str:
    return "workers" if any(one.device == "cpu" for one in profiles) else "GPUs"
