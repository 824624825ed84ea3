"""Charts of the best way to train at each GPU count."""

import numpy as np

from elastic.fit import Advice, Choice
from elastic.profiles.measurements import device_count
from elastic.report.advice import with_interval
from elastic.report.html import charts
from elastic.report.html.charts import COLOURS, axis, chart, from_zero, line
from elastic.report.html.page import Section
from elastic.report.measurements import devices_heading
from elastic.report.units import figure, long_time


def split_section(advice: Advice) -> Section:
    choices = advice.choices
    ticks = [f"{c.gpus:,}" for c in choices]
    runs = [_run(c, advice.device) for c in choices]
    is_split = all(c.data_share is not None for c in choices)
    shares = {
        "compute" if is_split else "compute, with any waiting for data": [
            c.compute_share for c in choices
        ],
        "communication": [c.communication_share for c in choices],
        "waiting for data": [c.data_share or 0 for c in choices],
    }
    series = [
        {"type": "bar", "name": name, "x": ticks, "y": charts.numbers(values)}
        | {"marker": {"color": colour}, "customdata": runs, "textposition": "inside"}
        | charts.hover("%{y:.0%} of the step time", "%{customdata}")
        | {"text": [f"{share:.0%}" * (share >= 0.05) for share in values]}
        for (name, values), colour in zip(shares.items(), COLOURS, strict=False)
        if any(values)
    ]
    y = axis("share of step time", tickformat=".0%", range=[0, 1])
    return Section(
        "Where a step's time goes",
        "Predicted, at the best batch for each count. Communication is the part of it that compute "
        "does not hide."
        + " Waiting for data was not measured, so its share is unknown."
        * (not is_split),
        [chart(series, axis(devices_heading(advice.device), type="category"), y, barmode="stack")],
    )


def speedup_section(advice: Advice, *, is_priced: bool = False) -> Section:
    """With no price, cost is a multiple of what one GPU would cost."""
    choices, one = advice.choices, device_count(1, advice.device)
    unit = 1.0 if is_priced else choices[0].cost.value * choices[0].efficiency.value
    cost = np.array([(c.cost.value, c.cost.low, c.cost.high) for c in choices]).T / unit
    speedup = np.array([(c.speedup.value, c.speedup.low, c.speedup.high) for c in choices]).T
    hover = [
        f"{_run(c, advice.device)}<br>speed-up: {with_interval(c.speedup, figure)}<br>"
        f"cost: {with_interval(c.cost.times(1 / unit), figure)}"
        + (f"<br>time: {with_interval(c.time_s, long_time)}" if is_priced else f" times {one}'s")
        for c in choices
    ]
    is_beyond = [not c.is_supported for c in choices]
    dots = {"symbol": ["circle-open" if beyond else "circle" for beyond in is_beyond]}
    series = [
        line("predicted", speedup[0], cost[0], COLOURS[0], mode="lines+markers+text", marker=dots)
        | {"text": [f"{c.gpus:,} " for c in choices], "textposition": "top left"}
        | {"hovertext": hover, "hoverinfo": "text", "cliponaxis": False}
        | {"error_y": charts.error_bars(*cost) | {"color": charts.faded(COLOURS[0], 0.4)}}
        | {"error_x": charts.error_bars(*speedup) | {"color": charts.faded(COLOURS[0], 0.4)}}
    ]
    if is_priced:
        at = [c.gpus for c in choices].index(advice.recommendation.gpus)
        ring = {"symbol": "circle-open", "size": 20, "line": {"width": 3}}
        more = {"mode": "markers", "marker": ring, "hoverinfo": "skip"}
        series.append(line("recommended", speedup[:1, at], cost[:1, at], COLOURS[5], **more))
    cost_title = f"cost, as a multiple of {one}'s"
    if is_priced:
        cost_title = f"cost, at {advice.price_per_gpu_hour:g} an hour each"
    x = charts.log_axis(f"speed-up over {one} (logarithmic)", speedup, base=2)
    return Section(
        "Speed-up against cost",
        f"Each point is predicted, and labelled with its count of {one.removeprefix('1 ')}s. "
        + "A hollow one lies beyond what was measured. " * any(is_beyond)
        + "Further right is sooner done, and higher is dearer; perfect scaling would be a level "
        "line. Whiskers are 90% intervals.",
        [chart(series, x, from_zero(cost_title))],
    )


def _run(choice: Choice, device: str | None) -> str:
    return f"{device_count(choice.gpus, device)}, batch {choice.batch:,}<br>basis: {choice.basis}"
