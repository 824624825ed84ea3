"""Random draws that follow the job, wherever its row stands and whatever other rows there are."""

import zlib

import numpy as np
from numpy.typing import NDArray

from elastic.common.tables import Floats
from elastic.traces.trace import Trace


def draws_for(trace: Trace, seed: int, purpose: str) -> Floats:
    """A uniform draw from 0 up to 1 for each row, which other rows and their order do not change.

    It is a hash of the job's work and request, and of its rank among identical jobs. The id is not
    used, since it may be only a row's number; nor the submit time, which may count from another's.
    Draws for different `purpose`s are unrelated.
    """
    # Adding zero turns -0.0 into 0.0, whose bits differ.
    work = [np.nan_to_num(one, nan=-1).round(3) + 0.0 for one in (trace.duration, trace.samples)]
    bounds = trace.min_gpus, trace.max_gpus, trace.min_batch, trace.max_batch
    hashes = np.zeros(len(trace), np.uint64)
    for column in (trace.has_work(), *work, trace.gpus, trace.batch, *bounds):
        hashes = _splitmix64(hashes ^ np.asarray(column, float).view(np.uint64))
    order = np.lexsort((trace.submit_time, hashes))
    ranks = np.empty(len(trace), np.uint64)
    ranks[order] = np.arange(len(trace)) - np.searchsorted(hashes[order], hashes[order])
    salt = np.uint64(zlib.crc32(f"{purpose} {seed}".encode()))
    draws: Floats = (_splitmix64(_splitmix64(hashes ^ ranks) ^ salt) >> np.uint64(11)) / 2.0**53
    return draws


def _splitmix64(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """One step of the SplitMix64 generator, after which every bit depends on all those before."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
