"""What `elastic jobs` may ask of a job, and what that does to it."""

from collections.abc import Callable

from elastic.live import edits
from elastic.live.ledger import Wish
from elastic.live.records import JobRecord


def obstacle_to(wish: Wish, record: JobRecord) -> str:
    """Why the wish makes no sense now, to follow the job's name. Empty if it does."""
    if wish in ("resume", "restart"):
        return "" if record.status and not (record.run or record.ending) else "is not paused"
    if record.ending == "not run":
        return "" if wish == "cancel" else f"{record.reason}. Once that one finishes, it runs"
    if wish == "cancel" and not record.ending:
        return ""
    if wish == "retry" and record.ending != "finished":
        return "" if record.ending else "has not ended"
    return f"has already ended ({record.ending})"


def grant(wish: Wish, record: JobRecord, warn: Callable[[str], None]) -> bool:
    """False if it changes nothing, since the job has moved on or has been asked already."""
    if obstacle_to(wish, record) or (wish == "cancel" and record.is_cancelled):
        return False
    if wish == "cancel":
        record.is_cancelled, record.is_held = True, False
        record.ending = None if record.run else "cancelled"
        record.reason = "is being cancelled" if record.run else ""
    elif wish == "retry":
        record.ending, record.is_cancelled, record.failures = None, False, 0
        record.reason = "is to be tried again"
        edits.take_waiting_edit(record, warn)
    elif wish == "resume":
        edits.resume(record, record.edit or record.spec)
    else:
        edits.restart(record, record.edit or record.spec)
    return True
