"""The policy's side of a live run: the state, and the learning, that a replay drives too."""

from bisect import bisect_right
from collections.abc import Callable

from elastic.clusters.spec import Labels
from elastic.live.intake import Intake, cluster_of
from elastic.live.records import JobRecord, Setting
from elastic.sched.constraints import JobConstraints
from elastic.sched.job import Ending, Job
from elastic.sched.policy import Policy, connect
from elastic.sched.sim.pace import Pace
from elastic.sched.state import ClusterState
from elastic.sched.throughput.learning import LearningScope

_LEAST_LEFT = 0.01  # of a job that has outrun its stated length


class Desk:
    """It says where jobs belong. A job that must stay as it is gets no place here, nor its GPUs."""

    def __init__(
        self,
        setting: Setting,
        policy: Policy,
        learn: LearningScope | None,
        share_done: Callable[[int], float],
    ) -> None:
        self._gpus = self._usable = setting.gpus
        self._state = ClusterState(cluster_of(setting), learn=learn)
        self._schedule = connect(policy, self._state, self._work_left)
        self._share_done = share_done
        self.jobs: dict[int, Job] = {}
        """By the keys of their records."""
        self._intakes: dict[int, Intake] = {}
        self._placed: set[int] = set()
        self._has_news = False

    def placed(self) -> list[Job]:
        """The jobs that the policy has given GPUs."""
        self._placed = {key for key in self._placed if key in self.jobs and self.jobs[key].gpus}
        return [self.jobs[key] for key in sorted(self._placed)]

    def submit(self, record: JobRecord, intake: Intake, restart_delay_s: float) -> None:
        spec, kind = record.spec, intake.kind
        labels = Labels(spec.user or "", spec.account or "", spec.qos or "")
        constraints = JobConstraints(labels, None, 0, spec.time_limit, spec.elastic, spec.elastic)
        facts = spec.name, labels.user, spec.submit_time, spec.deadline
        job = Job(record.key, *facts, kind.beliefs[0], restart_delay_s, constraints)
        self.jobs[record.key], self._intakes[record.key], self._has_news = job, intake, True
        self._state.submit(job)
        self.follow_phase(record.key)

    def remove(self, key: int, now_s: float, ending: Ending) -> None:
        if job := self.jobs.pop(key, None):
            self._has_news = True
            del self._intakes[key]
            if not job.ending:
                self._state.end(job, now_s, ending)

    def leave_out(self, gpus: int, now_s: float, is_launched: Callable[[int], bool]) -> None:
        """So many GPUs are not the policy's to give. Jobs that were promised them wait again."""
        if (usable := max(0, self._gpus - gpus)) == self._usable:
            return
        for job in self.placed() if usable < self._usable else ():
            if not is_launched(job.key):
                self._state.evict(job, now_s)
        self._state.resize(usable, now_s)
        self._usable, self._has_news = usable, True

    def report(self, key: int, step_s: float) -> None:
        self._state.report_step_time(self.jobs[key], step_s)
        self._has_news = True

    def retime(self, key: int, restart_delay_s: float) -> None:
        self._state.set_restart_delay(self.jobs[key], restart_delay_s)

    def follow_phase(self, key: int) -> None:
        job, kind = self.jobs[key], self._intakes[key].kind
        if isinstance(kind.pace, Pace) and (noise := kind.pace.noise):
            belief = kind.beliefs[bisect_right(noise.ends[:-1], self._share_done(key))]
            if job.scaling.prior is not belief:
                self._state.rescale(job, belief)
                self._has_news = True

    def round(self, now_s: float) -> dict[int, str]:
        """If one is due. Gives the reason for each job that it changed."""
        reasons: dict[int, str] = {}
        while self._has_news or self._state.queue.wake_s <= now_s:
            self._has_news = False
            for change in self._state.run_round(now_s, self._schedule):
                reasons[change.job.key] = change.reason
        self._placed.update(reasons)
        return reasons

    def _work_left(self, job: Job) -> tuple[float, float]:
        intake = self._intakes[job.key]
        left_s = (intake.length_s or 0) * max(_LEAST_LEFT, 1 - self._share_done(job.key))
        return left_s / intake.kind.pace.requested_sample_s, left_s
