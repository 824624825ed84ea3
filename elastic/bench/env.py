"""The benchmark as a Gymnasium environment. It needs the `agents` extra."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from elastic.bench.agents.ppo import FEATURES
from elastic.bench.episode import Episode
from elastic.bench.interface import AgentError, Reward, Terms
from elastic.bench.workloads import CLASSES, FIRST_TRAINING_SEED, Workload, workload_named
from elastic.common.errors import InputError

__all__ = ["AutoscalingEnv"]


class AutoscalingEnv(gymnasium.Env[NDArray[np.float32], np.int64]):
    """Each episode is a run of one of the workloads, on a seed that the benchmark never scores.

    `info["observation"]` is the whole `Observation`, as any agent gets it. `version` 2 has the
    figures and choices of the bundled learner.
    """

    def __init__(
        self,
        workloads: Sequence[str | Workload] = CLASSES,
        terms: Terms | None = None,
        reward: Reward = "utility",
        version: int = 1,
    ) -> None:
        if version not in FEATURES:
            raise InputError(f"The environment's version is 1 or 2, not {version}.")
        self._version, features = version, FEATURES[version]
        workloads = [workloads] if isinstance(workloads, str) else workloads
        self._workloads = [
            workload_named(one) if isinstance(one, str) else one for one in workloads
        ]
        self._terms, self._reward = terms, reward
        self.observation_space = gymnasium.spaces.Box(0, features.HIGHEST, (features.FEATURES,))
        self.action_space = gymnasium.spaces.Discrete(features.CHOICES)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[NDArray[np.float32], dict[str, Any]]:
        super().reset(seed=seed)
        workload = self._workloads[self.np_random.integers(len(self._workloads))]
        jobs = workload.jobs(int(self.np_random.integers(FIRST_TRAINING_SEED, 2**31)))
        self.episode = Episode(jobs, self._terms, reward=self._reward)
        return self._seen()

    def step(
        self, action: np.int64
    ) -> tuple[NDArray[np.float32], float, bool, bool, dict[str, Any]]:
        features = FEATURES[self._version]
        if not self.action_space.contains(action):
            raise AgentError(f"{action!r} is not one of the choices, 0 to {features.CHOICES - 1}")
        reward = self.episode.step(features.action_for(int(action), self.episode.observation))
        vector, info = self._seen()
        return vector, float(reward), self.episode.is_over, False, info

    def _seen(self) -> tuple[NDArray[np.float32], dict[str, Any]]:
        seen = self.episode.observation
        return FEATURES[self._version].vector_of(seen), {"observation": seen}


gymnasium.register("elastic/Autoscaling-v0", f"{__name__}:AutoscalingEnv")
gymnasium.register("elastic/Autoscaling-v1", f"{__name__}:AutoscalingEnv", kwargs={"version": 2})
