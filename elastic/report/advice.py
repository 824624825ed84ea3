"""The answer of `elastic advise`."""

from collections.abc import Callable, Iterator

from elastic.common.diagnostics import ASSUMPTION, DOUBT, Diagnostic
from elastic.fit import Advice, Choice, Estimate, Tip
from elastic.fit.advice import STILL_HELPS
from elastic.profiles.measurements import device_count
from elastic.report import terminal
from elastic.report.cautions import cautions, major_assumptions
from elastic.report.grid import Grid
from elastic.report.measurements import devices_heading
from elastic.report.units import figure, long_time, percent

PREDICTED = "All figures are predicted. In brackets are their 90% intervals."
_DOUBTFUL_BASES = {
    "assumed": "report.basis_assumed",
    "extrapolated": "report.basis_extrapolated",
    "transferred": "report.basis_transferred",
}


def print_advice(advice: Advice) -> None:
    first, *rest = verdict(advice)
    terminal.say(first, "bold")
    for sentence in rest:
        terminal.say(sentence)
    for grid in advice_grids(advice):
        terminal.print_table(*grid)
    terminal.say(PREDICTED)
    terminal.print_notes("To try:", tips_in_words(advice))
    terminal.print_notes("Assumed:", advice.select(ASSUMPTION))


def verdict(advice: Advice) -> list[str]:
    pick, chosen = advice.recommendation, advice.chosen
    said = [
        f"Use {device_count(pick.gpus, advice.device)} at batch {pick.batch:,}: {pick.reason}.",
        *cautions(doubts_about(advice)),
        f"That is predicted to take {long_time(chosen.time_s.value)} for {advice.samples:,.0f} "
        f"samples (basis: {chosen.basis}). {_diagnosis(chosen)}",
        *what_might_be(advice),
    ]
    enough = next((c for c in advice.choices if c.gpus == advice.stops_helping_at), None)
    if enough and enough.is_supported:
        # It rests on the next count too.
        is_shown = advice.choices[advice.choices.index(enough) + 1].is_supported
        more = f"More than {device_count(enough.gpus, advice.device)}"
        stop = "stop helping" if is_shown else "may not help"
        said.append(f"{more} {stop}: no larger count is predicted to be 10% faster.")
    elif len(supported := [c for c in advice.choices if c.is_supported]) > 1:
        *fewer, last = supported
        if STILL_HELPS * last.time_s.value < min(c.time_s.value for c in fewer):
            most = device_count(last.gpus, advice.device)
            said.append(f"More still help at {most} (basis: {last.basis}).")
    return said


def doubts_about(advice: Advice) -> Iterator[Diagnostic]:
    """All that could undo a recommendation, and so stands beside it."""
    chosen = advice.chosen
    yield from major_assumptions(advice)
    if code := _DOUBTFUL_BASES.get(chosen.basis):
        devices = device_count(chosen.gpus, advice.device, chosen.nodes)
        yield Diagnostic(code, DOUBT, devices=devices)
    if "data loading" in (chosen.bound, advice.choices[0].bound):
        yield Diagnostic("report.data_bound", DOUBT)
    yield from cpu_doubts(advice.profile, advice.device)


def what_might_be(advice: Advice) -> list[str]:
    if not (point := advice.to_measure):
        return []
    hope = next(choice for choice in advice.choices if choice.gpus == point.gpus)
    would = "do better" if advice.recommendation.meets_goal else "meet the goal"
    return [
        f"{device_count(hope.gpus, advice.device)} might {would}, in "
        f"{with_interval(hope.time_s, long_time)}, but that is {hope.basis}. To settle it, measure "
        f"{device_count(point.gpus, advice.device, point.nodes)} at local batch "
        f"{point.local_batch:,}."
    ]


def tips_in_words(advice: Advice) -> list[str]:
    def gain(tip: Tip) -> str:
        saving = f"at {percent(1 - tip.cost / advice.chosen.cost.value, 0)} less cost"
        pace = f"{tip.speedup:.2f} times as fast, " if tip.speedup > 1 else ""
        return f"{pace}{long_time(tip.time_s)}, {saving}"

    return [
        f"{tip.action}. Predicted: {gain(tip)} (basis: {tip.basis}). {tip.caveat}".strip()
        for tip in advice.tips
    ]


def _diagnosis(chosen: Choice) -> str:
    compute, communication = (
        percent(s, 0) for s in (chosen.compute_share, chosen.communication_share)
    )
    if chosen.data_share is not None:
        return (
            f"It is bound by {chosen.bound} ({compute} compute, {communication} communication, "
            f"{percent(chosen.data_share, 0)} waiting for data)."
        )
    is_bound = "It is bound by communication. " * (chosen.bound == "communication")
    return (
        f"{is_bound}Communication takes {communication} of a step. How much of the rest is waiting "
        "for data is unknown, since that was not measured."
    )


def cpu_doubts(name: str, device: str | None) -> Iterator[Diagnostic]:
    """A doubt about the profile of this name, if it was measured on CPU workers."""
    if device == "cpu":
        yield Diagnostic("report.cpu_profile", DOUBT, name=name)


def advice_grids(advice: Advice) -> tuple[Grid, Grid]:
    heading, pick = devices_heading(advice.device), advice.recommendation.gpus
    marks = {pick: "use "} | ({advice.to_measure.gpus: "maybe "} if advice.to_measure else {})
    rows = [(f"{marks.get(c.gpus, '')}{c.gpus}", c) for c in advice.choices]
    speeds = Grid(
        [heading, "batch", "local\nbatch", "speed-up", "efficiency", "bound by", "basis"],
        [
            [
                count,
                f"{c.batch:,}",
                f"{c.local_batch:,}" + f" x {c.passes}" * (c.passes > 1),
                with_interval(c.speedup, lambda times: f"{times:.1f}"),
                with_interval(c.efficiency, lambda share: percent(share, 0)),
                "compute or data"
                if c.data_share is None and c.bound == "compute"
                else c.bound.replace("communication", "comm.").replace(" loading", ""),
                c.basis,
            ]
            for count, c in rows
        ],
    )
    costs = Grid(
        [heading, "time", "cost", "energy, kWh", "tokens/s"],
        [
            [
                count,
                with_interval(c.time_s, long_time),
                with_interval(c.cost, figure),
                with_interval(c.energy_kwh, figure),
                figure(c.tokens_per_s),
            ]
            for count, c in rows
        ],
    )
    return speeds, costs


def with_interval(estimate: Estimate | None, spell: Callable[[float], str]) -> str:
    if estimate is None:
        return ""
    value, low, high = map(spell, (estimate.value, estimate.low, estimate.high))
    unit = value.lstrip("0123456789.,")
    if low.endswith(unit) and high.endswith(unit):
        low, high = low.removesuffix(unit), high.removesuffix(unit)
    return value if estimate.low == estimate.high else f"{value} ({low}-{high})"
