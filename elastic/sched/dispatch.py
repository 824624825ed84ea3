"""Running a policy that knows only one uniform cluster, on a cluster with pools and limits."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count, islice

from elastic.sched.broker import Broker, Brokering
from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.policy import Policy
from elastic.sched.quotas import Quota, Quotas
from elastic.sched.spec import ClusterSpec, Outage
from elastic.sched.state import ClusterState

_MOST_CANDIDATES = 50  # waiting jobs that are considered for another pool, in one round


class Ward:
    """One pool, as a cluster of its own, with its own policy. Its jobs are stand-ins."""

    def __init__(self, place: int, policy: Policy, outer: Cluster, quotas: Quotas | None) -> None:
        self.place, self.policy = place, policy
        pool, self.nodes = outer.spec.pools[place], outer.spec.node_ranges()[place]
        outages = [
            Outage(one.start_s, one.end_s, own)
            for one in outer.spec.outages
            if (own := tuple(node - self.nodes.start for node in one.nodes if node in self.nodes))
        ]
        self.state = ClusterState(
            ClusterSpec((pool,), tuple(outages)),
            admission=outer.admission,
            hears_events=policy.hears_events,
            quotas=quotas,
        )
        self.real: dict[Job, Job] = {}
        """The job that each stand-in is for."""
        self.asked_gpus = 0
        self.has_news = False
        self._outer = outer
        self.cluster = Cluster(
            state=self.state,
            restart_delay_s=outer.restart_delay_s,
            interval_s=outer.interval_s,
            work_left=self._work_left if policy.knows_lengths else None,
            learn=outer.learn,
        )

    def load_with(self, job: Job) -> float:
        """What its jobs would ask for with this one, over what is in service."""
        return (self.asked_gpus + job.request.gpus) / (self.state.capacity.gpus or 1e-9)

    def rounds(self, now_s: float, *, is_tick: bool) -> list[tuple[Job, str]]:
        """Those that are due. Gives each stand-in that they changed, with the reason."""
        changed: list[tuple[Job, str]] = []
        while self.has_news or is_tick or self.state.wake_s <= now_s:
            self.has_news = is_tick = False
            changes = self.state.round(now_s, partial(self.policy.schedule, self.cluster))
            changed += [(change[0], change[-1]) for change in changes]
        return changed

    def _work_left(self, stand_in: Job) -> tuple[float, float]:
        if (job := self.real.get(stand_in)) is None:
            return 0.0, 0.0
        ratio = job.booking.time_ratio(self.place)
        return self._outer.remaining_samples(job), ratio * self._outer.remaining_s(job)


class Dispatch(Policy):
    """Each pool has a policy of its own, which never sees a job that a limit blocks.

    A job is let through once its request is within the limits, and that much is then kept for it.
    Jobs may grow into what is left, and are evicted when another is let through and needs it.
    """

    hears_events = sees_rules = True

    def __init__(self, first: Policy, another: Callable[[], Policy]) -> None:
        self._first, self._another = first, another
        vars(self).update(knows_lengths=first.knows_lengths, event_driven=first.event_driven)
        self._wards: list[Ward] = []
        self._stays: dict[Job, tuple[Ward, Job]] = {}
        self._blocked: dict[tuple[tuple[Quota, ...], int], deque[Job]] = {}
        self._movable: dict[Job, None] = {}
        """Waiting in one pool, and free to use another."""
        self._changed: dict[Job, str] = {}
        self._declined: dict[Job, str] = {}
        self._just_placed: list[Job] = []
        self._keys = count()
        self._broker = Broker()

    @property
    def declined_calls(self) -> int:
        return sum(ward.state.declined_calls for ward in self._wards)

    def schedule(self, cluster: Cluster) -> None:
        if not self._wards:
            self._begin(cluster)
        self._pass_on_events(cluster)
        if cluster.arrived or cluster.departed:
            self._let_through(cluster, cluster.arrived)
            for job in cluster.departed:
                self._offer_what_is_left(job)
        self._run_wards(cluster, is_tick=bool(cluster.interval_s) and not self.event_driven)
        if self._movable and cluster.admission == "queue" and self._move_waiting(cluster):
            self._run_wards(cluster, is_tick=False)
        while self._declined:
            self._try_elsewhere(*self._declined.popitem(), cluster)
        for job, place in self._broker.moves():
            self._take_out(job, cluster.now_s)
            self._put_in(job, self._wards[place], cluster)
            self._changed.setdefault(job, "waits for another type of GPU")
            self._run_wards(cluster, is_tick=False)
        self._carry_out(cluster)
        if cluster.admission == "drop":
            self._forget_dropped(cluster)
        wake_s = min(ward.state.wake_s for ward in self._wards)
        if cluster.now_s < wake_s < math.inf:
            cluster.wake_at(wake_s)

    def _begin(self, cluster: Cluster) -> None:
        limits = cluster.spec.limits
        self._asked, self._claimed = Quotas(limits), Quotas(limits, reserves=True)
        policies = [self._first, *(self._another() for _ in cluster.spec.pools[1:])]
        self._wards = [
            Ward(place, policy, cluster, self._claimed if limits else None)
            for place, policy in enumerate(policies)
        ]
        if len(policies) > 1 and isinstance(self._first, Brokering):
            self._broker = self._first.broker(cluster, [(w.policy, w.cluster) for w in self._wards])

    def _pass_on_events(self, cluster: Cluster) -> None:
        now_s = cluster.now_s
        for job in cluster.departed:
            if job in self._stays:
                self._take_out(job, now_s)
                self._asked.release(job)
        for job in cluster.evicted:
            self._evict(job, now_s)
        for ward in self._wards if cluster.nodes_lost or cluster.nodes_joined else ():
            for node in filter(ward.nodes.__contains__, cluster.nodes_lost):
                ward.state.lose_node(node - ward.nodes.start, now_s)
            for node in filter(ward.nodes.__contains__, cluster.nodes_joined):
                ward.state.restore_node(node - ward.nodes.start)
            ward.has_news = True
        # A placement may show that a job is further along than its stand-in was told.
        for job in (*cluster.rescaled, *self._just_placed):
            if job not in self._stays:
                continue
            ward, stand_in = self._stays[job]
            if (scaling := cluster.scaling_in(job, ward.place)) is not stand_in.scaling:
                ward.state.rescale(stand_in, scaling)
                ward.has_news = True
        self._just_placed = []

    def _let_through(self, cluster: Cluster, arrived: Sequence[Job]) -> None:
        """In order of arrival, passing over those that a limit still blocks."""
        asked, blocked = self._asked, self._blocked
        for job in arrived:
            blocked.setdefault((asked.of(job), job.request.gpus), deque()).append(job)
        queues = list(blocked.items())
        while queues := [
            (key, queue)
            for key, queue in queues
            if queue and (queue[0].ending or asked.most_for(queue[0]) >= key[1])
        ]:
            key, queue = min(queues, key=lambda one: one[1][0].index)
            if not (job := queue.popleft()).ending:
                asked.charge(job, job.request.gpus)
                self._put_in(job, self._best_ward(job), cluster)
            if not queue:
                del blocked[key]

    def _best_ward(self, job: Job) -> Ward:
        """The fastest that has room for all that its jobs ask, or else the least crowded."""
        if (place := self._broker.pool_for(job)) is not None:
            return self._wards[place]

        def merit(ward: Ward) -> tuple[float, tuple[bool, float], float]:
            load = ward.load_with(job)
            return max(load, 1.0), job.booking.preference(ward.place), load

        return min((self._wards[place] for place in job.booking.pools), key=merit)

    def _put_in(self, job: Job, ward: Ward, cluster: Cluster) -> None:
        booking, scaling = job.booking, cluster.scaling_in(job, ward.place)
        limit_s = booking.time_limit_s and booking.time_limit_s * booking.time_ratio(ward.place)
        own = booking._replace(offers=None, time_limit_s=limit_s)
        facts = job.job_id, job.user, job.submit_s, job.deadline_s, scaling.limits.request
        stand_in = Job(next(self._keys), *facts, scaling, job.restart_delay_s, own)
        self._stays[job], ward.real[stand_in] = (ward, stand_in), job
        ward.state.submit(stand_in)
        ward.asked_gpus, ward.has_news = ward.asked_gpus + job.request.gpus, True
        self._broker.entered(job, ward.place, stand_in)
        self._note_waiting(job)
        self._claimed.charge(stand_in, 0)
        for quota in self._claimed.of(stand_in):
            while quota.gpus < 0:
                grown = max(quota.holders, key=lambda one: one.gpus - one.request.gpus)
                self._evict(self._real(grown), cluster.now_s)

    def _take_out(self, job: Job, now_s: float) -> None:
        ward, stand_in = self._stays.pop(job)
        self._broker.left(job)
        if not stand_in.ending:
            ward.state.end(stand_in, now_s, job.ending or "cancelled")
        del ward.real[stand_in]
        ward.asked_gpus, ward.has_news = ward.asked_gpus - job.request.gpus, True
        self._claimed.release(stand_in)
        self._movable.pop(job, None)

    def _evict(self, job: Job, now_s: float) -> None:
        ward, stand_in = self._stays[job]
        ward.state.evict(stand_in, now_s)
        ward.has_news = True
        self._changed[job] = "another job under the same limit needs what it had grown into"

    def _real(self, stand_in: Job) -> Job:
        return next(ward.real[stand_in] for ward in self._wards if stand_in in ward.real)

    def _offer_what_is_left(self, departed: Job) -> None:
        """Have the running jobs that shared a limit with this one looked at again."""
        for quota in self._claimed.of(departed):
            for stand_in in quota.holders if quota.gpus > 0 else ():
                if 0 < stand_in.gpus < stand_in.request.max_gpus:
                    ward, _ = self._stays[self._real(stand_in)]
                    ward.state.rescale(stand_in, stand_in.scaling)
                    ward.has_news = True

    def _run_wards(self, cluster: Cluster, *, is_tick: bool) -> None:
        for ward in self._wards:
            for stand_in, reason in ward.rounds(cluster.now_s, is_tick=is_tick):
                self._changed[job := ward.real[stand_in]] = reason
                if stand_in.ending == "declined":
                    self._declined[job] = self._changed.pop(job)
                    self._movable.pop(job, None)
                elif stand_in.gpus:
                    self._movable.pop(job, None)
                else:
                    self._note_waiting(job)

    def _try_elsewhere(self, job: Job, reason: str, cluster: Cluster) -> None:
        """A job is declined only if each of its pools declines it."""
        tried = self._stays[job][0].place
        for place in sorted(set(job.booking.pools) - {tried}, key=job.booking.preference):
            self._take_out(job, cluster.now_s)
            self._put_in(job, self._wards[place], cluster)
            self._run_wards(cluster, is_tick=False)
            if self._declined.pop(job, None) is None:
                return
        self._take_out(job, cluster.now_s)
        self._asked.release(job)
        cluster.decline(job, reason=reason)
        self._let_through(cluster, ())
        self._run_wards(cluster, is_tick=False)

    def _note_waiting(self, job: Job) -> None:
        if len(job.booking.pools) > 1 and not self._broker.handles(job):
            self._movable[job] = None

    def _move_waiting(self, cluster: Cluster) -> bool:
        has_moved = False
        for job in list(islice(self._movable, _MOST_CANDIDATES)):
            own, stand_in = self._stays[job]
            others = (self._wards[place] for place in job.booking.pools if place != own.place)
            roomy = [ward for ward in others if ward.load_with(job) <= 1]
            if roomy and not stand_in.ending:
                self._take_out(job, cluster.now_s)
                fastest = min(roomy, key=lambda ward: job.booking.preference(ward.place))
                self._put_in(job, fastest, cluster)
                has_moved = True
        return has_moved

    def _carry_out(self, cluster: Cluster) -> None:
        """Do to the jobs what was done to their stand-ins, releases first."""
        changed, self._changed = self._changed, {}
        for job, reason in changed.items():
            if job.gpus and job.is_pausable:
                cluster.preempt(job, reason=reason)
        for job, reason in changed.items():
            ward, stand_in = self._stays[job]
            if stand_in.gpus:
                placement = {ward.nodes.start + node: gpus for node, gpus in stand_in.placement}
                cluster.run(job, placement, stand_in.batch, reason=reason)
                self._just_placed.append(job)

    def _forget_dropped(self, cluster: Cluster) -> None:
        for job in cluster.arrived:
            if not job.gpus and job in self._stays:
                self._take_out(job, cluster.now_s)
                self._asked.release(job)
        self._blocked.clear()
