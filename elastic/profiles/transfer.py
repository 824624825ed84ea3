"""What a profile takes from the same workload on another GPU type."""

from itertools import pairwise
from typing import Self

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, model_validator

from elastic.common.tables import Bools, Floats
from elastic.profiles.documents import Record
from elastic.profiles.equations import Layout, overlapped_s
from elastic.profiles.measurements import Count

# The middle of the fit's priors: one GPU cannot show how much of an all-reduce is hidden.
_GAMMA, _BACKWARD_SHARE, _HIDEABLE_SHARE = 2.35, 0.73, 0.73
_WAIT_DOUBT = 3.0  # as a factor: the waits depend on the host and its storage too
_COMPUTE_DOUBT = 1.15  # a GPU among others does not run quite as it does alone


def usual_step_s(compute_s: Floats, network_s: Floats) -> Floats:
    return overlapped_s(compute_s, network_s, _GAMMA, _BACKWARD_SHARE, _HIDEABLE_SHARE)


class Transfer(Record):
    """step = overlap(this type's compute + the workload's waits, this type's all-reduce)."""

    like: str
    max_gpus_on_one_node: NonNegativeInt
    max_gpus_across_nodes: NonNegativeInt
    """As far as the profiles behind it were measured. 0 where the link is only a guess."""
    gpus: tuple[Count, ...] = Field(min_length=1)
    local_batches: tuple[Count, ...] = Field(min_length=1)
    waits_s: tuple[tuple[NonNegativeFloat, ...], ...]
    """For slower workers and shared loaders: a row for each of `gpus`, by `local_batches`."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if any(a >= b for axis in (self.gpus, self.local_batches) for a, b in pairwise(axis)):
            raise ValueError("gpus and local_batches must increase")
        if [len(row) for row in self.waits_s] != [len(self.local_batches)] * len(self.gpus):
            raise ValueError("waits_s must have a row for each of gpus, by local_batches")
        return self

    @property
    def max_gpus(self) -> int:
        return max(self.max_gpus_on_one_node, self.max_gpus_across_nodes)

    def reaches(self, at: Layout) -> Bools:
        most = np.where(at.nodes == 1, self.max_gpus_on_one_node, self.max_gpus_across_nodes)
        return at.gpus <= most

    def wait_s(self, at: Layout) -> Floats:
        """Level beyond the table."""
        by_gpus = _weights(at.gpus, self.gpus)
        by_batch = _weights(at.local_batch, self.local_batches)
        time_s: Floats = np.einsum("gi,gb,bi->i", by_gpus, np.array(self.waits_s), by_batch)
        return time_s

    def step_s(self, at: Layout, fitted_at: Layout, fitted_s: Floats, network_s: Floats) -> Floats:
        """From `fitted_s`, the step at the part of each layout that this type was timed on."""
        return usual_step_s(fitted_s + self._more_wait_s(at, fitted_at), network_s)

    def log_doubts(
        self, at: Layout, fitted_at: Layout, fitted_s: Floats, network_s: Floats, doubt: Floats
    ) -> Floats:
        """Two rows: how far below and above its step the 90% interval ends, as logarithms.

        `doubt` is the factor by which the network may be wrong. The causes add as squares.
        """
        wait_s = self._more_wait_s(at, fitted_at)
        step_s = usual_step_s(fitted_s + wait_s, network_s)
        # All that looked like a wait may have been the old type's network.
        quick_s = [
            usual_step_s(fitted_s / _COMPUTE_DOUBT + wait_s, network_s),
            usual_step_s(fitted_s, network_s / doubt),
        ]
        slow_s = [
            usual_step_s(fitted_s * _COMPUTE_DOUBT + wait_s, network_s),
            usual_step_s(fitted_s + wait_s * _WAIT_DOUBT, network_s),
            usual_step_s(fitted_s + wait_s, network_s * doubt),
        ]
        return np.array(
            [np.linalg.norm(np.log(ends / step_s), axis=0) for ends in (quick_s, slow_s)]
        )

    def _more_wait_s(self, at: Layout, fitted_at: Layout) -> Floats:
        return np.maximum(self.wait_s(at) - self.wait_s(fitted_at), 0)


def _weights(values: Floats, knots: tuple[int, ...]) -> Floats:
    """Of each knot, in interpolating along the logarithm."""
    return np.array([np.interp(np.log(values), np.log(knots), one) for one in np.eye(len(knots))])
