"""What workload each profile was measured on, and whether several profiles share one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from elastic.common.diagnostics import WARNING, Diagnostic
from elastic.profiles.profile import Profile

_SAME_SIZE_RATIO = 1.01  # a parameter count that was typed in is rounded
_SAMPLE_SIZES = {"seq_len": "sequence lengths", "image_size": "image sizes"}


@dataclass(frozen=True)
class WorkloadFacts:
    """The model, inputs and hardware behind a profile. What is not known is None."""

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
    trainable_parameters: int | None = None
    """Set only if some weights are frozen."""
    layout: str | None = None
    """How GPUs share a batch, as in `tp 4`. None if they do not."""

    @classmethod
    def of(cls, profile: Profile) -> "WorkloadFacts":
        """The facts that a profile holds."""
        setup, workload = profile.setup, profile.setup and profile.setup.workload
        strategy = workload.strategy if workload else None
        tokens, trainable = profile.tokens_per_sample, profile.trainable_parameters
        largest = max(profile.points, key=lambda point: point.replica_gpus, default=None)
        return cls(
            name=profile.name,
            model=workload.model if workload else None,
            parameters=profile.parameters,
            seq_len=(workload and workload.seq_len) or (round(tokens) if tokens else None),
            image_size=workload.image_size if workload else None,
            precision=workload.precision if workload else None,
            strategy=profile.sharding.stage if profile.sharding else strategy,
            device=profile.device,
            hardware=setup.hardware.device_name if setup else profile.gpu_type,
            synthetic_data=workload.synthetic_data if workload else None,
            trainable_parameters=None if trainable == profile.parameters else trainable,
            layout=largest.layout if largest else None,
        )

    def differences(self, other: "WorkloadFacts") -> list[str]:
        """A phrase for each known thing that makes a sample of the two workloads unequal."""
        phrases = []
        if self.parameters and other.parameters:
            fewer, more = sorted((self.parameters, other.parameters))
            if more > _SAME_SIZE_RATIO * fewer:
                phrases.append(f"models of {self.parameters:,} and {other.parameters:,} parameters")
        elif self.model and other.model and self.model != other.model:
            phrases.append(f"the models {self.model} and {other.model}")
        trained = [one.trainable_parameters or one.parameters or 0 for one in (self, other)]
        if not phrases and min(trained) and max(trained) > _SAME_SIZE_RATIO * min(trained):
            phrases.append("{:,} and {:,} trainable parameters".format(*trained))
        for field, what in _SAMPLE_SIZES.items():
            ours, theirs = getattr(self, field), getattr(other, field)
            if ours and theirs and ours != theirs:
                phrases.append(f"{what} of {ours:,} and {theirs:,}")
        return phrases

    def is_known_to_match(self, other: "WorkloadFacts") -> bool:
        """Whether both name or count their model, and nothing known about them differs."""
        is_known = (self.parameters and other.parameters) or (self.model and other.model)
        return bool(is_known) and not self.differences(other)


def mismatch_warnings(profiles: Sequence[Profile]) -> Iterator[Diagnostic]:
    """Why the speeds of the other profiles may not compare with those of the first."""
    first, *others = map(WorkloadFacts.of, profiles)
    for other in others:
        pair = first.name, other.name
        # `bert.a100` and `bert.h100` are one workload, by their names.
        stems = {name.rpartition(".")[0] for name in pair}
        if found := first.differences(other):
            yield Diagnostic("fit.unlike_workloads", WARNING, pair=pair, differences=found)
        elif not first.is_known_to_match(other) and (len(stems) > 1 or "" in stems):
            yield Diagnostic("fit.maybe_unlike", WARNING, pair=pair)
        if (first.device == "cpu") != (other.device == "cpu"):
            yield Diagnostic("fit.one_on_cpu", WARNING, pair=pair)
        if {first.synthetic_data, other.synthetic_data} == {True, False}:
            yield Diagnostic("fit.one_with_data", WARNING, pair=pair)
