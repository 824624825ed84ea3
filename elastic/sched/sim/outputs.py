"""The files that `--jobs-out` and `--decisions-out` write."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from elastic.common.files import StrPath, atomic_writer
from elastic.common.tables import write_table
from elastic.sched.decision import Decision
from elastic.sched.sim.metrics import JobResults

_COLUMNS = ("submit_time", "start_time", "finish_time", "status", "gpu_seconds", "restarts")
_LABELS = ("user", "account", "partition")


def write_jobs(jobs: JobResults, path: StrPath) -> None:
    """Write each job's results as a row of a CSV file, as `--jobs-out` does.

    The columns are `job_id`, `submit_time`, `start_time`, `finish_time`, `status`, `gpu_seconds`,
    `restarts`, `user`, `account` and `partition`.

    Args:
        jobs: The `jobs` of an `Outcome`.
        path: The file, which appears only once it is whole.
    """
    columns = {name: getattr(jobs, name).tolist() for name in _COLUMNS}
    columns |= {name: getattr(jobs, name) or [""] * len(jobs.job_id) for name in _LABELS}
    with atomic_writer(Path(path)) as stream:
        write_table(stream, {"job_id": jobs.job_id, **columns})


@contextmanager
def decision_log(path: StrPath) -> Iterator[Callable[[Decision], None]]:
    """Write a replay's decisions to a file as JSON Lines, as `--decisions-out` does.

        with decision_log("decisions.jsonl") as write:
            replay(trace, on_decision=write)

    Args:
        path: The file, which appears once the block ends without an error.

    Yields:
        A function that writes one `Decision` as one line.
    """
    with atomic_writer(Path(path)) as stream:

        def write(decision: Decision) -> None:
            line = decision._asdict() | {"placement": dict(decision.placement)}
            stream.write(json.dumps(line) + "\n")

        yield write
