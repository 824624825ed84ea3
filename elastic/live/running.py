"""Running a jobs file, or replaying it."""

import math
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from filelock import Timeout

from elastic.common.defaults import GPUS_PER_NODE
from elastic.common.diagnostics import ASSUMPTION, DOUBT, Diagnostic
from elastic.common.errors import ElasticError, InputError, require_known, require_positive
from elastic.common.files import StrPath
from elastic.common.phrases import counted, first_few
from elastic.live import edits, ownership
from elastic.live.backends import Backend, devices
from elastic.live.backends.local import Local
from elastic.live.backends.slurm import Sbatch
from elastic.live.controller import Controller
from elastic.live.intake import Profiles, check_all, check_fits, trace_of
from elastic.live.jobs_file import JobSpec, read_jobs
from elastic.live.ledger import Ledger
from elastic.live.order import prerequisites_of
from elastic.live.queue import JobRow, RowCache, controller_lock, state_folder
from elastic.live.records import JobRecord, Setting
from elastic.live.results import RunOutcome, outcome_of, write_files
from elastic.live.watcher import JobsFile
from elastic.profiles.store import DEFAULT_DIRECTORY
from elastic.sched import Outcome, replay
from elastic.sched.policies import PolicyChoice
from elastic.sched.throughput.learning import LearningScope
from elastic.sites.slurm import commands

_LEAST_TICK_S, _MOST_TICK_S = 0.05, 0.25
_LAG_SHARE = 0.03  # of the time since anything happened, by which the next thing may be seen late
_LEAST_POLL_S = 1.0


@dataclass(frozen=True)
class RunSettings:
    gpus: int | None = None
    """All of this machine's by default. Under Slurm, the most to hold or ask for at once."""
    device: Literal["cuda", "cpu"] = "cuda"
    policy: str | PolicyChoice = "greedy"
    learn: LearningScope | None = "model"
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

    The file is read again whenever it changes.
    `on_tick` is called several times a second, with a function that gives every job's row.
    """
    settings = settings or RunSettings()
    file, (setting, all_devices) = JobsFile(Path(jobs_file)), _setting(settings)
    if settings.slurm and (absent := [one for one in commands.PROGRAMS if not shutil.which(one)]):
        raise InputError(
            f"--slurm needs {absent[0]}, which is not on the path. Run on a login node."
        )
    check_all(file.specs, setting)
    folder = Path(settings.state) if settings.state else state_folder(jobs_file)
    with _alone_in(folder), Ledger(folder, creates=True) as ledger:
        began_s = (ledger.setting() or setting).began_s
        backend: Backend = Local(all_devices, setting.gpus, warn)
        if settings.slurm:
            backend = Sbatch(setting.gpus, settings.poll_s, began_s, warn)
        _begin(ledger, setting, file, backend, warn)
        rows, check = RowCache(ledger, setting), partial(check_all, setting=setting)

        def control(*, is_closing: bool) -> None:
            policy = PolicyChoice.of(settings.policy).make()
            controller = Controller(
                *(ledger, setting, backend, policy, settings.learn),
                lambda record: on_change(rows.row_of(record)),
                warn,
                is_closing=is_closing,
            )
            while True:
                controller.tick()
                on_tick(lambda: [rows.row_of(one) for one in controller.records.values()])
                if not is_closing and (change := file.poll(check, warn)):
                    controller.take_file(change)
                if controller.is_over and (is_closing or not file.is_changing):
                    return
                time.sleep(min(max(_LAG_SHARE * controller.quiet_s, _LEAST_TICK_S), _MOST_TICK_S))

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
            ledger.check_in_place()
            raise ElasticError(f"{error}. {_still_running(ledger)}") from None
        finally:
            backend.close()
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
    if any(spec.after for spec in specs):
        trace = replace(trace, prerequisites=prerequisites_of(specs))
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
    notes = [
        one
        for one in found.diagnostics
        # A dry run has no --truth, so it has nothing to learn.
        if not Profiles.is_about_stand_in(one) and one.code != "sim.learning"
    ]
    doubts = [one for one in notes if one.severity is DOUBT]
    notes = [one for one in notes if one.severity is not DOUBT]
    if settings.slurm:
        notes.append(Diagnostic("live.slurm_starts_at_once", ASSUMPTION))
    if guessed := [spec.name for spec in specs if spec.elastic and not spec.profile]:
        doubts.append(Diagnostic("live.no_profile", DOUBT, jobs=guessed))
    if over := [s.name for s in specs if (s.duration or 0) > (s.time_limit or math.inf)]:
        doubts.append(Diagnostic("live.over_time_limit", DOUBT, jobs=over))
    return replace(found, diagnostics=notes + doubts)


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
    ledger: Ledger, setting: Setting, file: JobsFile, backend: Backend, warn: Callable[[str], None]
) -> None:
    """Take over the state, or else refuse it. Then add the file's new jobs, and its edits."""
    records, before, elapsed_s = ledger.records(), ledger.setting(), 0.0
    setting.folder, is_moved = str(ledger.folder), False
    if file.path.is_file():
        setting.jobs_file = str(file.path.parent.resolve() / file.path.name)
    if before:
        elapsed_s, setting.began_s = setting.began_s - before.began_s, before.began_s
        is_moved = ownership.take_over(ledger, before, setting, records, file.specs)
        finished = [record.spec.name for record in records if record.ending == "finished"]
        if finished and before.folder != setting.folder:
            warn(f"This run was in {before.folder}, where {first_few(finished)} finished already.")
    ownership.refuse_strays(ledger, records, backend)
    if not records:
        ownership.set_aside_leftovers(ledger, warn)
    listed = {spec.name for spec in file.specs}
    changed = edits.take_file(records, file.specs, elapsed_s, warn)
    removed = [record for record in records if record.spec.name not in listed]
    changed += edits.take_removals(removed, file.specs, warn)
    profiles = Profiles(setting.profiles)
    for record in records:
        if not record.ending:
            check_fits(record.spec, setting, profiles)
    ledger.begin(setting, [*records, *changed] if is_moved else changed)


def _still_running(ledger: Ledger) -> str:
    running = [
        record.spec.name + f" (Slurm job {record.run.slurm_id})" * bool(record.run.slurm_id)
        for record in ledger.records()
        if record.run and (record.run.started_s is not None or record.run.killed_s is None)
    ]
    still = f"Still running: {', '.join(running)}." if running else "No job is running."
    return f"{still} The same command resumes."
