"""Running a jobs file, or replaying it."""

import math
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from filelock import Timeout

from elastic.defaults import GPUS_PER_NODE
from elastic.errors import ElasticError, InputError, require_known, require_positive
from elastic.files import StrPath
from elastic.live.backends import Backend, devices
from elastic.live.backends.local import Local
from elastic.live.backends.slurm import Sbatch
from elastic.live.controller import Controller
from elastic.live.intake import Profiles, check_fits, trace_of
from elastic.live.jobs_file import JobSpec, check_startable, read_jobs
from elastic.live.ledger import JobRecord, Ledger, Setting
from elastic.live.queue import JobRow, controller_lock, row_of, state_folder
from elastic.live.results import RunOutcome, outcome_of, write_files
from elastic.phrases import counted, first_few
from elastic.profiles.store import DEFAULT_DIRECTORY
from elastic.sched.learning import Scope
from elastic.sched.policies import PolicyChoice
from elastic.sim import Outcome, replay
from elastic.slurm import commands

_TICK_S = 0.05
_LEAST_POLL_S = 1.0


@dataclass(frozen=True)
class RunSettings:
    gpus: int | None = None
    """All of this machine's by default. Under Slurm, the most to hold or ask for at once."""
    device: Literal["cuda", "cpu"] = "cuda"
    policy: str | PolicyChoice = "greedy"
    learn: Scope | None = "model"
    state: StrPath | None = None
    slurm: bool = False
    gpus_per_node: int = GPUS_PER_NODE
    poll_s: float = 10.0
    profiles: StrPath = DEFAULT_DIRECTORY


def run(
    jobs_file: StrPath,
    settings: RunSettings | None = None,
    *,
    on_change: Callable[[JobRow], None] = lambda row: None,
    on_tick: Callable[[Callable[[], list[JobRow]]], None] = lambda rows: None,
    warn: Callable[[str], None] = lambda text: None,
) -> RunOutcome:
    """Until every job has ended. The same call resumes. On Ctrl-C, elastic jobs are saved first.

    `on_tick` is called many times a second, with a function that gives every job's row.
    """
    settings = settings or RunSettings()
    specs, (setting, all_devices) = read_jobs(jobs_file), _setting(settings)
    if settings.slurm and (absent := [one for one in commands.PROGRAMS if not shutil.which(one)]):
        raise InputError(
            f"--slurm needs {absent[0]}, which is not on the path. Run on a login node."
        )
    folder = Path(settings.state) if settings.state else state_folder(jobs_file)
    profiles = Profiles(setting.profiles)
    for spec in specs:
        check_startable(spec, is_local=not settings.slurm)
        check_fits(spec, setting, profiles)
    with _alone_in(folder), Ledger(folder, creates=True) as ledger:
        setting = _begin(ledger, setting, specs, warn)
        backend: Backend = Local(all_devices, setting.gpus)
        if settings.slurm:
            backend = Sbatch(setting.gpus, settings.poll_s, setting.began_s, warn)

        def control(*, is_closing: bool) -> None:
            policy = PolicyChoice.of(settings.policy).make()
            controller = Controller(
                *(ledger, setting, backend, policy, settings.learn),
                lambda record: on_change(row_of(record, ledger, setting)),
                is_closing=is_closing,
            )
            while True:
                controller.tick()
                on_tick(
                    lambda: [row_of(one, ledger, setting) for one in controller.records.values()]
                )
                if controller.is_over:
                    return
                time.sleep(_TICK_S)

        try:
            control(is_closing=False)
        except KeyboardInterrupt:
            # It may have come between any two lines, so this starts again from the ledger.
            warn("Saving the elastic jobs. Press Ctrl-C again to leave at once.")
            with suppress(KeyboardInterrupt):
                control(is_closing=True)
            warn(_still_running(ledger))
            raise
        except OSError as error:
            raise ElasticError(f"{error}. {_still_running(ledger)}") from None
        outcome = outcome_of(ledger, setting, settings.learn)
        write_files(ledger, setting, outcome)
        return outcome


def dry_run(
    jobs_file: StrPath, settings: RunSettings | None = None, *, timeline: bool = False
) -> Outcome:
    """Replay the file in place of running it. Nothing is started or written."""
    settings, specs = settings or RunSettings(), read_jobs(jobs_file)
    setting = _setting(replace(settings, device="cpu") if settings.gpus else settings)[0]
    if unknown := [spec.name for spec in specs if not spec.has_length]:
        raise InputError(
            f"A dry run needs each job's duration, or its samples and its profile. Add that to "
            f"{counted(len(unknown), 'job')}: {first_few(unknown, 50)}."
        )
    profiles = Profiles(setting.profiles)
    for spec in specs:
        check_fits(spec, setting, profiles)
    trace = trace_of([JobRecord(key=key, spec=spec) for key, spec in enumerate(specs, 1)], profiles)
    found = replay(
        trace,
        settings.policy,
        gpus=setting.gpus,
        gpus_per_node=setting.gpus_per_node,
        profiles=profiles,
        holds="logged",
        timeline=timeline,
        learn=settings.learn,
    )
    return _with_plain_doubts(found, specs, settings)


def _with_plain_doubts(found: Outcome, specs: list[JobSpec], settings: RunSettings) -> Outcome:
    """What a replay says of the stand-in profiles becomes one sentence about their jobs."""
    doubts = [said for said in found.doubts if not Profiles.is_about_stand_in(said)]
    if guessed := [spec.name for spec in specs if spec.elastic and not spec.profile]:
        doubts.append(
            f"No profile is named for {first_few(guessed, 8)}. "
            "Each is assumed to scale like a middling model."
        )
    if over := [s.name for s in specs if (s.duration or 0) > (s.time_limit or math.inf)]:
        doubts.append(f"A real run may end {first_few(over, 8)} early, at the time_limit.")
    assumptions = [
        said
        for said in found.assumptions
        if not Profiles.is_about_stand_in(said) and said not in doubts and "--truth" not in said
    ]
    assumptions += ["Slurm is assumed to start each job at once."] * settings.slurm
    return replace(found, doubts=doubts, assumptions=assumptions + doubts)


def _setting(settings: RunSettings) -> tuple[Setting, list[str]]:
    require_positive("--gpus", settings.gpus)
    require_positive("--gpus-per-node", settings.gpus_per_node)
    require_known("--device", settings.device, ("cuda", "cpu"))
    require_known("--learn", settings.learn or "job", ("job", "model"))
    if not settings.poll_s >= _LEAST_POLL_S:
        raise InputError(f"--poll must be at least {_LEAST_POLL_S:g} s, to spare Slurm.")
    if settings.slurm and not settings.gpus:
        raise InputError("--slurm needs --gpus: the most GPUs to hold at once.")
    choice = PolicyChoice.of(settings.policy)
    found = [] if settings.slurm else devices.devices_of(settings.device, settings.gpus)
    gpus = settings.gpus or len(found)
    setting = Setting(
        began_s=time.time(),
        gpus=gpus,
        gpus_per_node=settings.gpus_per_node if settings.slurm else gpus,
        device=settings.device,
        is_slurm=settings.slurm,
        profiles=str(Path(settings.profiles).resolve()),
        policy=choice.name,
        needs_lengths=choice.make().knows_lengths,
    )
    return setting, found


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)  # it says what is run in our name
        lock = controller_lock(folder, timeout_s=0.5).acquire()
    except Timeout:
        raise InputError(
            f"Another `elastic run` is using {folder}. Leave it be, or give another --state."
        ) from None
    except OSError as error:
        raise InputError(
            f"{folder} cannot be made ({error.strerror}). Give another --state."
        ) from None
    with lock:
        yield


def _begin(
    ledger: Ledger, setting: Setting, specs: list[JobSpec], warn: Callable[[str], None]
) -> Setting:
    """Add the file's new jobs, and bring up to date those that are neither running nor finished."""
    records, before = {record.spec.name: record for record in ledger.records()}, ledger.setting()
    elapsed_s = setting.began_s - before.began_s if before else 0.0
    if before:
        setting.began_s = before.began_s
        is_same_place = (before.is_slurm, before.device) == (setting.is_slurm, setting.device)
        if not is_same_place and any(record.run for record in records.values()):
            how = "--slurm" if before.is_slurm else f"--device {before.device} and no --slurm"
            raise InputError(f"Jobs in {ledger.folder} may still be running. Resume with {how}.")
    changed = []
    for spec in specs:
        record = records.get(spec.name)
        # A job that joins the file later is submitted then.
        least_s = elapsed_s if record is None else 0.0
        if record and (record.runs or record.ending):
            least_s = record.spec.submit_time
        spec = spec.model_copy(update={"submit_time": max(spec.submit_time, least_s)})
        if record is None:
            changed.append(JobRecord(spec=spec))
        elif record.spec.model_copy(update={"submit_time": spec.submit_time}) == spec:
            continue
        elif record.run or record.ending == "finished":
            warn(
                f"Job {spec.name} has changed in the file since it started. The change is ignored."
            )
        else:
            record.spec = spec
            if record.ending == "failed":
                warn(f"Job {spec.name} has changed in the file since it failed, so it runs again.")
                record.ending, record.failures = None, 0
            changed.append(record)
    listed = {spec.name for spec in specs}
    if others := [name for name, one in records.items() if name not in listed and not one.ending]:
        warn(
            f"Not in the file, but still in the run: {first_few(others)}. See elastic jobs cancel."
        )
    for record in records.values():
        if not record.ending:
            check_fits(record.spec, setting, Profiles(setting.profiles))
    ledger.begin(setting, changed)
    return setting


def _still_running(ledger: Ledger) -> str:
    running = [
        record.spec.name + f" (Slurm job {record.run.slurm_id})" * bool(record.run.slurm_id)
        for record in ledger.records()
        if record.run and (record.run.started_s is not None or record.run.killed_s is None)
    ]
    still = f"Still running: {', '.join(running)}." if running else "No job is running."
    return f"{still} The same command resumes."
