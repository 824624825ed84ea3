"""What to try for a run that is slower than it need be, with the gain that is predicted."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from elastic.common.defaults import GPUS_PER_NODE
from elastic.common.formatting import counted
from elastic.fit.choices import Choice, TrainingRun, basis_of, best_run, cap_slowdown
from elastic.fit.workload_facts import WorkloadFacts
from elastic.profiles.batching import fewest_nodes
from elastic.profiles.measurements import device_count
from elastic.profiles.profile import Profile

_WORTH_TRYING = 1.05
_NOTABLE_SHARE = 0.1
_MIXED_PRECISIONS = ("bf16", "pure-bf16", "fp16")


@dataclass(frozen=True)
class Tip:
    """A change to the recommended run that is predicted to save 5% or more of its cost."""

    kind: str
    """`loader_workers`, `local_batch`, `accumulation`, `fewer_nodes`, `network` or `precision`."""
    action: str
    """What to do, as a sentence."""
    speedup: float
    """The speed over that of the recommended run. It is under 1 where the gain is in cost."""
    time_s: float
    cost: float
    basis: str
    caveat: str


class TipFinder:
    """Tries changes to the `chosen` run, whose work is `samples`."""

    def __init__(self, profile: Profile, chosen: Choice, samples: float) -> None:
        self._profile, self._chosen, self._samples = profile, chosen, samples
        self._slowdown = cap_slowdown(profile, chosen, samples)

    def find(self, choices: Sequence[Choice], others: Sequence[Profile]) -> list[Tip]:
        """The tips worth trying, cheapest first. `others` are searched for mixed precision."""
        tips = [
            *self._more_loaders(),
            *self._larger_batch(),
            *self._less_network(choices),
            *self._mixed_precision(others),
        ]
        worthwhile = [tip for tip in tips if _WORTH_TRYING * tip.cost <= self._chosen.cost.value]
        return sorted(worthwhile, key=lambda tip: tip.cost)

    def _tip(self, kind: str, action: str, time_s: float, basis: str, caveat: str) -> Tip:
        """A tip for a run on as many GPUs as the chosen one."""
        chosen_s = self._chosen.time_s.value
        cost = self._chosen.cost.value * time_s / chosen_s
        return Tip(kind, action, chosen_s / time_s, time_s, cost, basis, caveat)

    def _rerun(self, profile: Profile, nodes: int, batch: int) -> TrainingRun | None:
        """A changed run under the chosen one's efficiency cap, so that only the change gains."""
        run = best_run(profile, self._chosen.gpus, nodes, batch, batch, self._samples)
        return run._replace(time_s=run.time_s.times(self._slowdown)) if run else None

    def _more_loaders(self) -> Iterator[Tip]:
        waiting = min(self._chosen.data_share or 0, 0.99)
        if waiting < _NOTABLE_SHARE:
            return
        action = "Use more loader workers"
        if setup := self._profile.setup:
            # Loaders that work ahead set the whole step's pace. With none, a batch takes the wait.
            now = setup.workload.loader_workers
            action += f": about {math.ceil((now or waiting) / (1 - waiting))} a GPU, and not {now}"
        caveat = (
            "That is the most, with no wait left. It needs spare cores, and storage that keeps up."
        )
        time_s = self._chosen.time_s.value * (1 - waiting)
        yield self._tip("loader_workers", action, time_s, "assumed", caveat)

    def _larger_batch(self) -> Iterator[Tip]:
        profile, chosen = self._profile, self._chosen
        tried = [self._rerun(profile, chosen.nodes, times * chosen.batch) for times in (2, 4)]
        runs = [run for run in tried if run]
        if not runs:
            return
        quickest_s = min(run.time_s.value for run in runs)
        best = next(run for run in runs if run.time_s.value <= _WORTH_TRYING * quickest_s)
        local_batch, passes = best.config.local_batch, best.config.accumulation
        kind, action = "local_batch", f"Use a larger local batch, of {local_batch:,}"
        if passes > chosen.passes:
            kind = "accumulation"
            action = f"Accumulate {passes} batches of {local_batch:,} for each step"
        worth = "The noise table allows for" if profile.noise else "Nothing here tells"
        caveat = f"The global batch becomes {best.batch:,}. {worth} what that does to the training."
        yield self._tip(kind, action, best.time_s.value, basis_of(profile, best), caveat)

    def _less_network(self, choices: Sequence[Choice]) -> Iterator[Tip]:
        """Ways to spend less time between nodes: fuller nodes, fewer GPUs, or a faster network."""
        profile, chosen = self._profile, self._chosen
        if chosen.nodes == 1 or chosen.communication_share < _NOTABLE_SHARE:
            return
        nodes = fewest_nodes(chosen.gpus, max(GPUS_PER_NODE, profile.coverage.likely_gpus_per_node))
        if nodes < chosen.nodes and (packed := self._rerun(profile, nodes, chosen.batch)):
            action = f"Use fewer nodes: the same GPUs on {counted(nodes, 'node')}"
            caveat = f"It needs nodes of {math.ceil(chosen.gpus / nodes)}."
            yield self._tip(
                "fewer_nodes", action, packed.time_s.value, basis_of(profile, packed), caveat
            )

        if on_fewer_nodes := [one for one in choices if one.nodes < chosen.nodes]:
            smaller = on_fewer_nodes[-1]
            devices = device_count(smaller.gpus, profile.device)
            action = f"Use fewer nodes: {devices} on {counted(smaller.nodes, 'node')}"
            is_slower = smaller.time_s.value > chosen.time_s.value
            caveat = "It is cheaper, but may miss your goal." if is_slower else ""
            tip = self._tip("fewer_nodes", action, smaller.time_s.value, smaller.basis, caveat)
            yield replace(tip, cost=smaller.cost.value)

        gpus = [chosen.gpus, max(profile.replica_gpus, chosen.gpus // chosen.nodes)]
        all_s, inside_s = profile.step_and_sync_time(gpus, [chosen.nodes, 1], chosen.local_batch)[1]
        across_share = (
            chosen.communication_share * max(0.0, 1 - float(inside_s / all_s)) if all_s else 0.0
        )
        time_s = chosen.time_s.value * (1 - across_share / 2)
        caveat = "It assumes that the time between nodes halves. Latency and slow ranks would not."
        yield self._tip("network", "Use a network twice as fast", time_s, "assumed", caveat)

    def _mixed_precision(self, others: Sequence[Profile]) -> Iterator[Tip]:
        ours = WorkloadFacts.of(self._profile)
        if ours.precision is None or ours.precision in _MIXED_PRECISIONS:
            return
        for other in others:
            theirs = WorkloadFacts.of(other)
            if theirs.precision not in _MIXED_PRECISIONS or not ours.is_known_to_match(theirs):
                continue
            settings = "hardware", "strategy", "layout", "synthetic_data"
            if any(getattr(theirs, name) != getattr(ours, name) for name in settings):
                continue
            with_our_noise = other.model_copy(update={"noise": self._profile.noise})
            if run := self._rerun(with_our_noise, self._chosen.nodes, self._chosen.batch):
                action = f"Use mixed precision ({theirs.precision}), as {other.name} does"
                caveat = "Check that the training still converges."
                yield self._tip("precision", action, run.time_s.value, basis_of(other, run), caveat)
