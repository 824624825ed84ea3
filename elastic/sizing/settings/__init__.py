"""The advice as settings for a scheduler, with the rule that retries a task at the next size."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

from elastic.errors import require_known
from elastic.phrases import first_few
from elastic.sizing.advice import Sizing
from elastic.sizing.notes import by_category
from elastic.sizing.settings import nextflow, slurm, snakemake
from elastic.sizing.settings.requests import requests_in

Scheduler: TypeAlias = Literal["nextflow", "snakemake", "slurm"]

_WRITERS = {"nextflow": nextflow, "snakemake": snakemake, "slurm": slurm}
_LEAST_MEMORY_MB = 64
_MOST_SLOWED = 0.05


@dataclass(frozen=True)
class Settings:
    text: str
    warnings: tuple[str, ...]


def settings_for(
    sizing: Sizing, scheduler: Scheduler, *, gpu_types: Mapping[float, str] | None = None
) -> Settings:
    """`gpu_types` names the kind of GPU, or MIG slice, that each size of GPU memory stands for."""
    require_known("--emit", scheduler, _WRITERS)
    writer = _WRITERS[scheduler]
    allocations, warnings = [*by_category(sizing.allocations), *sizing.whole_names], []
    if sizing.whole_names and scheduler != "slurm":
        allocations = [a for a in allocations if not a.part_of]
        names = list(dict.fromkeys(a.category for a in sizing.whole_names))
        warnings.append(
            f"{scheduler} has one setting for a name, so {first_few(names)} is sized over all its "
            "counts of GPUs, and may waste more than the table says. Give each count its own name."
        )
    requests = requests_in(allocations, gpu_types or {})
    if scheduler != "nextflow" and (
        unheld := [r.name for r in requests if r.cores and "memory" not in r.tries]
    ):
        warnings.append(
            f"Cores are set and memory is not for {first_few(unheld)}. Where memory is given for "
            "each CPU, it changes with them. Size memory too, or ask for it by the node."
        )
    if misnamed := [request.name for request in requests if not writer.can_name(request.name)]:
        warnings.append(
            f"Left out {first_few(misnamed)}: {scheduler} takes no such name. Shorten the names "
            "with --category-pattern."
        )
        requests = [request for request in requests if writer.can_name(request.name)]
    if tiny := [r.name for r in requests if 0 < r.tries.get("memory", [0])[0] < _LEAST_MEMORY_MB]:
        warnings.append(
            f"Under {_LEAST_MEMORY_MB} MB of memory, as for {first_few(tiny)}, may not hold a "
            "task's shell or container. To leave room, give --resolution memory=128."
        )
    if slowed := [
        f"{a.category} ({a.in_sample.recommended.retry_rate:.0%} want up to {a.maximum:g})"
        for a in by_category(sizing.allocations)
        if a.resource == "cores" and a.in_sample.recommended.retry_rate > _MOST_SLOWED
    ]:
        warnings.append(
            f"Tasks that want more cores get no retry, and run slower: {first_few(slowed)}. To "
            "cover more of them, give --max-retry-rate 5%."
        )
    return Settings("\n".join(writer.lines(requests)) + "\n", tuple(warnings))
