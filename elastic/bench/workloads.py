"""The benchmark's workloads, and drawing their jobs from parameters or from a real log."""

import math
import tomllib
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from elastic.bench.stages import Stage, StagedJob, TaskStage, TrainingStage
from elastic.common.defaults import GPUS_PER_NODE
from elastic.common.errors import InputError, require_known
from elastic.profiles import Profile, ProfileStore
from elastic.profiles.batching import fewest_nodes
from elastic.sched.sim.workload import restart_delay_of
from elastic.traces import Spec, Trace
from elastic.traces.spec import NO_JOBS, DrawnJobs, Shape

CLASSES = ("etl", "queries", "training", "graph", "streaming", "mixed")
"""The made-up classes of workload. The last is a mix of the others."""
FITTED_CLASSES = ("swim", "alibaba", "itp")
"""The classes that are fitted to public logs. They have no shifted variants."""
SHIFTED = "-shifted"
"""The suffix of a class's variant, which no tuning or training sees."""
FIRST_TRAINING_SEED = 1_000_000
"""Tuning and training use seeds from here up, and the benchmark those below."""

_FOLDER = Path(__file__).parent
_MAX_JOBS = 20_000
_MIXED_RATE_SHARE, _MIXED_HOURS = 0.3, 2
_LINK_GB_PER_S = 0.1
_STRAGGLER_SHARE = 1 / 16  # of a stage's workers, which can share its skewed work
_MIN_DURATION_S = 0.01
# An estimate's log errs by this deviation on a whole job, and again on each of its stages.
_ERROR_SIGMA = 0.15


@dataclass(frozen=True)
class Workload:
    """A source of jobs for the benchmark. `workload_named` and `workload_of` make one."""

    name: str
    specs: tuple[Spec, ...]
    """The jobs of all of these arrive together."""
    profiles: Mapping[str, Profile] = field(default_factory=dict)
    log: DrawnJobs | None = None
    """A real log's jobs, which take the place of drawn ones."""
    log_shuffle_gb: tuple[float, ...] | None = None

    def jobs(self, seed: int) -> list[StagedJob]:
        """Draw one run's jobs, in order of submission, for an `Episode`.

        Args:
            seed: Fixes the draw. For a log, it varies only the errors of the estimates.

        Raises:
            InputError: No job arrives, or too many do.
        """
        random = np.random.default_rng([seed, zlib.crc32(self.name.encode())])
        jobs: list[StagedJob] = []
        for spec in self.specs:
            sample = self.log or spec.sample(random)
            if len(jobs) + len(sample.submit_s) > _MAX_JOBS:
                raise InputError(f"A run takes at most {_MAX_JOBS:,} jobs. Lower --hours.")
            jobs += self._with_stages(sample, spec.shape, random)
        if not jobs:
            raise InputError(NO_JOBS)
        jobs.sort(key=lambda job: job.submit_s)
        return [replace(job, job_id=str(number)) for number, job in enumerate(jobs, 1)]

    def _with_stages(
        self, sample: DrawnJobs, shape: Shape, random: np.random.Generator
    ) -> Iterator[StagedJob]:
        """Divide each sampled job into stages, and draw the errors of their estimates."""
        stage_counts = shape.stages.at(random.uniform(size=len(sample.size))).round().clip(1, 200)
        for row, submit_s in enumerate(sample.submit_s.tolist()):
            width = int(sample.workers[row])
            duration_s = max(float(sample.duration_s[row]), _MIN_DURATION_S)
            if shape.profiles:
                profile = self.profiles[shape.profiles[random.integers(len(shape.profiles))]]
                stages: list[Stage] = [_training_stage(profile, width, duration_s)]
                shuffle_gb, resize_s = 0.0, restart_delay_of(profile, None)
            else:
                widths = _stage_widths(shape, width, int(stage_counts[row]))
                times_s = (duration_s * random.dirichlet([4.0] * len(widths))).tolist()
                worker_hours = float(np.dot(widths, times_s)) / 3600
                shuffle_gb, resize_s = shape.shuffle_gb_per_worker_hour * worker_hours, 0.0
                if self.log_shuffle_gb:
                    shuffle_gb = self.log_shuffle_gb[row]
                stages = list(_task_stages(shape, widths, times_s, shuffle_gb / worker_hours))
            job_error = random.normal(0, _ERROR_SIGMA)
            errors = np.exp(job_error + random.normal(0, _ERROR_SIGMA, len(stages))).tolist()
            yield StagedJob(
                "", submit_s, stages, errors, shape.deadline_factor, shuffle_gb, resize_s
            )


def _stage_widths(shape: Shape, widest: int, count: int) -> list[int]:
    shares = {
        "level": np.ones(count),
        "narrowing": 0.5 ** np.arange(count),
        "frontier": np.sin(np.pi * (np.arange(count) + 0.5) / count) ** 2,
    }[shape.widths]
    return [math.ceil(widest * share) for share in (shares / shares.max()).tolist()]


def _task_stages(
    shape: Shape, widths: list[int], times_s: list[float], gb_per_worker_hour: float
) -> Iterator[TaskStage]:
    """A stage for each width. Its stragglers form another, so that demand falls while they run."""
    for width, time_s in zip(widths, times_s, strict=True):
        shuffle_s = gb_per_worker_hour * width * time_s / 3600 / _LINK_GB_PER_S
        yield TaskStage(width, width * time_s * (1 - shape.skew), shuffle_s, shape.barrier_s)
        if shape.skew:
            stragglers = math.ceil(width * _STRAGGLER_SHARE)
            yield TaskStage(stragglers, stragglers * time_s * shape.skew)


def _training_stage(profile: Profile, width: int, duration_s: float) -> TrainingStage:
    """Training at the batch that fills `width` workers. Any that would slow it are left idle."""
    counts = np.arange(1, width + 1)
    batch = width * profile.local_range[1]
    throughputs = profile.throughput(counts, fewest_nodes(counts, GPUS_PER_NODE), batch)
    useful = np.maximum.accumulate(throughputs)[: throughputs.argmax() + 1].tolist()
    return TrainingStage(tuple(useful), duration_s * useful[-1])


def workload_named(name: str, changes: Mapping[str, Any] | None = None) -> Workload:
    """Load one of the bundled classes of workload.

    Args:
        name: A class, such as `etl`, or its variant, such as `etl-shifted`.
        changes: Parameters to replace, nested as in a spec's TOML file, such as `{"hours": 2}`.

    Raises:
        InputError: There is no such class, or a change is invalid.
    """
    base = name.removesuffix(SHIFTED)
    require_known("--classes", base, CLASSES + FITTED_CLASSES)
    if base in FITTED_CLASSES and name != base:
        raise InputError(f"{base} is fitted to a log, and has no --shifted variant.")
    parts = CLASSES[:-1] if base == "mixed" else (base,)
    specs = []
    for part in parts:
        content = tomllib.loads((_FOLDER / "classes" / f"{part}.toml").read_text())
        shift = content.pop("shifted", {})
        spec = Spec().changed(content).changed(shift if name != base else {})
        if base == "mixed":
            rate = _MIXED_RATE_SHARE * spec.arrivals.jobs_per_hour
            spec = spec.changed({"hours": _MIXED_HOURS, "arrivals": {"jobs_per_hour": rate}})
        specs.append(spec.changed(changes or {}))
    # This folder holds no profiles, so none of the user's can stand in for a bundled one.
    return Workload(name, tuple(specs), _load_profiles(specs, ProfileStore(_FOLDER)))


def workloads_by_name(workloads: Sequence[str | Workload]) -> dict[str, Workload]:
    """Key workloads by their names, and load those that are given as the name of a class."""
    loaded = [workload_named(one) if isinstance(one, str) else one for one in workloads]
    return {workload.name: workload for workload in loaded}


def workload_of(
    source: Spec | Trace,
    name: str,
    *,
    hours: float | None = None,
    profiles: ProfileStore | None = None,
) -> Workload:
    """Make a workload from your own parameters or log.

    Args:
        source: A spec to draw jobs from; or a log, each of whose jobs becomes one stage that
            scales perfectly.
        name: What the leaderboard and a tuning call the workload.
        hours: How much of the start of a log to take. By default, all of it.
        profiles: Where to find the profiles that a spec names.

    Raises:
        InputError: The log has no job with both workers and a duration.
    """
    if isinstance(source, Spec):
        return Workload(name, (source,), _load_profiles([source], profiles or ProfileStore()))
    rows = source.timed_rows()
    if not len(rows):
        raise InputError(f"{source.source}: no job has both workers and a duration. Add them.")
    submit_s = source.submit_time[rows] - source.submit_time[rows[0]]
    rows = rows[submit_s <= (hours or math.inf) * 3600]
    workers, shuffle_bytes = source.gpus[rows], source.shuffle_bytes
    log = DrawnJobs(submit_s[: len(rows)], workers.astype(float), workers, source.duration[rows])
    shuffle_gb = None if shuffle_bytes is None else tuple((shuffle_bytes[rows] / 1e9).tolist())
    return Workload(name, (Spec(),), log=log, log_shuffle_gb=shuffle_gb)


def _load_profiles(specs: list[Spec], store: ProfileStore) -> dict[str, Profile]:
    return {name: store.load(name) for spec in specs for name in spec.shape.profiles}
