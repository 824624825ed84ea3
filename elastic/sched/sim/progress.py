"""How far along each job is, and when it will finish, change phase or report its step time."""

import math
from bisect import bisect_right
from heapq import heapify, heappop, heappush
from random import Random
from typing import Final

from mypy_extensions import mypyc_attr

from elastic.sched.job import Job
from elastic.sched.sim.truth import ProgressCurve, TrueThroughput
from elastic.sched.sim.workload import Arrivals, JobKind
from elastic.sched.state import ClusterState

SAME_TIME_S: Final = 1e-6
"""Events this close are simultaneous, so that rounding does not part them."""
REPORT_NOISE: Final = 0.03
"""The standard deviation of the log of a reported step time."""
# A job must run for this long, and for so many steps, to time a step.
_TIMING_S: Final = 20.0
_TIMING_STEPS: Final = 3


@mypyc_attr(serializable=True)
class RunSegment:
    """A part of one job's run, on one placement and batch."""

    def __init__(
        self,
        job: Job,
        curve: ProgressCurve | None,
        resume_s: float,
        finish_s: float,
        whole_s: float,
    ) -> None:
        self.job, self.curve = job, curve
        self.resume_s, self.finish_s = resume_s, finish_s
        """When its restart delay is over; and when the job finishes, unless it is changed."""
        self.whole_s = whole_s
        """How long all of the job's work would take on this placement and batch."""
        self.is_current = True
        """False once the job has changed or finished. The heaps then skip this segment."""


@mypyc_attr(serializable=True)
class Progress:
    """The work that each job has really done, and the finishes and changes of phase to come."""

    def __init__(self, arrivals: Arrivals, state: ClusterState) -> None:
        self._state = state
        self._kinds: list[JobKind] = [arrivals.kinds[at] for at in arrivals.kind_of_job.tolist()]
        self._length_s: list[float] = arrivals.length_s.tolist()
        self._has_duration: list[bool] = (arrivals.trace.duration[arrivals.rows] >= 0).tolist()
        self._done: dict[Job, float] = {}
        """The share of its work that each job did in its earlier segments."""
        self._segments: dict[Job, RunSegment] = {}
        self._serial = 0
        self._finishes: list[tuple[float, int, RunSegment]] = []
        """A heap by time, and then by the segments' serial numbers."""
        self.phase_ends: list[tuple[float, float, int, RunSegment]] = []
        """A heap by time, then by finish, and then by serial number."""

    @property
    def running(self) -> int:
        """The count of jobs that hold GPUs."""
        return len(self._segments)

    def update(self, job: Job, now_s: float, has_moved: bool) -> None:
        """Follow a change of a job's placement, which costs a restart, or of its batch alone."""
        resume_s = now_s + job.restart_delay_s
        if job in self._segments:
            self._done[job] = self.share_done(job, now_s)
            ended = self._segments.pop(job)
            ended.is_current = False
            if not has_moved:
                resume_s = max(now_s, ended.resume_s)
            if len(self._finishes) > 2 * len(self._segments) + 1000:
                self._discard_stale()
        if job.gpus:
            self._begin_segment(job, now_s, resume_s)
        elif not job.constraints.is_pausable:  # it has no checkpoint, so it starts again
            self._done.pop(job, None)

    def next_finish_s(self) -> float:
        """When the next job finishes. Infinity if none is running."""
        while self._finishes:
            segment = self._finishes[0][2]
            if segment.is_current:
                return segment.finish_s
            heappop(self._finishes)
        return math.inf

    def pop_finished(self) -> Job:
        """Forget and return the job whose time `next_finish_s` has just given."""
        segment = heappop(self._finishes)[2]
        segment.is_current = False
        del self._segments[segment.job]
        if segment.job in self._done:
            del self._done[segment.job]
        return segment.job

    def next_phase_end_s(self) -> float:
        """When a running job next enters a new phase. Infinity if none will."""
        while self.phase_ends and not self.phase_ends[0][3].is_current:
            heappop(self.phase_ends)
        return self.phase_ends[0][0] if self.phase_ends else math.inf

    def enter_phases(self, now_s: float) -> None:
        """Give each job that has entered a new phase by now the scaling of that phase."""
        while self.phase_ends and self.phase_ends[0][0] <= now_s:
            _, _, serial, segment = heappop(self.phase_ends)
            if segment.is_current:
                self._enter_phase(segment, serial, now_s, tells_policy=True)

    def share_done(self, job: Job, now_s: float) -> float:
        """The share of its work that a job has done by this time."""
        segment = self._segments.get(job)
        if segment and now_s > segment.resume_s and segment.whole_s:
            time_share = 1 - (segment.finish_s - now_s) / segment.whole_s
            return segment.curve.work_share(time_share) if segment.curve else time_share
        return self._done.get(job, 0.0)

    def work_left(self, job: Job) -> tuple[float, float]:
        """A job's work left now: in samples, and in seconds at its request in its first pool."""
        truth, length_s = self._kinds[job.key].truth, self._length_s[job.key]
        done = time_share = self.share_done(job, self._state.now_s)
        if truth.has_phases:
            time_share = truth.progress_curve(job.request.gpus, 1, job.request.batch).time_share(
                done
            )
        return length_s / truth.requested_sample_s * (1 - done), length_s * (1 - time_share)

    def step_s(self, job: Job) -> float:
        """The true time of one step of a running job."""
        truth = self._kind_in_pool(job).truth
        assert isinstance(truth, TrueThroughput)
        return truth.step_s(job.gpus, len(job.placement), job.batch)

    def _kind_in_pool(self, job: Job) -> JobKind:
        kind = self._kinds[job.key]
        return kind if kind.by_pool is None else kind.by_pool[job.pool]

    def _begin_segment(self, job: Job, now_s: float, resume_s: float) -> None:
        gpus, nodes, batch = job.gpus, len(job.placement), job.batch
        kind, whole_s = self._kind_in_pool(job), self._length_s[job.key]
        if len(self._state.pools) > 1:
            whole_s = whole_s * kind.time_ratio / self._kinds[job.key].time_ratio
        truth, request = kind.truth, job.request
        # A job that runs as it asked takes its logged duration, on whichever nodes.
        if not (gpus == request.gpus and batch == request.batch and self._has_duration[job.key]):
            whole_s *= truth.sample_s(gpus, nodes, batch) / truth.requested_sample_s
        curve = truth.progress_curve(gpus, nodes, batch) if truth.has_phases else None
        left_s = whole_s
        if job in self._done:
            done = self._done[job]
            left_s *= 1 - (curve.time_share(done) if curve else done)
        self._serial += 1
        self._segments[job] = segment = RunSegment(job, curve, resume_s, resume_s + left_s, whole_s)
        heappush(self._finishes, (segment.finish_s, self._serial, segment))
        if curve:
            self._enter_phase(segment, self._serial, now_s, tells_policy=False)

    def _enter_phase(
        self, segment: RunSegment, serial: int, now_s: float, *, tells_policy: bool
    ) -> None:
        job, curve = segment.job, segment.curve
        assert curve
        scalings = self._kind_in_pool(job).scalings
        done = self.share_done(job, now_s + SAME_TIME_S)
        phase = bisect_right(curve.work, done, 1, len(scalings)) - 1
        self._state.rescale(job, scalings[phase], tells_policy=tells_policy)
        if phase + 1 < len(scalings):
            end_s = segment.finish_s - segment.whole_s * (1 - curve.time[phase + 1])
            heappush(self.phase_ends, (max(end_s, now_s + 1e-3), segment.finish_s, serial, segment))

    def _discard_stale(self) -> None:
        self._finishes = [entry for entry in self._finishes if entry[2].is_current]
        self.phase_ends = [entry for entry in self.phase_ends if entry[3].is_current]
        heapify(self._finishes)
        heapify(self.phase_ends)


class StepReports:
    """The noisy step times that jobs report, once after each change of placement or batch."""

    def __init__(self, state: ClusterState, seed: int) -> None:
        self._state, self._random, self._serial = state, Random(seed), 0
        self._due: list[tuple[float, int, Job, float]] = []
        """A heap of each report's time, serial number, job and true step time."""
        self._latest: dict[Job, int] = {}
        """The serial number of each job's last report. Its earlier ones are void."""

    def schedule(self, job: Job, now_s: float, step_s: float) -> None:
        """Have a job that has just been changed report, once it has had time to measure a step."""
        resume_s = max(now_s, job.placed_s + job.restart_delay_s)
        due_s = resume_s + max(_TIMING_S, _TIMING_STEPS * step_s)
        self._serial += 1
        self._latest[job] = self._serial
        heappush(self._due, (due_s, self._serial, job, step_s))

    def next_s(self) -> float:
        """When the next report is due. Infinity if none is."""
        while self._due:
            due_s, serial, job, _ = self._due[0]
            if self._latest.get(job) == serial:
                if job.gpus:
                    return due_s
                del self._latest[job]
            heappop(self._due)
        return math.inf

    def deliver(self, until_s: float) -> None:
        """Give the scheduler every report that is due by this time."""
        while self.next_s() <= until_s:
            _, _, job, step_s = heappop(self._due)
            del self._latest[job]
            self._state.report_step_time(job, step_s * self._random.lognormvariate(0, REPORT_NOISE))
