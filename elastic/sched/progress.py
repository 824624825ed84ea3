"""How far along each running job is, and when it will finish or change phase."""

import math
from bisect import bisect_right
from heapq import heapify, heappop, heappush

from elastic.sched.job import Job
from elastic.sched.pace import Pace
from elastic.sched.workload import Workload

SAME_TIME_S = 1e-6
"""Rounding must not part two events that the rules make simultaneous."""


class _Stint:
    """A stretch of one job's run on one placement and batch."""

    __slots__ = ("batch", "finish_s", "resume_s", "whole_s")

    def __init__(self, batch: int, resume_s: float, whole_s: float, finish_s: float) -> None:
        self.batch = batch
        self.resume_s = resume_s
        self.whole_s = whole_s
        """How long all of the job's work would take this way."""
        self.finish_s = finish_s


class Progress:
    def __init__(self, workload: Workload, restart_delay_s: float) -> None:
        self._restart_delay_s = restart_delay_s
        self.paces: list[Pace] = [workload.paces[at] for at in workload.pace_of_job.tolist()]
        self._length_s: list[float] = workload.length_s.tolist()
        has_duration = workload.trace.duration[workload.rows] >= 0
        self._has_duration: list[bool] = has_duration.tolist()
        self._done: dict[Job, float] = {}
        self._stints: dict[Job, _Stint] = {}
        # An entry is stale once its stint has been replaced. The count breaks ties.
        self._finishes: list[tuple[float, int, Job, _Stint]] = []
        self._phase_ends: list[tuple[float, int, Job, _Stint]] = []
        self._count = 0

    def change(self, job: Job, now_s: float, *, moved: bool) -> None:
        """The job now has another placement (or none), or only another batch."""
        resume_s = now_s + self._restart_delay_s
        if job in self._stints:
            self._done[job] = self._share_done(job, now_s)
            ended = self._stints.pop(job)
            if not moved:
                resume_s = max(now_s, ended.resume_s)
            if len(self._finishes) > 2 * len(self._stints) + 1000:
                self._discard_stale()
        gpus, batch, pace = job._gpus, job._batch, self.paces[job._index]
        if not gpus:
            return

        whole_s, request = self._length_s[job._index], pace.request
        if not (gpus == request.gpus and batch == request.batch and self._has_duration[job._index]):
            whole_s *= pace.sample_s(gpus, len(job._placement), batch) / pace.requested_sample_s
        done = self._done.get(job, 0.0)
        elapsed = pace.course(batch).time_share(done) if pace.noise else done
        finish_s = resume_s + whole_s * (1 - elapsed)
        self._stints[job] = stint = _Stint(batch, resume_s, whole_s, finish_s)
        self._count += 1
        heappush(self._finishes, (finish_s, self._count, job, stint))
        if pace.noise:
            self._enter_phase(job, stint, now_s)

    def next_finish_s(self) -> float:
        finishes, stints = self._finishes, self._stints
        while finishes:
            finish_s, _, job, stint = finishes[0]
            if stints.get(job) is stint:
                return finish_s
            heappop(finishes)
        return math.inf

    def finish_next(self) -> Job:
        """Call this after `next_finish_s`, for the job whose time that was."""
        job = heappop(self._finishes)[2]
        del self._stints[job]
        self._done.pop(job, None)
        return job

    def next_phase_s(self) -> float:
        """No running job changes phase before this."""
        return self._phase_ends[0][0] if self._phase_ends else math.inf

    def enter_phases(self, now_s: float) -> list[Job]:
        """Update the scaling of the jobs that have entered a new phase, and list them."""
        entered = []
        while self._phase_ends and self._phase_ends[0][0] <= now_s:
            _, _, job, stint = heappop(self._phase_ends)
            if self._stints.get(job) is stint:
                self._enter_phase(job, stint, now_s)
                entered.append(job)
        return entered

    def work_left(self, job: Job, now_s: float) -> tuple[float, float]:
        """As samples, and as seconds at the job's request."""
        pace, length_s = self.paces[job._index], self._length_s[job._index]
        done = self._share_done(job, now_s)
        elapsed = pace.course(pace.request.batch).time_share(done) if pace.noise else done
        return length_s / pace.requested_sample_s * (1 - done), length_s * (1 - elapsed)

    def _share_done(self, job: Job, now_s: float) -> float:
        stint = self._stints.get(job)
        if stint is None or now_s <= stint.resume_s or not stint.whole_s:
            return self._done.get(job, 0.0)
        elapsed, pace = 1 - (stint.finish_s - now_s) / stint.whole_s, self.paces[job._index]
        return pace.course(stint.batch).work_share(elapsed) if pace.noise else elapsed

    def _enter_phase(self, job: Job, stint: _Stint, now_s: float) -> None:
        pace = self.paces[job._index]
        course, last = pace.course(stint.batch), len(pace.scalings) - 1
        done = self._share_done(job, now_s + SAME_TIME_S)
        phase = bisect_right(course.work, done, 1, last + 1) - 1
        job._scaling = pace.scalings[phase]
        if phase < last:
            ends_s = stint.finish_s - stint.whole_s * (1 - course.time[phase + 1])
            self._count += 1
            heappush(self._phase_ends, (max(ends_s, now_s + 1e-3), self._count, job, stint))

    def _discard_stale(self) -> None:
        for heap in (self._finishes, self._phase_ends):
            heap[:] = [entry for entry in heap if self._stints.get(entry[2]) is entry[3]]
            heapify(heap)
