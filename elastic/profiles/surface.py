"""The equations with their corrections, as a function of one vector of unknowns.

A correction is a piecewise-linear curve added to log compute or log network time. Its unknowns
are the rises between its knots, scaled so that equal priors on them make it a Brownian motion.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from elastic.common.tables import Bools, Floats
from elastic.profiles import equations
from elastic.profiles.equations import Coefficients, Layout

COEFFICIENTS = len(Coefficients._fields)
_NUDGE = 1e-6


class Axis(NamedTuple):
    """What a correction runs along, and the rows that it applies to."""

    values: Floats
    applies: Bools


def axes(at: Layout) -> dict[str, Axis]:
    """The corrections by name. The first word says which of the two times is corrected."""
    everywhere, across = at.gpus > 0, at.nodes > 1
    return {
        "compute_by_batch": Axis(at.local_batch, everywhere),
        "compute_by_per_node": Axis(at.per_node, everywhere),
        "network_by_batch": Axis(at.local_batch, at.gpus > 1),
        "network_inside_by_gpus": Axis(at.gpus, (at.gpus > 1) & ~across),
        "network_across_by_gpus": Axis(at.gpus, across),
        "network_across_by_nodes": Axis(at.nodes, across),
        "network_across_by_per_node": Axis(at.per_node, across),
    }


class Linearised(NamedTuple):
    """A log time at each row, with its derivatives."""

    value: Floats
    by_unknown: Floats
    by_log_compute: Floats
    by_log_network: Floats


class Surface:
    """Step and compute time at fixed configurations."""

    def __init__(
        self, at: Layout, knots: Mapping[str, Sequence[float]], reference_batch: float
    ) -> None:
        self._at, self._reference_batch = at, reference_batch
        along = axes(at)
        ramps = [
            _ramps(along[name], np.log(points)) for name, points in knots.items() if len(points) > 1
        ]
        self._basis = np.hstack([np.empty((len(at.gpus), 0)), *ramps])
        self._on_network = np.array(
            [name.startswith("network") for name, points in knots.items() for _ in points[1:]],
            dtype=bool,
        )

    def times_s(self, unknowns: Floats) -> tuple[Floats, Floats]:
        """Step time and compute time."""
        return self._times_s(unknowns[:COEFFICIENTS], *self._corrections(unknowns))

    def network_s(self, unknowns: Floats) -> Floats:
        """All of the communication's time, hidden or not."""
        c = equations.to_coefficients(unknowns[:COEFFICIENTS])
        time_s: Floats = equations.network_s(c, self._at) * np.exp(self._corrections(unknowns)[1])
        return time_s

    def linearise(self, unknowns: Floats) -> tuple[Linearised, Linearised]:
        """Log step time and log compute time, differentiated in one broadcast evaluation."""
        base = np.r_[unknowns[:COEFFICIENTS], 0.0, 0.0]
        nudged = (base[:, None] + _NUDGE * np.eye(len(base), len(base) + 1, k=1))[:, :, None]
        on_compute, on_network = self._corrections(unknowns)
        step, compute = self._times_s(nudged[:-2], on_compute + nudged[-2], on_network + nudged[-1])
        return self._differences(np.log(step)), self._differences(np.log(compute))

    def _differences(self, logs: Floats) -> Linearised:
        slopes = ((logs[1:] - logs[0]) / _NUDGE).T
        by_rise = self._basis * np.where(self._on_network, slopes[:, -1:], slopes[:, -2:-1])
        by_unknown = np.hstack([slopes[:, :-2], by_rise])
        return Linearised(logs[0], by_unknown, slopes[:, -2], slopes[:, -1])

    def _corrections(self, unknowns: Floats) -> tuple[Floats, Floats]:
        rises = unknowns[COEFFICIENTS:]
        return self._basis @ (rises * ~self._on_network), self._basis @ (rises * self._on_network)

    def _times_s(
        self, free: Floats, on_compute: Floats, on_network: Floats
    ) -> tuple[Floats, Floats]:
        c = equations.to_coefficients(free)
        compute = equations.compute_s(c, self._at, self._reference_batch) * np.exp(on_compute)
        network = equations.network_s(c, self._at) * np.exp(on_network)
        return equations.step_s(c, compute, network), compute


def _ramps(axis: Axis, log_knots: Floats) -> Floats:
    """A column for each gap between knots, rising across it and level on both sides."""
    gaps = np.diff(log_knots)
    climbed = np.clip((np.log(axis.values)[:, None] - log_knots[:-1]) / gaps, 0, 1)
    ramps: Floats = (climbed - 0.5) * np.sqrt(gaps) * axis.applies[:, None]
    return ramps
