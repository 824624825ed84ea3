"""The benchmark as a Gymnasium environment. It needs the `agents` extra."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from elastic.bench.agents.ppo import ENCODINGS, FORMAT_VERSION, MAX_FEATURE, Features
from elastic.bench.episode import Episode
from elastic.bench.interface import AgentError, Reward, Terms
from elastic.bench.workloads import CLASSES, FIRST_TRAINING_SEED, Workload, workload_named
from elastic.common.errors import InputError

__all__ = ["AutoscalingEnv"]


class AutoscalingEnv(gymnasium.Env[Features, np.int64]):
    """An environment whose episodes are benchmark runs, on seeds that `bench` never scores.

    An observation is a vector of features, and an action is one of a few choices of size.
    `info["observation"]` is the whole `Observation`, as any agent gets it.

    Args:
        workloads: Names of classes, or workloads. Each episode draws one of them.
        terms: The timing, limits and prices. By default, `Terms()`.
        reward: What the learner is charged for: `cost`, `sla` or `utility`.
        version: 2 for the bundled learner's 16 features and 27 choices, or 1 for the 12 and 9 that
            weights of format version 1 use.

    Raises:
        InputError: The version or a class is unknown.
    """

    def __init__(
        self,
        workloads: Sequence[str | Workload] = CLASSES,
        terms: Terms | None = None,
        reward: Reward = "utility",
        version: int = FORMAT_VERSION,
    ) -> None:
        if version not in ENCODINGS:
            raise InputError(f"The environment's version is 1 or 2, not {version}.")
        given = [workloads] if isinstance(workloads, str) else workloads
        self._workloads = [workload_named(one) if isinstance(one, str) else one for one in given]
        self._terms, self._reward, self._encoding = terms, reward, ENCODINGS[version]
        self.observation_space = gymnasium.spaces.Box(0, MAX_FEATURE, (self._encoding.features,))
        self.action_space = gymnasium.spaces.Discrete(self._encoding.choices)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Features, dict[str, Any]]:
        """Start an episode, and return its first features and `info`. `options` is unused."""
        super().reset(seed=seed)
        workload = self._workloads[self.np_random.integers(len(self._workloads))]
        jobs = workload.jobs(int(self.np_random.integers(FIRST_TRAINING_SEED, 2**31)))
        self.episode = Episode(jobs, self._terms, reward=self._reward)
        return self._observe()

    def step(self, action: np.int64) -> tuple[Features, float, bool, bool, dict[str, Any]]:
        """Take one choice. Returns the features, the reward, whether it is over, False and `info`.

        Raises:
            AgentError: The action is not in the `action_space`.
        """
        if not self.action_space.contains(action):
            last = self._encoding.choices - 1
            raise AgentError(f"{action!r} is not one of the choices, 0 to {last}")
        reward = self.episode.step(self._encoding.action_for(int(action), self.episode.observation))
        features, info = self._observe()
        return features, float(reward), self.episode.is_over, False, info

    def _observe(self) -> tuple[Features, dict[str, Any]]:
        seen = self.episode.observation
        return self._encoding.observe(seen), {"observation": seen}


gymnasium.register("elastic/Autoscaling-v0", f"{__name__}:AutoscalingEnv", kwargs={"version": 1})
gymnasium.register("elastic/Autoscaling-v1", f"{__name__}:AutoscalingEnv", kwargs={"version": 2})
