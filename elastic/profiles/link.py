"""The all-reduce time that a profile assumes where the model itself was not measured."""

from typing import Self

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from elastic.profiles.documents import Record
from elastic.profiles.equations import Layout, ring_factor
from elastic.tables import Floats


class Link(Record):
    """time = latency_s * log2(gpus) + 2 (gpus - 1) / gpus * bytes / bus bandwidth."""

    source: str
    latency_s: NonNegativeFloat
    gpus_per_node: tuple[PositiveFloat, ...] = Field(min_length=1)
    busbw_gb_per_s: tuple[PositiveFloat, ...]
    """One for each of `gpus_per_node`: more GPUs a node may bring more network cards."""
    doubt: float = Field(ge=1)
    """The factor by which the time may be wrong, either way."""
    left_out_error: float | None = None
    """With several sets of timings: the mean error on each, when built from the others."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if list(self.gpus_per_node) != sorted(set(self.gpus_per_node)):
            raise ValueError("gpus_per_node must increase")
        if len(self.gpus_per_node) != len(self.busbw_gb_per_s):
            raise ValueError("there must be one bandwidth for each of gpus_per_node")
        return self

    def all_reduce_s(self, size_bytes: float, at: Layout) -> Floats:
        transfer_s = ring_factor(at.gpus) * size_bytes / (1e9 * self._busbw(at.per_node))
        time_s: Floats = self.latency_s * np.log2(at.gpus) + transfer_s
        return time_s

    def doubt_at(self, at: Layout) -> Floats:
        """More doubt outside the table: across nodes, bandwidth may follow the GPUs a node."""
        known = np.clip(at.per_node, self.gpus_per_node[0], self.gpus_per_node[-1])
        distance = np.abs(np.log(at.per_node / known))
        doubt: Floats = self.doubt * np.exp(np.where(at.nodes > 1, distance, distance / 2))
        return doubt

    def _busbw(self, per_node: Floats) -> Floats:
        """Log-log interpolation. Outside the table the end's trend goes on, at most linearly."""
        x = np.log(per_node)
        known_x, known_y = np.log([self.gpus_per_node, self.busbw_gb_per_s])
        y = np.interp(x, known_x, known_y)
        if len(known_x) > 1:
            slopes = np.clip(np.diff(known_y) / np.diff(known_x), -1, 1)
            y += slopes[0] * np.minimum(x - known_x[0], 0)
            y += slopes[-1] * np.maximum(x - known_x[-1], 0)
        busbw: Floats = np.exp(y)
        return busbw
