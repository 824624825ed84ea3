"""How far along each running job is, and when it will finish or change phase."""

import math
from bisect import bisect_right
from heapq import heapify, heappop, heappush
from typing import Final

from mypy_extensions import mypyc_attr

from elastic.sched.job import Job
from elastic.sched.sim.kinds import JobKind
from elastic.sched.sim.pace import Course, Pace
from elastic.sched.sim.workload import Arrivals
from elastic.sched.state import ClusterState

SAME_TIME_S: Final = 1e-6
"""Rounding must not part two events that the rules make simultaneous."""


@mypyc_attr(serializable=True)
class _Stint:
    """A stretch of one job's run on one placement and batch."""

    __slots__ = ("course", "finish_s", "is_current", "job", "resume_s", "whole_s")

    def __init__(
        self, job: Job, course: Course | None, resume_s: float, finish_s: float, whole_s: float
    ) -> None:
        self.job, self.course = job, course
        self.resume_s, self.finish_s = resume_s, finish_s
        self.whole_s = whole_s
        """How long all of the job's work would take this way."""
        self.is_current = True


@mypyc_attr(serializable=True)
class Progress:
    def __init__(self, arrivals: Arrivals, state: ClusterState) -> None:
        self._state = state
        self._kinds: list[JobKind] = [arrivals.kinds[at] for at in arrivals.kind_of_job.tolist()]
        self._length_s: list[float] = arrivals.length_s.tolist()
        has_duration = arrivals.trace.duration[arrivals.rows] >= 0
        self._has_duration: list[bool] = has_duration.tolist()
        self._done: dict[Job, float] = {}
        self._stints: dict[Job, _Stint] = {}
        # Heaps of times, with what breaks their ties.
        self._finishes: list[tuple[float, int, _Stint]] = []
        self.phase_ends: list[tuple[float, float, int, _Stint]] = []
        self._count = 0
        self._has_pools = len(state.pools) > 1
        self._first_kinds, self._first_length_s = self._kinds, self._length_s
        if self._has_pools:
            self._kinds, self._length_s = self._kinds.copy(), self._length_s.copy()

    def change(self, job: Job, now_s: float, moved: bool) -> None:
        """The job now has another placement (or none), or only another batch."""
        resume_s = now_s + job.restart_delay_s
        if job in self._stints:
            self._done[job] = self.share_done(job, now_s)
            old = self._stints.pop(job)
            old.is_current = False
            if not moved:
                resume_s = max(now_s, old.resume_s)
            if len(self._finishes) > 2 * len(self._stints) + 1000:
                self._discard_stale()
        gpus, batch, index = job.gpus, job.batch, job.key
        if not gpus:
            if not job.constraints.is_pausable:  # so it has no checkpoint, and starts again
                self._done.pop(job, None)
            return
        if self._has_pools:
            self._enter_pool(job)

        pace, request = self._kinds[index].pace, job.request
        left_s = whole_s = self._length_s[index]
        if not (gpus == request.gpus and batch == request.batch and self._has_duration[index]):
            left_s = whole_s = whole_s * (
                pace.sample_s(gpus, len(job.placement), batch) / pace.requested_sample_s
            )
        course = pace.course(gpus, len(job.placement), batch) if pace.has_phases else None
        if job in self._done:
            done = self._done[job]
            left_s *= 1 - (course.time_share(done) if course else done)
        self._count += 1
        self._stints[job] = stint = _Stint(job, course, resume_s, resume_s + left_s, whole_s)
        heappush(self._finishes, (stint.finish_s, self._count, stint))
        if course:
            self._enter_phase(stint, self._count, now_s, is_news=False)

    def step_s(self, job: Job) -> float:
        """Of a running job's optimizer."""
        pace = self._kinds[job.key].pace
        assert isinstance(pace, Pace)
        return pace.step_s(job.gpus, len(job.placement), job.batch)

    def next_finish_s(self) -> float:
        finishes = self._finishes
        while finishes:
            stint = finishes[0][2]
            if stint.is_current:
                return stint.finish_s
            heappop(finishes)
        return math.inf

    def finish_next(self) -> Job:
        """Call this after `next_finish_s`, for the job whose time that was."""
        stint = heappop(self._finishes)[2]
        job, stint.is_current = stint.job, False
        del self._stints[job]
        if job in self._done:
            del self._done[job]
        return job

    def enter_phases(self, now_s: float) -> None:
        """Tell the state of the jobs that have entered a new phase."""
        while self.phase_ends and self.phase_ends[0][0] <= now_s:
            _, _, count, stint = heappop(self.phase_ends)
            if stint.is_current:
                self._enter_phase(stint, count, now_s, is_news=True)

    def next_phase_end_s(self) -> float:
        while self.phase_ends and not self.phase_ends[0][3].is_current:
            heappop(self.phase_ends)
        return self.phase_ends[0][0] if self.phase_ends else math.inf

    def work_left(self, job: Job) -> tuple[float, float]:
        """In this round: as samples, and as seconds at the job's request in its first pool."""
        pace, length_s = self._first_kinds[job.key].pace, self._first_length_s[job.key]
        done = self.share_done(job, self._state.now_s)
        elapsed, request = done, job.request
        if pace.has_phases:
            elapsed = pace.course(request.gpus, 1, request.batch).time_share(done)
        return length_s / pace.requested_sample_s * (1 - done), length_s * (1 - elapsed)

    def share_done(self, job: Job, now_s: float) -> float:
        stint = self._stints.get(job)
        if stint and now_s > stint.resume_s and stint.whole_s:
            elapsed = 1 - (stint.finish_s - now_s) / stint.whole_s
            return stint.course.work_share(elapsed) if stint.course else elapsed
        return self._done.get(job, 0.0)

    def _enter_pool(self, job: Job) -> None:
        first = self._first_kinds[job.key]
        assert first.by_pool
        self._kinds[job.key] = own = first.by_pool[job.pool]
        self._length_s[job.key] = self._first_length_s[job.key] * own.time_ratio / first.time_ratio

    def _enter_phase(self, stint: _Stint, count: int, now_s: float, *, is_news: bool) -> None:
        job, course = stint.job, stint.course
        assert course
        beliefs = self._kinds[job.key].beliefs
        last = len(beliefs) - 1
        done = self.share_done(job, now_s + SAME_TIME_S)
        phase = bisect_right(course.work, done, 1, last + 1) - 1
        self._state.rescale(job, beliefs[phase], tells_policy=is_news)
        if phase < last:
            ends_s = stint.finish_s - stint.whole_s * (1 - course.time[phase + 1])
            heappush(self.phase_ends, (max(ends_s, now_s + 1e-3), stint.finish_s, count, stint))

    def _discard_stale(self) -> None:
        self._finishes = [finish for finish in self._finishes if finish[2].is_current]
        self.phase_ends[:] = [end for end in self.phase_ends if end[3].is_current]
        heapify(self._finishes)
        heapify(self.phase_ends)
