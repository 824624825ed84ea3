"""Learning how fast jobs run, from the step times that they report."""

import math
from collections import deque
from typing import Literal, TypeAlias

from elastic.sched.beliefs import Scaling, Throughputs
from elastic.sched.correction import Cells, Revision, Unknowns
from elastic.sched.job import Job

Scope: TypeAlias = Literal["job", "model"]
"""Whether each job learns alone, or the jobs of one profile learn together."""

_WORTH_TELLING = 0.03  # a smaller change of belief would change no decision
_SURPRISING = 4.5  # standard deviations
_REPORTS_KEPT, _KEPT_BY_LAYOUT = 16, 4
_REVISED_LAYOUTS = 12  # with more, the weights have settled, and so have the other layouts' quirks
_QUIRKLESS_REPORTS = 0.5  # imagined, so that one report is not wholly believed


class _Lesson:
    """What is known of one workload in one pool. Policies see it as it was when last told."""

    def __init__(self, doubt: Unknowns, level: float = 0.0) -> None:
        self._doubt = doubt = doubt._replace(level=True) if level else doubt
        self._by_layout: dict[tuple[int, int], deque[tuple[Cells, float]]] = {}
        self._quirks: dict[tuple[int, int], float] = {}
        self._latest = self._told = Revision.before_reports(doubt, level)
        self._reports: deque[tuple[Cells, float]] = deque(maxlen=_REPORTS_KEPT)
        self._speeds: dict[Throughputs, Throughputs] = {}
        self._scalings: dict[Scaling, Scaling] = {}

    @property
    def level(self) -> float:
        """The log of how much slower than its profile even one GPU is, if that was in doubt."""
        return round(float(self._told.mean[0]), 1) if self._doubt.level else 0.0

    def corrected(self, prior: Scaling) -> Scaling:
        if prior not in self._scalings:
            if (speeds := prior.throughputs) not in self._speeds:
                self._speeds[speeds] = speeds.corrected(self._told)
            self._scalings[prior] = prior.with_speeds(self._speeds[speeds])
        return self._scalings[prior]

    def hear(self, at: Cells, step_s: float) -> bool:
        self._reports.append((at, step_s))
        self._latest = self._latest.after(at, step_s)
        if self._latest.surprise > _SURPRISING and not self._doubt.level:
            # The profile is of something else, so the earlier reports were misread too.
            self._doubt = self._doubt._replace(level=True)
            self._latest = Revision.before_reports(self._doubt)
            for report in self._reports:
                self._latest = self._latest.after(*report)
        layout = at.layouts[0]
        self._by_layout.setdefault(layout, deque(maxlen=_KEPT_BY_LAYOUT)).append((at, step_s))
        stale = self._by_layout if len(self._by_layout) < _REVISED_LAYOUTS else [layout]
        self._quirks = self._quirks | {one: self._quirk(one) for one in stale}
        now = self._latest._replace(quirks=self._quirks)
        change = math.log(now.one_step_s(at) / self._told.one_step_s(at))
        if abs(change) < _WORTH_TELLING and len(self._reports) > 1:
            return False
        self._told, self._speeds, self._scalings = now, {}, {}
        return True

    def _quirk(self, layout: tuple[int, int]) -> float:
        reports = self._by_layout[layout]
        missed = sum(math.log(step_s / self._latest.one_step_s(at)) for at, step_s in reports)
        return math.exp(missed / (len(reports) + _QUIRKLESS_REPORTS))


def _level_of(lessons: dict[str, _Lesson]) -> float:
    """A profile that is far off on one type of GPU is likely as far off on the next."""
    return next(iter(lessons.values())).level if lessons else 0.0


class Learning:
    """It is given reports and nothing else, in a replay and in a live run alike."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._lessons: dict[Job | str, dict[str, _Lesson]] = {}
        self._blank: dict[tuple[Unknowns, float], _Lesson] = {}
        """For pools in which a job has reported nothing."""

    def corrected(self, job: Job, scaling: Scaling) -> Scaling:
        speeds = scaling.prior.throughputs
        lessons = self._lessons.get(self._learner(job), {})
        if (lesson := lessons.get(speeds.pool)) is None:
            start = speeds.doubt, _level_of(lessons)
            if (lesson := self._blank.get(start)) is None:
                lesson = self._blank[start] = _Lesson(*start)
        return lesson.corrected(scaling.prior)

    def hear(self, job: Job, step_s: float) -> bool:
        """Of a running job's optimizer, as the job is now. True if the belief has changed."""
        speeds = job.scaling.prior.throughputs
        lessons = self._lessons.setdefault(self._learner(job), {})
        if speeds.pool not in lessons:
            lessons[speeds.pool] = _Lesson(speeds.doubt, _level_of(lessons))
        return lessons[speeds.pool].hear(
            speeds.cell(job.gpus, len(job.placement), job.batch), step_s
        )

    def shares(self, job: Job, other: Job) -> bool:
        return self._learner(job) == self._learner(other)

    def forget(self, job: Job) -> None:
        self._lessons.pop(job, None)

    def _learner(self, job: Job) -> Job | str:
        """Nothing says that two jobs with no profile train the same model."""
        return job if self._scope == "job" else job.request.profile or job
