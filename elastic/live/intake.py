"""Turning a job of the file into one that a policy can schedule, as a replay would."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

from elastic.clusters.spec import ClusterSpec
from elastic.common.diagnostics import Diagnostic
from elastic.common.errors import InputError
from elastic.fit import fit
from elastic.live.backends.sbatch_options import check_gres
from elastic.live.jobs_file import JobSpec, check_startable
from elastic.live.records import JobRecord, Setting
from elastic.profiles import Measurements, Point, Profile, ProfileStore
from elastic.sched.limits import Request
from elastic.sched.sim.kinds import STAND_IN, JobKind
from elastic.sched.sim.workload import prepare, rigid_rows
from elastic.traces import Trace, trace_from_columns
from elastic.traces.assignment import assign_profiles

_USUAL_LOCAL_BATCH = 32
_FIXED_SHARE = 0.2  # of a step, that a smaller batch does not shorten
_ASSUMED = "stand-in"
_AS_GIVEN = (
    *("gpus", "min_batch", "max_batch", "submit_time", "eligible_time", "deadline", "time_limit"),
    *("user", "account", "qos"),
)
_SHAPE = ("profile", "elastic", "gpus", "min_gpus", "max_gpus", "batch", "min_batch", "max_batch")


class Intake(NamedTuple):
    kind: JobKind
    request: Request
    restart_delay_s: float
    length_s: float | None
    """As it asked, if the file tells."""


class Profiles(ProfileStore):
    """With stand-ins for the jobs that name no profile, from which learning starts."""

    def __init__(self, directory: str) -> None:
        super().__init__(directory)
        self._load = cache(super().load)
        self._made: dict[str, Profile] = {}
        self._names: dict[tuple[str | int, int | None], str] = {}

    def name_for(self, record: JobRecord) -> str:
        spec, most = record.spec, record.max_local_batch
        local_batch = -(-_batch(spec) // spec.gpus) if spec.elastic else _USUAL_LOCAL_BATCH
        if (key := (spec.profile or local_batch, most)) in self._names:
            return self._names[key]
        if spec.profile:
            if not (name := self.find([spec.profile]).get(spec.profile)):
                why = self.explain_missing(spec.profile)
                raise InputError(f"Job {spec.name}: its profile {spec.profile} {why}")
            profile = self._load(name)
        else:
            name, profile = f"{_ASSUMED}-{local_batch}", _assumed(local_batch)
        changes: dict[str, Any] = {}
        if most:
            name = f"{name}-up-to-{most}"
            changes = {"batch_limits": (), "safe_batch": max(most, profile.local_range[0])}
        self._made[name] = profile.model_copy(update=changes | {"name": name})
        self._names[key] = name
        return name

    @staticmethod
    def is_about_stand_in(diagnostic: Diagnostic) -> bool:
        """Whether a replay's diagnostic names a profile that was made up for a job with none."""
        names = [diagnostic.figures.get("name", ""), *diagnostic.figures.get("profiles", ())]
        return any(name.startswith(_ASSUMED) for name in names)

    def find(self, names: Iterable[str]) -> dict[str, str]:
        names = list(names)
        return super().find(names) | {name: name for name in names if name in self._made}

    def load(self, name: str) -> Profile:
        return self._made.get(name) or self._load(name)


def cluster_of(setting: Setting) -> ClusterSpec:
    return ClusterSpec.uniform(setting.gpus, setting.gpus_per_node)


def trace_of(records: Sequence[JobRecord], profiles: Profiles) -> Trace:
    """A job that does not tell its length has one of a second."""
    rows = [_row(record, profiles) for record in records]
    return trace_from_columns(**{name: [row[name] for row in rows] for name in rows[0]})


class Admissions:
    """Jobs that ask for the same share one kind, which is slow to make."""

    def __init__(self, setting: Setting) -> None:
        self._setting, self._profiles = setting, Profiles(setting.profiles)
        self._kinds: dict[tuple[Any, ...], JobKind] = {}

    def take_in(self, record: JobRecord) -> Intake:
        spec, row = record.spec, _row(record, self._profiles)
        if (shape := tuple(row[column] for column in _SHAPE)) not in self._kinds:
            check_fits(spec, self._setting, self._profiles)
            columns = {column: [row[column]] for column in _SHAPE}
            trace = trace_from_columns(**columns, submit_time=[0], duration=[1])
            assignment = assign_profiles(trace, self._profiles, seed=0)
            is_rigid = rigid_rows(trace, 1, 0)
            jobs = prepare(trace, assignment, cluster_of(self._setting), None, is_rigid)
            self._kinds[shape] = jobs.kinds[0]
        kind, length_s = self._kinds[shape], spec.duration
        if length_s is None and spec.has_length:
            length_s = (spec.samples or 0) * kind.pace.requested_sample_s
        request, delay_s = kind.limits.request, row["restart_delay"]
        if not spec.profile:
            request = request._replace(profile="")  # so that it learns alone
        return Intake(kind, request, kind.restart_delay_s if delay_s is None else delay_s, length_s)


def check_all(specs: Iterable[JobSpec], setting: Setting) -> None:
    """Refuse jobs that could not be started, or that the run has no room for."""
    profiles, startable = Profiles(setting.profiles), set()
    for spec in specs:
        how = spec.directory, spec.command[0], spec.env.get("PATH"), spec.elastic, not spec.after
        if how not in startable:
            check_startable(spec, is_local=not setting.is_slurm)
            startable.add(how)
        check_fits(spec, setting, profiles)


def check_fits(spec: JobSpec, setting: Setting, profiles: Profiles) -> None:
    if setting.is_slurm:
        check_gres(spec)
    if spec.gpus > setting.gpus:
        raise InputError(
            f"Job {spec.name} asks for {spec.gpus} GPUs, and the run has {setting.gpus} (--gpus)."
        )
    if (spec.nodes or 1) > 1 and not setting.is_slurm:
        raise InputError(f"Job {spec.name} asks for {spec.nodes} nodes, which needs --slurm.")
    if setting.needs_lengths and not spec.has_length:
        raise InputError(
            f"The policy {setting.policy} must know how long job {spec.name} runs. Give its "
            "duration, or its samples and its profile."
        )
    if spec.profile and spec.gpus < (
        least := profiles.load(profiles.name_for(JobRecord(spec=spec))).min_gpus
    ):
        raise InputError(
            f"Job {spec.name}: {spec.profile} does not fit in fewer than {least} GPUs. "
            "Raise its gpus."
        )


def _row(record: JobRecord, profiles: Profiles) -> dict[str, Any]:
    spec = record.spec
    least, most = record.min_gpus or spec.min_gpus, record.max_gpus or spec.max_gpus
    row = {name: getattr(spec, name) for name in _AS_GIVEN}
    return row | {
        "job_id": spec.name,
        "profile": profiles.name_for(record),
        "gpus": min(max(spec.gpus, least or 1), most or spec.gpus * 10**6),
        "min_gpus": least,
        "max_gpus": most,
        "batch": spec.batch if spec.profile else _batch(spec),
        "elastic": str(spec.elastic),
        "duration": spec.duration if spec.has_length else 1,
        "samples": spec.samples if spec.has_length else None,
        # A rigid job's start is part of its duration.
        "restart_delay": spec.restart_delay if spec.elastic else spec.restart_delay or 0,
    }


def _batch(spec: JobSpec) -> int:
    return spec.batch or spec.gpus * _USUAL_LOCAL_BATCH


@cache
def _assumed(local_batch: int) -> Profile:
    """A middling model, on one GPU."""
    points = [
        Point(
            gpus=1,
            local_batch=batch,
            step_time=_FIXED_SHARE + (1 - _FIXED_SHARE) * batch / local_batch,
        )
        for batch in sorted({1, -(-local_batch // 2), local_batch})
    ]
    return fit(Measurements(name=_ASSUMED, points=tuple(points))).model_copy(
        update={"source": STAND_IN}
    )
