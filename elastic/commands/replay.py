from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from elastic.commands import options


def replay(
    trace: Annotated[
        Path, Argument(metavar="TRACE", help="A CSV with at least submit_time, duration, gpus.")
    ],
    policy: Annotated[
        str,
        Option(
            metavar="NAME",
            help="greedy, greedy-srpt, fifo, backfill, tiresias, optimus, dp, dp-fixed-batch, "
            "or your own as module:Class.",
        ),
    ] = "greedy",
    gpus: Annotated[
        int | None, Option(show_default="from the trace's demand", help="The cluster's size.")
    ] = None,
    gpus_per_node: Annotated[int, Option(help="The last node may have fewer.")] = 8,
    interval: Annotated[
        float, Option(metavar="SECONDS", help="Between the policy's rounds; 0 is at every event.")
    ] = 0.0,
    restart_delay: Annotated[
        float, Option(metavar="SECONDS", help="A new placement makes no progress for so long.")
    ] = 30.0,
    admission: Annotated[
        Literal["queue", "drop"], Option(help="What becomes of a job that cannot start at once.")
    ] = "queue",
    truth: Annotated[
        Path | None,
        Option(metavar="DIR", help="Measurement tables, named by profile, that set real speeds."),
    ] = None,
    seed: Annotated[int, Option(help="For drawing the profiles of jobs that name none.")] = 0,
    jobs_out: Annotated[
        Path | None, Option(metavar="FILE", help="Write each job's result, as CSV.")
    ] = None,
    decisions_out: Annotated[
        Path | None, Option(metavar="FILE", help="Write each decision, as JSON Lines.")
    ] = None,
    profiles: options.Profiles = options.PROFILES,
    as_json: options.AsJson = False,
) -> None:
    """Replay a job log on a simulated cluster under a scheduling policy."""
    from elastic import sched
    from elastic.report import terminal
    from elastic.report.replay import print_outcome, progress_bar
    from elastic.traces import read_trace

    options.check_outputs(trace, jobs_out=jobs_out, decisions_out=decisions_out)
    jobs = read_trace(trace)
    with (
        sched.decision_log(decisions_out) if decisions_out else nullcontext() as on_decision,
        progress_bar("Replaying") as on_progress,
    ):
        outcome = sched.replay(
            jobs,
            policy,
            gpus=gpus,
            gpus_per_node=gpus_per_node,
            restart_delay_s=restart_delay,
            interval_s=interval,
            admission=admission,
            profiles=profiles,
            truth=truth,
            seed=seed,
            on_decision=on_decision,
            on_progress=on_progress,
        )
    for warning in outcome.warnings:
        terminal.warn(warning)
    for why, count in outcome.skipped_by_reason.items():
        terminal.warn(f"Skipped {count:,} of {len(jobs):,} jobs: {why}.")
    if jobs_out:
        sched.write_jobs(outcome.jobs, jobs_out)
    if as_json:
        terminal.print_json(outcome.summary())
    else:
        print_outcome(outcome)
