"""The pages of fitted profiles, and of advice on one profile."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from elastic.common.diagnostics import ASSUMPTION, DOUBT, Diagnostic
from elastic.common.files import StrPath
from elastic.common.formatting import figure, format_duration, format_short_duration, percent
from elastic.common.money import exact_money
from elastic.common.tables import Floats
from elastic.fit import Advice, Choice, Estimate, advise
from elastic.fit.advice import powers_of_two, usual_counts
from elastic.fit.alternatives import Speed
from elastic.fit.choices import SUPPORTED_BASES
from elastic.profiles import Profile
from elastic.profiles.batching import fewest_nodes, is_whole_replicas, replicas_on
from elastic.profiles.measurements import MAX_GPUS, MergedPoint, device_count
from elastic.profiles.parallel import ParallelConfig
from elastic.report import advice as wording
from elastic.report.advice import cost_in_words, with_interval
from elastic.report.cautions import cautions
from elastic.report.grid import Grid
from elastic.report.html import charts
from elastic.report.html.charts import COLOURS, Series, axis, chart, faded, line, log_axis
from elastic.report.html.page import Page, Section, write_page
from elastic.report.measurements import devices_heading
from elastic.report.profiles import accuracy_of, evenly_spaced, origin_of

# A profile's page goes up to this many GPUs, or this many times the most that were measured.
_LEAST_MAX_GPUS, _TIMES_MEASURED = 64, 4
_LAYOUTS_SHOWN, _LAYOUTS_LISTED, _BATCHES_SHOWN = 4, 12, 3
_CURVE_POINTS = 40
_BASIS_MEANINGS = {
    "measured": "that very run was timed",
    "interpolated": "it lies between runs that were timed",
    "extrapolated": "it lies beyond those that were timed",
    "emulated": "one rank was timed by itself, and its communication is predicted",
    "estimated": "it is worked out from the model's configuration, and nothing was timed",
    "transferred": "it is carried over from the same workload on another GPU type",
    "assumed": "its communication comes from a model of the network",
}


def write_fit_report(
    profiles: Sequence[Profile], path: StrPath, *, command: str | None = None
) -> None:
    """Write a page of how profiles scale, with their measured points on the fitted curves.

    Args:
        profiles: One or more profiles.
        path: The HTML file to write.
        command: The command line to show on the page.
    """
    answer, sections, assumptions = list[str](), list[Section](), list[str]()
    for profile in profiles:
        most = min(MAX_GPUS, max(_LEAST_MAX_GPUS, _TIMES_MEASURED * profile.coverage.max_gpus))
        advice = advise(profile, gpus=usual_counts(profile, most))
        doubts = [*profile.diagnostics, *wording.cpu_doubts(profile.name, profile.device)]
        if {choice.basis for choice in advice.choices[1:]} == {"assumed"}:
            doubts.append(Diagnostic("report.assumed_network", DOUBT, name=profile.name))
        answer += [_headline(advice), accuracy_of(profile), *cautions(doubts)]
        own = [_speed_table(profile, advice), *_curve_sections(profile, advice)]
        own += [*_step_shares_section(profile, advice), _speedup_section(advice, is_priced=False)]
        prefix = f"{profile.name}: " if len(profiles) > 1 else ""
        sections += [replace(section, title=prefix + section.title) for section in own]
        assumptions += [f"{prefix}{one}" for one in (*profile.assumptions, *_assumptions(profile))]
    names = ", ".join(profile.name for profile in profiles)
    title = f"How {names} scales" if len(profiles) == 1 else f"How {names} scale"
    sources = " ".join(f"The source of {one.name}: {origin_of(one)}." for one in profiles)
    basis = f"Figures are predicted, unless they are marked as measured. {sources}"
    write_page(Page(title, answer, basis, sections, assumptions), path, command)


def write_advice_report(
    advice: Advice, profile: Profile, path: StrPath, *, command: str | None = None
) -> None:
    """Write a page of the recommendation, with the speed and cost of each count.

    Args:
        advice: The result of `elastic.fit.advise`.
        profile: The profile that the advice is from.
        path: The HTML file to write.
        command: The command line to show on the page.
    """
    sections = [
        _speedup_section(advice, is_priced=True),
        Section("The choices", wording.ADVICE_CAPTION, grids=wording.advice_grids(advice)),
        *_step_shares_section(profile, advice),
        *_curve_sections(profile, advice),
    ]
    if advice.tips:
        sections.insert(0, Section("To try", notes=wording.tips_in_words(advice)))
    title, answer = f"Advice for {profile.name}", wording.advice_answer(advice)
    basis = f"The profile's source: {origin_of(profile)}. {accuracy_of(profile)}"
    write_page(Page(title, answer, basis, sections, advice.select(ASSUMPTION)), path, command)


def _assumptions(profile: Profile) -> Iterator[Diagnostic]:
    """What a profile's page assumes. `advise` says the same, but names flags that `fit` lacks."""
    per_node = device_count(profile.coverage.likely_gpus_per_node, profile.device)
    yield Diagnostic("report.assumed_node", ASSUMPTION, devices=per_node)
    if profile.noise is None:
        yield Diagnostic("report.no_noise_table", ASSUMPTION)
    if profile.min_gpus > 1:
        yield Diagnostic("report.fewest_gpus", ASSUMPTION, gpus=profile.min_gpus)


def _headline(advice: Advice) -> str:
    """The speed-up at the largest count within the measurements, or else at the second count."""
    first, *rest = advice.choices
    within = [choice for choice in rest if choice.basis in set(SUPPORTED_BASES) - {"transferred"}]
    choice = within[-1] if within else next(iter(rest), first)
    gain = choice.speedup.times(1 / first.speedup.value)
    return (
        f"{advice.profile} is predicted to train {gain.value:.1f} times as fast on "
        f"{device_count(choice.gpus, advice.device)} as on {first.gpus} (basis: {choice.basis})."
    )


def _speed_table(profile: Profile, advice: Advice) -> Section:
    rows = []
    for choice in advice.choices:
        step = profile.predict(choice.gpus, choice.nodes, choice.local_batch)
        step_s = Estimate(float(step.step_time), float(step.low), float(step.high))
        rate = step_s.as_rate(float(profile.throughput(choice.gpus, choice.nodes, choice.batch)))
        row = {
            devices_heading(profile.device): f"{choice.gpus:,}",
            "basis": choice.basis,
            **wording.speedup_cells(choice),
            "step time": with_interval(step_s, format_short_duration),
            "samples/s": with_interval(rate, figure),
            "MFU": percent(choice.mfu, 0),
            "nodes": f"{choice.nodes:,}",
            "local batch": wording.local_batch_text(choice),
        }
        rows.append(row)
    caption = (
        "Each count is at its best batch. In brackets are 90% intervals. The basis says what a "
        "step time rests on."
    )
    for basis in dict.fromkeys(choice.basis for choice in advice.choices):
        caption += f" {basis.title()}: {_BASIS_MEANINGS[basis]}."
    return Section("Speed at each count", caption, grids=[Grid.of(rows)])


def _step_shares_section(profile: Profile, advice: Advice) -> Iterator[Section]:
    """Stacked bars of each count's compute, communication and waiting for data, if known."""
    if profile.hides_communication:
        return
    choices = advice.choices
    compute = "compute"
    caption = (
        "Predicted, at the best batch for each count. Communication is the part of it that compute "
        "does not hide."
    )
    if any(c.data_share is None for c in choices):
        compute = "compute, with any waiting for data"
        caption += " Waiting for data was not measured, so its share is unknown."
    parts = {
        compute: [c.compute_share for c in choices],
        "communication": [c.communication_share for c in choices],
        "waiting for data": [c.data_share or 0 for c in choices],
    }
    ticks, runs = [f"{c.gpus:,}" for c in choices], [_run_hover(c, advice.device) for c in choices]
    series = []
    for (name, shares), colour in zip(parts.items(), COLOURS, strict=False):
        if any(shares):
            labels = [f"{share:.0%}" if share >= 0.05 else "" for share in shares]
            bars = charts.bars(ticks, shares, colour, name=name)
            bars.update(customdata=runs, text=labels, textposition="inside")
            series.append(bars | charts.hover("%{y:.0%} of the step time", "%{customdata}"))
    x = axis(devices_heading(advice.device), type="category")
    y = axis("share of step time", tickformat=".0%", range=[0, 1])
    yield Section("Where a step's time goes", caption, [chart(series, x, y, barmode="stack")])


def _speedup_section(advice: Advice, *, is_priced: bool) -> Section:
    """Each count's speed-up against its cost. With no price, cost is a multiple of one GPU's."""
    choices, one = advice.choices, device_count(1, advice.device)
    unit = 1.0 if is_priced else choices[0].cost.value * choices[0].efficiency.value
    costs = [c.cost.times(1 / unit) for c in choices]
    speedup = np.array([(c.speedup.value, c.speedup.low, c.speedup.high) for c in choices]).T
    hovers = []
    for c, cost in zip(choices, costs, strict=True):
        text = f"{_run_hover(c, advice.device)}<br>speed-up: {with_interval(c.speedup, figure)}"
        spent = cost_in_words(cost, advice.currency) if is_priced else with_interval(cost, figure)
        text += f"<br>cost: {charts.label(spent)}"
        time = f"<br>time: {with_interval(c.time_s, format_duration)}"
        hovers.append(text + (time if is_priced else f" times {one}'s"))
    dots = estimate_series("predicted", 0, speedup[0], costs, choices, hovers)
    dots.update(hoverinfo="text", error_x=charts.error_bars(*speedup, color=faded(COLOURS[0], 0.4)))
    series, cost_title = (
        [dots | charts.count_labels([one.gpus for one in choices])],
        f"cost, as a multiple of {one}'s",
    )
    if is_priced:
        x, y = advice.chosen.speedup.value, advice.chosen.cost.value
        ring = charts.ring("recommended", x, y, COLOURS[5], size=20, line={"width": 3})
        series.append(ring | {"hoverinfo": "skip"})
        cost_title = (
            f"cost, at {exact_money(advice.price_per_gpu_hour, advice.currency)} an hour each"
        )

    caption = f"Each point is predicted, and labelled with its count of {one.removeprefix('1 ')}s. "
    if not all(c.is_supported for c in choices):
        caption += "A hollow one lies beyond what was measured. "
    caption += (
        "Further right is sooner done, and higher is dearer; perfect scaling would be a level "
        "line. Whiskers are 90% intervals."
    )
    x_axis = log_axis(f"speed-up over {one} (logarithmic)", speedup, base=2)
    plot = chart(series, x_axis, charts.axis_from_zero(cost_title))
    return Section("Speed-up against cost", caption, [plot])


def estimate_series(
    name: str,
    index: int,
    x: ArrayLike,
    y: Sequence[Estimate],
    runs: Sequence[Speed | Choice],
    hovers: list[str],
) -> Series:
    """One profile's line, with whiskers, and hollow points where the basis is not supported."""
    value, low, high = np.array([(one.value, one.low, one.high) for one in y]).T
    colour = charts.colour_of(index)
    marker = {"symbol": ["circle" if r.basis in SUPPORTED_BASES else "circle-open" for r in runs]}
    series = line(name, x, value, colour, mode="lines+markers", marker=marker)
    whiskers = charts.error_bars(value, low, high, color=faded(colour, 0.4))
    return series | {"hovertext": hovers, "hoverinfo": "text+name", "error_y": whiskers}


def _run_hover(choice: Choice, device: str | None) -> str:
    return f"{device_count(choice.gpus, device)}, batch {choice.batch:,}<br>basis: {choice.basis}"


def _curve_sections(profile: Profile, advice: Advice) -> Iterator[Section]:
    """The charts of a profile's measured points on its fitted curves."""
    fitted, points = profile.without_points(), profile.points
    yield _throughput_section(fitted, points, advice.choices[-1].gpus)
    yield _step_time_section(fitted, points)
    measured = [point for point in points if point.basis == "measured"]
    if len(measured) > 2:
        yield _residuals_section(fitted, measured)


def _throughput_section(fitted: Profile, points: Sequence[MergedPoint], max_gpus: int) -> Section:
    """Throughput against GPUs on full nodes, for a few of the batches that were measured most."""
    per_node, measured_gpus = fitted.coverage.likely_gpus_per_node, fitted.coverage.max_gpus
    packed = [p for p in points if p.nodes == fewest_nodes(p.gpus, per_node)]
    counts = Counter(p.local_batch for p in packed)
    frequent = sorted(batch for batch in counts if 2 * counts[batch] >= max(counts.values()))
    batches = evenly_spaced(frequent, _BATCHES_SHOWN) or sorted(set(fitted.local_range))
    max_gpus = max(max_gpus, measured_gpus)
    spaced = np.geomspace(fitted.min_gpus, max_gpus, _CURVE_POINTS).round()
    powers = [count for count in powers_of_two(max_gpus) if count >= fitted.min_gpus]
    gpus = np.unique([*spaced, *powers, *(p.gpus for p in packed)])
    gpus = gpus[is_whole_replicas(gpus, fitted.replica_gpus)]
    replicas = replicas_on(gpus, fitted.replica_gpus)
    devices = device_count(2, fitted.device).removeprefix("2 ")
    unit = "tokens" if fitted.tokens_per_sample else "samples"
    per_sample = fitted.tokens_per_sample or 1

    series: list[Series] = []
    for index, batch in enumerate(batches):
        step = fitted.predict(gpus, np.ceil(gpus / per_node), batch)
        rates = replicas * batch * per_sample / np.array([step.step_time, step.high, step.low])
        own = [p for p in packed if p.local_batch == batch]
        dots = [Dot(p.gpus, p.config.global_batch * per_sample / p.step_time, p.basis) for p in own]
        labels = f"local batch {batch:,}", f"{devices}: %{{x:,}}", f"{unit}/s"
        series += _curve(index, gpus, rates, step.basis.tolist(), dots, labels)
    caption, shapes = f"{_key(packed)} Nodes of {per_node} are filled in turn.", []
    if max_gpus > measured_gpus:
        done = " or ".join(sorted({point.basis for point in points}, reverse=True)) or "measured"
        caption += f" The grey part is past the most that were {done}."
        style = {"fillcolor": faded(charts.GREY, 0.1), "layer": "below", "line": {"width": 0}}
        extent = {"x0": max(measured_gpus, 1), "x1": max_gpus, "yref": "paper", "y0": 0, "y1": 1}
        shapes.append({"type": "rect", **style, **extent})
    y = log_axis(f"{unit} a second (logarithmic)", [y for one in series for y in one["y"]])
    plot = chart(series, log_axis(devices, gpus, base=2), y, height=420, shapes=shapes)
    return Section(f"Throughput against {devices}", caption, [plot])


def _step_time_section(fitted: Profile, points: Sequence[MergedPoint]) -> Section:
    """Step time against local batch, for the GPU and node counts that were measured most."""
    counts = Counter((p.gpus, p.nodes) for p in points) or Counter([(1, 1)])
    least_count = counts.most_common(_LAYOUTS_LISTED)[-1][1]
    frequent = sorted(layout for layout in counts if counts[layout] >= least_count)
    listed = evenly_spaced(frequent, _LAYOUTS_LISTED)
    shown = evenly_spaced(listed, _LAYOUTS_SHOWN)
    hidden = [layout for layout in listed if layout not in shown]
    least, most = fitted.coverage.min_local_batch, fitted.coverage.max_local_batch
    batches = np.geomspace(max(1, least / 1.2), most * 1.2, _CURVE_POINTS)

    series: list[Series] = []
    for index, (gpus, nodes) in enumerate(shown + hidden):
        step = fitted.predict(gpus, nodes, batches)
        times_ms = 1e3 * np.array([step.step_time, step.low, step.high])
        own = [p for p in points if (p.gpus, p.nodes) == (gpus, nodes)]
        dots = [Dot(p.local_batch, 1e3 * p.step_time, p.basis) for p in own]
        labels = device_count(gpus, fitted.device, nodes), "local batch %{x:,.0f}", "ms a step"
        visible = True if index < len(shown) else "legendonly"
        for one in _curve(index, batches, times_ms, step.basis.tolist(), dots, labels):
            series.append(one | {"visible": visible, "legendrank": gpus + nodes / 1e6})
    caption = _key(points) + (" Click a name to show or hide it." if hidden else "")
    y = log_axis("step time, ms (logarithmic)", [y for one in series for y in one["y"]])
    plot = chart(series, log_axis("local batch", batches, base=2), y, height=460)
    return Section("Step time against local batch", caption, [plot])


def _residuals_section(fitted: Profile, points: Sequence[MergedPoint]) -> Section:
    config = ParallelConfig.stack([p.config for p in points])
    step_s = np.array([p.step_time for p in points])
    error = fitted.step_time(config.gpus, config.nodes, config.local_batch) / step_s - 1
    hover = [
        f"{device_count(p.gpus, fitted.device, p.nodes)}, local batch {p.local_batch:,}"
        for p in points
    ]
    dots = line("", 1e3 * step_s, error, COLOURS[0], mode="markers", text=hover)
    dots["hovertemplate"] = "%{text}<br>measured: %{x:,.4~r} ms<br>fit: %{y:+.1%}<extra></extra>"
    x = log_axis("measured step time, ms (logarithmic)", 1e3 * step_s)
    y = charts.axis_from_zero("fitted against measured", tickformat="+.2~%")
    return Section(
        "The fit at every measured point",
        "Above zero, the fit is slower than what was measured. It has seen these points, so the "
        "cross-validated error is the better guide.",
        [chart([dots], x, y, height=280, showlegend=False)],
    )


def _key(points: Sequence[MergedPoint]) -> str:
    lines = "Lines are predicted, and bands are their 90% intervals."
    bases = sorted({point.basis for point in points}, reverse=True)
    dots = [f"{'Dots' if basis == 'measured' else 'Rings'} are {basis}." for basis in bases]
    return " ".join([*dots, lines])


class Dot(NamedTuple):
    """One of a profile's points, as a chart shows it."""

    x: float
    y: float
    basis: str


def _curve(
    index: int,
    x: ArrayLike,
    predicted: Floats,
    bases: Sequence[str],
    dots: Sequence[Dot],
    labels: tuple[str, str, str],
) -> list[Series]:
    """A band, a line and dots, in the colour of this `index` and under one name in the legend.

    `predicted` has three rows: the value, and the low and high ends of its interval. `labels` are
    the curve's name, the hover template of x, and the unit of y.
    """
    name, x_hover, unit = labels
    (value, low, high), colour = predicted, charts.colour_of(index)
    notes = [
        f"90% interval: {figure(bottom)} to {figure(top)}<br>basis: {basis}"
        for bottom, top, basis in zip(low, high, bases, strict=True)
    ]
    curve = line(name, x, value, colour, text=notes)
    curve |= charts.hover(x_hover, f"predicted: %{{y:,.4~r}} {unit}", "%{text}")
    series = [charts.band(x, low, high, colour), curve]
    for basis in dict.fromkeys(dot.basis for dot in dots):
        dots_x, dots_y = np.array([(dot.x, dot.y) for dot in dots if dot.basis == basis]).T
        markers = line(name, dots_x, dots_y, colour, mode="markers", showlegend=False)
        if basis != "measured":
            markers["marker"] = markers.get("marker", {}) | {"symbol": "circle-open"}
        series.append(markers | charts.hover(x_hover, f"{basis}: %{{y:,.4~r}} {unit}"))
    return [one | {"legendgroup": name} for one in series]
