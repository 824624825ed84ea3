"""A profile's `config.yaml`, for `snakemake --workflow-profile`."""

import json
import math
from collections.abc import Iterator, Sequence
from importlib.resources import files

from elastic.sizing.logs.snakemake import DECIMAL_MB
from elastic.sizing.settings.requests import TaskRequest
from elastic.sizing.usage import POOLED

_KEYS = {"memory": "mem_mb", "disk": "disk_mb", "gpu_memory": "gpu_mem_mb"}
_TEMPLATE_WORDS = {"<", "__definitions__", "__variables__"}


def can_name(name: str) -> bool:
    """Snakemake runs a key that starts with ?, and turns the rest into RULE:RESOURCE=CODE."""
    is_special = name.startswith(("-", "?")) or name in _TEMPLATE_WORDS or {":", "="} & set(name)
    return name.isprintable() and not is_special


def lines(requests: Sequence[TaskRequest]) -> Iterator[str]:
    yield "# Written by elastic size. Save it as profiles/default/config.yaml, by the Snakefile."
    yield "# Snakemake retries any failure, each time at the next size."
    retries = max((request.retries for request in requests), default=0)
    yield f"retries: &retries {retries}"
    sections = {key: body for key, body in _sections(requests).items() if body}
    if [request.name for request in requests] == [POOLED]:
        (pool,) = requests
        threads = f" Give each rule {pool.cores} as its threads." * bool(pool.cores)
        yield f"# {pool.remark}{threads}"
    for key, body in sections.items():
        yield f"{key}: &{key}"
        yield from (f"  {line}" for line in body)

    yield ""
    yield "# The rest keeps all that --profile sets, other than these sizes."
    yield "__use_yte__: true"
    yield "__variables__:"
    yield "  sizes:"
    yield from (f"    {key}: *{key}" for key in ("retries", *sections))
    yield "__definitions__:"
    yield "  - |"
    code = files(__package__).joinpath("layering.py.txt").read_text(encoding="utf-8")
    yield from (f"    {line}" for line in code.splitlines() if line)
    yield '"?if True": "?layered(sizes)"'


def _sections(requests: Sequence[TaskRequest]) -> dict[str, list[str]]:
    if [request.name for request in requests] == [POOLED]:
        return {"default-resources": list(_resources(requests[0]))}
    resources = []
    for request in requests:
        if request.tries:
            resources.append(f"{_key(request.name)}:  # {request.remark}")
            resources += [f"  {line}" for line in _resources(request)]
    threads = [f"{_key(request.name)}: {request.cores}" for request in requests if request.cores]
    return {"set-threads": threads, "set-resources": resources}


def _key(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)


def _resources(request: TaskRequest) -> Iterator[str]:
    for resource, sizes_mib in request.tries.items():
        sizes = [math.ceil(size / DECIMAL_MB) for size in sizes_mib]
        value = f'"{sizes}[min(attempt, {len(sizes)}) - 1]"' if len(sizes) > 1 else sizes[0]
        yield f"{_KEYS[resource]}: {value}  # {', '.join(map(str, sizes_mib))} MiB"
    if "memory" in request.tries:
        yield 'mem_mb_per_cpu: "None"  # executors would take it in place of mem_mb'
