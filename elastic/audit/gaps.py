"""What a log lacks, and how far that and the cluster's description limit its audit."""

from collections.abc import Iterator

import numpy as np

from elastic.audit.counting import Counted
from elastic.audit.findings import Waste
from elastic.compare.today import Today
from elastic.phrases import counted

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


def doubts_about(today: Today, waste: Waste, refused: int) -> Iterator[str]:
    """`refused` of the jobs could never run on this cluster."""
    gpus = today.spec.gpus
    if refused:
        yield (
            f"{counted(refused, 'job')} ran that this cluster could not, so its description is "
            "wrong. They are counted, but not replayed."
        )
    for use in filter(None, [waste.cluster, *waste.pools]):
        if use.peak_gpus > _MOST_OVER * use.gpus:
            yield (
                f"The log shows {use.peak_gpus:,} GPUs in use at once, and "
                f"{'the cluster' if use is waste.cluster else use.name} is said to have "
                f"{use.gpus:,}. Correct --gpus or the cluster file."
            )
            break
    if today.basis == "inferred":
        size = f" Each pool is as large as its busiest moment, which makes {gpus:,} GPUs."
        yield (
            f"Pools and limits are inferred from the log.{size * today.is_size_assumed} For a "
            "surer answer, give a --cluster file: `elastic cluster` makes one from Slurm's output."
        )


def notes_about(jobs: Counted) -> Iterator[str]:
    trace, count = jobs.trace, len(jobs.rows)
    for what, values in (("run time", jobs.gpu_hours), ("start", jobs.wait_s)):
        if 0 < (unknown := int(np.isnan(values).sum())) < count:
            yield f"The log has no {what} for {counted(unknown, 'job')}, which such figures omit."
    if (np.isnan(jobs.busy_share) & (trace.amounts("gpu_busy_share")[jobs.rows] >= 0)).any():
        yield (
            "On some type of GPU, gres/gpuutil is 0 for every job. Slurm likely cannot read it, "
            "so those jobs do not count as idle."
        )
