"""Making the jobs' processes follow the policy.

Whatever it is about to do is in the ledger first, so it can be killed between any two lines.
"""

import math
from collections.abc import Callable

from elastic.live import endings, estimates
from elastic.live.backends import Backend, Gone, RefusedError
from elastic.live.desk import Desk
from elastic.live.intake import Intake, Profiles, take_in
from elastic.live.ledger import JobRecord, Ledger, Run, Setting, now_s
from elastic.live.mailbox import Orders
from elastic.live.stopping import Stopper
from elastic.profiles.batching import fewest_nodes
from elastic.sched.job import Job
from elastic.sched.learning import Scope
from elastic.sched.policy import Policy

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
        learn: Scope | None,
        on_change: Callable[[JobRecord], None],
        *,
        is_closing: bool = False,
    ) -> None:
        self.records: dict[int, JobRecord] = {}
        self._ledger, self._setting, self._backend = ledger, setting, backend
        self._on_change, self._is_closing = on_change, is_closing
        self._desk = Desk(setting, policy, learn, self._share_done)
        self._stopper = Stopper(ledger, setting, backend, on_change)
        self._profiles = Profiles(setting.profiles)
        self._intakes: dict[int, Intake] = {}
        self._reasons: dict[int, str] = {}
        self._decided_s: dict[int, float] = {}
        self._reported: dict[int, tuple[int, float]] = {}
        """Of each job: the run that last reported, and its step time."""
        self._open: list[JobRecord] = []
        self._adopted: set[int] = set()
        self._now_s, self._saved_s = -math.inf, -math.inf

    @property
    def is_over(self) -> bool:
        if self._is_closing:
            return not any(self._will_stop(record) for record in self._open)
        return not (
            self._open
            or self._ledger.wishes()
            or self._ledger.records(max(self.records, default=0))
        )

    def tick(self) -> None:
        self._now_s = self._stopper.now_s = max(self._now_s, now_s(self._setting))
        self._read_ledger()
        active = [record for record in self._open if record.run]
        self._backend.look(
            [(record.runs[-1], self._ledger.mailbox_of(record)) for record in active]
        )
        for record in active:
            self._follow(record, record.runs[-1])
        self._open = [record for record in self._open if not record.ending]
        if not self._is_closing:
            self._consult_policy()
        for record in self._open:
            if record.run:
                self._steer(record, record.runs[-1])
        for key, job in list(self._desk.jobs.items()):
            if job.gpus and not self.records[key].run:
                self._launch(self.records[key], job)
        if self._now_s > self._saved_s + _SAVE_PROGRESS_S:
            self._saved_s = self._now_s
            self._ledger.save(*(record for record in active if record.run and record.run.status))

    def _read_ledger(self) -> None:
        wishes = self._ledger.wishes()  # first, so that each one's job is among those read
        for record in self._ledger.records(max(self.records, default=0)):
            self.records[record.key] = record
            self._open += [record] * (not record.ending)
            self._adopted.update([record.key] * bool(record.run))
        for wish_key, key, wish in wishes:
            record = self.records[key]
            if wish == "cancel" and not record.ending:
                record.is_cancelled, record.reason = True, "is being cancelled" * bool(record.run)
                record.ending = None if record.run else "cancelled"
            elif wish == "retry" and record.ending not in (None, "finished"):
                record.ending, record.is_cancelled, record.failures = None, False, 0
                record.reason = "is to be tried again"
                self._open += [record] * all(one is not record for one in self._open)
            self._ledger.grant(wish_key, record)
            if record.ending:
                self._desk.remove(key, self._now_s, "cancelled")
            self._on_change(record)

    def _follow(self, record: JobRecord, run: Run) -> None:
        mailbox = self._ledger.mailbox_of(record)
        gone = self._backend.gone(run, mailbox)  # first, so that its last word is read below
        if run.started_s is None and (claim := mailbox.read("claim")) and claim["pid"]:
            run.started_s = max(run.launched_s, claim["time_s"] - self._setting.began_s)
            self._ledger.save(record)
        if record.spec.elastic:
            run.status = mailbox.status() or run.status
        record.expected_s = estimates.finish_s(record, self._intake(record).length_s, self._setting)
        if gone:
            noted = mailbox.read("exit") if record.key in self._adopted else None
            ended_s = noted["time_s"] - self._setting.began_s if noted else self._now_s
            run.ended_s = max(ended_s, run.started_s or run.launched_s)
            self._settle(record, gone)

    def _settle(self, record: JobRecord, gone: Gone) -> None:
        endings.settle(record, gone, self._ledger.log_of(record))
        record.expected_s, end = None, record.runs[-1].end
        self._adopted.discard(record.key)
        self._ledger.save(record)
        if end == "out of memory":
            del self._intakes[record.key]
        if record.ending or end in ("failed", "out of memory"):
            self._desk.remove(
                record.key, self._now_s, "finished" if end == "finished" else "failed"
            )
        if record.ending or end != "void":
            self._on_change(record)

    def _consult_policy(self) -> None:
        desk, held_gpus = self._desk, 0
        for record in self._open:
            run, spec = record.run, record.spec
            if run and self._must_stay(record, run):
                desk.remove(record.key, self._now_s, "cancelled")
                held_gpus += run.gpus
            elif run and record.key not in desk.jobs:  # the waiting jobs must queue behind it
                for key in [key for key in desk.jobs if not self.records[key].run]:
                    desk.remove(key, self._now_s, "cancelled")
        desk.leave_out(
            held_gpus + self._backend.unusable_gpus(),
            self._now_s,
            lambda key: bool(self.records[key].run),
        )
        # Jobs that are running already come first in any queue.
        for record in sorted(self._open, key=lambda one: (not one.run, one.spec.submit_time)):
            run, spec = record.run, record.spec
            if record.key in desk.jobs:
                self._pass_on_progress(record)
            elif not (run and self._must_stay(record, run)) and self._now_s >= max(
                spec.submit_time, spec.eligible_time or 0
            ):
                desk.submit(record, self._intake(record), self._restart_s(record))
        for key, reason in desk.round(self._now_s).items():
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
        self._desk.remove(record.key, self._now_s, "cancelled")
        if record.run:  # it was adopted, and is too far along to turn away
            record.run.pinned_s = self._now_s
        else:
            record.ending, record.reason = "declined", reason
        self._ledger.save(record)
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
        devices = self._backend.choose(job.gpus, [one.run for one in self._open if one.run])
        if devices is None:
            return
        spec, ledger = record.spec, self._ledger
        nodes = fewest_nodes(job.gpus, self._setting.gpus_per_node)
        log, reason = ledger.log_of(record), self._reasons.get(record.key, "")
        run = Run(
            gpus=job.gpus,
            nodes=spec.nodes if spec.nodes and not spec.elastic else nodes,
            batch=job.batch,
            reason=reason,
            decided_s=self._decided_s.pop(record.key, self._now_s),
            launched_s=self._now_s,
            devices=devices,
            log_offset=log.stat().st_size if log.exists() else 0,
        )
        record.runs.append(run)
        record.reason, mailbox = reason, ledger.mailbox_of(record)
        mailbox.folder.mkdir(parents=True, exist_ok=True)
        mailbox.write("orders", self._orders(record, run, job)._asdict())
        ledger.save(record)
        try:
            self._backend.launch(spec, run, mailbox)
        except RefusedError as error:
            run.end, run.ended_s = "failed", self._now_s
            record.ending, record.reason = "failed", f"was refused: {error}"
            self._desk.remove(record.key, self._now_s, "failed")
        ledger.save(record)
        self._on_change(record)

    def _orders(self, record: JobRecord, run: Run, job: Job) -> Orders:
        spec, most = record.spec, record.max_local_batch
        if spec.profile or spec.batch:
            most = min(int(job.limits.local_range_on(run.gpus)[1]), most or 2**62)
        own = {"ELASTIC_JOB": spec.name, "ELASTIC_GPUS": str(run.gpus)}
        return Orders(
            command=spec.words,
            directory=spec.directory,
            environment={"PYTHONUNBUFFERED": "1"} | spec.env | self._backend.environment(run) | own,
            log=str(self._ledger.log_of(record)),
            checkpoints=str(self._ledger.folder_of(record) / "checkpoints"),
            gpus=run.gpus,
            nodes=run.nodes,
            is_elastic=spec.elastic,
            asked_gpus=spec.gpus,
            batch=run.batch if spec.batch else None,
            max_local_batch=most,
            has_batch_range=spec.has_batch_range,
        )

    def _intake(self, record: JobRecord) -> Intake:
        if record.key not in self._intakes:
            self._intakes[record.key] = take_in(record, self._setting, self._profiles)
        return self._intakes[record.key]

    def _restart_s(self, record: JobRecord) -> float:
        stated_s = self._intake(record).kind.restart_delay_s
        return estimates.restart_s(record, self.records.values(), stated_s, self._setting)

    def _share_done(self, key: int) -> float:
        record = self.records[key]
        return estimates.share_done(record, self._intake(record).length_s, self._now_s) or 0.0
