"""Advice from one profile: how many GPUs and what batch, for a deadline, budget or efficiency."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from elastic.common.defaults import PRICE_PER_GPU_HOUR
from elastic.common.diagnostics import (
    ASSUMPTION,
    KEY_ASSUMPTION,
    Diagnosed,
    Diagnostic,
)
from elastic.common.errors import InputError, require_positive
from elastic.common.formatting import format_exact_duration
from elastic.common.money import DOLLARS, assumed_price, exact_money, require_currency
from elastic.fit.choices import RESTS_ON_A_LINK, Choice, Estimate, TrainingRun, best_run, to_choice
from elastic.fit.planning import Configuration
from elastic.fit.tips import Tip, TipFinder
from elastic.fit.work import with_work_sizes, work_samples
from elastic.profiles.batching import fewest_nodes
from elastic.profiles.gpu_types import gpu_type_of
from elastic.profiles.measurements import MAX_GPUS
from elastic.profiles.profile import Profile

_DEFAULT_MAX_GPUS = 64
_MOST_GPUS_FOR_A_DEADLINE = 4096
_DEFAULT_WATTS = 300.0
_DEFAULT_EFFICIENCY = 0.7
_WORTH_MEASURING = 1.05
HELPFUL_SPEEDUP = 1.1
"""More GPUs are said to help if they are this many times as fast."""


class Goal(NamedTuple):
    """What the user asked of a run. A **shortfall** is the factor by which one misses it.

    That is the worst over the deadline, the budget and the efficiency, so at most 1 meets them all.
    """

    deadline_s: float | None
    budget: float | None
    min_efficiency: float | None

    def or_default(self) -> "Goal":
        """This goal, or the default floor of efficiency if nothing was asked."""
        return self if any(self) else self._replace(min_efficiency=_DEFAULT_EFFICIENCY)

    def objective(self, choice: Choice) -> Estimate:
        """What should be least once the goal is met: cost with a deadline, and otherwise time."""
        return choice.cost if self.deadline_s else choice.time_s

    def shortfall(self, choice: Choice) -> float:
        """The shortfall of a choice as it is predicted."""
        return self.shortfall_of(choice.time_s.value, choice.cost.value, choice.efficiency.value)

    def shortfall_at_worst(self, choice: Choice) -> float:
        """The shortfall of a choice whose time and cost are at the high ends of their intervals."""
        return self.shortfall_of(choice.time_s.high, choice.cost.high, choice.efficiency.value)

    def shortfall_at_best(self, choice: Choice) -> float:
        """The shortfall of a choice at the good end of each of its intervals."""
        return self.shortfall_of(choice.time_s.low, choice.cost.low, choice.efficiency.high)

    def shortfall_of(self, time_s: float, cost: float, efficiency: float = 1.0) -> float:
        """The shortfall of a run with these figures."""
        return max(
            time_s / self.deadline_s if self.deadline_s else 0,
            cost / self.budget if self.budget else 0,
            (self.min_efficiency or 0) / efficiency,
        )

    def in_words(self, currency: str) -> str:
        """The goal as what a run does, such as "meets the deadline of 12 h"."""
        clauses = (
            self.deadline_s and f"meets the deadline of {format_exact_duration(self.deadline_s)}",
            self.budget and f"stays within the budget of {exact_money(self.budget, currency)}",
            self.min_efficiency and f"is at least {self.min_efficiency:.0%} efficient",
        )
        return " and ".join(clause for clause in clauses if clause)


@dataclass(frozen=True)
class Recommendation:
    """The GPU count and global batch to use. If none `meets_goal`, these come nearest."""

    gpus: int
    batch: int
    meets_goal: bool
    reason: str
    """Why this count was chosen, as a clause."""


@dataclass(frozen=True)
class Advice(Diagnosed):
    """The answer of `advise`, with its `assumptions` and its `doubts`."""

    profile: str
    """The profile's name."""
    device: str | None
    samples: float
    """The work that the times and costs are for."""
    price_per_gpu_hour: float
    choices: list[Choice]
    """The best run on each GPU count, fewest GPUs first."""
    recommendation: Recommendation
    stops_helping_at: int | None
    """The count past which none is 10% faster. None if the largest count still gains."""
    to_measure: Configuration | None = None
    """The one point that would show whether a choice beyond the measurements is better."""
    tips: list[Tip] = field(default_factory=list)
    goal: str = ""
    """What was asked of the run, as in "meets the deadline of 12 h"."""
    overhead_share: float | None = None
    """The share of each time that is for validation and checkpoints. None if they are left out."""
    currency: str = DOLLARS

    @property
    def chosen(self) -> Choice:
        """The choice that is recommended."""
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
    epoch_samples: float | None = None,
    tokens_per_sample: float | None = None,
    overhead_share: float | None = None,
    currency: str = DOLLARS,
) -> Advice:
    """Find the best batch at each GPU count, and recommend one count.

    With a deadline that is the cheapest count that meets every goal, and otherwise the fastest.

    Args:
        profile: How the workload scales.
        samples: The work, in samples. The default is one epoch if that is known, or a million.
        epochs: The work in epochs, in place of `samples`.
        tokens: The work in tokens, in place of `samples`.
        gpus: The counts to compare. The default is the powers of two up to 64, or up to as many
            as were measured or as a deadline needs.
        gpus_per_node: The size of a node. The default is as measured, or 8.
        min_batch: The least global batch.
        max_batch: The largest global batch. With neither, an estimate's own batch is kept.
        price_per_gpu_hour: The price behind each cost. The default is 2.
        gpu_watts: One GPU's power. The default is as measured, or its type's limit, or 300.
        deadline_s: The time within which the run must end.
        budget: The most that the run may cost.
        min_efficiency: The least speed-up for each GPU. With no goal at all, it is 0.7.
        others: More profiles. One of the same workload in mixed precision gives a tip.
        epoch_samples: The samples in an epoch, in place of the profile's.
        tokens_per_sample: The mean tokens in a sample, in place of the profile's.
        overhead_share: The share of the whole run's time that validation and checkpoints take.
            By default they are left out.
        currency: That of the price and the budget, as a code such as `EUR`.

    Returns:
        A `Choice` for each count, the recommendation, and tips.

    Raises:
        InputError: If an argument is impossible, or no allowed batch can run.
    """
    require_currency(currency)
    amounts = (
        {"--samples": samples, "--epochs": epochs, "--gpus": min(gpus) if gpus else None}
        | {"--gpus-per-node": gpus_per_node, "--min-batch": min_batch, "--max-batch": max_batch}
        | {"--price": price_per_gpu_hour, "--gpu-watts": gpu_watts, "--deadline": deadline_s}
        | {"--budget": budget, "--min-efficiency": min_efficiency, "--tokens": tokens}
    )
    for option, amount in amounts.items():
        require_positive(option, amount)
    if min_efficiency and min_efficiency > 1:
        raise InputError(f"--min-efficiency is a share, such as 0.8, not {min_efficiency:g}.")
    if overhead_share is not None and not 0 <= overhead_share < 1:
        raise InputError("--overhead is a share of the run's time, such as 10% or 0.1.")

    notes: list[Diagnostic] = []
    profile = with_work_sizes(profile, epoch_samples, tokens_per_sample)
    samples = work_samples(profile, samples, epochs, tokens, notes)
    # The overhead takes as long as so many more samples would.
    work = samples / (1 - (overhead_share or 0))
    price = price_per_gpu_hour or PRICE_PER_GPU_HOUR
    if price_per_gpu_hour is None:
        notes.append(assumed_price(currency))
    if not (gpu_watts or profile.device == "cpu" or any(p.power_w for p in profile.points)):
        known_type = gpu_type_of(profile.gpu_type or "")
        gpu_watts = known_type.watts if known_type else _DEFAULT_WATTS
        notes.append(Diagnostic("fit.assumed_power", ASSUMPTION, watts=gpu_watts))
    if gpus_per_node is None:
        gpus_per_node = profile.coverage.likely_gpus_per_node
        notes.append(Diagnostic("fit.assumed_node", ASSUMPTION, gpus=gpus_per_node))
    if profile.planned_batch and not (min_batch or max_batch):
        min_batch = max_batch = profile.planned_batch
        notes.append(Diagnostic("fit.planned_batch", ASSUMPTION, batch=min_batch))
    if profile.noise is None and not (min_batch and min_batch == max_batch):
        notes.append(Diagnostic("fit.no_noise_table", KEY_ASSUMPTION))

    default_counts = usual_counts(profile, _DEFAULT_MAX_GPUS)
    counts = _usable_counts(profile, gpus or default_counts, notes)

    def run_on(count: int) -> TrainingRun | None:
        nodes = fewest_nodes(count, gpus_per_node)
        return best_run(profile, count, nodes, min_batch, max_batch, work)

    runs = {count: run_on(count) for count in counts}
    if deadline_s and not gpus:
        runs |= _larger_runs(runs, run_on, deadline_s)
    baseline = runs.get(profile.min_gpus) or run_on(profile.min_gpus)
    if baseline is None or not any(runs.values()):
        raise InputError(
            f"No allowed batch splits into the local batches that {profile.name} measured, "
            f"{profile.local_range[0]} to {profile.local_range[1]}. Widen the batch range."
        )
    if left_out := [count for count in counts if not runs[count]]:
        least = profile.local_range[0]
        notes.append(Diagnostic("fit.counts_left_out", ASSUMPTION, counts=left_out, least=least))
    choices = [to_choice(profile, run, baseline, price, gpu_watts) for run in runs.values() if run]
    if profile.replica_gpus > 1 or any(choice.basis in RESTS_ON_A_LINK for choice in choices):
        notes += [Diagnostic("common.stored", ASSUMPTION, text=one) for one in profile.assumptions]
    if not profile.times_optimizer and any(choice.passes > 1 for choice in choices):
        notes.append(Diagnostic("fit.optimizer_each_pass", ASSUMPTION))

    quickest_s = min(choice.time_s.value for choice in choices)
    enough = next(one for one in choices if one.time_s.value <= HELPFUL_SPEEDUP * quickest_s)
    # --gpus may skip a count that does help.
    skipped = (run_on(count) for count in set(default_counts) - set(runs) if count > enough.gpus)
    more_help = enough is choices[-1] or any(
        run and HELPFUL_SPEEDUP * run.time_s.value < enough.time_s.value for run in skipped
    )

    goal = Goal(deadline_s, budget, min_efficiency).or_default()
    chosen, recommendation = _recommend(choices, goal, currency)
    return Advice(
        profile=profile.name,
        device=profile.device,
        samples=samples,
        price_per_gpu_hour=price,
        choices=choices,
        recommendation=recommendation,
        stops_helping_at=None if more_help else enough.gpus,
        diagnostics=notes + profile.diagnostics,
        to_measure=_worth_measuring(choices, chosen, goal),
        tips=TipFinder(profile, chosen, work).find(choices, others),
        goal=goal.in_words(currency),
        currency=currency,
        overhead_share=overhead_share,
    )


def usual_counts(profile: Profile, most: int) -> list[int]:
    """The GPU counts worth comparing: doublings up to `most`, and those that bound the points."""
    most, size = max(most, profile.coverage.max_gpus_across_nodes), profile.replica_gpus
    counts = {profile.min_gpus, profile.supported_gpus}
    counts |= {size * replicas for replicas in powers_of_two(most // size)}
    counts |= {p.gpus for p in profile.points if p.gpus < size or p.basis != "measured"}
    return sorted(count for count in counts if count >= profile.min_gpus)


def _larger_runs(
    runs: dict[int, TrainingRun | None],
    run_on: Callable[[int], TrainingRun | None],
    deadline_s: float,
) -> dict[int, TrainingRun]:
    """Runs on twice as many GPUs, and so on, for as long as none is in time and more still help."""
    larger, count = {}, 2 * max(runs)
    quickest_s = min((run.time_s.value for run in runs.values() if run), default=0.0)
    while quickest_s > deadline_s and count <= _MOST_GPUS_FOR_A_DEADLINE:
        run = run_on(count)
        if not run or HELPFUL_SPEEDUP * run.time_s.value > quickest_s:
            break
        larger[count], quickest_s, count = run, run.time_s.value, 2 * count
    return larger


def powers_of_two(most: int) -> list[int]:
    """The GPU counts 1, 2, 4 and so on that are at most `most`."""
    return [2**power for power in range(most.bit_length())]


def evidence_for(choices: Sequence[Choice]) -> str:
    """What the supported choices rest on, as a sentence names it."""
    return "estimates" if any(one.basis == "estimated" for one in choices) else "measurements"


def _recommend(
    choices: Sequence[Choice], goal: Goal, currency: str
) -> tuple[Choice, Recommendation]:
    """The best choice for a goal, among those that measurements support if there are any."""
    allowed = [choice for choice in choices if choice.is_supported] or choices
    where = f" within the {evidence_for(choices)}" if len(allowed) < len(choices) else ""
    safe = [choice for choice in allowed if goal.shortfall_at_worst(choice) <= 1]
    meeting = safe or [choice for choice in allowed if goal.shortfall(choice) <= 1]
    if meeting:
        best = min(meeting, key=lambda choice: goal.objective(choice).value)
        quality = "cheapest" if goal.deadline_s else "fastest"
        reason = f"the {quality}{where} that {goal.in_words(currency)}"
        if goal.deadline_s or goal.budget:
            reason += f", {'even at' if safe else 'but not at'} the slow end of its interval"
    else:
        best = min(allowed, key=goal.shortfall)
        reason = f"none{where} {goal.in_words(currency)}; this is nearest"
    return best, Recommendation(best.gpus, best.batch, bool(meeting), reason)


def _worth_measuring(choices: Sequence[Choice], chosen: Choice, goal: Goal) -> Configuration | None:
    """The point of the best choice beyond the measurements that might beat the chosen one."""
    if not chosen.is_supported:
        return None
    # These go by their predictions, since measuring is what would narrow their intervals.
    rivals = [c for c in choices if not c.is_supported and goal.shortfall(c) <= 1]
    to_beat = goal.objective(chosen).value
    if goal.shortfall_at_worst(chosen) <= 1:
        rivals = [c for c in rivals if _WORTH_MEASURING * goal.objective(c).value <= to_beat]
    elif goal.shortfall(chosen) <= 1:  # with no margin, so a better or a safer run would be news
        rivals = [
            c
            for c in rivals
            if goal.objective(c).value < to_beat or goal.shortfall_at_worst(c) <= 1
        ]
    best = min(rivals, key=lambda choice: goal.objective(choice).value, default=None)
    if not best and goal.shortfall(chosen) > 1:  # a run may yet be quicker than it is predicted
        hopeful = [c for c in choices if not c.is_supported and goal.shortfall_at_best(c) <= 1]
        best = min(hopeful, key=goal.shortfall, default=None)
    return Configuration(best.gpus, best.nodes, best.local_batch) if best else None


def _usable_counts(profile: Profile, wanted: Sequence[int], notes: list[Diagnostic]) -> list[int]:
    """The wanted GPU counts that hold the model, sorted. Assumptions are added to `notes`."""
    least = profile.min_gpus
    if max(wanted) < least:
        raise InputError(f"{profile.name} does not fit in fewer than {least} GPUs. Raise --gpus.")
    if max(wanted) > MAX_GPUS:
        raise InputError(f"--gpus must be at most {MAX_GPUS:,}.")
    if least > 1:
        notes.append(Diagnostic("fit.fewest_gpus", ASSUMPTION, gpus=least))
    usable = sorted({count for count in wanted if count >= least})
    if split := [count for count in usable if profile.why_not_on(count)]:
        raise InputError(
            f"{profile.name} {profile.why_not_on(split[0])}, so not on {split[0]} GPUs. "
            "Correct --gpus."
        )
    return usable
