"""The control loop, which makes the jobs' processes follow the policy's decisions.

Whatever it is about to do is in the store first, so it can be killed between any two lines. The
next controller then adopts the attempts that are still running.
"""

import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from elastic.common.formatting import format_exact_duration
from elastic.live import edits, endings
from elastic.live.backends import Backend, LaunchError, Termination
from elastic.live.backends.slurm import SlurmBackend, clusters_of
from elastic.live.borrowing import Borrower, assign
from elastic.live.job_table import JobTable
from elastic.live.mailbox import RESULTS_VARIABLE, GpuLimits, LaunchSpec, Status
from elastic.live.queue import JobRow, RowCache
from elastic.live.records import Attempt, JobRecord, RunInfo
from elastic.live.scheduler import LiveScheduler
from elastic.live.store import StateStore
from elastic.profiles.batching import fewest_nodes
from elastic.sched.job import Ending, Job
from elastic.sched.policies import PolicyChoice
from elastic.sched.throughput.learning import LearningScope

OnTick: TypeAlias = Callable[[Callable[[], list[JobRow]]], None]

_MIN_TICK_S, _MAX_TICK_S = 0.05, 0.25
_TICK_SHARE = 0.03  # of the time since anything happened, by which the next event may be seen late
_SAVE_PROGRESS_S = 2.0
_KILL_GRACE_S = 10.0  # between SIGTERM and SIGKILL
_PINNED_TIMEOUTS = 10  # of its `save_timeout`, before a pinned job may be asked to save again


@dataclass
class Controller:
    """Launches, follows and stops the attempts of one run. Call either `run` or `drain`, once."""

    store: StateStore
    info: RunInfo
    backend: Backend
    policy: PolicyChoice
    learn: LearningScope | None
    on_change: Callable[[JobRow], None]
    warn: edits.Warn

    def __post_init__(self) -> None:
        self._table = JobTable()
        self._records = self._table.records
        self._adopted: set[int] = set()
        """The keys of the jobs whose active attempts an earlier controller launched."""
        self._load_new_jobs()
        self._scheduler = LiveScheduler(self.info, self.policy.make(), self.learn, self._records)
        self._borrower: Borrower | None = None
        if self.info.borrows and isinstance(self.backend, SlurmBackend):
            setting = self.store, self.info, self.backend, self._scheduler, self.warn
            self._borrower = Borrower(*setting)
        self._rows = RowCache(self.store, self.info)
        self._decided_s: dict[int, float] = {}
        """When the policy last changed each job."""
        self._now_s = self._progress_saved_s = self._last_event_s = -math.inf

    def run(self, watcher: edits.JobsFileWatcher, on_tick: OnTick) -> None:
        """Tick until every job has ended, or can go on only with its user's help."""
        while True:
            self._tick(on_tick, is_draining=False)
            if change := watcher.poll(self.info, self.warn):
                self._apply_file_change(change)
            if not self._has_work() and not watcher.has_pending_change():
                return
            self._sleep()

    def drain(self, on_tick: OnTick) -> None:
        """Start nothing, and tick until every elastic job has saved and stopped, or is pinned."""
        while True:
            self._tick(on_tick, is_draining=True)
            if not any(self._is_stopping(record.attempts[-1]) for record in self._table.running):
                return
            self._sleep()

    def _tick(self, on_tick: OnTick, *, is_draining: bool) -> None:
        self._now_s = self._scheduler.now_s = max(self._now_s, self.info.now_s())
        self.store.check_not_moved()
        self._handle_requests()
        running = self._table.running
        self.backend.refresh([record.attempts[-1] for record in running])
        for record in running:
            self._follow(record, is_draining)
        self._review_dependencies()
        if not is_draining:
            self._consult_policy()
        for record in self._table.running:
            self._stop_if_due(record, is_draining)
        for job in self._scheduler.jobs_to_launch():
            self._launch(self._records[job.key], job)
        if self._borrower and not is_draining:
            self._borrower.borrow([one for one in self._table.running if one.spec.elastic])
        if self._now_s > self._progress_saved_s + _SAVE_PROGRESS_S:
            self._progress_saved_s = self._now_s
            still_running = [record for record in running if record.active_attempt]
            self.store.save(*(record for record in still_running if record.attempts[-1].status))
        on_tick(lambda: [self._rows.row_of(record) for record in self._records.values()])

    def _sleep(self) -> None:
        quiet_s = self._now_s - self._last_event_s
        time.sleep(min(max(_TICK_SHARE * quiet_s, _MIN_TICK_S), _MAX_TICK_S))

    def _has_work(self) -> bool:
        if self._table.running or self._scheduler.jobs or self._table.has_upcoming:
            return True
        return bool(self.store.requests() or self.store.records(self._table.last_key))

    def _notify(self, record: JobRecord) -> None:
        self.on_change(self._rows.row_of(record))

    def _withdraw(self, record: JobRecord, ending: Ending = "cancelled") -> None:
        """Take a job from the policy. If it is to run again, it will be submitted anew."""
        self._scheduler.remove(record.key, ending)
        self._table.update(record)
        self._last_event_s = self._now_s

    # Taking in users' changes.

    def _load_new_jobs(self) -> None:
        for record in self.store.records(self._table.last_key):
            self._table.update(record)
            if record.active_attempt:
                self._adopted.add(record.key)

    def _handle_requests(self) -> None:
        requests = self.store.requests()  # first, so that each one's job is among those loaded
        self._load_new_jobs()
        for request in requests:
            record = self._records[request.job_key]
            has_changed = edits.apply_action(request.action, record, self.warn)
            self.store.complete_request(request, record)
            if has_changed:
                if not record.active_attempt:
                    self._withdraw(record)
                self._notify(record)

    def _apply_file_change(self, change: edits.FileChange) -> None:
        self._load_new_jobs()
        records = self._records.values()
        changed = edits.apply_file_change(records, change, self.info.now_s(), self.warn)
        self.store.save(*changed)
        for record in changed:
            if record.key and not record.active_attempt:
                self._withdraw(record)

    def _review_dependencies(self) -> None:
        changed = self._table.review_dependencies()
        self.store.save(*(record for record, _ in changed))
        for record, has_new_ending in changed:
            self._withdraw(record)
            if has_new_ending:
                self._notify(record)

    # Following attempts.

    def _follow(self, record: JobRecord, is_draining: bool) -> None:
        """Read what a job's active attempt has written, and close the attempt if it is over."""
        attempt, mailbox = record.attempts[-1], self.store.mailbox_of(record)
        if attempt.base_id and attempt.started_s is None and record.key in self._adopted:
            assign(record)  # the last controller may have been killed just before it did
        termination = self.backend.poll(mailbox)  # first, so that its last messages are read below
        if attempt.started_s is None and (start_s := mailbox.start_time_s()):
            attempt.started_s = max(attempt.launched_s, start_s - self.info.began_s)
            self._scheduler.note_start(attempt)
            self.store.save(record)
        if record.spec.elastic:
            attempt.status = mailbox.get(Status) or attempt.status
            limits = mailbox.get(GpuLimits)
            if limits and endings.apply_gpu_limits(record, limits, self.info.gpus):
                self._withdraw(record)
        record.expected_s = self._scheduler.predict_finish_s(record)
        if termination:
            self._close_attempt(record, termination, is_draining)

    def _close_attempt(
        self, record: JobRecord, termination: Termination, is_draining: bool
    ) -> None:
        self.store.check_not_moved()  # or the attempt may only seem to be gone
        attempt, ended_s = record.attempts[-1], self._now_s
        if termination.exit and (record.key in self._adopted or self.info.is_slurm):
            ended_s = min(ended_s, termination.exit.time_s - self.info.began_s)  # it was seen late
        attempt.ended_s = max(ended_s, attempt.started_s or attempt.launched_s)
        endings.close_attempt(record, termination, self.store)
        if self._borrower and record.spec.elastic:
            goes_on = attempt.end in ("paused", "interrupted") and not record.ending
            self._borrower.note_ended(record, may_go_on=goes_on and not is_draining)
        record.expected_s = None
        self._adopted.discard(record.key)
        self.store.save(record)
        if record.ending or attempt.end != "void":
            self._notify(record)
        if attempt.end == "failed" and record.pending_edit:
            edits.apply_edit(record, record.pending_edit, self.warn)
            self.store.save(record)
        if record.ending or attempt.end in ("failed", "out of memory"):
            self._withdraw(record, "finished" if attempt.end == "finished" else "failed")
        else:
            self._table.update(record)

    # Consulting the policy.

    def _consult_policy(self) -> None:
        scheduler = self._scheduler
        reserved_gpus = self.backend.unusable_gpus()
        unsubmitted = []
        for record in self._table.running:
            if self._is_immovable(record):
                scheduler.remove(record.key)
                reserved_gpus += record.attempts[-1].gpus
            elif record.key in scheduler.jobs:
                scheduler.note_progress(record)
            else:
                unsubmitted.append(record)
        if unsubmitted:  # jobs that are running already must come first in the policy's queue
            for key in list(scheduler.jobs):
                if not self._records[key].active_attempt:
                    self._withdraw(self._records[key])
        scheduler.reserve(reserved_gpus)
        unsubmitted.sort(key=lambda record: record.spec.submit_time)
        for record in (*unsubmitted, *self._table.pop_due(self._now_s)):
            if record.key not in scheduler.jobs:
                scheduler.submit(record)
        for job in scheduler.run_rounds():
            self._last_event_s = self._decided_s[job.key] = self._now_s
            if job.ending == "declined":
                self._decline(self._records[job.key])

    def _is_immovable(self, record: JobRecord) -> bool:
        """Whether a running job keeps its GPUs without the policy having given them."""
        if record.spec.elastic:
            return record.attempts[-1].pinned_s is not None
        return record.key in self._adopted

    def _decline(self, record: JobRecord) -> None:
        if record.active_attempt:  # it was adopted, and is too far along to turn away
            record.active_attempt.pinned_s = self._now_s
        else:
            record.ending, record.reason = "declined", self._scheduler.reasons[record.key]
        self.store.save(record)
        self._withdraw(record)
        self._notify(record)

    # Launching attempts.

    def _launch(self, record: JobRecord, job: Job) -> None:
        """Start an attempt as the policy has placed it, once the GPUs are free."""
        active = [other.attempts[-1] for other in self._table.running]
        last = record.attempts[-1] if record.attempts else None
        held = last if last and last.keeps_base and last.base_gpus == job.gpus else None
        devices = [] if held else self.backend.allocate(job.gpus, active)
        if devices is None:
            return
        spec, mailbox, log = record.spec, self.store.new_mailbox(record), self.store.log_of(record)
        asked_nodes = None if spec.elastic else spec.nodes
        if not held:
            record.reason = self._scheduler.reasons[record.key]
        attempt = Attempt(
            gpus=job.gpus,
            nodes=asked_nodes or fewest_nodes(job.gpus, self.info.gpus_per_node),
            batch=job.batch,
            reason=record.reason,
            decided_s=self._decided_s.pop(record.key, self._now_s),
            launched_s=self._now_s,
            mailbox_id=mailbox.id,
            devices=devices,
            slurm_cluster=clusters_of(spec) if self.info.is_slurm else "",  # sbatch may not answer
            log_offset=log.stat().st_size if log.exists() else 0,
        )
        if held:
            attempt.base_id, attempt.slurm_id = held.base_id or held.mailbox_id, held.slurm_id
            attempt.slurm_cluster = held.slurm_cluster
        loans = self._borrower.take_up(record, attempt) if self._borrower else []
        record.attempts.append(attempt)
        holds_base = self.info.borrows and spec.elastic
        mailbox.put(self._launch_spec(record, job)._replace(holds_base=holds_base, loans=loans))
        self.store.save(record)
        try:
            if held:
                assign(record)
            else:
                self.backend.launch(spec, attempt, mailbox)
        except LaunchError as error:
            attempt.end, attempt.ended_s = "failed", attempt.launched_s
            record.ending, record.reason = "failed", f"was refused: {error}"
            self._scheduler.remove(record.key, "failed")
        self.store.save(record)
        self._table.update(record)
        self._last_event_s = self._now_s
        self._notify(record)

    def _launch_spec(self, record: JobRecord, job: Job) -> LaunchSpec:
        spec, attempt = record.spec, record.attempts[-1]
        max_local_batch = record.max_local_batch
        if spec.profile or spec.batch:
            fitting = int(job.limits.local_range_on(attempt.gpus)[1])
            max_local_batch = min(fitting, max_local_batch or fitting)
        environment = {"PYTHONUNBUFFERED": "1"} | spec.env | self.backend.environment(attempt)
        environment["ELASTIC_JOB"] = spec.name
        environment["ELASTIC_GPUS"] = str(attempt.gpus)
        environment[RESULTS_VARIABLE] = str(self.store.results_of(record))
        is_python_file = spec.command[0].endswith(".py")
        return LaunchSpec(
            command=[sys.executable, *spec.command] if is_python_file else spec.command,
            directory=spec.directory,
            environment=environment,
            log=str(self.store.log_of(record)),
            checkpoints=str(self.store.checkpoints_of(record)),
            gpus=attempt.gpus,
            nodes=attempt.nodes,
            is_elastic=spec.elastic,
            asked_gpus=spec.gpus,
            batch=attempt.batch if spec.batch else None,
            max_local_batch=max_local_batch,
            has_batch_range=spec.has_batch_range,
            first_gpus=record.first_gpus,
        )

    # Stopping attempts.

    def _stop_if_due(self, record: JobRecord, is_draining: bool) -> None:
        """Begin to stop a job's active attempt if there is a reason to, or go on with a stop."""
        spec, attempt, status = record.spec, record.attempts[-1], record.attempts[-1].status
        limit_s = None if spec.elastic or self.info.is_slurm else spec.time_limit
        can_save = status and attempt.pinned_s is None and attempt.killed_s is None
        # While others wait in Slurm's queue, a job that gave up its GPUs might get none back.
        keeps_gpus = self.backend.is_contended and attempt.started_s is not None
        regroup = self._borrower.reason_to_regroup(record) if self._borrower else ""
        if record.is_cancelled and not can_save:
            self._kill(record, "was cancelled")
        elif record.is_cancelled and attempt.save_requested_s is None:
            self._stop(record, "saves before it is cancelled")
        elif attempt.killed_s is not None:
            self._kill(record, attempt.stop_reason)
        elif limit_s and self._now_s > (attempt.started_s or math.inf) + limit_s:
            self._kill(record, f"reached its time limit of {format_exact_duration(limit_s)}")
        elif attempt.pinned_s is not None:
            unpin_s = attempt.pinned_s + _PINNED_TIMEOUTS * spec.save_timeout
            if status and status.written_s - self.info.began_s > unpin_s:
                attempt.pinned_s = None
        elif attempt.save_requested_s is not None:
            self._await_save(record, attempt.save_requested_s)
        elif is_draining:
            self._stop(record, "saves, since the run was interrupted")
        elif regroup and attempt.started_s is not None:
            self._stop(record, regroup)
        elif not keeps_gpus and self._scheduler.wants_stopped(record):
            self._stop(record, self._scheduler.reasons.get(record.key, ""))

    def _stop(self, record: JobRecord, reason: str) -> None:
        """Call off an attempt that has not started, or ask an elastic one to save and exit."""
        attempt, mailbox = record.attempts[-1], self.store.mailbox_of(record)
        if attempt.started_s is None and mailbox.call_off():
            self._kill(record, reason)
        elif record.spec.elastic and attempt.started_s is not None:
            attempt.save_requested_s, attempt.stop_reason = self._now_s, reason
            self.store.save(record)
            self.backend.request_save(attempt, mailbox)

    def _await_save(self, record: JobRecord, requested_s: float) -> None:
        """Pin an attempt that was asked to save, if it has failed to or has not begun in time."""
        attempt, mailbox = record.attempts[-1], self.store.mailbox_of(record)
        status, timeout_s = attempt.status, record.spec.save_timeout
        if status and status.save_error and status.written_s - self.info.began_s > requested_s:
            problem = f"could not save ({status.save_error})"
        elif self._now_s > requested_s + timeout_s and (not status or status.state == "training"):
            problem = f"did not save within {format_exact_duration(timeout_s)}"
        else:
            if not mailbox.is_save_requested():  # a controller was killed just before it asked
                self.backend.request_save(attempt, mailbox)
            return
        mailbox.cancel_save_request()
        attempt.save_requested_s, attempt.pinned_s = None, self._now_s
        record.reason = f"{problem}, so it is left running"
        self.store.save(record)
        self._notify(record)

    def _kill(self, record: JobRecord, reason: str) -> None:
        """Terminate a job's active attempt, and do so by force after each period of grace."""
        attempt = record.attempts[-1]
        if attempt.killed_s is None or self._now_s > attempt.killed_s + _KILL_GRACE_S:
            force = attempt.killed_s is not None
            attempt.killed_s, attempt.stop_reason = self._now_s, reason
            self.store.save(record)
            self.backend.kill(attempt, self.store.mailbox_of(record), force=force)

    def _is_stopping(self, attempt: Attempt) -> bool:
        """Whether a draining controller should wait for this attempt."""
        is_starting_here = attempt.started_s is None and not self.info.is_slurm
        return attempt.save_requested_s is not None or is_starting_here
