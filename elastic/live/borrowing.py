"""Growing elastic jobs into a preemptible partition or QOS, while it has idle GPUs.

A job's **base** is the ordinary Slurm job that has the GPUs it asked for. Each **loan** is another
Slurm job, of one node, that others may preempt. To take in a loan or to give one back, the job
saves, and starts again within the same base. So it never goes back to Slurm's queue.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

from elastic.live.backends import LaunchError
from elastic.live.backends.slurm import SlurmBackend
from elastic.live.edits import Warn
from elastic.live.mailbox import Assignment, Grant, Mailbox
from elastic.live.records import Attempt, JobRecord, Loan, RunInfo
from elastic.live.scheduler import LiveScheduler
from elastic.live.store import StateStore
from elastic.sched.policies.greedy.parameters import GreedyParameters

_VALUES = GreedyParameters()
_GRANT_WAIT_S = 60.0  # a loan that Slurm has not started by then is cancelled
_RETRY_WAITS = 5  # times as long, before that job asks again
_GIVES_BACK = "gives back what it had borrowed"


class Borrower:
    """Asks Slurm for loans, and says when a job should start again with more of them or fewer."""

    def __init__(
        self,
        store: StateStore,
        info: RunInfo,
        backend: SlurmBackend,
        scheduler: LiveScheduler,
        warn: Warn,
    ) -> None:
        self._store, self._info, self._backend = store, info, backend
        self._scheduler, self._warn = scheduler, warn
        self._not_before_s: dict[int, float] = defaultdict(float)
        """When each job may next ask for a loan."""
        self._asked_at_poll = -1

    def reason_to_regroup(self, record: JobRecord) -> str:
        """Why a running job should save and start again, or "" if its loans are as it has them."""
        attempt = record.attempts[-1]
        for loan in record.loans.copy():
            if loan.is_in_use and self._backend.has_ended(loan):
                self._backend.abort(attempt)
            elif not loan.is_in_use and (self._backend.has_ended(loan) or self._is_overdue(loan)):
                self._not_before_s[record.key] = self._now_s + _RETRY_WAITS * _GRANT_WAIT_S
                self._give_back(record, [loan])
        if any(loan.is_in_use and not self._is_usable(loan) for loan in record.loans):
            return _GIVES_BACK
        if attempt.borrowed_gpus and self._measured_speedup(record) < 1:
            self._not_before_s[record.key] = math.inf
            self._mark_unwanted(record, record.loans)
            return f"{_GIVES_BACK}, since that made it no faster"
        has_new = any(not loan.is_in_use for loan in record.loans)
        return "borrows idle GPUs" if has_new and all(map(self._grant_of, record.loans)) else ""

    def borrow(self, running: Sequence[JobRecord]) -> None:
        """Keep within the run's GPUs, and ask for the idle ones, once after each poll of Slurm."""
        spare_gpus = self._info.gpus - self._scheduler.placed_gpus()
        spare_gpus -= sum(loan.gpus for one in running for loan in one.loans if loan.is_wanted)
        for record in reversed(running):
            for loan in record.loans:
                if spare_gpus < 0 and loan.is_wanted:
                    spare_gpus += loan.gpus
                    self._mark_unwanted(record, [loan])
        is_awaited = any(not self._grant_of(loan) for one in running for loan in one.loans)
        ready = list(filter(self._may_grow, running))
        if (
            ready
            and spare_gpus > 0
            and not is_awaited
            and self._asked_at_poll < self._backend.polls
        ):
            self._asked_at_poll = self._backend.polls
            for record, counts in self._share_out(ready, spare_gpus):
                self._ask(record, counts)

    def note_ended(self, record: JobRecord, *, may_go_on: bool) -> None:
        """Keep a job's base and its usable loans for its next attempt, or else let them go."""
        attempt, mailbox = record.attempts[-1], self._store.mailbox_of(record)
        is_unexplained = attempt.end == "interrupted" and all(map(self._is_usable, record.loans))
        if attempt.borrowed_gpus and is_unexplained:
            self._not_before_s[record.key] = math.inf  # it may be the loans that it cannot take
            self._mark_unwanted(record, record.loans)
        is_regrouping = bool(attempt.save_requested_s or attempt.borrowed_gpus)
        attempt.keeps_base = may_go_on and is_regrouping and mailbox.is_base_held()
        if not attempt.keeps_base:
            mailbox.put(Assignment(""))
            self._give_back(record, record.loans)

    def take_up(self, record: JobRecord, attempt: Attempt) -> list[tuple[str, int]]:
        """Add a job's usable loans to its next attempt, and return each one's node and GPUs."""
        usable = list(filter(self._is_usable, record.loans)) if attempt.base_id else []
        self._give_back(record, [loan for loan in record.loans if loan not in usable])
        attempt.borrowed_gpus = sum(loan.gpus for loan in usable)
        attempt.gpus += attempt.borrowed_gpus
        attempt.nodes += len(usable)
        for loan in usable:
            loan.is_in_use = True
        grants = map(self._grant_of, usable)
        return [
            (grant.node, loan.gpus) for grant, loan in zip(grants, usable, strict=True) if grant
        ]

    # Which job gets which idle GPUs.

    def _may_grow(self, record: JobRecord) -> bool:
        attempt = record.attempts[-1]
        is_steady = attempt.save_requested_s is None and attempt.pinned_s is None
        is_steady &= all(loan.is_in_use and loan.is_wanted for loan in record.loans)
        is_training = attempt.status is not None and attempt.status.state == "training"
        is_due = self._now_s >= self._not_before_s[record.key]
        return is_steady and is_training and is_due and record.key in self._scheduler.jobs

    def _share_out(
        self, ready: list[JobRecord], spare_gpus: int
    ) -> list[tuple[JobRecord, list[int]]]:
        """Give the next idle GPUs to the job that gains most for each, until none gains."""
        idle = {record.key: self._backend.idle_gpus_by_node(record.spec) for record in ready}
        plans: dict[int, dict[str, int]] = {record.key: {} for record in ready}
        taken: dict[str, int] = defaultdict(int)
        while True:
            bids = [
                (self._gain(record, plans[record.key], node, gpus) / gpus, record.key, node, gpus)
                for record in ready
                for node, free in _emptiest(idle[record.key], taken, plans[record.key])
                for gpus in range(1, min(free, spare_gpus) + 1)
            ]
            price, key, node, gpus = max(bids, default=(0.0, 0, "", 0))
            if price <= 0:
                return [(one, list(plans[one.key].values())) for one in ready if plans[one.key]]
            plans[key][node] = plans[key].get(node, 0) + gpus
            taken[node] += gpus
            spare_gpus -= gpus

    def _gain(self, record: JobRecord, plan: dict[str, int], node: str, gpus: int) -> float:
        """What so many more GPUs of a node add to a job's speed-up, net of its restart."""
        larger = plan | {node: plan.get(node, 0) + gpus}
        return self._worth(record, larger) - self._worth(record, plan)

    def _worth(self, record: JobRecord, plan: dict[str, int]) -> float:
        """A job's speed-up with these new loans, discounted as `greedy` discounts a move."""
        attempt = record.attempts[-1]
        gpus, nodes = attempt.gpus + sum(plan.values()), attempt.nodes + len(plan)
        speedup = self._scheduler.speedup_on(record, gpus, nodes)
        if not plan:
            return speedup
        restart_s = self._scheduler.jobs[record.key].restart_delay_s
        horizon_s = _VALUES.horizon_s + _VALUES.horizon_per_restart * restart_s
        if record.expected_s and speedup:
            faster = speedup / self._scheduler.speedup_on(record, attempt.gpus, attempt.nodes)
            horizon_s = min(horizon_s, max(record.expected_s - self._now_s, 1e-3) / faster)
        return speedup / (1 + _VALUES.least_gain) / (1 + restart_s / horizon_s)

    def _measured_speedup(self, record: JobRecord) -> float:
        """A job's speed now, over its last on its base alone. Infinity until both are timed."""
        now = record.attempts[-1].status
        alone = [one.status for one in record.current_attempts if not one.borrowed_gpus]
        steps_s = [status.step_s for status in alone if status and status.step_s]
        return steps_s[-1] / now.step_s if steps_s and now and now.step_s else math.inf

    # Following loans.

    def _ask(self, record: JobRecord, counts: list[int]) -> None:
        runs = self._store.mailbox_of(record).folder
        for gpus in counts:
            folder = runs / f"loan-{len(list(runs.glob('loan-*'))) + 1}"
            folder.mkdir()
            record.loans.append(loan := Loan(folder=str(folder), gpus=gpus, asked_s=self._now_s))
            self._store.save(record)
            try:
                self._backend.ask_for_loan(record.spec, loan)
            except LaunchError as error:
                self._warn(f"{record.spec.name} stays on its own GPUs. Slurm says: {error}.")
                self._not_before_s[record.key] = math.inf
                self._give_back(record, [loan])
                return

    def _mark_unwanted(self, record: JobRecord, loans: Sequence[Loan]) -> None:
        """Have these loans given back: at once, or else when the job has saved."""
        for loan in loans:
            loan.is_wanted = False
        self._give_back(record, [loan for loan in loans if not loan.is_in_use])

    def _give_back(self, record: JobRecord, loans: Sequence[Loan]) -> None:
        for loan in list(loans):
            self._backend.cancel_loan(loan)
            record.loans.remove(loan)
        self._store.save(record)

    def _grant_of(self, loan: Loan) -> Grant | None:
        return Mailbox(loan.folder).get_afresh(Grant)

    def _is_usable(self, loan: Loan) -> bool:
        grant = self._grant_of(loan)
        return bool(
            loan.is_wanted and grant and not grant.is_recalled and not self._backend.has_ended(loan)
        )

    def _is_overdue(self, loan: Loan) -> bool:
        return self._now_s > loan.asked_s + _GRANT_WAIT_S and not self._grant_of(loan)

    @property
    def _now_s(self) -> float:
        return self._scheduler.now_s


def assign(record: JobRecord) -> None:
    """Start a job's new attempt in the base that its last one has kept, and on its loans."""
    *_, last, attempt = record.attempts
    for node, loan in enumerate(record.loans, attempt.nodes - len(record.loans)):
        Mailbox(loan.folder).put(Assignment(attempt.mailbox_id, node))
    Mailbox(last.mailbox_id).put(Assignment(attempt.mailbox_id))


def _emptiest(
    idle: dict[str, int], taken: dict[str, int], planned: dict[str, int]
) -> list[tuple[str, int]]:
    """The nodes worth asking for, with their idle GPUs: those in a plan, and the emptiest other."""
    left = {node: gpus - taken[node] for node, gpus in idle.items()}
    others = sorted(left.keys() - planned.keys(), key=lambda node: (-left[node], node))
    return [(node, left[node]) for node in [*planned, *others[:1]]]
