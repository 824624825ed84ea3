"""Timing a run's steps, and telling the controller how far the job has got."""

import time
from collections import deque
from statistics import fmean
from typing import Literal

from elastic.live.mailbox import Mailbox, Status
from elastic.live.training.shares import Split

_REPORT_S = 1.0
_WARM_UP_STEPS, _LEAST_TIMED, _MOST_TIMED = 2, 3, 200


class RunProgress:
    """Of one process, over all of its trainings."""

    def __init__(self, mailbox: Mailbox | None) -> None:
        self._mailbox = mailbox
        self.taken: list[str] = []
        """The subfolders of checkpoints that its trainings have taken."""
        self.samples = self.saved_samples = 0
        """In all of the job's runs."""
        self.save_error = ""
        self._steps_s: deque[float] = deque(maxlen=_MOST_TIMED)
        self._steps = 0
        self._edge_s, self._reported_s = time.monotonic(), 0.0
        self._first_ended_s = self._first_s = 0.0

    @property
    def step_s(self) -> float | None:
        return fmean(self._steps_s) if len(self._steps_s) >= _LEAST_TIMED else None

    @property
    def is_report_due(self) -> bool:
        is_starting = len(self._steps_s) <= _LEAST_TIMED
        return is_starting or time.monotonic() > self._reported_s + _REPORT_S

    def restart_clock(self) -> None:
        """What has passed since the last step belongs to none."""
        self._edge_s = time.monotonic()

    def count_step(self, samples: int, *, is_whole: bool) -> None:
        now_s = time.monotonic()
        self._steps, self.samples = self._steps + 1, self.samples + samples
        if self._steps == 1:
            self._first_ended_s, self._first_s = time.time(), now_s - self._edge_s
        elif self._steps > _WARM_UP_STEPS and is_whole:
            self._steps_s.append(now_s - self._edge_s)
        self._edge_s = now_s

    def report(
        self,
        state: Literal["training", "saving", "paused", "done"],
        split: Split,
        share_done: float | None,
    ) -> None:
        self._reported_s = time.monotonic()
        if split.rank or not (self._mailbox and self._steps):
            return
        status = Status(
            state=state,
            written_s=time.time(),
            first_step_s=self._first_ended_s - min(self._first_s, self.step_s or self._first_s),
            batch=split.batch,
            local_batch=-(-split.batch // (split.ranks * split.passes)),
            passes=split.passes,
            samples=self.samples,
            # A script with several trainings does not say how many are to come.
            share_done=share_done if len(self.taken) == 1 else None,
            step_s=self.step_s,
            save_error=self.save_error,
            saved_samples=self.saved_samples,
        )
        self._mailbox.tell(status)
