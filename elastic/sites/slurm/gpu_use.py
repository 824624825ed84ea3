"""How busy jobs kept their GPUs, from the `gres/gpuutil` of their steps.

Slurm adds up a task's GPUs and keeps the highest reading, so this is the most that they were used.
"""

import re
from functools import cache

import numpy as np

from elastic.common.tables import Floats, Table
from elastic.sites.slurm import sacct

FIELDS = ("TRESUsageInTot", "TRESUsageInAve", "TRESUsageInMax")
"""The first is for the whole step, and the others for one of its tasks."""
_READING = re.compile(r"gres/gpuutil=(\d{1,20}(?:\.\d{1,9})?)(?![\w.])", re.I)
_SHORTEST_S = 60  # Slurm samples every 30 s, so a shorter job may have no reading but its first
_IMPOSSIBLE = 2  # times what the GPUs can do. Those that NVML cannot read give huge numbers


def busy_shares(rows: Table, gpus: Floats, nodes: Floats) -> Floats | None:
    """For each job among `rows`, from 0 to 1, or NaN. `gpus` and `nodes` are the jobs'."""
    readings = {
        field: np.array(list(map(cache(_reading), rows.text(field))))
        for field in FIELDS
        if field in rows
    }
    if "duration" not in rows or all(np.isnan(own).all() for own in readings.values()):
        return None
    ids = rows.text("job_id")
    is_head, head_of = sacct.owners(ids)
    is_job = np.array([not sacct.is_step(name) for name in ids])
    # A step whose job has no row of its own belongs to no job.
    job_of = np.where(is_job[is_head], np.cumsum(is_job[is_head]) - 1, len(gpus))[head_of]
    gpus, nodes = np.r_[gpus, 0][job_of], np.r_[nodes, 0][job_of]
    is_local = np.array([sacct.is_batch_step(name) or sacct.is_extern_step(name) for name in ids])
    tasks = rows.counts("NTasks", least=0, default=0)
    tasks = np.where(tasks > 0, tasks, np.where(is_local, 1, gpus))
    percent = np.full(len(rows), np.nan)
    for field, own in readings.items():
        percent = np.where(np.isnan(percent), own * (1 if field == FIELDS[0] else tasks), percent)
    is_read = percent <= 100 * gpus * np.maximum(_IMPOSSIBLE, tasks)
    is_wrong = ~is_read & ~np.isnan(percent)
    run_s = np.nan_to_num(rows.durations_s("duration", 1.0))

    def by_job(values: Floats) -> Floats:
        return np.bincount(job_of, values, is_job.sum() + 1)[:-1].astype(float)

    # The script's own step sees only the first node.
    is_known = by_job(is_read & ~(is_local & (nodes > 1))) > 0
    is_known &= (by_job(is_wrong) == 0) & (run_s[is_job] >= _SHORTEST_S)
    held_s = np.where(is_known, (gpus * run_s)[is_job], np.nan)
    busy_s = by_job(np.where(is_read, percent, 0) / 100 * run_s)
    return np.minimum(busy_s / np.where(held_s > 0, held_s, np.nan), 1)


def _reading(usage: str) -> float:
    return float(found[1]) if (found := _READING.search(usage)) else np.nan
