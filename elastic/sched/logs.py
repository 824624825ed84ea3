"""The files that `--jobs-out` and `--decisions-out` write."""

import csv
import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from elastic.files import StrPath, atomic_writer
from elastic.sched.engine import Decision
from elastic.sched.outcome import JobResults

_TIMES = ("submit_time", "start_time", "finish_time")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_jobs(jobs: JobResults, path: StrPath) -> None:
    """A CSV row for each job of the trace."""
    times = (map(_seconds, getattr(jobs, name).tolist()) for name in _TIMES)
    rows = zip(
        map(_inert, jobs.job_id),
        *times,
        jobs.status.tolist(),
        map(_seconds, jobs.gpu_seconds.tolist()),
        jobs.restarts.tolist(),
        strict=True,
    )
    with atomic_writer(Path(path)) as stream:
        writer = csv.writer(stream, lineterminator="\n")
        writer.writerow(["job_id", *_TIMES, "status", "gpu_seconds", "restarts"])
        writer.writerows(rows)


@contextmanager
def decision_log(path: StrPath) -> Iterator[Callable[[Decision], None]]:
    """An `on_decision` for `replay` that streams JSON Lines to a file."""
    with atomic_writer(Path(path)) as stream:

        def write(decision: Decision) -> None:
            line = decision._asdict() | {"placement": dict(decision.placement)}
            stream.write(json.dumps(line) + "\n")

        yield write


def _seconds(value: float) -> str:
    return "" if math.isnan(value) else repr(value).removesuffix(".0")


def _inert(text: str) -> str:
    """A spreadsheet would run these as formulas."""
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text
