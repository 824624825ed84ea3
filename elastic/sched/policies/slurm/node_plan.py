"""A backfill cycle's plan of one pool, for jobs that ask for a count of nodes.

As in Slurm, a reservation takes whole nodes, however few of their GPUs the job needs.
"""

import math
from bisect import insort

from mypy_extensions import mypyc_attr

from elastic.sched.policies.slurm.count_plan import End, Plan


@mypyc_attr(serializable=True)
class NodePlan(Plan):
    """A set of nodes is an integer, with a bit for each."""

    def __init__(self, now_s: float, free: dict[int, int], ends: list[End], size: int) -> None:
        self._now_s, self._free, self._ends, self._size = now_s, free, ends.copy(), size
        self._reserved: list[tuple[float, float, int]] = []
        self._free_now: dict[int, int] = {}
        self._ready: dict[int, list[tuple[float, int]]] = {}

    def fits_now(self, gpus: int, nodes: int, run_s: float) -> bool:
        count, share = self._shape(gpus, nodes)
        usable = self._with_free(share) & ~self._taken(self._now_s, run_s)
        return usable.bit_count() >= count

    def earliest_s(self, gpus: int, nodes: int, run_s: float, latest_s: float) -> float:
        count, share = self._shape(gpus, nodes)
        moments = self._ready_with(share) + [(end_s, 0) for _, end_s, _ in self._reserved]
        moments.sort()
        ready = 0
        for time_s, more in moments:
            if time_s > latest_s:
                break
            ready |= more
            if ready.bit_count() >= count <= (ready & ~self._taken(time_s, run_s)).bit_count():
                return time_s
        return math.inf

    def reserve(self, gpus: int, nodes: int, start_s: float, run_s: float) -> None:
        count, share = self._shape(gpus, nodes)
        usable = chosen = 0
        for time_s, more in self._ready_with(share):
            if time_s <= start_s:
                usable |= more
        usable &= ~self._taken(start_s, run_s)
        for _ in range(count):
            chosen |= usable & -usable
            usable &= ~chosen
        self._reserved.append((start_s, start_s + run_s, chosen))

    def close(self, start_s: float, back: End) -> None:
        self._reserved.append((start_s, back[0], sum([1 << node for node, _ in back[3]])))

    def to_avoid(self, run_s: float) -> list[int]:
        taken = self._taken(self._now_s, run_s)
        return [node for node, free in self._free.items() if free and taken >> node & 1]

    def started(self, end: End) -> None:
        for node, gpus in end[3]:
            self._free[node] -= gpus
        insort(self._ends, end)
        self._free_now.clear()
        self._ready.clear()

    def _shape(self, gpus: int, nodes: int) -> tuple[int, int]:
        count = nodes or -(-gpus // self._size)
        return count, -(-gpus // count)

    def _taken(self, start_s: float, run_s: float) -> int:
        taken, end_s = 0, start_s + run_s
        for from_s, until_s, nodes in self._reserved:
            if from_s < end_s and start_s < until_s:
                taken |= nodes
        return taken

    def _with_free(self, gpus: int) -> int:
        if gpus not in self._free_now:
            self._free_now[gpus] = sum([1 << n for n, free in self._free.items() if free >= gpus])
        return self._free_now[gpus]

    def _ready_with(self, gpus: int) -> list[tuple[float, int]]:
        """When each set of nodes will first have so many GPUs free, as running jobs end."""
        if gpus not in self._ready:
            free, ready = self._free.copy(), [(self._now_s, self._with_free(gpus))]
            for end in self._ends:
                nodes = 0
                for node, released in end[3]:
                    free[node] = after = free[node] + released
                    if after - released < gpus <= after:
                        nodes |= 1 << node
                if nodes:
                    ready.append((max(end[0], self._now_s + 1e-3), nodes))
            self._ready[gpus] = ready
        return self._ready[gpus]
