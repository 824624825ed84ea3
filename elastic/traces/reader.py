"""Reading and checking a trace, so that no bad row reaches a scheduler."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from elastic.errors import InputError, suggest
from elastic.files import StrPath
from elastic.tables import Floats, Ints, Table, read_table
from elastic.tables.cells import looks_numeric
from elastic.traces.trace import Trace

MAX_TIME_S = 1e11

_COLUMNS = {
    "job_id": ("jobid", "id"),
    "user": ("username", "user_name"),
    "submit_time": ("submission_time", "submit", "arrival_time"),
    "duration": ("run_time", "runtime"),
    "samples": (),
    "gpus": ("num_gpu", "num_gpus", "gpu_num", "n_gpus", "gpu_count", "gpu"),
    "batch": ("batch_size", "global_batch", "global_batch_size"),
    "profile": (),
    "model": ("model_name", "application"),
    "min_gpus": (),
    "max_gpus": (),
    "min_batch": (),
    "max_batch": (),
    "deadline": (),
}
_SPREADSHEET_DAYS = (36_526, 73_050)  # the years 2000 to 2099
_COMPACT_DATES = (2000_01_01, 2099_12_31)


def read_trace(path: StrPath) -> Trace:
    """A CSV with at least `submit_time`, `duration` (or `samples`) and `gpus`."""
    return _trace_of(read_table(Path(path), _COLUMNS))


def trace_from_columns(**columns: Iterable[object]) -> Trace:
    """A trace from Python values, under the CSV's column names and checks. None is a blank."""
    cells = {
        name: ["" if value is None else str(value) for value in values]
        for name, values in columns.items()
    }
    if unknown := sorted(set(cells) - set(_COLUMNS)):
        raise InputError(f"A trace has no column {unknown[0]}. {suggest(unknown[0], _COLUMNS)}")
    if len(lengths := {len(column) for column in cells.values()}) != 1:
        raise InputError("A trace needs columns that are all of one length.")
    labels = {name: name for name in cells}
    lines = range(1, lengths.pop() + 1)
    return _trace_of(Table(Path("trace"), ",", list(cells), labels, cells, lines))


def _trace_of(table: Table) -> Trace:
    table.require("submit_time", ("duration", "samples"), "gpus")
    submit_s, deadline_s = _times(table)
    duration_s, samples = _work(table)
    gpus, batch = table.counts("gpus", least=0), table.counts("batch", default=0)
    min_gpus, max_gpus = _range(table, "gpus", gpus)
    min_batch, max_batch = _range(table, "batch", batch)
    job_ids = [cell or str(row) for row, cell in enumerate(table.text("job_id"), 1)]

    warnings = list(table.warnings)
    if repeats := len(job_ids) - len(set(job_ids)):
        warnings.append(f"{repeats:,} of the rows repeat a job_id. Each is a job of its own.")
    if _looks_like_days(submit_s, duration_s):
        warnings.append(
            "submit_time is read as seconds, but it looks like day numbers. "
            "If so, write them as 2024-01-31 13:45:00."
        )
    return Trace(
        source=str(table.path),
        lines=table.lines,
        job_id=job_ids,
        user=table.text("user"),
        submit_time=submit_s,
        duration=duration_s,
        samples=samples,
        deadline=deadline_s,
        gpus=gpus,
        batch=batch,
        min_gpus=min_gpus,
        max_gpus=max_gpus,
        min_batch=min_batch,
        max_batch=max_batch,
        profile=table.text("profile"),
        model=table.text("model"),
        warnings=tuple(warnings),
    )


def _times(table: Table) -> tuple[Floats, Floats]:
    """Submit times and deadlines: seconds as they stand, or timestamps counted from the first."""
    sample = table.columns["submit_time"][:3]
    if any(map(looks_numeric, sample)) or not any(map(str.strip, sample)):
        submit_s, deadline_s = (
            table.numbers("submit_time"),
            table.numbers("deadline", optional=True),
        )
        table.reject(
            np.abs(submit_s) > MAX_TIME_S,
            "submit_time",
            "is thousands of years in seconds. If it is in milliseconds, divide by 1000.",
        )
        return submit_s, deadline_s
    submit_s, deadline_s = table.timestamps("submit_time", "deadline")
    table.reject(np.isnan(submit_s), "submit_time", "is not a time. Fill it in, or delete the row.")
    return submit_s - submit_s.min(), deadline_s - submit_s.min()


def _work(table: Table) -> tuple[Floats, Floats]:
    duration_s = table.non_negative("duration", optional=True)
    samples = table.non_negative("samples", optional=True)
    table.reject(
        np.isnan(duration_s) & np.isnan(samples),
        "duration" if "duration" in table else "samples",
        "leaves the job with no work. Give its duration or its samples, or delete the row.",
    )
    table.reject(duration_s > MAX_TIME_S, "duration", "is thousands of years. Give it in seconds.")
    return duration_s, samples


def _range(table: Table, column: str, asked: Ints) -> tuple[Ints, Ints]:
    least, most = (table.counts(f"{end}_{column}", default=0) for end in ("min", "max"))
    given, capped = asked > 0, most > 0
    table.reject(capped & (least > most), f"min_{column}", f"is above max_{column}. Correct one.")
    table.reject(given & (least > asked), f"min_{column}", f"is above {column}. Correct one.")
    table.reject(capped & (most < asked), f"max_{column}", f"is below {column}. Correct one.")
    return least, most


def _looks_like_days(submit_s: Floats, duration_s: Floats) -> bool:
    first, last = submit_s.min(), submit_s.max()
    if _COMPACT_DATES[0] <= first <= last <= _COMPACT_DATES[1]:
        return bool(((submit_s % 100 <= 31) & (submit_s % 10_000 <= 1231)).all())
    return bool(
        _SPREADSHEET_DAYS[0] <= first < last <= _SPREADSHEET_DAYS[1]
        and (submit_s % 1 > 0).any()
        and (duration_s > last - first).any()
    )
