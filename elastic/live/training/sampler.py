"""Which rank trains on which samples. A step's samples do not depend on the count of GPUs."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.data import DataLoader

from elastic.live.training import randomness

T = TypeVar("T")


@dataclass
class Position:
    """How far a training has got, over all of the job's attempts."""

    epoch: int = 0
    offset: int = 0
    """The samples of this epoch that have been trained on."""
    samples: int = 0
    steps: int = 0


class StepLayout(NamedTuple):
    """How a step's batch is dealt out to the passes of all ranks, and which rank this is."""

    batch: int
    passes: int
    rank: int
    ranks: int

    @property
    def local_batch(self) -> int:
        """The most samples that one pass on one rank has."""
        return math.ceil(self.batch / (self.ranks * self.passes))

    def split(self, step: Sequence[T]) -> list[Sequence[T]]:
        """This rank's samples of a step, for each of its passes.

        Every rank must make every pass. So a pass with no samples gets a **filler**: the step's
        first sample again, which has no weight in the gradient.
        """
        stride = self.passes * self.ranks
        return [step[first::stride] or step[:1] for first in range(self.rank, stride, self.ranks)]

    def samples_in(self, pass_index: int, step_size: int) -> int:
        """The count of this rank's samples in one pass of a step. A filler does not count."""
        return len(range(pass_index * self.ranks + self.rank, step_size, self.passes * self.ranks))


@dataclass(frozen=True, eq=False)
class ElasticSampler:
    """A batch sampler that yields this rank's passes, from the position to the end of its epoch."""

    position: Position
    layout: StepLayout
    dataset_size: int
    epoch_size: int
    """The samples in an epoch, which may be fewer than the dataset has."""
    shuffle_seed: int | None
    """None keeps the dataset's order."""
    workers_seed: int = 0

    def __len__(self) -> int:
        return self.epoch_steps * self.layout.passes

    def __iter__(self) -> Iterator[list[int]]:
        order, epoch, layout = torch.arange(self.dataset_size), self.position.epoch, self.layout
        if self.shuffle_seed is not None:
            generator = torch.Generator().manual_seed(self.shuffle_seed * 1_000_003 + epoch)
            order = torch.randperm(self.dataset_size, generator=generator)
        for start in range(self.position.offset, self.epoch_size, layout.batch):
            step = order[start : min(start + layout.batch, self.epoch_size)].tolist()
            for index, samples in enumerate(layout.split(step)):
                yield _SeededIndices(samples, (self.workers_seed, epoch, start, index, layout.rank))

    @property
    def epoch_steps(self) -> int:
        """The steps in a whole epoch."""
        return math.ceil(self.epoch_size / self.layout.batch)

    @property
    def steps_left(self) -> int:
        """The steps from the position to the end of its epoch."""
        return math.ceil((self.epoch_size - self.position.offset) / self.layout.batch)

    @property
    def step_size(self) -> int:
        """The samples in the step at the position. An epoch's last may have less than a batch."""
        return min(self.layout.batch, self.epoch_size - self.position.offset)


class StepLoader(DataLoader[Any]):
    """A loader that calls `before_step` before it loads each step, when the last is wholly over."""

    batch_sampler: ElasticSampler
    before_step: Callable[[], None]

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        batches = super().__iter__()
        for _ in range(self.batch_sampler.steps_left):
            self.before_step()
            for _ in range(self.batch_sampler.layout.passes):
                yield next(batches)


class _SeededIndices(list[int]):
    """A pass's indices. They seed the loader's worker that receives them, as it unpickles them.

    So a pass gets the same augmentation whichever worker loads it, and wherever its attempt began.
    """

    def __init__(self, indices: Sequence[int], seed_parts: tuple[int, ...]) -> None:
        super().__init__(indices)
        self._seed_parts = seed_parts

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _seed_worker, (list(self), self._seed_parts)


def _seed_worker(indices: list[int], seed_parts: tuple[int, ...]) -> list[int]:
    if torch.utils.data.get_worker_info():
        randomness.restore(randomness.seeded(randomness.seed_from(seed_parts)))
    return indices
