"""A script that wraps `sbatch`, since Slurm cannot itself retry a job at another size."""

import shlex
from collections.abc import Iterator, Sequence
from importlib.resources import files

from elastic.sites.slurm import sbatch
from elastic.sizing.settings.requests import TaskRequest


def can_name(name: str) -> bool:
    return name.isprintable()


def lines(requests: Sequence[TaskRequest]) -> Iterator[str]:
    script = files(__package__).joinpath("submit.sh").read_text(encoding="utf-8")
    for line in script.splitlines():
        if line == "# CATEGORIES":
            yield from (f"        {part}" for request in requests for part in _case(request))
        else:
            yield line


def _case(request: TaskRequest) -> Iterator[str]:
    tries = {name: sizes for name, sizes in request.tries.items() if name in sbatch.SIZE_FLAGS}
    flags = [list(map(sbatch.SIZE_FLAGS[name].format, sizes)) for name, sizes in tries.items()]
    flags += [[sbatch.cores_flag(request.cores)]] if request.cores else []
    gpu_flags = [sbatch.gpu_flag(gpu_type, request.gpus) for gpu_type in request.gpu_types]
    flags += [gpu_flags] * bool(gpu_flags)
    yield f"({shlex.quote(request.name)})  # {request.remark}"
    if not request.gpu_types and (gpu_mb := request.tries.get("gpu_memory")):
        yield f"    # Slurm asks for GPUs by type. Choose one with at least {gpu_mb[0]} MB."
    yield "    tries=("
    for at in range(max(map(len, flags), default=1)):
        yield "        " + shlex.quote(" ".join(each[min(at, len(each) - 1)] for each in flags))
    yield "    )"
    if request.cores and request.one_task_a_node:
        yield "    cores_for=node"
    is_any = len(tries.get("disk", ())) > 1 or len(request.gpu_types) > 1
    yield f"    retry_on=${'any_failure' if is_any else 'out_of_memory'} ;;"
