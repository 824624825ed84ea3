"""Timing an attempt's steps, and telling the controller how far the job has got."""

import time
from collections import deque
from contextlib import suppress
from statistics import fmean

from elastic.live.mailbox import Mailbox, Status, TrainingPhase
from elastic.live.training.sampler import StepLayout

_REPORT_INTERVAL_S = 1.0
_WARM_UP_STEPS, _MIN_TIMED_STEPS, _MAX_TIMED_STEPS = 2, 3, 200


class Progress:
    """The progress of one process over all of its script's trainings, such as folds."""

    def __init__(self, mailbox: Mailbox | None) -> None:
        self._mailbox = mailbox
        self.subfolders: list[str] = []
        """The subfolder of checkpoints that each training so far has claimed."""
        self.samples = self.saved_samples = 0
        """The samples trained on in all of the job's attempts; and those up to its checkpoint."""
        self.save_error = ""
        self._steps = 0
        self._step_times_s = deque[float](maxlen=_MAX_TIMED_STEPS)
        self._step_began_s, self._reported_s = time.monotonic(), 0.0
        self._first_step_ended_s = self._first_step_time_s = 0.0

    @property
    def step_s(self) -> float | None:
        """The mean time of the latest steps, or None until a few have followed the warm-up."""
        return fmean(self._step_times_s) if len(self._step_times_s) >= _MIN_TIMED_STEPS else None

    @property
    def is_report_due(self) -> bool:
        """Whether to report now: after each step until there is a step time, then each second."""
        is_starting = len(self._step_times_s) <= _MIN_TIMED_STEPS
        return is_starting or time.monotonic() > self._reported_s + _REPORT_INTERVAL_S

    def restart_clock(self) -> None:
        """Leave the time since the last step out of the next step's time."""
        self._step_began_s = time.monotonic()

    def count_step(self, samples: int, *, is_full_batch: bool) -> None:
        """Count a step that has just ended. Only those with a full batch are timed."""
        now_s = time.monotonic()
        step_s, self._step_began_s = now_s - self._step_began_s, now_s
        self._steps += 1
        self.samples += samples
        if self._steps == 1:
            self._first_step_ended_s, self._first_step_time_s = time.time(), step_s
        elif self._steps > _WARM_UP_STEPS and is_full_batch:
            self._step_times_s.append(step_s)

    def report(self, phase: TrainingPhase, layout: StepLayout, share_done: float | None) -> None:
        """Write a `Status` to the mailbox, from the first rank, once there has been a step."""
        self._reported_s = time.monotonic()
        if layout.rank or not (self._mailbox and self._steps):
            return
        # Whatever the first step took beyond the usual time is a cost of starting.
        usual_s = min(self._first_step_time_s, self.step_s or self._first_step_time_s)
        status = Status(
            state=phase,
            written_s=time.time(),
            first_step_s=self._first_step_ended_s - usual_s,
            batch=layout.batch,
            local_batch=layout.local_batch,
            passes=layout.passes,
            samples=self.samples,
            # A script with several trainings does not say how many are to come.
            share_done=share_done if len(self.subfolders) == 1 else None,
            step_s=self.step_s,
            save_error=self.save_error,
            saved_samples=self.saved_samples,
        )
        with suppress(OSError):  # a lost report, as on a full disk, must not stop the training
            self._mailbox.put(status)
