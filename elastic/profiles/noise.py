"""Statistical efficiency, from the gradient noise scale (McCandlish et al., 2018)."""

from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, NonNegativeFloat, model_validator

from elastic.common.tables import Floats
from elastic.profiles.documents import Record, is_increasing
from elastic.profiles.measurements import Count


class NoiseScale(Record):
    """The noise scale by global batch, at one stage of training."""

    batches: tuple[Count, ...] = Field(min_length=1)
    scales: tuple[NonNegativeFloat, ...]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.scales) != len(self.batches) or not is_increasing(self.batches):
            raise ValueError("batches must increase, with one scale each")
        return self

    def efficiency(self, batch: ArrayLike, base_batch: int) -> Floats:
        """What a sample at this batch is worth, in samples at the base batch."""
        batches = np.asarray(batch, dtype=float)
        scale = np.interp(batches, self.batches, self.scales)
        worth: Floats = (scale + base_batch) / (scale + batches)
        return worth


class NoiseTable(Record):
    """The noise scale through a whole training run, which is divided into phases."""

    ends: tuple[float, ...] = Field(min_length=1)
    """The share of the job's work done when each phase ends; the last is 1."""
    phases: tuple[NoiseScale, ...]

    @model_validator(mode="after")
    def _check(self) -> Self:
        ends = self.ends
        if len(ends) != len(self.phases) or not is_increasing((0, *ends)) or ends[-1] != 1:
            raise ValueError("ends must increase to 1, with one phase each")
        return self

    @cached_property
    def base_batch(self) -> int:
        """The smallest batch in the table. A job's work is counted in samples at this batch."""
        return min(phase.batches[0] for phase in self.phases)

    @cached_property
    def max_batch(self) -> int:
        return max(phase.batches[-1] for phase in self.phases)

    def phase_costs(self, batch: ArrayLike) -> Floats:
        """Samples that each phase takes at this batch, for each sample of the job's work.

        Phases run along the first axis. Their sum is 1 at the base batch.
        """
        shares = zip(np.diff((0, *self.ends)), self.phases, strict=True)
        return np.array([share / one.efficiency(batch, self.base_batch) for share, one in shares])
