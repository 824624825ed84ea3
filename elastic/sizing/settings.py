"""The recommended sizes as settings for a scheduler, with the rule that retries a task."""

import json
import math
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

from elastic.common.diagnostics import WARNING, Diagnosed, Diagnostic
from elastic.common.errors import require_known
from elastic.common.formatting import counted
from elastic.sites.slurm import sbatch
from elastic.sizing.advice import Sizing
from elastic.sizing.allocation import Allocation
from elastic.sizing.diagnostics import category_names, without_pool
from elastic.sizing.logs.common import MEMORY_KILL_CODES
from elastic.sizing.logs.nextflow import NO_EXIT_STATUS
from elastic.sizing.logs.snakemake import DECIMAL_MB
from elastic.sizing.usage import POOLED

Scheduler: TypeAlias = Literal["nextflow", "snakemake", "slurm"]

_TEMPLATES = Path(__file__).parent / "templates"
_MIN_MEMORY_MB = 64  # less may not hold a task's shell or container
_MAX_SLOWED_SHARE = 0.05
_OVER_LIMIT_CODES = (130, 140, 143)  # of a task that a grid engine signalled for passing a limit
_SNAKEMAKE_KEYS = {"memory": "mem_mb", "disk": "disk_mb", "gpu_memory": "gpu_mem_mb"}
_SNAKEMAKE_RESERVED = {"<", "__definitions__", "__variables__"}


@dataclass(frozen=True)
class Settings(Diagnosed):
    """The `text` of a scheduler's settings, with `warnings` about what they cannot express."""

    text: str


def settings_for(
    sizing: Sizing, scheduler: Scheduler, *, gpu_types: Mapping[float, str] | None = None
) -> Settings:
    """Write the recommended sizes as a scheduler's settings, as `--emit` does.

    Args:
        sizing: The result of `size`.
        scheduler: `nextflow` gives a configuration file, `snakemake` a profile's `config.yaml`,
            and `slurm` a script that wraps `sbatch`.
        gpu_types: For each size of GPU memory in MB, Slurm's name for that GPU or MIG slice.

    Returns:
        The settings' text, and warnings about what it leaves out.

    Raises:
        InputError: The scheduler is unknown.
    """
    writers = {
        "nextflow": _nextflow_config,
        "snakemake": _snakemake_profile,
        "slurm": _slurm_script,
    }
    require_known("--emit", scheduler, writers)
    own = without_pool(sizing.allocations)
    allocations, notes = [*own, *sizing.unsplit], []
    if sizing.unsplit and scheduler != "slurm":
        allocations = [one for one in allocations if not one.part_of]
        figures = {"scheduler": scheduler, "names": category_names(sizing.unsplit)}
        notes.append(Diagnostic("sizing.one_setting_a_name", WARNING, **figures))
    by_category: dict[str, list[Allocation]] = {}
    for one in allocations:
        by_category.setdefault(one.category, []).append(one)
    requests = [_Request(by_category[name], gpu_types or {}) for name in sorted(by_category)]

    cores_only = [one.name for one in requests if one.cores and "memory" not in one.tries_mb]
    if cores_only and scheduler != "nextflow":
        notes.append(Diagnostic("sizing.cores_without_memory", WARNING, names=cores_only))
    if names := [one.name for one in requests if not _is_usable_name(one.name, scheduler)]:
        notes.append(Diagnostic("sizing.unusable_names", WARNING, scheduler=scheduler, names=names))
        requests = [one for one in requests if _is_usable_name(one.name, scheduler)]
    first_mb = {one.name: one.tries_mb["memory"][0] for one in requests if "memory" in one.tries_mb}
    if tiny := [name for name, size_mb in first_mb.items() if size_mb < _MIN_MEMORY_MB]:
        notes.append(Diagnostic("sizing.tiny_memory", WARNING, least_mb=_MIN_MEMORY_MB, names=tiny))
    slowed = [
        f"{one.category} ({one.in_sample.recommended.retry_rate:.0%} want up to {one.maximum:g})"
        for one in own
        if one.resource == "cores" and one.in_sample.recommended.retry_rate > _MAX_SLOWED_SHARE
    ]
    if slowed:
        notes.append(Diagnostic("sizing.slowed", WARNING, categories=slowed))
    return Settings("\n".join(writers[scheduler](requests)) + "\n", diagnostics=notes)


class _Request:
    """What one category requests at each try, of all its resources together.

    Attributes:
        name: The category.
        cores: The cores of every try, since too few slow a task down but do not fail it.
        tries_mb: For each other resource, the size of each try. The last holds for any further try.
        gpu_types: The type for each try of GPU memory. Empty unless all of them have a type.
        gpus_per_node: The GPUs to request with such a type.
        one_task_per_node: Whether `cores` are a whole node's, however many tasks the job requests.
        comment: What the sizes rest on. It holds none of the user's text, so needs no escaping.
    """

    def __init__(self, allocations: Sequence[Allocation], gpu_types: Mapping[float, str]) -> None:
        by_resource = {one.resource: one for one in allocations}
        sizes = {name: [*one.tries, *one.fallbacks] for name, one in by_resource.items()}
        self.name = allocations[0].category
        self.cores = math.ceil(sizes.pop("cores")[0]) if "cores" in sizes else None
        self.tries_mb = {name: list(map(math.ceil, tries)) for name, tries in sizes.items()}
        gpu_mb = sizes.get("gpu_memory", [])
        self.gpu_types = [gpu_types[mb] for mb in gpu_mb] if set(gpu_mb) <= set(gpu_types) else []
        self.gpus_per_node = max(one.gpus or 1 for one in allocations)
        self.one_task_per_node = all(one.one_task_per_node for one in allocations)
        self.comment = _comment(allocations)

    def retries(self, *resources: str) -> int:
        """The number of retries that takes each of these resources to its largest size."""
        return max(len(self.tries_mb.get(resource, [0])) for resource in resources) - 1


def _comment(allocations: Sequence[Allocation]) -> str:
    remarks = [f"From {counted(max(one.count for one in allocations), 'task')}"]
    if all(one.too_few_tasks for one in allocations):
        remarks.append("too few to trust")
    if any(one.drift for one in allocations):
        remarks.append("usage has drifted")
    if any(one.assumed_peaks for one in allocations):
        remarks.append("killed tasks' needs are assumed")
    if worse := [one.resource for one in allocations if one.worse_than_requested]:
        remarks.append(f"wastes more {' and '.join(worse)} than the log's requests")
    return "; ".join(remarks) + "."


def _is_usable_name(name: str, scheduler: Scheduler) -> bool:
    # Snakemake runs a key that starts with ?, and turns the rest into RULE:RESOURCE=CODE.
    if scheduler == "snakemake" and (re.search("^[-?]|[:=]", name) or name in _SNAKEMAKE_RESERVED):
        return False
    return name.isprintable()


def _indented(lines: Iterable[str], spaces: int) -> list[str]:
    return [" " * spaces + line for line in lines]


def _template_lines(name: str) -> list[str]:
    return (_TEMPLATES / name).read_text(encoding="utf-8").splitlines()


# Nextflow


def _nextflow_config(requests: Sequence[_Request]) -> Iterator[str]:
    """The lines of a configuration file for `nextflow run -c`."""
    yield "// Written by elastic size. Use: nextflow run PIPELINE -c THIS_FILE"
    yield "// It replaces the errorStrategy of each process that has a larger size to retry at."
    yield "// An exit status of - is 2147483647 (Integer.MAX_VALUE): the scheduler ended the task."
    yield "process {"
    for request in requests:
        yield f"    // {request.comment}"
        if request.name == POOLED:
            yield from _indented(_nextflow_directives(request), 4)
        else:
            yield f"    withName: '{_nextflow_selector(request.name)}' {{"
            yield from _indented(_nextflow_directives(request), 8)
            yield "    }"
    yield "}"


def _nextflow_selector(name: str) -> str:
    """Escape a name as a regular expression, in which a leading ! negates, and then for Groovy."""
    pattern = re.sub(r"[][\\.^$*+?{}|()]|^!", r"\\\g<0>", name)
    return re.sub(r"[\\']", r"\\\g<0>", pattern)


def _nextflow_directives(request: _Request) -> Iterator[str]:
    if request.cores:
        yield f"cpus = {request.cores}"
    for resource, sizes in request.tries_mb.items():
        listed = ", ".join(f"{size}.MB" for size in sizes)
        if resource == "gpu_memory":
            yield f"// Nextflow cannot ask for GPU memory. Choose a GPU with {sizes[0]} MB or more."
        elif len(sizes) == 1:
            yield f"{resource} = {listed}"
        else:
            yield f"{resource} = {{ [{listed}][Math.min(task.attempt, {len(sizes)}) - 1] }}"
    if retries := request.retries("memory", "disk"):
        if request.retries("disk"):
            yield "errorStrategy = 'retry'  // a full disk looks like any other error"
        else:
            kill_codes = [code for code in MEMORY_KILL_CODES if code > 0]
            codes = sorted([*kill_codes, *_OVER_LIMIT_CODES, *NO_EXIT_STATUS])
            yield f"errorStrategy = {{ task.exitStatus in {codes} ? 'retry' : 'finish' }}"
        yield f"maxRetries = {retries}"


# Snakemake


def _snakemake_profile(requests: Sequence[_Request]) -> Iterator[str]:
    """The lines of a profile's `config.yaml`, for `snakemake --workflow-profile`."""
    yield "# Written by elastic size. Save it as profiles/default/config.yaml, by the Snakefile."
    yield "# Snakemake retries any failure, each time at the next size."
    retries = max((request.retries(*_SNAKEMAKE_KEYS) for request in requests), default=0)
    yield f"retries: &retries {retries}"
    if [request.name for request in requests] == [POOLED]:
        pool = requests[0]
        threads = f" Give each rule {pool.cores} as its threads." if pool.cores else ""
        yield f"# {pool.comment}{threads}"
        sections = {"default-resources": list(_snakemake_resources(pool))}
    else:
        sections = {"set-threads": [], "set-resources": []}
        for request in requests:
            rule = json.dumps(request.name, ensure_ascii=False)
            if request.cores:
                sections["set-threads"].append(f"{rule}: {request.cores}")
            if request.tries_mb:
                sections["set-resources"].append(f"{rule}:  # {request.comment}")
                sections["set-resources"] += _indented(_snakemake_resources(request), 2)
    keys = [key for key, body in sections.items() if body]
    for key in keys:
        yield f"{key}: &{key}"
        yield from _indented(sections[key], 2)

    yield ""
    yield "# The rest keeps all that --profile sets, other than these sizes."
    yield "__use_yte__: true"
    yield "__variables__:"
    yield "  sizes:"
    yield from (f"    {key}: *{key}" for key in ("retries", *keys))
    yield "__definitions__:"
    yield "  - |"
    yield from _indented(filter(None, _template_lines("layering.py.txt")), 4)
    yield '"?if True": "?layered(sizes)"'


def _snakemake_resources(request: _Request) -> Iterator[str]:
    for resource, sizes_mib in request.tries_mb.items():
        sizes = [math.ceil(size / DECIMAL_MB) for size in sizes_mib]
        value = f'"{sizes}[min(attempt, {len(sizes)}) - 1]"' if len(sizes) > 1 else sizes[0]
        yield f"{_SNAKEMAKE_KEYS[resource]}: {value}  # {', '.join(map(str, sizes_mib))} MiB"
    if "memory" in request.tries_mb:
        yield 'mem_mb_per_cpu: "None"  # executors would take it in place of mem_mb'


# Slurm


def _slurm_script(requests: Sequence[_Request]) -> Iterator[str]:
    """The lines of a script that wraps `sbatch`, since Slurm cannot retry a job at another size."""
    for line in _template_lines("submit.sh"):
        if line == "# CATEGORIES":
            for request in requests:
                yield from _indented(_slurm_case(request), 8)
        else:
            yield line


def _slurm_case(request: _Request) -> Iterator[str]:
    """One category's branch of the script's `case`, which lists the flags of each try."""
    ladders = []  # for each resource, its flag at each try
    for resource, sizes in request.tries_mb.items():
        if resource in sbatch.SIZE_FLAGS:
            ladders.append([sbatch.SIZE_FLAGS[resource].format(size) for size in sizes])
    if request.cores:
        ladders.append([sbatch.cores_flag(request.cores)])
    yield f"({shlex.quote(request.name)})  # {request.comment}"
    if request.gpu_types:
        ladders.append([sbatch.gpu_flag(kind, request.gpus_per_node) for kind in request.gpu_types])
    elif gpu_mb := request.tries_mb.get("gpu_memory"):
        yield f"    # Slurm asks for GPUs by type. Choose one with at least {gpu_mb[0]} MB."
    yield "    tries=("
    for attempt in range(max(map(len, ladders), default=1)):
        flags = [ladder[min(attempt, len(ladder) - 1)] for ladder in ladders]
        yield f"        {shlex.quote(' '.join(flags))}"
    yield "    )"
    if request.cores and request.one_task_per_node:
        yield "    cores_for=node"
    # Running out of disk or GPU memory looks like any other error.
    retry_any = request.retries("disk") or len(request.gpu_types) > 1
    yield f"    retry_on=${'any_failure' if retry_any else 'out_of_memory'} ;;"
