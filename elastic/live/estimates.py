"""What a job's runs so far say of its progress, its finish and the cost of restarting it."""

from collections.abc import Collection
from statistics import median

from elastic.live.records import JobRecord, Run, Setting

NOTABLE_CHANGE = 0.15  # of a step's log time, within one run
LATEST_WAITS = 5


def share_done(record: JobRecord, length_s: float | None, now_s: float) -> float | None:
    """As the job reports it, or else by the clock."""
    spec, status, run = record.spec, record.status, record.run
    if status and status.share_done is not None:
        return status.share_done
    if status and spec.samples:
        return min(1.0, status.samples / spec.samples)
    if length_s and run and run.started_s is not None and not spec.elastic:
        return min(1.0, (now_s - run.started_s) / length_s)
    return None


def finish_s(record: JobRecord, length_s: float | None, setting: Setting) -> float | None:
    """If it keeps the GPUs that it has."""
    run = record.run
    if not run or run.started_s is None:
        return None
    if (status := run.status) and status.step_s and (share := share_done(record, None, 0)):
        steps = status.samples * (1 / share - 1) / status.batch
        return status.written_s - setting.began_s + steps * status.step_s
    return run.started_s + length_s if length_s and not record.spec.elastic else None


def restart_s(
    record: JobRecord, waits_s: Collection[float], stated_s: float, setting: Setting
) -> float:
    """As its own runs measured it. Under Slurm, with the waits that our latest jobs have had."""
    if not record.spec.elastic:
        return stated_s
    own_s = measured_restart_s(record, setting)
    if not setting.is_slurm:
        return stated_s if own_s is None else own_s
    wait_s = median(waits_s) if waits_s else 0.0
    return max(stated_s, wait_s) if own_s is None else own_s + wait_s


def measured_restart_s(record: JobRecord, setting: Setting) -> float | None:
    """From a run's start to its first step, and from the request to save until it is gone."""
    starts_s = [start_s for run in record.runs if (start_s := _start_s(run, setting)) is not None]
    stops_s = [
        run.ended_s - run.asked_s
        for run in record.runs
        if run.end == "paused"
        and run.ended_s
        and run.asked_s
        and run.status
        and run.status.first_step_s - setting.began_s < run.asked_s
    ]
    return median(starts_s) + median(stops_s or [0.0]) if starts_s else None


def _start_s(run: Run, setting: Setting) -> float | None:
    if run.started_s is None or not run.status:
        return None
    return max(0.0, run.status.first_step_s - setting.began_s - run.started_s)
