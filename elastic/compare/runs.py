"""One replay of a comparison, as a worker makes it."""

import hashlib
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from elastic.compare.scenarios import Scenario
from elastic.profiles.store import RememberingStore
from elastic.sched import PolicyChoice, PolicyError
from elastic.sched.state import Admission
from elastic.sim import replay
from elastic.sim.metrics import completion_quantiles_s
from elastic.sweep import digest_of
from elastic.traces import Trace


class ReplayRun(NamedTuple):
    policy: str
    gpus: int
    scenario: Scenario
    seed: int
    is_shown: bool
    """Whether its timeline, distribution and assumptions are wanted."""


@dataclass(frozen=True)
class ReplayInputs:
    trace: Trace
    store: RememberingStore
    policies: dict[str, PolicyChoice]
    gpus_per_node: int
    interval_s: float
    admission: Admission

    def digests(self) -> dict[str, str | None]:
        """By policy, so that adding one leaves the others' runs as they are."""
        shared = self._digest()
        return {
            name: digest_of([policy.kind], policy.parameters, shared)
            for name, policy in self.policies.items()
        }

    def _digest(self) -> str:
        settings = self.gpus_per_node, self.interval_s, self.admission, self.store.digest()
        digest = hashlib.sha256(ascii((settings, self.trace.assumptions)).encode())
        for column in (*vars(self.trace).values(), self.trace.has_work()):
            if isinstance(column, np.ndarray | list):
                digest.update(
                    column.tobytes() if isinstance(column, np.ndarray) else ascii(column).encode()
                )
        return digest.hexdigest()


def make(inputs: ReplayInputs, run: ReplayRun) -> dict[str, Any]:
    try:
        outcome = replay(
            inputs.trace,
            inputs.policies[run.policy].make(),
            gpus=run.gpus,
            gpus_per_node=inputs.gpus_per_node,
            interval_s=inputs.interval_s,
            admission=inputs.admission,
            profiles=inputs.store,
            seed=run.seed,
            timeline=run.is_shown,
            **asdict(run.scenario),
        )
    except PolicyError as error:
        raise PolicyError(f"{run.policy} on {run.gpus:,} GPUs: {error}") from None
    result: dict[str, Any] = {"metrics": asdict(outcome.metrics)}
    if outcome.timeline:
        result |= {
            "timeline": asdict(outcome.timeline),
            "jct_quantiles_s": completion_quantiles_s(outcome.jobs),
            "assumptions": outcome.assumptions,
        }
    return result
