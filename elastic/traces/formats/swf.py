"""The Standard Workload Format of the Parallel Workloads Archive."""

import re
from collections.abc import Iterator
from typing import TextIO

import numpy as np

from elastic.errors import InputError
from elastic.tables import Bools
from elastic.tables.layout import table_of
from elastic.traces.formats.log import INCOMPLETE, NEVER_STARTED, Log
from elastic.traces.options import LogOptions

_FIELDS = (
    *("job_id", "submit_time", "wait_time", "run_time", "processors", "cpu_time", "memory"),
    *("requested_processors", "requested_time", "requested_memory", "status", "user", "group"),
    *("executable", "queue", "partition", "preceding_job", "think_time"),
)
_SPELLINGS = {
    **dict.fromkeys(("job_id", "user", "submit_time", "wait_time", "status"), ()),
    "duration": ("run_time",),
    "gpus": ("processors",),
    "requested_processors": (),
}
_RECORD = re.compile(rf"\s*(-?[\d.]+\s+){{{len(_FIELDS) - 1}}}-?[\d.]+\s*")
_PARTS = ("2", "3", "4")  # the statuses of a swapped job's pieces, which its own line sums up
_CANCELLED = "5"


def recognises(top: str) -> bool:
    records = (line for line in top.splitlines() if line.strip() and line.strip()[0] != ";")
    return bool(_RECORD.fullmatch(next(records, "")))


def read(source: str, stream: TextIO, options: LogOptions) -> Log:
    table = table_of(source, _FIELDS, _records(source, stream), options.headings(_SPELLINGS))
    for column in table.columns.values():  # -1 is what is not known
        column[:] = ["" if cell[:1] == "-" else cell for cell in column]
    table = table.where([status not in _PARTS for status in table.columns["status"]])
    cells = table.columns
    pairs = zip(cells["gpus"], cells["requested_processors"], strict=True)
    cells["gpus"] = [held or asked for held, asked in pairs]
    start_s = table.numbers("submit_time", optional=True) + table.numbers(
        "wait_time", optional=True
    )
    if not np.isnan(start_s).all() and "start_time" not in table:
        cells["start_time"], table.labels["start_time"] = (
            list(map(str, start_s.tolist())),
            "wait_time",
        )

    def unknown(column: str) -> Bools:
        return np.array([not cell for cell in cells[column]], bool)

    idle = ~(table.numbers("duration", optional=True) > 0)
    return Log(
        table,
        left_out={
            NEVER_STARTED: idle & (np.array(cells["status"]) == _CANCELLED),
            INCOMPLETE: unknown("submit_time") | unknown("duration") | unknown("gpus"),
        },
        assumptions=["SWF counts processors. Each is replayed as a GPU."],
        trusts_duration=True,
    )


def _records(source: str, stream: TextIO) -> Iterator[tuple[int, list[str]]]:
    for number, line in enumerate(stream, 1):
        if not (cells := line.split()) or cells[0].startswith(";"):
            continue
        if len(cells) != len(_FIELDS):
            raise InputError(
                f"{source}, line {number}: {len(cells)} fields, where SWF has {len(_FIELDS)}. "
                "Correct the line, or delete it."
            )
        yield number, cells
