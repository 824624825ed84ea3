"""`elastic replay`: run a job log on a simulated cluster."""

import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated, Literal

from typer import Context, Option

from elastic.commands import options
from elastic.commands.log_options import LogSource, reads_a_log
from elastic.common.defaults import GPUS_PER_NODE


@reads_a_log()
def replay(
    context: Context,
    source: LogSource,
    policy: Annotated[
        str,
        Option(
            metavar="NAME",
            help="greedy, greedy-srpt, slurm, slurm-elastic, fifo, backfill, tiresias, optimus, "
            "dp, dp-fixed-batch, gavel, deadline, makespan, or your own as module:Class. "
            "Parameters follow it, as in greedy:headroom=0.",
        ),
    ] = "greedy",
    gpus: Annotated[
        int | None, Option(show_default="from the trace's demand", help="The cluster's size.")
    ] = None,
    gpus_per_node: Annotated[int, Option(help="The last node may have fewer.")] = GPUS_PER_NODE,
    cluster: options.ClusterFile = None,
    holds: Annotated[
        Literal["logged", "inferred", "none"] | None,
        Option(
            show_default="logged for slurm and slurm-elastic, or else none", help=options.HOLDS_HELP
        ),
    ] = None,
    interval: options.Interval = 0.0,
    restart_delay: Annotated[
        float | None,
        options.time_option(
            show_default="as each profile measured, or 30",
            help="A new placement makes no progress for so long.",
        ),
    ] = None,
    admission: options.Admission = "queue",
    elastic_share: Annotated[
        float, Option(metavar="SHARE", help="Of the jobs that could be elastic, those that are.")
    ] = 1.0,
    elastic_jobs: options.ElasticJobs = "likely",
    elastic_accounts: options.ElasticAccounts = None,
    pausable: options.Pausable = False,
    mix: Annotated[
        str,
        Option(metavar="NAME", help="For jobs that name no profile: even, best, worst, or a+b."),
    ] = "even",
    truth: Annotated[
        Path | None,
        Option(metavar="DIR", help="Measurement tables, named by profile, that set real speeds."),
    ] = None,
    learn: Annotated[
        Literal["job", "model"] | None,
        Option(help="Correct speeds from what jobs report: each alone, or a profile's together."),
    ] = None,
    bound: Annotated[
        bool,
        Option("--bound", help="Also give a floor under any schedule's average completion time."),
    ] = False,
    seed: Annotated[int, Option(help="For drawing profiles, elastic jobs and reports' noise.")] = 0,
    jobs_out: Annotated[
        Path | None, Option(metavar="FILE", help="Write each job's result, as CSV.")
    ] = None,
    decisions_out: Annotated[
        Path | None, Option(metavar="FILE", help="Write each decision, as JSON Lines.")
    ] = None,
    report: options.Report = None,
    profiles: options.Profiles = options.PROFILES,
    as_json: options.AsJson = False,
) -> None:
    """Replay a job log on a simulated cluster under a scheduling policy."""
    from elastic import sched
    from elastic.report import terminal
    from elastic.report.replay import print_outcome

    options.load_policies(policy)
    options.check_outputs(jobs_out=jobs_out, decisions_out=decisions_out, report=report)
    trace = source.read(profiles)
    with (
        sched.decision_log(decisions_out) if decisions_out else nullcontext() as on_decision,
        redirect_stdout(sys.stderr),  # a user's policy must not print into --json
        terminal.progress_bar("Replaying") as on_progress,
    ):
        outcome = sched.replay(
            trace,
            policy,
            gpus=gpus,
            gpus_per_node=gpus_per_node,
            restart_delay_s=restart_delay,
            interval_s=interval,
            admission=admission,
            elastic_share=elastic_share,
            mix=mix,
            profiles=profiles,
            truth=truth,
            seed=seed,
            timeline=report is not None,
            on_decision=on_decision,
            on_progress=on_progress,
            cluster=cluster,
            holds=holds,
            pausable=pausable,
            elastic_jobs=elastic_jobs,
            elastic_accounts=options.parse_names(",".join(elastic_accounts or ())),
            learn=learn,
            bound=bound,
        )
    warnings = outcome.warnings + outcome.doubts if as_json else outcome.warnings
    terminal.warn_about_log(warnings, outcome.skipped_by_reason, len(trace))
    if jobs_out:
        sched.write_jobs(outcome.jobs, jobs_out)
    options.save_report(context, report, "write_replay_report", outcome, source=trace.source)
    terminal.print_result(outcome, print_outcome, as_json=as_json)
