"""Seeded workloads, with Poisson arrivals scaled to a cluster."""

from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from elastic.common.errors import InputError, require_known, require_positive, require_seed
from elastic.common.files import StrPath
from elastic.common.tables import Floats
from elastic.profiles.store import DEFAULT_DIRECTORY, ProfileStore
from elastic.traces.arrivals import thinned
from elastic.traces.mixes import JobClass, Mix, job_classes
from elastic.traces.reader import trace_from_columns
from elastic.traces.spec import MAX_JOBS
from elastic.traces.trace import Trace

Arrivals: TypeAlias = Literal["low", "high", "bursty"]

# Offered load: one-GPU work arriving, over the cluster's GPUs. Bursty takes turns at the two.
_LOADS = {"low": (0.5,), "high": (1.5,), "bursty": (1.5, 0.5)}
_BURST_S = 1800.0
_LENGTH_S = (600.0, 3000.0)
_REQUESTS = (1, 2, 4, 8)
_MAX_GPUS = 32


def generate(
    *,
    gpus: int = 40,
    arrivals: Arrivals = "bursty",
    mix: Mix = "t4",
    hours: float = 2.0,
    seed: int = 0,
    profiles: StrPath = DEFAULT_DIRECTORY,
) -> Trace:
    """Equal shares of four classes of job, each 10 to 50 minutes long on one GPU."""
    require_known("--arrivals", arrivals, _LOADS)
    require_known("--mix", mix, get_args(Mix))
    require_positive("--gpus", gpus)
    require_positive("--hours", hours)
    require_seed(seed)
    rates = np.array(_LOADS[arrivals]) * gpus / np.mean(_LENGTH_S)
    if rates.mean() * hours * 3600 > MAX_JOBS:
        raise InputError(f"That is over the limit of {MAX_JOBS:,} jobs. Lower --gpus or --hours.")

    random = np.random.default_rng(seed)
    submit_s = _arrival_times_s(rates, hours * 3600, random)
    if not (count := len(submit_s)):
        raise InputError("No job arrives in that time. Raise --hours or --gpus.")
    classes = job_classes(mix, ProfileStore(profiles))
    shapes = [_shape(kind, asked) for kind in classes for asked in _REQUESTS if asked <= gpus]
    jobs = [shapes[at] for at in random.integers(len(shapes), size=count)]
    lengths_s = random.uniform(*_LENGTH_S, size=count)
    return trace_from_columns(
        job_id=(f"{job['class']}-{number}" for number, job in enumerate(jobs, 1)),
        submit_time=submit_s.round(1),
        samples=np.round(lengths_s * [job["samples_per_s"] for job in jobs]),
        **{
            name: [job[name] for job in jobs]
            for name in ("profile", "gpus", "batch", "max_gpus", "min_batch", "max_batch")
        },
    )


def _arrival_times_s(rates: Floats, span_s: float, random: np.random.Generator) -> Floats:
    """A Poisson process whose rate steps through `rates`."""

    def rate_at(times_s: Floats) -> Floats:
        return rates.take((times_s // _BURST_S).astype(int), mode="wrap")

    return thinned(rate_at, rates.max(), span_s, random)


def _shape(kind: JobClass, gpus: int) -> dict[str, Any]:
    """A job asks for half-full GPUs. An elastic one may go from that on one GPU to full on 8."""
    least_local, most_local = kind.profile.local_range
    local_batch = max(least_local, most_local // 2)
    batch = gpus * local_batch
    return {
        "class": kind.name,
        "samples_per_s": float(kind.profile.throughput(1, 1, most_local)),
        "profile": kind.profile.name,
        "gpus": gpus,
        "batch": batch,
        "max_gpus": _MAX_GPUS,
        "min_batch": local_batch if kind.is_elastic else batch,
        "max_batch": max(_REQUESTS) * most_local if kind.is_elastic else batch,
    }
