"""GPUs by marginal weighted goodput, net of restart cost. It never sees a job's length."""

from heapq import heappop, heappush
from typing import NamedTuple, cast

from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.policies.market import Bidder, Market
from elastic.sched.policy import Policy
from elastic.sched.scaling import Scaling

_PRIORITY_EXPONENT = 0.45
_NEW_JOB_S = 600.0
_HORIZON_S = 900.0
_PATIENCE_S = 4 * 3600.0
_LEAST_GAIN = 1.02


class _Curve(NamedTuple):
    """The GPU counts worth having, and their speed in units of the smallest count's one GPU."""

    counts: list[int]
    speeds: list[float]
    unit_goodput: float


class _Entry(Bidder):
    __slots__ = ("job", "review_s", "since_s", "speed", "work_s")

    def __init__(self, job: Job) -> None:
        super().__init__(job.index)
        self.job = job
        self.work_s = self.speed = self.review_s = 0.0
        self.since_s = job.submit_s


class Greedy(Policy):
    event_driven = True

    def __init__(self) -> None:
        self._market = Market()
        self._entries: dict[Job, _Entry] = {}
        self._reviews: list[tuple[float, int, _Entry]] = []
        self._curves: dict[Scaling, _Curve] = {}

    def schedule(self, cluster: Cluster) -> None:
        entries, reviews = self._entries, self._reviews
        for job in cluster.departed:
            self._forget(job)
        for job in cluster.arrived:
            entries[job] = _Entry(job)
            self._appraise(entries[job], cluster)
        while reviews and reviews[0][0] <= cluster.now_s:
            due_s, _, entry = heappop(reviews)
            if entry.review_s == due_s:
                self._appraise(entry, cluster)

        traded = cast("list[_Entry]", self._market.trade(cluster.free_gpus))
        self._place([entry for entry in traded if entry.gpus != entry.held], cluster)
        if cluster.admission == "drop":
            for job in cluster.arrived:
                if not job.gpus:
                    self._forget(job)
        while reviews and reviews[0][0] != reviews[0][2].review_s:
            heappop(reviews)
        if reviews:
            cluster.wake_at(reviews[0][0])

    def _forget(self, job: Job) -> None:
        entry = self._entries.pop(job)
        entry.review_s = -1e300
        self._market.withdraw(entry)

    def _place(self, changed: list[_Entry], cluster: Cluster) -> None:
        for entry in changed:
            cluster.preempt(entry.job, reason="other jobs gain more from its GPUs")
        for entry in sorted(changed, key=lambda entry: -entry.gpus):
            job = entry.job
            if entry.gpus:
                option = job.scaling.best(entry.gpus, -(-entry.gpus // cluster.gpus_per_node))
                assert option
                cluster.run(job, entry.gpus, option.batch, reason="best marginal goodput")
            self._appraise(entry, cluster)

    def _appraise(self, entry: _Entry, cluster: Cluster) -> None:
        job, now_s, delay_s = entry.job, cluster.now_s, cluster.restart_delay_s
        entry.work_s += entry.speed * (now_s - entry.since_s)
        entry.since_s = now_s
        entry.counts, entry.speeds, unit = self._curve(job.scaling)
        entry.held = entry.gpus = job.gpus
        entry.speed = 0.0
        if job.gpus:
            entry.speed = job.scaling.goodput(job.gpus, len(job.placement), job.batch) / unit
        left_s = _NEW_JOB_S + entry.work_s
        weight = left_s**-_PRIORITY_EXPONENT * (1 + (now_s - job.submit_s) / _PATIENCE_S) ** 0.5
        horizon_s = min(_HORIZON_S, left_s / max(1.0, entry.speed))
        restart_share = delay_s / (delay_s + horizon_s)
        entry.keep_value = weight * (entry.speed or -0.5)
        entry.move_weight = weight * (1 - restart_share) / _LEAST_GAIN
        entry.stop_value = -weight * (0.5 + entry.speed * restart_share)
        self._market.quote(entry)
        entry.review_s = now_s + max(_NEW_JOB_S, now_s - job.submit_s)
        heappush(self._reviews, (entry.review_s, job.index, entry))

    def _curve(self, scaling: Scaling) -> _Curve:
        if scaling not in self._curves:
            first = scaling.options[0]
            curve = self._curves[scaling] = _Curve([], [], first.goodput / first.gpus)
            for option in scaling.options:
                speed = option.goodput / curve.unit_goodput
                if not curve.speeds or speed > _LEAST_GAIN * curve.speeds[-1]:
                    curve.counts.append(option.gpus)
                    curve.speeds.append(speed)
        return self._curves[scaling]
