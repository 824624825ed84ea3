"""Judging how an attempt ended, and what that means for its job."""

import math
import re
import signal

from elastic.live.backends import Termination
from elastic.live.mailbox import GpuLimits, read_tail
from elastic.live.records import Attempt, AttemptEnd, JobRecord
from elastic.live.store import StateStore
from elastic.sites.slurm import states

_OUT_OF_MEMORY = re.compile(
    r"out of memory|MemoryError|can't allocate memory|ALLOC_FAILED|unable to find an engine", re.I
)
_ENDED_BY_SLURM = "PREEMPTED", "NODE_FAIL", "BOOT_FAIL", states.TIMEOUT, states.CANCELLED
_MAX_STALLED_ATTEMPTS = 5  # in a row, with no new checkpoint


def close_attempt(record: JobRecord, termination: Termination, store: StateStore) -> None:
    """Record how a job's active attempt ended, and end the job unless it is to run again."""
    attempt = record.attempts[-1]
    attempt.end, record.reason = _judge(record, termination, store)
    if attempt.end == "finished":
        record.ending = "finished"
    elif record.is_cancelled:
        record.ending, record.reason = "cancelled", ""
    elif attempt.end == "failed":
        record.failures += 1
        if record.failures > record.spec.retries:
            record.ending = "failed"
        else:
            record.reason += f", and is tried again ({record.failures} of {record.spec.retries})"


def apply_gpu_limits(record: JobRecord, limits: GpuLimits, total_gpus: int) -> bool:
    """Keep an elastic job to the GPU counts that its script can take. True if its limits changed.

    If its own range has none of those counts, it is left as it is, and fails in the script's words.
    """
    spec, before = record.spec, (record.min_gpus, record.max_gpus)
    least = max(limits.min_gpus or 1, record.min_gpus or 1, spec.min_gpus or 1)
    most = min(filter(None, (limits.max_gpus, record.max_gpus, spec.max_gpus, total_gpus)))
    if least <= most and limits.min_gpus:
        record.min_gpus = least
    if least <= most and limits.max_gpus:
        record.max_gpus = most
    return before != (record.min_gpus, record.max_gpus)


def _judge(record: JobRecord, ended: Termination, store: StateStore) -> tuple[AttemptEnd, str]:
    """How a job's last attempt ended, and the reason to show. The first rule that applies wins."""
    attempt, mailbox, state = record.attempts[-1], store.mailbox_of(record), ended.slurm_state
    if attempt.started_s is None:
        if state and attempt.killed_s is None and not attempt.base_id:
            return "failed", f"never started: Slurm says {state}"
        return "void", record.reason
    if attempt.status and attempt.status.state == "paused":
        return "paused", attempt.stop_reason or "saved at Slurm's warning"
    if _has_finished(attempt, ended) and not mailbox.was_cut_short():
        return "finished", "finished"
    if attempt.killed_s is not None:
        return ("cancelled" if record.is_cancelled else "failed"), attempt.stop_reason
    is_in_range = (record.min_gpus or 1) <= attempt.gpus <= (record.max_gpus or attempt.gpus)
    if not is_in_range and (limits := mailbox.get(GpuLimits)):
        return "unsuited", f"cannot run on {attempt.gpus}, and is queued again. {limits.reason}"
    log = read_tail(store.log_of(record), attempt.log_offset)
    is_out_of_memory = state == states.OUT_OF_MEMORY or _OUT_OF_MEMORY.search(log)
    if is_out_of_memory and (gpus := _fall_back(record)):
        return "out of memory", f"ran out of memory, and goes back to what fitted on {gpus}"
    if state in _ENDED_BY_SLURM:
        reason = f"was ended by Slurm ({state})"
    elif attempt.borrowed_gpus:
        return "interrupted", "ended on borrowed GPUs, and resumes from its last checkpoint"
    elif ended.exit is None:
        reason = "was lost, with no word of how it ended"
    else:
        return "failed", "ran out of memory" if is_out_of_memory else _describe(ended.exit.status)
    # Whoever cancelled it would not want it straight back.
    may_resume = record.spec.elastic and record.status and state != states.CANCELLED
    if may_resume and not _is_stalled(record):
        return "interrupted", f"{reason}, and resumes from its last checkpoint"
    return "failed", reason


def _has_finished(attempt: Attempt, ended: Termination) -> bool:
    """Whether the command exited with 0 by itself. One that is told to end may exit with 0 too."""
    if ended.exit is None or ended.exit.status:
        return False
    if attempt.killed_s is not None:
        return ended.exit.was_signalled is False and ended.slurm_state in ("", states.COMPLETED)
    if ended.slurm_state:
        return ended.slurm_state == states.COMPLETED
    is_forgotten_by_slurm = not attempt.devices
    return not (is_forgotten_by_slurm and ended.exit.was_signalled)


def _is_stalled(record: JobRecord) -> bool:
    """Whether a job's last few attempts have all ended with the same checkpoint."""
    latest = record.current_attempts[-_MAX_STALLED_ATTEMPTS:]
    saved_samples = {attempt.status.saved_samples if attempt.status else 0 for attempt in latest}
    return len(latest) == _MAX_STALLED_ATTEMPTS and len(saved_samples) == 1


def _fall_back(record: JobRecord) -> int | None:
    """After running out of memory, narrow a job's limits to the last layout that trained.

    Returns that layout's GPUs, or None if the job has no other layout to go back to.
    """
    spec, (*earlier, failed) = record.spec, record.current_attempts
    gpus, batch = spec.gpus, spec.batch or failed.batch
    local_batch = math.ceil(batch / gpus) if spec.batch else None
    for attempt in earlier:
        if attempt.status and attempt.end != "out of memory":
            gpus, batch, local_batch = attempt.gpus, attempt.batch, attempt.status.local_batch
    before = record.min_gpus, record.max_gpus, record.max_local_batch
    if failed.gpus < gpus:
        record.min_gpus = gpus
    if local_batch and failed.batch / failed.gpus > batch / gpus:
        record.max_local_batch = min(local_batch, record.max_local_batch or local_batch)
    elif failed.gpus > gpus:
        record.max_gpus = gpus
    is_narrower = before != (record.min_gpus, record.max_gpus, record.max_local_batch)
    return gpus if is_narrower and spec.elastic else None


def _describe(exit_status: int) -> str:
    if exit_status < 0:
        return f"was ended by a signal ({signal.strsignal(-exit_status)})"
    if exit_status > 0:
        return f"exited with status {exit_status}"
    return "was told to end before it had finished"
