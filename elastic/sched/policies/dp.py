"""Saxena et al. (2020): the GPU counts that maximise the sum of the jobs' scaling factors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from elastic.common.errors import InputError
from elastic.common.tables import Floats, Ints
from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.policies.allocation import admit, apply
from elastic.sched.policy import Policy
from elastic.sched.throughput.scaling import Option, Scaling

_TIE_BREAK = 1e-9  # of equally good answers, take the one that moves the fewest jobs
_MOST_CELLS_A_JOB, _MOST_CELLS = 5 * 10**7, 10**9  # about a gigabyte, and ten seconds a round


class _Menu(NamedTuple):
    options: list[Option]
    extra_gpus: Ints
    factors: Floats


class Dp(Policy):
    """A job's scaling factor is its best goodput on k GPUs over its best on one."""

    event_driven = True

    def __init__(self) -> None:
        self._menus: dict[Scaling, _Menu] = {}

    def scaling_of(self, job: Job) -> Scaling:
        return job.scaling

    def schedule(self, cluster: Cluster) -> None:
        admitted, room = admit(cluster, lambda job: self._menu(job).options)
        tables = []
        for job in admitted:
            _, extra_gpus, factors = menu = self._menu(job)
            stays = extra_gpus == job.gpus - menu.options[0].gpus
            tables.append((extra_gpus, factors + _TIE_BREAK * stays))
        picks = zip(admitted.items(), knapsack(tables, room), strict=True)
        chosen = {job: options[pick] for (job, options), pick in picks}
        apply(cluster, chosen, "maximises the sum of scaling factors")

    def _menu(self, job: Job) -> _Menu:
        scaling = self.scaling_of(job)
        if scaling not in self._menus:
            options = [scaling.options[0]]
            for option in scaling.options:
                if option.goodput > options[-1].goodput:  # more GPUs for no more speed never win
                    options.append(option)
            extra_gpus = np.array([option.gpus - options[0].gpus for option in options])
            factors = np.array([option.goodput / scaling.one_gpu_goodput for option in options])
            self._menus[scaling] = _Menu(options, extra_gpus, factors)
        return self._menus[scaling]


class DpFixedBatch(Dp):
    """Saxena's baseline: the same, with each job's batch fixed."""

    def scaling_of(self, job: Job) -> Scaling:
        return job.scaling.at_fixed_batch


def knapsack(tables: Sequence[tuple[Ints, Floats]], room: int) -> list[int]:
    """One row from each table of (cost, value), for the most value within `room`.

    Costs rise from 0. best[j][K] = max over k of value_j(k) + best[j - 1][K - k].
    """
    if sum(int(costs[-1]) for costs, _ in tables) <= room:
        return [int(values.argmax()) for _, values in tables]
    if not room:
        return [0] * len(tables)
    cells = [len(costs) * room for costs, _ in tables]
    if max(cells) > _MOST_CELLS_A_JOB or sum(cells) > _MOST_CELLS:
        raise InputError(
            f"The dp policies cannot share {room:,} GPUs among these jobs: one round would need "
            f"a table of {sum(cells):,} cells. Use greedy, or a smaller cluster."
        )
    budgets = np.arange(room + 1)
    best = np.zeros(room + 1)
    choices = []
    for costs, values in tables:
        rest = budgets - costs[:, None]
        totals = np.where(rest >= 0, best.take(rest, mode="clip") + values[:, None], -np.inf)
        choices.append(totals.argmax(axis=0))
        best = totals.max(axis=0)
    picks = []
    for (costs, _), choice in zip(reversed(tables), reversed(choices), strict=True):
        picks.append(int(choice[room]))
        room -= int(costs[picks[-1]])
    return picks[::-1]
