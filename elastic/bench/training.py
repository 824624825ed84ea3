"""Training the PPO agent: it imitates the planner, and then improves by Stable-Baselines3's PPO."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from elastic.bench.agents import ppo
from elastic.bench.agents.planner import Planner
from elastic.bench.episode import Episode
from elastic.bench.interface import Reward, Terms
from elastic.bench.metrics import measure, score
from elastic.bench.tuning import load_tuning
from elastic.bench.workloads import (
    CLASSES,
    FIRST_TRAINING_SEED,
    SHIFTED,
    Workload,
    workloads_by_name,
)
from elastic.common.errors import InputError, require_positive, require_seed
from elastic.common.files import StrPath
from elastic.common.plugins import import_extra

_ENVIRONMENTS, _ROLLOUT_STEPS = 16, 256
_IMITATION_SHARE = 0.3  # of all the steps
_IMITATION_ROUNDS, _IMITATION_EPOCHS = 3, 12
_CHECKPOINTS = 4
_STEPS_PER_VALIDATION_SEED = 60_000
_VALIDATION_SLA = 0.96  # so that other seeds still reach 95%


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
    """Train a policy for the agent `ppo:FILE`, and save the best of a few checkpoints.

    Args:
        path: The JSON file to write.
        workloads: Names of classes, or workloads from `workload_named` and `workload_of`.
        steps: How many decisions to learn from.
        terms: The timing, limits and prices. By default, `Terms()`.
        reward: What the learner is charged for: `cost`, `sla` or `utility`.
        seed: Fixes the first weights and the episodes.
        on_progress: Called with the steps done so far, and the steps in all.

    Raises:
        InputError: A workload is a shifted class, a number is out of range, or the `agents` extra
            is not installed.
    """
    chosen = list(workloads_by_name(workloads).values())
    if any(workload.name.endswith(SHIFTED) for workload in chosen):
        raise InputError("The shifted classes are kept for testing. Train on the others.")
    require_positive("--steps", steps)
    require_seed(seed)
    import_extra("agents", "stable_baselines3", "Training")
    on_progress = on_progress or (lambda done, total: None)
    model = _new_model(chosen, terms, reward, seed)
    imitation_steps = int(_IMITATION_SHARE * steps)
    for done in _imitate_planner(model, chosen, terms, imitation_steps, seed):
        on_progress(min(done, imitation_steps), steps)

    checkpoints = []
    for number in range(1, _CHECKPOINTS + 1):
        until = (steps - imitation_steps) * number / _CHECKPOINTS
        if model.num_timesteps >= until:
            continue
        while model.num_timesteps < until:
            model.learn(_ENVIRONMENTS * _ROLLOUT_STEPS, reset_num_timesteps=False)
            on_progress(min(steps, imitation_steps + model.num_timesteps), steps)
        agent, seeds = _agent_of(model), 1 + steps // _STEPS_PER_VALIDATION_SEED
        loss = fmean(_validation_loss(agent, one, terms, reward, seeds) for one in chosen)
        checkpoints.append((loss, agent))
    _, best = min(checkpoints, key=lambda checkpoint: checkpoint[0])
    ppo.write_policy(best.layers, Path(path))


def _new_model(workloads: list[Workload], terms: Terms | None, reward: Reward, seed: int) -> Any:
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    from elastic.bench.env import AutoscalingEnv

    class EnvWithoutInfo(AutoscalingEnv):
        """An environment with an empty `info`, which the trainer would copy at every step."""

        def _observe(self) -> Any:
            return super()._observe()[0], {}

    torch.set_num_threads(1)  # on a network this small, more only wait for each other
    environments = DummyVecEnv([lambda: EnvWithoutInfo(workloads, terms, reward)] * _ENVIRONMENTS)
    return PPO(
        "MlpPolicy",
        VecNormalize(environments, norm_obs=False, gamma=0.995),
        n_steps=_ROLLOUT_STEPS,
        batch_size=1024,
        n_epochs=5,
        gamma=0.995,
        learning_rate=2e-4,
        seed=seed,
        device="cpu",
    )


def _imitate_planner(
    model: Any, workloads: list[Workload], terms: Terms | None, steps: int, seed: int
) -> Iterator[int]:
    """Teach the model the planner's choices by DAgger, and yield the count of steps as it grows.

    In the first round the planner acts. After that the learner does, and the planner only labels.
    """
    import torch

    random, tuned = np.random.default_rng(seed), load_tuning()
    features: list[ppo.Features] = []
    choices = []
    for round_number in range(1, _IMITATION_ROUNDS + 1):
        learner = _agent_of(model)
        while len(features) <= steps * round_number // _IMITATION_ROUNDS:
            for workload in workloads:
                jobs = workload.jobs(int(random.integers(FIRST_TRAINING_SEED, 2**31)))
                episode = Episode(jobs, terms)
                planner = Planner(**tuned.parameters_for(workload.name).get("planner", {}))
                while not episode.is_over:
                    seen = episode.observation
                    action = planner.decide(seen)
                    features.append(ppo.ENCODINGS[ppo.FORMAT_VERSION].observe(seen))
                    choices.append(ppo.nearest_choice(action.target, seen))
                    episode.step(action if round_number == 1 else learner.decide(seen))
            yield len(features)
        inputs, labels = torch.tensor(np.array(features)), torch.tensor(choices)
        optimizer = torch.optim.Adam(model.policy.parameters(), lr=5e-3)
        for _ in range(_IMITATION_EPOCHS):
            for rows in torch.split(torch.randperm(len(labels)), 256):
                optimizer.zero_grad()
                loss = -model.policy.get_distribution(inputs[rows]).log_prob(labels[rows]).mean()
                loss.backward()
                optimizer.step()


def _agent_of(model: Any) -> ppo.Ppo:
    """An agent with the model's present weights, rounded as they would be saved."""
    linears = [*model.policy.mlp_extractor.policy_net[::2], model.policy.action_net]
    layers = []
    for linear in linears:
        weights, biases = (part.detach().double().numpy() for part in (linear.weight, linear.bias))
        layers.append((weights.round(5), biases.round(5)))
    return ppo.Ppo(layers, ppo.FORMAT_VERSION)


def _validation_loss(
    agent: ppo.Ppo, workload: Workload, terms: Terms | None, reward: Reward, seeds: int
) -> float:
    """The leaderboard's score under the `utility` reward, and otherwise the reward negated."""
    runs, total_reward = [], 0.0
    for seed in range(FIRST_TRAINING_SEED, FIRST_TRAINING_SEED + seeds):
        episode = Episode(workload.jobs(seed), terms, reward=reward)
        total_reward += episode.run_with(agent.decide)
        runs.append(measure(episode))
    return score(runs, _VALIDATION_SLA) if reward == "utility" else -total_reward
