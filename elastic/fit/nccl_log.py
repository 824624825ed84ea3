"""All-reduce timings from the output of nccl-tests, and what is doubtful about them."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from elastic.errors import InputError
from elastic.files import open_text
from elastic.fit.nccl import NcclRun, is_json_report, run_in_json, runs_in_text
from elastic.phrases import counted, first_few
from elastic.profiles.measurements import AllReduce

_GIVE_ALL = "Give --network the whole output of all_reduce_perf on two or more GPUs."
_PLAINLY = "Run it again with no launcher's prefix, and with NCCL_DEBUG_FILE set."


class NcclLog(NamedTuple):
    timings: list[AllReduce]
    warnings: list[str]
    assumptions: list[str]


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
    doubts = [
        f"{count:,} of {counted(len(ours), 'run')} in {path.name} could not be used: {fault}"
        for fault, count in faults.most_common(5)
    ]
    doubts += _doubts(path.name, used)
    if any(run.has_wrong_values and run.is_another_collective for run in timed):
        doubts.append(
            f"another collective in {path.name} failed its own check, with wrong values. "
            "Find the faulty GPU or link, and run it again."
        )
    timings, assumptions = list[AllReduce](), []
    for run in used:
        shape, *others = run.groups()
        timings += (AllReduce.timed(*shape, row.size_bytes, row.time_us / 1e6) for row in run.rows)
        if others and not run.are_copies:
            assumptions.append(
                f"In {path.name}, {len(others) + 1:,} groups ran at once (NCCL_TESTS_SPLIT). Its "
                f"times are taken as those of one: {_in_words(*shape)}."
            )
    return NcclLog(timings, list(dict.fromkeys(doubts)), list(dict.fromkeys(assumptions)))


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
            f"{_PLAINLY}"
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


def _doubts(name: str, runs: list[NcclRun]) -> Iterator[str]:
    if unread := [place for run in runs for place in run.unread]:
        rows = counted(len(unread) + sum(len(run.rows) for run in runs), "row")
        yield (
            f"{len(unread):,} of {rows} in {name} could not be read ({first_few(unread, 3)}), "
            f"so the bandwidth rests on the others. {_PLAINLY}"
        )
    for run in runs:
        shape, *others = run.groups()
        if run.are_copies:
            yield (
                f"each process in {name} ran by itself, with {_in_words(*shape)}. To time the "
                "network between them, build nccl-tests with MPI=1."
            )
        elif set(others) - {shape}:
            yield (
                f"the groups in {name} differ in their GPUs or nodes, and its times are a mean "
                "over them all. Run it again with equal groups, or with none."
            )
        if run.other_failure:
            yield f'{name} says "{run.other_failure}". Find the cause, and run it again.'


def _in_words(gpus: int, nodes: int) -> str:
    return f"{counted(gpus, 'GPU')} on {counted(nodes, 'node')}"
