"""All-reduce timings from the output of nccl-tests."""

import re
from pathlib import Path
from typing import NamedTuple

from elastic.errors import InputError
from elastic.files import open_text
from elastic.profiles.measurements import AllReduce

_LAUNCHER_PREFIX = re.compile(r"^(\[\d+,\d+\]<std\w+>:| *\d+: )", re.M)
# With its line end, because such a message can land in the middle of a row.
_NCCL_MESSAGE = re.compile(r"(?<!\S)\S+:\d+:\d+ \[\d+\] NCCL [^\n]*\n")
_RUN_START = re.compile(r"^#\s*(?:Collective test starting: (\w+)[^\n]*\n#\s*)?nThread", re.M)
_RANK = re.compile(r"^#\s+Rank\s+(\d+) .*? on\s+(\S+) device", re.M)
_NUMBER = r"\d+(?:\.\d+)?(?:e[+-]?\d+)?"
_ROW = re.compile(
    rf"^ *(?P<size>\d+) +\d+ +[a-z]\w* +(?:(?P<op>[a-z]+) +)?(?:(?P<root>-?\d+) +)?"
    rf"(?P<time>{_NUMBER}) +(?P<algbw>\d+\.\d+) +(?P<busbw>\d+\.\d+)\s",
    re.M,
)
_REDUCTIONS = {"sum", "prod", "min", "max", "avg", "mulsum"}
_PRINTED_TO = 0.01  # GB/s


class _Run(NamedTuple):
    name: str | None
    gpus: int
    nodes: int
    rows: list[re.Match[str]]


def read_nccl_log(path: Path) -> list[AllReduce]:
    """The out-of-place times of every all-reduce in the log. Other collectives are passed over."""
    with open_text(path) as stream:
        text = _NCCL_MESSAGE.sub("", _LAUNCHER_PREFIX.sub("", stream.read()))
    before, *pieces = _RUN_START.split(text)
    named = [(None, before), *zip(pieces[::2], pieces[1::2], strict=True)]
    runs = [run for name, body in named if (run := _parse(name, body)).rows]
    advice = "Give --network the whole output of all_reduce_perf on two or more GPUs."
    if not runs:
        raise InputError(f"{path}: there are no nccl-tests rows in it. {advice}")
    if not any(run.gpus for run in runs):
        raise InputError(f"{path}: there are no Rank lines, so the GPU count is unknown. {advice}")
    if all(run.gpus < 2 for run in runs):
        raise InputError(f"{path}: it ran on one GPU, so nothing was sent. {advice}")
    timings = [
        AllReduce.timed(run.gpus, run.nodes, int(row["size"]), float(row["time"]) / 1e6)
        for run in filter(_is_all_reduce, runs)
        for row in run.rows
    ]
    if not timings:
        raise InputError(f"{path}: it times another collective, not an all-reduce. {advice}")
    return timings


def _parse(name: str | None, body: str) -> _Run:
    # The header's nGpus is for one process; the Rank lines list them all.
    hosts = dict(_RANK.findall(body))
    rows = [row for row in _ROW.finditer(body) if int(row["size"]) and float(row["time"])]
    return _Run(name, len(hosts), len(set(hosts.values())), rows)


def _is_all_reduce(run: _Run) -> bool:
    if run.gpus < 2:
        return False
    if run.name:
        return run.name.startswith("all_reduce")
    # Only an all-reduce has a reduction, no root, and this ratio of its two bandwidths.
    row = max(run.rows, key=lambda row: float(row["algbw"]))
    expected = float(row["algbw"]) * 2 * (run.gpus - 1) / run.gpus
    agrees = abs(float(row["busbw"]) - expected) <= 2 * _PRINTED_TO + 0.02 * expected
    return row["op"] in _REDUCTIONS and row["root"] in (None, "-1") and agrees
