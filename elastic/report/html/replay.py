"""The HTML page of one replay or live run."""

from pathlib import Path

from elastic.common.diagnostics import ASSUMPTION, NOTICE
from elastic.common.files import StrPath
from elastic.common.formatting import percent
from elastic.live.outcome import RunOutcome
from elastic.report.cautions import skip_notices
from elastic.report.html import charts, timelines
from elastic.report.html.page import Page, Section, write_page
from elastic.report.html.privacy import masked
from elastic.report.html.timelines import peak_in_words, peak_sections
from elastic.report.policies import glossary
from elastic.report.replay import metrics_grid, outcome_answer, setting_of
from elastic.sched import Outcome
from elastic.sched.sim.metrics import completion_quantiles_s, quantiles_of


def write_replay_report(
    outcome: Outcome, path: StrPath, *, source: str = "a job log", command: str | None = None
) -> None:
    """Write a replay's result as one HTML page, as `elastic replay --report` does.

    Args:
        outcome: What `replay` or `run` returned. The charts over time need `timeline=True`.
        path: The file to write.
        source: The log's name or path, for the title.
        command: The command line that made the result, which the page then shows.
    """
    outcome, command = masked(outcome, command)
    if outcome.aliases:
        source = outcome.aliases.in_paths(source)
    m, policy, jobs = outcome.metrics, outcome.policy, outcome.jobs
    colours = {policy: charts.colour_of(0)}
    is_live = isinstance(outcome, RunOutcome)
    sections, peaks = [], []
    if timeline := outcome.timeline:
        time = timelines.time_axis(timeline)
        sections += [
            timelines.holdings_section({policy: timeline}, outcome.gpus, time),
            timelines.queue_section({policy: timeline}, colours, time),
        ]
        how = "Run" if is_live else "Simulated"
        sections += peak_sections(timeline, outcome.gpus, time, f"{how} under {policy}")
        if timeline.peak:
            peaks = [peak_in_words(timeline.peak, outcome.gpus, time)]
    answer = outcome_answer(outcome)
    if m.completed:
        as_asked_s = quantiles_of(jobs.length_s[jobs.status == "completed"])
        curves = {policy: completion_quantiles_s(jobs), "run time as requested": as_asked_s}
        sections.append(timelines.completion_section(curves, colours))
        answer.append(f"The GPUs were held {percent(m.utilisation or 0, 0)} of the time.")
    worst = [] if m.worst_job is None else [f"Job with the worst slowdown: {m.worst_job}"]
    sections.append(Section("Figures", grids=[metrics_grid(outcome)], notes=worst))
    answer += peaks
    page = Page(
        f"{'Run' if is_live else 'Replay'} of {Path(source).name}",
        answer,
        f"{setting_of(outcome)}. {glossary([policy])}",
        sections,
        outcome.select(ASSUMPTION),
        [*skip_notices(outcome.skipped_by_reason, m.jobs), *outcome.select(NOTICE)],
    )
    write_page(page, path, command)
