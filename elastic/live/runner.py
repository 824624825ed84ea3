"""The two entry points: running a jobs file, and replaying it in a dry run."""

import math
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from elastic.common.defaults import GPUS_PER_NODE
from elastic.common.diagnostics import ASSUMPTION, DOUBT, Diagnostic
from elastic.common.errors import ElasticError, InputError, require_known, require_positive
from elastic.common.files import StrPath
from elastic.common.formatting import counted, first_few
from elastic.live import startup
from elastic.live.admission import JobAdmission, is_about_stand_in
from elastic.live.backends import Backend, local, slurm
from elastic.live.controller import Controller, OnTick
from elastic.live.edits import JobsFileWatcher
from elastic.live.jobs_file import JobSpec, read_jobs
from elastic.live.outcome import RunOutcome, finish_run
from elastic.live.queue import JobRow
from elastic.live.records import RunInfo
from elastic.live.store import StateStore, state_folder
from elastic.profiles.store import DEFAULT_DIRECTORY
from elastic.sched import Outcome, replay
from elastic.sched.policies import PolicyChoice
from elastic.sched.throughput.learning import LearningScope
from elastic.sites.slurm import commands
from elastic.sites.slurm.preemption import why_never_preempted

_MIN_POLL_S = 1.0


@dataclass(frozen=True)
class RunSettings:
    """Where and how to run a jobs file. The fields are the options of `elastic run`."""

    gpus: int | None = None
    """The most GPUs to use at once; by default, all of this machine's. Slurm needs a count."""
    device: Literal["cuda", "cpu"] = "cuda"
    """With `cpu`, CPU workers stand in for GPUs."""
    policy: str | PolicyChoice = "greedy"
    """The scheduling policy, by name or with its parameters."""
    learn: LearningScope | None = "model"
    """Whether reported speeds correct each `job` alone, all of one `model`, or nothing."""
    state: StrPath | None = None
    """The folder for logs, checkpoints and results. By default, `jobs.run` beside `jobs.toml`."""
    slurm: bool = False
    """Whether to submit each placement with sbatch, and not run it on this machine."""
    gpus_per_node: int = GPUS_PER_NODE
    """The GPUs in each of Slurm's nodes."""
    poll_s: float = 10.0
    """The time between two calls of squeue."""
    profiles: StrPath = DEFAULT_DIRECTORY
    """The folder of the profiles that jobs name."""
    borrow_partition: str | None = None
    """A preemptible partition. Elastic jobs then keep what they ask for, and borrow more there."""
    borrow_qos: str | None = None
    """A preemptible QOS, to the same end."""


def run(
    jobs_file: StrPath,
    settings: RunSettings | None = None,
    *,
    on_change: Callable[[JobRow], None] = lambda row: None,
    on_tick: OnTick = lambda rows: None,
    warn: Callable[[str], None] = lambda text: None,
) -> RunOutcome:
    """Run a file of jobs until every one has ended. The same call resumes an interrupted run.

    Args:
        jobs_file: A TOML file of `[[jobs]]`. It is read again whenever it changes.
        settings: The GPUs, policy and state folder. By default, `greedy` on this machine's GPUs.
        on_change: Called with a job's row whenever the job starts, stops or ends.
        on_tick: Called several times a second, with a function that returns every job's row.
        warn: Called with each notice for the user, such as one about an edit to the file.

    Returns:
        The measured metrics, and how each job ended. A job that fails raises nothing.

    Raises:
        InputError: The file or a setting is wrong, or the state folder is another run's.
        ElasticError: The state folder can no longer be used. Jobs that have started go on.
        KeyboardInterrupt: On Ctrl-C, once the elastic jobs have saved and stopped.
    """
    settings = settings or RunSettings()
    watcher = JobsFileWatcher(Path(jobs_file))
    info, devices = _resolve(settings)
    if settings.slurm and (absent := [one for one in commands.PROGRAMS if not shutil.which(one)]):
        raise InputError(
            f"--slurm needs {absent[0]}, which is not on the path. Run on a login node."
        )
    JobAdmission(info).check(watcher.specs)
    if info.borrows:
        _check_preemptible(info, slurm.first_cluster_of(watcher.specs[0]) if watcher.specs else "")
    backend: Backend = local.LocalBackend(devices, info.gpus, warn)
    if settings.slurm:
        backend = slurm.SlurmBackend(info, settings.poll_s, warn)
    policy, learn = PolicyChoice.of(settings.policy), settings.learn
    folder = Path(settings.state) if settings.state else state_folder(jobs_file)
    with startup.lock_state_folder(folder), StateStore(folder, is_controller=True) as store:
        startup.take_over(store, info, watcher, backend, warn)
        controller = partial(Controller, store, info, backend, policy, learn, on_change, warn)
        with closing(backend):
            try:
                controller().run(watcher, on_tick)
            except KeyboardInterrupt:
                warn("Saving the elastic jobs. Press Ctrl-C again to leave at once.")
                # It may have come between any two lines, so a new controller starts from the store.
                with suppress(KeyboardInterrupt):
                    controller().drain(on_tick)
                warn(_describe_running(store))
                raise
            except OSError as error:
                store.check_not_moved()
                raise ElasticError(f"{error}. {_describe_running(store)}") from None
        return finish_run(store, info, learn)


def dry_run(
    jobs_file: StrPath, settings: RunSettings | None = None, *, timeline: bool = False
) -> Outcome:
    """Replay a file of jobs in place of running it. Nothing is started or written.

    Args:
        jobs_file: A TOML file of `[[jobs]]`. Each needs a duration, or samples and a profile.
        settings: As for `run`. If they give a count of GPUs, this machine need not have any.
        timeline: Whether the outcome should have a `Timeline`, which the HTML page needs.

    Returns:
        The predicted metrics and each job's predicted times, as `replay` gives them.

    Raises:
        InputError: The file or a setting is wrong, or a job's length is not known.
    """
    settings = settings or RunSettings()
    specs = read_jobs(jobs_file)
    info, _ = _resolve(replace(settings, device="cpu") if settings.gpus else settings)
    if unknown := [spec.name for spec in specs if not spec.has_length]:
        raise InputError(
            f"A dry run needs each job's duration, or its samples and its profile. Add that to "
            f"{counted(len(unknown), 'job')}: {first_few(unknown, 50)}."
        )
    admission = JobAdmission(info)
    trace = admission.trace_of(specs)
    if any(spec.after for spec in specs):
        trace = replace(trace, prerequisites=_prerequisites(specs))
    outcome = replay(
        trace,
        "slurm-elastic" if info.borrows else settings.policy,
        gpus=info.gpus,
        gpus_per_node=info.gpus_per_node,
        profiles=admission.profiles,
        holds="logged",
        timeline=timeline,
        learn=settings.learn,
    )
    return replace(outcome, diagnostics=_diagnostics_of(outcome, specs, settings.slurm))


def _check_preemptible(info: RunInfo, cluster: str) -> None:
    """Refuse a partition or QOS from which borrowed GPUs could not be taken back."""
    if why := why_never_preempted(info.borrow_partition, info.borrow_qos, cluster):
        raise InputError(
            f"{why} Others must be able to take back what is borrowed, so give a preemptible "
            "--borrow-partition or --borrow-qos."
        )


def _prerequisites(specs: Sequence[JobSpec]) -> list[list[frozenset[int]]]:
    """Each job's `after` as a trace holds it: for each name, the rows of the jobs that it means."""
    rows: dict[str, list[int]] = defaultdict(list)
    for row, spec in enumerate(specs):
        for name in spec.names:
            rows[name].append(row)
    shared_sets = {name: frozenset(own) for name, own in rows.items()}
    return [[shared_sets[name] for name in spec.after] for spec in specs]


def _diagnostics_of(outcome: Outcome, specs: Sequence[JobSpec], is_slurm: bool) -> list[Diagnostic]:
    """A dry run's diagnostics, with one about jobs in place of those about stand-in profiles."""
    # A dry run has no --truth, so it has nothing to learn.
    kept = [one for one in outcome.diagnostics if one.code != "sim.learning"]
    kept = [one for one in kept if not is_about_stand_in(one)]
    if is_slurm:
        kept.append(Diagnostic("live.slurm_starts_at_once", ASSUMPTION))
    if names := [spec.name for spec in specs if spec.elastic and not spec.profile]:
        kept.append(Diagnostic("live.no_profile", DOUBT, jobs=names))
    if names := [one.name for one in specs if (one.duration or 0) > (one.time_limit or math.inf)]:
        kept.append(Diagnostic("live.over_time_limit", DOUBT, jobs=names))
    return sorted(kept, key=lambda one: one.severity is DOUBT)


def _resolve(settings: RunSettings) -> tuple[RunInfo, list[str]]:
    """Check the settings, and fill in their defaults. Also returns this machine's devices."""
    require_positive("--gpus", settings.gpus)
    require_positive("--gpus-per-node", settings.gpus_per_node)
    require_known("--device", settings.device, ("cuda", "cpu"))
    require_known("--learn", settings.learn or "job", ("job", "model"))
    if not settings.poll_s >= _MIN_POLL_S:
        raise InputError(f"--poll must be at least {_MIN_POLL_S:g} s, to spare Slurm.")
    if settings.slurm and not settings.gpus:
        raise InputError("--slurm needs --gpus: the most GPUs to hold at once.")
    if (settings.borrow_partition or settings.borrow_qos) and not settings.slurm:
        raise InputError("--borrow-partition and --borrow-qos need --slurm.")
    policy = PolicyChoice.of(settings.policy)
    devices = [] if settings.slurm else local.find_devices(settings.device, settings.gpus)
    gpus = settings.gpus or len(devices)
    info = RunInfo(
        began_s=time.time(),
        gpus=gpus,
        gpus_per_node=settings.gpus_per_node if settings.slurm else gpus,
        device=settings.device,
        is_slurm=settings.slurm,
        profiles=str(Path(settings.profiles).resolve()),
        policy=policy.name,
        borrow_partition=settings.borrow_partition,
        borrow_qos=settings.borrow_qos,
        needs_lengths=policy.make().knows_lengths,
    )
    return info, devices


def _describe_running(store: StateStore) -> str:
    """The sentences that tell a user which jobs a controller leaves behind."""
    names = []
    for record in store.records():
        attempt = record.active_attempt
        if attempt and (attempt.started_s is not None or attempt.killed_s is None):
            slurm_job = f" (Slurm job {attempt.slurm_id})" if attempt.slurm_id else ""
            names.append(record.spec.name + slurm_job)
    running = f"Still running: {', '.join(names)}." if names else "No job is running."
    return f"{running} The same command resumes."
