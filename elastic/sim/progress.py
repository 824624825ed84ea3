"""How far along each running job is, and when it will finish or change phase."""

import math
from bisect import bisect_right
from heapq import heapify, heappop, heappush
from typing import TypeAlias

from elastic.sched.job import Job
from elastic.sched.state import ClusterState
from elastic.sim.pace import Course
from elastic.sim.workload import Arrivals, JobKind

SAME_TIME_S = 1e-6
"""Rounding must not part two events that the rules make simultaneous."""


# A stretch of one job's run on one placement and batch: when it would finish, a count to break
# ties, the job, its course, when its restart ends, and how long all its work would take this way.
# A bare tuple, because there are millions and each is its own heap entry.
_Stint: TypeAlias = tuple[float, int, Job, Course | None, float, float]


class Progress:
    def __init__(self, arrivals: Arrivals, state: ClusterState) -> None:
        self._state = state
        self._kinds: list[JobKind] = [arrivals.kinds[at] for at in arrivals.kind_of_job.tolist()]
        self._length_s: list[float] = arrivals.length_s.tolist()
        has_duration = arrivals.trace.duration[arrivals.rows] >= 0
        self._has_duration: list[bool] = has_duration.tolist()
        self._done: dict[Job, float] = {}
        self._stints: dict[Job, _Stint] = {}
        # An entry is stale once its stint has been replaced.
        self._finishes: list[_Stint] = []
        self.phase_ends: list[tuple[float, _Stint]] = []
        self._count = 0

    def change(self, job: Job, now_s: float, moved: bool) -> None:
        """The job now has another placement (or none), or only another batch."""
        resume_s = now_s + job.restart_delay_s
        if job in self._stints:
            self._done[job] = self.share_done(job, now_s)
            old_resume_s = self._stints.pop(job)[4]
            if not moved:
                resume_s = max(now_s, old_resume_s)
            if len(self._finishes) > 2 * len(self._stints) + 1000:
                self._discard_stale()
        gpus, batch, index = job.gpus, job.batch, job.key
        if not gpus:
            return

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
        self._stints[job] = stint = resume_s + left_s, self._count, job, course, resume_s, whole_s
        heappush(self._finishes, stint)
        if course:
            self._enter_phase(stint, now_s, is_news=False)

    def next_finish_s(self) -> float:
        finishes = self._finishes
        while finishes:
            stint = finishes[0]
            if self._stints.get(stint[2]) is stint:
                return stint[0]
            heappop(finishes)
        return math.inf

    def finish_next(self) -> Job:
        """Call this after `next_finish_s`, for the job whose time that was."""
        job = heappop(self._finishes)[2]
        del self._stints[job]
        if job in self._done:
            del self._done[job]
        return job

    def enter_phases(self, now_s: float) -> None:
        """Tell the state of the jobs that have entered a new phase."""
        while self.phase_ends and self.phase_ends[0][0] <= now_s:
            _, stint = heappop(self.phase_ends)
            if self._is_current(stint):
                self._enter_phase(stint, now_s, is_news=True)

    def next_phase_end_s(self) -> float:
        while self.phase_ends and not self._is_current(self.phase_ends[0][1]):
            heappop(self.phase_ends)
        return self.phase_ends[0][0] if self.phase_ends else math.inf

    def work_left(self, job: Job) -> tuple[float, float]:
        """In this round: as samples, and as seconds at the job's request."""
        pace, length_s = self._kinds[job.key].pace, self._length_s[job.key]
        done = self.share_done(job, self._state.now_s)
        elapsed, request = done, job.request
        if pace.has_phases:
            elapsed = pace.course(request.gpus, 1, request.batch).time_share(done)
        return length_s / pace.requested_sample_s * (1 - done), length_s * (1 - elapsed)

    def share_done(self, job: Job, now_s: float) -> float:
        if job in self._stints:
            finish_s, _, _, course, resume_s, whole_s = self._stints[job]
            if now_s > resume_s and whole_s:
                elapsed = 1 - (finish_s - now_s) / whole_s
                return course.work_share(elapsed) if course else elapsed
        return self._done.get(job, 0.0)

    def _enter_phase(self, stint: _Stint, now_s: float, *, is_news: bool) -> None:
        finish_s, _, job, course, _, whole_s = stint
        assert course
        beliefs = self._kinds[job.key].beliefs
        last = len(beliefs) - 1
        done = self.share_done(job, now_s + SAME_TIME_S)
        phase = bisect_right(course.work, done, 1, last + 1) - 1
        self._state.rescale(job, beliefs[phase], is_news=is_news)
        if phase < last:
            ends_s = finish_s - whole_s * (1 - course.time[phase + 1])
            heappush(self.phase_ends, (max(ends_s, now_s + 1e-3), stint))

    def _is_current(self, stint: _Stint) -> bool:
        return self._stints.get(stint[2]) is stint

    def _discard_stale(self) -> None:
        self._finishes = list(self._stints.values())
        self.phase_ends[:] = [end for end in self.phase_ends if self._is_current(end[1])]
        heapify(self._finishes)
        heapify(self.phase_ends)
