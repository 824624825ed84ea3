"""Reading the JSON file that nccl-tests writes when it is given -J."""

import re
from typing import Annotated, Any

from pydantic import Field, ValidationError

from elastic.common.errors import InputError
from elastic.common.files import is_json, parse_json
from elastic.common.records import JsonEntry, validated
from elastic.fit.nccl.runs import NcclRun, RankLine, TimedRow

_PerProcess = Annotated[int, Field(ge=1, le=256)]
_MOST_RANKS = 10**6
_FIX = "Give the file as nccl-tests wrote it."


class _Device(JsonEntry):
    """The first rank of one process."""

    rank: int = Field(ge=0)
    group: int = 0
    pid: int | None = None
    hostname: str


class _Config(JsonEntry):
    """The processes, and the threads and GPUs of each."""

    nthreads: _PerProcess = 1
    ngpus: _PerProcess = 1
    devices: tuple[_Device, ...] = ()


class _Timing(JsonEntry):
    """The figures of one message size, either out of place or in place."""

    time: float = 0.0
    cpu_time: float | None = None
    alg_bw: float
    bus_bw: float
    nwrong: float | None = None


class _Result(JsonEntry):
    """One message size, which is a row of the printed table."""

    size: int = Field(ge=0, lt=10**18)
    redop: str | None = None
    root: int = -1
    out_of_place: _Timing | None = None
    in_place: _Timing | None = None


class _SelfCheck(JsonEntry):
    """A check that the program makes of its own results."""

    okay: Any = None

    @property
    def has_failed(self) -> bool:
        return self.okay in (False, "false")


class _Report(JsonEntry):
    """The whole file. Results are validated one by one, so that a damaged one spoils no other."""

    args: tuple[str, ...] = ()
    config: _Config
    results: tuple[Any, ...] = ()
    out_of_bounds: _SelfCheck = _SelfCheck()
    average_bus_bandwidth: _SelfCheck = _SelfCheck()


def is_json_report(text: str) -> bool:
    """Whether this is nccl-tests' JSON, and not its table or some other JSON."""
    return is_json(text) and bool(re.search(r'"(?:nthreads|out_of_place)"\s*+:', text))


def run_in_json(source: str, text: str) -> NcclRun:
    """The one run in a JSON report. `source` names the file in errors."""
    report = validated(_Report, parse_json(source, text), source, _FIX)
    run = NcclRun(
        program=report.args[0].rpartition("/")[2] if report.args else None,
        ranks=_ranks(source, report.config),
        has_wrong_values=report.out_of_bounds.has_failed,
    )
    if report.average_bus_bandwidth.has_failed:
        run.other_failure = "Avg bus bandwidth FAILED"
    for number, entry in enumerate(report.results, 1):
        if not _add_result(run, entry):
            run.unread.append(f"result {number}")
    return run


def _ranks(source: str, config: _Config) -> list[RankLine]:
    """All the ranks of a run, of which the report lists only the first of each process."""
    each = config.nthreads * config.ngpus
    if each * len(config.devices) > _MOST_RANKS:
        raise InputError(f"{source}, field config: it has over {_MOST_RANKS:,} ranks. {_FIX}")
    return [
        RankLine(device.rank + offset, device.group, device.pid, device.hostname)
        for device in config.devices
        for offset in range(1 if device.rank % each else each)
    ]


def _add_result(run: NcclRun, entry: Any) -> bool:
    """Add one of the report's results to the run, and return whether it could be read."""
    try:
        result = _Result.model_validate(entry)
    except ValidationError:
        return False
    if result.size == 0:
        return True
    timings = [one for one in (result.out_of_place, result.in_place) if one]
    if not timings:
        return False
    run.has_wrong_values |= any(one.nwrong for one in timings)
    first = timings[0]
    run.times_the_cpu |= first.cpu_time is not None
    figures = first.time, first.alg_bw, first.bus_bw
    row = TimedRow(result.size, result.redop, result.root >= 0, *figures)
    if row.is_consistent:
        run.rows.append(row)
    return row.is_consistent
