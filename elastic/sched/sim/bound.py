"""A proved lower bound on the average completion time of any schedule.

The simple bound gives each job the cluster to itself. The tighter one is a Lagrangian relaxation,
which puts a price on each pool's GPUs at each time.

Take any prices p(t) >= 0, and any schedule. In it, job j runs for T_j, and pays K_j for what it
holds. No pool of G GPUs is overbooked, so the K_j sum to at most R, the integral of p G. Hence

    sum of T_j  >=  sum of (T_j + K_j) - R.

Now give each phase of the job a reward, paid as its work is done, and M in all. Let h(t) be the
most reward less price that any of its options earns a second at t, or 0 if that is more. The job
earns M - K_j within T_j, so K_j >= M - H(T_j), where H integrates h from the job's start. Hence

    T_j + K_j  >=  min over T of (T + max over the rewards of (M - H(T))),

where T is no less than the job's time alone. Both hold for all prices and rewards, so the search
for good ones needs no proof: a poor search only gives a lower bound than it might.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from elastic.clusters.spec import ClusterSpec, Pool
from elastic.common.diagnostics import WARNING, Diagnostic
from elastic.common.tables import Bools, Floats, Ints
from elastic.profiles.batching import fewest_nodes, is_runnable
from elastic.sched.limits import Limits
from elastic.sched.sim.truth import TrueThroughput
from elastic.sched.sim.workload import Arrivals, JobKind

MOST_PRICED_JOBS = 1000
MOST_PRICED_KINDS = 100
TOO_LARGE = Diagnostic("sim.simple_bound", WARNING, jobs=MOST_PRICED_JOBS, kinds=MOST_PRICED_KINDS)

_PRICES = np.r_[0, np.geomspace(1e-4, 100, 200)]  # in seconds of waiting, for a GPU-second
# The rewards that are tried: those that suit each of these steady prices, at each of these scales.
_REWARD_PRICES = np.r_[0, np.geomspace(0.003, 3, 11)]
_REWARD_SCALES = np.geomspace(0.15, 40, 36)
_TIME_SLOTS = 200  # each has its own prices
_ITERATIONS = 120
_TEMPERATURE = 0.3  # of the noise in jobs' choices at the first iteration
_LONGEST_RUN = 50  # the largest T that is tried, over the job's time alone
_SEARCH_GRID, _FINAL_GRID = 40, 600  # the values of T that are tried


class Bound(NamedTuple):
    """Lower bounds on the average completion time."""

    jct_s: float
    """The tightest that was found."""
    alone_s: float
    """The simple bound, in which each job has the cluster to itself."""
    is_simple: bool
    """Whether the log was too large for any other."""


def lower_bound(arrivals: Arrivals, spec: ClusterSpec, counted: Bools, interval_s: float) -> Bound:
    """Bound the average completion time of the `counted` jobs, of which there must be some."""
    trace, rows = arrivals.trace, arrivals.rows[counted]
    start_s = trace.ready_s()[rows]
    if interval_s:
        start_s = np.ceil(start_s / interval_s - 1e-6) * interval_s
    start_s = start_s + arrivals.restart_delay_s()[counted]
    sample_s = arrivals.per_job([kind.truth.requested_sample_s for kind in arrivals.kinds])
    samples, kind_of_job = (arrivals.length_s / sample_s)[counted], arrivals.kind_of_job[counted]

    # Kinds with equal options form one group.
    best_speeds = _BestSpeeds(spec)
    members: dict[bytes, tuple[_Options, list[int]]] = {}
    for kind in np.unique(kind_of_job).tolist():
        options = best_speeds.options_of(arrivals.kinds[kind])
        _, jobs = members.setdefault(b"".join(part.tobytes() for part in options), (options, []))
        jobs += np.flatnonzero(kind_of_job == kind).tolist()
    groups = [_Group(options, start_s[jobs], samples[jobs]) for options, jobs in members.values()]

    delay_s = float(np.mean(start_s - trace.submit_time[rows]))
    alone_s = delay_s + sum(float(group.alone_s().sum()) for group in groups) / len(rows)
    if len(rows) > MOST_PRICED_JOBS or len(groups) > MOST_PRICED_KINDS:
        return Bound(alone_s, alone_s, is_simple=True)
    total_s = _priced_total_s(groups, [pool.gpus for pool in spec.pools])
    return Bound(max(alone_s, delay_s + total_s / len(rows)), alone_s, is_simple=False)


class _Options(NamedTuple):
    """The ways to run a kind of job. Each option is a pool and a count of its GPUs."""

    pools: Ints
    gpus: Ints
    phase_s: Floats
    """A row for each phase and a column for each option: its seconds, for each sample of work."""


class _Group(NamedTuple):
    """Jobs that have the same options, with each one's earliest start and its work."""

    options: _Options
    start_s: Floats
    samples: Floats

    def alone_s(self) -> Floats:
        """Each job's run time, on the fastest option in every phase."""
        return self.samples * float(self.options.phase_s.min(axis=1).sum())

    def least_gpu_seconds(self, pool: int) -> float:
        """The fewest GPU-seconds in which a pool could run all the jobs."""
        pools, gpus, phase_s = self.options
        by_phase = np.min(phase_s * gpus, axis=1, initial=np.inf, where=pools == pool)
        return float(self.samples.sum() * by_phase.sum())


class _BestSpeeds:
    """The fastest that jobs can truly run on each count of GPUs, over all nodes and batches."""

    def __init__(self, spec: ClusterSpec) -> None:
        self._spec = spec
        self._sample_s: dict[tuple[object, ...], Floats] = {}
        self._times_s: dict[tuple[str, Pool, int], dict[int, tuple[float, float]]] = {}

    def options_of(self, first: JobKind) -> _Options:
        """Every count of GPUs that a kind may use in each of its pools, at its best speed."""
        kinds = first.in_each_pool()
        ends = np.unique([end for kind in kinds.values() for end in _phase_ends(kind)])
        first_samples = first.time_ratio / first.truth.requested_sample_s
        found = []
        for pool, kind in kinds.items():
            truth, limits = kind.truth, kind.limits
            assert isinstance(truth, TrueThroughput)
            # A job that is given by its duration has another count of samples in each pool.
            samples_ratio = kind.time_ratio / truth.requested_sample_s / first_samples
            work_shares = np.diff(ends, prepend=0) * round(samples_ratio, 12)
            own_phases = np.searchsorted(_phase_ends(kind), ends)
            for gpus in range(limits.request.min_gpus, limits.request.max_gpus + 1):
                sample_s = self._least_sample_s(truth, limits, self._spec.pools[pool], gpus)
                if np.isfinite(sample_s[0]):
                    found.append((pool, gpus, work_shares * sample_s[own_phases]))
        pools, counts, phase_s = map(np.array, zip(*found, strict=True))
        return _Options(pools, counts, phase_s.T)

    def _least_sample_s(
        self, truth: TrueThroughput, limits: Limits, pool: Pool, gpus: int
    ) -> Floats:
        """The time of a sample at the best batch, in each phase. Infinite if none is allowed."""
        request = limits.request
        own_batch = request.batch if gpus == request.gpus else 0
        key = truth.profile.name, pool, gpus, request.min_batch, request.max_batch, own_batch
        if key not in self._sample_s:
            batches = np.arange(request.min_batch, request.max_batch + 1)
            local_range, replica_gpus = limits.local_range_on(gpus), limits.replica_gpus
            batches = batches[is_runnable(batches, np.array(gpus), local_range, replica_gpus)]
            if own_batch:
                batches = np.append(batches, own_batch)
            times = partial(self._least_times_s, truth, pool)
            sample_s = 1 / (truth.speed * truth.profile.throughput_from(times, gpus, 1, batches))
            by_phase = [sample_s]
            if noise := truth.noise:
                efficiencies = [one.efficiency(batches, noise.base_batch) for one in noise.phases]
                by_phase = [sample_s / efficiency for efficiency in efficiencies]
            self._sample_s[key] = np.min(by_phase, axis=1, initial=np.inf)
        return self._sample_s[key]

    def _least_times_s(
        self, truth: TrueThroughput, pool: Pool, gpus: Any, _nodes: object, local_batches: Any
    ) -> tuple[Floats, Floats]:
        """Step and communication times such that no count of nodes has less step or compute."""
        known = self._times_s.setdefault((truth.profile.name, pool, gpus), {})
        if new := sorted(set(local_batches.tolist()) - known.keys()):
            nodes = np.arange(fewest_nodes(gpus, pool.gpus_per_node), min(gpus, pool.nodes) + 1)
            step_s, sync_s = truth.step_and_sync_time(gpus, nodes[:, None], new)
            least_step_s, least_compute_s = step_s.min(axis=0), (step_s - sync_s).min(axis=0)
            pairs = zip(least_step_s, least_step_s - least_compute_s, strict=True)
            known.update(zip(new, pairs, strict=True))
        step_s, sync_s = np.reshape([known[batch] for batch in local_batches.tolist()], (-1, 2)).T
        return step_s, sync_s


def _phase_ends(kind: JobKind) -> tuple[float, ...]:
    assert isinstance(kind.truth, TrueThroughput)
    return kind.truth.noise.ends if kind.truth.noise else (1.0,)


class _Subproblem:
    """The least T + K of each job in a group, once the prices are given."""

    def __init__(self, group: _Group, gpu_values: Floats) -> None:
        self._group, self._random = group, np.random.default_rng(0)
        pools, gpus, phase_s = group.options
        # At a steady price, a phase's best reward is its least cost in time and GPUs.
        costs = 1 + _REWARD_PRICES[:, None, None] * gpu_values[pools] * gpus
        phase_rewards = (costs * phase_s).min(axis=2)
        scales = (
            _REWARD_SCALES[:, None] * np.sqrt(1 + 3 * _REWARD_PRICES) / (1 + 3 * _REWARD_PRICES)
        )
        self._rewards = (scales * phase_rewards.sum(axis=1)).ravel()
        """M for each sample of work, under each choice of rewards."""
        best_rates = (phase_rewards[:, :, None] / phase_s).max(axis=1)
        reward_rates = (scales[:, :, None] * best_rates).reshape(-1, len(gpus))
        self._earnings = np.zeros((len(gpu_values), len(_PRICES), len(reward_rates)))
        """h by pool, price and choice of rewards. `_gpus` has the count that earns it."""
        self._gpus = np.zeros(self._earnings.shape, np.int32)
        for pool, count, rate in zip(pools, gpus, reward_rates.T, strict=True):
            net = rate - count * _PRICES[:, None]
            is_better = net > self._earnings[pool]
            self._earnings[pool][is_better] = net[is_better]
            self._gpus[pool][is_better] = count

    def solve(
        self, edges_s: Floats, prices: Ints, grid: int, temperature: float, demand: Floats
    ) -> float:
        """Return the sum of the least T + K, and add the jobs' GPU-seconds to `demand`.

        `prices` has indexes of `_PRICES`. Like `demand`, it is by pool and time slot.
        """
        by_pool = np.array([self._earnings[pool][row] for pool, row in enumerate(prices)])
        rates = by_pool.max(axis=0)
        earned_in_slot = rates * np.diff(edges_s)[:, None]
        earned_before = np.cumsum(earned_in_slot, axis=0) - earned_in_slot
        slowdowns = np.r_[0, np.geomspace(1, _LONGEST_RUN, grid)]
        group, total_s = self._group, 0.0
        jobs = zip(group.start_s, group.samples, group.alone_s(), strict=True)
        for start_s, samples, alone_s in jobs:
            run_s = alone_s * slowdowns
            slots = np.searchsorted(edges_s[1:-1], start_s + run_s, side="right")
            into_slot_s = start_s + run_s - edges_s[slots]
            earned = earned_before[slots] + rates[slots] * into_slot_s[:, None]
            payments = samples * self._rewards + earned[0] - earned[2:]  # M - H(T)
            # Between two values of the grid, T is at least the first, and K at least the second's.
            costs_s = run_s[1:] + np.r_[np.maximum(payments.max(axis=1), 0), 0]
            least_s = costs_s.min()
            total_s += least_s

            # Without noise, like jobs would all choose alike, and the prices would swing.
            noisy_s = costs_s - temperature * least_s * self._random.gumbel(size=grid)
            chosen = min(int(noisy_s.argmin()), grid - 2)
            reward, used = payments[chosen].argmax(), np.arange(slots[0], slots[chosen + 2] + 1)
            end_s = start_s + (run_s[chosen + 1] + run_s[chosen + 2]) / 2
            held_s = np.diff(np.clip(edges_s[used[0] : used[-1] + 2], start_s, end_s))
            pools = by_pool[:, used, reward].argmax(axis=0)
            demand[pools, used] += held_s * self._gpus[pools, prices[pools, used], reward]
        return float(total_s)


def _priced_total_s(groups: Sequence[_Group], pool_gpus: Sequence[int]) -> float:
    """Bound the sum of the jobs' run times, with prices that are found by subgradient ascent."""
    pools = range(len(pool_gpus))
    gpu_seconds = np.array([[group.least_gpu_seconds(pool) for pool in pools] for group in groups])
    gpu_values = _gpu_values(gpu_seconds)
    backlog_s = float((gpu_seconds * gpu_values).min(axis=1).sum() / (gpu_values @ pool_gpus))
    edges_s = _slot_edges_s(groups, backlog_s)
    subproblems = [_Subproblem(group, gpu_values) for group in groups]
    supply = np.outer(pool_gpus, np.diff(edges_s))

    def evaluate(log_prices: Floats, grid: int, temperature: float) -> tuple[float, Floats]:
        """The bound at these prices; and demand over supply, by pool and time slot."""
        prices, demand = np.searchsorted(_PRICES[1:-1], np.exp(log_prices)), np.zeros(supply.shape)
        prices[:, -1] = 0
        total_s = sum(one.solve(edges_s, prices, grid, temperature, demand) for one in subproblems)
        return total_s - float((_PRICES[prices] * supply).sum()), demand / supply

    log_prices = np.log(gpu_values[:, None] * np.full(supply.shape, 0.05))
    settled = []
    for iteration in range(_ITERATIONS):
        temperature = _TEMPERATURE / (1 + 4 * iteration / _ITERATIONS)
        _, load = evaluate(log_prices, _SEARCH_GRID, temperature)
        log_prices = log_prices + np.clip(load - 1, -1, 2) / (1.5 + iteration / 20)
        if iteration >= 0.7 * _ITERATIONS:
            settled.append(log_prices)
    return evaluate(np.mean(settled, axis=0), _FINAL_GRID, 0.0)[0]


def _gpu_values(gpu_seconds: Floats) -> Floats:
    """What a GPU of each pool is worth against the others, to the groups that may use it."""
    least = gpu_seconds.min(axis=1)[:, None]
    speeds = np.divide(least, gpu_seconds, out=np.zeros(gpu_seconds.shape), where=gpu_seconds > 0)
    values: Floats = np.maximum(speeds.sum(axis=0) / np.maximum((speeds > 0).sum(axis=0), 1), 1e-3)
    return values / float(values.mean())


def _slot_edges_s(groups: Sequence[_Group], backlog_s: float) -> Floats:
    """Time slots that are shorter where jobs arrive. The last is free, and outlasts every job."""
    start_s = np.concatenate([group.start_s for group in groups])
    alone_s = np.concatenate([group.alone_s() for group in groups])
    last_s = (start_s + alone_s).max() + 2 * backlog_s
    arrivals_s = np.quantile(start_s, np.linspace(0, 1, _TIME_SLOTS), method="nearest")
    end_s = last_s + _LONGEST_RUN * alone_s.max() + 1
    return np.unique(np.r_[arrivals_s, np.linspace(start_s.min(), last_s, _TIME_SLOTS), end_s])
