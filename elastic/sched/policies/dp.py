"""Saxena et al. (2020): the GPU counts that maximise the sum of the jobs' scaling factors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from elastic.common.errors import InputError
from elastic.common.tables import Floats, Ints
from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.policies.replanning import admit, apply, faster_options
from elastic.sched.policy import Policy
from elastic.sched.throughput.scaling import Option, Scaling

_TIE_BREAK = 1e-9  # of equally good answers, take the one that moves the fewest jobs
_MOST_CELLS_A_JOB = 5 * 10**7  # about a gigabyte
_MOST_CELLS = 10**9  # about ten seconds a round


class _OptionTable(NamedTuple):
    """A job's options, with the GPUs that each needs beyond the first and its scaling factor."""

    options: list[Option]
    extra_gpus: Ints
    factors: Floats


class Dp(Policy):
    """Admits jobs in order of arrival, and shares the spare GPUs by dynamic programming.

    A job's scaling factor is its best goodput on k GPUs over its best on one.
    """

    event_driven = True

    def __init__(self) -> None:
        self._tables: dict[Scaling, _OptionTable] = {}

    def scaling_of(self, job: Job) -> Scaling:
        """The speeds by which the policy judges a job."""
        return job.scaling

    def schedule(self, cluster: Cluster) -> None:
        admitted, spare_gpus = admit(cluster, lambda job: self._table_of(job).options)
        costs_and_values = []
        for job in admitted:
            options, extra_gpus, factors = self._table_of(job)
            is_present_count = extra_gpus == job.gpus - options[0].gpus
            costs_and_values.append(
                (extra_gpus, factors + np.where(is_present_count, _TIE_BREAK, 0))
            )
        picks = zip(admitted, knapsack(costs_and_values, spare_gpus), strict=True)
        chosen = {job: admitted[job][pick] for job, pick in picks}
        apply(cluster, chosen, "maximises the sum of scaling factors")

    def _table_of(self, job: Job) -> _OptionTable:
        scaling = self.scaling_of(job)
        if scaling not in self._tables:
            options = faster_options(scaling.options)  # more GPUs for no more speed never win
            extra_gpus = np.array([option.gpus - options[0].gpus for option in options])
            factors = np.array([option.goodput / scaling.one_gpu_goodput for option in options])
            self._tables[scaling] = _OptionTable(options, extra_gpus, factors)
        return self._tables[scaling]


class DpFixedBatch(Dp):
    """Saxena et al.'s baseline: `Dp`, with each job kept at the batch that it asked for."""

    def scaling_of(self, job: Job) -> Scaling:
        return job.scaling.at_fixed_batch


def knapsack(tables: Sequence[tuple[Ints, Floats]], capacity: int) -> list[int]:
    """Solve the multiple-choice knapsack: pick an item from each table, for the most value.

    A table has its items' costs, which rise from 0, and their values. With `best[j][K]` the most
    value that the first j tables give for K, `best[j][K] = max of value + best[j - 1][K - cost]`.

    Returns:
        The index of the item picked from each table.
    """
    if sum(int(costs[-1]) for costs, _ in tables) <= capacity:
        return [int(values.argmax()) for _, values in tables]
    if not capacity:
        return [0] * len(tables)
    cells = [len(costs) * capacity for costs, _ in tables]
    if max(cells) > _MOST_CELLS_A_JOB or sum(cells) > _MOST_CELLS:
        raise InputError(
            f"The dp policies cannot share {capacity:,} GPUs among these jobs: one round would "
            f"need a table of {sum(cells):,} cells. Use greedy, or a smaller cluster."
        )
    budgets = np.arange(capacity + 1)
    best = np.zeros(capacity + 1)
    choices = []
    for costs, values in tables:
        rest = budgets - costs[:, None]
        totals = np.where(rest >= 0, best.take(rest, mode="clip") + values[:, None], -np.inf)
        choices.append(totals.argmax(axis=0))
        best = totals.max(axis=0)
    picks = []
    for (costs, _), choice in zip(reversed(tables), reversed(choices), strict=True):
        picks.append(int(choice[capacity]))
        capacity -= int(costs[picks[-1]])
    return picks[::-1]
