"""A script that wraps `sbatch`, since Slurm cannot itself retry a job at another size."""

import shlex
from collections.abc import Iterator, Sequence
from importlib.resources import files

from elastic.sizing.settings.requests import Request

_FLAGS = {"memory": "--mem={}M", "disk": "--tmp={}M"}


def can_name(name: str) -> bool:
    return name.isprintable()


def lines(requests: Sequence[Request]) -> Iterator[str]:
    script = files(__package__).joinpath("submit.sh").read_text(encoding="utf-8")
    for line in script.splitlines():
        if line == "# CATEGORIES":
            yield from (f"    {part}" for request in requests for part in _case(request))
        else:
            yield line


def _case(request: Request) -> Iterator[str]:
    tries = {resource: sizes for resource, sizes in request.tries.items() if resource in _FLAGS}
    flags = [[_FLAGS[resource].format(size) for size in sizes] for resource, sizes in tries.items()]
    flags += [[f"--cpus-per-task={request.cores}"]] * bool(request.cores)
    flags += [[f"--gres=gpu:{kind}:1" for kind in request.gpu_types]] * bool(request.gpu_types)
    yield f"({shlex.quote(request.name)})  # {request.remark}"
    if not request.gpu_types and (gpu_mb := request.tries.get("gpu_memory")):
        yield f"    # Slurm asks for GPUs by type. Choose one with at least {gpu_mb[0]} MB."
    yield "    tries=("
    for at in range(max(map(len, flags), default=1)):
        yield "        " + shlex.quote(" ".join(each[min(at, len(each) - 1)] for each in flags))
    yield "    )"
    is_any = len(tries.get("disk", ())) > 1 or len(request.gpu_types) > 1
    yield f"    retry_on=${'any_failure' if is_any else 'out_of_memory'} ;;"
