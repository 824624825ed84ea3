"""The queue's peaks, in words and in tables."""

from elastic.common.phrases import counted
from elastic.report.grid import Grid
from elastic.report.html.charts import TimeAxis
from elastic.report.html.page import Section
from elastic.report.units import percent
from elastic.sched.sim.timeline import Peak, Timeline


def peaks_in_words(timeline: Timeline, gpus: int, time: TimeAxis) -> list[str]:
    """Some sentences for each of a timeline's peaks, on a cluster of so many GPUs."""
    openings = "The queue peaked at", "In the period with the longest queue on average, it reached"
    return [
        _peak_in_words(opening, peak, gpus, time)
        for opening, peak in zip(openings, timeline.peaks, strict=False)
    ]


def peak_sections(timeline: Timeline, gpus: int, time: TimeAxis, how: str) -> list[Section]:
    """A table of the largest running jobs at each peak. `how` opens each caption."""
    titles = "at the queue's peak", "in the busiest period"
    sentences = peaks_in_words(timeline, gpus, time)
    return [
        Section(
            f"Who held the GPUs {title}",
            f"{how}. {sentence} The table is of that moment, and not averaged.",
            grids=[_holders_grid(peak, gpus, time)],
        )
        for title, sentence, peak in zip(titles, sentences, timeline.peaks, strict=False)
    ]


def _peak_in_words(opening: str, peak: Peak, gpus: int, time: TimeAxis) -> str:
    when = time.words(peak["time_s"])
    when = f"{when} after {time.since}" if time.epoch_s is None else f"at {when}"
    sentence = f"{opening} {counted(peak['waiting'], 'job')}, {when}."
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
