"""The weights of age, size and fair share in a site's priority, from the order of its starts.

When a job starts while another waits that could have started in its place, the first had the higher
priority. Weights are fitted to such pairs in the first half of a log, and tried on the second.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from elastic.clusters.eligibility import PoolEligibility
from elastic.clusters.history import LoggedRuns
from elastic.clusters.limits import LimitIndex
from elastic.clusters.spec import ClusterSpec
from elastic.common.tables import Floats, Ints
from elastic.sites.slurm.settings import SlurmSettings

_AGE, _SIZE, _FAIR_SHARE = range(3)
_DEFAULTS = SlurmSettings()
_MOST_STARTS, _LEAST_STARTS = 600, 50  # that are looked at, and that each half needs
_MOST_RIVALS = 50
_SAME_TIME_S = 60.0  # starts so close may be of one pass of the scheduler
# Below these, the order is more a matter of holds than of priority, and weights do harm.
_LEAST_ACCURACY, _LEAST_GAIN = 0.85, 0.1
_RIDGE, _NEWTON_STEPS, _TOP_WEIGHT = 1e-4, 25, 10_000


class _Pairs(NamedTuple):
    """Pairs of a job that started and one that it passed over."""

    leads: Floats
    """By how much the first leads in each factor."""
    weights: Floats
    """Those of one start add up to 1."""

    @classmethod
    def of(cls, by_start: list[Floats]) -> "_Pairs":
        weights = [np.full(len(leads), 1 / len(leads)) for leads in by_start]
        return cls(np.vstack(by_start), np.concatenate(weights) / len(by_start))

    def accuracy(self, factor_weights: Floats) -> float:
        """The share of them that this priority puts in order. Slurm settles a tie by age."""
        margins = self.leads @ factor_weights
        return float(self.weights @ np.where(margins == 0, self.leads[:, _AGE] >= 0, margins > 0))


class LearnedPriorities(NamedTuple):
    """Parameters of the `slurm` policy, and how well they order the log's second half."""

    settings: dict[str, Any]
    accuracy: float
    accuracy_by_age: float

    @property
    def is_convincing(self) -> bool:
        """Whether they explain nearly all of the order, and clearly more than age alone does."""
        return self.accuracy >= max(_LEAST_ACCURACY, self.accuracy_by_age + _LEAST_GAIN)


def learn_priorities(runs: LoggedRuns, spec: ClusterSpec) -> LearnedPriorities | None:
    """The weights that best explain the first half of the starts. None if too few jobs queued."""
    starts = sorted(_contested_starts(runs, spec), key=lambda start: start[0])
    middle_s = np.median(runs.start_s)
    first = [leads for time_s, leads in starts if time_s < middle_s]
    second = [leads for time_s, leads in starts if time_s >= middle_s]
    if min(len(first), len(second)) < _LEAST_STARTS:
        return None
    weights = _fit(_Pairs.of(first))
    weights = np.rint(weights * _TOP_WEIGHT / float(np.abs(weights).max() or 1))
    settings = {
        "priority_weight_age": int(weights[_AGE]),
        "priority_weight_job_size": abs(int(weights[_SIZE])),
        "priority_favor_small": bool(weights[_SIZE] < 0),
        "priority_weight_fairshare": int(weights[_FAIR_SHARE]),
    }
    later = _Pairs.of(second)
    given = {name: value for name, value in settings.items() if value}
    return LearnedPriorities(given, later.accuracy(weights), later.accuracy(np.zeros(3)))


def _contested_starts(runs: LoggedRuns, spec: ClusterSpec) -> Iterator[tuple[float, Floats]]:
    """For a sample of starts: the time, and the job's lead over each that it passed over."""
    trace, eligibility = runs.trace, PoolEligibility.of(runs.trace, spec)
    limits = LimitIndex(spec.limits)
    has_limit = np.array([bool(limits.shares_of(one.labels)) for one in eligibility.job_classes])
    has_queued = runs.start_s - runs.ready_s > _SAME_TIME_S
    has_queued &= ~has_limit[eligibility.of_row[runs.rows]]
    if has_queued.sum() < 2 * _LEAST_STARTS:
        return
    every = max(1, int(has_queued.sum()) // _MOST_STARTS)

    # A rival must be of the same tier, and need no more time, CPUs or memory.
    tier = _codes(runs, "partition", "qos", "reservation")
    limit_s = np.fmax(trace.amounts("time_limit")[runs.rows], runs.end_s - runs.start_s)
    hosts = [trace.amounts(name)[runs.rows] / runs.gpus for name in ("cpus", "memory_gb")]
    needs = np.nan_to_num(np.c_[limit_s, *hosts])
    # Where jobs share nodes, a count of idle GPUs does not show whether another size would fit.
    shares_nodes = trace.nodes is not None and (runs.gpus % spec.gpus_per_node).any()
    owners = _Owners(runs)

    for jobs, idle in runs.idle_by_pools(spec, eligibility):
        queued = jobs[has_queued[jobs]]
        ready_s, start_s = runs.ready_s[queued], runs.start_s[queued]
        for job in queued[::every]:
            now_s, gpus = runs.start_s[job], runs.gpus[job]
            rivals = queued[(ready_s < now_s - _SAME_TIME_S) & (start_s > now_s + _SAME_TIME_S)]
            sizes, room = runs.gpus[rivals], gpus + idle.at(np.array([now_s]))[0]
            fits = sizes == gpus if shares_nodes else sizes <= room
            rivals = rivals[
                fits & (tier[rivals] == tier[job]) & (needs[rivals] <= needs[job]).all(1)
            ]
            if rivals.size:
                both = np.r_[job, rivals[:: 1 + len(rivals) // _MOST_RIVALS]]
                age = np.minimum(1, (now_s - runs.ready_s[both]) / _DEFAULTS.priority_max_age_s)
                factors = np.c_[age, runs.gpus[both] / spec.gpus, owners.fair_share(both, now_s)]
                yield now_s, factors[0] - factors[1:]


class _Owners:
    """Each job's account and user, and their fair share with Slurm's defaults and equal shares."""

    def __init__(self, runs: LoggedRuns) -> None:
        self._runs, self._owner = runs, _codes(runs, "account", "user")
        self._account = np.zeros(self._owner.max() + 1, np.int64)
        self._account[self._owner] = _codes(runs, "account")
        self._first_s = np.full(len(self._account), np.inf)
        np.minimum.at(self._first_s, self._owner, runs.ready_s)

    def fair_share(self, jobs: Ints, now_s: float) -> Floats:
        """The factor of these jobs' owners, which is 1 for the least served."""
        runs, half_life_s = self._runs, _DEFAULTS.priority_decay_half_life_s
        recent = np.flatnonzero((runs.start_s < now_s) & (runs.end_s > now_s - 5 * half_life_s))
        ages_s = np.maximum(now_s - np.array([runs.end_s[recent], runs.start_s[recent]]), 0)
        decayed = runs.gpus[recent] * np.subtract(*np.exp2(-ages_s / half_life_s))
        usage = np.bincount(self._owner[recent], decayed, len(self._account))
        # Complex numbers sort by their real part first, as Fair Tree does by account.
        scores = np.bincount(self._account, usage)[self._account] + 1j * usage
        known = np.sort(scores[self._first_s <= now_s])
        return 1 - np.searchsorted(known, scores[self._owner[jobs]]) / len(known)


def _codes(runs: LoggedRuns, *columns: str) -> Ints:
    """A number for each job, which is the same for those that agree in all these columns."""
    numbers: dict[tuple[str, ...], int] = {}
    rows = zip(*map(runs.trace.texts, columns), strict=True)
    return np.array([numbers.setdefault(row, len(numbers)) for row in rows])[runs.rows]


def _fit(pairs: _Pairs) -> Floats:
    """Logistic regression by Newton's method. Of Slurm's factors, only size may count against."""
    # Any priority puts two jobs of one owner and size in order of age, so they show nothing.
    pairs = pairs._replace(weights=pairs.weights * pairs.leads[:, [_SIZE, _FAIR_SHARE]].any(axis=1))
    spreads = np.sqrt(pairs.weights @ pairs.leads**2)
    scales = np.divide(1, spreads, out=np.zeros(3), where=spreads > 0)
    while True:
        leads, weights = pairs.leads * scales, np.zeros(3)
        for _ in range(_NEWTON_STEPS):
            misses = (1 - np.tanh(leads @ weights / 2)) / 2
            slope = leads.T @ (pairs.weights * misses) - _RIDGE * weights
            curvature = (leads.T * pairs.weights * misses * (1 - misses)) @ leads
            weights += np.linalg.solve(curvature + _RIDGE * np.eye(3), slope)
        if not (against := [at for at in (_AGE, _FAIR_SHARE) if weights[at] < 0]):
            return weights * scales
        scales[against] = 0
