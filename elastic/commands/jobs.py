"""`elastic jobs`: listing and changing the jobs of a run, from another terminal."""

import tomllib
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from elastic.commands import options

if TYPE_CHECKING:
    from elastic.live import JobQueue

app = Typer(
    help="List, add and cancel the jobs of a run, from another terminal.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

_Run = Annotated[Path, Argument(metavar="RUN", help="The run's jobs file, or its --state folder.")]
_Name = Annotated[str, Argument(metavar="NAME", help="The job's.")]


@app.command("list")
def list_jobs(run: _Run, as_json: options.AsJson = False) -> None:
    """Show each job's state, GPUs, progress and results."""
    from elastic.report import terminal
    from elastic.report.live import jobs_grid

    queue = _queue(run)
    rows = queue.rows()
    if as_json:
        jobs = [asdict(row) for row in rows]
        terminal.print_json({"has_controller": queue.has_controller, "jobs": jobs})
        return
    terminal.print_table(jobs_grid(rows, queue.device))
    has_active_jobs = any(row.state in ("running", "saving", "queued") for row in rows)
    if has_active_jobs and not queue.has_controller:
        terminal.warn("No `elastic run` is watching these jobs, so this is as it last saw them.")


@app.command()
def add(
    run: _Run,
    name: _Name,
    command: Annotated[list[str], Argument(metavar="-- COMMAND...")],
    gpus: Annotated[int, Option(help="What it asks for.")] = 1,
    elastic: Annotated[bool, Option("--elastic", help="It may be resized and paused.")] = False,
    keys: Annotated[
        list[str] | None,
        Option(
            "--set", metavar="KEY=VALUE", help="Any other key of a jobs file, such as batch=256."
        ),
    ] = None,
) -> None:
    """Add a job, which runs in the current folder."""
    entry: dict[str, Any] = {"gpus": gpus, "elastic": elastic}
    for pair in keys or ():
        key, _, text = pair.partition("=")
        entry[key] = _parse_value(text)
    _queue(run).add(name, command, **entry)
    _confirm(run, f"Added {name}.")


@app.command()
def cancel(run: _Run, name: _Name) -> None:
    """Stop a job. An elastic one saves first."""
    _queue(run).cancel(name)
    _confirm(run, f"{name} will be cancelled.")


@app.command()
def retry(run: _Run, name: _Name) -> None:
    """Queue a failed or cancelled job again. An elastic one resumes."""
    _queue(run).retry(name)
    _confirm(run, f"{name} will be queued again.")


@app.command()
def resume(run: _Run, name: _Name) -> None:
    """Let a paused job that was edited go on from its checkpoint."""
    _queue(run).resume(name)
    _confirm(run, f"{name} will resume, with its optimizer's settings as they were saved.")


@app.command()
def restart(run: _Run, name: _Name) -> None:
    """Start a paused job that was edited afresh. Its old checkpoint is kept."""
    _queue(run).restart(name)
    _confirm(run, f"{name} will start afresh.")


@app.command()
def log(run: _Run, name: _Name) -> None:
    """Print the path of a job's log."""
    print(_queue(run).log(name))


def _queue(run: Path) -> "JobQueue":
    from elastic.live import JobQueue

    return JobQueue(run)


def _parse_value(text: str) -> Any:
    """Read the value of a `--set` as TOML, except that a word needs no quotes."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def _confirm(run: Path, message: str) -> None:
    from elastic.report import terminal

    if not _queue(run).has_controller:
        message += " That waits for the next `elastic run`."
    terminal.say(message)
