"""How a command runs a sweep: with progress shown, and resumable."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path

from elastic.common.sweep import Execution
from elastic.report import terminal


@contextmanager
def execution(workers: int | None, dask: str | None, journal: Path | None) -> Iterator[Execution]:
    """The `Execution` that a command's options describe, with a progress bar while it is open.

    Without a `journal`, finished runs are kept in the user's cache only until the sweep ends.
    """
    with terminal.progress_bar("Runs") as on_progress:
        yield Execution(
            workers=workers,
            dask=dask,
            journal=journal or user_cache_path("elastic") / "runs",
            keeps_journal=journal is not None,
            on_progress=on_progress,
            on_notice=terminal.tell,
        )
