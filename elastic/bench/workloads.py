"""The classes of workload, and turning their parameters or a real log into jobs."""

import math
import tomllib
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from elastic.bench.stages import Epochs, Stage, StagedJob, Tasks
from elastic.common.defaults import GPUS_PER_NODE
from elastic.common.errors import InputError, require_known
from elastic.profiles import Profile, ProfileStore
from elastic.profiles.batching import fewest_nodes
from elastic.sched.sim.kinds import restart_delay_of
from elastic.traces import Spec, Trace
from elastic.traces.spec import NO_JOBS, DrawnJobs, Shape

CLASSES = ("etl", "queries", "training", "graph", "streaming", "mixed")
GROUNDED = ("swim", "alibaba", "itp")
"""Fitted to public logs. They have no shifted variants."""
SHIFTED = "-shifted"
MAX_JOBS = 20_000
FIRST_TRAINING_SEED = 1_000_000
"""Tuning and learning use seeds from here up, and the benchmark those below."""
_MIXED_SHARE, _MIXED_HOURS = 0.3, 2
_LINK_GB_PER_S = 0.1
_STRAGGLERS = 1 / 16
_LEAST_WORK_S = 0.01
# Of log time. An estimate errs on a whole job, and again on each of its stages.
_JOB_ERROR, _STAGE_ERROR = 0.15, 0.15


@dataclass(frozen=True)
class Workload:
    """Jobs drawn from these specs together; or a log's, whose seed draws only estimates' errors."""

    name: str
    specs: tuple[Spec, ...]
    profiles: Mapping[str, Profile] = field(default_factory=dict)
    log: DrawnJobs | None = None
    log_shuffle_gb: tuple[float, ...] | None = None

    def jobs(self, seed: int) -> list[StagedJob]:
        random = np.random.default_rng([seed, zlib.crc32(self.name.encode())])
        jobs: list[StagedJob] = []
        for spec in self.specs:
            sample = self.log or spec.sample(random)
            if len(jobs) + len(sample.submit_s) > MAX_JOBS:
                raise InputError(f"A run takes at most {MAX_JOBS:,} jobs. Lower --hours.")
            jobs += self._shaped(sample, spec.shape, random)
        if not jobs:
            raise InputError(NO_JOBS)
        jobs.sort(key=lambda job: job.submit_s)
        return [replace(job, job_id=str(number)) for number, job in enumerate(jobs, 1)]

    def _shaped(
        self, sample: DrawnJobs, shape: Shape, random: np.random.Generator
    ) -> Iterator[StagedJob]:
        counts = shape.stages.at(random.uniform(size=len(sample.size))).round().clip(1, 200)
        rows = zip(
            *(c.tolist() for c in (sample.submit_s, sample.workers, sample.duration_s, counts)),
            strict=True,
        )
        for row, (submit_s, width, duration_s, count) in enumerate(rows):
            duration_s, resize_s = max(duration_s, _LEAST_WORK_S), 0.0
            if shape.profiles:
                profile = self.profiles[shape.profiles[random.integers(len(shape.profiles))]]
                stages: list[Stage] = [_training(profile, width, duration_s)]
                shuffle_gb, resize_s = 0.0, restart_delay_of(profile, None)
            else:
                widths = _widths(shape, width, int(count))
                times_s = (duration_s * random.dirichlet([4.0] * len(widths))).tolist()
                worker_hours = float(np.dot(widths, times_s)) / 3600
                shuffle_gb = shape.shuffle_gb_per_worker_hour * worker_hours
                if self.log_shuffle_gb:
                    shuffle_gb = self.log_shuffle_gb[row]
                stages = list(_tasks(shape, widths, times_s, shuffle_gb / worker_hours))
            errors = random.normal(0, _JOB_ERROR) + random.normal(0, _STAGE_ERROR, len(stages))
            yield StagedJob(
                "",
                submit_s,
                stages,
                np.exp(errors).tolist(),
                shape.deadline_factor,
                shuffle_gb,
                resize_s,
            )


def _widths(shape: Shape, widest: int, count: int) -> list[int]:
    shares = {
        "level": np.ones(count),
        "narrowing": 0.5 ** np.arange(count),
        "frontier": np.sin(np.pi * (np.arange(count) + 0.5) / count) ** 2,
    }[shape.widths]
    return [math.ceil(widest * share) for share in (shares / shares.max()).tolist()]


def _tasks(
    shape: Shape, widths: list[int], times_s: list[float], gb_per_worker_hour: float
) -> Iterator[Tasks]:
    """Stragglers are a stage of their own, so that demand falls while they run."""
    for width, time_s in zip(widths, times_s, strict=True):
        shuffle_s = gb_per_worker_hour * width * time_s / 3600 / _LINK_GB_PER_S
        yield Tasks(width, width * time_s * (1 - shape.skew), shuffle_s, shape.barrier_s)
        if shape.skew:
            few = math.ceil(width * _STRAGGLERS)
            yield Tasks(few, few * time_s * shape.skew)


def _training(profile: Profile, width: int, duration_s: float) -> Epochs:
    """At the batch that fills the workers it asks for. It leaves idle any that would slow it."""
    counts = np.arange(1, width + 1)
    batch = width * profile.local_range[1]
    rates = np.maximum.accumulate(
        profile.throughput(counts, fewest_nodes(counts, GPUS_PER_NODE), batch)
    )
    return Epochs(tuple(rates[: rates.argmax() + 1].tolist()), duration_s * float(rates[-1]))


def workload_named(name: str, changes: Mapping[str, Any] | None = None) -> Workload:
    """A class, or with `-shifted` its variant. `changes` are as a TOML file's."""
    kind = name.removesuffix(SHIFTED)
    require_known("--classes", kind, CLASSES + GROUNDED)
    if kind in GROUNDED and kind != name:
        raise InputError(f"{kind} is fitted to a log, and has no --shifted variant.")
    specs = []
    for part in CLASSES[:-1] if kind == "mixed" else [kind]:
        content = tomllib.loads(
            Path(__file__).with_name("classes").joinpath(f"{part}.toml").read_text()
        )
        shift = content.pop("shifted", {})
        spec = Spec().changed(content).changed(shift if name != kind else {})
        if kind == "mixed":
            rate = _MIXED_SHARE * spec.arrivals.jobs_per_hour
            spec = spec.changed({"hours": _MIXED_HOURS, "arrivals": {"jobs_per_hour": rate}})
        specs.append(spec.changed(changes or {}))
    return Workload(name, tuple(specs), _profiles_of(specs, ProfileStore(Path(__file__).parent)))


def named(workloads: Sequence[str | Workload]) -> dict[str, Workload]:
    each = (workload_named(one) if isinstance(one, str) else one for one in workloads)
    return {workload.name: workload for workload in each}


def workload_of(
    source: Spec | Trace,
    name: str,
    *,
    hours: float | None = None,
    profiles: ProfileStore | None = None,
) -> Workload:
    """Of a spec; or of a log's first `hours`, each job being one stage that scales perfectly."""
    if isinstance(source, Spec):
        return Workload(name, (source,), _profiles_of([source], profiles or ProfileStore()))
    rows = source.timed_rows()
    if not len(rows):
        raise InputError(f"{source.source}: no job has both workers and a duration. Add them.")
    submit_s = source.submit_time[rows] - source.submit_time[rows[0]]
    rows = rows[submit_s <= (hours or math.inf) * 3600]
    workers, shuffled = source.gpus[rows], source.shuffle_bytes
    sample = DrawnJobs(submit_s[: len(rows)], workers.astype(float), workers, source.duration[rows])
    shuffle_gb = None if shuffled is None else tuple((shuffled[rows] / 1e9).tolist())
    return Workload(name, (Spec(),), log=sample, log_shuffle_gb=shuffle_gb)


def _profiles_of(specs: list[Spec], store: ProfileStore) -> dict[str, Profile]:
    return {name: store.load(name) for spec in specs for name in spec.shape.profiles}
