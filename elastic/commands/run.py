"""`elastic run`: running a file of jobs, or replaying it."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Context, Exit, Option

from elastic.commands import options
from elastic.common.defaults import GPUS_PER_NODE


def run(
    context: Context,
    jobs_file: Annotated[Path, Argument(metavar="JOBS", help="A TOML file of [[jobs]].")],
    gpus: Annotated[
        int | None,
        Option(show_default="all of this machine's", help="The most to use at once."),
    ] = None,
    device: Annotated[
        Literal["cuda", "cpu"], Option(help="With cpu, workers stand in for GPUs.")
    ] = "cuda",
    policy: Annotated[
        str,
        Option(metavar="NAME", help="As for replay. makespan finishes the whole queue soonest."),
    ] = "greedy",
    learn: Annotated[
        Literal["job", "model", "none"],
        Option(help="Correct speeds from what jobs report: each alone, or a profile's together."),
    ] = "model",
    state: Annotated[
        Path | None,
        Option(metavar="DIR", show_default="JOBS.run", help="For logs, checkpoints and results."),
    ] = None,
    slurm: Annotated[bool, Option("--slurm", help="Submit each placement with sbatch.")] = False,
    gpus_per_node: Annotated[
        int | None, Option(show_default=str(GPUS_PER_NODE), help="Of Slurm's nodes.")
    ] = None,
    poll: Annotated[float, options.time_option(help="Between two calls of squeue.")] = 10.0,
    borrow_partition: Annotated[
        str | None,
        Option(metavar="NAME", help="A preemptible one, into whose idle GPUs elastic jobs grow."),
    ] = None,
    borrow_qos: Annotated[
        str | None, Option(metavar="NAME", help="A preemptible one, to the same end.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Replay the file in place of running it.")
    ] = False,
    report: options.Report = None,
    profiles: options.Profiles = options.PROFILES,
    as_json: options.AsJson = False,
) -> None:
    """Run a file of jobs on this machine or through Slurm. The same command resumes."""
    from elastic import live
    from elastic.report import terminal
    from elastic.report.html import write_replay_report
    from elastic.report.live import display, print_run
    from elastic.report.replay import print_outcome

    options.load_policies(policy)
    options.check_outputs(jobs_file, report=report)
    if gpus_per_node and not slurm:
        terminal.warn("--gpus-per-node needs --slurm. Without it, all GPUs are on this machine.")
    settings = live.RunSettings(
        gpus=gpus,
        device=device,
        policy=policy,
        learn=None if learn == "none" else learn,
        state=state,
        slurm=slurm,
        gpus_per_node=GPUS_PER_NODE if gpus_per_node is None else gpus_per_node,
        poll_s=poll,
        profiles=profiles,
        borrow_partition=borrow_partition,
        borrow_qos=borrow_qos,
    )
    pages = [report] if report else []
    if dry_run:
        with redirect_stdout(sys.stderr):  # a user's policy must not print into --json
            outcome = live.dry_run(jobs_file, settings, timeline=bool(report))
    else:
        with redirect_stdout(sys.stderr), display(device) as shown:
            outcome = live.run(
                jobs_file, settings, on_change=shown.change, on_tick=shown.tick, warn=shown.warn
            )
        pages.append(Path(outcome.state, "report.html"))
    for page in pages:
        write_replay_report(
            outcome, page, source=str(jobs_file), command=options.command_line(context)
        )
    if as_json:
        terminal.print_json(outcome.summary())
    elif isinstance(outcome, live.RunOutcome):
        print_run(outcome)
    else:
        print_outcome(outcome)
    if isinstance(outcome, live.RunOutcome) and not outcome.is_success:
        raise Exit(1)
