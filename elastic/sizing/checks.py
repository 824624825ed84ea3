"""Readings that cannot be true, or that may mislead: finding and marking them."""

from dataclasses import replace

import numpy as np

from elastic.common.tables import Bools, Floats
from elastic.sizing.usage import Doubt, Ending, Readings, Usage

LARGEST_MB = {"memory": 2**26, "gpu_memory": 2**22, "disk": 2**30}
"""More than any one machine has."""
_WRAPPED_MB = 2**43  # a counter of bytes that went below zero
# Many executors enforce no limit, so a task may really take most of a machine that it shares.
_TIMES_THE_REQUEST, _USUAL_NODE_MB, _USUAL_NODE_CORES = 16, 2**18, 64
_LARGE_NODE_CORES = 256
_IDLE_CORES, _IDLE_MB = 0.001, 100
_AT_LIMIT = (0.97, 1.02)
_CLEARLY_OVER = {"memory": _AT_LIMIT[1], "cores": 2}


def best_of(*fields: Floats, most: Floats | float) -> tuple[Floats, Bools]:
    """Of fields that each may miss something, the largest within `most`; and if any was over."""
    values = np.array(fields)
    is_over = values > most
    return np.fmax.reduce(np.where(is_over, np.nan, values)), np.logical_or.reduce(is_over)


def most_cores(requested: Floats) -> Floats:
    """That a process tree on one machine can have used, where no limit may have held it."""
    usual = np.clip(_TIMES_THE_REQUEST * requested, _USUAL_NODE_CORES, _LARGE_NODE_CORES)
    return np.fmax(np.nan_to_num(usual, nan=_LARGE_NODE_CORES), 2 * requested)


def checked(usage: Usage) -> Usage:
    """The checks that hold for any log. A reader adds those that need its other fields."""
    readings = {resource: _possible(usage, resource) for resource in usage.readings}
    finished = usage.ending == Ending.FINISHED
    for resource in readings.keys() & _CLEARLY_OVER.keys():
        found = readings[resource]
        is_open = finished & (found.doubt != Doubt.PARTS_OVER_LIMIT)
        if resource == "memory":
            is_full = found.peak >= _AT_LIMIT[0] * found.requested
            found = found.doubting(is_open & is_full, Doubt.AT_LIMIT)
        is_over = found.peak > _CLEARLY_OVER[resource] * found.requested
        readings[resource] = found.doubting(is_open & is_over, Doubt.OVER_REQUEST)
    return replace(usage, readings=readings)


def _possible(usage: Usage, resource: str) -> Readings:
    found = usage.readings[resource]
    peak = found.peak
    if resource == "cores":
        is_large = usage.readings_of("memory").peak >= _IDLE_MB
        found = found.without((peak == 0) | (is_large & (peak < _IDLE_CORES)), Doubt.NO_CPU_TIME)
        is_over = (peak > most_cores(found.requested)) & (found.requested > 0)
        return found.without(is_over, Doubt.OVER_ALLOCATION)
    is_over = peak > LARGEST_MB[resource]
    # If most are, the column has another unit, and that has a warning of its own.
    if 2 * is_over.sum() > (peak > 0).sum():
        return found.without(peak >= _WRAPPED_MB, Doubt.OVER_HARDWARE)
    found = found.without(is_over, Doubt.OVER_HARDWARE)
    most_mb = np.maximum(_TIMES_THE_REQUEST * found.requested, _USUAL_NODE_MB)
    # Bytes written may be many times a disk's size.
    return found.without((found.peak > most_mb) & (resource != "disk"), Doubt.OVER_ALLOCATION)
