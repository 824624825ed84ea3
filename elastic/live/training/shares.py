"""Who trains on which samples. A step's samples do not depend on how many GPUs share them."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch


@dataclass
class Position:
    epoch: int = 0
    offset: int = 0
    """The samples of this epoch that have been trained on."""
    samples: int = 0
    steps: int = 0


@dataclass(frozen=True, eq=False)
class Shares:
    """A batch sampler, of this rank's passes from the position to the end of its epoch."""

    position: Position
    size: int
    batch: int
    passes: int
    rank: int
    ranks: int
    seed: int | None
    """None keeps the dataset's order."""

    def __len__(self) -> int:
        return -(-self.size // self.batch) * self.passes

    def __iter__(self) -> Iterator[list[int]]:
        order, slots = torch.arange(self.size), self.passes * self.ranks
        if self.seed is not None:
            generator = torch.Generator().manual_seed(self.seed * 1_000_003 + self.position.epoch)
            order = torch.randperm(self.size, generator=generator)
        for start in range(self.position.offset, self.size, self.batch):
            step = order[start : start + self.batch].tolist()
            for slot in range(self.rank, slots, self.ranks):
                # Every rank must make every pass. One with no sample gets a filler, of weight 0.
                yield step[slot::slots] or step[:1]

    @property
    def step_size(self) -> int:
        return min(self.batch, self.size - self.position.offset)

    @property
    def passes_left(self) -> int:
        return -(-(self.size - self.position.offset) // self.batch) * self.passes

    def weight(self, turn: int) -> float:
        """Of the mean loss of this step's pass, so that each sample counts alike. Mostly 1."""
        slots = self.passes * self.ranks
        return (
            len(range(turn * self.ranks + self.rank, self.step_size, slots))
            * slots
            / self.step_size
        )
