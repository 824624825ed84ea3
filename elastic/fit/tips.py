"""What to try for a run that is slower than it need be, with the gain that is predicted."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from elastic.common.defaults import GPUS_PER_NODE
from elastic.common.phrases import counted
from elastic.fit.choices import Choice, TrainingRun, best_run, held_back_by
from elastic.fit.likeness import WorkloadFacts, is_shown_alike
from elastic.profiles.batching import fewest_nodes
from elastic.profiles.measurements import device_count
from elastic.profiles.profile import Profile

_WORTH_TRYING = 1.05
_NOTABLE_SHARE = 0.1
_HALVES = ("bf16", "fp16")


@dataclass(frozen=True)
class Tip:
    kind: str
    """`loader_workers`, `local_batch`, `accumulation`, `fewer_nodes`, `network` or `precision`."""
    action: str
    speedup: float
    """Over the recommended run. It is under 1 where the gain is in cost."""
    time_s: float
    cost: float
    basis: str
    caveat: str


class _Idea(NamedTuple):
    kind: str
    action: str
    time_s: float
    basis: str
    caveat: str
    gpus: int | None = None
    """If they are not the run's own."""


def tips_for(
    profile: Profile,
    run: Choice,
    choices: Sequence[Choice],
    samples: float,
    others: Sequence[Profile],
) -> list[Tip]:
    """The cheapest first. `others` may hold the same workload at another precision."""
    slower = held_back_by(profile, run, samples)

    def rerun(
        nodes: int = run.nodes, batch: int = run.batch, of: Profile = profile
    ) -> TrainingRun | None:
        """Under the run's own cap and noise table, so that only the change makes a gain."""
        of = of.model_copy(update={"noise": profile.noise})
        found = best_run(of, run.gpus, nodes, batch, batch, samples)
        return found._replace(time_s=found.time_s.times(slower)) if found else None

    ideas = [
        *_more_loaders(profile, run),
        *_larger_batch(profile, run, rerun),
        *_across_nodes(profile, run, choices, rerun),
        *_mixed_precision(profile, others, rerun),
    ]
    tips = [
        Tip(
            idea.kind,
            idea.action,
            run.time_s.value / idea.time_s,
            idea.time_s,
            run.cost.value * idea.time_s / run.time_s.value * (idea.gpus or run.gpus) / run.gpus,
            idea.basis,
            idea.caveat,
        )
        for idea in ideas
    ]
    worthwhile = (tip for tip in tips if _WORTH_TRYING * tip.cost <= run.cost.value)
    return sorted(worthwhile, key=lambda tip: tip.cost)


def _more_loaders(profile: Profile, run: Choice) -> Iterator[_Idea]:
    if (waiting := min(run.data_share or 0, 0.99)) < _NOTABLE_SHARE:
        return
    action = "Use more loader workers"
    if profile.setup:
        # Loaders that work ahead set the whole step's pace. With none, a batch takes the wait.
        now = profile.setup.workload.loader_workers
        action += f": about {math.ceil((now or waiting) / (1 - waiting))} a GPU, and not {now}"
    caveat = "That is the most, with no wait left. It needs spare cores, and storage that keeps up."
    yield _Idea("loader_workers", action, run.time_s.value * (1 - waiting), "assumed", caveat)


def _larger_batch(
    profile: Profile, run: Choice, rerun: Callable[..., TrainingRun | None]
) -> Iterator[_Idea]:
    larger = [one for times in (2, 4) if (one := rerun(batch=times * run.batch))]
    if not larger:
        return
    quickest_s = min(one.time_s.value for one in larger)
    best = next(one for one in larger if one.time_s.value <= _WORTH_TRYING * quickest_s)
    kind, action = "local_batch", f"Use a larger local batch, of {best.local_batch:,}"
    if best.passes > run.passes:
        kind = "accumulation"
        action = f"Accumulate {best.passes} batches of {best.local_batch:,} for each step"
    worth = "The noise table allows for" if profile.noise else "Nothing here tells"
    caveat = f"The global batch becomes {best.batch:,}. {worth} what that does to the training."
    yield _Idea(kind, action, best.time_s.value, best.basis, caveat)


def _across_nodes(
    profile: Profile,
    run: Choice,
    choices: Sequence[Choice],
    rerun: Callable[..., TrainingRun | None],
) -> Iterator[_Idea]:
    if run.nodes == 1 or run.communication_share < _NOTABLE_SHARE:
        return
    per_node = max(GPUS_PER_NODE, profile.coverage.likely_gpus_per_node)
    if (nodes := fewest_nodes(run.gpus, per_node)) < run.nodes and (packed := rerun(nodes)):
        action = f"Use fewer nodes: the same GPUs on {counted(nodes, 'node')}"
        caveat = f"It needs nodes of {math.ceil(run.gpus / nodes)}."
        yield _Idea("fewer_nodes", action, packed.time_s.value, packed.basis, caveat)
    if fewer := [one for one in choices if one.nodes < run.nodes]:
        less = fewer[-1]
        where = f"{device_count(less.gpus, profile.device)} on {counted(less.nodes, 'node')}"
        caveat = "It is cheaper, but may miss your goal." * (less.time_s.value > run.time_s.value)
        action = f"Use fewer nodes: {where}"
        yield _Idea("fewer_nodes", action, less.time_s.value, less.basis, caveat, less.gpus)
    layouts = [run.gpus, max(1, run.gpus // run.nodes)], [run.nodes, 1], run.local_batch
    all_s, inside_s = profile.step_and_sync_time(*layouts)[1]
    across = run.communication_share * max(0.0, 1 - float(inside_s / all_s))
    caveat = "It assumes that the time between nodes halves. Latency and slow ranks would not."
    action = "Use a network twice as fast"
    yield _Idea("network", action, run.time_s.value * (1 - across / 2), "assumed", caveat)


def _mixed_precision(
    profile: Profile, others: Sequence[Profile], rerun: Callable[..., TrainingRun | None]
) -> Iterator[_Idea]:
    ours = WorkloadFacts.of(profile)
    for other in others if ours.precision and ours.precision not in _HALVES else ():
        theirs = WorkloadFacts.of(other)
        is_twin = (theirs.hardware, theirs.strategy) == (ours.hardware, ours.strategy)
        is_twin &= is_shown_alike(ours, theirs) and theirs.synthetic_data == ours.synthetic_data
        if theirs.precision in _HALVES and is_twin and (found := rerun(of=other)):
            action = f"Use mixed precision ({theirs.precision}), as {other.name} does"
            caveat = "Check that the training still converges."
            yield _Idea("precision", action, found.time_s.value, found.basis, caveat)
