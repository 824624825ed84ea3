"""What each profile is of, and whether several are of the same work."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from elastic.common.diagnostics import WARNING, Diagnostic
from elastic.profiles.profile import Profile

_SAME_SIZE = 1.01  # a count that was typed in is rounded
_OF_THE_WORK = {"seq_len": "sequence lengths", "image_size": "image sizes"}


@dataclass(frozen=True)
class WorkloadFacts:
    """None is not known."""

    name: str
    model: str | None
    parameters: int | None
    seq_len: int | None
    image_size: int | None
    precision: str | None
    strategy: str | None
    device: str | None
    hardware: str | None
    synthetic_data: bool | None

    @classmethod
    def of(cls, profile: Profile) -> "WorkloadFacts":
        setup, workload = profile.setup, profile.setup and profile.setup.workload
        tokens = profile.tokens_per_sample
        return cls(
            name=profile.name,
            model=workload.model if workload else None,
            parameters=profile.parameters,
            seq_len=(workload and workload.seq_len) or (round(tokens) if tokens else None),
            image_size=workload.image_size if workload else None,
            precision=workload.precision if workload else None,
            strategy="fsdp" if profile.sharding else workload.strategy if workload else None,
            device=profile.device,
            hardware=setup.hardware.device_name if setup else None,
            synthetic_data=workload.synthetic_data if workload else None,
        )


def differences(first: WorkloadFacts, other: WorkloadFacts) -> list[str]:
    """What keeps a sample of the one from being a sample of the other."""
    said = []
    if first.parameters and other.parameters:
        fewer, more = sorted((first.parameters, other.parameters))
        if more > _SAME_SIZE * fewer:
            said.append(f"models of {first.parameters:,} and {other.parameters:,} parameters")
    elif first.model and other.model and first.model != other.model:
        said.append(f"the models {first.model} and {other.model}")
    for field, what in _OF_THE_WORK.items():
        ours, theirs = getattr(first, field), getattr(other, field)
        if ours and theirs and ours != theirs:
            said.append(f"{what} of {ours:,} and {theirs:,}")
    return said


def is_shown_alike(first: WorkloadFacts, other: WorkloadFacts) -> bool:
    is_known = (first.parameters and other.parameters) or (first.model and other.model)
    return bool(is_known) and not differences(first, other)


def unlikeness_warnings(profiles: Sequence[Profile]) -> Iterator[Diagnostic]:
    """Why the speeds of the other profiles may not compare with those of the first."""
    first, *others = map(WorkloadFacts.of, profiles)
    for other in others:
        pair = first.name, other.name
        # `bert.a100` and `bert.h100` are one workload, by their names.
        stems = {name.rpartition(".")[0] for name in pair}
        if found := differences(first, other):
            yield Diagnostic("fit.unlike_workloads", WARNING, pair=pair, differences=found)
        elif not is_shown_alike(first, other) and (len(stems) > 1 or "" in stems):
            yield Diagnostic("fit.maybe_unlike", WARNING, pair=pair)
        if (first.device == "cpu") != (other.device == "cpu"):
            yield Diagnostic("fit.one_on_cpu", WARNING, pair=pair)
        if {first.synthetic_data, other.synthetic_data} == {True, False}:
            yield Diagnostic("fit.one_with_data", WARNING, pair=pair)
