"""What a category asks for at each try, of all resources together."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from elastic.common.phrases import counted
from elastic.sizing.allocation import Allocation


@dataclass(frozen=True)
class TaskRequest:
    name: str
    tries: dict[str, list[int]]
    """MB of each resource but cores. A list's last size holds for any further try."""
    cores: int | None
    """These never rise: too few slow a task down, but do not fail it."""
    remark: str
    """Holds none of the user's text, so is safe in a comment."""
    gpu_types: list[str] = field(default_factory=list)
    """For each try of GPU memory, if all are named."""
    gpus: int = 1
    """On a node."""
    one_task_a_node: bool = False
    """Then `cores` are a whole node's, however many tasks the job asked Slurm for."""

    @property
    def retries(self) -> int:
        return max(map(len, self.tries.values()), default=1) - 1


def requests_in(
    allocations: Iterable[Allocation], gpu_types: Mapping[float, str]
) -> list[TaskRequest]:
    categories: dict[str, dict[str, Allocation]] = {}
    for allocation in allocations:
        categories.setdefault(allocation.category, {})[allocation.resource] = allocation
    return [_request(name, categories[name], gpu_types) for name in sorted(categories)]


def _request(
    name: str, sized: dict[str, Allocation], gpu_types: Mapping[float, str]
) -> TaskRequest:
    sizes = {resource: [*a.tries, *a.fallbacks] for resource, a in sized.items()}
    cores, gpu_mb = sizes.pop("cores", None), sizes.get("gpu_memory", [])
    remarks = [f"From {counted(max(a.count for a in sized.values()), 'task')}"]
    remarks += ["too few to trust"] * all(a.too_few_tasks for a in sized.values())
    remarks += ["usage has drifted"] * any(a.drift for a in sized.values())
    remarks += ["killed tasks' needs are assumed"] * any(a.assumed_peaks for a in sized.values())
    worse = [resource for resource, a in sized.items() if a.worse_than_requested]
    remarks += [f"wastes more {' and '.join(worse)} than the log's requests"] * bool(worse)
    return TaskRequest(
        name,
        {resource: list(map(math.ceil, tries)) for resource, tries in sizes.items()},
        math.ceil(cores[0]) if cores else None,
        "; ".join(remarks) + ".",
        [gpu_types[size] for size in gpu_mb] if set(gpu_mb) <= gpu_types.keys() else [],
        max(a.gpus or 1 for a in sized.values()),
        all(a.one_task_a_node for a in sized.values()),
    )
