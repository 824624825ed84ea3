"""The recommendation for one category and one resource: its sizes, their scores, and any drift."""

import math
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from elastic.common.tables import Bools, Floats
from elastic.sizing.first_allocation import Histogram
from elastic.sizing.rule import Rule
from elastic.sizing.samples import Sample
from elastic.sizing.scoring import Score, Scores, cross_validate, score_requests, simulate
from elastic.sizing.usage import UNITS

MIN_TRUSTED_TASKS = 20
"""With fewer tasks, over one new task in twenty is larger than any seen."""
_MIN_TASKS_TO_RISK_RETRIES = 10
_MAX_LADDER_TRIES = 4
_MAX_FALLBACKS = 2
_CURVE_POINTS = 150

_DRIFT_WINDOWS = (1 / 3, 1 / 10)  # the shares of the latest tasks that are compared with the rest
_MIN_DRIFT_TASKS = 5
_MIN_DRIFT_CHANGE = 0.1
_DRIFT_SIGNIFICANCE = 0.001


@dataclass(frozen=True)
class Ladder:
    """More than two tries, which wasted clearly less than two on held-out tasks.

    Attributes:
        tries: The sizes to try in turn, ending in the maximum.
        held_out: Their score on tasks that they were not learned from.
    """

    tries: tuple[float, ...]
    held_out: Score


@dataclass(frozen=True)
class Drift:
    """A change in a category's latest tasks, because of which its past may mislead.

    Attributes:
        latest: The number of tasks, at the end of the log, that differ from those before.
        change: Their mean peak relative to that of the earlier tasks: 0.3 is 30% more.
    """

    latest: int
    change: float


@dataclass(frozen=True)
class Allocation:
    """What the tasks of one category should request of one resource, and how well that does.

    Attributes:
        category: The kind of task. `(all)` is every task of the log.
        resource: `memory`, `cores`, `disk` or `gpu_memory`.
        first_allocation: The size that a task tries first.
        maximum: The size of the last try: the node's if given, or else one that holds every task.
        unit: The unit of the sizes, `MB` or `cores`.
        tries: The sizes to try in turn, from the first allocation to the maximum.
        fallbacks: Up to two further sizes, for a task that outgrows the maximum.
        count: The number of tasks that the sizes were learned from.
        largest_peak: The largest that was measured, or that a retry showed to be over a limit.
            None if every peak is assumed.
        headroom: The share that was added to each peak.
        killed: The number of tries in the log that ran out of this resource.
        assumed_peaks: The number of tasks that were killed and never finished.
        too_large: The number of tasks that no allowed size holds, so that they fail every try.
        too_few_tasks: Whether there are too few tasks to trust the sizes.
        drift: How the latest tasks differ from the rest, if they do.
        in_sample: The scores on the tasks that the sizes were learned from.
        held_out: The scores by cross-validation. None for a single task.
        ladder: More than two tries, if held-out tasks favour that. `tries` says if it is used.
        gpus: The most GPUs that a task was given on a node, if the log says.
        part_of: The log's name for these tasks, if that name was split by GPU count.
        one_task_per_node: Whether Slurm saw only one, as when mpirun or torchrun starts the ranks.
        worse_than_requested: Whether the sizes waste more than the log's own requests, on held-out
            tasks or in sample.
        usual_request: The median of the log's own requests, if it has any.
        killed_at: The largest size at which a try was killed, if the log says.
        above_kills: The in-sample score of starting above that, if the first try is not.
    """

    category: str
    resource: str
    first_allocation: float
    maximum: float
    unit: str
    tries: tuple[float, ...]
    fallbacks: tuple[float, ...]
    count: int
    largest_peak: float | None
    headroom: float
    killed: int
    assumed_peaks: int
    too_large: int
    too_few_tasks: bool
    drift: Drift | None
    in_sample: Scores
    held_out: Scores | None
    ladder: Ladder | None
    _tasks: Sample = field(repr=False, compare=False)
    gpus: int | None = None
    part_of: str | None = None
    one_task_per_node: bool = field(default=False, repr=False)
    usual_request: float | None = None
    killed_at: float | None = None
    above_kills: Score | None = None
    worse_than_requested: bool = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "worse_than_requested", self.worse_scores() is not None)

    def worse_scores(self) -> Scores | None:
        """The held-out or else in-sample scores in which the log's own requests do better."""
        for scores in (self.held_out, self.in_sample):
            if scores and scores.is_worse_than_requested():
                return scores
        return None

    def summary(self) -> dict[str, Any]:
        """The allocation's object in `--json`. The scores at its top level are in sample."""
        values = {one.name: getattr(self, one.name) for one in fields(self) if one.repr}
        flat = {name: value for name, value in values.items() if not is_dataclass(value)}
        nested = {name: asdict(value) for name, value in values.items() if name not in flat}
        score = asdict(self.in_sample.recommended) | {"speedup": self.in_sample.speedup}
        return flat | score | nested

    def peaks(self) -> tuple[Floats, Bools]:
        """The peaks that the sizes were learned from.

        Returns:
            Each task's peak, and whether that peak is assumed because the task was killed.
        """
        return self._tasks.peak, self._tasks.is_assumed

    def waste_curve(self) -> tuple[Floats, Floats]:
        """What other first allocations would waste in sample, with one retry at the maximum.

        Returns:
            First allocations in ascending order, and the `waste_pct` of each.
        """
        peaks = np.minimum(self._tasks.peak, self.maximum)
        quantiles = np.quantile(peaks, np.linspace(0, 1, _CURVE_POINTS), method="higher")
        even = np.linspace(quantiles[0], max(quantiles[-1], self.first_allocation), _CURVE_POINTS)
        # Waste falls at each peak, so the curve needs a point on either side.
        sizes = np.unique(np.r_[quantiles, quantiles * (1 - 1e-5), even, self.first_allocation])
        # A task of no duration at each size gives every size a bin in the histogram.
        needs = np.r_[sizes[np.searchsorted(sizes, peaks)], sizes]
        times_s = np.r_[self._tasks.time_s, np.zeros(len(sizes))]
        held = Histogram.of(needs, times_s).held(self.maximum)
        return sizes, 100 - 100 * self.in_sample.recommended.usage / np.where(held, held, np.nan)


def allocate(
    category: str, tasks: Sample, rule: Rule, use_ladder: bool, check_drift: bool, seed: int
) -> Allocation:
    """Fit the rule to one category's tasks, and score the sizes that it chooses.

    A ladder is offered wherever held-out tasks favour one, and with `use_ladder` it is chosen too.
    """
    measured = tasks.peak[~tasks.is_assumed]
    requests = tasks.requested[tasks.requested > 0]
    drift = _find_drift(tasks.peak) if check_drift else None
    requested = score_requests(tasks)
    # An assumed peak is taken to fit the largest size, unless the task was killed at that size.
    may_fit = tasks.is_assumed & ~(tasks.requested >= rule.ceiling)
    tasks = replace(tasks, peak=np.where(may_fit, np.minimum(tasks.peak, rule.ceiling), tasks.peak))
    can_fail = rule.resource != "cores"  # too few cores only slow a task down
    if can_fail and not rule.mode and len(tasks) < _MIN_TASKS_TO_RISK_RETRIES:
        rule = replace(rule, max_retry_rate=0)

    fitted = rule.fit(tasks)
    tries, held_out, ladder = fitted.tries(), None, None
    if len(tasks) > 1:
        try_ladders = can_fail and fitted.mode == "waste" and len(tasks) >= MIN_TRUSTED_TASKS
        max_tries = _MAX_LADDER_TRIES if try_ladders else 2
        runs = cross_validate(tasks, rule, max_tries, seed)
        chosen = best = runs[2]
        for length in range(3, max_tries + 1):
            sizes = fitted.tries(length)
            if len(sizes) > 2 and runs[length].clearly_beats(best):
                best, ladder = runs[length], Ladder(sizes, runs[length].score())
        if ladder and use_ladder:
            chosen, tries = best, ladder.tries
        held_out = Scores(chosen.score(), runs[1].score(), requested)

    killed_at, above_kills = float(tasks.killed_at.max()) or None, None
    if killed_at and tries[0] <= killed_at < fitted.maximum:
        safer = tuple(
            sorted(
                {
                    min(rule.size_above(killed_at), fitted.maximum),
                    *(size for size in tries if size > killed_at),
                }
            )
        )
        above_kills = simulate(tasks, safer, rule).score()
        if not rule.mode and above_kills.held <= simulate(tasks, tries, rule).score().held:
            tries, above_kills = safer, None

    always_maximum = simulate(tasks, [fitted.maximum], rule).score()
    return Allocation(
        category=category,
        resource=rule.resource,
        first_allocation=tries[0],
        maximum=fitted.maximum,
        unit=UNITS[rule.resource],
        tries=tries,
        fallbacks=tuple(islice(rule.fallbacks(fitted.maximum), _MAX_FALLBACKS)),
        count=len(tasks),
        largest_peak=float(measured.max()) if len(measured) else None,
        headroom=fitted.headroom,
        killed=int(tasks.killed_tries.sum()),
        assumed_peaks=int(tasks.is_assumed.sum()),
        too_large=int((tasks.peak > rule.ceiling).sum()),
        too_few_tasks=len(tasks) < MIN_TRUSTED_TASKS,
        drift=drift,
        in_sample=Scores(simulate(tasks, tries, rule).score(), always_maximum, requested),
        held_out=held_out,
        ladder=ladder,
        _tasks=tasks,
        usual_request=float(np.median(requests)) if requests.size else None,
        killed_at=killed_at,
        above_kills=above_kills,
    )


def _find_drift(peaks: Floats) -> Drift | None:
    """The largest change in the latest peaks that is both notable and too large for chance."""
    drifts = []
    for share in _DRIFT_WINDOWS:
        count = round(share * len(peaks))
        if count >= _MIN_DRIFT_TASKS:
            earlier, latest = peaks[:-count], peaks[-count:]
            change = float(latest.mean() / max(earlier.mean(), 1e-3) - 1)
            if abs(change) >= _MIN_DRIFT_CHANGE and _distributions_differ(earlier, latest):
                drifts.append(Drift(count, change))
    return max(drifts, key=lambda drift: abs(drift.change), default=None)


def _distributions_differ(one: Floats, other: Floats) -> bool:
    """The two-sample Kolmogorov–Smirnov test, by its large-sample bound."""
    one, other = np.sort(one), np.sort(other)
    both = np.r_[one, other]
    cdfs = [np.searchsorted(sample, both, "right") / len(sample) for sample in (one, other)]
    bound = math.sqrt(-math.log(_DRIFT_SIGNIFICANCE / 2) / 2 * (1 / len(one) + 1 / len(other)))
    return bool(np.abs(cdfs[0] - cdfs[1]).max() > bound)
