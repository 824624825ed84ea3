"""Reading and checking a jobs file, so that nothing starts from a bad one."""

import math
import re
import tomllib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache, partial
from graphlib import CycleError, TopologicalSorter
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from elastic.common.errors import InputError, suggest
from elastic.common.files import StrPath, open_text
from elastic.common.formatting import first_few
from elastic.common.records import first_error
from elastic.common.tables.cells import parse_duration_s
from elastic.profiles.measurements import MAX_GPUS

MAX_JOBS = 10_000
_PLACEHOLDER = re.compile(r"(?<!\$)\{([^{}]+)\}")  # ${name} belongs to a shell


def _parse_time(value: object) -> object:
    if not isinstance(value, str):
        return value
    time_s = float(value) if re.fullmatch(r"\s*\d+(\.\d*)?\s*", value) else parse_duration_s(value)
    if time_s is None:
        raise ValueError('write a time as seconds, or as "90m", "12h" or "2d"')
    return time_s


def _parse_count(value: object) -> object:
    if isinstance(value, str) and value.strip().isdecimal():
        return int(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


_Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
_Line = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]+$", max_length=200)]
_Time = Annotated[float, BeforeValidator(_parse_time), Field(ge=0, le=1e9)]
_Count = Annotated[int, BeforeValidator(_parse_count), Field(ge=1, le=10**15)]
_Gpus = Annotated[int, BeforeValidator(_parse_count), Field(ge=1, le=MAX_GPUS)]


class JobSpec(BaseModel):
    """One job of a jobs file, with the keys in docs/run.md. Times count from the run's start."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    name: _Line
    command: list[_Text] = Field(min_length=1)
    directory: _Text = "."
    env: dict[Annotated[str, Field(pattern=r"^[^=\x00]+$")], _Text] = {}
    retries: int = Field(0, ge=0, le=1000)
    save_timeout: _Time = 120.0
    sbatch: list[Annotated[str, Field(pattern=r"^--[a-z][^\x00]*$")]] = []
    after: Annotated[list[_Line], BeforeValidator(_as_list)] = []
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
    def _check_consistent(self) -> Self:
        self._check_range("gpus", self.gpus, self.min_gpus, self.max_gpus)
        if self.batch:
            self._check_range("batch", self.batch, self.min_batch, self.max_batch)
        elif self.min_batch or self.max_batch:
            raise ValueError("a range of batches needs the batch that the job asks for")
        if self.batch and self.batch < self.gpus:
            raise ValueError("batch is of all the GPUs together, so it cannot be less than gpus")
        if (self.nodes or 1) > self.gpus:
            raise ValueError("there are more nodes than gpus")
        return self

    def _check_range(self, key: str, asked: int, least: int | None, most: int | None) -> None:
        least, most = least or asked, most or asked
        if not least <= asked <= most:
            raise ValueError(f"{key} must lie between min_{key} and max_{key}")
        if least < most and not self.elastic:
            raise ValueError(f"min_{key} and max_{key} need elastic = true")

    @property
    def names(self) -> tuple[str, ...]:
        """The names by which another job's `after` can mean this one: its own, and its sweep's."""
        return (self.name, self.sweep) if self.sweep else (self.name,)

    @property
    def ready_s(self) -> float:
        """The earliest time at which the job may run."""
        return max(self.submit_time, self.eligible_time or 0)

    @property
    def has_length(self) -> bool:
        """Whether the job's run time is known, from its duration or its samples and profile."""
        return self.duration is not None or bool(self.samples and self.profile)

    @property
    def has_batch_range(self) -> bool:
        """Whether the policy may choose among several batches."""
        return (self.min_batch or self.batch) != (self.max_batch or self.batch)


_KEYS = JobSpec.model_fields.keys() - {"sweep"}


def read_jobs(path: StrPath) -> list[JobSpec]:
    """Read a jobs file, with each `matrix` expanded and each `directory` made absolute."""
    path = Path(path)
    with open_text(path) as stream:
        try:
            shared = tomllib.loads(stream.read())
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InputError(f"{path} is not TOML: {error}. Correct it.") from None
    entries = shared.pop("jobs", None)
    are_tables = isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)
    if not (entries and are_tables):
        raise InputError(f"{path} has no jobs. Begin each with the line [[jobs]].")
    if len(entries) > MAX_JOBS:
        raise InputError(f"{path} has over {MAX_JOBS:,} jobs. Split it.")
    specs: list[JobSpec] = []
    resolve = cache(partial(resolve_directory, path.parent))
    for number, own in enumerate(entries, 1):
        entry, where = shared | own, f"{path}, job {own.get('name') or number}"
        if isinstance(shared.get("env"), dict) and isinstance(own.get("env"), dict):
            entry["env"] = shared["env"] | own["env"]
        for job in _expand_matrix(entry, where, MAX_JOBS - len(specs)):
            spec = parse_job(job, where, resolve)
            if spec.name != entry["name"]:
                spec = spec.model_copy(update={"sweep": entry["name"]})
            specs.append(spec)
    [(name, count)] = Counter(spec.name for spec in specs).most_common(1)
    if count > 1:
        raise InputError(f"{path}: {count} jobs have the name {name}. Give each its own.")
    check_dependencies(specs, {name for spec in specs for name in spec.names}, f"{path}, job")
    return specs


def resolve_directory(base: Path, directory: str) -> str:
    """The absolute path of a job's `directory`, which may be relative to `base` or start with ~."""
    return str((base / Path(directory).expanduser()).resolve())


def parse_job(entry: Mapping[str, Any], where: str, resolve: Callable[[str], str]) -> JobSpec:
    """Check one job's keys. `where` begins any error, and `resolve` finds its directory."""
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
        details = error.errors()[0]
        if details["type"] == "string_pattern_mismatch" and "sbatch" in field:
            problem = "write each as --name=value"
        elif details["type"] == "string_pattern_mismatch":
            problem = "it is empty, or has a control character"
        key = f", key {field}" if details["loc"] else ""
        raise InputError(f"{where}{key}: {problem}. Correct it.") from None
    return spec.model_copy(update={"directory": resolve(spec.directory)})


def check_dependencies(specs: Iterable[JobSpec], names: Collection[str], where: str) -> None:
    """Refuse an `after` that is not among `names`, or that leads back to its own job."""
    graph = TopologicalSorter[str]()
    for spec in specs:
        for name in spec.after:
            if name not in names:
                raise InputError(
                    f"{where} {spec.name}: it comes after {name}, but no job has that name. "
                    + suggest(name, names)
                )
        graph.add(spec.name, *spec.after)
        if spec.sweep:
            graph.add(spec.sweep, spec.name)
    try:
        graph.prepare()
    except CycleError as error:
        first, *rest = reversed(error.args[1])
        raise InputError(
            f"{where} {first}: it is in a cycle, since it comes after {first_few(rest, 8)} in "
            "turn. Drop one after."
        ) from None


def _expand_matrix(entry: Mapping[str, Any], where: str, max_jobs: int) -> list[dict[str, Any]]:
    """Make an entry for each combination of a matrix's values, with `{key}` filled in its text.

    The last key varies fastest. A name that leaves out a key with several values gets `-key=value`
    at its end.
    """
    template = dict(entry)
    matrix = _parse_matrix(template.pop("matrix", {}), where)
    if math.prod(map(len, matrix.values())) > max_jobs:
        raise InputError(f"{where}: with it, the file has too many jobs. Split the file.")
    if not matrix or not isinstance(template.get("name"), str):
        return [template]
    for key in (key for key, values in matrix.items() if len(values) > 1):
        if _fill_in(template, {key: ""}) == template:
            raise InputError(
                f"{where}: its matrix varies {key}, but {{{key}}} is nowhere in the job, so all "
                "would do the same. Put it in the command."
            )
        if f"{{{key}}}" not in template["name"]:
            template["name"] += f"-{key}={{{key}}}"
    combinations = (dict(zip(matrix, values, strict=True)) for values in product(*matrix.values()))
    return [_fill_in(template, combination) for combination in combinations]


def _parse_matrix(matrix: object, where: str) -> dict[str, list[str]]:
    """Check a matrix, and turn each value into the text that takes its key's place."""
    advice = "Write it as matrix = { lr = [0.1, 0.01] }."
    if not isinstance(matrix, dict):
        raise InputError(f"{where}: its matrix is not a table. {advice}")
    texts = {}
    for key, values in matrix.items():
        is_list = isinstance(values, list) and values
        if not is_list or not all(isinstance(value, str | int | float) for value in values):
            raise InputError(f"{where}: matrix key {key} needs a list of values. {advice}")
        texts[key] = [str(one).lower() if isinstance(one, bool) else str(one) for one in values]
    return texts


def _fill_in(value: Any, combination: Mapping[str, str]) -> Any:
    if isinstance(value, str):
        return _PLACEHOLDER.sub(lambda match: combination.get(match[1], match[0]), value)
    if isinstance(value, list):
        return [_fill_in(item, combination) for item in value]
    if isinstance(value, dict):
        return {key: _fill_in(item, combination) for key, item in value.items()}
    return value
