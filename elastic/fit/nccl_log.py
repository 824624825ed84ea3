"""All-reduce timings from the output of nccl-tests, and what is doubtful about them."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from elastic.common.diagnostics import ASSUMPTION, WARNING, Diagnosed, Diagnostic
from elastic.common.errors import InputError
from elastic.common.files import open_text
from elastic.common.phrases import counted, first_few
from elastic.fit.nccl import NcclRun, is_json_report, run_in_json, runs_in_text
from elastic.profiles.measurements import AllReduce

_GIVE_ALL = "Give --network the whole output of all_reduce_perf on two or more GPUs."


@dataclass(frozen=True)
class NcclLog(Diagnosed):
    """The all-reduce timings that could be read from one log."""

    timings: list[AllReduce]


def read_nccl_log(path: Path, on_warning: Callable[[str], None] = warnings.warn) -> list[AllReduce]:
    """The out-of-place times of every all-reduce in the log. Other collectives are passed over."""
    with open_text(path) as stream:
        log = parse_nccl_log(path, stream.read())
    for warning in log.warnings:
        on_warning(warning)
    return log.timings


def parse_nccl_log(path: Path, text: str) -> NcclLog:
    """A run that cannot be used is left out with a warning, or refused if no other can be."""
    every = [run_in_json(str(path), text)] if is_json_report(text) else runs_in_text(text)
    timed = [run for run in every if run.rows or run.unread]
    if not timed:
        failures = [f' It says "{run.other_failure}".' for run in every if run.other_failure]
        raise InputError(
            f"{path}: there are no nccl-tests rows in it.{''.join(failures[:1])} {_GIVE_ALL}"
        )
    ours = [(run, _fault(run)) for run in timed if not run.is_another_collective]
    if not ours:
        raise InputError(f"{path}: it times another collective, not an all-reduce. {_GIVE_ALL}")
    faults = Counter(fault for _, fault in ours if fault)
    if not (used := [run for run, fault in ours if not fault]):
        raise InputError(f"{path}: {next(iter(faults))}")
    log, timings = path.name, list[AllReduce]()
    notes = [
        Diagnostic("fit.unusable_runs", WARNING, count=count, runs=len(ours), log=log, fault=fault)
        for fault, count in faults.most_common(5)
    ]
    notes += _diagnose(log, used)
    if any(run.has_wrong_values and run.is_another_collective for run in timed):
        notes.append(Diagnostic("fit.other_collective_failed", WARNING, log=log))
    for run in used:
        shape = run.groups()[0]
        timings += (AllReduce.timed(*shape, row.size_bytes, row.time_us / 1e6) for row in run.rows)
    return NcclLog(timings, diagnostics=list(dict.fromkeys(notes)))


def _fault(run: NcclRun) -> str | None:
    """Why its times cannot be used, and the fix."""
    if run.has_wrong_values:
        return (
            "its own check failed: the all-reduce gave wrong values, so its times mean nothing. "
            "Find the faulty GPU or link, and run it again."
        )
    if run.times_the_cpu:
        return "it gives the CPU's time (cputime), not the all-reduce's. Run it without -C 1."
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
    if gpus == 1 and run.are_copies:
        return (
            "each process ran by itself on one GPU. Build nccl-tests with MPI=1, and run it again."
        )
    if gpus == 1:
        who = "each of its groups" if len(run.groups()) > 1 else "it"
        return f"{who} ran on one GPU, so nothing was sent. {_GIVE_ALL}"
    if not run.has_busbw_of(gpus):
        return (
            f"its Rank lines list {counted(gpus, 'GPU')}, but its busbw is not that of an "
            f"all-reduce on so many. {_GIVE_ALL}"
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
        shape = {"gpus": groups[0].gpus, "nodes": groups[0].nodes}
        if run.are_copies:
            yield Diagnostic("fit.separate_processes", WARNING, log=log, **shape)
        elif len(groups) > 1:
            yield Diagnostic("fit.split_groups", ASSUMPTION, log=log, groups=len(groups), **shape)
            if len(set(groups)) > 1:
                yield Diagnostic("fit.unequal_groups", WARNING, log=log)
        if run.other_failure:
            yield Diagnostic("fit.logged_failure", WARNING, log=log, failure=run.other_failure)
