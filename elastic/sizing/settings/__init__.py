"""The advice as settings for a scheduler, with the rule that retries a task at the next size."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

from elastic.common.diagnostics import WARNING, Diagnosed, Diagnostic
from elastic.common.errors import require_known
from elastic.sizing.advice import Sizing
from elastic.sizing.diagnostics import by_category
from elastic.sizing.settings import nextflow, slurm, snakemake
from elastic.sizing.settings.requests import requests_in

Scheduler: TypeAlias = Literal["nextflow", "snakemake", "slurm"]

_WRITERS = {"nextflow": nextflow, "snakemake": snakemake, "slurm": slurm}
_LEAST_MEMORY_MB = 64
_MOST_SLOWED = 0.05


@dataclass(frozen=True)
class Settings(Diagnosed):
    """The `text` of a scheduler's settings, with `warnings` about what they cannot express."""

    text: str


def settings_for(
    sizing: Sizing, scheduler: Scheduler, *, gpu_types: Mapping[float, str] | None = None
) -> Settings:
    """`gpu_types` names the kind of GPU, or MIG slice, that each size of GPU memory stands for."""
    require_known("--emit", scheduler, _WRITERS)
    writer = _WRITERS[scheduler]
    allocations, notes = [*by_category(sizing.allocations), *sizing.whole_names], []
    if sizing.whole_names and scheduler != "slurm":
        allocations = [a for a in allocations if not a.part_of]
        names = list(dict.fromkeys(a.category for a in sizing.whole_names))
        notes.append(
            Diagnostic("sizing.one_setting_a_name", WARNING, scheduler=scheduler, names=names)
        )
    requests = requests_in(allocations, gpu_types or {})
    if scheduler != "nextflow" and (
        unheld := [r.name for r in requests if r.cores and "memory" not in r.tries]
    ):
        notes.append(Diagnostic("sizing.cores_without_memory", WARNING, names=unheld))
    if misnamed := [request.name for request in requests if not writer.can_name(request.name)]:
        notes.append(
            Diagnostic("sizing.unusable_names", WARNING, scheduler=scheduler, names=misnamed)
        )
        requests = [request for request in requests if writer.can_name(request.name)]
    if tiny := [r.name for r in requests if 0 < r.tries.get("memory", [0])[0] < _LEAST_MEMORY_MB]:
        notes.append(
            Diagnostic("sizing.tiny_memory", WARNING, least_mb=_LEAST_MEMORY_MB, names=tiny)
        )
    if slowed := [
        f"{a.category} ({a.in_sample.recommended.retry_rate:.0%} want up to {a.maximum:g})"
        for a in by_category(sizing.allocations)
        if a.resource == "cores" and a.in_sample.recommended.retry_rate > _MOST_SLOWED
    ]:
        notes.append(Diagnostic("sizing.slowed", WARNING, categories=slowed))
    return Settings("\n".join(writer.lines(requests)) + "\n", diagnostics=notes)
