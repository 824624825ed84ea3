"""What one rank did in each step, and the totals of that over several steps."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import wraps
from statistics import median
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from elastic.profiler.machine import Mark, RankDevice
from elastic.profiler.timing.counting import BatchSize

USUAL_SHARE = 0.7
"""If this share of the batches have one size, the others are taken for the ends of epochs."""
_EVEN_SPREAD = 0.02
_LEAST_PADDING = 0.005  # any less is text that happens to end in a repeated token


class PassEnd(NamedTuple):
    """The end of a backward pass."""

    mark: Mark
    waits: int
    """How many of its step's waits for data came before it."""


@dataclass
class StepRecord:
    """What one rank did from one optimizer step to the next. The training loop fills it in."""

    start: Mark
    end: Mark = None
    data_waits: list[tuple[Mark, Mark]] = field(default_factory=list)
    batches: list[BatchSize] = field(default_factory=list)
    """The batches that were trained on for the first time."""
    pass_ends: list[PassEnd] = field(default_factory=list)
    synced_passes: int = 0
    """The passes whose gradients were exchanged between the ranks."""
    updates: list[tuple[Mark, Mark]] = field(default_factory=list)
    """The spans from the end of a backward pass to the end of an optimizer's step."""

    @property
    def passes(self) -> int:
        """The passes on new samples. One batch may have several backward passes, as in a GAN."""
        counts = len(self.pass_ends), len(self.batches)
        return min(counts) or max(counts)

    def end_pass(self, mark: Mark) -> None:
        """Note the end of a backward pass."""
        self.pass_ends.append(PassEnd(mark, len(self.data_waits)))

    def once_s(self, device: RankDevice) -> float:
        """What a step of several passes took beyond so many of its later ones, waits aside."""
        first, last = self.pass_ends[0], self.pass_ends[-1]
        waits_s = [device.seconds_between(*wait) for wait in self.data_waits]
        later_s = device.seconds_between(first.mark, last.mark) - sum(
            waits_s[first.waits : last.waits]
        )
        busy_s = device.seconds_between(self.start, self.end) - sum(waits_s)
        passes = len(self.pass_ends)
        return busy_s - later_s * passes / (passes - 1)


def update_s(steps: Iterable[StepRecord], device: RankDevice) -> float:
    """The time that the median step spent on its `updates`."""
    return median(sum(device.seconds_between(*span) for span in step.updates) for step in steps)


class Work(NamedTuple):
    """The totals of some batches."""

    samples: float
    positions: float
    tokens: float

    @classmethod
    def of(cls, batches: Iterable[BatchSize]) -> Self:
        """Add up these batches. This may wait for the device."""
        counts = np.reshape([batch.read() for batch in batches], (-1, 3))
        return cls(*counts.sum(axis=0).tolist())

    @property
    def tokens_per_sample(self) -> float | None:
        tokens = self.tokens if self.padding_share else self.positions
        return tokens / self.samples if tokens else None

    @property
    def padding_share(self) -> float | None:
        if not self.positions:
            return None
        share = 1 - self.tokens / self.positions
        return share if share >= _LEAST_PADDING else 0.0


def are_even(batches: Sequence[BatchSize]) -> bool:
    """Whether these batches are of one shape, or nearly, and so take equally long."""
    sizes = [batch.positions or float(batch.samples) for batch in batches]
    return not sizes or bool(np.std(sizes) <= _EVEN_SPREAD * np.mean(sizes))


class BackwardMonitor:
    """Calls back before and after each backward pass, by wrapping `torch.autograd.backward`."""

    def __init__(self, before: Callable[[], None], after: Callable[[], None]) -> None:
        self.is_in_backward, self._is_attached = False, True
        disable: Any = torch.compiler.disable
        self._real = real = torch.autograd.backward

        # `torch.compile` must not trace this, and may still compile what the pass calls.
        @disable(recursive=False)  # type: ignore[untyped-decorator]
        @wraps(real)
        def backward(*args: Any, **kwargs: Any) -> None:
            if self.is_in_backward or not self._is_attached:  # checkpointing nests its passes
                return real(*args, **kwargs)
            before()
            self.is_in_backward = True
            try:
                real(*args, **kwargs)
            finally:
                self.is_in_backward = False
            return after()

        before, after = disable(before), disable(after)
        torch.autograd.backward = self._wrapper = backward

    def detach(self) -> None:
        """Stop calling back, and put the real function back unless another has wrapped ours."""
        self._is_attached = False
        if torch.autograd.backward is self._wrapper:
            torch.autograd.backward = self._real
