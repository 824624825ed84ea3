"""Charts of replays: who held the GPUs, who waited, and how long jobs took."""

from collections.abc import Mapping, Sequence
from colorsys import hls_to_rgb

import numpy as np
from numpy.typing import ArrayLike

from elastic.report.html import charts
from elastic.report.html.charts import GREY, Chart, Series, chart, from_zero, line
from elastic.report.html.page import Section
from elastic.report.units import long_time
from elastic.sim import Timeline

_SHORTEST_S = 0.001
_OTHERS = "#c9ced6"
_MOST_IN_A_LEGEND = 12


def holdings_section(timelines: Mapping[str, Timeline], gpus: int) -> Section:
    first = next(iter(timelines.values()))
    caption = "Each coloured band is a job, as tall as the GPUs that it holds. Hover for its name."
    if first.other_jobs:
        caption += (
            f" The {len(first.job_ids)} jobs with the most work have a band each, and the other "
            f"{first.other_jobs:,} are grey."
        )
    span_s = max(timeline.edges_s[-1] for timeline in timelines.values())
    each = [_holdings(name, timeline, gpus, span_s) for name, timeline in timelines.items()]
    return Section("GPUs held over time, by job", caption + _averaging(first), each)


def queue_section(timelines: Mapping[str, Timeline], colours: Mapping[str, str]) -> Section:
    span_s = max(timeline.edges_s[-1] for timeline in timelines.values())
    unit, unit_s = charts.time_unit(span_s)
    series = [
        _steps(name, np.divide(one.edges_s, unit_s), one.waiting, colours[name])
        for name, one in timelines.items()
    ]
    most = max(1.0, *(max(one.waiting) for one in timelines.values()))
    x = from_zero(f"{unit} since the first submission")
    return Section(
        "Queue length",
        "Jobs that have been submitted and hold no GPU."
        + _averaging(next(iter(timelines.values()))),
        [
            chart(
                series, x, from_zero("jobs waiting", range=[-0.02 * most, 1.05 * most]), height=320
            )
        ],
    )


def completion_section(
    quantiles_s: Mapping[str, Sequence[float]], colours: Mapping[str, str]
) -> Section:
    series = []
    for name, times_s in quantiles_s.items():
        shares = np.arange(len(times_s) + 1) / max(len(times_s), 1)
        x = np.maximum([*times_s[:1], *times_s], _SHORTEST_S)
        hover = "%{y:.1%} within %{text}"
        more = {"text": list(map(long_time, x)), "hovertemplate": hover, "line": {"shape": "hv"}}
        series.append(line(name, x, shares[: len(x)], colours.get(name, GREY), **more))
    y = from_zero("jobs finished within it", tickformat=".0%")
    return Section(
        "Completion times",
        "The share of jobs that finish within a given time of being submitted. "
        "A curve further to the left is better.",
        [chart(series, charts.duration_axis("completion time (logarithmic)"), y)],
    )


def _holdings(policy: str, timeline: Timeline, gpus: int, span_s: float) -> Chart:
    unit, unit_s = charts.time_unit(span_s)
    edges = np.divide(timeline.edges_s, unit_s)
    floor, series = np.zeros(len(edges) - 1), []
    bands = [
        (f"job {job_id}", held, _hue(place))
        for place, (job_id, held) in enumerate(
            zip(timeline.job_ids, timeline.gpus_by_job, strict=True)
        )
    ]
    if timeline.other_jobs:
        bands.append((f"{timeline.other_jobs:,} other jobs", timeline.other_gpus, _OTHERS))
    for name, held, colour in bands:
        if (busy := np.flatnonzero(held)).size:
            # A polygon over the job's own stretch alone: far fewer points than a stack of all.
            during = slice(busy[0], busy[-1] + 1)
            x = np.repeat(edges[busy[0] : busy[-1] + 2], 2)[1:-1]
            low, high = (np.repeat(level[during], 2) for level in (floor, floor + held))
            is_listed = len(bands) <= _MOST_IN_A_LEGEND or colour == _OTHERS
            series.append(
                charts.band(
                    x, low, high, colour, fillcolor=colour, hoverinfo="name", hoveron="fills"
                )
                | {"name": charts.label(name), "showlegend": is_listed}
            )
        floor = floor + held
    series.append(charts.rule(f"the cluster: {gpus:,} GPUs", [0, span_s / unit_s], gpus))
    x_axis = from_zero(f"{unit} since the first submission", range=[0, span_s / unit_s])
    return chart(series, x_axis, from_zero(f"GPUs held under {policy}"), height=340)


def _hue(place: int) -> str:
    """Steps of the golden angle, so that no two of the jobs share a colour."""
    rgb = hls_to_rgb((0.57 + 0.382 * place) % 1, (0.42, 0.62, 0.52)[place % 3], 0.55)
    return "#" + bytes(round(255 * part) for part in rgb).hex()


def _steps(name: str, edges: ArrayLike, levels: Sequence[float], colour: str) -> Series:
    style = {"shape": "hv", "width": 1.5}
    return line(name, edges, [*levels, levels[-1]], colour, line=style, hovertemplate="%{y:,.1f}")


def _averaging(timeline: Timeline) -> str:
    periods_s = np.diff(timeline.edges_s)
    is_binned = len(periods_s) > 100 and np.allclose(periods_s, periods_s[0], rtol=1e-3)
    return f" Levels are averages over periods of {long_time(periods_s[0])}." * bool(is_binned)
