"""The entry point of the `elastic` command: its subcommands, and its exit statuses."""

import gc
import os
import sys
from typing import Annotated

import typer

from elastic import ElasticError, InputError, __version__
from elastic.commands import (
    advise,
    audit,
    bench,
    cluster,
    compare,
    doctor,
    estimate,
    fit,
    generate,
    inspect,
    jobs,
    plan,
    predict,
    profile,
    replay,
    run,
    show,
    size,
)
from elastic.commands.process import checked_output, interrupt_on_signals
from elastic.common.defaults import GC_THRESHOLD
from elastic.common.files import one_run

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    estimate.estimate,
    doctor.doctor,
    profile.profile,
    fit.fit,
    show.show,
    predict.predict,
    plan.plan,
    advise.advise,
    inspect.inspect,
    cluster.cluster,
    audit.audit,
    replay.replay,
    compare.compare,
    run.run,
    generate.generate,
    size.size,
):
    app.command()(command)
app.add_typer(jobs.app, name="jobs")
app.add_typer(bench.app, name="bench")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"elastic {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Measure how training scales over GPUs, why jobs wait on a cluster, and what would help."""


def main(arguments: list[str] | None = None) -> None:
    """Run the command line, with `arguments` in place of the process's own if they are given.

    Exits 0 on success, 2 on bad input, 1 on any other failure, 130 when interrupted, and 141 when
    the reader of a pipe leaves early.
    """
    interrupt_on_signals()
    # Our matrices are small: more threads only spin, and take cores from whatever is being timed.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(GC_THRESHOLD)
    try:
        with checked_output(), one_run():
            app(
                arguments, prog_name="elastic", obj=sys.argv[1:] if arguments is None else arguments
            )
    except KeyboardInterrupt:  # while the last of the output waited for its reader
        sys.exit(130)
    except ElasticError as error:
        from elastic.report import terminal

        terminal.tell(str(error), label="error", style="bold red")
        sys.exit(2 if isinstance(error, InputError) else 1)
