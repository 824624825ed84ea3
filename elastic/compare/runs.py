"""One replay of a comparison, as a worker makes it."""

import hashlib
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from elastic.common.diagnostics import ANY_ASSUMPTION
from elastic.compare.scenarios import Scenario
from elastic.profiles.measurements import MAX_GPUS
from elastic.profiles.store import RememberingStore
from elastic.sched import PolicyChoice, PolicyError
from elastic.sched.policies import policy_class
from elastic.sched.spec import ClusterSpec
from elastic.sched.state import Admission
from elastic.sim import replay
from elastic.sim.metrics import completion_quantiles_s
from elastic.sim.workload import prepare, rigid_rows
from elastic.sweep import digest_of
from elastic.traces import Trace
from elastic.traces.assignment import assign_profiles
from elastic.traces.elasticity import ElasticJobs


class ReplayRun(NamedTuple):
    policy: str
    gpus: int
    scenario: Scenario
    seed: int
    is_shown: bool
    """Whether its timeline, distribution and assumptions are wanted."""


class WorkRun(NamedTuple):
    """No replay: only how long all the jobs would take on one GPU."""

    elastic_share: float
    mix: str
    seed: int


Run: TypeAlias = ReplayRun | WorkRun


class Rules(NamedTuple):
    """Those of `replay`'s arguments."""

    cluster: ClusterSpec | None
    pausable: bool
    elastic_jobs: ElasticJobs


@dataclass(frozen=True)
class ReplayInputs:
    trace: Trace
    store: RememberingStore
    policies: dict[str, PolicyChoice]
    gpus_per_node: int
    interval_s: float
    admission: Admission
    rules: Rules

    def digest_of(self, run: Run) -> str | None:
        """By policy, so that adding one leaves the others' runs as they are."""
        return self._digests[run.policy if isinstance(run, ReplayRun) else None]

    def blind_policies(self, *, has_typed_profiles: bool) -> set[str]:
        """Those whose schedule is the same whatever is drawn for the jobs."""
        trace = self.trace
        if (
            has_typed_profiles
            or self.admission != "queue"
            or np.isnan(trace.duration[trace.runs_on(MAX_GPUS)]).any()
        ):
            return set()
        # It matters to some which jobs can be paused, and to more where that frees their nodes.
        blind = ["slurm"] + ["fifo", "backfill"] * (self.rules.pausable or not self.rules.cluster)
        kinds = set(map(policy_class, blind + ["tiresias"] * self.rules.pausable))
        return {name for name, policy in self.policies.items() if policy.kind in kinds}

    @cached_property
    def _digests(self) -> dict[str | None, str | None]:
        shared = self._digest()
        return {None: digest_of([], shared)} | {
            name: digest_of([policy.kind], policy.parameters, shared)
            for name, policy in self.policies.items()
        }

    def _digest(self) -> str:
        settings = self.gpus_per_node, self.interval_s, self.admission, self.store.digest()
        return ascii((settings, self.rules, digest_of_trace(self.trace)))


def digest_of_trace(trace: Trace) -> str:
    digest = hashlib.sha256(ascii(trace.assumptions).encode())
    for column in (*vars(trace).values(), trace.has_work()):
        if isinstance(column, np.ndarray | list):
            digest.update(
                column.tobytes() if isinstance(column, np.ndarray) else ascii(column).encode()
            )
    return digest.hexdigest()


def make(inputs: ReplayInputs, run: Run) -> dict[str, Any]:
    return _replay(inputs, run) if isinstance(run, ReplayRun) else _work(inputs, run)


def _work(inputs: ReplayInputs, run: WorkRun) -> dict[str, Any]:
    trace, guesses = inputs.trace, inputs.rules.elastic_jobs == "likely"
    spec = inputs.rules.cluster or ClusterSpec.uniform(MAX_GPUS, inputs.gpus_per_node)
    arrivals = prepare(
        trace,
        assign_profiles(trace, inputs.store, run.seed, run.mix, spec.gpu_types),
        spec,
        is_rigid=rigid_rows(trace, run.elastic_share, run.seed, guesses=guesses),
    )
    return {"one_gpu_hours": float(arrivals.one_gpu_length_s().sum()) / 3600}


def _replay(inputs: ReplayInputs, run: ReplayRun) -> dict[str, Any]:
    try:
        outcome = replay(
            inputs.trace,
            inputs.policies[run.policy],
            gpus=run.gpus,
            gpus_per_node=inputs.gpus_per_node,
            interval_s=inputs.interval_s,
            admission=inputs.admission,
            profiles=inputs.store,
            seed=run.seed,
            timeline=run.is_shown,
            holds="logged",
            **inputs.rules._asdict(),
            **asdict(run.scenario),
        )
    except PolicyError as error:
        raise PolicyError(f"{run.policy} on {run.gpus:,} GPUs: {error}") from None
    result: dict[str, Any] = {"metrics": asdict(outcome.metrics)}
    if outcome.timeline:
        result |= {
            "timeline": asdict(outcome.timeline),
            "jct_quantiles_s": completion_quantiles_s(outcome.jobs),
            "assumptions": [asdict(one) for one in outcome.select(*ANY_ASSUMPTION)],
            "elastic_gpu_hours_share": outcome.elastic_gpu_hours_share,
        }
    return result
