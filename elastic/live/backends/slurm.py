"""Running each attempt as a Slurm job, within a budget of GPUs."""

import hashlib
import math
import os
import re
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from elastic.common.errors import InputError
from elastic.live import supervisor
from elastic.live.backends import Backend, LaunchError, Termination
from elastic.live.jobs_file import JobSpec
from elastic.live.mailbox import Exit, Mailbox, Status
from elastic.live.records import Attempt, RunInfo
from elastic.sites.slurm import commands, sbatch
from elastic.sites.slurm.commands import SubmissionRules
from elastic.sites.slurm.tres import parse_gpus

_TAG = re.compile(r"elastic-[0-9a-f]{20}")
_POLLS_PER_QUEUE_SCAN = 3  # listing the whole queue costs Slurm more than listing our own jobs
_FILE_LAG_POLLS = 6  # a network file system may show a file this long after Slurm sees its job end
_POLLS_AFTER_EXIT_S = 0.0, 0.3, 1.0, 2.0  # short pauses, to hear soon how Slurm says that it ended
_MAX_BACKOFF_S = 300.0
_MAX_CPUS_PER_GPU = 4  # a rank and its loader's workers. More would keep other jobs waiting
_CPU_OPTIONS = "cpus-per-gpu", "cpus-per-task", "mincpus", "exclusive"
_MAX_SIGNAL_LEAD_S = 65_535  # the most that sbatch's --signal takes


class SlurmBackend(Backend):
    """Submits attempts with `sbatch`. Their mailboxes tell most, and `squeue` tells the rest.

    An attempt's Slurm job is known by a **tag** in the name of its script, which nobody can edit.
    Its id is not enough, since ids come round again and `sbatch` may fail to give one.
    """

    def __init__(self, info: RunInfo, poll_s: float, warn: Callable[[str], None]) -> None:
        self._info, self._poll_s, self._warn = info, poll_s, warn
        self._rules: dict[str, SubmissionRules] = {}
        self._listed: dict[str, commands.Queued] = {}
        """The Slurm job of each active attempt that the latest poll listed, by tag."""
        self._inactive_polls: dict[str, int] = {}
        """For how many polls in a row each tag's Slurm job has been over or not listed."""
        self._exit_seen_at_poll: dict[str, int] = {}
        """How many polls had been made when each tag's `Exit` was first seen."""
        self._all_pending: list[commands.Queued] = []
        """Anyone's jobs that waited for room at the latest scan of the queue."""
        self._own_pending_ids: set[str] = set()
        self._partitions: set[tuple[str, str]] = set()
        """The cluster and name of each partition that our jobs have been in."""
        self._polls = self._failures = 0
        self._next_poll_s = self._backoff_until_s = -math.inf
        self._is_queue_hidden, self._last_error = False, ""

    def find_orphans(self, jobs_folder: Path, known_ids: Collection[str]) -> list[str]:
        known_tags = set(map(self._tag, known_ids))
        with suppress(commands.SlurmError):
            return [
                f"Slurm job {job.job_id}"
                for job in commands.own_jobs()
                if job.is_active and Path(job.script).is_relative_to(jobs_folder)
                if known_tags.isdisjoint(_TAG.findall(job.script))
            ]
        return []

    def refresh(self, active: Sequence[Attempt]) -> None:
        if not active or time.monotonic() < self._next_poll_s:
            return
        self._next_poll_s = time.monotonic() + self._poll_s
        clusters = sorted({name for attempt in active for name in attempt.slurm_cluster.split(",")})
        tags = {self._tag(attempt.mailbox_id) for attempt in active}
        with self._backing_off_on_error():
            own_jobs = [job for cluster in clusters for job in commands.own_jobs(cluster)]
            self._listed = {}
            for job in own_jobs:
                for tag in tags.intersection(_TAG.findall(f"{job.script} {job.comment}")):
                    self._listed[tag] = job
            inactive = tags - {tag for tag, job in self._listed.items() if job.is_active}
            self._inactive_polls = {tag: self._inactive_polls.get(tag, 0) + 1 for tag in inactive}
            self._update_contention(own_jobs, clusters)
            self._polls, self._failures = self._polls + 1, 0

    def allocate(self, gpus: int, active: Sequence[Attempt]) -> list[str] | None:
        has_room = gpus + sum(attempt.gpus for attempt in active) <= self._info.gpus
        return [] if has_room and time.monotonic() >= self._backoff_until_s else None

    def launch(self, spec: JobSpec, attempt: Attempt, mailbox: Mailbox) -> None:
        rules = self._rules_of(clusters_of(spec).partition(",")[0])
        script = mailbox.folder / f"{self._tag(mailbox.id)}.sh"
        command = *supervisor.COMMAND, mailbox.id
        try:
            options = _options_for(spec, attempt, mailbox.folder / "slurm.txt", rules)
            attempt.slurm_id, cluster = commands.submit(options, command, script)
            attempt.slurm_cluster = cluster or attempt.slurm_cluster
        except commands.SlurmError as error:
            if not error.is_transient:
                raise LaunchError(str(error)) from None
            self._back_off(error)  # it may have got through, and the next poll will tell

    def poll(self, mailbox: Mailbox) -> Termination | None:
        tag, ending = self._tag(mailbox.id), mailbox.get(Exit)
        status = mailbox.get(Status) if ending and not ending.status else None
        if status and status.state == "paused":
            return Termination(ending)
        # Only Slurm knows whether it ended the job, which may exit with 0 even so.
        state = self._listed[tag].state if tag in self._listed else ""
        if tag not in self._inactive_polls:
            return self._poll_after_exit(tag, ending, state) if ending else None
        if not (ending or mailbox.call_off()):
            is_recent = self._inactive_polls[tag] <= _FILE_LAG_POLLS
            if is_recent and state in ("", "COMPLETED") and mailbox.start_time_s():
                return None  # its `Exit` may yet appear
        self._exit_seen_at_poll.pop(tag, None)
        return Termination(ending, state)

    def kill(self, attempt: Attempt, mailbox: Mailbox, *, force: bool) -> None:
        with self._backing_off_on_error():
            if job := self._slurm_job_of(attempt):
                commands.cancel(*job)

    def request_save(self, attempt: Attempt, mailbox: Mailbox) -> None:
        mailbox.request_save()
        with self._backing_off_on_error():  # by signal too, since its node may see a new file late
            if job := self._slurm_job_of(attempt):
                commands.signal_batch(*job, "USR1")

    def _poll_after_exit(self, tag: str, ending: Exit, state: str) -> Termination | None:
        """Judge an attempt that has recorded its exit, while Slurm still has it as active.

        Slurm changes a job's state before it signals the job. So one that is still listed as
        running, by a poll after its exit, has ended by itself.
        """
        polls_since = self._polls - self._exit_seen_at_poll.setdefault(tag, self._polls)
        if polls_since and not ending.status and state == "RUNNING":
            del self._exit_seen_at_poll[tag]
            return Termination(ending, "COMPLETED")
        if polls_since < len(_POLLS_AFTER_EXIT_S) and not self._failures:
            soon_s = time.monotonic() + _POLLS_AFTER_EXIT_S[polls_since]
            self._next_poll_s = min(self._next_poll_s, soon_s)
        return None

    def _update_contention(self, own: Sequence[commands.Queued], clusters: Sequence[str]) -> None:
        """Set `is_contended` by whether any job waits for room in our partitions."""
        if self._is_queue_hidden:
            return
        if any(self._rules_of(cluster).hides_jobs() for cluster in clusters):
            self._is_queue_hidden = self.is_contended = True
            self._warn(
                "Slurm hides others' jobs (PrivateData), so GPUs that a job gave up might go to "
                "them. Running jobs will keep theirs."
            )
            return
        for job in self._listed.values():
            self._partitions.update((job.cluster, name) for name in job.partitions)
        if self._polls % _POLLS_PER_QUEUE_SCAN == 0:
            self._all_pending = [job for one in clusters for job in commands.waiting_jobs(one)]
        own_ids = {(job.cluster, job.job_id) for job in own}
        pending = [job for job in self._all_pending if (job.cluster, job.job_id) not in own_ids]
        # One of ours counts only from its second poll: it may be waiting for its last attempt.
        own_pending = [job for job in own if job.waits_for_room]
        pending += [job for job in own_pending if job.job_id in self._own_pending_ids]
        self._own_pending_ids = {job.job_id for job in own_pending}
        wanted = {(job.cluster, name) for job in pending for name in job.partitions}
        self.is_contended = not wanted.isdisjoint(self._partitions)

    def _rules_of(self, cluster: str) -> SubmissionRules:
        return self._rules.setdefault(cluster, SubmissionRules(cluster))

    def _slurm_job_of(self, attempt: Attempt) -> tuple[str, str] | None:
        """The id and cluster of an attempt's Slurm job, if that is active and surely ours.

        An id from an earlier controller is trusted only once a poll has shown it with our tag.
        """
        tag = self._tag(attempt.mailbox_id)
        if job := self._listed.get(tag):
            return (job.job_id, job.cluster) if job.is_active else None
        is_just_submitted = self._polls and tag not in self._inactive_polls and attempt.slurm_id
        return (attempt.slurm_id, attempt.slurm_cluster) if is_just_submitted else None

    def _tag(self, mailbox_id: str) -> str:
        identity = ascii((self._info.began_s, mailbox_id))
        return "elastic-" + hashlib.sha256(identity.encode()).hexdigest()[:20]

    @contextmanager
    def _backing_off_on_error(self) -> Iterator[None]:
        try:
            yield
        except commands.SlurmError as error:
            self._back_off(error)

    def _back_off(self, error: commands.SlurmError) -> None:
        """Neither poll nor submit for a while, which doubles with each failure in a row."""
        if not self._failures and str(error) != self._last_error:
            self._last_error = str(error)
            self._warn(f"Slurm says: {error}. Jobs go on, and elastic will ask again.")
        longest_s = max(_MAX_BACKOFF_S, self._poll_s)
        pause_s = min(self._poll_s * 2 ** min(self._failures, 10), longest_s)
        self._failures += 1
        self._next_poll_s = self._backoff_until_s = time.monotonic() + pause_s


# The options of sbatch.


def clusters_of(spec: JobSpec) -> str:
    """The clusters that a job may be sent to, joined by commas. Empty for the local one."""
    named = _user_option(spec, "clusters") or _user_option(spec, "cluster")
    return named or os.environ.get("SLURM_CLUSTERS", "")


def check_gres(spec: JobSpec) -> None:
    """Refuse a job whose own `--gres` asks for more GPUs than its `gpus` does."""
    values = [option.removeprefix("--gres=") for option in spec.sbatch if _is_gres(option)]
    gpus = parse_gpus(",".join(values))[0] * (spec.nodes or 1)
    if gpus > spec.gpus:
        raise InputError(
            f"Job {spec.name}: its --gres asks for {gpus} GPUs, and its gpus for {spec.gpus}. "
            "Give the count as gpus."
        )


def _options_for(
    spec: JobSpec, attempt: Attempt, output: Path, rules: SubmissionRules
) -> list[str]:
    """The user's own options, followed by those that place the attempt."""
    # A second --gres would replace the user's, so the two are joined.
    user_gres = _user_option(spec, "gres") or ""
    other_gres = [gres for gres in user_gres.split(",") if gres and not _is_gpu(gres)]
    gpu_type = spec.gpu_type or next(iter(parse_gpus(user_gres)[1]), None)
    options = [option for option in spec.sbatch if not _is_gres(option)]
    options += sbatch.placement_flags(attempt.gpus, attempt.nodes, gpu_type, other_gres)
    partitions = spec.partition or _user_option(spec, "partition")
    has_cpus = any(_user_option(spec, name) is not None for name in _CPU_OPTIONS)
    if not has_cpus and (share := rules.cpus_to_ask_per_gpu(partitions)):
        cpus = min(share, _MAX_CPUS_PER_GPU)
        if other_gres:  # beside one, Slurm 22.05 ignores --cpus-per-gpu
            options.append(sbatch.cores_flag(cpus * math.ceil(attempt.gpus / attempt.nodes)))
        else:
            options.append(f"--cpus-per-gpu={cpus}")
    labels = {"partition": spec.partition, "account": spec.account, "qos": spec.qos}
    options += [f"--{name}={value}" for name, value in labels.items() if value]
    if spec.time_limit:
        options.append(f"--time={math.ceil(spec.time_limit / 60)}")
    if spec.elastic and spec.time_limit and spec.time_limit > 2 * spec.save_timeout + 120:
        options.append(f"--signal=B:USR1@{min(math.ceil(spec.save_timeout), _MAX_SIGNAL_LEAD_S)}")
    options += [f"--job-name={spec.name}", "--no-requeue", f"--chdir={spec.directory}"]
    return [*options, f"--output={str(output).replace('%', '%%')}"]


def _user_option(spec: JobSpec, name: str) -> str | None:
    """The value that sbatch would take for an option: the job's last one, or its variable's."""
    for option in reversed(spec.sbatch):
        given, _, value = option.removeprefix("--").partition("=")
        if given == name:
            return value
    return os.environ.get(f"SBATCH_{name.upper().replace('-', '_')}")


def _is_gres(option: str) -> bool:
    return option.startswith("--gres=")


def _is_gpu(gres: str) -> bool:
    return gres.removeprefix("gres:").removeprefix("gres/").partition(":")[0] == "gpu"
