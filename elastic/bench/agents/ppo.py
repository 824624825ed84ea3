"""PPO from Stable-Baselines3: training it, and acting on what it learned."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from elastic.bench.agents import features
from elastic.bench.interface import Action, Agent, Observation, Reward, Terms
from elastic.bench.workloads import CLASSES, SHIFTED, Workload
from elastic.errors import InputError, require_positive, require_seed
from elastic.files import StrPath, atomic_writer, open_text
from elastic.plugins import from_extra
from elastic.tables import Floats

Layers: TypeAlias = Sequence[tuple[Floats, Floats]]

_FORMAT_VERSION = 1
_ENVIRONMENTS, _ROLLOUT_STEPS = 16, 256


class Ppo(Agent):
    """The policy's likeliest choice, in NumPy: a run need not import torch."""

    def __init__(self, layers: Layers) -> None:
        self._layers = layers

    def decide(self, seen: Observation) -> Action:
        values = features.vector_of(seen).astype(float)
        for weights, biases in self._layers[:-1]:
            values = np.tanh(weights @ values + biases)
        weights, biases = self._layers[-1]
        return features.action_for(int(np.argmax(weights @ values + biases)), seen)


def train(
    path: StrPath,
    workloads: Sequence[str | Workload] = CLASSES,
    *,
    steps: int = 150_000,
    terms: Terms | None = None,
    reward: Reward = "utility",
    seed: int = 0,
    on_progress: Callable[[int, int], None] | None = None,
) -> None:
    """Save a policy for `ppo:FILE`. It is JSON, so that loading one runs nobody's code."""
    if any((one if isinstance(one, str) else one.name).endswith(SHIFTED) for one in workloads):
        raise InputError("The shifted classes are kept for testing. Train on the others.")
    require_positive("--steps", steps)
    require_seed(seed)
    from_extra("agents", "stable_baselines3", "Training")
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    from elastic.bench.env import AutoscalingEnv

    class Quiet(AutoscalingEnv):
        def _seen(self) -> Any:  # the trainer would copy the whole observation at every step
            return super()._seen()[0], {}

    torch.set_num_threads(1)  # on a network this small, more only wait for each other
    environments = DummyVecEnv([lambda: Quiet(workloads, terms, reward)] * _ENVIRONMENTS)
    model = PPO(
        "MlpPolicy",
        VecNormalize(environments, norm_obs=False),
        n_steps=_ROLLOUT_STEPS,
        batch_size=512,
        learning_rate=1e-3,
        seed=seed,
        device="cpu",
    )
    while model.num_timesteps < steps:
        model.learn(_ENVIRONMENTS * _ROLLOUT_STEPS, reset_num_timesteps=False)
        if on_progress:
            on_progress(min(steps, model.num_timesteps), steps)
    modules: list[Any] = [*model.policy.mlp_extractor.policy_net[::2], model.policy.action_net]
    layers = [[module.weight.tolist(), module.bias.tolist()] for module in modules]
    with atomic_writer(Path(path)) as stream:
        json.dump({"kind": "ppo", "format_version": _FORMAT_VERSION, "layers": layers}, stream)


def read_policy(path: Path) -> Layers:
    with open_text(path) as stream:
        try:
            content = json.load(stream)
            layers = [(np.array(w, float), np.array(b, float)) for w, b in content["layers"]]
            shape = layers[0][0].shape[1], len(layers[-1][1]), content["format_version"]
        except (ValueError, KeyError, TypeError, IndexError):
            shape = None
    if shape != (features.FEATURES, features.CHOICES, _FORMAT_VERSION):
        raise InputError(f"{path}: not a policy of this release. Run `elastic bench train`.")
    return layers
