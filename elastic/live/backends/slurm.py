"""Running each placement as a Slurm job, within a budget of GPUs."""

import hashlib
import math
import re
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from elastic.live.backends import Gone, RefusedError
from elastic.live.backends.sbatch_options import clusters_of, options_for
from elastic.live.jobs_file import JobSpec
from elastic.live.mailbox import Exit, Mailbox
from elastic.live.records import Run
from elastic.sites.slurm import commands
from elastic.sites.slurm.submission_rules import SubmissionRules

_POLLS_A_LOOK_AROUND = 3  # the whole queue costs Slurm more than our own jobs do
_MOST_PAUSE_S = 300.0
_FILE_LAG_POLLS = 6  # a network file system may show a file this long after Slurm sees its job end
_EARLY_POLLS_S = 0.0, 0.3, 1.0, 2.0  # to hear soon how a run ended that has noted its exit
_TAG = re.compile(r"elastic-[0-9a-f]{20}")


class Sbatch:
    """Runs say through their files when they start and end. `squeue` tells of what they cannot.

    A run's Slurm job is known by a tag in the name of its script, which nobody can edit. Its id is
    not enough, since ids come round again and `sbatch` may fail to give one.
    """

    def __init__(
        self, gpus: int, poll_s: float, began_s: float, warn: Callable[[str], None]
    ) -> None:
        self.is_crowded = False
        self._gpus, self._poll_s, self._began_s, self._warn = gpus, poll_s, began_s, warn
        self._sites: dict[str, SubmissionRules] = {}
        self._known: dict[str, commands.Queued] = {}
        self._absent_polls: dict[str, int] = {}
        self._exit_polls: dict[str, int] = {}
        """Of each run that has noted its exit: the polls that were made before that was seen."""
        self._waiting: list[commands.Queued] = []
        self._held_up: set[str] = set()
        self._partitions: set[tuple[str, str]] = set()
        """That our jobs have been in, each with its cluster."""
        self._polls, self._faults = 0, 0
        self._next_poll_s = self._paused_until_s = -math.inf
        self._is_queue_hidden, self._last_error = False, ""

    def close(self) -> None:
        """Nothing is held."""

    def strays(self, folder: Path, known_marks: Collection[str]) -> list[str]:
        known_tags = set(map(self._tag, known_marks))
        with suppress(commands.SlurmError):
            return [
                f"Slurm job {job.job_id}"
                for job in commands.own_jobs()
                if job.is_active and Path(job.script).is_relative_to(folder / "jobs")
                if known_tags.isdisjoint(_TAG.findall(job.script))
            ]
        return []

    def look(self, runs: Sequence[tuple[Run, Mailbox]]) -> None:
        if not runs or time.monotonic() < self._next_poll_s:
            return
        self._next_poll_s = time.monotonic() + self._poll_s
        clusters = sorted({name for run, _ in runs for name in run.slurm_cluster.split(",")})
        with self._patiently():
            own = [job for cluster in clusters for job in commands.own_jobs(cluster)]
            tags = {self._tag(mailbox.mark) for _, mailbox in runs}
            self._known = {
                tag: job
                for job in own
                for tag in _TAG.findall(f"{job.script} {job.comment}")
                if tag in tags
            }
            self._absent_polls = {
                tag: self._absent_polls.get(tag, 0) + 1 for tag in tags if not self._is_active(tag)
            }
            self._look_around(own, clusters)
            self._polls, self._faults = self._polls + 1, 0

    def unusable_gpus(self) -> int:
        return 0

    def choose(self, gpus: int, runs: Sequence[Run]) -> list[str] | None:
        has_room = gpus + sum(run.gpus for run in runs) <= self._gpus
        return [] if has_room and time.monotonic() >= self._paused_until_s else None

    def environment(self, run: Run) -> dict[str, str]:
        return {}

    def launch(self, spec: JobSpec, run: Run, mailbox: Mailbox) -> None:
        tag, site = self._tag(mailbox.mark), self._site(clusters_of(spec).partition(",")[0])
        shepherd = sys.executable, "-P", "-m", "elastic.live.shepherd", mailbox.mark
        try:
            options = options_for(spec, run, mailbox.folder / "slurm.txt", site)
            run.slurm_id, cluster = commands.submit(options, shepherd, mailbox.folder / f"{tag}.sh")
            run.slurm_cluster = cluster or run.slurm_cluster
        except commands.SlurmError as error:
            if not error.may_pass:
                raise RefusedError(str(error)) from None
            self._back_off(error)  # it may have got through, and the next poll will tell

    def ask_to_save(self, run: Run, mailbox: Mailbox) -> None:
        """By signal too, since the job's node may be slow to see a new file."""
        mailbox.ask_to_save()
        with self._patiently():
            if job := self._job_of(run, mailbox):
                commands.signal_batch(*job, "USR1")

    def kill(self, run: Run, mailbox: Mailbox, *, is_forced: bool) -> None:
        with self._patiently():
            if job := self._job_of(run, mailbox):
                commands.cancel(*job)

    def gone(self, run: Run, mailbox: Mailbox) -> Gone | None:
        tag, ending = self._tag(mailbox.mark), mailbox.exit()
        if ending and not ending.status and (said := mailbox.status()) and said.state == "paused":
            return Gone(ending)
        # Only Slurm knows whether it ended the job, which may exit with 0 even so.
        if not (polls := self._absent_polls.get(tag, 0)):
            return self._gone_before_slurm_says(tag, ending) if ending else None
        state = self._known[tag].state if tag in self._known else ""
        if (
            ending
            or mailbox.claim(0, time.time())
            or state not in ("", "COMPLETED")
            or polls > _FILE_LAG_POLLS
            or not (mailbox.read("claim") or {}).get("pid")
        ):
            self._exit_polls.pop(tag, None)
            return Gone(ending, state)
        return None

    def _look_around(self, own: Sequence[commands.Queued], clusters: Sequence[str]) -> None:
        """Find whether anyone waits for room in our partitions."""
        if not self._is_queue_hidden and any(self._site(one).hides_jobs() for one in clusters):
            self._is_queue_hidden = self.is_crowded = True
            self._warn(
                "Slurm hides others' jobs (PrivateData), so GPUs that a job gave up might go to "
                "them. Running jobs will keep theirs."
            )
        if self._is_queue_hidden:
            return
        for job in self._known.values():
            self._partitions.update((job.cluster, name) for name in job.partitions)
        if not self._polls % _POLLS_A_LOOK_AROUND:
            self._waiting = [job for one in clusters for job in commands.waiting_jobs(one)]
        ids = {(job.cluster, job.job_id) for job in own}
        others = [job for job in self._waiting if (job.cluster, job.job_id) not in ids]
        # One of our own may only be waiting for its forerunner to leave.
        before, self._held_up = self._held_up, {job.job_id for job in own if job.waits_for_room}
        self.is_crowded = any(
            job.waits_for_room and (job.cluster, name) in self._partitions
            for job in (*others, *(one for one in own if one.job_id in before))
            for name in job.partitions
        )

    def _gone_before_slurm_says(self, tag: str, ending: Exit) -> Gone | None:
        """Slurm changes a job's state before it signals it. So one still running ended itself."""
        polls = self._polls - self._exit_polls.setdefault(tag, self._polls)
        state = self._known[tag].state if tag in self._known else ""
        if polls and not ending.status and state == "RUNNING":
            del self._exit_polls[tag]
            return Gone(ending, "COMPLETED")
        if polls < len(_EARLY_POLLS_S) and not self._faults:
            self._next_poll_s = min(self._next_poll_s, time.monotonic() + _EARLY_POLLS_S[polls])
        return None

    def _site(self, cluster: str) -> SubmissionRules:
        return self._sites.setdefault(cluster, SubmissionRules(cluster))

    def _job_of(self, run: Run, mailbox: Mailbox) -> tuple[str, str] | None:
        """Its id and its cluster. An id from an earlier controller must be seen to bear our tag."""
        if job := self._known.get(tag := self._tag(mailbox.mark)):
            return (job.job_id, job.cluster) if job.is_active else None
        is_new = self._polls and tag not in self._absent_polls
        return (run.slurm_id, run.slurm_cluster) if run.slurm_id and is_new else None

    def _is_active(self, tag: str) -> bool:
        return tag in self._known and self._known[tag].is_active

    def _tag(self, mark: str) -> str:
        return "elastic-" + hashlib.sha256(ascii((self._began_s, mark)).encode()).hexdigest()[:20]

    @contextmanager
    def _patiently(self) -> Iterator[None]:
        try:
            yield
        except commands.SlurmError as error:
            self._back_off(error)

    def _back_off(self, error: commands.SlurmError) -> None:
        if not self._faults and str(error) != self._last_error:
            self._last_error = str(error)
            self._warn(f"Slurm says: {error}. Jobs go on, and elastic will ask again.")
        self._faults += 1
        pause_s = min(
            max(_MOST_PAUSE_S, self._poll_s), self._poll_s * 2 ** min(self._faults - 1, 10)
        )
        self._next_poll_s = self._paused_until_s = time.monotonic() + pause_s
