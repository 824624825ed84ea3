"""The answers of `elastic advise`, and of `elastic show` for several profiles.

The sentences and tables here are printed in the terminal, and also fill the HTML pages.
"""

from collections.abc import Callable, Iterator, Sequence

from elastic.common.diagnostics import (
    ASSUMPTION,
    DOUBT,
    KEY_ASSUMPTION,
    WARNING,
    Diagnostic,
    merged,
)
from elastic.common.formatting import figure, format_duration, percent
from elastic.common.money import exact_money, is_price_assumed, money
from elastic.fit import Advice, AdviceBetween, Choice, Estimate, SideBySide
from elastic.fit.advice import HELPFUL_SPEEDUP, evidence_for
from elastic.fit.choices import SUPPORTED_BASES
from elastic.fit.workload_facts import WorkloadFacts
from elastic.profiles.measurements import device_count
from elastic.report import terminal
from elastic.report.cautions import cautions, major_assumptions
from elastic.report.grid import Grid
from elastic.report.measurements import devices_heading
from elastic.report.profiles import fact_text

ADVICE_CAPTION = "All figures are predicted. In brackets are their 90% intervals."
SPEEDS_CAPTION = "Predicted, each at its own best batch. In brackets are 90% intervals."
_DOUBTFUL_BASES = {
    "assumed": "report.basis_assumed",
    "emulated": "report.basis_emulated",
    "extrapolated": "report.basis_extrapolated",
    "transferred": "report.basis_transferred",
}
_FACTS = (
    *("model", "parameters", "trainable_parameters", "seq_len", "image_size", "precision"),
    *("strategy", "layout", "hardware"),
)
_FACTS_OF_EVERY_WORKLOAD = "model", "parameters", "precision", "hardware"
_SHORT_BOUNDS = {"compute": "compute", "communication": "comm.", "data loading": "data"}


def with_interval(estimate: Estimate | None, spell: Callable[[float], str]) -> str:
    """An estimate as in `2.5 h (2.1-3.0)`, with each figure written by `spell`."""
    if estimate is None:
        return ""
    value, low, high = map(spell, (estimate.value, estimate.low, estimate.high))
    unit = value.lstrip("0123456789.,")
    if low.endswith(unit) and high.endswith(unit):
        low, high = low.removesuffix(unit), high.removesuffix(unit)
    return value if estimate.low == estimate.high else f"{value} ({low}-{high})"


def cost_in_words(cost: Estimate, currency: str) -> str:
    """A cost with its interval, as in `$1,640 ($1,340-$2,010)`."""
    return with_interval(cost, lambda amount: money(amount, currency))


def cpu_doubts(name: str, device: str | None) -> Iterator[Diagnostic]:
    """A doubt about the profile of this name, if it was measured on CPU workers."""
    if device == "cpu":
        yield Diagnostic("report.cpu_profile", DOUBT, name=name)


# Advice on one profile


def print_advice(advice: Advice) -> None:
    """Print the recommendation, the tables of all the counts, the tips and the assumptions."""
    terminal.say_answer(advice_answer(advice))
    for grid in advice_grids(advice):
        terminal.print_table(grid)
    terminal.say(ADVICE_CAPTION)
    terminal.print_notes("To try:", tips_in_words(advice))
    terminal.print_notes("Assumed:", advice.select(ASSUMPTION))


def advice_answer(advice: Advice) -> list[str]:
    """The sentences that lead: what to use, the doubts about that, and whether more GPUs help."""
    pick, chosen = advice.recommendation, advice.chosen
    run, outcome = device_count(pick.gpus, advice.device), _outcome(advice)
    mfu = f", at an MFU of {percent(chosen.mfu, 0)}" if chosen.mfu else ""
    prediction = f"That is for {advice.samples:,.0f} samples{mfu} (basis: {chosen.basis})."
    if not _hides_communication(advice):
        prediction += f" {_bottleneck_in_words(chosen)}"
    doubts = cautions(_doubts_about(advice))
    if pick.meets_goal:
        why = f"At batch {pick.batch:,}, it is {pick.reason}."
        sentences = [f"Use {run}. {outcome}", *doubts, why, prediction, *_what_to_measure(advice)]
    else:
        nearest = f"The nearest is {run} at batch {pick.batch:,}. {outcome} {prediction}"
        sentences = [_missed_goal(advice), *doubts, *_what_might_meet_the_goal(advice), nearest]
    sentences.append(_overhead_in_words(advice))
    supported = [choice for choice in advice.choices if choice.is_supported]
    enough = next((c for c in supported if c.gpus == advice.stops_helping_at), None)
    if enough:
        following = advice.choices[advice.choices.index(enough) + 1]
        verb = "stop helping" if following.is_supported else "may not help"
        more = f"More than {device_count(enough.gpus, advice.device)}"
        sentences.append(f"{more} {verb}: no larger count is predicted to be 10% faster.")
    elif len(supported) > 1:
        *fewer, last = supported
        if HELPFUL_SPEEDUP * last.time_s.value < min(c.time_s.value for c in fewer):
            most = device_count(last.gpus, advice.device)
            sentences.append(f"Adding more still shortens the run at {most} (basis: {last.basis}).")
    return sentences


def _missed_goal(advice: Advice) -> str:
    """The headline when no supported run meets the goal: that, and what might."""
    has_others = advice.chosen.is_supported and not all(c.is_supported for c in advice.choices)
    where = f"within the {evidence_for(advice.choices)}" if has_others else "that was compared"
    might = "It needs less work, a larger batch, or faster hardware."
    if point := advice.to_measure:
        might = (
            f"{device_count(point.gpus, advice.device)} might meet the goal, but were not tried."
        )
    return f"No run {where} {advice.goal}. {might}"


def _outcome(advice: Advice) -> str:
    """A sentence with the chosen run's time and cost."""
    time, cost = (
        format_duration(advice.chosen.time_s.value),
        money(advice.chosen.cost.value, advice.currency),
    )
    assumed = " at an assumed price" if is_price_assumed(advice) else ""
    return f"That is predicted to take {time}, and to cost {cost}{assumed}."


def _what_might_meet_the_goal(advice: Advice) -> list[str]:
    if advice.to_measure:
        return _what_to_measure(advice)
    quickest = min(advice.choices, key=lambda choice: choice.time_s.value)
    cheapest = min(advice.choices, key=lambda choice: choice.cost.value)
    most = device_count(advice.choices[-1].gpus, advice.device)
    return [
        f"On up to {most}, the quickest is predicted to take "
        f"{format_duration(quickest.time_s.value)} on {quickest.gpus:,}, and the cheapest to cost "
        f"{money(cheapest.cost.value, advice.currency)}."
    ]


def _overhead_in_words(advice: Advice) -> str:
    if advice.overhead_share is None:
        return "Validation and checkpoints are not in the time. Give their share with --overhead."
    return f"Of each time, {percent(advice.overhead_share, 0)} is for validation and checkpoints."


def _doubts_about(advice: Advice) -> Iterator[Diagnostic]:
    """All that could undo a recommendation, and so stands beside it."""
    chosen = advice.chosen
    yield from major_assumptions(advice)
    if code := _DOUBTFUL_BASES.get(chosen.basis):
        devices = device_count(chosen.gpus, advice.device, chosen.nodes)
        yield Diagnostic(code, DOUBT, devices=devices)
    if "data loading" in (chosen.bound, advice.choices[0].bound):
        yield Diagnostic("report.data_bound", DOUBT)
    yield from cpu_doubts(advice.profile, advice.device)


def _what_to_measure(advice: Advice) -> list[str]:
    """A sentence on the count beyond the measurements that might be better, if there is one."""
    if not (point := advice.to_measure):
        return []
    rival = next(choice for choice in advice.choices if choice.gpus == point.gpus)
    would = "do better" if advice.recommendation.meets_goal else "meet the goal"
    return [
        f"{device_count(rival.gpus, advice.device)} might {would}, in "
        f"{with_interval(rival.time_s, format_duration)}, but that is {rival.basis}. To settle it, "
        f"measure {device_count(point.gpus, advice.device, point.nodes)} at local batch "
        f"{point.local_batch:,}. One GPU can emulate that (profile --emulate-gpus {point.gpus})."
    ]


def tips_in_words(advice: Advice) -> list[str]:
    """Each tip, with its predicted gain and its caveat."""
    sentences = []
    for tip in advice.tips:
        saving = percent(1 - tip.cost / advice.chosen.cost.value, 0)
        gain = f"{format_duration(tip.time_s)}, at {saving} less cost"
        if tip.speedup > 1:
            gain = f"{tip.speedup:.2f} times as fast, {gain}"
        text = f"{tip.action}. Predicted: {gain} (basis: {tip.basis}). {tip.caveat}"
        sentences.append(text.strip())
    return sentences


def _hides_communication(advice: Advice) -> bool:
    return any(one.code == "profiles.one_count" for one in advice.diagnostics)


def _bottleneck_in_words(chosen: Choice) -> str:
    communication = percent(chosen.communication_share, 0)
    if chosen.data_share is not None:
        return (
            f"It is bound by {chosen.bound} ({percent(chosen.compute_share, 0)} compute, "
            f"{communication} communication, {percent(chosen.data_share, 0)} waiting for data)."
        )
    bound = "It is bound by communication. " if chosen.bound == "communication" else ""
    return (
        f"{bound}Communication takes {communication} of a step. How much of the rest is waiting "
        "for data is unknown, since that was not measured."
    )


def advice_grids(advice: Advice) -> tuple[Grid, Grid]:
    """Two tables with a row for each count: of its batch and speed, and of its time and cost."""
    marks = {advice.recommendation.gpus: _mark_of(advice)}
    if advice.to_measure:
        marks[advice.to_measure.gpus] = "maybe "
    speeds, costs = [], []
    for choice in advice.choices:
        count = {devices_heading(advice.device): f"{marks.get(choice.gpus, '')}{choice.gpus}"}
        may_be_data = choice.bound == "compute" and choice.data_share is None
        bound = "compute or data" if may_be_data else _SHORT_BOUNDS[choice.bound]
        speed = {
            "batch": f"{choice.batch:,}",
            "local\nbatch": local_batch_text(choice),
            **speedup_cells(choice),
            "bound by": "not known" if _hides_communication(advice) else bound,
            "basis": choice.basis,
        }
        cost = {
            "time": with_interval(choice.time_s, format_duration),
            "cost": cost_in_words(choice.cost, advice.currency),
            "energy, kWh": with_interval(choice.energy_kwh, figure),
            "tokens/s": figure(choice.tokens_per_s),
            "MFU": percent(choice.mfu, 0),
        }
        speeds.append(count | speed)
        costs.append(count | cost)
    return Grid.of(speeds), Grid.of(costs)


def _mark_of(advice: Advice) -> str:
    """What stands before the chosen count in a table."""
    return "use " if advice.recommendation.meets_goal else "nearest "


def local_batch_text(choice: Choice) -> str:
    """The local batch, as in `32 x 4` where gradients are accumulated over several passes."""
    passes = f" x {choice.passes}" if choice.passes > 1 else ""
    return f"{choice.local_batch:,}{passes}"


def speedup_cells(choice: Choice) -> dict[str, str]:
    """A table's cells for the speed-up and the efficiency, by their headings."""
    return {
        "speed-up": with_interval(choice.speedup, "{:.1f}".format),
        "efficiency": with_interval(choice.efficiency, "{:.0%}".format),
    }


# Several profiles' speeds


def print_side_by_side(found: SideBySide) -> None:
    """Print how much faster each profile is than the first, and the tables behind that."""
    terminal.say_answer(side_by_side_answer(found))
    terminal.print_table(facts_grid(found.profiles))
    terminal.print_table(speed_grid(found))
    terminal.say(SPEEDS_CAPTION)


def side_by_side_answer(found: SideBySide) -> list[str]:
    """The sentences that lead: each profile's speed against the first's, and the doubts."""
    sentences = [one for other in found.profiles[1:] for one in _against_first(found, other)]
    on_cpu = [doubt for one in found.profiles for doubt in cpu_doubts(one.name, one.device)]
    return sentences + cautions([*found.select(WARNING), *found.select(DOUBT), *on_cpu])


def _against_first(found: SideBySide, other: WorkloadFacts) -> Iterator[str]:
    """Compare a profile with the first, at the fewest and at the most GPUs that both support."""
    first = found.profiles[0].name
    own = [speed for speed in found.speeds if speed.profile == other.name]
    ratios = {speed.gpus: speed.against_first for speed in own if speed.against_first}
    if not ratios:
        yield f"{first} and {other.name} have no count of GPUs in common."
        return
    supported = {(s.profile, s.gpus) for s in found.speeds if s.basis in SUPPORTED_BASES}
    shared = [gpus for gpus in ratios if {(first, gpus), (other.name, gpus)} <= supported]
    for gpus in sorted({shared[0], shared[-1]}) if shared else [min(ratios)]:
        text = (
            f"On {device_count(gpus, other.device)}, {other.name} is predicted to be "
            f"{ratios[gpus].value:.2f} times as fast as {first}."
        )
        if ratios[gpus].low <= 1 <= ratios[gpus].high:
            text += " The intervals do not separate them."
        if not shared:
            text += " That lies beyond what was measured."
        yield text


def facts_grid(profiles: Sequence[WorkloadFacts]) -> Grid:
    """A table of each profile's workload. A row that need not apply is left out if it is empty."""
    titles, rows = {"seq_len": "sequence length", "image_size": "image size"}, []
    for field in _FACTS:
        cells = [fact_text(getattr(one, field)) for one in profiles]
        if any(cells) or field in _FACTS_OF_EVERY_WORKLOAD:
            rows.append(
                [
                    titles.get(field, field.replace("_", " ")),
                    *(cell or "not known" for cell in cells),
                ]
            )
    return Grid(["", *(one.name for one in profiles)], rows, left=1 + len(profiles))


def speed_grid(found: SideBySide) -> Grid:
    """A table of each profile's speed at each count."""
    rows = [
        {
            "profile": one.profile,
            _mixed_devices_heading(found.profiles): f"{one.gpus:,}",
            "local\nbatch": f"{one.local_batch:,}",
            "samples/s": with_interval(one.samples_per_s, figure),
            f"times\n{found.profiles[0].name}": with_interval(one.against_first, "{:.2f}".format),
            "MFU": percent(one.mfu, 0),
            "basis": one.basis,
        }
        for one in found.speeds
    ]
    return Grid.of(rows, left=1)


def _mixed_devices_heading(profiles: Sequence[WorkloadFacts]) -> str:
    return "workers" if any(one.device == "cpu" for one in profiles) else "GPUs"


# Advice between several profiles


def print_advice_between(found: AdviceBetween) -> None:
    """Print which profile to use, the table of all their choices, tips and assumptions."""
    terminal.say_answer(advice_between_answer(found))
    terminal.print_table(choices_grid(found))
    terminal.say(ADVICE_CAPTION)
    terminal.print_table(facts_grid(found.profiles))
    terminal.print_notes("To try:", tips_in_words(found.best))
    terminal.print_notes("Assumed:", merged_assumptions(found))


def advice_between_answer(found: AdviceBetween) -> list[str]:
    """The sentences that lead: which profile to use, how sure that is, and each one's best run."""
    pick, best = found.recommendation, found.best
    devices = device_count(pick.gpus, best.device)
    run = f"{pick.profile}, on {devices} at batch {pick.batch:,}"
    why = f"At batch {pick.batch:,}, it is {pick.reason}."
    sentences = [f"Use {pick.profile}, on {devices}. {_outcome(best)}", why]
    if not pick.meets_goal:
        hopeful = [one for one in found.advice if one.to_measure]
        might = [f"With {one.profile}, {_what_to_measure(one)[0]}" for one in hopeful[:1]]
        missed = f"No profile has a run within its {evidence_for(best.choices)} that {best.goal}."
        sentences = [missed, *might, f"The nearest is {run}."]
    if pick.is_clear:
        sentences.append("It is surely the better choice, even at the ends of the intervals.")
    else:
        sentences += cautions([Diagnostic("report.too_close", DOUBT, names=pick.too_close)])
    on_cpu = [doubt for one in found.advice for doubt in cpu_doubts(one.profile, one.device)]
    doubts = [*found.select(WARNING), *found.select(DOUBT), *_doubts_about(best)]
    sentences += cautions(doubts + on_cpu)
    for advice in sorted(found.advice, key=lambda one: one is not best):
        chosen, price = advice.chosen, exact_money(advice.price_per_gpu_hour, advice.currency)
        text = (
            f"{advice.profile} on {device_count(chosen.gpus, advice.device)} is predicted to take "
            f"{with_interval(chosen.time_s, format_duration)} for {advice.samples:,.0f} samples, "
            f"and to cost {cost_in_words(chosen.cost, advice.currency)} at {price} a GPU-hour."
        )
        if not advice.recommendation.meets_goal:
            text += " It misses the goal."
        sentences.append(" ".join([text, *_what_to_measure(advice)]))
    return [*sentences, _overhead_in_words(best)]


def choices_grid(found: AdviceBetween) -> Grid:
    """A table of each profile's time and cost at each count."""
    heading, best = _mixed_devices_heading(found.profiles), found.best.chosen
    rows = [
        {
            "profile": advice.profile,
            heading: f"{_mark_of(advice) if choice is best else ''}{choice.gpus:,}",
            "batch": f"{choice.batch:,}",
            "time": with_interval(choice.time_s, format_duration),
            "cost": cost_in_words(choice.cost, advice.currency),
            "MFU": percent(choice.mfu, 0),
            "basis": choice.basis,
        }
        for advice in found.advice
        for choice in advice.choices
    ]
    return Grid.of(rows, left=1)


def merged_assumptions(found: AdviceBetween) -> list[Diagnostic]:
    """The assumptions of all the profiles, less those that stand beside the answer."""
    shown, each = major_assumptions(found.best), {}
    for advice in found.advice:
        unshown = [one for one in advice.select(KEY_ASSUMPTION) if one not in shown]
        each[advice.profile] = advice.select(ASSUMPTION) + unshown
    return merged(each)
