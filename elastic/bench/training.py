"""Training the learner: it imitates the planner, and then improves by Stable-Baselines3's PPO."""

from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from elastic.bench.agents import features, read_tuning
from elastic.bench.agents.planner import Planner
from elastic.bench.agents.ppo import FORMAT_VERSION, Layers, Ppo, write_policy
from elastic.bench.axes import cost, sla
from elastic.bench.episode import Episode
from elastic.bench.interface import Action, Observation, Reward, Terms
from elastic.bench.scoring import score
from elastic.bench.workloads import CLASSES, FIRST_TRAINING_SEED, SHIFTED, Workload, named
from elastic.common.errors import InputError, require_positive, require_seed
from elastic.common.files import StrPath
from elastic.common.plugins import import_extra

_ENVIRONMENTS, _ROLLOUT_STEPS = 16, 256
_IMITATED_SHARE = 0.3  # of the steps
_IMITATION_ROUNDS, _IMITATION_EPOCHS = 3, 12
_CHECKS = 4  # at which the policy so far is tried
_STEPS_A_CHECK_SEED = 60_000
_AIMED_SLA = 0.96  # so that other seeds still reach 95%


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
    """Save a policy for `ppo:FILE`. It is the best of a few points in PPO's course."""
    if any((one if isinstance(one, str) else one.name).endswith(SHIFTED) for one in workloads):
        raise InputError("The shifted classes are kept for testing. Train on the others.")
    require_positive("--steps", steps)
    require_seed(seed)
    import_extra("agents", "stable_baselines3", "Training")
    chosen, tell = list(named(workloads).values()), on_progress or (lambda done, total: None)
    model, imitated = _new_model(chosen, terms, reward, seed), int(_IMITATED_SHARE * steps)
    _imitate(model, chosen, terms, imitated, seed, lambda done: tell(done, steps))
    tried: list[tuple[float, Layers]] = []
    for check in range(1, _CHECKS + 1):
        if model.num_timesteps >= (until := (steps - imitated) * check / _CHECKS):
            continue
        while model.num_timesteps < until:
            model.learn(_ENVIRONMENTS * _ROLLOUT_STEPS, reset_num_timesteps=False)
            tell(min(steps, imitated + model.num_timesteps), steps)
        layers, seeds = _layers_of(model), 1 + steps // _STEPS_A_CHECK_SEED
        tried.append((fmean(_loss(layers, w, terms, reward, seeds) for w in chosen), layers))
    write_policy(min(tried, key=lambda one: one[0])[1], Path(path))


def _new_model(chosen: list[Workload], terms: Terms | None, reward: Reward, seed: int) -> Any:
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    from elastic.bench.env import AutoscalingEnv

    class Quiet(AutoscalingEnv):
        def _seen(self) -> Any:  # the trainer would copy the whole observation at every step
            return super()._seen()[0], {}

    torch.set_num_threads(1)  # on a network this small, more only wait for each other
    environments = DummyVecEnv(
        [lambda: Quiet(chosen, terms, reward, version=FORMAT_VERSION)] * _ENVIRONMENTS
    )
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


def _imitate(
    model: Any,
    chosen: list[Workload],
    terms: Terms | None,
    steps: int,
    seed: int,
    tell: Callable[[int], None],
) -> None:
    """By DAgger: after the first round the learner acts, and the planner corrects it."""
    import torch

    random, tuned = np.random.default_rng(seed), read_tuning(None).parameters
    vectors, choices = list[Any](), list[int]()
    for turn in range(1, _IMITATION_ROUNDS + 1):
        learner = Ppo(_layers_of(model), FORMAT_VERSION)
        while len(vectors) <= steps * turn // _IMITATION_ROUNDS:
            for workload in chosen:
                jobs = workload.jobs(int(random.integers(FIRST_TRAINING_SEED, 2**31)))
                episode = Episode(jobs, terms)
                teacher = Planner(**tuned.get(workload.name, {}).get("planner", {}))
                while not episode.is_over:
                    seen = episode.observation
                    vectors.append(features.vector_of(seen))
                    choices.append(_nearest(taught := teacher.decide(seen), seen))
                    episode.step(learner.decide(seen) if turn > 1 else taught)
            tell(min(steps, len(vectors)))
        inputs, answers = torch.tensor(np.array(vectors)), torch.tensor(choices)
        optimizer = torch.optim.Adam(model.policy.parameters(), lr=5e-3)
        for _ in range(_IMITATION_EPOCHS):
            for rows in torch.split(torch.randperm(len(answers)), 256):
                optimizer.zero_grad()
                likelihood = model.policy.get_distribution(inputs[rows]).log_prob(answers[rows])
                (-likelihood.mean()).backward()
                optimizer.step()


def _nearest(action: Action, seen: Observation) -> int:
    """A change that is small beside the gaps between choices is a hold."""
    misses = np.abs(np.ceil(features.sizes_of(seen)).clip(1) - action.target)
    return features.HOLD if misses[features.HOLD] <= misses.min() else int(misses.argmin())


def _layers_of(model: Any) -> Layers:
    modules = [*model.policy.mlp_extractor.policy_net[::2], model.policy.action_net]
    return [
        (one.weight.detach().double().numpy().round(5), one.bias.detach().double().numpy().round(5))
        for one in modules
    ]


def _loss(
    layers: Layers, workload: Workload, terms: Terms | None, reward: Reward, seeds: int
) -> float:
    agent, rows, paid = Ppo(layers, FORMAT_VERSION), [], 0.0
    for seed in range(FIRST_TRAINING_SEED, FIRST_TRAINING_SEED + seeds):
        episode = Episode(workload.jobs(seed), terms, reward=reward)
        while not episode.is_over:
            paid += episode.step(agent.decide(episode.observation))
        met = sla(episode)
        rows.append((cost(episode, agent)["total"], met["attainment"], met["work_done"]))
    total, attainment, work_done = np.array(rows, float).mean(axis=0)
    return score(total, attainment, work_done, _AIMED_SLA) if reward == "utility" else -paid
