"""Whether the simulated baseline waits as the log's jobs really did, and if not, why."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from elastic.clusters.holds import held_share
from elastic.clusters.idle import idle_by_reach
from elastic.clusters.record import LoggedRuns
from elastic.clusters.seen import seen_sizes
from elastic.clusters.spec import ClusterSpec
from elastic.common.diagnostics import CRITICAL, DOUBT, Diagnostic
from elastic.common.tables import Ints
from elastic.traces.steps import Steps
from elastic.traces.trace import Trace

UNCHECKED = Diagnostic("compare.unchecked", DOUBT)
_TOLERANCE = 1 / 3
_SEEN_SHARE = 0.8
_LEAST_GAP_S, _LEAST_GAP_SHARE = 60.0, 0.02  # the share is of the mean completion time
_FIELDS = {
    "eligible_time": "Eligible",
    "time_limit": "Timelimit",
    "account": "Account",
    "qos": "QOS",
    "partition": "Partition",
}


@dataclass(frozen=True)
class BaselineCheck:
    """The waits are means, from submission to start."""

    logged_wait_s: float | None
    simulated_wait_s: float | None
    held_share: float | None
    """Of the logged wait, the part that the baseline is given and does not predict."""
    matches: bool | None
    """None if the log has no waits."""
    cause: str | None = None
    """Where it does not match: the likely reason, and what to supply."""


def check_baseline(
    trace: Trace, rows: Ints, spec: ClusterSpec, simulated_s: float | None
) -> BaselineCheck:
    wait_s = trace.amounts("logged_wait_s")[rows]
    if simulated_s is None or np.isnan(wait_s).all():
        return BaselineCheck(None, simulated_s, None, None)
    logged_s, run_s = float(np.nanmean(wait_s)), np.nan_to_num(trace.duration[rows]).mean()
    allowed_s = max(_TOLERANCE * logged_s, _LEAST_GAP_S, _LEAST_GAP_SHARE * (logged_s + run_s))
    matches = bool(abs(simulated_s - logged_s) <= allowed_s)
    explain = _too_short if simulated_s < logged_s else _too_long
    cause = None if matches else str(explain(LoggedRuns.of(trace), spec))
    return BaselineCheck(logged_s, simulated_s, held_share(trace, rows), matches, cause)


def about_mismatch(check: BaselineCheck, policy: str) -> Iterator[Diagnostic]:
    """The warning that opens an answer whose baseline, under `policy`, misses the log."""
    if check.matches is False:
        waits_s = {"logged_s": check.logged_wait_s, "simulated_s": check.simulated_wait_s}
        yield Diagnostic("compare.mismatch", CRITICAL, policy=policy, cause=check.cause, **waits_s)


def _too_short(record: LoggedRuns, spec: ClusterSpec) -> Diagnostic:
    idle_share = _share_beside_idle(record, spec)
    # Pools are busiest at different times, so the cluster's own peak says little of its size.
    if sum(seen_sizes(record, spec)) < _SEEN_SHARE * spec.gpus:
        is_guess = len(spec.pools) > 1 and any(pool.is_inferred for pool in spec.pools)
        sizes = {"peak": int(record.held().peak()), "gpus": spec.gpus}
        cause = Diagnostic("compare.gpus_unseen", CRITICAL, is_guess=is_guess, **sizes)
    elif idle_share > _TOLERANCE:
        cause = Diagnostic("compare.gpus_idle", CRITICAL, share=idle_share)
    else:
        cause = Diagnostic("compare.cluster_full", CRITICAL)
    absent = [field for name, field in _FIELDS.items() if getattr(record.trace, name) is None]
    fields = " and ".join(filter(None, [", ".join(absent[:-1]), *absent[-1:]]))
    return Diagnostic("compare.waits_too_short", CRITICAL, cause=cause, fields=fields)


def _too_long(record: LoggedRuns, spec: ClusterSpec) -> Diagnostic:
    if (peak := int(record.held().peak(least_s=1))) > spec.gpus:
        return Diagnostic("compare.cluster_larger", CRITICAL, peak=peak, gpus=spec.gpus)
    return Diagnostic("compare.rules_too_tight", CRITICAL)


def _share_beside_idle(record: LoggedRuns, spec: ClusterSpec) -> float:
    idle_s = 0.0
    for jobs, idle in idle_by_reach(record, spec):
        for gpus in np.unique(record.gpus[jobs]):
            own, fits = jobs[record.gpus[jobs] == gpus], Steps(idle.times_s, idle.levels - gpus + 1)
            idle_s += fits.time_within_s(record.ready_s[own], record.start_s[own]).sum()
    return float(idle_s / ((record.start_s - record.ready_s).sum() or 1))
