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
from elastic.traces.arrivals import ArrivalPattern
from elastic.traces.distributions import (
    Constant,
    Distribution,
    LogNormal,
    SpecModel,
    stratified_levels,
)
from elastic.traces.formats.swim import assumed_work
from elastic.traces.reader import trace_from_columns
from elastic.traces.trace import Trace

MAX_JOBS = 2_000_000
NO_JOBS = "No job arrives in that time. Raise --hours or --jobs-per-hour."


class Shape(SpecModel):
    """How a job's work is divided into stages. Only `elastic bench` uses it."""

    stages: Distribution = Constant(value=1)
    widths: Literal["level", "narrowing", "frontier"] = "level"
    """The stages' workers: all alike, each half the last, or rising and then falling."""
    skew: float = Field(default=0.0, ge=0, lt=1)
    """The share of a stage's time at full width that it spends on a few straggling tasks."""
    shuffle_gb_per_worker_hour: NonNegativeFloat = 0.0
    barrier_s: NonNegativeFloat = 0.0
    profiles: tuple[str, ...] = ()
    """If any are named, each job is training that scales like one of them, and has no stages."""
    deadline_factor: PositiveFloat = 2.0
    """A deadline is so many times the job's run time alone on all the workers that it asks for."""


class DrawnJobs(NamedTuple):
    """Jobs drawn from a `Spec`, in order of arrival. A `size` is in the spec's `size_unit`."""

    submit_s: Floats
    size: Floats
    workers: Ints
    duration_s: Floats


class Spec(SpecModel):
    """The parameters of a generated workload, as docs/workloads.md gives them.

    Attributes:
        hours: How long jobs keep arriving.
        arrivals: The rate and the pattern of the arrivals.
        size: The distribution of a job's size.
        size_unit: What a size counts. From `bytes`, workers and a duration are assumed as for SWIM.
        duration: The distribution of a job's seconds on the workers that it asks for.
        correlation: The correlation between the normal scores of size and of duration.
        shape: A job's stages, which only `elastic bench` uses.
    """

    hours: PositiveFloat = 2.0
    arrivals: ArrivalPattern = ArrivalPattern()
    size: Distribution = LogNormal(median=4, sigma=1, max=64)
    size_unit: Literal["workers", "bytes"] = "workers"
    duration: Distribution = LogNormal(median=600, sigma=1)
    correlation: float = Field(default=0.0, ge=-1, le=1)
    shape: Shape = Shape()

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read the parameters from a TOML file. A key that it lacks keeps its default.

        Raises:
            InputError: The file is not TOML, or has a key or a value that is wrong.
        """
        with open_text(Path(path)) as stream:
            try:
                return cls().changed(tomllib.loads(stream.read()), str(path))
            except tomllib.TOMLDecodeError as error:
                raise InputError(f"{path}: not TOML ({error}). Correct it.") from None

    def save(self, path: StrPath) -> None:
        """Write the parameters to a TOML file, which `load` reads back."""
        import tomli_w

        content = self.model_dump(mode="json", exclude_none=True)
        with atomic_writer(Path(path)) as stream:
            stream.write(tomli_w.dumps(content))

    def changed(self, changes: Mapping[str, Any], source: str = "the options") -> Self:
        """A copy with some parameters replaced.

        Args:
            changes: New values, under the keys of the TOML file. A value of None changes nothing.
                Of `arrivals` and `shape`, only the keys that are given change.
            source: What an error calls the origin of the changes.

        Raises:
            InputError: A key or a value is wrong.
        """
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
        """Draw jobs. Sizes and durations are stratified, so that even a few are typical."""
        arrivals, span_s = self.arrivals, self.hours * 3600
        draws = self.hours * arrivals.jobs_per_hour
        if arrivals.pattern == "bursty" and arrivals.peak > 1:  # high or brief bursts take more
            draws = max(draws, draws * (arrivals.peak / 10), span_s / arrivals.burst_s)
        if draws > MAX_JOBS:
            raise InputError(f"That is over the limit of {MAX_JOBS:,} jobs. Lower --hours.")
        submit_s = arrivals.times_s(span_s, random)
        size_scores, noise = random.normal(size=(2, len(submit_s)))
        time_scores = self.correlation * size_scores + math.sqrt(1 - self.correlation**2) * noise
        size = self.size.at(stratified_levels(size_scores, random))
        if self.size_unit == "bytes":
            return DrawnJobs(submit_s, size, *assumed_work(size))
        workers = np.clip(size.round(), 1, 10**9).astype(np.int64)
        duration_s = self.duration.at(stratified_levels(time_scores, random))
        return DrawnJobs(submit_s, workers.astype(float), workers, duration_s)

    def trace(self, seed: int = 0) -> Trace:
        """Draw a trace from the parameters. The same `seed` gives the same trace.

        Raises:
            InputError: The parameters give no job, or too many.
        """
        require_seed(seed)
        jobs = self.sample(np.random.default_rng(seed))
        if not len(jobs.submit_s):
            raise InputError(NO_JOBS)
        submit_s, duration_s = jobs.submit_s.round(3), jobs.duration_s.round(3)
        return trace_from_columns(submit_time=submit_s, duration=duration_s, gpus=jobs.workers)
