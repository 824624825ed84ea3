"""The bound that comes of putting a price on each pool's GPUs at each time.

Take any prices p(t) >= 0, and any schedule. In it, job j runs for T_j, and pays K_j for what it
holds. No pool of G GPUs is overbooked, so the K_j sum to at most R, the integral of p G. Hence

    sum of T_j  >=  sum of (T_j + K_j) - R.

Now give each phase of the job a reward, paid as its work is done, and M in all. Let h(t) be the
most reward less price that any way of running earns a second at t, or 0 if that is more. The job
earns M - K_j within T_j, so K_j >= M - H(T_j), where H integrates h from the job's start. Hence

    T_j + K_j  >=  min over T of (T + max over the rewards of (M - H(T))),

where T is no less than the job's time alone. Both hold for all prices and rewards, so the search
for good ones below needs no proof: a poor search only gives a lower bound than it might.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from elastic.common.tables import Floats, Ints
from elastic.sched.sim.bound.fastest import Ways

_PRICES = np.r_[0, np.geomspace(1e-4, 100, 200)]  # in seconds of waiting, for a GPU-second
_REWARD_SHAPES = np.r_[0, np.geomspace(0.003, 3, 11)]
_REWARD_SCALES = np.geomspace(0.15, 40, 36)
_WHIM = 0.3
_SLOTS = 200
_ROUNDS = 120
_LONGEST = 50  # times a job's time alone
_ROUGH_TIMES, _FINE_TIMES = 40, 600


@dataclass(frozen=True)
class Group:
    """Jobs that have the same ways of running."""

    ways: Ways
    start_s: Floats = field(default_factory=lambda: np.zeros(0))
    samples: Floats = field(default_factory=lambda: np.zeros(0))

    def with_jobs(self, start_s: Floats, samples: Floats) -> "Group":
        return Group(self.ways, np.r_[self.start_s, start_s], np.r_[self.samples, samples])

    @property
    def alone_s(self) -> Floats:
        alone_s: Floats = self.samples * self.ways.phase_s.min(axis=1).sum()
        return alone_s

    def least_gpu_s(self, pool: int) -> float:
        """For all its jobs, if they ran there."""
        pools, gpus, phase_s = self.ways
        least_s = np.min(phase_s * gpus, axis=1, initial=np.inf, where=pools == pool)
        return float(self.samples.sum() * least_s.sum())


class _Buyers:
    """A group with its choice of rewards, and with what each of those earns at each price."""

    def __init__(self, group: Group, worths: Floats) -> None:
        self._group, self._random = group, np.random.default_rng(0)
        pools, gpus, phase_s = group.ways
        # At a steady price, a phase's best reward is its least cost in time and GPUs.
        costs = 1 + _REWARD_SHAPES[:, None, None] * worths[pools] * gpus
        shapes = (costs * phase_s).min(axis=2)
        scales = (
            _REWARD_SCALES[:, None] * np.sqrt(1 + 3 * _REWARD_SHAPES) / (1 + 3 * _REWARD_SHAPES)
        )
        self._reward = (scales * shapes.sum(axis=1)).ravel()
        rates = (scales[:, :, None] * (shapes[:, :, None] / phase_s).max(axis=1)).reshape(
            -1, len(gpus)
        )
        self._earnings = np.zeros((len(worths), len(_PRICES), len(rates)))
        self._gpus = np.zeros(self._earnings.shape, np.int32)
        for pool, count, rate in zip(pools, gpus, rates.T, strict=True):
            net = rate - count * _PRICES[:, None]
            is_better = net > self._earnings[pool]
            self._earnings[pool][is_better], self._gpus[pool][is_better] = net[is_better], count

    def answer(
        self, edges_s: Floats, levels: Ints, times: int, whim: float, gpu_s: Floats
    ) -> float:
        """The sum of the least T + K. It adds what the jobs would hold to `gpu_s`."""
        by_pool = np.array([own[at] for own, at in zip(self._earnings, levels, strict=True)])
        rates, widths_s = by_pool.max(axis=0), np.diff(edges_s)
        earned = np.cumsum(rates * widths_s[:, None], axis=0) - rates * widths_s[:, None]
        group, total_s, stretches = self._group, 0.0, np.r_[0, np.geomspace(1, _LONGEST, times)]
        for start_s, samples, alone_s in zip(
            group.start_s, group.samples, group.alone_s, strict=True
        ):
            run_s = alone_s * stretches
            slots = np.searchsorted(edges_s[1:-1], start_s + run_s, side="right")
            by_then = earned[slots] + rates[slots] * (start_s + run_s - edges_s[slots])[:, None]
            owed = samples * self._reward + by_then[0] - by_then[2:]
            # Between two of the times, T is at least the first, and K at least as at the second.
            costs_s = run_s[1:] + np.r_[np.maximum(owed.max(axis=1), 0), 0]
            total_s += (least_s := costs_s.min())

            # Like jobs would all choose alike, and prices would swing.
            at = min(
                int((costs_s - whim * least_s * self._random.gumbel(size=times)).argmin()),
                times - 2,
            )
            reward, own = owed[at].argmax(), np.arange(slots[0], slots[at + 2] + 1)
            ends_s = start_s + (run_s[at + 1] + run_s[at + 2]) / 2
            held_s = np.diff(np.clip(edges_s[own[0] : own[-1] + 2], start_s, ends_s))
            pools = by_pool[:, own, reward].argmax(axis=0)
            gpu_s[pools, own] += held_s * self._gpus[pools, levels[pools, own], reward]
        return float(total_s)


def priced_total_s(groups: Sequence[Group], gpus: Sequence[int]) -> float:
    """A floor under the sum of the jobs' run times. Prices rise wherever demand outruns a pool."""
    gpu_s = np.array([[one.least_gpu_s(pool) for pool in range(len(gpus))] for one in groups])
    worths = _worths(gpu_s)
    edges_s = _edges_s(groups, float((gpu_s * worths).min(axis=1).sum() / (worths @ gpus)))
    buyers = [_Buyers(group, worths) for group in groups]
    supply = np.outer(gpus, np.diff(edges_s))

    def bound_s(log_prices: Floats, times: int, whim: float = 0.0) -> tuple[float, Floats]:
        levels = np.searchsorted(_PRICES[1:-1], np.exp(log_prices))
        levels[:, -1], demand = 0, np.zeros(supply.shape)
        total_s = sum(one.answer(edges_s, levels, times, whim, demand) for one in buyers)
        return total_s - float((_PRICES[levels] * supply).sum()), demand / supply

    log_prices = np.log(worths * np.full(supply.shape[::-1], 0.05)).T
    later = []
    for turn in range(_ROUNDS):
        load = bound_s(log_prices, _ROUGH_TIMES, _WHIM / (1 + 4 * turn / _ROUNDS))[1]
        log_prices = log_prices + np.clip(load - 1, -1, 2) / (1.5 + turn / 20)
        later += [log_prices] * (turn >= _ROUNDS * 0.7)
    return bound_s(np.mean(later, axis=0), _FINE_TIMES)[0]


def _worths(gpu_s: Floats) -> Floats:
    """Of a GPU of each pool, against the others, to the jobs that may use it."""
    speeds = np.divide(
        gpu_s.min(axis=1)[:, None], gpu_s, out=np.zeros(gpu_s.shape), where=gpu_s > 0
    )
    worths = np.maximum(speeds.sum(axis=0) / np.maximum((speeds > 0).sum(axis=0), 1), 1e-3)
    relative: Floats = worths / worths.mean()
    return relative


def _edges_s(groups: Sequence[Group], backlog_s: float) -> Floats:
    """Closer where jobs arrive. The last slot is free, and reaches past every job's end."""
    start_s = np.concatenate([one.start_s for one in groups])
    alone_s = np.concatenate([one.alone_s for one in groups])
    last_s = (start_s + alone_s).max() + 2 * backlog_s
    arrivals_s = np.quantile(start_s, np.linspace(0, 1, _SLOTS), method="nearest")
    end_s = last_s + _LONGEST * alone_s.max() + 1
    return np.unique(np.r_[arrivals_s, np.linspace(start_s.min(), last_s, _SLOTS), end_s])
