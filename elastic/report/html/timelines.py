"""Charts of replays: who held the GPUs, who waited, and how long jobs took."""

from collections.abc import Mapping, Sequence
from colorsys import hls_to_rgb
from typing import Any

import numpy as np

from elastic.common.tables import Floats
from elastic.report.html import charts
from elastic.report.html.charts import GREY, INK, Chart, Series, TimeAxis, chart, from_zero, line
from elastic.report.html.page import Section
from elastic.report.units import long_time
from elastic.sched import Timeline

_SHORTEST_S = 0.001
_OTHERS = "#c9ced6"
_MOST_IN_A_LEGEND, _HOLDERS_LISTED = 12, 3
_LEGEND_LETTERS = 30


def time_axis(*timelines: Timeline) -> TimeAxis:
    """One for all the charts of a page, so that they zoom together."""
    return TimeAxis(max(one.edges_s[-1] for one in timelines), timelines[0].start_epoch_s)


def holdings_section(timelines: Mapping[str, Timeline], gpus: int, time: TimeAxis) -> Section:
    first = next(iter(timelines.values()))
    caption = "Each coloured band is a job, as tall as the GPUs that it holds."
    if first.other_jobs:
        caption += (
            f" {len(first.job_ids)} jobs have a band each: the largest at the queue's peaks, and "
            f"those with the most work. The other {first.other_jobs:,} are grey."
        )
    ids = dict.fromkeys(job_id for one in timelines.values() for job_id in one.job_ids)
    hues = {job_id: _hue(place) for place, job_id in enumerate(ids)}
    each = [_holdings(name, one, gpus, time, hues) for name, one in timelines.items()]
    return Section("GPUs held over time, by job", caption + _averaging(first), each)


def queue_section(
    timelines: Mapping[str, Timeline], colours: Mapping[str, str], time: TimeAxis
) -> Section:
    series, most, first = [], 1.0, next(iter(timelines.values()))
    for name, one in timelines.items():
        levels = one.most_waiting or one.waiting
        hover = "%{y:,} waiting" + " at most, and %{customdata} on average" * _is_averaged(one)
        means = {"customdata": [*one.waiting, one.waiting[-1]]}
        series.append(_steps(name, one, levels, colours[name], time, hover) | means)
        for peak in one.peaks:
            ring = {"symbol": "circle-open", "size": 12, "line": {"width": 2}}
            series.append(
                line(name, time.x([peak["time_s"]]), [peak["waiting"]], colours[name], marker=ring)
                | {"mode": "markers", "showlegend": False, "legendgroup": charts.label(name)}
                | charts.hover("a peak: %{y:,} waiting", time.hover)
            )
        most = max(most, *levels)
    caption = "Jobs that have been submitted and hold no GPU."
    caption += " Rings mark its peaks." * any(one.peak for one in timelines.values())
    if _is_averaged(first):
        caption += f" Each level is the most in a period of {long_time(first.edges_s[1])}."
    y = from_zero("jobs waiting", range=[-0.02 * most, 1.08 * most])
    caption += " The charts over time zoom together."
    return Section("Queue length", caption, [time.chart(series, y, height=320)])


def completion_section(
    quantiles_s: Mapping[str, Sequence[float]], colours: Mapping[str, str]
) -> Section:
    series = []
    for name, times_s in quantiles_s.items():
        shares = np.arange(len(times_s) + 1) / max(len(times_s), 1)
        x = np.maximum([*times_s[:1], *times_s], _SHORTEST_S)
        more = {"text": list(map(long_time, x)), "line": {"shape": "hv"}}
        series.append(
            line(name, x, shares[: len(x)], colours.get(name, GREY), **more)
            | charts.hover("%{y:.1%} of jobs finish within %{text}")
        )
    y = from_zero("jobs finished within it", tickformat=".0%")
    return Section(
        "Completion times",
        "The share of jobs that finish within a given time of being submitted. "
        "A curve further to the left is better.",
        [chart(series, charts.duration_axis("completion time (logarithmic)"), y)],
    )


def _holdings(
    policy: str, timeline: Timeline, gpus: int, time: TimeAxis, hues: Mapping[str, str]
) -> Chart:
    edges_s, peaks = np.array(timeline.edges_s), timeline.peaks
    at_peak = {
        one["job_id"]: (one["gpus"], peak) for peak in peaks[::-1] for one in peak["holders"]
    }
    listed = {one["job_id"] for peak in peaks for one in peak["holders"][:_HOLDERS_LISTED]}
    floor, series = np.zeros(len(edges_s) - 1), []
    for place, job_id in enumerate(timeline.job_ids):
        facts = [charts.label(f"job {job_id}")]
        if timeline.runs:
            run = timeline.runs[place]
            facts += [f"GPUs: up to {run['gpus']:,}"]
            facts += [f"from {time.words(run['start_s'])}", f"to {time.words(run['finish_s'])}"]
        if job_id in at_peak:
            count, peak = at_peak[job_id]
            facts.append(f"held {count:,} as {peak['waiting']:,} waited")
        name = charts.label(f"job {job_id}", _LEGEND_LETTERS)
        is_listed = len(timeline.job_ids) <= _MOST_IN_A_LEGEND or job_id in listed
        held = np.array(timeline.gpus_by_job[place])
        more = {"name": name, "text": "<br>".join(facts), "showlegend": is_listed}
        series += _band(time, edges_s, floor, held, hues[job_id], more)
        floor = floor + held
    if timeline.other_jobs:
        name, held = f"{timeline.other_jobs:,} other jobs", np.array(timeline.other_gpus)
        facts = [name, f"GPUs: up to {held.max():,.0f}{', on average' * _is_averaged(timeline)}"]
        more = {"name": name, "text": "<br>".join(facts), "showlegend": True}
        series += _band(time, edges_s, floor, held, _OTHERS, more)
        floor = floor + held
    hover = f"%{{y:,.1~f}} GPUs{', on average' * _is_averaged(timeline)}"
    total = _steps("all jobs", timeline, floor.tolist(), GREY, time, hover)
    series.append(total | {"showlegend": False, "line": total["line"] | {"width": 0.5}})
    series.append(charts.rule(f"the cluster: {gpus:,} GPUs", time.x([0, time.span_s]), gpus))
    for peak in peaks:
        x, style = time.x([peak["time_s"]] * 2), {"dash": "dot", "width": 1.5}
        series.append(
            line("a peak of the queue", x, [0, 1.06 * gpus], INK, line=style)
            | {"showlegend": peak is peaks[0], "legendgroup": "peaks"}
            | charts.hover(f"{peak['waiting']:,} waiting", time.hover)
        )
    y = from_zero("GPUs held", range=[0, 1.06 * gpus])
    legend = charts.LEGEND | {"title": {"text": charts.label(policy, 40), "side": "top"}}
    return time.chart(series, y, height=460, legend=legend)


def _band(
    time: TimeAxis, edges_s: Floats, floor: Floats, held: Floats, colour: str, more: dict[str, Any]
) -> list[Series]:
    """A polygon over the job's own stretch alone: far fewer points than a stack of all."""
    if not (busy := np.flatnonzero(held)).size:
        return []
    during = np.arange(busy[0], busy[-1] + 1)
    levels = np.array([floor, floor + held]).round(2)[:, during]
    is_new = np.r_[True, np.diff(levels).any(axis=0)]
    x = time.x(np.repeat(edges_s[np.r_[during[is_new], busy[-1] + 1]], 2)[1:-1])
    low, high = np.repeat(levels[:, is_new], 2, axis=1)
    hover = {"hoverinfo": "text", "hoveron": "fills"}
    return [charts.band(x, low, high, colour, fillcolor=colour, **hover) | more]


def _hue(place: int) -> str:
    """Steps of the golden angle, so that no two of the jobs share a colour."""
    rgb = hls_to_rgb((0.57 + 0.382 * place) % 1, (0.42, 0.62, 0.52)[place % 3], 0.55)
    return "#" + bytes(round(255 * part) for part in rgb).hex()


def _steps(
    name: str, timeline: Timeline, levels: Sequence[float], colour: str, time: TimeAxis, hover: str
) -> Series:
    style = {"line": {"shape": "hv", "width": 1.5}, "legendgroup": charts.label(name)}
    steps = line(name, time.x(timeline.edges_s), [*levels, levels[-1]], colour, **style)
    return steps | charts.hover(hover, time.hover)


def _is_averaged(timeline: Timeline) -> bool:
    periods_s = np.diff(timeline.edges_s)
    return len(periods_s) > 100 and np.allclose(periods_s, periods_s[0], rtol=1e-3)


def _averaging(timeline: Timeline) -> str:
    period = long_time(timeline.edges_s[1])
    return f" Levels are averages over periods of {period}." * _is_averaged(timeline)
