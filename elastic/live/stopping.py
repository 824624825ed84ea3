"""Ending a run early: by asking it to save, or by killing it."""

import math
import time
from collections.abc import Callable

from elastic.common.phrases import exact_time
from elastic.live.backends import Backend
from elastic.live.ledger import Ledger
from elastic.live.records import JobRecord, Run, Setting

_GRACE_S = 10.0  # between asking a process to end and killing it
_PINNED_TIMEOUTS = 10  # before a job that goes on reporting is asked again


class Stopper:
    def __init__(
        self,
        ledger: Ledger,
        setting: Setting,
        backend: Backend,
        on_change: Callable[[JobRecord], None],
    ) -> None:
        self._ledger, self._setting, self._backend = ledger, setting, backend
        self._on_change = on_change
        self.now_s = 0.0

    def sees_to(self, record: JobRecord, run: Run) -> bool:
        """Go on with a stop that is due, under way or given up on. False if there is none."""
        spec = record.spec
        limit_s = spec.time_limit if not (spec.elastic or self._setting.is_slurm) else None
        can_save = run.status and run.pinned_s is None and run.killed_s is None
        if record.is_cancelled and not can_save:
            self.kill(record, run, "was cancelled")
        elif record.is_cancelled and run.asked_s is None:
            self.stop(record, run, "saves before it is cancelled")
        elif run.killed_s is not None:
            self.kill(record, run, run.stop_reason)
        elif limit_s and self.now_s > (run.started_s or math.inf) + limit_s:
            self.kill(record, run, f"reached its time limit of {exact_time(limit_s)}")
        elif run.pinned_s is not None:
            self._review_pin(record, run, run.pinned_s)
        elif run.asked_s is not None:
            self._await_saving(record, run, run.asked_s)
        else:
            return False
        return True

    def stop(self, record: JobRecord, run: Run, reason: str) -> None:
        mailbox = self._ledger.mailbox_of(record)
        if run.started_s is None and mailbox.claim(0, time.time()):
            self.kill(record, run, reason)
        elif record.spec.elastic and run.started_s is not None:
            run.asked_s, run.stop_reason = self.now_s, reason
            self._ledger.save(record)
            self._backend.ask_to_save(run, mailbox)

    def _await_saving(self, record: JobRecord, run: Run, asked_s: float) -> None:
        mailbox, status = self._ledger.mailbox_of(record), run.status
        is_answer = bool(status and status.written_s - self._setting.began_s > asked_s)
        if status and is_answer and status.save_error:
            why = f"could not save ({status.save_error})"
        elif self.now_s > asked_s + record.spec.save_timeout and (
            not status or status.state == "training"
        ):
            why = f"did not save within {exact_time(record.spec.save_timeout)}"
        else:
            if not mailbox.is_asked_to_save():  # a controller was killed just before it asked
                self._backend.ask_to_save(run, mailbox)
            return
        mailbox.withdraw()
        run.asked_s, run.pinned_s = None, self.now_s
        record.reason = f"{why}, so it is left running"
        self._ledger.save(record)
        self._on_change(record)

    def _review_pin(self, record: JobRecord, run: Run, pinned_s: float) -> None:
        later_s = pinned_s + _PINNED_TIMEOUTS * record.spec.save_timeout
        if run.status and run.status.written_s - self._setting.began_s > later_s:
            run.pinned_s = None

    def kill(self, record: JobRecord, run: Run, reason: str) -> None:
        if run.killed_s is None or self.now_s > run.killed_s + _GRACE_S:
            is_forced, run.killed_s, run.stop_reason = run.killed_s is not None, self.now_s, reason
            self._ledger.save(record)
            self._backend.kill(run, self._ledger.mailbox_of(record), is_forced=is_forced)
