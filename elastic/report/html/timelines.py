"""Charts and tables of replays: who held the GPUs, who waited, and how long jobs took."""

from collections.abc import Mapping, Sequence
from colorsys import hls_to_rgb
from typing import Any

import numpy as np

from elastic.common.formatting import counted, format_duration, percent
from elastic.common.tables import Floats
from elastic.report.grid import Grid
from elastic.report.html import charts
from elastic.report.html.charts import GREY, INK, Chart, Series, TimeAxis, axis_from_zero, line
from elastic.report.html.page import Section
from elastic.sched.sim.timeline import Holder, Peak, Timeline

_SHORTEST_S = 0.001  # a logarithmic axis cannot show 0
_OTHER_JOBS_COLOUR = "#c9ced6"
_MOST_IN_A_LEGEND = 12  # with more jobs, the legend has only the largest at the peak
_LISTED_AT_THE_PEAK = 3
_LEGEND_LETTERS = 30


def time_axis(*timelines: Timeline) -> TimeAxis:
    """A time axis that spans these timelines. The charts that share it zoom together."""
    span_s = max(timeline.edges_s[-1] for timeline in timelines)
    return TimeAxis(span_s, timelines[0].start_epoch_s)


def holdings_section(timelines: Mapping[str, Timeline], gpus: int, time: TimeAxis) -> Section:
    """For each policy's timeline, a chart of the GPUs that each job held."""
    first = next(iter(timelines.values()))
    caption = "Each coloured band is a job, as tall as the GPUs that it holds."
    if first.other_jobs:
        caption += (
            f" {len(first.job_ids)} jobs have a band each: the largest at the queue's peak, and "
            f"those with the most work. The other {first.other_jobs:,} are grey."
        )
    if _is_averaged(first):
        caption += f" Levels are averages over periods of {format_duration(first.edges_s[1])}."
    job_ids = dict.fromkeys(job for timeline in timelines.values() for job in timeline.job_ids)
    colours = {job_id: _job_colour(place) for place, job_id in enumerate(job_ids)}
    drawn = [_holdings_chart(name, one, gpus, time, colours) for name, one in timelines.items()]
    return Section("GPUs held over time, by job", caption, drawn)


def queue_section(
    timelines: Mapping[str, Timeline], colours: Mapping[str, str], time: TimeAxis
) -> Section:
    """One chart of the queue's length over time, with a line for each policy's timeline."""
    series, longest, first = [], 1.0, next(iter(timelines.values()))
    for name, timeline in timelines.items():
        hover = "%{y:,} waiting"
        if _is_averaged(timeline):
            hover += " at most, and %{customdata} on average"
        steps = _step_line(name, timeline, timeline.most_waiting, colours[name], time, hover)
        series.append(steps | {"customdata": [*timeline.waiting, timeline.waiting[-1]]})
        if peak := timeline.peak:
            x, waiting = time.x([peak["time_s"]])[0], peak["waiting"]
            ring = charts.ring(name, x, waiting, colours[name], size=12, line={"width": 2})
            ring.update(showlegend=False, legendgroup=charts.label(name))
            series.append(ring | charts.hover("the peak: %{y:,} waiting", time.hover))
        longest = max(longest, *timeline.most_waiting)
    caption = "Jobs that have been submitted and hold no GPU."
    if any(timeline.peak for timeline in timelines.values()):
        caption += " A ring marks its peak."
    if _is_averaged(first):
        caption += f" Each level is the most in a period of {format_duration(first.edges_s[1])}."
    caption += " The charts over time zoom together."
    y = axis_from_zero("jobs waiting", range=[-0.02 * longest, 1.08 * longest])
    return Section("Queue length", caption, [time.chart(series, y, height=320)])


def completion_section(
    quantiles_s: Mapping[str, Sequence[float]], colours: Mapping[str, str]
) -> Section:
    """One chart of the distribution of completion times, with a curve for each policy."""
    series = []
    for name, times_s in quantiles_s.items():
        shares = np.arange(len(times_s) + 1) / max(len(times_s), 1)
        x = np.maximum([*times_s[:1], *times_s], _SHORTEST_S)
        more = {"text": list(map(format_duration, x)), "line": {"shape": "hv"}}
        series.append(
            line(name, x, shares[: len(x)], colours.get(name, GREY), **more)
            | charts.hover("%{y:.1%} of jobs finish within %{text}")
        )
    y = axis_from_zero("jobs finished within it", tickformat=".0%")
    return Section(
        "Completion times",
        "The share of jobs that finish within a given time of being submitted. "
        "A curve further to the left is better.",
        [charts.chart(series, charts.duration_axis("completion time (logarithmic)"), y)],
    )


def _holdings_chart(
    policy: str, timeline: Timeline, gpus: int, time: TimeAxis, colours: Mapping[str, str]
) -> Chart:
    """A stack of each job's GPUs over time, with the cluster's size and the queue's peak."""
    edges_s, peak = np.array(timeline.edges_s), timeline.peak
    on_average = ", on average" if _is_averaged(timeline) else ""
    listed = set(timeline.job_ids)
    if len(timeline.job_ids) > _MOST_IN_A_LEGEND:
        listed = {job["job_id"] for job in (peak["holders"] if peak else [])[:_LISTED_AT_THE_PEAK]}
    floor, series = np.zeros(len(edges_s) - 1), []
    for run, levels in zip(timeline.runs, timeline.gpus_by_job, strict=True):
        job_id, held = run["job_id"], np.array(levels)
        name, text = charts.label(f"job {job_id}", _LEGEND_LETTERS), _job_hover(run, peak, time)
        labels = {"name": name, "text": text, "showlegend": job_id in listed}
        series += _band(time, edges_s, floor, held, colours[job_id], labels)
        floor = floor + held
    if timeline.other_jobs:
        name, held = f"{timeline.other_jobs:,} other jobs", np.array(timeline.other_gpus)
        text = f"{name}<br>GPUs: up to {held.max():,.0f}{on_average}"
        labels = {"name": name, "text": text, "showlegend": True}
        series += _band(time, edges_s, floor, held, _OTHER_JOBS_COLOUR, labels)
        floor = floor + held
    hover = "%{y:,.1~f} GPUs" + on_average
    total = _step_line("all jobs", timeline, floor.tolist(), GREY, time, hover)
    series.append(total | {"showlegend": False, "line": total["line"] | {"width": 0.5}})
    series.append(charts.rule(f"the cluster: {gpus:,} GPUs", time.x([0, time.span_s]), gpus))
    if peak:
        x, style = time.x([peak["time_s"]] * 2), {"dash": "dot", "width": 1.5}
        series.append(
            line("the queue's peak", x, [0, 1.06 * gpus], INK, line=style)
            | charts.hover(f"{peak['waiting']:,} waiting", time.hover)
        )
    y = axis_from_zero("GPUs held", range=[0, 1.06 * gpus])
    legend = charts.LEGEND | {"title": {"text": charts.label(policy, 40), "side": "top"}}
    return time.chart(series, y, height=460, legend=legend)


def _job_hover(run: Holder, peak: Peak | None, time: TimeAxis) -> str:
    """A job's size and times, and what it held at the queue's peak if it was among the largest."""
    lines = [charts.label(f"job {run['job_id']}"), f"GPUs: up to {run['gpus']:,}"]
    lines += [f"from {time.words(run['start_s'])}", f"to {time.words(run['finish_s'])}"]
    if peak and (held := [job for job in peak["holders"] if job["job_id"] == run["job_id"]]):
        lines.append(f"held {held[-1]['gpus']:,} as {peak['waiting']:,} waited")
    return "<br>".join(lines)


def _band(
    time: TimeAxis, edges_s: Floats, floor: Floats, held: Floats, colour: str, more: dict[str, Any]
) -> list[Series]:
    """A polygon of the GPUs `held` above a `floor`. It spans only the time when any are held."""
    if not (busy := np.flatnonzero(held)).size:
        return []
    during = np.arange(busy[0], busy[-1] + 1)
    levels = np.array([floor, floor + held]).round(2)[:, during]
    is_new = np.r_[True, np.diff(levels).any(axis=0)]
    x = time.x(np.repeat(edges_s[np.r_[during[is_new], busy[-1] + 1]], 2)[1:-1])
    low, high = np.repeat(levels[:, is_new], 2, axis=1)
    hover = {"hoverinfo": "text", "hoveron": "fills"}
    return [charts.band(x, low, high, colour, fillcolor=colour, **hover) | more]


def _job_colour(place: int) -> str:
    """The nth colour of a series whose hues step by the golden angle, so that none repeats."""
    rgb = hls_to_rgb((0.57 + 0.382 * place) % 1, (0.42, 0.62, 0.52)[place % 3], 0.55)
    return "#" + bytes(round(255 * part) for part in rgb).hex()


def _step_line(
    name: str, timeline: Timeline, levels: Sequence[float], colour: str, time: TimeAxis, hover: str
) -> Series:
    style = {"line": {"shape": "hv", "width": 1.5}, "legendgroup": charts.label(name)}
    steps = line(name, time.x(timeline.edges_s), [*levels, levels[-1]], colour, **style)
    return steps | charts.hover(hover, time.hover)


def _is_averaged(timeline: Timeline) -> bool:
    """Whether a timeline has even periods, and not an edge at every change."""
    periods_s = np.diff(timeline.edges_s)
    return len(periods_s) > 100 and np.allclose(periods_s, periods_s[0], rtol=1e-3)


def peak_sections(timeline: Timeline, gpus: int, time: TimeAxis, how: str) -> list[Section]:
    """A table of the largest running jobs at the queue's peak, if it had one. `how` opens it."""
    if not (peak := timeline.peak):
        return []
    caption = (
        f"{how}. {peak_in_words(peak, gpus, time)} The table is of that moment, and not averaged."
    )
    grids = [_holders_grid(peak, gpus, time)]
    return [Section("Who held the GPUs at the queue's peak", caption, grids=grids)]


def peak_in_words(peak: Peak, gpus: int, time: TimeAxis) -> str:
    """Some sentences on the queue's peak, on a cluster of so many GPUs."""
    when = time.words(peak["time_s"])
    when = f"{when} after {time.since}" if time.epoch_s is None else f"at {when}"
    sentence = f"The queue peaked at {counted(peak['waiting'], 'job')}, {when}."
    if not peak["holders"]:
        return f"{sentence} No job was running then."
    largest = peak["holders"][0]
    return (
        f"{sentence} At that moment {counted(peak['running'], 'job')} held {peak['held_gpus']:,} "
        f"of the {gpus:,} GPUs. The largest, {largest['job_id']}, held {largest['gpus']:,}."
    )


def _holders_grid(peak: Peak, gpus: int, time: TimeAxis) -> Grid:
    rows = []
    for job in peak["holders"]:
        times = time.words(job["start_s"]), time.words(job["finish_s"])
        rows.append([job["job_id"], f"{job['gpus']:,}", percent(job["gpus"] / gpus, 0), *times])
    if others := peak["running"] - len(rows):
        rest = peak["held_gpus"] - sum(job["gpus"] for job in peak["holders"])
        rows.append([counted(others, "other job"), f"{rest:,}", percent(rest / gpus, 0), "", ""])
    return Grid(["job", "GPUs", "of the cluster", "started", "finished"], rows, left=1)
