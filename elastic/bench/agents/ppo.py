"""The learned agent: the features that it sees, its choices of size, and its file of weights."""

import json
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from elastic.bench.agents import v1
from elastic.bench.interface import Action, Agent, Observation
from elastic.common.errors import InputError
from elastic.common.files import atomic_writer, open_text
from elastic.common.tables import Floats

Features: TypeAlias = NDArray[np.float32]
Layers: TypeAlias = Sequence[tuple[Floats, Floats]]
"""Each layer's weights and biases."""

BUNDLED = Path(__file__).with_name("ppo.json")
FORMAT_VERSION = 2
MAX_FEATURE = 5.0

# Most choices set the size to a multiple of what deadlines need, plus a share of recent demand.
# Two more hold the size, and give back the idle workers.
_SIZES = list(product((0.7, 0.85, 1.0, 1.2, 1.5), (0.0, 0.1, 0.25, 0.45, 0.7)))
_HOLD, _RELEASE_IDLE = len(_SIZES), len(_SIZES) + 1
_SAFETY_FACTOR = 1.25


def _features_of(seen: Observation) -> list[float]:
    """The 16 features. Counts are shares of one scale, so a policy serves clusters of any size."""
    jobs, lead_s, needed = seen.jobs, seen.terms.lead_s, _needed_for_deadlines(seen)
    scale = max(1.0, needed + seen.mean_demand / 4)
    allowed_s = [max(1.0, job.allowed_s) for job in jobs] or [1.0]
    return [
        seen.workers / scale,
        seen.size / scale,
        (seen.size - seen.busy) / scale,
        needed / scale,
        seen.demand / 3 / scale,
        seen.mean_demand / 3 / scale,
        max(moment.demand for moment in seen.history) / 4 / scale,
        sum(job.workers for job in jobs if job.resize_s) / scale,
        sum(job.demand for job in jobs if job.deadline_in_s < lead_s) / scale,
        fmean([moment.utilisation for moment in seen.history]),
        math.log1p(scale) / 3,
        math.log1p(len(jobs)) / 2,
        math.log1p(max(allowed_s) / lead_s) / 2,
        math.log1p(min(allowed_s) / lead_s) / 2,
        fmean([job.fastest_s > job.deadline_in_s for job in jobs] or [0]),
        2 * fmean([moment.arrivals for moment in seen.history]),
    ]


def _needed_for_deadlines(seen: Observation) -> float:
    """The workers that the jobs need, without those that are due before an order could arrive."""
    needed = 0.0
    for job in seen.jobs:
        if job.fastest_s > _SAFETY_FACTOR * job.deadline_in_s:
            needed += 1  # it will be late anyway
        elif job.deadline_in_s > seen.terms.provisioning_s:
            needed += job.need_within(job.deadline_in_s / _SAFETY_FACTOR - job.resize_s)
    return needed


def _sizes_by_choice(seen: Observation) -> list[float]:
    needed, demand = _needed_for_deadlines(seen), seen.mean_demand
    return [multiple * needed + share * demand for multiple, share in _SIZES] + [
        seen.size,
        seen.busy,
    ]


def _action_for(choice: int, seen: Observation) -> Action:
    reason = "it gives back the idle workers" if choice == _RELEASE_IDLE else ""
    if choice < len(_SIZES):
        multiple, share = _SIZES[choice]
        reason = f"{multiple:g} times the {_needed_for_deadlines(seen):.0f} that deadlines need"
        if share:
            reason += f", and {share:.0%} of recent demand"
    return Action.towards(_sizes_by_choice(seen)[choice], seen, reason)


def nearest_choice(target: int, seen: Observation) -> int:
    """The choice whose size is nearest to a target. Holding wins a tie."""
    errors = np.abs(np.ceil(_sizes_by_choice(seen)).clip(1) - target)
    return _HOLD if errors[_HOLD] <= errors.min() else int(errors.argmin())


class Encoding(NamedTuple):
    """How a learner's inputs and outputs stand for observations and actions."""

    features: int
    choices: int
    features_of: Callable[[Observation], list[float]]
    action_for: Callable[[int, Observation], Action]

    def observe(self, seen: Observation) -> Features:
        """An observation as the learner's input."""
        return np.clip(np.array(self.features_of(seen), np.float32), 0, MAX_FEATURE)


ENCODINGS = {
    1: Encoding(12, v1.CHOICES, v1.features_of, v1.action_for),
    2: Encoding(16, len(_SIZES) + 2, _features_of, _action_for),
}
"""The encoding of each version of the file of weights, and of the Gymnasium environment."""


class Ppo(Agent):
    """Takes a trained policy's likeliest choice. It uses NumPy, so a run need not import torch."""

    def __init__(self, layers: Layers, version: int) -> None:
        self.layers, self._encoding = layers, ENCODINGS[version]

    def decide(self, seen: Observation) -> Action:
        values = self._encoding.observe(seen).astype(float)
        for weights, biases in self.layers[:-1]:
            values = np.tanh(weights @ values + biases)
        weights, biases = self.layers[-1]
        return self._encoding.action_for(int(np.argmax(weights @ values + biases)), seen)


def write_policy(layers: Layers, path: Path) -> None:
    """Save a policy's layers as JSON, so that loading them runs nobody's code."""
    rows = [[weights.tolist(), biases.tolist()] for weights, biases in layers]
    with atomic_writer(path) as stream:
        json.dump({"kind": "ppo", "format_version": FORMAT_VERSION, "layers": rows}, stream)


def read_policy(path: Path) -> tuple[Layers, int]:
    """Load a policy's layers and its format version, which are the arguments of `Ppo`."""
    with open_text(path) as stream, suppress(ValueError, KeyError, TypeError, IndexError):
        content = json.load(stream)
        layers = [(np.array(w, float), np.array(b, float)) for w, b in content["layers"]]
        encoding = ENCODINGS[content["format_version"]]
        if layers[0][0].shape[1] == encoding.features and len(layers[-1][1]) == encoding.choices:
            return layers, content["format_version"]
    raise InputError(f"{path}: not a policy of this release. Run `elastic bench train`.")
