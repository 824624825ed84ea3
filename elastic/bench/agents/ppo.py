"""Acting on what PPO learned, and the file that holds it."""

import json
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import TypeAlias

import numpy as np

from elastic.bench.agents import features, first_features
from elastic.bench.interface import Action, Agent, Observation
from elastic.common.errors import InputError
from elastic.common.files import atomic_writer, open_text
from elastic.common.tables import Floats

Layers: TypeAlias = Sequence[tuple[Floats, Floats]]

BUNDLED = Path(__file__).with_name("ppo.json")
FORMAT_VERSION = 2
FEATURES: dict[int, ModuleType] = {1: first_features, 2: features}
"""What a learner sees and chooses among, by the version of its file or environment."""


class Ppo(Agent):
    """The policy's likeliest choice, in NumPy: a run need not import torch."""

    def __init__(self, layers: Layers, version: int) -> None:
        self._layers, self._version = layers, version

    def decide(self, seen: Observation) -> Action:
        values = FEATURES[self._version].vector_of(seen).astype(float)
        for weights, biases in self._layers[:-1]:
            values = np.tanh(weights @ values + biases)
        weights, biases = self._layers[-1]
        choice = int(np.argmax(weights @ values + biases))
        action: Action = FEATURES[self._version].action_for(choice, seen)
        return action


def write_policy(layers: Layers, path: Path) -> None:
    """As JSON, so that loading one runs nobody's code."""
    rows = [[part.tolist() for part in pair] for pair in layers]
    with atomic_writer(path) as stream:
        json.dump({"kind": "ppo", "format_version": FORMAT_VERSION, "layers": rows}, stream)


def read_policy(path: Path) -> tuple[Layers, int]:
    with open_text(path) as stream:
        try:
            content = json.load(stream)
            layers = [(np.array(w, float), np.array(b, float)) for w, b in content["layers"]]
            own = FEATURES[version := content["format_version"]]
            is_whole = (layers[0][0].shape[1], len(layers[-1][1])) == (own.FEATURES, own.CHOICES)
        except (ValueError, KeyError, TypeError, IndexError):
            is_whole = False
    if not is_whole:
        raise InputError(f"{path}: not a policy of this release. Run `elastic bench train`.")
    return layers, version
