"""A profile's `config.yaml`, for `snakemake --workflow-profile`."""

import json
import math
from collections.abc import Iterator, Sequence

from elastic.sizing.logs.snakemake import DECIMAL_MB
from elastic.sizing.settings.requests import TaskRequest
from elastic.sizing.usage import POOLED

_KEYS = {"memory": "mem_mb", "disk": "disk_mb", "gpu_memory": "gpu_mem_mb"}


def can_name(name: str) -> bool:
    """Snakemake turns a key into the option RULE:RESOURCE=CODE, where no quoting survives."""
    return name.isprintable() and not (name.startswith("-") or {":", "="} & set(name))


def lines(requests: Sequence[TaskRequest]) -> Iterator[str]:
    yield "# Written by elastic size. Save it as profiles/default/config.yaml, by the Snakefile."
    yield "# Snakemake retries any failure, each time at the next size."
    yield f"retries: {max((request.retries for request in requests), default=0)}"
    if [request.name for request in requests] == [POOLED]:
        (pool,) = requests
        yield f"# {pool.remark}" + f" Give each rule {pool.cores} as its threads." * bool(
            pool.cores
        )
        yield from ["default-resources:"] * bool(pool.tries)
        yield from (f"  {line}" for line in _resources(pool))
        return
    if threaded := [request for request in requests if request.cores]:
        yield "set-threads:"
        yield from (f"  {_key(request.name)}: {request.cores}" for request in threaded)
    if sized := [request for request in requests if request.tries]:
        yield "set-resources:"
        for request in sized:
            yield f"  {_key(request.name)}:  # {request.remark}"
            yield from (f"    {line}" for line in _resources(request))


def _key(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)


def _resources(request: TaskRequest) -> Iterator[str]:
    for resource, sizes_mib in request.tries.items():
        sizes = [math.ceil(size / DECIMAL_MB) for size in sizes_mib]
        value = f'"{sizes}[min(attempt, {len(sizes)}) - 1]"' if len(sizes) > 1 else sizes[0]
        yield f"{_KEYS[resource]}: {value}  # {', '.join(map(str, sizes_mib))} MiB"
