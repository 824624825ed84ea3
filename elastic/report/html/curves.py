"""A profile's measured points on its fitted curves."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from elastic.common.tables import Floats
from elastic.profiles import Profile
from elastic.profiles.batching import fewest_nodes
from elastic.profiles.measurements import device_count
from elastic.profiles.profile import MergedPoint
from elastic.report.html import charts
from elastic.report.html.charts import GREY, Series, chart, faded, line, log_axis
from elastic.report.html.page import Section
from elastic.report.units import figure

T = TypeVar("T")

_LAYOUTS_SHOWN, _LAYOUTS_LISTED, _BATCHES_SHOWN = 4, 12, 3
_CURVE_POINTS = 40


def curve_sections(profile: Profile, most_gpus: int) -> list[Section]:
    # With its points, a profile would answer with the measurement at each of them.
    model = Profile.model_validate(dict(profile) | {"points": ()})
    sections = [_by_gpus(model, profile.points, most_gpus), _by_batch(model, profile.points)]
    return [*sections, _errors(model, profile.points)] if len(profile.points) > 2 else sections


def _by_gpus(model: Profile, points: Sequence[MergedPoint], most_gpus: int) -> Section:
    reach = model.coverage
    per_node = reach.likely_gpus_per_node
    packed = [p for p in points if p.nodes == fewest_nodes(p.gpus, per_node)]
    common = Counter(p.local_batch for p in packed).most_common()
    often = [batch for batch, count in common if 2 * count >= common[0][1]]
    batches = _spaced(sorted(often), _BATCHES_SHOWN) or sorted(set(model.local_range))
    most = max(most_gpus, reach.max_gpus)
    counts = [*np.geomspace(model.min_gpus, most, _CURVE_POINTS).round(), *(p.gpus for p in packed)]
    powers = [2**n for n in range(most.bit_length()) if 2**n >= model.min_gpus]
    gpus = np.unique([*counts, *powers])
    devices = device_count(2, model.device).removeprefix("2 ")
    unit, each = ("tokens", model.tokens_per_sample) if model.tokens_per_sample else ("samples", 1)

    series: list[Series] = []
    for place, batch in enumerate(batches):
        step = model.predict(gpus, np.ceil(gpus / per_node), batch)
        rates = gpus * batch * each / np.array([step.step_time, step.high, step.low])
        mine = [
            (p.gpus, p.gpus * batch * each / p.step_time) for p in packed if p.local_batch == batch
        ]
        words = f"{devices}: %{{x:,}}", f"{unit}/s"
        series += _curve(f"local batch {batch:,}", place, gpus, rates, step.basis, mine, *words)
    y = log_axis(f"{unit} a second (logarithmic)", [y for one in series for y in one["y"]])
    shade = {"type": "rect", "layer": "below", "fillcolor": faded(GREY, 0.1), "line": {"width": 0}}
    where = {"x0": max(reach.max_gpus, 1), "x1": most, "yref": "paper", "y0": 0, "y1": 1}
    beyond = [shade | where] * (most > reach.max_gpus)
    return Section(
        f"Throughput against {devices}",
        f"{_key(packed)} Nodes of {per_node} are filled in turn."
        + " The grey part is past the most that were measured." * bool(beyond),
        [chart(series, log_axis(devices, gpus, base=2), y, height=420, shapes=beyond)],
    )


def _by_batch(model: Profile, points: Sequence[MergedPoint]) -> Section:
    counts = Counter((p.gpus, p.nodes) for p in points) or Counter([(1, 1)])
    least_count = counts.most_common(_LAYOUTS_LISTED)[-1][1]
    layouts = _spaced(sorted(one for one in counts if counts[one] >= least_count), _LAYOUTS_LISTED)
    shown = _spaced(layouts, _LAYOUTS_SHOWN)
    least, most = model.coverage.min_local_batch, model.coverage.max_local_batch
    batches = np.geomspace(max(1, least / 1.2), most * 1.2, _CURVE_POINTS)

    series: list[Series] = []
    for place, (gpus, nodes) in enumerate([*shown, *(one for one in layouts if one not in shown)]):
        step = model.predict(gpus, nodes, batches)
        times_ms = 1e3 * np.array([step.step_time, step.low, step.high])
        mine = [
            (p.local_batch, 1e3 * p.step_time) for p in points if (p.gpus, p.nodes) == (gpus, nodes)
        ]
        name = device_count(gpus, model.device, nodes)
        extra = {
            "visible": (gpus, nodes) in shown or "legendonly",
            "legendrank": gpus + nodes / 1e6,
        }
        words = "local batch %{x:,.0f}", "ms a step"
        curve = _curve(name, place, batches, times_ms, step.basis, mine, *words)
        series += [one | extra for one in curve]
    y = log_axis("step time, ms (logarithmic)", [y for one in series for y in one["y"]])
    return Section(
        "Step time against local batch",
        _key(points) + " Click a name to show or hide it." * (len(layouts) > len(shown)),
        [chart(series, log_axis("local batch", batches, base=2), y, height=460)],
    )


def _errors(model: Profile, points: Sequence[MergedPoint]) -> Section:
    gpus, nodes, batch, step_s = np.array(
        [(p.gpus, p.nodes, p.local_batch, p.step_time) for p in points]
    ).T
    error = model.step_time(gpus, nodes, batch) / step_s - 1
    hover = [
        f"{device_count(p.gpus, model.device, p.nodes)}, local batch {p.local_batch:,}"
        for p in points
    ]
    dots = line("", 1e3 * step_s, error, charts.COLOURS[0], mode="markers", text=hover)
    dots["hovertemplate"] = "%{text}<br>measured: %{x:,.4~r} ms<br>fit: %{y:+.1%}<extra></extra>"
    x = log_axis("measured step time, ms (logarithmic)", 1e3 * step_s)
    y = charts.from_zero("fitted against measured", tickformat="+.2~%")
    return Section(
        "The fit at every measured point",
        "Above zero, the fit is slower than what was measured. It has seen these points, so the "
        "cross-validated error is the better guide.",
        [chart([dots], x, y, height=280, showlegend=False)],
    )


def _key(points: Sequence[MergedPoint]) -> str:
    dots = "Dots are measured. " * bool(points)
    return f"{dots}Lines are predicted, and bands are their 90% intervals."


def _curve(
    name: str,
    place: int,
    x: ArrayLike,
    fitted: Floats,
    basis: Iterable[str],
    measured: Sequence[tuple[float, float]],
    where: str,
    unit: str,
) -> list[Series]:
    """`fitted` has three rows: the value, and the low and high ends of its interval."""
    colour, group = charts.colour_of(place), {"legendgroup": name}
    dots = np.reshape(measured, (-1, 2)).T
    ends = [
        f"90% interval: {figure(low)} to {figure(high)}<br>basis: {one}"
        for low, high, one in zip(fitted[1], fitted[2], basis, strict=True)
    ]
    return [
        charts.band(x, fitted[1], fitted[2], colour) | group,
        line(name, x, fitted[0], colour, text=ends)
        | charts.hover(where, f"predicted: %{{y:,.4~r}} {unit}", "%{text}")
        | group,
        line(name, dots[0], dots[1], colour, mode="markers", showlegend=False)
        | charts.hover(where, f"measured: %{{y:,.4~r}} {unit}")
        | group,
    ]


def _spaced(items: list[T], count: int) -> list[T]:
    places = np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)
    return [items[place] for place in places]
