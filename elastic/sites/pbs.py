"""The accounting log of PBS Pro, OpenPBS and Torque, as a table with a row for each run."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import TextIO

from elastic.common.errors import InputError
from elastic.common.tables import Table
from elastic.common.tables.headings import Headings, plain
from elastic.common.tables.layout import table_from_rows
from elastic.sites.slurm import states
from elastic.sites.slurm.site import parse_time_s

_RECORD = re.compile(r'^"?(\d[\d/.-]+ [\d:]+);([A-Za-z]);([^;\n]*);(.*)', re.M)
_ATTRIBUTE = re.compile(r"""(?<!\S)([\w.-]+)=("[^"]*"|'[^']*'|\S*)""")
_QUEUED, _STARTED, _RERUN, _ENDED = "Q", "S", "R", "E"  # the types of record that are read
_SUSPENDED, _RESUMED = "z", "r"
_DELETED, _ABORTED = "D", "A"
_USUAL_ATTRIBUTES = (
    *("id", "state", "user", "group", "account", "project", "jobname", "queue"),
    *("ctime", "etime", "start", "end", "Exit_status"),
    *(f"Resource_List.{name}" for name in ("ngpus", "gpu_type", "ncpus", "nodect", "mem")),
    *("memory_gb", "node_list"),
    *("Resource_List.walltime", "Resource_List.select"),
    *(f"resources_used.{name}" for name in ("walltime", "cput", "cpupercent", "mem")),
)
_STATE_BY_EXIT_STATUS = {
    "": "",
    "0": states.COMPLETED,
    "-26": states.OUT_OF_MEMORY,
    "-27": states.OUT_OF_MEMORY,
    "-29": states.TIMEOUT,
    "271": states.CANCELLED,  # SIGTERM, as from qdel
}
_QUARTER_HOUR_S = 900
_GPUS = re.compile(r":n?gpus?=(\d{1,9})")
_GPU_RESOURCES = ("ngpus", "gpus", "gpu", "ngpu")  # a site names its own
_SIZE = re.compile(r"(\d{1,18})([kmgtp]?)b", re.I)
_KILLED_EXIT_STATUSES = ("143", "137", "265", "271")  # by SIGTERM or SIGKILL
_HOST = re.compile(r"([\w.-]+)/")  # as in g1/0*8+g2/0*8
_CHUNK_COUNT = re.compile(r"\d{1,9}(?=:)")


def recognises(top: str) -> bool:
    """Whether a file that starts with this text is a PBS accounting log."""
    return bool(_RECORD.search(top[:10_000]))


def read_rows(source: str, stream: TextIO, headings: Headings) -> Table:
    """A row for each run, with its state in Slurm's words. Any attribute may be a chosen column."""
    usual = set(map(plain, _USUAL_ATTRIBUTES))
    others = sorted({name for name in headings.chosen.values() if plain(name) not in usual})
    header = [*_USUAL_ATTRIBUTES, *others]
    rows = ((line, [run.get(key, "") for key in header]) for line, run in _runs(source, stream))
    table = table_from_rows(source, header, rows, headings)
    for ours, theirs in headings.chosen.items():
        if len(table) and not any(table.columns[ours]):
            raise InputError(
                f"{source}: no record has {theirs}. Name an attribute in full, as in "
                f"--column {ours}=Resource_List.ncpus."
            )
    return replace(table, warnings=())  # no user misspelt these headings


def _runs(source: str, lines: Iterable[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the line and the attributes of each run that ended, and then of each job still open."""
    unfinished: dict[str, tuple[int, dict[str, str]]] = {}
    requeued: dict[str, dict[str, str]] = {}
    pauses: dict[str, list[tuple[str, str]]] = defaultdict(list)
    queued_at: dict[str, str] = {}
    for line, text in enumerate(lines, 1):
        if not (record := _RECORD.match(text.lstrip())):
            continue
        stamp, kind, job_id, attributes = record.groups()
        if kind in (_SUSPENDED, _RESUMED):
            pauses[job_id].append((kind, stamp))
        if kind == _QUEUED:
            queued_at[job_id] = stamp
        elif kind in (_STARTED, _ENDED):
            queued_at.pop(job_id, None)
        elif kind in (_DELETED, _ABORTED) and job_id in queued_at and job_id in unfinished:
            _end_in_queue(unfinished[job_id][1], queued_at.pop(job_id), stamp)
        # An array has a record of its own, which spans those of its subjobs.
        if kind not in (_QUEUED, _STARTED, _RERUN, _ENDED) or "[]" in job_id:
            continue
        run, last_run = _parse_attributes(job_id, attributes), requeued.get(job_id)
        if last_run:
            run["ctime"] = last_run["end"]
        if kind in (_QUEUED, _STARTED):
            run["state"] = states.PENDING if kind == _QUEUED else states.RUNNING
            unfinished[job_id] = line, run
            continue
        unfinished.pop(job_id, None)
        if kind == _RERUN:
            # Old releases log only that there was a rerun, and some log one twice.
            if "end" in run and not (last_run and run.get("start") == last_run.get("start")):
                run["state"] = states.REQUEUED
                requeued[job_id] = run
                yield from ((line, part) for part in _between(pauses.pop(job_id, []), run, stamp))
        elif last_run and run.get("start") == last_run.get("start"):
            continue  # it was deleted before it ran again
        elif "end" in run:
            requeued.pop(job_id, None)
            yield from ((line, part) for part in _between(pauses.pop(job_id, []), run, stamp))
        else:
            raise InputError(
                f"{source}, line {line}: the record of a job's end has no end=, so it is cut "
                "short. Restore the line, or delete it."
            )
    yield from unfinished.values()


def _end_in_queue(run: dict[str, str], queued: str, deleted: str) -> None:
    """Cancel a job that never started, given the stamps of its records, which are in local time."""
    run["state"] = states.CANCELLED
    with suppress(ValueError):
        queued_s = int(run.get("qtime") or run["ctime"])
        run["end"] = str(queued_s + _local_s(deleted) - _local_s(queued))


def _between(
    pauses: list[tuple[str, str]], run: dict[str, str], ended: str
) -> Iterator[dict[str, str]]:
    """The parts of a run between its suspensions, in which PBS frees all that the job holds.

    Their records have only the server's local time, which is set against the stamp `ended`.
    """
    try:
        start_s, end_s = int(run["start"]), int(run["end"])
        quarters = round((_local_s(ended) - end_s) / _QUARTER_HOUR_S) if pauses else 0
        moments = [(kind, _local_s(stamp) - quarters * _QUARTER_HOUR_S) for kind, stamp in pauses]
    except (KeyError, ValueError):
        moments = []
    part: dict[str, str] | None = run
    for kind, time_s in moments:
        if not start_s <= time_s <= end_s:
            continue
        if kind == _SUSPENDED and part:
            yield part | {"end": str(time_s), "state": states.PAUSED}
            part, since = None, {"ctime": str(time_s), "etime": str(time_s)}
        elif kind == _RESUMED and not part:
            part = run | since | {"start": str(time_s)}
    if part:
        yield part


def _local_s(stamp: str) -> int:
    return int(datetime.strptime(stamp, "%m/%d/%Y %H:%M:%S").replace(tzinfo=UTC).timestamp())


def _state(run: dict[str, str]) -> str:
    """How a run ended. One that was killed after its walltime timed out, whatever the signal."""
    status = run.get("Exit_status", "")
    used_s, limit_s = (
        parse_time_s(run.get(f"{kind}.walltime", ""))
        for kind in ("resources_used", "Resource_List")
    )
    if status in _KILLED_EXIT_STATUSES and used_s and limit_s and used_s >= limit_s:
        return states.TIMEOUT
    return _STATE_BY_EXIT_STATUS.get(status, states.FAILED)


def _memory_gb(size: str) -> str:
    if not (found := _SIZE.fullmatch(size)):
        return ""
    power = " kmgtp".index(found[2].lower() or " ")
    return str(int(found[1]) * 1024.0 ** (power - 3))


def _parse_attributes(job_id: str, attributes: str) -> dict[str, str]:
    """A record's `key=value` pairs, with those that every reader needs filled in from others."""
    run = {key: value.strip("\"'") for key, value in _ATTRIBUTE.findall(attributes)}
    run |= {key: "" for key in ("start", "etime") if run.get(key) == "0"}
    project = run.get("project", "").removeprefix("_pbs_project_default")
    stated = (run.get(f"Resource_List.{name}", "") for name in _GPU_RESOURCES)
    stated = (count for count in stated if count.replace(".", "").isdecimal())
    return run | {
        "id": job_id,
        "state": _state(run),
        "memory_gb": _memory_gb(run.get("Resource_List.mem", "")),
        "node_list": ",".join(dict.fromkeys(_HOST.findall(run.get("exec_host", "")))),
        "account": run.get("account") or project or run.get("group", ""),
        "ctime": run.get("ctime") or run.get("qtime", ""),
        "Resource_List.ngpus": next(filter(None, stated), "") or str(_gpus(run)),
    }


def _gpus(run: dict[str, str]) -> int:
    """The GPUs that a run was given, `(a:ngpus=2)+(b:ngpus=2)`, or else asked for, `2:ngpus=2`."""
    if given := sum(map(int, _GPUS.findall(run.get("exec_vnode", "")))):
        return given
    requests = (run.get(f"Resource_List.{name}") for name in ("select", "nodes", "nodect"))
    total = 0
    for chunk in next(filter(None, requests), "").split("+"):
        if gpus := _GPUS.search(f":{chunk}"):
            count = _CHUNK_COUNT.match(chunk)
            total += int(gpus[1]) * (int(count[0]) if count else 1)
    return total
