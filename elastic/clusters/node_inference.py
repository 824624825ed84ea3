"""Inferring pools, with their CPUs and memory, from the nodes that a log's jobs had."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from elastic.clusters.from_slurm import Nodes
from elastic.clusters.history import LoggedRuns
from elastic.clusters.limits import ANY
from elastic.clusters.spec import Pool, Reservation
from elastic.common.tables import Bools, Floats, Ints
from elastic.sites.slurm.hostlist import expand_hostlist
from elastic.sites.slurm.tres import card_share
from elastic.traces.steps import Steps

_MIN_NAMED_SHARE = 0.95  # of the runs, for their nodes to show the cluster
_MAX_POOLS, _MAX_SEATS = 64, 5_000_000
_LASTING_S = 60.0  # an uneven split over nodes, or a job's cleanup, may pass a node's size briefly
# A partition lacks some nodes only if so many of its jobs would have been expected on them.
_MIN_EXPECTED_JOBS = 20
_SMALL_NODE_SHARE = 0.2  # of the log, for which a node must be full to show that it is smaller
_LEAST_FOR_A_GPU = {"cpus": 2, "memory_gb": 8}  # no server has less
_MIN_INTRUDERS = 3  # jobs that start on a reserved node, to show that it was open to them
_MIN_STRANDED_SHARE = 0.01  # of the nodes' time, for their CPUs or memory to count


class NodeUsage(NamedTuple):
    """What the jobs on one node held, with an entry for each. CPU-only jobs are among them."""

    rows: Ints
    start_s: Floats
    end_s: Floats
    shares: Floats
    """The part of each job that is on this node."""

    def held(self, amounts: Floats) -> Steps:
        return Steps.summing(
            self.start_s, self.end_s, np.nan_to_num(amounts[self.rows]) * self.shares
        )


class NodeLog:
    """Which jobs ran on each node that ever held a GPU job. It is empty if the log does not say."""

    def __init__(self, runs: LoggedRuns) -> None:
        self.trace = trace = runs.trace
        self.usage: dict[str, NodeUsage] = {}
        self._gpus_by_type: dict[str, Floats] = {}
        self._span_s = float(runs.end_s.max() - runs.start_s.min()) if len(runs) else 0.0
        nodes_of = cache(expand_hostlist)
        lists = [nodes_of(text) for text in trace.node_list or ()]
        ran = runs.rows[runs.end_s > runs.start_s]  # a job that only waited had no nodes
        named = sum(bool(lists[row]) for row in ran) if lists else 0
        if not named or named < _MIN_NAMED_SHARE * len(ran):
            return
        if sum(map(len, lists)) > _MAX_SEATS:
            return
        start_s = trace.submit_time + trace.amounts("logged_wait_s")
        end_s = start_s + trace.duration
        end_s[runs.rows] = runs.end_s
        rows_by_node: dict[str, list[int]] = {node: [] for row in runs.rows for node in lists[row]}
        for row in np.flatnonzero(end_s >= start_s).tolist():
            for node in filter(rows_by_node.__contains__, lists[row]):
                rows_by_node[node].append(row)
        shares = 1 / np.maximum(list(map(len, lists)), 1)
        for node, own in sorted(rows_by_node.items()):
            self.usage[node] = NodeUsage(np.array(own), start_s[own], end_s[own], shares[own])

    def __bool__(self) -> bool:
        return bool(self.usage)

    def nodes(self) -> Nodes | None:
        """A pool for each set of nodes that are alike. None if they are too various to tell."""
        by_type = defaultdict(list)
        for node, gpu_type in self._types():
            by_type[gpu_type].append(node)
        groups = [
            (gpu_type, partitions, same_size)
            for gpu_type, nodes in sorted(by_type.items())
            for partitions, alike in self._by_partitions(gpu_type, nodes)
            for same_size in self._by_size(gpu_type, alike)
        ]
        if len(groups) > _MAX_POOLS:
            return None
        pools, numbers, uses = list[Pool](), defaultdict(list), Counter[str]()
        for gpu_type, partitions, nodes in groups:
            size = max(self._peak_gpus(node, gpu_type) for node in nodes)
            others = [own for other_type, own, _ in groups if other_type == gpu_type]
            name = _pool_name(gpu_type, partitions, others)
            uses[name] += 1
            for number, node in enumerate(nodes, sum(pool.nodes for pool in pools)):
                numbers[node].append(number)
            name += f"-{uses[name]}" if uses[name] > 1 else ""
            serves = partitions if len(groups) > 1 and partitions else (ANY,)
            pool = Pool(name, size * len(nodes), size, gpu_type, serves, is_inferred=True)
            pools.append(replace(pool, **self._binding_sizes(nodes, size)))
        return Nodes(tuple(pools), dict(numbers))

    def has_ignored(self, reservation: Reservation, nodes: Nodes) -> bool:
        """Whether jobs outside a dated reservation kept starting on most of its nodes during it."""
        epoch_s, reserved, open_nodes = self.trace.epoch_s or 0, set(reservation.nodes), 0
        start_s, end_s = reservation.start_s - epoch_s, reservation.end_s - epoch_s
        for name, usage in self.usage.items():
            if not reserved.isdisjoint(nodes.numbers.get(name, ())):
                is_during = (start_s < usage.start_s) & (usage.start_s < end_s)
                intruders = self._names_no_reservation[usage.rows[is_during]].sum()
                if intruders >= _MIN_INTRUDERS:
                    open_nodes += 1
        return 2 * open_nodes > len(reserved)

    @cached_property
    def _names_no_reservation(self) -> Bools:
        return np.array([not name for name in self.trace.texts("reservation")], bool)

    def _types(self) -> Iterator[tuple[str, str]]:
        """Each node with each type of GPU that jobs had there, or with "" if none named any."""
        types = self.trace.texts("gpu_type")
        for node, usage in self.usage.items():
            own = {types[row].casefold() for row in usage.rows.tolist()} - {""}
            yield from ((node, gpu_type) for gpu_type in sorted(own) or [""])

    def _gpus_of_type(self, gpu_type: str) -> Floats:
        """Each job's GPUs, if they may be of this type. Those with no type are never MIG slices."""
        if gpu_type not in self._gpus_by_type:
            trace, kinds = self.trace, (gpu_type,) if card_share(gpu_type) < 1 else (gpu_type, "")
            is_of_type = np.array([name.casefold() in kinds for name in trace.texts("gpu_type")])
            self._gpus_by_type[gpu_type] = trace.gpus * is_of_type.astype(float)
        return self._gpus_by_type[gpu_type]

    def _by_partitions(
        self, gpu_type: str, nodes: list[str]
    ) -> Iterator[tuple[tuple[str, ...], list[str]]]:
        """These nodes, split wherever a partition has surely kept to some of them."""
        partitions, gpus = self.trace.texts("partition"), self._gpus_of_type(gpu_type)
        jobs_by_partition: dict[str, Counter[str]] = defaultdict(Counter)
        for node in nodes:
            for row in self.usage[node].rows.tolist():
                if gpus[row] and partitions[row] and "," not in partitions[row]:
                    jobs_by_partition[partitions[row].casefold()][node] += 1
        groups = [nodes]
        for jobs in sorted(jobs_by_partition.values(), key=lambda jobs: -jobs.total()):
            groups = [part for group in groups for part in _split_by_use(group, jobs)]
        for group in groups:
            own = [
                name
                for name, jobs in jobs_by_partition.items()
                if not jobs.keys().isdisjoint(group)
            ]
            yield tuple(sorted(own)), group

    def _by_size(self, gpu_type: str, nodes: list[str]) -> list[list[str]]:
        """These nodes, split by their GPUs. One that was seldom busy counts as the largest."""
        peaks = {node: self._peak_gpus(node, gpu_type) for node in nodes}
        by_size, largest = defaultdict(list), max(peaks.values())
        for node, peak in peaks.items():
            held = self.usage[node].held(self._gpus_of_type(gpu_type))
            is_smaller = peak > 1 and held.peak(_SMALL_NODE_SHARE * self._span_s) >= peak
            by_size[peak if is_smaller else largest].append(node)
        return [by_size[size] for size in sorted(by_size, reverse=True)]

    def _peak_gpus(self, node: str, gpu_type: str) -> int:
        usage, gpus = self.usage[node], self._gpus_of_type(gpu_type)
        one_job = (gpus[usage.rows] * usage.shares).max()
        return max(1, math.ceil(one_job - 1e-9), round(usage.held(gpus).peak(_LASTING_S)))

    def _binding_sizes(self, nodes: list[str], gpus_per_node: int) -> dict[str, Any]:
        """A node's CPUs and memory, where they often ran out beside idle GPUs.

        Otherwise their peak is only what the jobs happened to need, and holds nothing back.
        """
        trace, sizes = self.trace, {}
        gpus, usages = trace.cards(), [self.usage[node] for node in nodes]
        for column, key in (("cpus", "cpus_per_node"), ("memory_gb", "memory_gb_per_node")):
            amounts = trace.amounts(column)
            rows = np.concatenate([usage.rows for usage in usages])
            known = rows[(gpus[rows] > 0) & (amounts[rows] > 0)]
            if not known.size:
                continue
            usual_need = np.median(amounts[known] / gpus[known])
            helds = [usage.held(amounts) for usage in usages]
            one_job = max(np.nan_to_num(amounts[u.rows] * u.shares).max() for u in usages)
            size = max(one_job, *(held.peak(_LASTING_S) for held in helds))
            stranded_s = 0.0
            for usage, held in zip(usages, helds, strict=True):
                has_idle_gpu = usage.held(gpus).levels <= gpus_per_node - 1
                is_short = held.levels + min(usual_need, size / gpus_per_node) > size * (1 + 1e-9)
                # A node that has as many jobs as it ever does may be at a limit on their count.
                jobs = Steps.summing(usage.start_s, usage.end_s, np.ones(len(usage.rows)))
                could_take_more = jobs.levels < max(jobs.peak(_LASTING_S), 2)
                stranded_s += np.diff(held.times_s) @ (has_idle_gpu & is_short & could_take_more)
            is_plausible = size >= _LEAST_FOR_A_GPU[column] * gpus_per_node
            if is_plausible and stranded_s > _MIN_STRANDED_SHARE * self._span_s * len(nodes):
                sizes[key] = math.ceil(size - 1e-6)
        return sizes


def _pool_name(gpu_type: str, partitions: tuple[str, ...], of_type: list[tuple[str, ...]]) -> str:
    """A pool's type; and if other pools have that too, the partitions that set it apart."""
    own = [name for name in partitions if not all(name in other for other in of_type)]
    words = [gpu_type]
    if len(of_type) > 1 or not gpu_type:
        words.append("+".join((own or partitions)[:3]))
    return "-".join(dict.fromkeys(filter(None, words))) or "all"


def _split_by_use(nodes: list[str], jobs: Counter[str]) -> list[list[str]]:
    """These nodes as those that a partition's jobs had and the rest, unless that may be chance."""
    used, unused = [n for n in nodes if n in jobs], [n for n in nodes if n not in jobs]
    # Slurm fills some nodes first, so the least used one says what to expect of the others.
    least = min((jobs[node] for node in used), default=0)
    is_sure = np.median([jobs[node] for node in used] or [0]) * len(unused) >= _MIN_EXPECTED_JOBS
    return [used, unused] if is_sure and least * len(unused) >= _MIN_EXPECTED_JOBS / 4 else [nodes]
