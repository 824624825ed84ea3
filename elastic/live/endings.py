"""What the end of a run means for its job."""

import re
import signal
from contextlib import suppress
from pathlib import Path

from elastic.live.backends import Gone
from elastic.live.mailbox import Mailbox, Needs
from elastic.live.records import JobRecord, Run, RunEnd
from elastic.sites.slurm import states

_OUT_OF_MEMORY = re.compile(
    r"out of memory|MemoryError|can't allocate memory|ALLOC_FAILED|unable to find an engine", re.I
)
_NOT_ITS_FAULT = ("PREEMPTED", "NODE_FAIL", "BOOT_FAIL", states.TIMEOUT)
_TAIL_BYTES = 2**16
_MOST_FRUITLESS = 5  # runs in a row that save nothing


def settle(record: JobRecord, gone: Gone, mailbox: Mailbox, log: Path) -> None:
    """Close the record's run, and end the job unless it is to run again."""
    run = record.run
    assert run
    run.end, record.reason = _end_of(record, run, gone, mailbox, log)
    if record.is_cancelled and run.end != "finished":
        record.ending, record.reason = "cancelled", ""
    elif run.end == "finished":
        record.ending = "finished"
    elif run.end == "failed":
        record.failures += 1
        if record.failures > record.spec.retries:
            record.ending = "failed"
        else:
            record.reason += f", and is tried again ({record.failures} of {record.spec.retries})"


def narrow(record: JobRecord, needs: Needs, most_gpus: int) -> bool:
    """Keep an elastic job to the counts that its script can take. True if that is news.

    If its own range leaves none of them, it stays as it is, and fails with the script's words.
    """
    spec, before = record.spec, (record.min_gpus, record.max_gpus)
    least = max(needs.min_gpus or 1, record.min_gpus or 1, spec.min_gpus or 1)
    most = min(filter(None, (needs.max_gpus, record.max_gpus, spec.max_gpus, most_gpus)))
    if not spec.elastic or least > most:
        return False
    if needs.min_gpus:
        record.min_gpus = least
    if needs.max_gpus:
        record.max_gpus = most
    return before != (record.min_gpus, record.max_gpus)


def tail_of(log: Path, offset: int) -> str:
    with suppress(OSError), log.open("rb") as stream:
        stream.seek(max(offset, log.stat().st_size - _TAIL_BYTES))
        return stream.read().decode(errors="replace")
    return ""


def _end_of(
    record: JobRecord, run: Run, gone: Gone, mailbox: Mailbox, log: Path
) -> tuple[RunEnd, str]:
    state, said = gone.slurm_state, run.status.state if run.status else None
    if run.started_s is None:
        if state and run.killed_s is None:
            return "failed", f"never started: Slurm says {state}"
        return "void", record.reason
    if said == "paused":
        return "paused", run.stop_reason or "saved before Slurm's time limit"
    if _has_finished(run, gone) and not mailbox.was_cut_short():
        return "finished", "finished"
    if run.killed_s is not None:
        return ("cancelled" if record.is_cancelled else "failed"), run.stop_reason
    is_in_range = (record.min_gpus or 1) <= run.gpus <= (record.max_gpus or run.gpus)
    if not is_in_range and (needs := mailbox.needs()):
        return "unsuited", f"cannot run on {run.gpus}, and is queued again. {needs.reason}"
    is_oom = state == states.OUT_OF_MEMORY or _OUT_OF_MEMORY.search(tail_of(log, run.log_offset))
    if is_oom and (went_back := _go_back(record, run)):
        return "out of memory", f"ran out of memory, and goes back to {went_back}"
    if state in (*_NOT_ITS_FAULT, states.CANCELLED):
        how = f"was ended by Slurm ({state})"
    elif gone.exit is None:
        how = "was lost, with no word of how it ended"
    else:
        return "failed", "ran out of memory" if is_oom else _in_words(gone.exit.status)
    latest = record.current_runs[-_MOST_FRUITLESS:]
    saved = [one.status.saved_samples if one.status else 0 for one in latest]
    is_fruitless = len(saved) == _MOST_FRUITLESS and len(set(saved)) == 1
    # Whoever cancelled it would not want it straight back.
    if record.spec.elastic and record.status and state != states.CANCELLED and not is_fruitless:
        return "interrupted", f"{how}, and resumes from its last checkpoint"
    return "failed", how


def _has_finished(run: Run, gone: Gone) -> bool:
    """A command that is told to end may exit with 0 too. One that got there first has finished."""
    if gone.exit is None or gone.exit.status:
        return False
    if run.killed_s is not None:
        return gone.exit.was_signalled is False and gone.slurm_state in ("", states.COMPLETED)
    if gone.slurm_state:
        return gone.slurm_state == states.COMPLETED
    is_forgotten_by_slurm = not run.devices
    return not (is_forgotten_by_slurm and gone.exit.was_signalled)


def _go_back(record: JobRecord, run: Run) -> str:
    """Narrow the job's limits to the last layout that trained. Gives that, if it is another."""
    earlier = reversed(record.current_runs[:-1])
    trained = (one for one in earlier if one.status and one.end != "out of memory")
    good, spec = next(trained, None), record.spec
    gpus, batch = (good.gpus, good.batch) if good else (spec.gpus, spec.batch or run.batch)
    before = record.min_gpus, record.max_gpus, record.max_local_batch
    if run.gpus < gpus:
        record.min_gpus = gpus
    if run.batch / run.gpus > batch / gpus and (good or spec.batch):
        fitted = good.status.local_batch if good and good.status else -(-batch // gpus)
        record.max_local_batch = min(fitted, record.max_local_batch or fitted)
    elif run.gpus > gpus:
        record.max_gpus = gpus
    is_narrower = before != (record.min_gpus, record.max_gpus, record.max_local_batch)
    return f"what fitted on {gpus}" if is_narrower and spec.elastic else ""


def _in_words(status: int) -> str:
    if status < 0:
        return f"was ended by a signal ({signal.strsignal(-status)})"
    return f"exited with status {status}" if status else "was told to end before it had finished"
