"""What a log lacks, and how far that and the cluster's description limit its audit."""

from collections.abc import Iterator

import numpy as np

from elastic.audit.counting import Counted
from elastic.audit.findings import Waste
from elastic.common.diagnostics import ASSUMPTION, DOUBT, WARNING, Diagnostic
from elastic.compare.today import Today

_TOLD_BY = {
    "logged_wait_s": ("Start", "how long jobs waited and why, and a check of the replay"),
    "account": ("Account", "waits by account, and the accounts' limits"),
    "user": ("User", "waits by user, and the users' limits"),
    "partition": ("Partition", "waits by partition, and the pools"),
    "state": ("State", "the GPU-hours of failed, timed-out and cancelled jobs"),
    "eligible_time": ("Eligible", "which waits were for a dependency or a hold"),
    "time_limit": ("Timelimit", "time limits against run times, and their effect on waits"),
    "qos": ("QOS", "waits by QOS, and its limits"),
    "gpu_busy_share": ("TRESUsageInTot", "the GPUs that jobs held but left idle"),
}
_MOST_OVER = 1.05  # real logs show a little more in use than there is, as one job follows another


def missing_fields(jobs: Counted) -> dict[str, str]:
    def has(column: str) -> bool:
        values = getattr(jobs.trace, column)
        if isinstance(values, np.ndarray):
            return not np.isnan(values[jobs.rows]).all()
        return any(values or ())

    return {field: gives for column, (field, gives) in _TOLD_BY.items() if not has(column)}


def doubts_about(today: Today, waste: Waste, refused: int) -> Iterator[Diagnostic]:
    """Doubts about today's cluster, on which `refused` of the log's jobs could never run."""
    if refused:
        yield Diagnostic("audit.refused_jobs", DOUBT, jobs=refused)
    for use in filter(None, [waste.cluster, *waste.pools]):
        if use.peak_gpus > _MOST_OVER * use.gpus:
            pool = None if use is waste.cluster else use.name
            yield Diagnostic(
                "audit.over_capacity", DOUBT, peak=use.peak_gpus, pool=pool, gpus=use.gpus
            )
            break
    if today.basis == "inferred":
        gpus, is_assumed = today.spec.gpus, today.is_size_assumed
        yield Diagnostic("audit.inferred_cluster", DOUBT, gpus=gpus, is_assumed=is_assumed)
    yield from (one.with_severity(DOUBT) for one in today.diagnostics if one.severity is WARNING)


def notes_about(jobs: Counted) -> Iterator[Diagnostic]:
    """What the counted figures omit, because the log does not have it for every job."""
    trace, count = jobs.trace, len(jobs.rows)
    for what, values in (("run time", jobs.gpu_hours), ("start", jobs.wait_s)):
        if 0 < (unknown := int(np.isnan(values).sum())) < count:
            yield Diagnostic("audit.missing_times", ASSUMPTION, what=what, jobs=unknown)
    if (np.isnan(jobs.busy_share) & (trace.amounts("gpu_busy_share")[jobs.rows] >= 0)).any():
        yield Diagnostic("audit.unread_gpu_use", ASSUMPTION)
