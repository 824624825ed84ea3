"""The pools that a log shows: by GPU type, and by partitions that never share their GPUs."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from elastic.clusters.record import LoggedRuns
from elastic.clusters.spec import ANY, ClusterSpec, Pool
from elastic.common.defaults import GPUS_PER_NODE
from elastic.common.tables import Floats, Ints
from elastic.traces.steps import Steps

_OVERLAP_S = 1.0  # a log's whole seconds can make one job start before the last has ended
_FEWEST_JOBS = 30
_SHIFTS = (0.13, 0.29, 0.41, 0.59, 0.71, 0.87)  # of the log's span
_FULL, _OFTEN = 0.95, 0.01
_MOST_POOLS = 64
_MOST_UNSEEN = 1.25  # times the GPUs seen in use; beyond that, a pool's peak alone says little


@dataclass
class _Group:
    gpu_type: str
    partitions: list[str]
    jobs: Ints


def infer_pools(
    record: LoggedRuns, gpus: int | None, gpus_per_node: int | None
) -> tuple[Pool, ...]:
    """Each is as large as its busiest moment, in whole nodes; or else they add up to `gpus`."""
    by_type = _by_type_and_partition(record)
    groups = [one for like in by_type for one in _merged(record, like)]
    if gpus and sum(_peak(record, group.jobs) for group in groups) > gpus:
        groups = [_joined(like) for like in by_type]
    if len(groups) > _MOST_POOLS or sum(record.gpus[one.jobs].max() for one in groups) > (
        gpus or np.inf
    ):
        groups = [_Group("", [], np.arange(len(record)))]
    pools = [_pool(record, group, groups, gpus, gpus_per_node) for group in groups]
    if not gpus:
        return tuple(pools)
    spec, floors = ClusterSpec(tuple(pools)), [int(record.gpus[g.jobs].max()) for g in groups]
    # GPUs that the log never shows in use are not in a pool that was often full.
    is_full = _is_often_full if gpus <= _MOST_UNSEEN * spec.gpus else _queues_when_full
    roomy = [at for at, group in enumerate(groups) if not is_full(record, group, pools[at])]
    if roomy and spec.gpus < gpus:
        others = ClusterSpec(tuple(pools[at] for at in roomy))
        for at, pool in zip(
            roomy, others.resized(others.gpus + gpus - spec.gpus).pools, strict=True
        ):
            pools[at] = pool
        return tuple(pools)
    if (resized := spec.resized(gpus, floors)).gpus == gpus:
        return resized.pools
    return (replace(pools[0], name="all", gpus=gpus, gpu_type="", partitions=(ANY,)),)


def _by_type_and_partition(record: LoggedRuns) -> list[list[_Group]]:
    """For each type, a group for each partition. A job with no type has its partition's usual."""
    types, partitions = (
        [texts[row].casefold() for row in record.rows.tolist()]
        for texts in map(record.trace.texts, ("gpu_type", "partition"))
    )
    counts = Counter((name, kind) for name, kind in zip(partitions, types, strict=True) if kind)
    usual = {name: kind for (name, kind), _ in reversed(counts.most_common())}
    places: dict[str, dict[str, list[int]]] = {}
    for at, (kind, name) in enumerate(zip(types, partitions, strict=True)):
        places.setdefault(kind or usual.get(name, ""), {}).setdefault(name, []).append(at)
    return [
        [_Group(kind, name.split(","), np.array(jobs)) for name, jobs in sorted(by_name.items())]
        for kind, by_name in sorted(places.items())
    ]


def _merged(record: LoggedRuns, groups: list[_Group]) -> list[_Group]:
    pools: list[_Group] = []
    for group in sorted(groups, key=lambda one: -_peak(record, one.jobs)):
        sharing = (at for at, pool in enumerate(pools) if _shares_gpus(record, pool, group))
        if (at := next(sharing, None)) is None:
            pools.append(group)
        else:
            pools[at] = _joined([pools[at], group])
    return pools


def _shares_gpus(record: LoggedRuns, pool: _Group, other: _Group) -> bool:
    """If they do, their sum keeps meeting a ceiling, which it passes if one is shifted in time."""
    if "" in (*pool.partitions, *other.partitions) or {*pool.partitions} & {*other.partitions}:
        return True
    if len(pool.jobs) < _FEWEST_JOBS:
        return False
    both = np.r_[pool.jobs, other.jobs]
    joint = _peak(record, both)
    if len(other.jobs) < _FEWEST_JOBS:
        return joint <= _peak(record, pool.jobs)
    if joint >= _peak(record, pool.jobs) + _peak(record, other.jobs):
        return False
    first_s, span_s = record.start_s.min(), np.ptp(record.start_s) + 1
    shifted = []
    for shift in _SHIFTS:
        moved_s = (record.start_s[other.jobs] - first_s + shift * span_s) % span_s + first_s
        starts_s = np.r_[record.start_s[pool.jobs], moved_s]
        ends_s = starts_s + (record.end_s - record.start_s)[both]
        shifted.append(Steps.summing(starts_s, ends_s, record.gpus[both]))
    real_s, *others_s = (_time_from_s(held, joint) for held in (record.held(both), *shifted))
    is_ceiling = joint < np.median([held.peak() for held in shifted])
    return joint <= _peak(record, pool.jobs) or bool(
        is_ceiling and 2 * real_s >= np.median(others_s)
    )


def _time_from_s(held: Steps, gpus: float) -> float:
    return float(np.diff(held.times_s) @ (held.levels >= gpus))


def _joined(groups: list[_Group]) -> _Group:
    partitions = [name for group in groups for name in group.partitions]
    return _Group(groups[0].gpu_type, partitions, np.concatenate([one.jobs for one in groups]))


def _peak(record: LoggedRuns, jobs: Ints) -> int:
    return int(max(record.held(jobs).peak(_OVERLAP_S), record.gpus[jobs].max()))


def _is_often_full(record: LoggedRuns, group: _Group, pool: Pool) -> bool:
    held = record.held(group.jobs)
    return bool(_time_from_s(held, _FULL * pool.gpus) > _OFTEN * np.ptp(held.times_s))


def _queues_when_full(record: LoggedRuns, group: _Group, pool: Pool) -> bool:
    """Whether it was often full, and most of its jobs' waiting passed while it was."""
    held = record.held(group.jobs)
    full = Steps(held.times_s, (held.levels >= _FULL * pool.gpus).astype(float))
    ready_s, start_s = record.ready_s[group.jobs], record.start_s[group.jobs]
    is_cause = 2 * full.time_within_s(ready_s, start_s).sum() > (start_s - ready_s).sum()
    return bool(is_cause) and _is_often_full(record, group, pool)


def _pool(
    record: LoggedRuns, group: _Group, groups: list[_Group], gpus: int | None, per_node: int | None
) -> Pool:
    peak = _peak(record, group.jobs)
    nodes = record.trace.amounts("nodes")[record.rows[group.jobs]]
    is_alone = len(groups) == 1
    per_node = per_node or _node_size(
        record.gpus[group.jobs], nodes, gpus if is_alone and gpus else peak
    )
    size = max(-(-peak // per_node), int(np.nan_to_num(nodes).max())) * per_node
    partitions = sorted(set(filter(None, group.partitions)))
    names = [group.gpu_type, "+".join(partitions[:3])]
    if sum(other.gpu_type == group.gpu_type for other in groups) == 1 and group.gpu_type:
        names.pop()
    name = "-".join(dict.fromkeys(filter(None, names))) or "all"
    serves = (ANY,) if is_alone or not partitions else tuple(partitions)
    return Pool(name, size, per_node, group.gpu_type, serves, is_inferred=True)


def _node_size(gpus: Floats, nodes: Floats, total: int) -> int:
    """Jobs on several nodes tend to fill them. Otherwise it is a usual size that holds the most."""
    each = np.ceil(gpus / nodes)
    most = int(np.nan_to_num(each).max())
    if most > 1 and ((each == most) & (nodes > 1)).any():
        return most
    if most >= GPUS_PER_NODE // 2:
        return 1 << (most - 1).bit_length()
    usual = (size for size in (GPUS_PER_NODE, 4, 2, 1) if size >= most and not total % size)
    return next(usual, GPUS_PER_NODE)
