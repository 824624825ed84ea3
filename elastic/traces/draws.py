"""Random draws that follow the job, wherever its row stands and whatever other rows there are."""

import zlib

import numpy as np
from numpy.typing import NDArray

from elastic.common.tables import Floats
from elastic.traces.trace import Trace

_Hashes = NDArray[np.uint64]


def draws_for(trace: Trace, seed: int, purpose: str) -> Floats:
    """One for each row, even from 0 up to 1.

    A job is known by its work and its request, and among its twins by its turn. Its id may be only
    its row's number, and its submit time may count from another row's.
    """
    work = [
        np.nan_to_num(amount, nan=-1).round(3) + 0.0 for amount in (trace.duration, trace.samples)
    ]
    ranges = trace.min_gpus, trace.max_gpus, trace.min_batch, trace.max_batch
    hashes = np.zeros(len(trace), np.uint64)
    for column in (trace.has_work(), *work, trace.gpus, trace.batch, *ranges):
        hashes = _mixed(hashes, np.asarray(column, float).view(np.uint64))
    order = np.lexsort((trace.submit_time, hashes))
    places, in_order = np.arange(len(trace)), hashes[order]
    is_first = np.r_[True, in_order[1:] != in_order[:-1]][: len(trace)]
    turns = np.empty(len(trace), np.uint64)
    turns[order] = places - np.maximum.accumulate(places * is_first)
    salt = np.uint64(zlib.crc32(f"{purpose} {seed}".encode()))
    draws: Floats = (_mixed(_mixed(hashes, turns), salt) >> np.uint64(11)) / 2.0**53
    return draws


def _mixed(hashes: _Hashes, values: _Hashes | np.uint64) -> _Hashes:
    """A step of SplitMix64, after which every bit depends on all those of both."""
    x = (hashes ^ values) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed: _Hashes = x ^ (x >> np.uint64(31))
    return mixed
