"""Checking that a job can run here, and describing it to a policy just as a replay would."""

import math
import os
import shutil
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from elastic.clusters.spec import ClusterSpec
from elastic.common.diagnostics import Diagnostic
from elastic.common.errors import InputError
from elastic.fit import fit
from elastic.live.backends.slurm import check_gres
from elastic.live.jobs_file import JobSpec
from elastic.live.records import JobRecord, RunInfo
from elastic.profiles import Measurements, Point, Profile, ProfileStore
from elastic.sched.sim.workload import STAND_IN, JobKind, prepare, rigid_rows
from elastic.traces import Trace, trace_from_columns
from elastic.traces.assignment import assign_profiles

_STAND_IN_PREFIX = "stand-in"
_DEFAULT_LOCAL_BATCH = 32
_FIXED_SHARE = 0.2  # of a stand-in's step time, which a smaller batch does not shorten
_JOB_COLUMNS = "submit_time", "eligible_time", "deadline", "time_limit", "user", "account", "qos"


class JobProfiles(ProfileStore):
    """A profile store that also makes up a stand-in for each job that names no profile.

    Learning starts from the stand-in. A job that has run out of memory gets a copy of its profile
    with a lower limit on the local batch.
    """

    def __init__(self, directory: str) -> None:
        super().__init__(directory)
        self._load_stored = cache(super().load)
        self._derived: dict[str, Profile] = {}
        self._by_job: dict[tuple[str | int, int | None], Profile] = {}

    def for_job(self, spec: JobSpec, max_local_batch: int | None = None) -> Profile:
        """The profile by which a job is scheduled. From now on, `load` knows it by its name."""
        local_batch = _DEFAULT_LOCAL_BATCH
        if spec.elastic and spec.batch:
            local_batch = math.ceil(spec.batch / spec.gpus)
        key = spec.profile or local_batch, max_local_batch
        if key in self._by_job:
            return self._by_job[key]
        if not spec.profile:
            profile = _stand_in_profile(local_batch)
        elif name := self.find([spec.profile]).get(spec.profile):
            profile = self._load_stored(name)
        else:
            why = self.explain_missing(spec.profile)
            raise InputError(f"Job {spec.name}: its profile {spec.profile} {why}")
        if max_local_batch:
            name = f"{profile.name}-up-to-{max_local_batch}"
            safe_batch = max(max_local_batch, profile.local_range[0])
            changes = {"name": name, "batch_limits": (), "safe_batch": safe_batch}
            profile = profile.model_copy(update=changes)
        self._derived[profile.name] = self._by_job[key] = profile
        return profile

    def find(self, names: Iterable[str]) -> dict[str, str]:
        names = list(names)
        return super().find(names) | {name: name for name in names if name in self._derived}

    def load(self, name: str) -> Profile:
        return self._derived.get(name) or self._load_stored(name)


def is_about_stand_in(diagnostic: Diagnostic) -> bool:
    """Whether a replay's diagnostic names a profile that was made up for a job with none."""
    names = [diagnostic.figures.get("name", ""), *diagnostic.figures.get("profiles", ())]
    return any(name.startswith(_STAND_IN_PREFIX) for name in names)


class JobAdmission:
    """Checks jobs against a run's settings, and turns them into the scheduler's terms."""

    def __init__(self, info: RunInfo) -> None:
        self._info = info
        self.cluster = ClusterSpec.uniform(info.gpus, info.gpus_per_node)
        self.profiles = JobProfiles(info.profiles)
        self._kinds: dict[tuple[Any, ...], JobKind] = {}

    def check(self, specs: Iterable[JobSpec]) -> None:
        """Refuse any job whose command could not be started, or that does not fit in the run."""
        checked = set()  # since a sweep's jobs are many, and share their program
        for spec in specs:
            program = spec.directory, spec.command[0], spec.env.get("PATH")
            key = program, spec.elastic, bool(spec.after)
            if key not in checked:
                self._check_command(spec)
                checked.add(key)
            self.check_fits(spec)

    def check_fits(self, spec: JobSpec) -> None:
        """Refuse a job that the run's GPUs, its policy or the job's own profile cannot take."""
        info = self._info
        if info.is_slurm:
            check_gres(spec)
        if spec.gpus > info.gpus:
            raise InputError(
                f"Job {spec.name} asks for {spec.gpus} GPUs, and the run has {info.gpus} (--gpus)."
            )
        if (spec.nodes or 1) > 1 and not info.is_slurm:
            raise InputError(f"Job {spec.name} asks for {spec.nodes} nodes, which needs --slurm.")
        if info.needs_lengths and not spec.has_length:
            raise InputError(
                f"The policy {info.policy} must know how long job {spec.name} runs. Give its "
                "duration, or its samples and its profile."
            )
        if spec.profile and (why_not := self.profiles.for_job(spec).why_not_on(spec.gpus)):
            raise InputError(f"Job {spec.name}: {spec.profile} {why_not} GPUs. Raise its gpus.")

    def _check_command(self, spec: JobSpec) -> None:
        folder, program = Path(spec.directory), spec.command[0]
        if spec.elastic and Path(program).name in ("torchrun", "srun", "deepspeed", "accelerate"):
            raise InputError(
                f"Job {spec.name}: leave out {program}, since elastic starts torchrun itself."
            )
        if spec.after:  # an earlier job may make its directory and its program
            return
        if not folder.is_dir():
            raise InputError(f"Job {spec.name}: there is no directory {folder}. Correct it.")
        if program.endswith(".py"):
            exists = (folder / program).is_file()
        else:  # under Slurm, it may be on the compute nodes alone
            target = folder / program if "/" in program else program
            search_path = spec.env.get("PATH", os.environ.get("PATH"))
            exists = self._info.is_slurm or bool(shutil.which(target, path=search_path))
        if not exists:
            raise InputError(
                f"Job {spec.name}: there is no program {program} that can be run. "
                "Correct its command."
            )

    def kind_of(self, record: JobRecord, *, is_pinned: bool = False) -> JobKind:
        """A job's limits and believed speeds. They are slow to make, so like jobs share them.

        One that `is_pinned` may have only the GPUs that it asks for.
        """
        request = self._request_columns(record) | ({"elastic": "False"} if is_pinned else {})
        key = tuple(request.values())
        if key not in self._kinds:
            self.check_fits(record.spec)
            columns = {name: [value] for name, value in request.items()}
            trace = trace_from_columns(**columns, submit_time=[0], duration=[1])
            assignment = assign_profiles(trace, self.profiles, seed=0)
            is_rigid = rigid_rows(trace, 1, 0)
            self._kinds[key] = prepare(trace, assignment, self.cluster, None, is_rigid).kinds[0]
        return self._kinds[key]

    def trace_of(self, specs: Iterable[JobSpec]) -> Trace:
        """The jobs as a trace, for a dry run. Each must have a length, and is checked to fit."""
        rows = []
        for spec in specs:
            self.check_fits(spec)
            row = self._request_columns(JobRecord(spec=spec))
            row |= {name: getattr(spec, name) for name in (*_JOB_COLUMNS, "duration", "samples")}
            rows.append(row | {"job_id": spec.name, "restart_delay": stated_restart_s(spec)})
        return trace_from_columns(**{name: [row[name] for row in rows] for name in rows[0]})

    def _request_columns(self, record: JobRecord) -> dict[str, Any]:
        """The columns of a trace that say what a job asks for, within its learned limits."""
        spec = record.spec
        min_gpus, max_gpus = record.min_gpus or spec.min_gpus, record.max_gpus or spec.max_gpus
        gpus = max(spec.gpus, min_gpus or 1)
        default_batch = None if spec.profile else spec.gpus * _DEFAULT_LOCAL_BATCH
        return {
            "profile": self.profiles.for_job(spec, record.max_local_batch).name,
            "elastic": str(spec.elastic),
            "gpus": min(gpus, max_gpus or gpus),
            "min_gpus": min_gpus,
            "max_gpus": max_gpus,
            "batch": spec.batch or default_batch,
            "min_batch": spec.min_batch,
            "max_batch": spec.max_batch,
        }


def stated_restart_s(spec: JobSpec) -> float | None:
    """The restart delay that the file gives a job. None leaves it to the job's profile."""
    if spec.restart_delay is None and not spec.elastic:
        return 0  # a rigid job's start is part of its duration
    return spec.restart_delay


@cache
def _stand_in_profile(local_batch: int) -> Profile:
    """The profile of a middling model, whose step takes 1 s at this local batch on one GPU."""
    points = []
    for batch in sorted({1, math.ceil(local_batch / 2), local_batch}):
        step_s = _FIXED_SHARE + (1 - _FIXED_SHARE) * batch / local_batch
        points.append(Point(gpus=1, local_batch=batch, step_time=step_s))
    profile = fit(Measurements(name=f"{_STAND_IN_PREFIX}-{local_batch}", points=tuple(points)))
    return profile.model_copy(update={"source": STAND_IN})
