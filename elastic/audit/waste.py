"""GPU-hours that gave no result, and time limits that mislead the scheduler."""

from collections.abc import Iterator, Sequence

import numpy as np

from elastic.audit.counting import Counted, total
from elastic.audit.findings import HeldIdle, LimitUse, PoolUse, Waste
from elastic.clusters.idle import in_service
from elastic.clusters.record import LoggedRuns
from elastic.clusters.seating import Seating
from elastic.clusters.spec import ClusterSpec
from elastic.common.tables import Bools

_OVERLAP_S = 1.0  # a log's whole seconds can make one job start before the last has ended


def waste_in(jobs: Counted, record: LoggedRuns, spec: ClusterSpec, seating: Seating) -> Waste:
    whole, *pools = _pool_uses(record, spec, seating) if record.is_telling() else [None]
    return Waste(
        unfinished_gpu_hours=total(jobs.unfinished_gpu_hours),
        held_idle=_held_idle(jobs),
        cluster=whole,
        pools=[pool for pool in pools if pool],
        time_limits=_limit_use(jobs),
    )


def _held_idle(jobs: Counted) -> HeldIdle | None:
    if (idle_hours := total(jobs.gpu_hours * (1 - jobs.busy_share))) is None:
        return None
    is_read, is_unused = jobs.busy_share >= 0, jobs.busy_share == 0
    read_hours, unused_hours = (float(jobs.gpu_hours[one].sum()) for one in (is_read, is_unused))
    return HeldIdle(read_hours, idle_hours, int(is_unused.sum()), unused_hours)


def _limit_use(jobs: Counted) -> LimitUse | None:
    used = (jobs.trace.duration / jobs.trace.amounts("time_limit"))[jobs.rows]
    if not (known := used[used >= 0]).size:
        return None
    tenths = np.bincount(np.minimum(10 * known, 9).astype(int), minlength=10)
    return LimitUse(known.size, used.size - known.size, float(np.median(known)), tenths.tolist())


def _pool_uses(record: LoggedRuns, spec: ClusterSpec, seating: Seating) -> Iterator[PoolUse]:
    """The whole cluster's, then each pool's.

    After the last start the cluster only seems to empty, since the log lacks the next jobs.
    """
    first_s = record.trace.window_start_s
    first_s = record.ready_s.min() if first_s is None else first_s
    last_s = record.start_s.max() if record.start_s.max() > first_s else record.end_s.max()
    period_s = np.array([first_s, max(last_s, first_s + 1)])

    def use(name: str, pools: Sequence[int], jobs: Bools) -> PoolUse:
        held, hours = record.held(jobs), np.ptp(period_s) / 3600
        up, busy = (one.means(period_s)[0] for one in (in_service(record, spec, pools), held))
        gpus, peak = sum(spec.pools[at].gpus for at in pools), int(held.peak(_OVERLAP_S))
        return PoolUse(name, gpus, peak, float(up * hours), float(max(up - busy, 0) * hours))

    yield use("all", range(len(spec.pools)), np.ones(len(record), bool))
    seats = seating.of_row[record.rows]
    is_alone = np.array([len(seat.pools) == 1 for seat in seating.seats])[seats]
    for at, pool in enumerate(spec.pools):
        may_use = np.array([at in seat.pools for seat in seating.seats])[seats]
        if is_alone[may_use].all():
            yield use(pool.name, [at], may_use)
