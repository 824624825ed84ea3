"""What the readers of usage logs share: telling how a task ended, and checking its readings."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cache

import numpy as np

from elastic.common.tables import Bools, Floats, Ints
from elastic.sites.slurm.states import MEMORY_KILL_EXIT_CODES
from elastic.sizing.usage import Ending, Flag, Readings, Usage
from elastic.traces.formats.log import RUNNING_STATES, WAITING_STATES

MEMORY_KILL_CODES = (137, 247, -9)
"""SIGKILL, which the kernel sends on running out of memory, as a shell and Python pass it on."""
_EXIT_CODE = re.compile(r"(-?\d{1,9})(\.0|:0)?")
_OUT_OF_MEMORY = r"out.?of.?me|(?<![a-z])oom|mem(ory)?.?(limit|error)|exceeded.*mem|mem.*exceeded"
_STATE_PATTERNS = {
    Ending.KILLED_ON_GPU: rf"(cuda|gpu).*({_OUT_OF_MEMORY})",
    Ending.KILLED: rf"{_OUT_OF_MEMORY}|^killed$",
    Ending.UNFINISHED: f"^({'|'.join((*WAITING_STATES, *RUNNING_STATES))}|submitted|new)",
    # A job that times out has run for as long as it ever will, so it counts as finished.
    Ending.CUT_SHORT: r"fail|abort|cancel|kill|error|preempt|requeue|evict|deadline|revoked",
}

HARDWARE_LIMIT_MB = {"memory": 2**26, "gpu_memory": 2**22, "disk": 2**30}
"""More of each resource than any one machine has."""
MAX_LOAD_PER_CPU = 2
"""The most load that a requested CPU can show: a site may count cores where time counts threads."""
_UNDERFLOW_MB = 2**43  # an unsigned counter of bytes that went below zero
# Many executors enforce no limit, so a task may really take most of a machine that it shares.
_MAX_TIMES_REQUEST = 16
_USUAL_NODE_MB, _USUAL_NODE_CORES, _LARGE_NODE_CORES = 2**18, 64, 256
_IDLE_CORES, _IDLE_MB = 0.001, 100  # a task cannot fill so much memory with so little CPU
_AT_LIMIT_RATIO = 0.97  # of the peak to the request
_OVER_REQUEST_RATIO = {"memory": 1.02, "cores": 2}


def parse_endings(
    states: Iterable[str], exit_codes: Iterable[str], kill_codes: Collection[int] = ()
) -> Ints:
    """Each task's `Ending`, from the states and exit codes of the usual schedulers.

    `kill_codes` are further exit codes that the user knows to mean a kill for memory.
    """
    all_kill_codes = {*MEMORY_KILL_CODES, *kill_codes}

    @cache
    def ending(state: str, exit_code: str) -> Ending:
        state, match = state.lower(), _EXIT_CODE.fullmatch(exit_code)
        code = int(match[1]) if match else 0
        is_kill = code in all_kill_codes or exit_code in MEMORY_KILL_EXIT_CODES
        # A cancelled task gets SIGKILL too, so the code counts only for one that failed by itself.
        if is_kill and (not state or re.match("fail|error|kill", state)):
            return Ending.KILLED
        for candidate, pattern in _STATE_PATTERNS.items():
            if re.search(pattern, state):
                return candidate
        return Ending.CUT_SHORT if code and not state else Ending.FINISHED

    return np.fromiter(map(ending, states, exit_codes), np.int64)


def mean_load(cpu_time_s: Floats, time_s: Floats) -> Floats:
    """The cores that each task kept busy on average, or NaN for a task too short to tell."""
    return cpu_time_s / np.where(time_s > 1e-6, time_s, np.nan)


def largest_possible(*fields: Floats, limit: Floats | float) -> tuple[Floats, Bools]:
    """Combine fields that measure the same thing, of which each may miss some or be corrupt.

    Returns:
        For each task, the largest value that is within `limit`, and whether any was over it.
    """
    values = np.array(fields)
    is_over = values > limit
    return np.fmax.reduce(np.where(is_over, np.nan, values)), np.logical_or.reduce(is_over)


def max_possible_cores(requested: Floats) -> Floats:
    """The most cores that each task can have used on one machine, if no limit was enforced."""
    usual = np.clip(_MAX_TIMES_REQUEST * requested, _USUAL_NODE_CORES, _LARGE_NODE_CORES)
    return np.fmax(np.nan_to_num(usual, nan=_LARGE_NODE_CORES), MAX_LOAD_PER_CPU * requested)


def check_readings(usage: Usage) -> Usage:
    """Drop the readings that cannot be true, and flag those that may mislead.

    These checks hold for any log. Each reader makes those that need its format's other fields.
    """
    checked = {}
    for resource in usage.readings:
        readings = _drop_impossible(usage, resource)
        is_judged = (usage.ending == Ending.FINISHED) & (readings.flag != Flag.PARTS_OVER_LIMIT)
        if resource == "memory":
            is_full = readings.peak >= _AT_LIMIT_RATIO * readings.requested
            readings = readings.flagged(is_judged & is_full, Flag.AT_LIMIT)
        if resource in _OVER_REQUEST_RATIO:
            is_over = readings.peak > _OVER_REQUEST_RATIO[resource] * readings.requested
            readings = readings.flagged(is_judged & is_over, Flag.OVER_REQUEST)
        checked[resource] = readings
    return replace(usage, readings=checked)


def _drop_impossible(usage: Usage, resource: str) -> Readings:
    readings = usage.readings[resource]
    peak, requested = readings.peak, readings.requested
    if resource == "cores":
        has_worked = usage.readings_of("memory").peak >= _IDLE_MB
        is_unseen = (peak == 0) | (has_worked & (peak < _IDLE_CORES))
        is_over = (peak > max_possible_cores(requested)) & (requested > 0)
        return readings.dropped(is_unseen, Flag.NO_CPU_TIME).dropped(is_over, Flag.OVER_ALLOCATION)
    is_over = peak > HARDWARE_LIMIT_MB[resource]
    if 2 * is_over.sum() > (peak > 0).sum():
        # The column seems to have another unit, and that gets a warning of its own.
        return readings.dropped(peak >= _UNDERFLOW_MB, Flag.OVER_HARDWARE)
    readings = readings.dropped(is_over, Flag.OVER_HARDWARE)
    if resource == "disk":
        return readings  # the bytes written may be many times a disk's size
    limit_mb = np.maximum(_MAX_TIMES_REQUEST * requested, _USUAL_NODE_MB)
    return readings.dropped(readings.peak > limit_mb, Flag.OVER_ALLOCATION)
