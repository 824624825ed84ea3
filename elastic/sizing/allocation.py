"""What one category should ask for, of one resource."""

from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from typing import Any

import numpy as np

from elastic.common.tables import Bools, Floats
from elastic.sizing.drift import Drift, drift_in
from elastic.sizing.histogram import Histogram
from elastic.sizing.rule import Rule
from elastic.sizing.samples import Sample
from elastic.sizing.scoring import HeldOut, Score, Scores, as_requested, runs
from elastic.sizing.usage import UNITS

FEW_TASKS = 20
"""Below this, over one new task in twenty is larger than any seen."""
_FEWEST_TO_GAMBLE = 10
MOST_TRIES = 4
_FALLBACKS = 2
_CURVE_STEPS = 150


@dataclass(frozen=True)
class Ladder:
    """More than two tries, which wasted clearly less on held-out tasks."""

    tries: tuple[float, ...]
    held_out: Score


@dataclass(frozen=True)
class Allocation:
    category: str
    resource: str
    first_allocation: float
    maximum: float
    """The size of the last try: the node's if given, or else one that holds every task seen."""
    unit: str
    tries: tuple[float, ...]
    """From the first allocation to the maximum."""
    fallbacks: tuple[float, ...]
    """For a task that is larger still."""
    count: int
    largest_peak: float | None
    """Of those that were measured, or that a retry showed to be over a limit."""
    headroom: float
    killed: int
    """Tries that ran out of memory."""
    assumed_peaks: int
    """Tasks that were killed and never finished."""
    too_large: int
    """Tasks over the node's or the largest allowed size, which fail at every try."""
    too_few_tasks: bool
    drift: Drift | None
    in_sample: Scores
    held_out: Scores | None
    """None for a single task."""
    ladder: Ladder | None
    _tasks: Sample = field(repr=False, compare=False)
    gpus: int | None = None
    """The most that a task was given on a node."""
    part_of: str | None = None
    """The log's name for these tasks, if that was split by its counts of GPUs."""
    one_task_a_node: bool = field(default=False, repr=False)
    """Whether Slurm saw no more, as when mpirun or torchrun starts the ranks."""
    worse_than_requested: bool = field(init=False)
    """Whether it wastes more than the log's own requests, on held-out tasks or in sample."""

    def __post_init__(self) -> None:
        is_worse = any(s and s.is_worse_than_requested() for s in (self.held_out, self.in_sample))
        object.__setattr__(self, "worse_than_requested", is_worse)

    def summary(self) -> dict[str, Any]:
        """As JSON. The figures at its top level are in-sample, as `FirstAllocation` gives them."""
        values = {f.name: getattr(self, f.name) for f in fields(self) if f.repr}
        score = asdict(self.in_sample.recommended) | {"speedup": self.in_sample.speedup}
        plain = {k: v for k, v in values.items() if not is_dataclass(v)}
        return plain | score | {k: asdict(v) for k, v in values.items() if k not in plain}

    def peaks(self) -> tuple[Floats, Bools]:
        """Of the tasks that were sized from, and whether each is assumed."""
        return self._tasks.peak, self._tasks.is_assumed

    def waste_curve(self) -> tuple[Floats, Floats]:
        """First allocations, and the in-sample `waste_pct` of each, retried at the maximum."""
        tasks = self._tasks.with_peak(np.minimum(self._tasks.peak, self.maximum))
        steps = np.quantile(tasks.peak, np.linspace(0, 1, _CURVE_STEPS), method="higher")
        even = np.linspace(steps[0], max(steps[-1], self.first_allocation), _CURVE_STEPS)
        # Waste falls at each peak, so the curve needs a point on either side.
        sizes = np.unique(np.r_[steps, steps * (1 - 1e-5), even, self.first_allocation])
        binned = np.r_[sizes[np.searchsorted(sizes, tasks.peak)], sizes]
        held = Histogram.of(binned, np.r_[tasks.time_s, 0 * sizes]).held(self.maximum)
        return sizes, 100 - 100 * self.in_sample.recommended.usage / np.where(held, held, np.nan)


def allocate(
    category: str,
    resource: str,
    tasks: Sample,
    rule: Rule,
    use_ladder: bool,
    check_drift: bool,
    seed: int,
) -> Allocation:
    measured = tasks.peak[~tasks.is_assumed]
    drift = drift_in(tasks.peak) if check_drift else None
    requested = as_requested(tasks)
    # What is only assumed is taken to fit the largest size, unless it was killed at that.
    may_fit = tasks.is_assumed & ~(tasks.readings.requested >= rule.ceiling)
    tasks = tasks.with_peak(np.where(may_fit, np.minimum(tasks.peak, rule.ceiling), tasks.peak))
    if len(tasks) < _FEWEST_TO_GAMBLE and not rule.mode and resource != "cores":
        rule = replace(rule, max_retry_rate=0)

    lesson = rule.learn(tasks)
    tries, held_out, ladder = lesson.tries(), None, None
    if len(tasks) > 1:
        trial = HeldOut(tasks, rule, seed)
        chosen = best = trial.runs(2)
        if len(tasks) >= FEW_TASKS and lesson.mode == "waste" and resource != "cores":
            for most in range(3, MOST_TRIES + 1):
                longer, rungs = trial.runs(most), lesson.tries(most)
                if len(rungs) > 2 and longer.clearly_beats(best):
                    best, ladder = longer, Ladder(rungs, longer.score())
        if ladder and use_ladder:
            chosen, tries = best, ladder.tries
        held_out = Scores(chosen.score(), trial.runs(1).score(), requested)

    sizes = [lesson.maximum]
    while len(sizes) <= _FALLBACKS and (size := rule.beyond(sizes[-1])):
        sizes.append(size)
    return Allocation(
        category=category,
        resource=resource,
        first_allocation=tries[0],
        maximum=lesson.maximum,
        unit=UNITS[resource],
        tries=tries,
        fallbacks=tuple(sizes[1:]),
        count=len(tasks),
        largest_peak=float(measured.max()) if len(measured) else None,
        headroom=lesson.headroom,
        killed=int(tasks.readings.lost_tries.sum()),
        assumed_peaks=int(tasks.is_assumed.sum()),
        too_large=int((tasks.peak > rule.ceiling).sum()),
        too_few_tasks=len(tasks) < FEW_TASKS,
        drift=drift,
        in_sample=Scores(
            runs(tasks, tries, rule).score(),
            runs(tasks, lesson.tries(1), rule).score(),
            requested,
        ),
        held_out=held_out,
        ladder=ladder,
        _tasks=tasks,
    )
