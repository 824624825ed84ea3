"""What a comparison found."""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

from elastic.clusters.privacy import Aliases
from elastic.common.diagnostics import Diagnosed
from elastic.compare.baseline import BaselineCheck
from elastic.compare.scenarios import Scenario
from elastic.sched import Timeline

Figures: TypeAlias = dict[str, float | None]
"""A replay's metrics that are numbers, with `cost` and `cluster_cost`."""


@dataclass(frozen=True)
class Result:
    policy: str
    gpus: int
    scenario: Scenario
    metrics: Figures
    """The mean over the seeds."""
    by_seed: list[Figures]


@dataclass(frozen=True)
class Change:
    """Against the baseline, as a share of it: -0.4 is 40% less."""

    central: float
    low: float
    high: float
    """The range is over every scenario and seed, each against the baseline's same run."""


@dataclass(frozen=True)
class Smallest:
    policy: str
    scenario: Scenario
    target_s: float
    gpus: int | None
    """None if no cluster up to eight times today's meets the target."""
    is_floor: bool
    """A smaller cluster might do, but would not hold the largest job."""


@dataclass(frozen=True)
class Comparison(Diagnosed):
    source: str
    jobs: int
    skipped: int
    skipped_by_reason: dict[str, int]
    baseline: str
    policies: list[str]
    """The baseline first."""
    gpus: int
    """Today's cluster."""
    is_size_assumed: bool
    told_lengths: list[str]
    """The policies that are told how much work each job has left."""
    sizes: list[int]
    gpus_per_node: int
    seeds: int
    price_per_gpu_hour: float
    target: str
    scenarios: list[Scenario]
    """The central one first."""
    cautious: list[Scenario]
    changes: dict[str, dict[str, Change]]
    """By policy and metric, on today's cluster. A metric that is 0 in the baseline has none."""
    smallest: list[Smallest]
    """In the central scenario, and then in whichever cautious one needs the most GPUs."""
    results: list[Result]
    logged_wait_s: dict[str, float] | None
    timelines: dict[str, Timeline]
    """By policy, of the central scenario's first seed on today's cluster; as is the next."""
    jct_quantiles_s: dict[str, list[float]]
    baseline_check: BaselineCheck = field(default=BaselineCheck(None, None, None, None))
    cluster: dict[str, Any] = field(default_factory=dict)
    """Today's, with the keys of a cluster file. Its `basis` is `file`, `inferred` or `uniform`."""
    holds: str = "logged"
    pausable: bool = False
    elastic_gpu_hours_share: float = 1.0
    """In the central scenario."""
    aliases: Aliases | None = field(default=None, compare=False, repr=False)
    """What a page shows in place of users' names."""

    def result(
        self, policy: str, gpus: int | None = None, scenario: Scenario | None = None
    ) -> Result:
        """By default, on today's cluster in the central scenario."""
        wanted = policy, gpus or self.gpus, scenario or self.scenarios[0]
        return {(r.policy, r.gpus, r.scenario): r for r in self.results}[wanted]

    def summary(self) -> dict[str, Any]:
        """What `elastic compare --json` prints: all but the data for charts."""
        bulky = ("timelines", "jct_quantiles_s", "aliases")
        return self._summary("assumptions", "warnings", "doubts", omit=bulky)


def change_of(value: float | None, baseline: float | None) -> float | None:
    return value / baseline - 1 if baseline and value is not None else None
