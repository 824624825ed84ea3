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
from elastic.live.loan import COMMAND as LOAN_COMMAND
from elastic.live.mailbox import Exit, Mailbox, Status
from elastic.live.records import Attempt, Loan, RunInfo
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
_LOAN_SCRIPT = "loan.sh"
_LOAN_PATIENCE_S = 120.0  # for its job's other loans to start, before the job is asked to save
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
        self._own_jobs: list[commands.Queued] = []
        self._tags: dict[str, str] = {}
        """The tag of each active attempt, by its mailbox's id."""
        self._loans: dict[str, tuple[int, str, str]] = {}
        """By a loan's folder: the polls before it was submitted, its Slurm id and its cluster."""
        self._aborted: set[str] = set()
        self._inactive_polls: dict[str, int] = {}
        """For how many polls in a row each tag's Slurm job has been over or not listed."""
        self._exit_seen_at_poll: dict[str, int] = {}
        """How many polls had been made when each tag's `Exit` was first seen."""
        self._all_pending: list[commands.Queued] = []
        """Anyone's jobs that waited for room at the latest scan of the queue."""
        self._own_pending_ids: set[str] = set()
        self._partitions: set[tuple[str, str]] = set()
        """The cluster and name of each partition that our jobs have been in."""
        self.polls = self._failures = 0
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
                if not job.script.endswith(_LOAN_SCRIPT)  # which soon ends by itself
            ]
        return []

    def refresh(self, active: Sequence[Attempt]) -> None:
        self._tags = {one.mailbox_id: self._tag_of(one) for one in active}
        if not active or time.monotonic() < self._next_poll_s:
            return
        self._next_poll_s = time.monotonic() + self._poll_s
        clusters = sorted({name for attempt in active for name in attempt.slurm_cluster.split(",")})
        tags = set(self._tags.values())
        with self._backing_off_on_error():
            own_jobs = [job for cluster in clusters for job in commands.own_jobs(cluster)]
            self._listed, self._own_jobs = {}, own_jobs
            for job in own_jobs:
                for tag in tags.intersection(_TAG.findall(f"{job.script} {job.comment}")):
                    self._listed[tag] = job
            inactive = tags - {tag for tag, job in self._listed.items() if job.is_active}
            self._inactive_polls = {tag: self._inactive_polls.get(tag, 0) + 1 for tag in inactive}
            self._update_contention(own_jobs, clusters)
            self.polls, self._failures = self.polls + 1, 0

    def allocate(self, gpus: int, active: Sequence[Attempt]) -> list[str] | None:
        has_room = gpus + sum(attempt.gpus for attempt in active) <= self._info.gpus
        return [] if has_room and time.monotonic() >= self._backoff_until_s else None

    def launch(self, spec: JobSpec, attempt: Attempt, mailbox: Mailbox) -> None:
        rules = self._rules_of(first_cluster_of(spec))
        script = mailbox.folder / f"{self._tag(mailbox.id)}.sh"
        command, output = (*supervisor.COMMAND, mailbox.id), mailbox.folder / "slurm.txt"
        try:
            options = _options_for(spec, attempt.gpus, attempt.nodes, output, rules)
            attempt.slurm_id, cluster = commands.submit(options, command, script)
            attempt.slurm_cluster = cluster or attempt.slurm_cluster
        except commands.SlurmError as error:
            if not error.is_transient:
                raise LaunchError(str(error)) from None
            self._back_off(error)  # it may have got through, and the next poll will tell

    def poll(self, mailbox: Mailbox) -> Termination | None:
        tag, ending = self._tags[mailbox.id], mailbox.get(Exit)
        if ending and mailbox.is_base_held():
            return Termination(ending)
        status = mailbox.get(Status) if ending and not ending.status else None
        is_held = status and mailbox.launch_spec().holds_base and tag not in self._inactive_polls
        if status and status.state == "paused":
            if is_held:  # or it is about to be
                return None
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

    # Loans.

    def idle_gpus_by_node(self, spec: JobSpec) -> dict[str, int]:
        """The GPUs of a job's type that are idle where it may borrow."""
        partition = self._info.borrow_partition or _partitions_of(spec)
        with self._backing_off_on_error():
            cluster = first_cluster_of(spec)
            return commands.idle_gpus_by_node(partition, _gpu_type_of(spec), cluster)
        return {}

    def ask_for_loan(self, spec: JobSpec, loan: Loan) -> None:
        """Submit a loan with its job's own options, or raise `LaunchError`."""
        folder, cluster = Path(loan.folder), first_cluster_of(spec)
        labels = {"partition": self._info.borrow_partition, "qos": self._info.borrow_qos}
        borrowing = spec.model_copy(update={key: name for key, name in labels.items() if name})
        command = *LOAN_COMMAND, loan.folder, str(spec.save_timeout + _LOAN_PATIENCE_S)
        try:
            rules = self._rules_of(cluster)
            options = _options_for(borrowing, loan.gpus, 1, folder / "slurm.txt", rules)
            options.append(f"--job-name={spec.name}-loan")
            job_id, _ = commands.submit(options, command, folder / _LOAN_SCRIPT)
            self._loans[loan.folder] = self.polls, job_id, cluster
        except commands.SlurmError as error:
            if not error.is_transient:
                raise LaunchError(str(error)) from None
            self._back_off(error)

    def has_ended(self, loan: Loan) -> bool:
        """Whether a poll since a loan was submitted has found it neither waiting nor running."""
        job = self._job_of(loan)
        is_alive = job is not None and job.state in ("PENDING", "CONFIGURING", "RUNNING")
        return not is_alive and self.polls > self._loans.get(loan.folder, (0,))[0]

    def cancel_loan(self, loan: Loan) -> None:
        """Give a loan back, whether or not it has started."""
        submitted, job = self._loans.pop(loan.folder, None), self._job_of(loan)
        with suppress(commands.SlurmError):  # it ends by itself, once it has no attempt to serve
            if job and job.is_active:
                commands.cancel(job.job_id, job.cluster)
            elif submitted and not job:
                commands.cancel(*submitted[1:])

    def abort(self, attempt: Attempt) -> None:
        """End an attempt whose ranks would wait in vain for a lost loan's, and keep its base."""
        with self._backing_off_on_error():
            if attempt.mailbox_id not in self._aborted and (job := self._slurm_job_of(attempt)):
                commands.signal_batch(*job, "USR2")
                self._aborted.add(attempt.mailbox_id)

    def _job_of(self, loan: Loan) -> commands.Queued | None:
        script = str(Path(loan.folder, _LOAN_SCRIPT))
        return next((job for job in self._own_jobs if job.script == script), None)

    def _poll_after_exit(self, tag: str, ending: Exit, state: str) -> Termination | None:
        """Judge an attempt that has recorded its exit, while Slurm still has it as active.

        Slurm changes a job's state before it signals the job. So one that is still listed as
        running, by a poll after its exit, has ended by itself.
        """
        polls_since = self.polls - self._exit_seen_at_poll.setdefault(tag, self.polls)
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
        if self.polls % _POLLS_PER_QUEUE_SCAN == 0:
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
        tag = self._tag_of(attempt)
        if job := self._listed.get(tag):
            return (job.job_id, job.cluster) if job.is_active else None
        is_just_submitted = self.polls and tag not in self._inactive_polls and attempt.slurm_id
        return (attempt.slurm_id, attempt.slurm_cluster) if is_just_submitted else None

    def _tag_of(self, attempt: Attempt) -> str:
        return self._tag(attempt.base_id or attempt.mailbox_id)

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


def first_cluster_of(spec: JobSpec) -> str:
    """The cluster to ask about a job's partitions, and to borrow on. Empty for the local one."""
    return clusters_of(spec).partition(",")[0]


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
    spec: JobSpec, gpus: int, nodes: int, output: Path, rules: SubmissionRules
) -> list[str]:
    """The user's own options, followed by those that place the attempt."""
    # A second --gres would replace the user's, so the two are joined.
    user_gres = _user_option(spec, "gres") or ""
    other_gres = [gres for gres in user_gres.split(",") if gres and not _is_gpu(gres)]
    options = [option for option in spec.sbatch if not _is_gres(option)]
    options += sbatch.placement_flags(gpus, nodes, _gpu_type_of(spec), other_gres)
    has_cpus = any(_user_option(spec, name) is not None for name in _CPU_OPTIONS)
    if not has_cpus and (share := rules.cpus_to_ask_per_gpu(_partitions_of(spec))):
        cpus = min(share, _MAX_CPUS_PER_GPU)
        if other_gres:  # beside one, Slurm 22.05 ignores --cpus-per-gpu
            options.append(sbatch.cores_flag(cpus * math.ceil(gpus / nodes)))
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


def _gpu_type_of(spec: JobSpec) -> str | None:
    return spec.gpu_type or next(iter(parse_gpus(_user_option(spec, "gres") or "")[1]), None)


def _partitions_of(spec: JobSpec) -> str | None:
    return spec.partition or _user_option(spec, "partition")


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
