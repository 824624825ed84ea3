"""Making the jobs' processes follow the policy.

Whatever it is about to do is in the ledger first, so it can be killed between any two lines.
"""

import math
from collections import deque
from collections.abc import Callable

from elastic.live import edits, endings, estimates, wishes
from elastic.live.backends import Backend, Gone
from elastic.live.desk import Desk
from elastic.live.intake import Admissions
from elastic.live.launching import launch
from elastic.live.ledger import Ledger
from elastic.live.records import JobRecord, Run, Setting, now_s
from elastic.live.roster import Roster
from elastic.live.stopping import Stopper
from elastic.live.watcher import FileChange
from elastic.profiles.batching import fewest_nodes
from elastic.sched.job import Ending, Job
from elastic.sched.policy import Policy
from elastic.sched.throughput.learning import LearningScope

_SAVE_PROGRESS_S = 2.0
_WORTH_A_NEW_BATCH = 1.1
_SETTLED_RESTARTS = 20  # a run is stopped for its batch alone only once it is this old


class Controller:
    """With `is_closing`, it starts nothing, and has every elastic job save and stop."""

    def __init__(
        self,
        ledger: Ledger,
        setting: Setting,
        backend: Backend,
        policy: Policy,
        learn: LearningScope | None,
        on_change: Callable[[JobRecord], None],
        warn: Callable[[str], None],
        *,
        is_closing: bool = False,
    ) -> None:
        self._ledger, self._setting, self._backend = ledger, setting, backend
        self._on_change, self._warn, self._is_closing = on_change, warn, is_closing
        self._roster = Roster()
        self.records = self._roster.records
        self._desk = Desk(setting, policy, learn, self._share_done)
        self._stopper = Stopper(ledger, setting, backend, on_change)
        self._intake = Admissions(setting).take_in
        self._reasons: dict[int, str] = {}
        self._decided_s: dict[int, float] = {}
        self._reported: dict[int, tuple[int, float]] = {}
        """Of each job: the run that last reported, and its step time."""
        self._adopted: set[int] = set()
        self._now_s, self._saved_s, self._busy_s = -math.inf, -math.inf, -math.inf
        self._read_new_jobs()
        waits = sorted(
            (run.launched_s, (run.started_s or 0) - run.launched_s)
            for record in self.records.values()
            for run in record.started
        )
        self._waits_s = deque((wait_s for _, wait_s in waits), maxlen=estimates.LATEST_WAITS)

    @property
    def is_over(self) -> bool:
        """Jobs may be left that only their user can move on."""
        roster, ledger = self._roster, self._ledger
        if self._is_closing:
            return not any(map(self._will_stop, roster.running))
        if roster.running or self._desk.jobs or roster.has_more_to_come:
            return False
        return not (ledger.wishes() or ledger.records(roster.last_key))

    @property
    def quiet_s(self) -> float:
        """Since a job last started, stopped or changed."""
        return self._now_s - self._busy_s

    def tick(self) -> None:
        self._now_s = self._stopper.now_s = max(self._now_s, now_s(self._setting))
        self._ledger.check_in_place()
        self._grant_wishes()
        active = self._roster.running
        self._backend.look([(one.runs[-1], self._ledger.mailbox_of(one)) for one in active])
        for record in active:
            self._follow(record, record.runs[-1])
        self._review_order()
        if not self._is_closing:
            self._consult_policy()
        for record in self._roster.running:
            self._steer(record, record.runs[-1])
        for job in self._desk.placed():
            if not self.records[job.key].run:
                self._launch(self.records[job.key], job)
        if self._now_s > self._saved_s + _SAVE_PROGRESS_S:
            self._saved_s = self._now_s
            self._ledger.save(*(record for record in active if record.run and record.run.status))

    def take_file(self, change: FileChange) -> None:
        self._read_new_jobs()
        records = self.records.values()
        removed = [record for record in records if record.spec.name in change.removed]
        changed = edits.take_file(records, change.specs, now_s(self._setting), self._warn)
        changed += edits.take_removals(removed, change.listed, self._warn)
        self._ledger.save(*changed)
        for record in changed:
            if record.key and not record.run:
                self._withdraw(record)

    def _read_new_jobs(self) -> None:
        for record in self._ledger.records(self._roster.last_key):
            self._roster.update(record)
            if record.run:
                self._adopted.add(record.key)

    def _grant_wishes(self) -> None:
        listed = self._ledger.wishes()  # first, so that each one's job is among those read
        self._read_new_jobs()
        for wish_key, key, wish in listed:
            record = self.records[key]
            is_granted = wishes.grant(wish, record, self._warn)
            self._ledger.grant(wish_key, record)
            if is_granted:
                if not record.run:
                    self._withdraw(record)
                self._on_change(record)

    def _review_order(self) -> None:
        changed = self._roster.review_order()
        self._ledger.save(*(record for record, _ in changed))
        for record, is_news in changed:
            self._withdraw(record)
            if is_news:
                self._on_change(record)

    def _withdraw(self, record: JobRecord, ending: Ending = "cancelled") -> None:
        """From the policy, which hears of the job anew if it is to run again."""
        self._desk.remove(record.key, self._now_s, ending)
        self._roster.update(record)
        self._busy_s = self._now_s

    def _follow(self, record: JobRecord, run: Run) -> None:
        mailbox = self._ledger.mailbox_of(record)
        gone = self._backend.gone(run, mailbox)  # first, so that its last word is read below
        if run.started_s is None and (claim := mailbox.read("claim")) and claim["pid"]:
            run.started_s = max(run.launched_s, claim["time_s"] - self._setting.began_s)
            self._waits_s.append(run.started_s - run.launched_s)
            self._ledger.save(record)
        if record.spec.elastic:
            run.status = mailbox.status() or run.status
            if (needs := mailbox.needs()) and endings.narrow(record, needs, self._setting.gpus):
                self._withdraw(record)
        record.expected_s = estimates.finish_s(record, self._intake(record).length_s, self._setting)
        if gone:
            noted = gone.exit if record.key in self._adopted or self._setting.is_slurm else None
            ended_s = noted.time_s - self._setting.began_s if noted else self._now_s
            run.ended_s = max(min(ended_s, self._now_s), run.started_s or run.launched_s)
            self._settle(record, gone)

    def _settle(self, record: JobRecord, gone: Gone) -> None:
        self._ledger.check_in_place()  # or the run may only seem to be gone
        endings.settle(record, gone, self._ledger.mailbox_of(record), self._ledger.log_of(record))
        record.expected_s, end = None, record.runs[-1].end
        self._adopted.discard(record.key)
        self._ledger.save(record)
        if record.ending or end != "void":
            self._on_change(record)
        if end == "failed" and record.edit:
            edits.take_waiting_edit(record, self._warn)
            self._ledger.save(record)
        if record.ending or end in ("failed", "out of memory"):
            self._withdraw(record, "finished" if end == "finished" else "failed")
        else:
            self._roster.update(record)

    def _consult_policy(self) -> None:
        desk, held_gpus, unheard = self._desk, 0, []
        for record in self._roster.running:
            if self._must_stay(record, record.runs[-1]):
                desk.remove(record.key, self._now_s, "cancelled")
                held_gpus += record.runs[-1].gpus
            elif record.key in desk.jobs:
                self._pass_on_progress(record)
            else:
                unheard.append(record)
        if unheard:  # jobs that are running already come first in any queue
            for key in [key for key in desk.jobs if not self.records[key].run]:
                self._withdraw(self.records[key])
        desk.leave_out(
            held_gpus + self._backend.unusable_gpus(),
            self._now_s,
            lambda key: bool(self.records[key].run),
        )
        unheard.sort(key=lambda record: record.spec.submit_time)
        for record in (*unheard, *self._roster.pop_due(self._now_s)):
            if record.key not in desk.jobs:
                desk.submit(record, self._intake(record), self._restart_s(record))
        for key, reason in desk.round(self._now_s).items():
            self._busy_s = self._now_s
            if key in desk.jobs:
                self._reasons[key], self._decided_s[key] = reason, self._now_s
                if desk.jobs[key].ending == "declined":
                    self._decline(self.records[key], reason)

    def _must_stay(self, record: JobRecord, run: Run) -> bool:
        if not record.spec.elastic:
            return record.key in self._adopted
        return run.pinned_s is not None

    def _pass_on_progress(self, record: JobRecord) -> None:
        run, job = record.run, self._desk.jobs[record.key]
        if not (run and run.status and (step_s := run.status.step_s)):
            return
        self._desk.follow_phase(record.key)
        number, last_s = self._reported.get(record.key, (0, step_s))
        is_news = (
            number != len(record.runs) or abs(math.log(step_s / last_s)) > estimates.NOTABLE_CHANGE
        )
        if is_news and (run.gpus, run.batch) == (job.gpus, job.batch):
            self._reported[record.key] = len(record.runs), step_s
            self._desk.retime(record.key, self._restart_s(record))
            self._desk.report(record.key, step_s)

    def _decline(self, record: JobRecord, reason: str) -> None:
        if record.run:  # it was adopted, and is too far along to turn away
            record.run.pinned_s = self._now_s
        else:
            record.ending, record.reason = "declined", reason
        self._ledger.save(record)
        self._withdraw(record)
        self._on_change(record)

    def _steer(self, record: JobRecord, run: Run) -> None:
        if self._stopper.sees_to(record, run):
            return
        if self._is_closing:
            self._stopper.stop(record, run, "saves, since the run was interrupted")
        elif self._backend.is_crowded and run.started_s is not None:
            return  # it might not get any GPUs back
        elif (job := self._desk.jobs.get(record.key)) and self._is_misplaced(run, job):
            self._stopper.stop(record, run, self._reasons.get(record.key, ""))

    def _is_misplaced(self, run: Run, job: Job) -> bool:
        if job.gpus != run.gpus or job.batch == run.batch:
            return job.gpus != run.gpus
        now, wanted = (
            job.scaling.goodput(run.gpus, run.nodes, batch) for batch in (run.batch, job.batch)
        )
        age_s = self._now_s - run.launched_s
        return wanted > _WORTH_A_NEW_BATCH * now and age_s > _SETTLED_RESTARTS * job.restart_delay_s

    def _will_stop(self, record: JobRecord) -> bool:
        run = record.run
        return bool(
            run
            and (run.asked_s is not None or (run.started_s is None and not self._setting.is_slurm))
        )

    def _launch(self, record: JobRecord, job: Job) -> None:
        devices = self._backend.choose(job.gpus, [one.runs[-1] for one in self._roster.running])
        if devices is None:
            return
        spec, nodes = record.spec, fewest_nodes(job.gpus, self._setting.gpus_per_node)
        run = Run(
            gpus=job.gpus,
            nodes=spec.nodes if spec.nodes and not spec.elastic else nodes,
            batch=job.batch,
            reason=self._reasons.get(record.key, ""),
            decided_s=self._decided_s.pop(record.key, self._now_s),
            launched_s=self._now_s,
            devices=devices,
        )
        launch(record, run, job, self._ledger, self._setting, self._backend)
        self._busy_s = self._now_s
        if record.ending:
            self._withdraw(record, "failed")
        else:
            self._roster.update(record)
        self._on_change(record)

    def _restart_s(self, record: JobRecord) -> float:
        stated_s = self._intake(record).restart_delay_s
        return estimates.restart_s(record, self._waits_s, stated_s, self._setting)

    def _share_done(self, key: int) -> float:
        record = self.records[key]
        return estimates.share_done(record, self._intake(record).length_s, self._now_s) or 0.0
