"""Who trains on which samples. A step's samples do not depend on how many GPUs share them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from elastic.live.training import randomness

T = TypeVar("T")


@dataclass
class Position:
    epoch: int = 0
    offset: int = 0
    """The samples of this epoch that have been trained on."""
    samples: int = 0
    steps: int = 0


class Split(NamedTuple):
    """How a step is dealt out, as this rank sees it."""

    batch: int
    passes: int
    rank: int
    ranks: int

    def passes_of(self, step: Sequence[T]) -> list[Sequence[T]]:
        """Every rank must make every pass. One with no sample gets a filler, of weight 0."""
        slots = self.passes * self.ranks
        return [step[slot::slots] or step[:1] for slot in range(self.rank, slots, self.ranks)]

    def samples_in(self, turn: int, step_size: int) -> int:
        """Of this rank's pass at that turn. A filler does not count."""
        return len(range(turn * self.ranks + self.rank, step_size, self.passes * self.ranks))


@dataclass(frozen=True, eq=False)
class Shares:
    """A batch sampler, of this rank's passes from the position to the end of its epoch."""

    position: Position
    split: Split
    population: int
    """The samples in the dataset."""
    size: int
    """The samples in an epoch, which may be fewer."""
    seed: int | None
    """None keeps the dataset's order."""
    workers_seed: int = 0

    def __len__(self) -> int:
        return self.epoch_steps * self.split.passes

    def __iter__(self) -> Iterator[list[int]]:
        order, epoch, split = torch.arange(self.population), self.position.epoch, self.split
        if self.seed is not None:
            generator = torch.Generator().manual_seed(self.seed * 1_000_003 + epoch)
            order = torch.randperm(self.population, generator=generator)
        for start in range(self.position.offset, self.size, split.batch):
            step = order[start : min(start + split.batch, self.size)].tolist()
            for turn, indices in enumerate(split.passes_of(step)):
                yield _Indices(indices, (self.workers_seed, epoch, start, turn, split.rank))

    @property
    def epoch_steps(self) -> int:
        return -(-self.size // self.split.batch)

    @property
    def step_size(self) -> int:
        return min(self.split.batch, self.size - self.position.offset)

    @property
    def steps_left(self) -> int:
        return -(-(self.size - self.position.offset) // self.split.batch)


class _Indices(list[int]):
    """A pass's indices. They seed the loader's worker that receives them, as it unpickles them.

    So a pass gets the same augmentation whichever worker loads it, and wherever its run began.
    """

    def __init__(self, indices: Sequence[int], identity: tuple[int, ...]) -> None:
        super().__init__(indices)
        self._identity = identity

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _received, (list(self), self._identity)


def _received(indices: list[int], identity: tuple[int, ...]) -> list[int]:
    if torch.utils.data.get_worker_info():
        randomness.restore(randomness.seeded(randomness.seed_from(identity)))
    return indices
