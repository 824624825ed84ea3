"""What a choice of sizes would have held and wasted, in sample and by cross-validation."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from elastic.common.tables import Bools, Floats
from elastic.sizing.rule import Rule
from elastic.sizing.samples import Sample

FOLDS = 5
_MIN_GAIN = 0.05  # the share of the waste that further tries must save
_WASTE_TOLERANCE_PCT = 0.05


@dataclass(frozen=True)
class Score:
    """How one choice of sizes does on some tasks.

    Attributes:
        count: The number of tasks.
        retries: The number that needed more than their first try.
        waste: What was held and not used, in the resource's unit × seconds.
        usage: What was used, in the same unit.
        retry_rate: The share of the tasks that were retried.
        waste_pct: The waste, from 0 to 100% of what was held. None if no task took any time.
    """

    count: int
    retries: int
    waste: float
    usage: float
    retry_rate: float = field(init=False)
    waste_pct: float | None = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "retry_rate", self.retries / self.count)
        object.__setattr__(self, "waste_pct", 100 * self.waste / self.held if self.held else None)

    @property
    def held(self) -> float:
        """All that the tasks held, which is their waste plus their usage."""
        return self.waste + self.usage


@dataclass(frozen=True)
class Scores:
    """The score of the recommended sizes, beside those of two baselines on the same tasks.

    Attributes:
        recommended: Tasks try the recommended sizes in turn.
        always_maximum: Every task requests the maximum at once.
        requested: The log's own requests, over the tasks that have one. None if no task has.
        speedup: Of `recommended` over `always_maximum`, on nodes that this resource alone fills.
            None if no task took any time.
    """

    recommended: Score
    always_maximum: Score
    requested: Score | None
    speedup: float | None = field(init=False)

    def __post_init__(self) -> None:
        held = self.recommended.held
        object.__setattr__(self, "speedup", self.always_maximum.held / held if held else None)

    def is_worse_than_requested(self) -> bool:
        """Whether the recommended sizes waste a larger share than the log's own requests."""
        ours = self.recommended.waste_pct
        theirs = self.requested.waste_pct if self.requested else None
        return ours is not None and theirs is not None and ours > theirs + _WASTE_TOLERANCE_PCT


def total_scores(parts: Sequence[Scores]) -> Scores:
    """The scores of several categories, added up."""
    requested = [part.requested for part in parts if part.requested]
    return Scores(
        _total([part.recommended for part in parts]),
        _total([part.always_maximum for part in parts]),
        _total(requested) if requested else None,
    )


def _total(scores: Sequence[Score]) -> Score:
    rows = [(score.count, score.retries, score.waste, score.usage) for score in scores]
    return Score(*map(sum, zip(*rows, strict=True)))


@dataclass(frozen=True)
class Runs:
    """For each task: the size × seconds that its tries held and used, and if its first failed."""

    held: Floats
    used: Floats
    is_retried: Bools

    def score(self) -> Score:
        """The totals over all the tasks."""
        waste = float((self.held - self.used).sum())
        return Score(len(self.held), int(self.is_retried.sum()), waste, float(self.used.sum()))

    def clearly_beats(self, other: "Runs") -> bool:
        """Whether these runs save a notable share of the waste, and two paired standard errors."""
        gains = other.held - self.held
        noise = 2 * gains.std() * np.sqrt(len(gains))
        return bool(gains.sum() > max(noise, _MIN_GAIN * other.score().waste))


def simulate(tasks: Sample, tries: Sequence[float], rule: Rule) -> Runs:
    """Run each task at each of `tries` in turn, and then at the rule's fallbacks, until it fits.

    If a task is too large for any size, all that it held is waste.
    """
    sizes, largest = list(tries), tasks.peak.max()
    for fallback in rule.fallbacks(sizes[-1]):
        if sizes[-1] >= largest:
            break
        sizes.append(fallback)
    failures = np.searchsorted(sizes, tasks.peak)
    held = np.cumsum(sizes).take(failures, mode="clip") * tasks.time_s
    used = np.where(failures < len(sizes), tasks.peak * tasks.time_s, 0)
    return Runs(held, used, failures > 0)


def cross_validate(tasks: Sample, rule: Rule, max_tries: int, seed: int) -> dict[int, Runs]:
    """Run each task at sizes that were fitted without it.

    Returns:
        The runs for each number of tries up to `max_tries`. One try always requests the maximum.
    """
    count = len(tasks)
    # Folds are drawn by rank, so that the order of a log's rows does not matter.
    folds, ranked = np.empty(count, int), np.lexsort((tasks.time_s, tasks.peak))
    folds[ranked] = np.random.default_rng(seed).permutation(count) % FOLDS
    runs = {}
    for tries in range(1, max_tries + 1):
        runs[tries] = Runs(np.zeros(count), np.zeros(count), np.zeros(count, bool))
    for fold in range(min(FOLDS, count)):
        rows, other_rows = np.flatnonzero(folds == fold), np.flatnonzero(folds != fold)
        held_out, fitted = tasks[rows], rule.fit(tasks[other_rows])
        for tries, all_folds in runs.items():
            one_fold = simulate(held_out, fitted.tries(tries), rule)
            all_folds.held[rows], all_folds.used[rows] = one_fold.held, one_fold.used
            all_folds.is_retried[rows] = one_fold.is_retried
    return runs


def score_requests(tasks: Sample) -> Score | None:
    """Score the log's own requests, over the tasks that have one.

    Where a task outgrew its request, the try that held it is taken to have wasted nothing.
    """
    tasks = tasks[~np.isnan(tasks.requested)]
    if not len(tasks):
        return None
    held = np.maximum(tasks.requested, tasks.peak) * tasks.time_s + tasks.killed_held
    return Runs(held, tasks.peak * tasks.time_s, tasks.killed_tries > 0).score()
