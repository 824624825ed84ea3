"""The size of a job's work: the samples of an epoch, and the tokens and FLOPs of a sample."""

from typing import TypeVar

from elastic.common.diagnostics import ASSUMPTION, Diagnostic
from elastic.common.errors import InputError, require_positive
from elastic.profiles.measurements import MAX_EPOCH_SAMPLES, Measurements
from elastic.profiles.profile import Profile

Sized = TypeVar("Sized", Measurements, Profile)

_DEFAULT_SAMPLES = 1e6


def with_work_sizes(
    known: Sized,
    epoch_samples: float | None,
    tokens_per_sample: float | None,
    flops_per_sample: float | None = None,
) -> Sized:
    """Measurements or a profile, with the sizes that the user gave in place of their own."""
    require_positive("--tokens-per-sample", tokens_per_sample)
    require_positive("--flops-per-sample", flops_per_sample)
    if epoch_samples is not None and not 1 <= epoch_samples <= MAX_EPOCH_SAMPLES:
        raise InputError(f"--epoch-samples must be a count such as 1.28M, not {epoch_samples:g}.")
    given = {
        "epoch_samples": epoch_samples and round(epoch_samples),
        "tokens_per_sample": tokens_per_sample,
        "flops_per_sample": flops_per_sample,
    }
    update = {name: size for name, size in given.items() if size}
    return known.model_copy(update=update) if update else known


def formula_flops(measurements: Measurements, parameters: int | None) -> float | None:
    """A dense language model's FLOPs for a sample, without attention; or None for another model.

    Each weight takes 2 for a token going forward, 2 going back, and 2 more for its own gradient.
    """
    if not (parameters and measurements.tokens_per_sample):
        return None
    trainable = measurements.trainable_parameters or parameters
    return (4 * parameters + 2 * trainable) * measurements.tokens_per_sample


def work_samples(
    profile: Profile,
    samples: float | None,
    epochs: float | None,
    tokens: float | None,
    notes: list[Diagnostic],
) -> float:
    """The work in samples, however it was given. Assumptions are added to `notes`."""
    amounts = {"--samples": samples, "--epochs": epochs, "--tokens": tokens}
    given = [option for option, amount in amounts.items() if amount]
    if len(given) > 1:
        raise InputError(f"{given[0]} and {given[1]} both give the work. Drop one.")
    if samples:
        return samples
    if tokens:
        if not profile.tokens_per_sample:
            raise InputError(
                f"{profile.name} does not count tokens. Give --tokens-per-sample, or use --samples."
            )
        return tokens / profile.tokens_per_sample
    if size := profile.epoch_samples or (profile.setup and profile.setup.workload.epoch_samples):
        if epochs is None:
            notes.append(Diagnostic("fit.assumed_epoch", ASSUMPTION))
        return (epochs or 1) * size
    if epochs:
        raise InputError(
            f"--epochs needs the dataset's size, which {profile.name} lacks. Give it with "
            "--epoch-samples, or use --samples."
        )
    notes.append(Diagnostic("fit.assumed_samples", ASSUMPTION, samples=_DEFAULT_SAMPLES))
    return _DEFAULT_SAMPLES
