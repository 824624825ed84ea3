"""Which nodes each job gets, once trading has settled how many GPUs."""

from bisect import bisect_left, bisect_right
from itertools import islice

from mypy_extensions import mypyc_attr

from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.placement import Placement
from elastic.sched.policies.greedy.curves import count_up_to
from elastic.sched.policies.greedy.parameters import GreedyParameters
from elastic.sched.policies.greedy.valuation import JobState
from elastic.sched.throughput.scaling import Option


@mypyc_attr(serializable=True)
class Placer:
    """Places the jobs that can be paused."""

    def __init__(self, outbid: float, parameters: GreedyParameters) -> None:
        self._outbid, self._parameters = outbid, parameters
        self._alone_on: dict[int, dict[JobState, None]] = {}
        """By node, the jobs that are on no other."""

    def follow(self, state: JobState, placement: Placement) -> None:
        """Record where a job now is."""
        node = placement[0][0] if len(placement) == 1 else -1
        if node != state.only_node:
            if state.only_node >= 0:
                del self._alone_on[state.only_node][state]
            if node >= 0:
                self._alone_on.setdefault(node, {})[state] = None
            state.only_node = node

    def place(self, state: JobState, old: Placement, cluster: Cluster) -> JobState | None:
        """Run a job, whose `old` GPUs have been freed, on the best free layout that it has won.

        If fragmentation would cost it much, another job may be moved out of its way, and is
        returned. As in a trade, the job must gain `outbid` times what the other loses.
        """
        job, utility, parameters, moved = state.job, state.utility, self._parameters, None
        if (at := count_up_to(utility.counts, state.gpus) - 1) < 0:
            return None
        ideal, best = state.curve.options(at)[0], best_free_option(state, at, cluster)
        one_gpu_goodput = state.curve.scaling.one_gpu_goodput
        lost_goodput = ideal.goodput - (best.goodput if best else 0.0)
        is_fragmented = lost_goodput > parameters.least_defragment_gain * ideal.goodput
        if is_fragmented and ideal.gpus <= cluster.free_gpus:
            speed = state.gpu_speed * ideal.goodput / one_gpu_goodput
            work_s = min(state.work_left_s, speed * parameters.horizon_s)
            work_s = work_s * lost_goodput / ideal.goodput
            if moved := self._defragment(ideal, state.weight * work_s / self._outbid, cluster):
                best = best_free_option(state, at, cluster)

        speedup = best.goodput / one_gpu_goodput if best else 0.0
        may_stay = 0 < utility.held <= state.gpus
        repays_restart = utility.after_move(speedup) > utility.keep_utility
        if may_stay and not repays_restart and cluster.is_free(old):
            cluster.run(job, dict(old), reason=_reason(job, utility.held, state.speedup, cluster))
        elif best:
            reason = _reason(job, best.gpus, speedup, cluster)
            cluster.run(job, best.gpus, best.batch, nodes=best.nodes, reason=reason)
        elif ideal.gpus <= cluster.free_gpus:
            cluster.run(job, ideal.gpus, ideal.batch, reason="takes the fragments that are free")
        return moved

    def _defragment(self, wanted: Option, gain: float, cluster: Cluster) -> JobState | None:
        """Move one small job so that `wanted` is free: the cheapest, if it loses under `gain`."""
        # A node's worth more, to find the node that a job would move to.
        free = cluster.emptiest(wanted.gpus + cluster.gpus_per_node)
        if len(free) <= wanted.nodes:
            return None
        *chosen, target = list(free)[: wanted.nodes + 1]
        missing, room = wanted.gpus - sum([free[node] for node in chosen]), free[target]
        if not 0 < missing <= room:
            return None
        cheapest, least_loss = None, gain
        for other in [one for node in chosen for one in self._alone_on.get(node, {})]:
            job = other.job
            if missing <= job.gpus <= room and job.is_pausable:
                loss = other.weight * other.gpu_speed * other.speedup * job.restart_delay_s
                is_older = cheapest is not None and job.index < cheapest.job.index
                if loss < least_loss or (loss == least_loss and is_older):
                    cheapest, least_loss = other, loss
        if cheapest:
            reason = "moves, so that a larger job can have fewer nodes"
            cluster.run(cheapest.job, {target: cheapest.job.gpus}, reason=reason)
        return cheapest


def follow_best_batch(job: Job, cluster: Cluster, least_gain: float) -> None:
    """Give a running job the batch that is now best on its GPUs, which costs no restart."""
    for best in job.scaling.options_on(((job.gpus, len(job.placement)),)):
        goodput = job.scaling.goodput(best.gpus, best.nodes, job.batch)
        if best.goodput > least_gain * goodput:
            reason = f"this batch now gives {best.goodput / goodput - 1:.0%} more goodput"
            cluster.run(job, best.gpus, best.batch, reason=reason)


def best_free_option(state: JobState, at: int, cluster: Cluster) -> Option | None:
    """The fastest layout that is really free, with at most `counts[at]` GPUs."""
    best, goodput, can_spread = None, 0.0, cluster.can_spread
    while at >= 0 and state.curve.options(at)[0].goodput > goodput:
        for option in state.curve.options(at):
            if option.goodput > goodput and can_spread(option.gpus, option.nodes):
                best, goodput = option, option.goodput
                break
        at -= 1
    return best


def _reason(job: Job, gpus: int, speedup: float, cluster: Cluster) -> str:
    """Words for the net change, since a job may be placed several times at one moment."""
    before = cluster.gpus_before_round(job)
    change = "grows to" if gpus > before else "shrinks to" if gpus < before else "moves, for"
    tenths = int(10 * speedup + 0.5)
    return f"{change if before else 'starts at'} a speed-up of {tenths // 10}.{tenths % 10}"


@mypyc_attr(serializable=True)
class _OpenNodes:
    """All but the `closed` nodes, counted by their room, so that no check has to visit each."""

    def __init__(self, closed: set[int], room: list[int], most_room: int) -> None:
        self.closed, self.count_by_room = closed, [0] * (most_room + 1)
        for node, gpus in enumerate(room):
            if node not in closed:
                self.count_by_room[gpus] += 1


@mypyc_attr(serializable=True)
class UnpausableJobs:
    """Finds nodes for the jobs that cannot be paused, which may need whole nodes clear of outages.

    One that could not start even if every pausable job gave way is **sidelined**, and does not bid.
    """

    def __init__(self, cluster: Cluster, most_recalled: int) -> None:
        self.sidelined: dict[tuple[int, int], dict[Job, None]] = {}
        """By their shape: their GPUs, and the count of nodes that they must have, or 0."""
        self._most_recalled = most_recalled
        self._outages = sorted(cluster.spec.outages, key=lambda outage: outage.start_s)
        self._outage_starts_s = [outage.start_s for outage in self._outages]
        self._begun_outages = 0
        self._lost_nodes: set[int] = set()
        self._sizes = cluster.spec.node_sizes()
        self._room = self._sizes.copy()
        """The GPUs on each node that no unpausable job holds."""
        self._placements: dict[Job, Placement] = {}
        self._open_nodes: dict[int, _OpenNodes] = {}
        """By how many of the coming outages are in a job's way."""

    def note_outages(self, cluster: Cluster) -> None:
        """Follow which nodes are down. It must be called in every round."""
        begun = bisect_right(self._outage_starts_s, cluster.now_s) if self._outages else 0
        if begun != self._begun_outages or cluster.nodes_lost or cluster.nodes_joined:
            self._begun_outages, self._open_nodes = begun, {}
            self._lost_nodes.update(cluster.nodes_lost)
            self._lost_nodes.difference_update(cluster.nodes_joined)

    def remove(self, job: Job) -> None:
        """Forget the nodes that a job held, and that it was sidelined."""
        for node, gpus in self._placements.pop(job, ()):
            self._add_room(node, gpus)
        if self.sidelined:
            self.sidelined.get(_shape_of(job), {}).pop(job, None)

    def sidelines(self, job: Job, cluster: Cluster) -> bool:
        """Sideline a waiting job until `recall`, if it cannot start. Returns whether it is."""
        if not (job.constraints.node_share or self._outages):
            return False
        if job in self.sidelined.get(_shape_of(job), ()):
            return True
        if self._can_start(job, cluster.now_s):
            return False
        self.sidelined.setdefault(_shape_of(job), {})[job] = None
        return True

    def recall(self, cluster: Cluster) -> list[Job]:
        """Take back some of the sidelined jobs that could now start, and return them."""
        recalled: list[Job] = []
        now_s = cluster.now_s
        for shape, jobs in list(self.sidelined.items()):
            most = len(recalled) + self._most_recalled
            for job in jobs:
                if self._can_start(job, now_s):
                    recalled.append(job)
                elif not self._outages_in_the_way(job, now_s):
                    break  # no other of its shape can start either
                if len(recalled) == most:
                    break
            if not jobs:
                del self.sidelined[shape]
        for job in recalled:
            self.remove(job)
        return recalled

    def start(self, job: Job, cluster: Cluster) -> list[tuple[Job, Placement]]:
        """Try to start a job. Returns the jobs stopped to clear its nodes, and where they were."""
        gpus, stopped = job.request.gpus, list[tuple[Job, Placement]]()
        if gpus > cluster.free_gpus:
            return stopped
        if job.constraints.node_share or self._outages_in_the_way(job, cluster.now_s):
            if not self._can_start(job, cluster.now_s):
                return stopped
            stopped = _stop_jobs_on(self._missing_by_node(job, cluster), cluster)
        if cluster.run(job, gpus, reason="starts as it asked, where its gain meets others'"):
            self._placements[job] = job.placement
            for node, held in job.placement:
                self._add_room(node, -held)
        return stopped

    def _missing_by_node(self, job: Job, cluster: Cluster) -> dict[int, int]:
        """The GPUs that must be freed on each node, for a job to start."""
        (gpus, count), free = _shape_of(job), cluster.free_by_node()
        share, closed = _gpus_per_node(job), self._nodes_open_to(job, cluster.now_s).closed
        nodes = [n for n, room in enumerate(self._room) if room >= share and n not in closed]
        if count:
            emptiest = sorted([(-free[node], node) for node in nodes])[:count]
            return {node: share - free[node] for _, node in emptiest if share > free[node]}
        if gpus <= sum([free[node] for node in nodes]):
            return {}
        return {node: self._room[node] - free[node] for node in nodes}

    def _add_room(self, node: int, gpus: int) -> None:
        before = self._room[node]
        self._room[node] = before + gpus
        for open_nodes in self._open_nodes.values():
            if node not in open_nodes.closed:
                open_nodes.count_by_room[before] -= 1
                open_nodes.count_by_room[before + gpus] += 1

    def _outages_in_the_way(self, job: Job, now_s: float) -> int:
        """How many of the coming outages would begin within the job's time limit."""
        if not self._outages or (limit_s := job.constraints.time_limit_s) is None:
            return 0
        end_s = now_s + job.restart_delay_s + limit_s * job.constraints.time_ratio(job.pool)
        return max(0, bisect_left(self._outage_starts_s, end_s) - self._begun_outages)

    def _nodes_open_to(self, job: Job, now_s: float) -> _OpenNodes:
        outages = self._outages_in_the_way(job, now_s)
        if outages not in self._open_nodes:
            coming = self._outages[self._begun_outages : self._begun_outages + outages]
            closed = self._lost_nodes.union(*[outage.nodes for outage in coming])
            self._open_nodes[outages] = _OpenNodes(closed, self._room, max(self._sizes))
        return self._open_nodes[outages]

    def _can_start(self, job: Job, now_s: float) -> bool:
        """Whether a job could start, if every job that can be paused gave way."""
        gpus, count = _shape_of(job)
        count_by_room, nodes, room = self._nodes_open_to(job, now_s).count_by_room, 0, 0
        for level in range(_gpus_per_node(job), len(count_by_room)):
            nodes += count_by_room[level]
            room += count_by_room[level] * level
        return nodes >= count and room >= gpus


@mypyc_attr(serializable=True)
class StrandedJobs:
    """The waiting jobs that do not bid, since the free GPUs lack their CPUs or are closed."""

    def __init__(self, most_recalled: int) -> None:
        self._most_recalled = most_recalled
        self._by_need: dict[tuple[object, ...], dict[Job, None]] = {}

    def has(self, job: Job) -> bool:
        """Whether a job has been found to be stranded."""
        return job in self._by_need.get(_need_of(job), ())

    def has_any(self) -> bool:
        """Whether any job is stranded."""
        return any(self._by_need.values())

    def holds(self, job: Job, cluster: Cluster) -> bool:
        """Whether a job is stranded. One that has enough free GPUs and no room becomes so."""
        if job.gpus:
            return False
        if self.has(job):
            return True
        if cluster.free_gpus < job.request.min_gpus or _has_room(job, cluster):
            return False
        self.add(job)
        return True

    def add(self, job: Job) -> None:
        """Keep a job from bidding until the next round, and for as long as it has no room."""
        self._by_need.setdefault(_need_of(job), {})[job] = None

    def remove(self, job: Job) -> None:
        """Forget a job, if it is stranded."""
        if self._by_need:
            self._by_need.get(_need_of(job), {}).pop(job, None)

    def recall(self, cluster: Cluster) -> list[Job]:
        """Take back some of the jobs that now have room, and return them."""
        recalled: list[Job] = []
        for need, jobs in list(self._by_need.items()) if cluster.free_gpus else ():
            if not jobs:
                del self._by_need[need]
            elif _has_room(next(iter(jobs)), cluster):
                recalled += islice(jobs, self._most_recalled)
        for job in recalled:
            self.remove(job)
        return recalled


def _need_of(job: Job) -> tuple[object, ...]:
    """What decides whether a job has room. A coming reservation goes by time limits."""
    rules = job.constraints
    host = rules.millicpus, rules.memory_mb, rules.reservation
    time_limit_s = None if rules.is_pausable else rules.time_limit_s
    return job.request.min_gpus, _shape_of(job), host, time_limit_s


def _has_room(job: Job, cluster: Cluster) -> bool:
    return cluster.room_for(job, job.request.min_gpus) == job.request.min_gpus


def _shape_of(job: Job) -> tuple[int, int]:
    return job.request.gpus, job.constraints.nodes if job.constraints.node_share else 0


def _gpus_per_node(job: Job) -> int:
    """The room that a node needs, to be of use to a job."""
    share = job.constraints.node_share
    return share.gpus if share else 1


def _stop_jobs_on(missing: dict[int, int], cluster: Cluster) -> list[tuple[Job, Placement]]:
    """Stop jobs, the latest first, until each of these nodes has so many more GPUs free."""
    stopped = []
    for job in reversed(list(cluster.jobs)) if missing else ():
        if job.is_pausable and any(missing.get(node, 0) > 0 for node, _ in job.placement):
            stopped.append((job, job.placement))
            for node, gpus in job.placement:
                missing[node] = missing.get(node, 0) - gpus
            cluster.preempt(job, reason="a job that cannot be moved needs its node")
    return stopped
