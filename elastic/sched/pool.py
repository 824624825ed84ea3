"""One pool of a cluster as it is now: what is free on its nodes, and which of them are open."""

from collections.abc import Collection

from mypy_extensions import mypyc_attr

from elastic.clusters.spec import ClusterSpec
from elastic.sched.closures import Closures, nodes_in
from elastic.sched.hosts import Hosts, SharedCard
from elastic.sched.job import Job
from elastic.sched.placement import FreeGpus, Placement


@mypyc_attr(serializable=True)
class PoolState:
    """The GPUs of one pool, whose nodes are numbered from 0.

    GPUs that are out of service are taken from `free`, as a job would take them. A resize takes
    only free ones. A policy that reads `cluster.gpus` frees the rest in the next round. Under any
    other, they go as jobs finish.
    """

    def __init__(self, cluster: ClusterSpec, index: int) -> None:
        self.spec = cluster.of_pool(index)
        """The pool and its outages, as a cluster of their own."""
        self.first_node = cluster.node_ranges()[index].start
        """The number that its node 0 has in the whole cluster."""
        self._sizes = self.spec.node_sizes()
        self.free = FreeGpus(self._sizes)
        self.gpus = self.free.total
        """The GPUs that policies may use now."""
        self.surplus = 0
        """The GPUs beyond those that jobs still hold, after a resize."""
        self._target_gpus = self._working_gpus = self.gpus
        self._lost_nodes: set[int] = set()
        # The GPUs that a resize has taken from each working node, and their sum.
        self._offline: dict[int, int] = {}
        self._offline_gpus = 0

        pool, has_closures = self.spec.pools[0], bool(self.spec.reservations or self.spec.drains)
        self.hosts = Hosts(pool) if pool.cpus_per_node or pool.memory_gb_per_node else None
        self.closures = Closures(self.spec) if has_closures else None
        self.preemptible: dict[Job, None] = {}
        """The running jobs that another may preempt."""
        self._shared_cards: dict[SharedCard, None] = {}
        self._card_of: dict[Job, SharedCard] = {}

    def is_lost(self, node: int) -> bool:
        """Whether a node is out of service."""
        return node in self._lost_nodes

    def is_idle(self, node: int) -> bool:
        """Whether all of a node's GPUs are free."""
        return self.free.by_node[node] == self._sizes[node]

    def nodes_closing(self, now_s: float, until_s: float) -> list[int]:
        """The nodes on which an outage begins between these times."""
        coming = [outage for outage in self.spec.outages if now_s < outage.start_s < until_s]
        return [node for outage in coming for node in outage.nodes]

    def closed_nodes(self, job: Job, now_s: float, until_s: float) -> list[int]:
        """The nodes that a reservation or a drain keeps from a job that would run so long."""
        if self.closures is None:
            return []
        return nodes_in(self.closures.closed_to(job.constraints.reservation, now_s, until_s))

    def room_for(self, job: Job, avoid: Collection[int], enough: int) -> int:
        """The free GPUs that a job could have off the nodes in `avoid`, counted until `enough`."""
        hosts, by_node, share = self.hosts, self.free.by_node, job.constraints.node_share
        avoided, gpus, nodes = set(avoid), 0, 0
        for node in range(len(by_node)):
            if not (free := by_node[node]) or (avoided and node in avoided):
                continue
            usable = free if hosts is None else hosts.usable(job, node, free)
            if share is None:
                if (gpus := gpus + usable) >= enough:
                    return enough
            elif usable >= share.gpus and (nodes := nodes + 1) >= job.constraints.nodes:
                return job.request.gpus
        return gpus

    def has_shared_room(self, job: Job) -> bool:
        """Whether any card that is already shared has the part of it that a job needs."""
        return any(card.has_room(job) for card in self._shared_cards)

    def take_for(
        self, job: Job, gpus: int, nodes: int, avoid: Collection[int], *, evenly: bool = True
    ) -> Placement:
        """Take GPUs with their CPUs and memory, on so many nodes or with 0 any, but not `avoid`.

        Returns an empty placement if they are not free.
        """
        if self._shared_cards and job.constraints.card_share < 1:
            for card in self._shared_cards:
                if card.node not in avoid and self._join(job, card):
                    return ((card.node, 1),)
        free = self.free
        if gpus > free.total:
            return ()
        hidden = [(node, free.by_node[node]) for node in set(avoid) if free.by_node[node]]
        placement = self._take_except(hidden, gpus, nodes, evenly)
        # The usual choice of nodes mostly has room, so only then is each node looked at.
        if placement and self.hosts is not None and not self.hosts.has_room(job, placement):
            free.release(placement)
            avoided = set(avoid)
            for node, idle in enumerate(free.by_node):
                stranded = idle - self.hosts.usable(job, node, idle) if idle else 0
                if stranded and node not in avoided:
                    hidden.append((node, stranded))
            placement = self._take_except(hidden, gpus, nodes, evenly)
        if placement:
            self._note_taken(job, placement)
        return placement

    def take_exactly(self, job: Job, placement: Placement) -> bool:
        """Take these GPUs with their CPUs and memory, if they are all free."""
        if job.constraints.card_share < 1:
            for card in self._shared_cards:
                if card.node == placement[0][0] and self._join(job, card):
                    return True
        for node, gpus in placement:
            if gpus > self.free.by_node[node]:
                return False
        if self.hosts is not None and not self.hosts.has_room(job, placement):
            return False
        self.free.take(placement)
        self._note_taken(job, placement)
        return True

    def release(self, job: Job, placement: Placement) -> None:
        """Free all that a job holds with this placement."""
        if self.hosts is not None:
            self.hosts.add(job, placement, 1)
        if self.preemptible:
            self.preemptible.pop(job, None)
        if self._card_of and job in self._card_of:
            card = self._card_of.pop(job)
            del card.jobs[job]
            if card.jobs:
                return
            del self._shared_cards[card]
        self.free.release(placement)

    def take_by_preempting(
        self, job: Job, nodes: int, avoid: Collection[int]
    ) -> tuple[Placement, list[Job]]:
        """Take a job's request from others: the lowest tiers first, and the latest starts.

        Returns its placement and the jobs that lost theirs. Both are empty if that cannot help.
        """
        gpus, victims = job.request.gpus, job.constraints.tier.victims
        rivals = [other for other in self.preemptible if other.constraints.tier.bit & victims]
        placement: Placement = ()
        if self.free.total + sum([other.gpus for other in rivals]) < gpus:
            return placement, []
        rivals.sort(key=_order_of_preemption)
        lifted: list[Job] = []
        for other in rivals:
            self.release(other, other.placement)
            lifted.append(other)
            if placement := self.take_for(job, gpus, nodes, avoid):
                break
        # Those whose GPUs it did not need after all are put back.
        evicted = [one for one in reversed(lifted) if not self.take_exactly(one, one.placement)]
        return placement, evicted

    def take_cpus(self, millicpus: int, memory_mb: int, now_s: float) -> int:
        """Take so much on the first open node that has it, and return that node; or else -1."""
        hosts = self.hosts
        assert hosts is not None
        closed = 0 if self.closures is None else self.closures.closed_to("", now_s, now_s)
        for node, free_millicpus in enumerate(hosts.millicpus):
            has_room = millicpus <= free_millicpus and memory_mb <= hosts.memory_mb[node]
            if has_room and not closed >> node & 1 and node not in self._lost_nodes:
                hosts.add_on(node, -millicpus, -memory_mb)
                return node
        return -1

    def _take_except(
        self, hidden: list[tuple[int, int]], gpus: int, nodes: int, evenly: bool
    ) -> Placement:
        free = self.free
        free.take(hidden)
        placement: Placement = ()
        if nodes and evenly:
            placement = free.take_even(gpus, nodes)
        elif nodes and free.can_spread(gpus, nodes):
            placement = free.take_spread(gpus, nodes)
        elif gpus <= free.total:
            placement = free.take_packed(gpus)
        free.release(hidden)
        return placement

    def _join(self, job: Job, card: SharedCard) -> bool:
        """Put a job on a card that is already shared, if there is room."""
        placement = ((card.node, 1),)
        has_cpus = self.hosts is None or self.hosts.has_room(job, placement)
        if not (card.has_room(job) and has_cpus):
            return False
        self._note_taken(job, placement, card)
        return True

    def _note_taken(self, job: Job, placement: Placement, card: SharedCard | None = None) -> None:
        constraints = job.constraints
        if self.hosts is not None:
            self.hosts.add(job, placement, -1)
        if constraints.tier.bit:
            self.preemptible[job] = None
        if constraints.card_share < 1:
            card = self._card_of[job] = card or SharedCard(placement[0][0])
            card.jobs[job] = self._shared_cards[card] = None

    def resize(self, gpus: int) -> None:
        """Let policies use so many GPUs, up to the pool's size."""
        self._target_gpus = gpus
        self._match_target()

    def lose_node(self, node: int) -> None:
        """Take a node out of service. No job may still be on it."""
        self.free.take([(node, self.free.by_node[node])])
        self._offline_gpus -= self._offline.pop(node, 0)
        self._lost_nodes.add(node)
        self._working_gpus -= self._sizes[node]
        self._match_target()

    def restore_node(self, node: int) -> None:
        """Put a lost node back into service."""
        self._lost_nodes.remove(node)
        self._working_gpus += self._sizes[node]
        self._offline[node] = self._sizes[node]
        self._offline_gpus += self._sizes[node]
        self._match_target()

    def reclaim_surplus(self) -> None:
        """Take offline as much of the surplus as jobs have freed."""
        if count := min(self.surplus, self.free.total):
            for node, taken in self.free.take_packed(count):
                self._offline[node] = self._offline.get(node, 0) + taken
            self._offline_gpus += count
            self.surplus -= count

    def _match_target(self) -> None:
        self.gpus = min(self._target_gpus, self._working_gpus)
        self.surplus = self._working_gpus - self._offline_gpus - self.gpus
        for node in sorted(self._offline):
            if (count := min(self._offline[node], -self.surplus)) > 0:
                self.free.release([(node, count)])
                self._offline[node] -= count
                self._offline_gpus -= count
                self.surplus += count
            if not self._offline[node]:
                del self._offline[node]
        self.reclaim_surplus()


def _order_of_preemption(job: Job) -> tuple[int, float, int]:
    return job.constraints.tier.precedence, -job.placed_s, -job.key
