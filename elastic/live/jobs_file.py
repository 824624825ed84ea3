"""Reading and checking a jobs file, so that nothing starts from a bad one."""

import os
import re
import shutil
import sys
import tomllib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache, partial
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from elastic.common.errors import InputError, suggest
from elastic.common.files import StrPath, open_text
from elastic.common.phrases import first_few
from elastic.common.records import first_error
from elastic.common.tables.times import spelled_s
from elastic.live.matrix import expanded
from elastic.profiles.measurements import MAX_GPUS

MAX_JOBS = 10_000


def _seconds(value: object) -> object:
    if isinstance(value, str) and re.fullmatch(r"\s*\d+(\.\d*)?\s*", value):
        return float(value)
    if isinstance(value, str) and (value := spelled_s(value)) is None:
        raise ValueError('write a time as seconds, or as "90m", "12h" or "2d"')
    return value


def _whole(value: object) -> object:
    if isinstance(value, str) and value.strip().isdecimal():
        return int(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


_Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
_Line = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]+$", max_length=200)]
_Time = Annotated[float, BeforeValidator(_seconds), Field(ge=0, le=1e9)]
_Count = Annotated[int, BeforeValidator(_whole), Field(ge=1, le=10**15)]
_Gpus = Annotated[int, BeforeValidator(_whole), Field(ge=1, le=MAX_GPUS)]


class JobSpec(BaseModel):
    """Times count from the start of the run."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    name: _Line
    command: list[_Text] = Field(min_length=1)
    directory: _Text = "."
    env: dict[Annotated[str, Field(pattern=r"^[^=\x00]+$")], _Text] = {}
    retries: int = Field(0, ge=0, le=1000)
    save_timeout: _Time = 120.0
    sbatch: list[Annotated[str, Field(pattern=r"^--[a-z][^\x00]*$")]] = []
    after: Annotated[list[_Line], BeforeValidator(_listed)] = []
    sweep: str | None = None
    """The name, as it is written, of the entry whose `matrix` made this job. It is not a key."""
    # The columns of a trace.
    gpus: _Gpus = 1
    elastic: bool = False
    min_gpus: _Gpus | None = None
    max_gpus: _Gpus | None = None
    batch: _Count | None = None
    min_batch: _Count | None = None
    max_batch: _Count | None = None
    nodes: _Gpus | None = None
    profile: _Line | None = None
    duration: _Time | None = None
    samples: _Count | None = None
    submit_time: _Time = 0.0
    eligible_time: _Time | None = None
    deadline: _Time | None = None
    time_limit: Annotated[_Time, Field(gt=0)] | None = None
    restart_delay: _Time | None = None
    user: _Line | None = None
    account: _Line | None = None
    qos: _Line | None = None
    partition: _Line | None = None
    gpu_type: _Line | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        ranges = {"gpus": (self.min_gpus, self.max_gpus), "batch": (self.min_batch, self.max_batch)}
        for what, (least, most) in ranges.items():
            if not (least or most):
                continue
            if (asked := getattr(self, what)) is None:
                raise ValueError("a range of batches needs the batch that the job asks for")
            if not (least or asked) <= asked <= (most or asked):
                raise ValueError(f"{what} must lie between min_{what} and max_{what}")
            if not self.elastic and {least or asked, most or asked} != {asked}:
                raise ValueError(f"min_{what} and max_{what} need elastic = true")
        if self.batch and self.batch < self.gpus:
            raise ValueError("batch is of all the GPUs together, so it cannot be less than gpus")
        if (self.nodes or 1) > self.gpus:
            raise ValueError("there are more nodes than gpus")
        return self

    @property
    def names(self) -> tuple[str, ...]:
        """By which others' `after` can mean it."""
        return (self.name, self.sweep) if self.sweep else (self.name,)

    @property
    def ready_s(self) -> float:
        return max(self.submit_time, self.eligible_time or 0)

    @property
    def has_length(self) -> bool:
        """Samples tell a time only with a profile."""
        return self.duration is not None or bool(self.samples and self.profile)

    @property
    def has_batch_range(self) -> bool:
        return (self.min_batch or self.batch) != (self.max_batch or self.batch)

    @property
    def words(self) -> list[str]:
        """A Python file is run by the Python that runs elastic."""
        return [sys.executable] * self.command[0].endswith(".py") + self.command


_KEYS = JobSpec.model_fields.keys() - {"sweep"}


def read_jobs(path: StrPath) -> list[JobSpec]:
    """Each `directory` is from the file's own. Keys outside `[[jobs]]` hold for every job."""
    path = Path(path)
    with open_text(path) as stream:
        try:
            content = tomllib.loads(stream.read())
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InputError(f"{path} is not TOML: {error}. Correct it.") from None
    entries = content.pop("jobs", None)
    if not (
        entries and isinstance(entries, list) and all(isinstance(one, dict) for one in entries)
    ):
        raise InputError(f"{path} has no jobs. Begin each with the line [[jobs]].")
    if len(entries) > MAX_JOBS:
        raise InputError(f"{path} has over {MAX_JOBS:,} jobs. Split it.")
    specs: list[JobSpec] = []
    find_directory = cache(partial(directory_in, path.parent))
    for number, own in enumerate(entries, 1):
        entry, where = _merged(content, own), f"{path}, job {own.get('name') or number}"
        for job in expanded(entry, where, MAX_JOBS - len(specs)):
            spec = checked_job(job, where, find_directory)
            if spec.name != entry["name"]:
                spec = spec.model_copy(update={"sweep": entry["name"]})
            specs.append(spec)
    for name, count in Counter(spec.name for spec in specs).most_common(1):
        if count > 1:
            raise InputError(f"{path}: {count} jobs have the name {name}. Give each its own.")
    check_order(specs, {name for spec in specs for name in spec.names}, f"{path}, job")
    return specs


def check_order(specs: Iterable[JobSpec], names: Collection[str], where: str) -> None:
    """Each `after` must be among the names, and must not lead back to its own job."""
    order = TopologicalSorter[str]()
    for spec in specs:
        for name in spec.after:
            if name not in names:
                raise InputError(
                    f"{where} {spec.name}: it comes after {name}, but no job has that name. "
                    + suggest(name, names)
                )
        order.add(spec.name, *spec.after)
        if spec.sweep:
            order.add(spec.sweep, spec.name)
    try:
        order.prepare()
    except CycleError as error:
        first, *rest = reversed(error.args[1])
        raise InputError(
            f"{where} {first}: it is in a cycle, since it comes after {first_few(rest, 8)} in "
            "turn. Drop one after."
        ) from None


def _merged(shared: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    if isinstance(shared.get("env"), dict) and isinstance(own.get("env"), dict):
        own = own | {"env": shared["env"] | own["env"]}
    return shared | own


def directory_in(folder: Path, directory: str) -> str:
    return str((folder / Path(directory).expanduser()).resolve())


def checked_job(
    entry: Mapping[str, Any], where: str, find_directory: Callable[[str], str]
) -> JobSpec:
    if "matrix" in entry:
        raise InputError(f"{where}: a matrix needs a jobs file. Add it there.")
    for key in entry.keys() - _KEYS:
        raise InputError(f"{where}: no key {key} is known. {suggest(key, [*_KEYS, 'matrix'])}")
    if isinstance(entry.get("command"), str):
        raise InputError(
            f'{where}: write its command as a list, such as ["python", "train.py"]. For a '
            'shell, write ["sh", "-c", "..."].'
        )
    try:
        spec = JobSpec.model_validate(entry)
    except ValidationError as error:
        field, problem = first_error(error)
        if error.errors()[0]["type"] == "string_pattern_mismatch":
            problem = (
                "write each as --name=value"
                if "sbatch" in field
                else "it is empty, or has a control character"
            )
        key = f", key {field}" * bool(error.errors()[0]["loc"])
        raise InputError(f"{where}{key}: {problem}. Correct it.") from None
    return spec.model_copy(update={"directory": find_directory(spec.directory)})


def check_startable(spec: JobSpec, *, is_local: bool) -> None:
    """A program may be made by an earlier job, or under Slurm exist on the compute nodes alone."""
    folder, program = Path(spec.directory), spec.command[0]
    if spec.elastic and Path(program).name in ("torchrun", "srun", "deepspeed", "accelerate"):
        raise InputError(
            f"Job {spec.name}: leave out {program}, since elastic starts torchrun itself."
        )
    if spec.after:
        return
    if not folder.is_dir():
        raise InputError(f"Job {spec.name}: there is no directory {folder}. Correct it.")
    if program.endswith(".py"):
        is_there = (folder / program).is_file()
    else:
        search = spec.env.get("PATH", os.environ.get("PATH"))
        is_there = not is_local or bool(
            shutil.which(folder / program if "/" in program else program, path=search)
        )
    if not is_there:
        raise InputError(
            f"Job {spec.name}: there is no program {program} that can be run. Correct its command."
        )
