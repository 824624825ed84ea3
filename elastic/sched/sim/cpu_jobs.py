"""The CPU-only jobs that share GPU nodes or limits. They are load, which no policy orders."""

import math
from heapq import heappop, heappush
from typing import Final, TypeAlias

import numpy as np
from mypy_extensions import mypyc_attr

from elastic.clusters.limits import Labels
from elastic.clusters.spec import Resources
from elastic.common.tables import Ints
from elastic.sched.state import ClusterState
from elastic.traces.trace import Trace

_Part: TypeAlias = tuple[float, float, int, int, tuple[int, ...]]
"""A job's part on one node: when it is due, for how long, its millicpus and MB, and its pools."""

_MOST_TRIED: Final = 50  # of the parts that wait, whenever some CPUs come free


@mypyc_attr(serializable=True)
class CpuJobs:
    """Starts each job when the log says that it started, or else as soon as a node has room."""

    def __init__(
        self,
        trace: Trace,
        rows_by_pools: dict[tuple[int, ...], Ints],
        rows_under_limits: dict[Labels, list[int]],
        state: ClusterState,
    ) -> None:
        self._state = state
        due_s = np.fmax(trace.ready_s(), trace.submit_time + trace.amounts("logged_wait_s"))
        sizes = [np.nan_to_num(trace.amounts(name)) for name in ("cpus", "memory_gb", "nodes")]
        self._coming: list[_Part] = []
        """The latest first."""
        for pools, rows in rows_by_pools.items():
            node = max([state.spec.pools[at].node for at in pools], key=lambda one: one.millicpus)
            for start_s, run_s, cpus, memory_gb, nodes in (
                np.array([due_s, trace.duration, *sizes]).T[rows].tolist()
            ):
                whole = Resources(0, math.ceil(cpus), memory_gb)
                count = max(int(nodes), _nodes_for(whole, node))
                if count <= sum([state.spec.pools[at].nodes for at in pools]):
                    share = whole.millicpus // count, whole.memory_mb // count
                    self._coming += [(start_s, run_s, share[0], share[1], pools)] * count
        self._coming.sort(reverse=True)
        self._counted: list[tuple[float, bool, Labels]] = []
        """When jobs start or end under their limits, which is as logged. The latest is first."""
        for labels, own in rows_under_limits.items():
            for start_s, run_s in np.array([due_s[own], trace.duration[own]]).T.tolist():
                self._counted += [(start_s, True, labels), (start_s + run_s, False, labels)]
        self._counted.sort(reverse=True)
        self._waiting: list[_Part] = []
        self._running: list[tuple[float, int, int, int, int]] = []
        """A heap of each part's end, pool, node, millicpus and MB."""

    def next_event_s(self) -> float:
        """When the next part is due to start or to end. Infinity if none is."""
        counted_s = self._counted[-1][0] if self._counted else math.inf
        return min(counted_s, self._next_part_s())

    def _next_part_s(self) -> float:
        start_s = self._coming[-1][0] if self._coming else math.inf
        return min(start_s, self._running[0][0]) if self._running else start_s

    def advance(self, until_s: float) -> None:
        """Start and end parts up to this time, each at its own moment."""
        while self._counted and self._counted[-1][0] <= until_s:
            _, has_started, labels = self._counted.pop()
            self._state.count_cpu_job(labels, has_started)
        while (now_s := self._next_part_s()) <= until_s:
            if self._running and self._running[0][0] == now_s:
                _, pool, node, millicpus, memory_mb = heappop(self._running)
                self._state.free_cpus(pool, node, millicpus, memory_mb)
                self.start_waiting(now_s)
            elif not self._start(part := self._coming.pop(), now_s):
                self._waiting.append(part)

    def is_waiting(self) -> bool:
        """Whether any part waits for CPUs or memory."""
        return bool(self._waiting)

    def start_waiting(self, now_s: float) -> None:
        """Start the waiting parts that now have room."""
        if self._waiting:
            tried = self._waiting[:_MOST_TRIED]
            self._waiting[:_MOST_TRIED] = [part for part in tried if not self._start(part, now_s)]

    def _start(self, part: _Part, now_s: float) -> bool:
        _, run_s, millicpus, memory_mb, pools = part
        for pool in pools:
            if (node := self._state.pools[pool].take_cpus(millicpus, memory_mb, now_s)) >= 0:
                heappush(self._running, (now_s + run_s, pool, node, millicpus, memory_mb))
                return True
        return False


def _nodes_for(job: Resources, node: Resources) -> int:
    """The fewest such nodes that hold a job."""
    pairs = (job.millicpus, node.millicpus), (job.memory_mb, node.memory_mb)
    return max([1, *[-(-need // amount) for need, amount in pairs if amount]])
