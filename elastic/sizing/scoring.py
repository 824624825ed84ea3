"""What sizes would have held and wasted, on tasks that they were or were not learned from."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from elastic.common.tables import Floats
from elastic.sizing.rule import Lesson, Rule
from elastic.sizing.samples import Sample

FOLDS = 5
_LEAST_LADDER_GAIN = 0.05
_SAME_WASTE_PCT = 0.05


@dataclass(frozen=True)
class Score:
    """`waste` and `usage` are in the resource's unit × seconds, and add up to what was held."""

    count: int
    retries: int
    """Tasks that needed more than their first try."""
    waste: float
    usage: float
    retry_rate: float = field(init=False)
    waste_pct: float | None = field(init=False)
    """Of what was held, from 0 to 100. None if no task took any time."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "retry_rate", self.retries / self.count)
        object.__setattr__(self, "waste_pct", 100 * self.waste / self.held if self.held else None)

    @property
    def held(self) -> float:
        return self.waste + self.usage


@dataclass(frozen=True)
class Scores:
    recommended: Score
    always_maximum: Score
    requested: Score | None
    """What the log's own requests came to, over the tasks that have one."""
    speedup: float | None = field(init=False)
    """Over always asking for the maximum, on nodes that this resource alone fills."""

    def __post_init__(self) -> None:
        held = self.recommended.held
        object.__setattr__(self, "speedup", self.always_maximum.held / held if held else None)

    def is_worse_than_requested(self) -> bool:
        ours = self.recommended.waste_pct
        theirs = self.requested.waste_pct if self.requested else None
        return ours is not None and theirs is not None and ours > theirs + _SAME_WASTE_PCT


@dataclass(frozen=True)
class Runs:
    """For each task: what its tries held, what it used of that, and whether its first failed."""

    held: Floats
    used: Floats
    retried: Floats

    def score(self) -> Score:
        waste = float((self.held - self.used).sum())
        return Score(len(self.held), int(self.retried.sum()), waste, float(self.used.sum()))

    def clearly_beats(self, other: "Runs") -> bool:
        """By a share of the waste worth having, and by two standard errors, task for task."""
        gains = other.held - self.held
        noise = 2 * gains.std() * np.sqrt(len(gains))
        return bool(gains.sum() > max(noise, _LEAST_LADDER_GAIN * other.score().waste))


def runs(tasks: Sample, tries: Sequence[float], rule: Rule) -> Runs:
    """A task too large for all the tries goes on as the rule says, and pays for that too.

    If it is too large for any size, all that it held is waste.
    """
    sizes, largest = list(tries), tasks.peak.max()
    while sizes[-1] < largest and (size := rule.beyond(sizes[-1])):
        sizes.append(size)
    failures = np.searchsorted(sizes, tasks.peak)
    held = np.cumsum(sizes).take(failures, mode="clip") * tasks.time_s
    used = np.where(failures < len(sizes), tasks.peak * tasks.time_s, 0)
    return Runs(held, used, (failures > 0).astype(float))


class HeldOut:
    """Cross-validation: each task runs at sizes that were learned without it."""

    def __init__(self, tasks: Sample, rule: Rule, seed: int) -> None:
        # Dealt by rank, so that the order of a log's rows does not matter.
        fold, ranked = np.empty(len(tasks), int), np.lexsort((tasks.time_s, tasks.peak))
        fold[ranked] = np.random.default_rng(seed).permutation(len(tasks)) % FOLDS
        self._tasks, self._rule = tasks, rule
        self._folds: list[tuple[np.ndarray, Sample, Lesson]] = [
            (fold == at, tasks[fold == at], rule.learn(tasks[fold != at]))
            for at in range(min(FOLDS, len(tasks)))
        ]

    def runs(self, most_tries: int) -> Runs:
        """One try is always asking for the maximum."""
        held, used, retried = np.zeros((3, len(self._tasks)))
        for rows, tasks, lesson in self._folds:
            part = runs(tasks, lesson.tries(most_tries), self._rule)
            held[rows], used[rows], retried[rows] = part.held, part.used, part.retried
        return Runs(held, used, retried)


def as_requested(tasks: Sample) -> Score | None:
    """Where a task outgrew its request, the try that held it is taken to have wasted nothing."""
    tasks = tasks[~np.isnan(tasks.readings.requested)]
    if not len(tasks):
        return None
    logged = tasks.readings
    held = np.maximum(logged.requested, tasks.peak) * tasks.time_s + logged.lost
    return Runs(held, tasks.peak * tasks.time_s, np.minimum(logged.lost_tries, 1)).score()


def total(parts: Sequence[Scores]) -> Scores:
    def summed(scores: Sequence[Score]) -> Score:
        return Score(
            sum(score.count for score in scores),
            sum(score.retries for score in scores),
            sum(score.waste for score in scores),
            sum(score.usage for score in scores),
        )

    requested = [part.requested for part in parts if part.requested]
    return Scores(
        summed([part.recommended for part in parts]),
        summed([part.always_maximum for part in parts]),
        summed(requested) if requested else None,
    )
