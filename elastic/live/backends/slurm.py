"""Running each placement as a Slurm job, within a budget of GPUs."""

import hashlib
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from elastic.live.backends import Gone, RefusedError
from elastic.live.jobs_file import JobSpec
from elastic.live.ledger import Run
from elastic.live.mailbox import Mailbox
from elastic.slurm import commands, sbatch

_POLLS_A_LOOK_AROUND = 3  # the whole queue costs Slurm more than our own jobs do
_MOST_PAUSE_S = 300.0
_FILE_LAG_POLLS = 6  # a network file system may show a file this long after Slurm sees its job end


class Sbatch:
    """Runs say through their files when they start and end. `squeue` tells of what they cannot."""

    def __init__(
        self, gpus: int, poll_s: float, began_s: float, warn: Callable[[str], None]
    ) -> None:
        self.is_crowded = False
        self._gpus, self._poll_s, self._began_s, self._warn = gpus, poll_s, began_s, warn
        self._known: dict[str, commands.Queued] = {}
        self._absent_polls: dict[str, int] = {}
        self._waiting: list[commands.Queued] = []
        self._held_up: set[str] = set()
        self._partitions: set[str] = set()
        self._polls, self._faults = 0, 0
        self._next_poll_s = self._paused_until_s = -math.inf

    def look(self, runs: Sequence[tuple[Run, Mailbox]]) -> None:
        if not runs or time.monotonic() < self._next_poll_s:
            return
        self._next_poll_s = time.monotonic() + self._poll_s
        with self._patiently():
            own = commands.own_jobs()
            tags = [self._tag(mailbox) for _, mailbox in runs]
            self._known = {job.comment: job for job in own if job.comment in tags}
            self._absent_polls = {
                tag: self._absent_polls.get(tag, 0) + 1 for tag in tags if not self._is_active(tag)
            }
            self._partitions.update(*(job.partitions for job in self._known.values()))
            if not self._polls % _POLLS_A_LOOK_AROUND:
                self._waiting = commands.waiting_jobs()
            self._polls, self._faults = self._polls + 1, 0
            ids = {job.job_id for job in own}
            others = [job for job in self._waiting if job.job_id not in ids]
            # One of our own may only be waiting for its forerunner to leave.
            before, self._held_up = self._held_up, {j.job_id for j in own if j.waits_for_room}
            self.is_crowded = any(
                job.waits_for_room and not self._partitions.isdisjoint(job.partitions)
                for job in (*others, *(one for one in own if one.job_id in before))
            )

    def unusable_gpus(self) -> int:
        return 0

    def choose(self, gpus: int, runs: Sequence[Run]) -> list[str] | None:
        has_room = gpus + sum(run.gpus for run in runs) <= self._gpus
        return [] if has_room and time.monotonic() >= self._paused_until_s else None

    def environment(self, run: Run) -> dict[str, str]:
        return {}

    def launch(self, spec: JobSpec, run: Run, mailbox: Mailbox) -> None:
        options = [*spec.sbatch, *sbatch.placement_flags(run.gpus, run.nodes, spec.gpu_type)]
        labels = {"partition": spec.partition, "account": spec.account, "qos": spec.qos}
        options += [f"--{name}={value}" for name, value in labels.items() if value]
        if spec.time_limit:
            options.append(f"--time={math.ceil(spec.time_limit / 60)}")
        if spec.elastic and spec.time_limit and spec.time_limit > 2 * spec.save_timeout + 120:
            options.append(f"--signal=B:USR1@{min(math.ceil(spec.save_timeout), 65_535)}")
        output = str(mailbox.folder / "slurm.txt").replace("%", "%%")
        options += [f"--job-name={spec.name}", f"--comment={self._tag(mailbox)}", "--no-requeue"]
        options += [f"--chdir={spec.directory}", f"--output={output}"]
        shepherd = sys.executable, "-P", "-m", "elastic.live.shepherd", str(mailbox.folder)
        try:
            run.slurm_id = commands.submit(options, shepherd)
        except commands.SlurmError as error:
            if not error.may_pass:
                raise RefusedError(str(error)) from None
            self._back_off(error)  # it may have got through, and the next poll will tell

    def ask_to_save(self, run: Run, mailbox: Mailbox) -> None:
        """By signal too, since the job's node may be slow to see a new file."""
        mailbox.ask_to_save()
        with self._patiently():
            if job_id := self._id_of(run, mailbox):
                commands.signal_batch(job_id, "USR1")

    def kill(self, run: Run, mailbox: Mailbox, *, is_forced: bool) -> None:
        with self._patiently():
            if job_id := self._id_of(run, mailbox):
                commands.cancel(job_id)

    def gone(self, run: Run, mailbox: Mailbox) -> Gone | None:
        tag, ending = self._tag(mailbox), mailbox.read("exit")
        if ending and not ending["status"]:
            return Gone(0)
        # After a failure, only Slurm knows whether it was the cause.
        if not (polls := self._absent_polls.get(tag, 0)):
            return None
        state = self._known[tag].state if tag in self._known else ""
        if (
            ending
            or mailbox.claim(0, time.time())
            or state not in ("", "COMPLETED")
            or polls > _FILE_LAG_POLLS
            or not (mailbox.read("claim") or {}).get("pid")
        ):
            return Gone(ending and ending["status"], state)
        return None

    def _id_of(self, run: Run, mailbox: Mailbox) -> str:
        """Slurm's ids come round again, so one from an earlier controller must bear our tag."""
        if (tag := self._tag(mailbox)) in self._known:
            return self._known[tag].job_id if self._is_active(tag) else ""
        return run.slurm_id if self._polls and tag not in self._absent_polls else ""

    def _is_active(self, tag: str) -> bool:
        return tag in self._known and self._known[tag].state in commands.ACTIVE

    def _tag(self, mailbox: Mailbox) -> str:
        return (
            "elastic-"
            + hashlib.sha256(ascii((self._began_s, str(mailbox.folder))).encode()).hexdigest()[:20]
        )

    @contextmanager
    def _patiently(self) -> Iterator[None]:
        try:
            yield
        except commands.SlurmError as error:
            self._back_off(error)

    def _back_off(self, error: commands.SlurmError) -> None:
        if not self._faults:
            self._warn(f"Slurm says: {error}. Jobs go on, and elastic will ask again.")
        self._faults += 1
        pause_s = min(
            max(_MOST_PAUSE_S, self._poll_s), self._poll_s * 2 ** min(self._faults - 1, 10)
        )
        self._next_poll_s = self._paused_until_s = time.monotonic() + pause_s
