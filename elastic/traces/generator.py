"""Generating a workload of four classes of training job, with arrivals scaled to a cluster."""

import math
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from elastic.common.errors import InputError, require_known, require_positive, require_seed
from elastic.common.files import StrPath
from elastic.common.tables import Floats
from elastic.profiles.profile import Profile
from elastic.profiles.store import DEFAULT_DIRECTORY, ProfileStore
from elastic.traces.arrivals import poisson_times_s
from elastic.traces.reader import trace_from_columns
from elastic.traces.spec import MAX_JOBS
from elastic.traces.trace import Trace

Arrivals: TypeAlias = Literal["low", "high", "bursty"]
Mix: TypeAlias = Literal["t4", "torchvision"]

# Offered load: one-GPU work arriving, over the cluster's GPUs. Bursty takes turns at the two.
_LOADS = {"low": (0.5,), "high": (1.5,), "bursty": (1.5, 0.5)}
_BURST_S = 1800.0
_ONE_GPU_DURATION_S = (600.0, 3000.0)
_REQUESTED_GPUS = (1, 2, 4, 8)
_MAX_GPUS = 32
_CLASS_NAMES = ("compute-bound", "balanced", "communication-bound", "non-elastic")
# After Saxena et al. (2020), in the order of the classes.
_TORCHVISION = ("resnet50-cifar100", "vgg11_bn-cifar100", "alexnet-cifar100", "alexnet-food101")


class JobClass(NamedTuple):
    """One of the four classes of job, and the profile that stands for it."""

    name: str
    profile: Profile

    @property
    def is_elastic(self) -> bool:
        """Whether its jobs may change their batch."""
        return self.name != "non-elastic"


def generate(
    *,
    gpus: int = 40,
    arrivals: Arrivals = "bursty",
    mix: Mix = "t4",
    hours: float = 2.0,
    seed: int = 0,
    profiles: StrPath = DEFAULT_DIRECTORY,
) -> Trace:
    """Generate a trace with equal shares of four classes of job, each 10 to 50 minutes on one GPU.

    Args:
        gpus: The size of the cluster that the rate of arrivals is scaled to.
        arrivals: `low` brings work for half of the cluster, `high` for one and a half, and `bursty`
            each of those in turn for half an hour.
        mix: The classes' profiles: `t4` from public timings of GPUs, or `torchvision` from CPUs.
        hours: How long jobs keep arriving.
        seed: The same seed gives the same trace.
        profiles: The folder of your own profiles, which replace bundled ones of the same name.

    Raises:
        InputError: An argument is wrong, or would give no job or too many.
    """
    require_known("--arrivals", arrivals, _LOADS)
    require_known("--mix", mix, get_args(Mix))
    require_positive("--gpus", gpus)
    require_positive("--hours", hours)
    require_seed(seed)
    rates = np.array(_LOADS[arrivals]) * gpus / np.mean(_ONE_GPU_DURATION_S)
    if rates.mean() * hours * 3600 > MAX_JOBS:
        raise InputError(f"That is over the limit of {MAX_JOBS:,} jobs. Lower --gpus or --hours.")

    def rate_at(times_s: Floats) -> Floats:
        return np.asarray(rates[(times_s // _BURST_S).astype(int) % len(rates)])

    random = np.random.default_rng(seed)
    submit_s = poisson_times_s(rate_at, rates.max(), hours * 3600, random)
    if not len(submit_s):
        raise InputError("No job arrives in that time. Raise --hours or --gpus.")
    classes = job_classes(mix, ProfileStore(profiles))
    kinds = [_request(one, asked) for one in classes for asked in _REQUESTED_GPUS if asked <= gpus]
    jobs = [kinds[index] for index in random.integers(len(kinds), size=len(submit_s))]
    one_gpu_s = random.uniform(*_ONE_GPU_DURATION_S, size=len(jobs))
    columns = {name: [job[name] for job in jobs] for name in kinds[0]}
    job_ids = [f"{name}-{number}" for number, name in enumerate(columns.pop("class"), 1)]
    samples = np.round(one_gpu_s * columns.pop("samples_per_s"))
    return trace_from_columns(
        job_id=job_ids, submit_time=submit_s.round(1), samples=samples, **columns
    )


def _request(job_class: JobClass, gpus: int) -> dict[str, Any]:
    """The trace's cells for a job of this class and size, with its class and its speed on one GPU.

    A job asks for half-full GPUs. An elastic one may go from that on one GPU to full on 8.
    """
    profile = job_class.profile
    min_local, max_local = profile.local_range
    local_batch = max(min_local, max_local // 2)
    batch = gpus * local_batch
    return {
        "class": job_class.name,
        "samples_per_s": float(profile.throughput(1, 1, max_local)),
        "profile": profile.name,
        "gpus": gpus,
        "batch": batch,
        "max_gpus": _MAX_GPUS,
        "min_batch": local_batch if job_class.is_elastic else batch,
        "max_batch": max(_REQUESTED_GPUS) * max_local if job_class.is_elastic else batch,
    }


def job_classes(mix: Mix, store: ProfileStore) -> list[JobClass]:
    """The four classes of a mix. `t4` chooses its profiles by their `communication_ratio`."""
    if mix == "torchvision":
        profiles = [store.load(f"cpu-{name}") for name in _TORCHVISION]
    else:
        names = (name for name in store.bundled_names() if name.startswith("t4-"))
        ranked = sorted(map(store.load, names), key=communication_ratio)
        profiles = [ranked[0], ranked[len(ranked) // 2], ranked[-1], ranked[-2]]
    return list(map(JobClass, _CLASS_NAMES, profiles))


def communication_ratio(profile: Profile) -> float:
    """A step's exposed communication over its compute, at a middling batch on the most GPUs."""
    gpus, nodes = max(2, profile.coverage.max_gpus), profile.coverage.max_nodes
    local_batch = round(math.sqrt(math.prod(profile.local_range)))
    step_s, sync_s = profile.step_and_sync_time(gpus, nodes, local_batch)
    return float(sync_s / (step_s - sync_s))


def describe(job_class: JobClass) -> str:
    """One line that names a class, its profile and its `communication_ratio`."""
    profile = job_class.profile
    where = " (measured on CPU)" if profile.device == "cpu" else ""
    ratio = communication_ratio(profile)
    return f"{job_class.name}: {profile.name}{where}, communication / compute = {ratio:.2f}"
