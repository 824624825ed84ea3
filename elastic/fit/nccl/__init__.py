"""Timings of collectives from the output of nccl-tests, and what is doubtful about them.

`table` and `json_report` read its two forms of output into runs, which this module then checks.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from elastic.common.diagnostics import ASSUMPTION, WARNING, Diagnosed, Diagnostic
from elastic.common.errors import InputError
from elastic.common.formatting import counted, first_few
from elastic.fit.nccl.json_report import is_json_report, run_in_json
from elastic.fit.nccl.runs import NcclRun
from elastic.fit.nccl.table import runs_in_text
from elastic.profiles.collectives import TimedKind
from elastic.profiles.measurements import AllReduce

_GIVE_ALL = "Give --network the whole output of all_reduce_perf on two or more GPUs."


@dataclass(frozen=True)
class NcclLog(Diagnosed):
    """The timings of one collective that could be read from a log."""

    kind: TimedKind
    timings: list[AllReduce]


def parse_nccl_log(path: Path, text: str, kinds: Sequence[TimedKind] = ("all_reduce",)) -> NcclLog:
    """The out-of-place times of the first of these `kinds` that a log has.

    A run that cannot be used is left out with a warning, or is refused if no other can be used.
    """
    runs = [run_in_json(str(path), text)] if is_json_report(text) else runs_in_text(text)
    timed = [run for run in runs if run.rows or run.unread]
    if not timed:
        failure = next(
            (f' It says "{run.other_failure}".' for run in runs if run.other_failure), ""
        )
        raise InputError(f"{path}: there are no nccl-tests rows in it.{failure} {_GIVE_ALL}")
    present = {run.kind for run in timed}
    if not (kind := next((one for one in kinds if one in present), None)):
        raise InputError(f"{path}: it times another collective, not an all-reduce. {_GIVE_ALL}")
    checked = [(run, _why_unusable(run, kind)) for run in timed if run.kind == kind]
    faults = Counter(fault for _, fault in checked if fault)
    usable = [run for run, fault in checked if not fault]
    if not usable:
        raise InputError(f"{path}: {next(iter(faults))}")

    log, total = path.name, len(checked)
    notes = [
        Diagnostic("fit.unusable_runs", WARNING, count=count, runs=total, log=log, fault=fault)
        for fault, count in faults.most_common(5)
    ]
    notes += _diagnose(log, usable)
    if any(run.has_wrong_values and run.kind != kind for run in timed):
        notes.append(Diagnostic("fit.other_collective_failed", WARNING, log=log))
    timings = []
    for run in usable:
        gpus, nodes = run.groups()[0]
        for row in run.rows:
            time_s = row.time_us / 1e6
            timings.append(AllReduce.timed(gpus, nodes, row.size_bytes, time_s, kind=kind))
    return NcclLog(kind, timings, diagnostics=list(dict.fromkeys(notes)))


def _why_unusable(run: NcclRun, kind: TimedKind) -> str | None:
    """Why a run's times cannot be used, and the fix; or None if they can."""
    name = kind.replace("_", "-")
    if run.has_wrong_values:
        return (
            f"its own check failed: the {name} gave wrong values, so its times mean nothing. "
            "Find the faulty GPU or link, and run it again."
        )
    if run.times_the_cpu:
        return f"it gives the CPU's time (cputime), not the {name}'s. Run it without -C 1."
    if not run.rows:
        return (
            f"none of its {counted(len(run.unread), 'row')} could be read "
            f"({first_few(run.unread, 3)}): each is cut, or its size, time and algbw disagree. "
            "Run it again with no launcher's prefix, and with NCCL_DEBUG_FILE set."
        )
    if not run.ranks:
        return f"there are no Rank lines, so the GPU count is unknown. {_GIVE_ALL}"
    if run.lacks_ranks:
        return f"some Rank lines are missing or cut, so the GPU count is unknown. {_GIVE_ALL}"
    gpus = run.groups()[0].gpus
    if gpus == 1 and run.are_separate_processes:
        return (
            "each process ran by itself on one GPU. Build nccl-tests with MPI=1, and run it again."
        )
    if gpus == 1:
        who = "each of its groups" if len(run.groups()) > 1 else "it"
        return f"{who} ran on one GPU, so nothing was sent. {_GIVE_ALL}"
    if not run.has_busbw_of(kind, gpus):
        return (
            f"its Rank lines list {counted(gpus, 'GPU')}, but its busbw is not that of the "
            f"{name} on so many. {_GIVE_ALL}"
        )
    return None


def _diagnose(log: str, runs: list[NcclRun]) -> Iterator[Diagnostic]:
    """What is doubtful or assumed about the runs that are used."""
    if unread := [place for run in runs for place in run.unread]:
        rows = len(unread) + sum(len(run.rows) for run in runs)
        yield Diagnostic(
            "fit.unread_rows", WARNING, log=log, count=len(unread), rows=rows, places=unread
        )
    for run in runs:
        groups = run.groups()
        shape = groups[0]._asdict()
        if run.are_separate_processes:
            yield Diagnostic("fit.separate_processes", WARNING, log=log, **shape)
        elif len(groups) > 1:
            yield Diagnostic("fit.split_groups", ASSUMPTION, log=log, groups=len(groups), **shape)
            if len(set(groups)) > 1:
                yield Diagnostic("fit.unequal_groups", WARNING, log=log)
        if run.other_failure:
            yield Diagnostic("fit.logged_failure", WARNING, log=log, failure=run.other_failure)
