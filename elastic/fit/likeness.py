"""What each profile is of, and whether several are of the same work."""

from collections.abc import Sequence
from dataclasses import dataclass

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


def unlikeness_warnings(profiles: Sequence[Profile]) -> list[str]:
    first, *others = map(WorkloadFacts.of, profiles)
    said = []
    for other in others:
        pair = f"{first.name} and {other.name}"
        # `bert.a100` and `bert.h100` are one workload, by their names.
        stems = {one.name.rpartition(".")[0] for one in (first, other)}
        if found := differences(first, other):
            said.append(
                f"The workloads of {pair} differ: they have {', and '.join(found)}. So a sample "
                "of one is not a sample of the other."
            )
        elif not is_shown_alike(first, other) and (len(stems) > 1 or "" in stems):
            said.append(
                f"Nothing shows that {pair} are the same workload. If the workloads differ, their "
                "speeds do not compare."
            )
        if (first.device == "cpu") != (other.device == "cpu"):
            said.append(f"Of {pair}, only one was measured on CPU workers.")
        if {first.synthetic_data, other.synthetic_data} == {True, False}:
            said.append(f"Of {pair}, only one was timed with its data loading.")
    return said
