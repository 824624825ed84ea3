"""Inferring a cluster's pools, limits, outages and preemption from what its log shows."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from elastic.clusters.cpu_jobs import cpu_jobs_by_pools
from elastic.clusters.history import OVERLAP_S, LoggedRuns
from elastic.clusters.limits import ANY, Limit
from elastic.clusters.spec import ClusterSpec, Outage, Partition, Pool, PreemptMode, Qos
from elastic.common.defaults import GPUS_PER_NODE
from elastic.common.tables import Bools, Floats, Ints
from elastic.sites.slurm import states
from elastic.traces.steps import Steps

_MAX_POOLS = 64
_MIN_JOBS_TO_TEST = 30  # of a partition, to test whether it shares its GPUs
_TIME_SHIFTS = (0.13, 0.29, 0.41, 0.59, 0.71, 0.87)  # shares of the log's span
_FULL_SHARE = 0.95  # of a pool's GPUs
_OFTEN_SHARE = 0.01  # of the log's span
_MAX_UNSEEN_RATIO = 1.25  # of all GPUs to those seen in use; beyond it, a peak alone says little

_SCHEDULER_DELAY_S = 120.0  # a scheduler may take this long to use GPUs that have come free
_MIN_RELEASES = 3
_MIN_EXPLAINED_SHARE = 0.6  # of the time that a group's jobs waited beside idle GPUs
_MIN_ALIKE_LIMITS = 3
_ONE_USERS_SHARE = 0.95

_MIN_PREEMPTIONS, _MIN_PREEMPTED_SHARE = 3, 0.005  # of a partition's or a QOS's jobs
_MIN_EXCESS_SHARE = 0.3  # of the requeued runs, beyond the share of others that end so
_SPARED_JOBS = 10  # so many preemptions that were to be expected, and did not happen, show a rule

_MIN_OUTAGE_S = 3600
_MIN_JOBS_PER_OUTAGE = 50
_MAX_DOWN_SHARE = 1 / 3  # of the log's span


class _Group(NamedTuple):
    """Jobs that are taken to have run in one pool."""

    gpu_type: str
    partitions: list[str]
    jobs: Ints


def infer_pools(runs: LoggedRuns, gpus: int | None, gpus_per_node: int | None) -> tuple[Pool, ...]:
    """A pool for each type of GPU, and for each set of its partitions that share their GPUs.

    Each is as large as the most that it held, in whole nodes. Given `gpus`, they add up to that.
    """
    by_type = _by_type_and_partition(runs)
    groups = [group for of_type in by_type for group in _merge_sharing(runs, of_type)]
    if gpus and sum(runs.peak(group.jobs) for group in groups) > gpus:
        groups = [_joined(of_type) for of_type in by_type]
    largest_jobs = sum(runs.gpus[group.jobs].max() for group in groups)
    if len(groups) > _MAX_POOLS or (gpus and largest_jobs > gpus):
        groups = [_Group("", [], np.arange(len(runs)))]
    pools = [_pool_of(runs, group, groups, gpus, gpus_per_node) for group in groups]
    return _resized(runs, groups, pools, gpus) if gpus else tuple(pools)


def _by_type_and_partition(runs: LoggedRuns) -> list[list[_Group]]:
    """For each type, a group for each partition. A job with no type has its partition's usual."""
    types, partitions = runs.trace.texts("gpu_type"), runs.trace.texts("partition")
    asked = [(partitions[row].casefold(), types[row].casefold()) for row in runs.rows.tolist()]
    usual_types: dict[str, str] = {}
    for (partition, gpu_type), _ in Counter(asked).most_common():
        if gpu_type:
            usual_types.setdefault(partition, gpu_type)
    jobs: dict[str, dict[str, list[int]]] = {}
    for job, (partition, gpu_type) in enumerate(asked):
        of_type = jobs.setdefault(gpu_type or usual_types.get(partition, ""), {})
        of_type.setdefault(partition, []).append(job)
    return [
        [_Group(gpu_type, name.split(","), np.array(own)) for name, own in sorted(of_type.items())]
        for gpu_type, of_type in sorted(jobs.items())
    ]


def _merge_sharing(runs: LoggedRuns, groups: list[_Group]) -> list[_Group]:
    """Join each group, from the largest down, to the first one whose GPUs it shares."""
    merged: list[_Group] = []
    for group in sorted(groups, key=lambda one: -runs.peak(one.jobs)):
        for at, larger in enumerate(merged):
            if _shares_gpus(runs, larger, group):
                merged[at] = _joined([larger, group])
                break
        else:
            merged.append(group)
    return merged


def _joined(groups: list[_Group]) -> _Group:
    partitions = [name for group in groups for name in group.partitions]
    return _Group(groups[0].gpu_type, partitions, np.concatenate([one.jobs for one in groups]))


def _shares_gpus(runs: LoggedRuns, larger: _Group, other: _Group) -> bool:
    """Whether two groups ran on the same GPUs.

    If they did, their sum keeps meeting a ceiling, which it passes once one is shifted in time.
    """
    if "" in larger.partitions + other.partitions or {*larger.partitions} & {*other.partitions}:
        return True
    if len(larger.jobs) < _MIN_JOBS_TO_TEST:
        return False
    both = np.r_[larger.jobs, other.jobs]
    joint_peak, own_peak = runs.peak(both), runs.peak(larger.jobs)
    if joint_peak <= own_peak:
        return True
    if len(other.jobs) < _MIN_JOBS_TO_TEST or joint_peak >= own_peak + runs.peak(other.jobs):
        return False
    first_s, span_s = runs.start_s.min(), np.ptp(runs.start_s) + 1
    shifted = []
    for shift in _TIME_SHIFTS:
        moved_s = (runs.start_s[other.jobs] - first_s + shift * span_s) % span_s + first_s
        starts_s = np.r_[runs.start_s[larger.jobs], moved_s]
        ends_s = starts_s + (runs.end_s - runs.start_s)[both]
        shifted.append(Steps.summing(starts_s, ends_s, runs.gpus[both]))
    is_ceiling = joint_peak < np.median([held.peak() for held in shifted])
    by_chance_s = np.median([_time_at_least_s(held, joint_peak) for held in shifted])
    return bool(is_ceiling and 2 * _time_at_least_s(runs.held(both), joint_peak) >= by_chance_s)


def _time_at_least_s(held: Steps, gpus: float) -> float:
    """For how long in all at least so many GPUs were held."""
    return float(np.diff(held.times_s) @ (held.levels >= gpus))


def _pool_of(
    runs: LoggedRuns, group: _Group, groups: list[_Group], gpus: int | None, per_node: int | None
) -> Pool:
    """The pool that just holds a group, named by its type and, if need be, its partitions."""
    is_alone = len(groups) == 1
    total_gpus = gpus if is_alone and gpus else runs.usual_peak(group.jobs)
    per_node = per_node or _node_size(runs, group.jobs, total_gpus)
    size = runs.peak_nodes(group.jobs, per_node) * per_node
    partitions = sorted(set(filter(None, group.partitions)))
    words = [group.gpu_type]
    if not group.gpu_type or sum(one.gpu_type == group.gpu_type for one in groups) > 1:
        words.append("+".join(partitions[:3]))
    name = "-".join(dict.fromkeys(filter(None, words))) or "all"
    serves = (ANY,) if is_alone or not partitions else tuple(partitions)
    return Pool(name, size, per_node, group.gpu_type, serves, is_inferred=True)


def _node_size(runs: LoggedRuns, jobs: Ints, total_gpus: int) -> int:
    """The GPUs of the nodes that these jobs ran on.

    Jobs on several nodes tend to fill them. Otherwise it is a usual size that holds every job.
    """
    nodes = runs.trace.amounts("nodes")[runs.rows[jobs]]
    per_node = np.ceil(runs.gpus[jobs] / nodes)
    most = int(np.nan_to_num(per_node).max())
    if most > 1 and ((per_node == most) & (nodes > 1)).any():
        return most
    if most >= GPUS_PER_NODE // 2:
        return 1 << (most - 1).bit_length()  # the next power of two
    usual = (size for size in (GPUS_PER_NODE, 4, 2, 1) if size >= most and not total_gpus % size)
    return next(usual, GPUS_PER_NODE)


def _resized(
    runs: LoggedRuns, groups: list[_Group], pools: list[Pool], gpus: int
) -> tuple[Pool, ...]:
    """The groups' pools, grown or shrunk to `gpus` in all, or else one pool of that size."""
    spec = ClusterSpec(tuple(pools))
    # GPUs that the log never shows in use are not in a pool that was often full.
    is_full = _is_often_full if gpus <= _MAX_UNSEEN_RATIO * spec.gpus else _queues_when_full
    roomy = [at for at, group in enumerate(groups) if not is_full(runs, group, pools[at])]
    if roomy and spec.gpus < gpus:
        growing = ClusterSpec(tuple(pools[at] for at in roomy))
        grown = growing.resized(growing.gpus + gpus - spec.gpus)
        by_index = dict(zip(roomy, grown.pools, strict=True))
        return tuple(by_index.get(at, pool) for at, pool in enumerate(pools))
    resized = spec.resized(gpus, [int(runs.gpus[group.jobs].max()) for group in groups])
    if resized.gpus == gpus:
        return resized.pools
    return (replace(pools[0], name="all", gpus=gpus, gpu_type="", partitions=(ANY,)),)


def _is_often_full(runs: LoggedRuns, group: _Group, pool: Pool) -> bool:
    held = runs.held(group.jobs)
    full_s = _time_at_least_s(held, _FULL_SHARE * pool.gpus)
    return bool(full_s > _OFTEN_SHARE * np.ptp(held.times_s))


def _queues_when_full(runs: LoggedRuns, group: _Group, pool: Pool) -> bool:
    """Whether a pool was often full, and most of its jobs' waiting passed while it was."""
    held = runs.held(group.jobs)
    full = Steps(held.times_s, (held.levels >= _FULL_SHARE * pool.gpus).astype(float))
    ready_s, start_s = runs.ready_s[group.jobs], runs.start_s[group.jobs]
    is_cause = 2 * full.time_within_s(ready_s, start_s).sum() > (start_s - ready_s).sum()
    return bool(is_cause) and _is_often_full(runs, group, pool)


def infer_limits(runs: LoggedRuns, spec: ClusterSpec) -> tuple[Limit, ...]:
    """The limits on accounts, QOSs and users that the log shows as plateaus.

    Every group has a peak. It is a limit if the group's jobs waited at it beside idle GPUs, and
    started just as others of the group ended. A limit that several groups have, and that none
    passed, is taken to be everyone's.
    """
    test, limits = _PlateauTest(runs, spec), list[Limit]()
    users = np.unique(runs.trace.user, return_inverse=True)[1][runs.rows]
    for label in ("account", "qos", "user"):
        groups = {name: jobs for name, jobs in runs.jobs_by(label).items() if name}
        for key, counts_jobs in (("max_gpus", False), ("max_jobs", True)):
            peaks = {name: runs.peak(own, counts_jobs=counts_jobs) for name, own in groups.items()}
            bounds = {
                name: peak
                for name, peak in peaks.items()
                if label == "user"
                or not _is_one_users_peak(runs, groups[name], peak, users, counts_jobs)
                if test.is_limit(groups[name], peak, counts_jobs)
            }
            top = max(peaks.values(), default=0)
            # A limit on one user that no other passed is likelier a QOS's than that user's own.
            least_alike = 1 if label == "user" and len(groups) > 1 else _MIN_ALIKE_LIMITS
            if list(bounds.values()).count(top) >= least_alike:
                bounds = {ANY: top} | {name: most for name, most in bounds.items() if most != top}
            for name, most in bounds.items():
                bound: dict[str, Any] = {key: most}
                limits.append(Limit({label: (name,)}, **bound, is_inferred=True))
    return tuple(limits)


def _is_one_users_peak(
    runs: LoggedRuns, jobs: Ints, peak: int, users: Ints, counts_jobs: bool
) -> bool:
    """Whether one user bore nearly all of a group's waiting, and reached its peak alone."""
    waited_s = np.bincount(users[jobs], (runs.start_s - runs.ready_s)[jobs])
    is_theirs = users == waited_s.argmax()
    if is_theirs.all() or waited_s.max() < _ONE_USERS_SHARE * waited_s.sum():
        return False
    return runs.peak(is_theirs, counts_jobs=counts_jobs) == peak


class _PlateauTest:
    """Tests whether groups' peaks are limits. A wait that one limit explains shows no other."""

    def __init__(self, runs: LoggedRuns, spec: ClusterSpec) -> None:
        self._runs = runs
        self._idle: list[Steps] = []
        self._idle_of_job = np.full(len(runs), -1)
        for jobs, idle in runs.idle_by_pools(spec):
            self._idle_of_job[jobs] = len(self._idle)
            self._idle.append(idle)
        self._is_unexplained = (runs.start_s > runs.ready_s) & (self._idle_of_job >= 0)
        # A plateau that the whole cluster never passed may be its size, if that is not known.
        is_size_known = not any(pool.is_inferred for pool in spec.pools)
        self._cluster_peak = np.inf if is_size_known else runs.held().peak(OVERLAP_S)

    def is_limit(self, jobs: Ints, peak: int, counts_jobs: bool) -> bool:
        """Whether a group's peak is a limit. If so, the waits that it explains are used up."""
        runs, waited = self._runs, jobs[self._is_unexplained[jobs]]
        if len(waited) < _MIN_RELEASES or runs.peak(jobs) >= self._cluster_peak:
            return False
        held = runs.held(jobs, counts_jobs=counts_jobs)
        needs = np.ones(len(waited)) if counts_jobs else runs.gpus[waited]
        ready_s, start_s = runs.ready_s[waited], runs.start_s[waited]
        # A job is released if it starts just as another of its group ends and so makes room.
        ends_s = np.r_[-np.inf, np.sort(runs.end_s[jobs])]
        last_end_s = ends_s[np.searchsorted(ends_s, start_s, "right") - 1]
        is_released = (start_s - last_end_s <= _SCHEDULER_DELAY_S) & (ready_s < last_end_s)
        is_released &= held.at(last_end_s - OVERLAP_S) + needs > peak
        if len(set(last_end_s[is_released])) < _MIN_RELEASES:
            return False
        beside_idle_s, at_peak_s = self._waits_s(waited, held, peak - needs)
        is_released &= at_peak_s > np.minimum(_SCHEDULER_DELAY_S, (start_s - ready_s) / 2)
        is_explained = at_peak_s.sum() >= _MIN_EXPLAINED_SHARE * beside_idle_s.sum()
        if len(set(last_end_s[is_released])) < _MIN_RELEASES or not is_explained:
            return False
        self._is_unexplained[waited[at_peak_s > beside_idle_s / 2]] = False
        return True

    def _waits_s(self, jobs: Ints, held: Steps, rooms: Floats) -> tuple[Floats, Floats]:
        """How long each job waited beside enough idle GPUs, and the part of that at the peak.

        A job is at the peak while its group has `held` more than that job's entry in `rooms`.
        """
        runs = self._runs
        beside_idle_s, at_peak_s = np.zeros((2, len(jobs)))
        kinds = np.array([self._idle_of_job[jobs], runs.gpus[jobs], rooms]).T
        for at, gpus, room in np.unique(kinds, axis=0):
            own, idle = (kinds == (at, gpus, room)).all(axis=1), self._idle[int(at)]
            ready_s, start_s = runs.ready_s[jobs[own]], runs.start_s[jobs[own]]
            first, stop = np.searchsorted(idle.times_s, [ready_s.min(), start_s.max()])
            times_s = idle.times_s[max(first - 1, 0) : stop + 1]
            fits = idle.levels[max(first - 1, 0) :][: len(times_s) - 1] >= gpus
            at_peak = fits & (held.at(times_s[:-1]) > room)
            beside_idle_s[own] = Steps(times_s, fits.astype(float)).time_within_s(ready_s, start_s)
            at_peak_s[own] = Steps(times_s, at_peak.astype(float)).time_within_s(ready_s, start_s)
        return beside_idle_s, at_peak_s


def infer_outages(runs: LoggedRuns, spec: ClusterSpec) -> Iterator[Outage]:
    """An outage of every node for each stretch of over an hour in which jobs only waited.

    A stretch that a known reservation or drain explains is left out.
    """
    held = _running_on_gpu_nodes(runs, spec)
    is_empty = (np.diff(held.times_s) > 0) & (held.levels == 0)
    starts_s, ends_s = held.times_s[:-1][is_empty], held.times_s[1:][is_empty]
    waiting = Steps.summing(runs.ready_s, runs.start_s, np.ones(len(runs)))
    waited_s = waiting.time_within_s(starts_s, ends_s)
    down_s, ends_s = waited_s[waited_s > _MIN_OUTAGE_S], ends_s[waited_s > _MIN_OUTAGE_S]
    # Jobs that often wait on an empty cluster are held by something else.
    are_many = len(down_s) > max(2, len(runs) / _MIN_JOBS_PER_OUTAGE)
    if are_many or (len(down_s) > 1 and down_s.sum() > _MAX_DOWN_SHARE * np.ptp(held.times_s)):
        return
    nodes, closures = tuple(range(len(spec.node_sizes()))), (*spec.reservations, *spec.drains)
    for start_s, end_s in zip((ends_s - down_s).round(3).tolist(), ends_s.tolist(), strict=True):
        # Before maintenance, long jobs rightly wait on idle nodes until it is over.
        reopened = [one for one in closures if start_s < one.end_s <= end_s + OVERLAP_S]
        if 2 * len({node for one in reopened for node in one.nodes}) <= len(nodes):
            yield Outage(start_s, end_s, nodes, is_inferred=True)


def _running_on_gpu_nodes(runs: LoggedRuns, spec: ClusterSpec) -> Steps:
    """How many jobs ran on the cluster's nodes over time, with those that had no GPU."""
    trace = runs.trace
    rows = np.concatenate([runs.rows[:0], *cpu_jobs_by_pools(trace, spec).values()])
    wait_s = trace.amounts("logged_wait_s")
    rows = rows[wait_s[rows] >= 0]
    start_s = trace.submit_time[rows] + wait_s[rows]
    starts_s = np.r_[runs.start_s, start_s]
    ends_s = np.r_[runs.end_s, start_s + trace.duration[rows]]
    return Steps.summing(starts_s, ends_s, np.ones(len(starts_s)))


def _requeued_for_others(runs: LoggedRuns) -> Bools:
    """Which runs were requeued just as a new job started, if that happened too often for chance."""
    is_requeued = runs.trace.in_state(states.REQUEUED)[runs.rows]
    if is_requeued.all() or not is_requeued.any():
        return np.zeros(len(runs), bool)
    is_prompt = runs.start_s - runs.ready_s <= _SCHEDULER_DELAY_S
    starts_s = np.r_[np.sort(runs.start_s[is_prompt]), np.inf]
    next_s = starts_s[np.searchsorted(starts_s, runs.end_s - OVERLAP_S)]
    gave_way = next_s - runs.end_s <= _SCHEDULER_DELAY_S
    excess = gave_way[is_requeued].mean() - gave_way[~is_requeued].mean()
    found: Bools = is_requeued & gave_way & (excess > _MIN_EXCESS_SHARE)
    return found


def infer_preemption(runs: LoggedRuns) -> tuple[tuple[Partition, ...], tuple[Qos, ...]]:
    """The partitions whose jobs were preempted; or their QOSs, where others there never were."""
    trace = runs.trace
    is_preempted = trace.in_state(states.PREEMPTED)[runs.rows] | _requeued_for_others(runs)
    is_requeued = trace.is_earlier_run()[runs.rows]
    by_qos, partitions, victims = runs.jobs_by("qos"), [], dict[str, PreemptMode]()

    def mode_of(jobs: Ints) -> PreemptMode | None:
        preempted = jobs[is_preempted[jobs]]
        if len(preempted) < max(_MIN_PREEMPTIONS, _MIN_PREEMPTED_SHARE * len(jobs)):
            return None
        return "requeue" if 2 * is_requeued[preempted].sum() > len(preempted) else "cancel"

    by_partition = runs.jobs_by("partition")
    for name, jobs in by_partition.items():
        own_qos = {qos: np.intersect1d(jobs, own) for qos, own in by_qos.items() if qos}
        modes = {qos: mode for qos, own in own_qos.items() if (mode := mode_of(own))}
        hit = np.concatenate([jobs[:0], *(own_qos[qos] for qos in modes)])
        expected = is_preempted[hit].sum() / max(len(hit), 1) * (len(jobs) - len(hit))
        if modes and (expected >= _SPARED_JOBS or len(by_partition) == 1):
            victims |= modes
        elif name and len(by_partition) > 1 and (mode := mode_of(jobs)):
            partitions.append(Partition(name, 0, mode, is_inferred=True))
    others = [name for name in by_qos if name and name not in victims] if victims else []
    qos = [Qos(name, (), mode, is_inferred=True) for name, mode in victims.items() if others]
    return tuple(partitions), (
        *qos,
        *(Qos(name, tuple(victims), is_inferred=True) for name in others),
    )
