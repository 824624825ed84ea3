"""The answer of `elastic advise`."""

from collections.abc import Callable

from elastic.fit import Advice, Choice, Estimate
from elastic.profiles.measurements import device_count
from elastic.report import terminal
from elastic.report.doubts import cautions, doubts_in, other_assumptions
from elastic.report.grid import Grid
from elastic.report.measurements import devices_heading
from elastic.report.units import figure, long_time, percent

PREDICTED = "All figures are predicted. In brackets are their 90% intervals."


def print_advice(advice: Advice) -> None:
    first, *rest = verdict(advice)
    terminal.say(first, "bold")
    for sentence in rest:
        terminal.say(sentence)
    for grid in advice_grids(advice):
        terminal.print_table(*grid)
    terminal.say(PREDICTED)
    terminal.print_notes("Assumed:", other_assumptions(advice))


def verdict(advice: Advice) -> list[str]:
    pick = advice.recommendation
    chosen = next(choice for choice in advice.choices if choice.gpus == pick.gpus)
    said = [
        f"Use {device_count(pick.gpus, advice.device)} at batch {pick.batch:,}: {pick.reason}.",
        *cautions([*doubts_in(advice), *_unmeasured(advice, chosen)]),
        f"That is predicted to take {long_time(chosen.time_s.value)} for {advice.samples:,.0f} "
        f"samples (basis: {chosen.basis}). It is bound by {chosen.bound} "
        f"({percent(chosen.compute_share, 0)} compute, "
        f"{percent(chosen.communication_share, 0)} communication, "
        f"{percent(chosen.data_share, 0)} waiting for data).",
    ]
    if advice.stops_helping_at:
        enough = device_count(advice.stops_helping_at, advice.device)
        said.append(f"More than {enough} stop helping: no larger count is 10% faster.")
    elif len(advice.choices) > 1:
        last = advice.choices[-1]
        most = device_count(last.gpus, advice.device)
        said.append(f"More still help at {most} (basis: {last.basis}).")
    return said


def _unmeasured(advice: Advice, chosen: Choice) -> list[str]:
    count = device_count(chosen.gpus, advice.device)
    said = {
        "assumed": [f"The network was not measured for {count}, so its speed is assumed."],
        "extrapolated": [f"This run on {count} lies beyond what was measured."],
    }
    return said.get(chosen.basis, []) + cpu_doubts(advice.profile, advice.device)


def cpu_doubts(name: str, device: str | None) -> list[str]:
    doubt = f"{name} was measured on CPU workers, so none of its times is a GPU's."
    return [doubt] * (device == "cpu")


def advice_grids(advice: Advice) -> tuple[Grid, Grid]:
    heading, pick = devices_heading(advice.device), advice.recommendation.gpus
    rows = [(f"{'use ' * (c.gpus == pick)}{c.gpus}", c) for c in advice.choices]
    speeds = Grid(
        [heading, "batch", "local\nbatch", "speed-up", "efficiency", "bound by", "basis"],
        [
            [
                count,
                f"{c.batch:,}",
                f"{c.local_batch:,}" + f" x {c.passes}" * (c.passes > 1),
                with_interval(c.speedup, lambda times: f"{times:.1f}"),
                with_interval(c.efficiency, lambda share: percent(share, 0)),
                c.bound.replace("communication", "comm.").replace(" loading", ""),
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
