"""A workload by its parameters. `elastic generate` and `elastic bench` both draw from one."""

import math
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, ValidationError

from elastic.common.errors import InputError, require_seed
from elastic.common.files import StrPath, atomic_writer, open_text
from elastic.common.records import first_error
from elastic.common.tables import Floats, Ints
from elastic.traces.arrivals import ArrivalPattern, levels_by_rank
from elastic.traces.distributions import Constant, Distribution, LogNormal, Part
from elastic.traces.formats.swim import work_of
from elastic.traces.reader import trace_from_columns
from elastic.traces.trace import Trace

MAX_JOBS = 2_000_000
NO_JOBS = "No job arrives in that time. Raise --hours or --jobs-per-hour."


class Shape(Part):
    """What a job is like inside. Only `elastic bench` uses it."""

    stages: Distribution = Constant(value=1)
    widths: Literal["level", "narrowing", "frontier"] = "level"
    """Of the stages: all alike, each half the last, or rising and falling as a graph's frontier."""
    skew: float = Field(default=0.0, ge=0, lt=1)
    """The share of a stage's time at full width that it spends on a few straggling tasks."""
    shuffle_gb_per_worker_hour: NonNegativeFloat = 0.0
    barrier_s: NonNegativeFloat = 0.0
    profiles: tuple[str, ...] = ()
    """If any, each job is training that scales like one of these, and has no stages."""
    deadline_factor: PositiveFloat = 2.0
    """A deadline is so many times the job's run time alone on all the workers that it asks for."""


class DrawnJobs(NamedTuple):
    submit_s: Floats
    size: Floats
    workers: Ints
    duration_s: Floats


class Spec(Part):
    hours: PositiveFloat = 2.0
    arrivals: ArrivalPattern = ArrivalPattern()
    size: Distribution = LogNormal(median=4, sigma=1, max=64)
    size_unit: Literal["workers", "bytes"] = "workers"
    """A job given in bytes is assumed to get workers and a duration as SWIM's do."""
    duration: Distribution = LogNormal(median=600, sigma=1)
    correlation: float = Field(default=0.0, ge=-1, le=1)
    """Between the normal scores of size and of duration."""
    shape: Shape = Shape()

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """From a TOML file."""
        with open_text(Path(path)) as stream:
            try:
                return cls().changed(tomllib.loads(stream.read()), str(path))
            except tomllib.TOMLDecodeError as error:
                raise InputError(f"{path}: not TOML ({error}). Correct it.") from None

    def save(self, path: StrPath) -> None:
        import tomli_w

        content = self.model_dump(mode="json", exclude_none=True)
        with atomic_writer(Path(path)) as stream:
            stream.write(tomli_w.dumps(content))

    def changed(self, changes: Mapping[str, Any], source: str = "the options") -> Self:
        """With these keys of the TOML file replaced. None changes nothing."""
        content = self.model_dump(exclude_none=True)
        for key, value in changes.items():
            if key in ("arrivals", "shape") and isinstance(value, Mapping):
                content[key] |= {name: part for name, part in value.items() if part is not None}
            elif value is not None:
                content[key] = value
        try:
            return self.model_validate(content)
        except ValidationError as error:
            key, problem = first_error(error)
            raise InputError(f"{source}, {key}: {problem}. See docs/workloads.md.") from None

    def sample(self, random: np.random.Generator) -> DrawnJobs:
        """Sizes and durations are stratified, so that a short workload is typical of its kind."""
        peak = self.arrivals.peak if self.arrivals.pattern == "bursty" else 1
        bursts = self.hours * 3600 / self.arrivals.burst_s * (peak > 1)
        if max(self.hours * self.arrivals.jobs_per_hour * max(1, peak / 10), bursts) > MAX_JOBS:
            raise InputError(f"That is over the limit of {MAX_JOBS:,} jobs. Lower --hours.")
        submit_s = self.arrivals.times_s(self.hours * 3600, random)
        first, second = random.normal(size=(2, len(submit_s)))
        second = self.correlation * first + math.sqrt(1 - self.correlation**2) * second
        size = self.size.at(levels_by_rank(first, random))
        if self.size_unit == "bytes":
            return DrawnJobs(submit_s, size, *work_of(size))
        workers = np.clip(size.round(), 1, 10**9).astype(np.int64)
        duration_s = self.duration.at(levels_by_rank(second, random))
        return DrawnJobs(submit_s, workers.astype(float), workers, duration_s)

    def trace(self, seed: int = 0) -> Trace:
        require_seed(seed)
        sample = self.sample(np.random.default_rng(seed))
        if not len(sample.submit_s):
            raise InputError(NO_JOBS)
        return trace_from_columns(
            submit_time=sample.submit_s.round(3),
            duration=sample.duration_s.round(3),
            gpus=sample.workers,
        )
