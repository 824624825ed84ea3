"""The run in the JSON file that nccl-tests writes when given -J."""

import re
from typing import Annotated, Any

from pydantic import Field, ValidationError

from elastic.common.errors import InputError
from elastic.common.files import is_json, parse_json
from elastic.common.records import JsonEntry, first_error
from elastic.fit.nccl.runs import NcclRun, RankLine, TimedRow

_PerProcess = Annotated[int, Field(ge=1, le=256)]
_MOST_RANKS = 10**6


class _Device(JsonEntry):
    rank: int = Field(ge=0)
    group: int = 0
    pid: int | None = None
    hostname: str


class _Config(JsonEntry):
    nthreads: _PerProcess = 1
    ngpus: _PerProcess = 1
    devices: tuple[_Device, ...] = ()


class _Half(JsonEntry):
    time: float = 0.0
    cpu_time: float | None = None
    alg_bw: float
    bus_bw: float
    nwrong: float | None = None


class _Size(JsonEntry):
    size: int = Field(ge=0, lt=10**18)
    redop: str | None = None
    root: int = -1
    out_of_place: _Half | None = None
    in_place: _Half | None = None


class _Verdict(JsonEntry):
    okay: Any = None

    @property
    def has_failed(self) -> bool:
        return self.okay in (False, "false")


class _Report(JsonEntry):
    args: tuple[str, ...] = ()
    config: _Config
    results: tuple[Any, ...] = ()
    out_of_bounds: _Verdict = _Verdict()
    average_bus_bandwidth: _Verdict = _Verdict()


def is_json_report(text: str) -> bool:
    return is_json(text) and bool(re.search(r'"(?:nthreads|out_of_place)"\s*+:', text))


def run_in_json(source: str, text: str) -> NcclRun:
    try:
        report = _Report.model_validate(parse_json(source, text))
    except ValidationError as error:
        field, problem = first_error(error)
        raise InputError(
            f"{source}, field {field}: {problem}. Give the file as nccl-tests wrote it."
        ) from None
    run = NcclRun(
        program=report.args[0].rpartition("/")[2] if report.args else None,
        ranks=_ranks(source, report.config),
        has_wrong_values=report.out_of_bounds.has_failed,
        other_failure="Avg bus bandwidth FAILED"
        if report.average_bus_bandwidth.has_failed
        else None,
    )
    for number, entry in enumerate(report.results, 1):
        if not _add_result(run, entry):
            run.unread.append(f"result {number}")
    return run


def _ranks(source: str, config: _Config) -> list[RankLine]:
    """Only the first rank of each process is listed."""
    each = config.nthreads * config.ngpus
    if each * len(config.devices) > _MOST_RANKS:
        raise InputError(
            f"{source}, field config: it has over {_MOST_RANKS:,} ranks. "
            "Give the file as nccl-tests wrote it."
        )
    return [
        RankLine(device.rank + offset, device.group, device.pid, device.hostname)
        for device in config.devices
        for offset in range(1 if device.rank % each else each)
    ]


def _add_result(run: NcclRun, entry: Any) -> bool:
    """Whether it could be read."""
    try:
        result = _Size.model_validate(entry)
    except ValidationError:
        return False
    halves = [half for half in (result.out_of_place, result.in_place) if half]
    if not (result.size and halves):
        return not result.size
    run.has_wrong_values |= any(half.nwrong for half in halves)
    half = halves[0]
    run.times_the_cpu |= half.cpu_time is not None
    row = TimedRow(result.size, result.redop, result.root >= 0, half.time, half.alg_bw, half.bus_bw)
    if row.adds_up:
        run.rows.append(row)
    return row.adds_up
