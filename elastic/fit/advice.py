"""How many GPUs, and what batch?"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from elastic.common.defaults import PRICE_PER_GPU_HOUR
from elastic.common.diagnostics import (
    ASSUMED_PRICE,
    ASSUMPTION,
    KEY_ASSUMPTION,
    Diagnosed,
    Diagnostic,
)
from elastic.common.errors import InputError, require_positive
from elastic.fit.choices import Choice, TrainingRun, best_run, priced
from elastic.fit.planning import Configuration
from elastic.fit.recommendation import Goal, Recommendation, recommend
from elastic.fit.tips import Tip, tips_for
from elastic.profiles.batching import fewest_nodes
from elastic.profiles.measurements import MAX_GPUS
from elastic.profiles.profile import Profile

_DEFAULT_MOST_GPUS = 64
_DEFAULT_SAMPLES = 1e6
_DEFAULT_WATTS = 300.0
STILL_HELPS = 1.1


@dataclass(frozen=True)
class Advice(Diagnosed):
    profile: str
    device: str | None
    samples: float
    price_per_gpu_hour: float
    choices: list[Choice]
    recommendation: Recommendation
    stops_helping_at: int | None
    """No larger count is 10% faster than this one. None if a larger count still gains."""
    to_measure: Configuration | None = None
    """The one point that would show whether a choice beyond the evidence is better."""
    tips: list[Tip] = field(default_factory=list)

    @property
    def chosen(self) -> Choice:
        return next(one for one in self.choices if one.gpus == self.recommendation.gpus)

    def summary(self) -> dict[str, Any]:
        """What `elastic advise --json` prints."""
        to_measure = self.to_measure and self.to_measure._asdict()
        return self._summary("assumptions", "doubts") | {"to_measure": to_measure}


def advise(
    profile: Profile,
    *,
    samples: float | None = None,
    epochs: float | None = None,
    tokens: float | None = None,
    gpus: Sequence[int] | None = None,
    gpus_per_node: int | None = None,
    min_batch: int | None = None,
    max_batch: int | None = None,
    price_per_gpu_hour: float | None = None,
    gpu_watts: float | None = None,
    deadline_s: float | None = None,
    budget: float | None = None,
    min_efficiency: float | None = None,
    others: Sequence[Profile] = (),
) -> Advice:
    """The best batch at each GPU count, and one recommendation for the goals that are given.

    Among `others`, the same workload in mixed precision gives a tip.
    """
    amounts = (
        {"--samples": samples, "--epochs": epochs, "--gpus": min(gpus) if gpus else None}
        | {"--gpus-per-node": gpus_per_node, "--min-batch": min_batch, "--max-batch": max_batch}
        | {"--price": price_per_gpu_hour, "--gpu-watts": gpu_watts, "--deadline": deadline_s}
        | {"--budget": budget, "--min-efficiency": min_efficiency, "--tokens": tokens}
    )
    for option, amount in amounts.items():
        require_positive(option, amount)
    notes: list[Diagnostic] = []
    samples = _work(profile, samples, epochs, tokens, notes)
    price = price_per_gpu_hour or PRICE_PER_GPU_HOUR
    if price_per_gpu_hour is None:
        notes.append(ASSUMED_PRICE)
    if not (gpu_watts or profile.device == "cpu" or any(p.power_w for p in profile.points)):
        gpu_watts = _DEFAULT_WATTS
        notes.append(Diagnostic("fit.assumed_power", ASSUMPTION, watts=gpu_watts))
    reach = profile.coverage
    if gpus_per_node is None:
        gpus_per_node = reach.likely_gpus_per_node
        notes.append(Diagnostic("fit.assumed_node", ASSUMPTION, gpus=gpus_per_node))
    if profile.noise is None and not (min_batch and min_batch == max_batch):
        notes.append(Diagnostic("fit.no_noise_table", KEY_ASSUMPTION))

    most = max(_DEFAULT_MOST_GPUS, reach.max_gpus_across_nodes)
    usual = [profile.min_gpus, profile.supported_gpus, *(2**n for n in range(most.bit_length()))]
    counts = _counts(profile, gpus or usual, notes)
    if counts[-1] > MAX_GPUS:
        raise InputError(f"--gpus must be at most {MAX_GPUS:,}.")

    def run_on(count: int) -> TrainingRun | None:
        nodes = fewest_nodes(count, gpus_per_node)
        return best_run(profile, count, nodes, min_batch, max_batch, samples)

    runs = {count: run_on(count) for count in {profile.min_gpus, *counts}}
    alone = runs[profile.min_gpus]
    if alone is None or not any(runs[count] for count in counts):
        raise InputError(
            f"No allowed batch splits into the local batches that {profile.name} measured, "
            f"{profile.local_range[0]} to {profile.local_range[1]}. Widen the batch range."
        )
    if left_out := [count for count in counts if not runs[count]]:
        least = profile.local_range[0]
        notes.append(Diagnostic("fit.counts_left_out", ASSUMPTION, counts=left_out, least=least))
    choices = [
        priced(profile, count, run, alone, price, gpu_watts)
        for count in counts
        if (run := runs[count])
    ]
    if any(choice.basis in ("assumed", "transferred") for choice in choices):
        notes += [
            Diagnostic("common.stored", ASSUMPTION, text=text) for text in profile.assumptions
        ]
    best_s = min(choice.time_s.value for choice in choices)
    enough = next(choice for choice in choices if choice.time_s.value <= STILL_HELPS * best_s)
    # --gpus may skip a count that does help.
    skipped = (run_on(count) for count in set(usual) - set(counts) if count > enough.gpus)
    stops_helping = enough is not choices[-1] and not any(
        run and STILL_HELPS * run.time_s.value < enough.time_s.value for run in skipped
    )
    pick, beyond = recommend(choices, Goal(deadline_s, budget, min_efficiency))
    chosen = next(choice for choice in choices if choice.gpus == pick.gpus)
    return Advice(
        profile=profile.name,
        device=profile.device,
        samples=samples,
        price_per_gpu_hour=price,
        choices=choices,
        recommendation=pick,
        stops_helping_at=enough.gpus if stops_helping else None,
        diagnostics=notes + profile.diagnostics,
        to_measure=Configuration(beyond.gpus, beyond.nodes, beyond.local_batch) if beyond else None,
        tips=tips_for(profile, chosen, choices, samples, others),
    )


def _counts(profile: Profile, wanted: Sequence[int], notes: list[Diagnostic]) -> list[int]:
    least = profile.min_gpus
    if max(wanted) < least:
        raise InputError(f"{profile.name} does not fit in fewer than {least} GPUs. Raise --gpus.")
    if least > 1:
        notes.append(Diagnostic("fit.fewest_gpus", ASSUMPTION, gpus=least))
    return sorted({count for count in wanted if count >= least})


def _work(
    profile: Profile,
    samples: float | None,
    epochs: float | None,
    tokens: float | None,
    notes: list[Diagnostic],
) -> float:
    amounts = {"--samples": samples, "--epochs": epochs, "--tokens": tokens}
    if len(given := [option for option, amount in amounts.items() if amount]) > 1:
        raise InputError(f"{given[0]} and {given[1]} both give the work. Drop one.")
    if samples:
        return samples
    if tokens:
        if not profile.tokens_per_sample:
            raise InputError(f"{profile.name} does not count tokens. Use --samples.")
        return tokens / profile.tokens_per_sample
    if size := profile.epoch_samples or (profile.setup and profile.setup.workload.epoch_samples):
        if epochs is None:
            notes.append(Diagnostic("fit.assumed_epoch", ASSUMPTION))
        return (epochs or 1) * size
    if epochs:
        raise InputError(
            f"--epochs needs the dataset's size, which {profile.name} lacks. Use --samples."
        )
    notes.append(Diagnostic("fit.assumed_samples", ASSUMPTION, samples=_DEFAULT_SAMPLES))
    return _DEFAULT_SAMPLES
