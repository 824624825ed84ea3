"""The results of a comparison of policies, and the scenarios that they are for."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from elastic.clusters.privacy import Aliases
from elastic.common.diagnostics import Diagnosed
from elastic.compare.baseline import BaselineCheck
from elastic.sched import Timeline

_NOTABLE_CANCELLED_SHARE = 0.01  # of the jobs

Figures: TypeAlias = dict[str, float | None]
"""A replay's metrics that are numbers, with `cost` and `cluster_cost`.

With elastic accounts, it also has the fields of `TeamMetrics`.
"""


@dataclass(frozen=True)
class Scenario:
    """One value for each of the things that a log does not say.

    Attributes:
        elastic_share: The share of the suitable jobs that can be resized.
        mix: Which profiles are drawn for jobs that name none, such as `even`, `best` or `worst`.
        restart_delay_s: What each new placement costs a job. None is what its profile measured.
    """

    elastic_share: float
    mix: str
    restart_delay_s: float | None

    def differs_only_in_share(self, other: "Scenario") -> bool:
        """Whether another scenario has the same mix and restart delay."""
        return replace(self, elastic_share=other.elastic_share) == other


def scenarios_from(
    shares: Sequence[float],
    mixes: Sequence[str],
    delays_s: Sequence[float | None],
    *,
    is_brief: bool = False,
) -> tuple[list[Scenario], list[Scenario]]:
    """All the scenarios to try, and the cautious ones among them.

    The central scenario comes first, and has the first value of each list. Then each other value
    is tried by itself. The cautious scenarios have the least share and the longest delay. There is
    one for each mix that could be the least favourable, since jobs that scale badly gain little
    from growing, but also lose little from shrinking. With `is_brief`, a mix or a delay that is in
    a cautious scenario is not also tried by itself.
    """
    delays_s = [None if delay_s is None else float(delay_s) for delay_s in delays_s]
    longest_s = max((delay_s for delay_s in delays_s if delay_s is not None), default=None)
    central = Scenario(float(shares[0]), mixes[0], delays_s[0])
    extremes = sorted(set(mixes) - {"even"}, reverse=True) or mixes
    cautious = [Scenario(float(min(shares)), mix, longest_s) for mix in extremes]
    tried = [replace(central, elastic_share=float(share)) for share in shares]
    if is_brief:
        mixes = [mix for mix in mixes if mix not in extremes]
        delays_s = [delay_s for delay_s in delays_s if delay_s != longest_s]
    tried += [replace(central, mix=mix) for mix in mixes]
    tried += [replace(central, restart_delay_s=delay_s) for delay_s in delays_s]
    return list(dict.fromkeys(tried + cautious)), [one for one in cautious if one != central]


@dataclass(frozen=True)
class Result:
    """The metrics of one policy, on a cluster of one size, in one scenario.

    Attributes:
        metrics: The mean of each metric over the seeds.
        by_seed: Each seed's own metrics.
    """

    policy: str
    gpus: int
    scenario: Scenario
    metrics: Figures
    by_seed: list[Figures]

    def cancels_more_than(self, other: "Result") -> bool:
        """Whether higher tiers cancel notably more jobs here, which flatters the rest's times."""
        more = (self.metrics["preempted"] or 0) - (other.metrics["preempted"] or 0)
        return more > _NOTABLE_CANCELLED_SHARE * (other.metrics["completed"] or 0)


@dataclass(frozen=True)
class Change:
    """How a policy changes a metric, as a share of the baseline's value: -0.4 is 40% less.

    Attributes:
        central: The change in the central scenario.
        low: The lowest change in any scenario and seed, each against the baseline's same run.
        high: The highest such change.
    """

    central: float
    low: float
    high: float


@dataclass(frozen=True)
class GainSplit:
    """A policy's central change to the average completion time, in two parts that add up to it.

    Attributes:
        order: The change that it makes with no elastic job, by its order of the queue.
        elasticity: The rest.
    """

    order: float
    elasticity: float


@dataclass(frozen=True)
class Smallest:
    """The smallest cluster on which a policy meets the target, in one scenario.

    Attributes:
        target_s: The time that the target's metric must not pass.
        gpus: The cluster's size. None if no cluster up to eight times today's meets the target.
        is_floor: Whether a smaller cluster might do, but would not hold the largest job.
    """

    policy: str
    scenario: Scenario
    target_s: float
    gpus: int | None
    is_floor: bool


@dataclass(frozen=True)
class Comparison(Diagnosed):
    """What `compare` found. Fields with no note repeat its arguments, with defaults filled in."""

    source: str
    """Where the log came from."""
    jobs: int
    """All of the log's jobs, including those that were `skipped` and so not replayed."""
    skipped: int
    skipped_by_reason: dict[str, int]
    baseline: str
    policies: list[str]
    """The names of all the policies, with the baseline first."""
    ranking: list[str]
    """The others, from the most advisable. An answer opens with the first."""
    gpus: int
    """The size of today's cluster."""
    is_size_assumed: bool
    """Whether that size comes from the log's demand or its busiest moments."""
    told_lengths: list[str]
    """The policies that are told how much work each job has left."""
    sizes: list[int]
    """The cluster sizes that were asked for or tried first, in the central scenario."""
    gpus_per_node: int
    seeds: int
    price_per_gpu_hour: float
    currency: str
    target: str
    scenarios: list[Scenario]
    """All the scenarios, with the central one first."""
    cautious: list[Scenario]
    """The scenarios that are the least favourable to elastic scheduling."""
    changes: dict[str, dict[str, Change]]
    """By policy and metric, on today's cluster. A metric that is 0 in the baseline has none."""
    gain_split: dict[str, GainSplit]
    """For each policy that resizes jobs."""
    relaxed_changes: dict[str, float]
    """The baseline's change in average completion time with no `limits`, or no `stranding`."""
    smallest: list[Smallest]
    """Each policy's in the central scenario, and then in the cautious one that needs the most."""
    results: list[Result]
    """One for each policy, size and scenario that was replayed."""
    logged_wait_s: dict[str, float] | None
    """The mean and percentiles of the replayed jobs' waits in the log, if it has any."""
    timelines: dict[str, Timeline]
    """Each policy's replay over time, on today's cluster with the central scenario's first seed."""
    jct_quantiles_s: dict[str, list[float]]
    """The quantiles of the completion times in those same replays."""
    baseline_check: BaselineCheck
    cluster: dict[str, Any]
    """Today's cluster, with a cluster file's keys and a `basis`: file, inferred or uniform."""
    holds: str
    pausable: bool
    elastic_accounts: list[str]
    elastic_gpu_hours_share: float
    """The elastic jobs' share of the GPU-hours, in the central scenario."""
    aliases: Aliases = field(compare=False, repr=False)
    """What a page shows in place of users' names."""

    def result(
        self, policy: str, gpus: int | None = None, scenario: Scenario | None = None
    ) -> Result:
        """A policy's result: by default on today's cluster, and in the central scenario."""
        wanted = policy, gpus or self.gpus, scenario or self.scenarios[0]
        return {(r.policy, r.gpus, r.scenario): r for r in self.results}[wanted]

    def scenarios_of(self, policy: str) -> list[Scenario]:
        """The scenarios in which a policy was replayed on today's cluster."""
        return [r.scenario for r in self.results if (r.policy, r.gpus) == (policy, self.gpus)]

    def sizes_of(self, policy: str) -> list[int]:
        """The sizes on which a policy was replayed in the central scenario."""
        central = self.scenarios[0]
        return [r.gpus for r in self.results if (r.policy, r.scenario) == (policy, central)]

    def summary(self) -> dict[str, Any]:
        """What `elastic compare --json` prints: all but the data for charts."""
        bulky = ("timelines", "jct_quantiles_s", "aliases")
        return self._summary("assumptions", "warnings", "doubts", omit=bulky)


def change_of(value: float | None, baseline: float | None) -> float | None:
    """A value's difference from a baseline, as a share of it. None if that cannot be said."""
    return value / baseline - 1 if baseline and value is not None else None
