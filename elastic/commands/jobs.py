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
        terminal.print_json(
            {"has_controller": queue.has_controller, "jobs": list(map(asdict, rows))}
        )
        return
    terminal.print_table(*jobs_grid(rows, queue.device))
    if (
        any(row.state in ("running", "saving", "queued") for row in rows)
        and not queue.has_controller
    ):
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
    given = {key: _value(text) for key, _, text in (pair.partition("=") for pair in keys or ())}
    queue = _queue(run)
    queue.add(name, command, **{"gpus": gpus, "elastic": elastic} | given)
    _confirm(queue, f"Added {name}.")


@app.command()
def cancel(run: _Run, name: _Name) -> None:
    """Stop a job. An elastic one saves first."""
    (queue := _queue(run)).cancel(name)
    _confirm(queue, f"{name} will be cancelled.")


@app.command()
def retry(run: _Run, name: _Name) -> None:
    """Queue a failed or cancelled job again. An elastic one resumes."""
    (queue := _queue(run)).retry(name)
    _confirm(queue, f"{name} will be queued again.")


@app.command()
def resume(run: _Run, name: _Name) -> None:
    """Let a paused job that was edited go on from its checkpoint."""
    (queue := _queue(run)).resume(name)
    _confirm(queue, f"{name} will resume, with its optimizer's settings as they were saved.")


@app.command()
def restart(run: _Run, name: _Name) -> None:
    """Start a paused job that was edited afresh. Its old checkpoint is kept."""
    (queue := _queue(run)).restart(name)
    _confirm(queue, f"{name} will start afresh.")


@app.command()
def log(run: _Run, name: _Name) -> None:
    """Print the path of a job's log."""
    print(_queue(run).log(name))


def _queue(run: Path) -> "JobQueue":
    from elastic.live import JobQueue

    return JobQueue(run)


def _value(text: str) -> Any:
    """As TOML, where a word needs no quotes."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def _confirm(queue: "JobQueue", said: str) -> None:
    from elastic.report import terminal

    terminal.say(said + " That waits for the next `elastic run`." * (not queue.has_controller))
