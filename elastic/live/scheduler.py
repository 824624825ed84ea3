"""The policy's side of a run. It drives the same `ClusterState` and policies as a replay does."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Mapping
from statistics import median

from elastic.clusters.limits import Labels
from elastic.live.admission import JobAdmission, stated_restart_s
from elastic.live.records import Attempt, JobRecord, RunInfo
from elastic.sched.constraints import JobConstraints
from elastic.sched.job import Ending, Job
from elastic.sched.policy import Policy, connect
from elastic.sched.sim.truth import TrueThroughput
from elastic.sched.sim.workload import JobKind
from elastic.sched.state import ClusterState
from elastic.sched.throughput.learning import LearningScope

_MIN_SHARE_LEFT = 0.01  # of its work, for a job that has outrun its stated length
_NOTABLE_CHANGE = 0.15  # in the log of a step's time, within one attempt
_QUEUE_WAITS_KEPT = 5
# A job is restarted only to change its batch if goodput grows by this factor,
# and its attempt has lasted for this many restart delays.
_MIN_BATCH_GAIN, _MIN_AGE_IN_RESTARTS = 1.1, 20


class LiveScheduler:
    """Tells the policy about a run's jobs, and holds its decisions. It starts and stops nothing.

    A job that cannot be moved is hidden from the policy, and its GPUs are reserved. `records` is
    the controller's own mapping of jobs by key, and the controller keeps `now_s` up to date.
    """

    def __init__(
        self,
        info: RunInfo,
        policy: Policy,
        learn: LearningScope | None,
        records: Mapping[int, JobRecord],
    ) -> None:
        self._info, self._records = info, records
        self._admission = JobAdmission(info)
        self._state = ClusterState(self._admission.cluster, learn=learn)
        self._schedule = connect(policy, self._state, self._work_left)
        self._usable_gpus = info.gpus
        self._is_round_due = False
        self.now_s = -math.inf
        self.jobs: dict[int, Job] = {}
        """The jobs that the policy knows of, by the keys of their records."""
        self.reasons: dict[int, str] = {}
        """The reason for the policy's latest change to each job."""
        self._kinds: dict[int, JobKind] = {}
        """The kind of each of `jobs`. One whose spec or limits change is submitted anew."""
        self._placed: set[int] = set()
        """The keys of all the jobs that have GPUs, and of some that no longer do."""
        self._reported: dict[int, tuple[int, float]] = {}
        """The number of the attempt, and the step time, that the policy last heard of a job."""
        self._queue_waits_s = deque[float](maxlen=_QUEUE_WAITS_KEPT)
        started = [attempt for record in records.values() for attempt in record.started_attempts]
        for attempt in sorted(started, key=lambda one: (one.launched_s, one.started_s)):
            self.note_start(attempt)

    def submit(self, record: JobRecord) -> None:
        """Put a job in the policy's queue."""
        key, spec = record.key, record.spec
        is_movable = spec.elastic and not self._info.borrows  # one that borrows keeps its base
        kind = self._kinds[key] = self._admission.kind_of(record, is_pinned=not is_movable)
        labels = Labels(spec.user or "", spec.account or "", spec.qos or "")
        constraints = JobConstraints(
            labels, time_limit_s=spec.time_limit, is_elastic=is_movable, is_pausable=is_movable
        )
        submission = key, spec.name, labels.user, spec.submit_time, spec.deadline
        request = kind.limits.request
        if not spec.profile:  # it shares a stand-in with unrelated jobs, but must learn alone
            request = request._replace(profile="")
        job = Job(*submission, kind.scalings[0], self._restart_s(record), constraints, request)
        self.jobs[key] = job
        self._state.submit(job)
        self._update_phase(record)
        self._is_round_due = True

    def remove(self, key: int, ending: Ending = "cancelled") -> None:
        """Take a job away from the policy, if the policy knows of it."""
        if job := self.jobs.pop(key, None):
            del self._kinds[key]
            if not job.ending:
                self._state.end(job, self.now_s, ending)
            self._is_round_due = True

    def reserve(self, gpus: int) -> None:
        """Keep so many GPUs from the policy. If that is more, jobs not yet launched wait again."""
        usable = max(0, self._info.gpus - gpus)
        if usable < self._usable_gpus:
            for job in self.jobs_to_launch():
                self._state.evict(job, self.now_s)
        if usable != self._usable_gpus:
            self._state.resize(usable, self.now_s)
            self._usable_gpus, self._is_round_due = usable, True

    def note_start(self, attempt: Attempt) -> None:
        """Remember how long an attempt waited to start, which under Slurm is part of a restart."""
        if attempt.base_id or not self._info.borrows:  # a base waits only once
            self._queue_waits_s.append((attempt.started_s or 0) - attempt.launched_s)

    def note_progress(self, record: JobRecord) -> None:
        """Pass on a running job's step time, if it is its attempt's first or has changed much."""
        attempt, job = record.attempts[-1], self.jobs[record.key]
        step_s = attempt.status.step_s if attempt.status else None
        if not step_s:
            return
        self._update_phase(record)
        number, last_s = self._reported.get(record.key, (0, step_s))
        is_news = number != len(record.attempts) or abs(math.log(step_s / last_s)) > _NOTABLE_CHANGE
        if is_news and (attempt.gpus, attempt.batch) == (job.gpus, job.batch):
            self._reported[record.key] = len(record.attempts), step_s
            self._state.set_restart_delay(job, self._restart_s(record))
            self._state.report_step_time(job, step_s)
            self._is_round_due = True

    def run_rounds(self) -> list[Job]:
        """Run the policy if it has news or asked to be woken. Returns the jobs that it changed."""
        changed: dict[int, Job] = {}
        while self._is_round_due or self._state.queue.wake_s <= self.now_s:
            self._is_round_due = False
            for change in self._state.run_round(self.now_s, self._schedule):
                changed[change.job.key] = change.job
                self.reasons[change.job.key] = change.reason
        self._placed.update(changed)
        return list(changed.values())

    def jobs_to_launch(self) -> list[Job]:
        """The jobs that the policy has given GPUs, and that have no active attempt."""
        self._placed = {key for key in self._placed if key in self.jobs and self.jobs[key].gpus}
        keys = [key for key in self._placed if not self._records[key].active_attempt]
        return [self.jobs[key] for key in sorted(keys)]

    def placed_gpus(self) -> int:
        """The GPUs that the policy has given out, or that are kept from it."""
        return self._info.gpus - self._state.pools[0].free.total

    def speedup_on(self, record: JobRecord, gpus: int, nodes: int) -> float:
        """A job's predicted speed-up over one GPU at its batch, or 0 if it cannot take so many."""
        scaling, batch = self._admission.kind_of(record).scalings[0], record.attempts[-1].batch
        if not scaling.allows(gpus, batch):
            return 0.0
        return scaling.goodput(gpus, nodes, batch) / scaling.one_gpu_goodput

    def wants_stopped(self, record: JobRecord) -> bool:
        """Whether the policy has given a running job other GPUs, or a batch worth a restart."""
        attempt, job = record.attempts[-1], self.jobs.get(record.key)
        if job is None or (job.gpus, job.batch) == (attempt.base_gpus, attempt.batch):
            return False
        if job.gpus != attempt.base_gpus:
            return True
        present = job.scaling.goodput(attempt.gpus, attempt.nodes, attempt.batch)
        wanted = job.scaling.goodput(attempt.gpus, attempt.nodes, job.batch)
        is_settled = self.now_s - attempt.launched_s > _MIN_AGE_IN_RESTARTS * job.restart_delay_s
        return is_settled and wanted > _MIN_BATCH_GAIN * present

    def predict_finish_s(self, record: JobRecord) -> float | None:
        """When a running job will finish if it keeps its GPUs, or None if that is not known."""
        attempt, share_done = record.attempts[-1], record.reported_share_done()
        if attempt.started_s is None:
            return None
        status = attempt.status
        if status and status.step_s and share_done:
            steps_left = status.samples * (1 / share_done - 1) / status.batch
            return status.written_s - self._info.began_s + steps_left * status.step_s
        length_s = None if record.spec.elastic else self._length_s(record)
        return attempt.started_s + length_s if length_s else None

    def _update_phase(self, record: JobRecord) -> None:
        """Give a job the scalings of the phase of training that it has reached."""
        job, kind = self.jobs[record.key], self._kinds[record.key]
        if isinstance(kind.truth, TrueThroughput) and kind.truth.noise:
            phase = bisect_right(kind.truth.noise.ends[:-1], self._share_done(record))
            if job.scaling.prior is not kind.scalings[phase]:
                self._state.rescale(job, kind.scalings[phase])
                self._is_round_due = True

    def _length_s(self, record: JobRecord) -> float | None:
        """A job's run time on the GPUs that it asked for, if the jobs file tells."""
        spec = record.spec
        if spec.duration is not None or not (spec.samples and spec.profile):
            return spec.duration
        kind = self._kinds.get(record.key) or self._admission.kind_of(record)
        return spec.samples * kind.truth.requested_sample_s

    def _share_done(self, record: JobRecord) -> float:
        """The share of a job's work that is done: as it reports, or else by the clock."""
        reported = record.reported_share_done()
        if reported is not None or record.spec.elastic:
            return reported or 0.0
        attempt, length_s = record.active_attempt, self._length_s(record)
        if length_s and attempt and attempt.started_s is not None:
            return min(1.0, (self.now_s - attempt.started_s) / length_s)
        return 0.0

    def _work_left(self, job: Job) -> tuple[float, float]:
        """The samples that a job has left, and their seconds on the GPUs that it asked for."""
        record = self._records[job.key]
        left_s = (self._length_s(record) or 0) * max(_MIN_SHARE_LEFT, 1 - self._share_done(record))
        return left_s / self._kinds[job.key].truth.requested_sample_s, left_s

    def _restart_s(self, record: JobRecord) -> float:
        """What a restart costs a job: as measured or else as stated, with Slurm's recent waits."""
        stated_s = stated_restart_s(record.spec)
        if stated_s is None:
            stated_s = self._kinds[record.key].restart_delay_s
        if not record.spec.elastic:
            return stated_s
        measured_s = record.measured_restart_s(self._info)
        wait_s = median(self._queue_waits_s or [0.0]) if self._info.is_slurm else 0.0
        return max(stated_s, wait_s) if measured_s is None else measured_s + wait_s
