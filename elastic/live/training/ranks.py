"""A job's ranks, and how they exchange small Python values."""

import atexit
import os
import time
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as dist

T = TypeVar("T")

_EXIT_DELAY_S = 0.2
_gloo_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
"""Our own process group, for each default group that the script has made."""


class Ranks:
    """This process's `rank`, and the `count` of all ranks, as torchrun has set them."""

    def __init__(self) -> None:
        self.rank = int(os.environ.get("RANK", 0))
        self.count = int(os.environ.get("WORLD_SIZE", 1))
        self.is_first = self.rank == 0

    @property
    def group(self) -> Any:
        """A Gloo group, which waits for no GPU and needs no current device. None for one rank."""
        if self.count == 1:
            return None
        world = dist.group.WORLD
        if world not in _gloo_groups:
            _gloo_groups[world] = dist.new_group(backend="gloo")
            # Gloo's threads need the GIL to drop their last tensors, and abort if Python is gone.
            atexit.register(time.sleep, _EXIT_DELAY_S)
        return _gloo_groups[world]

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, in order. It is also a barrier."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def broadcast(self, value: T) -> T:
        """The first rank's value. It is also a barrier."""
        return self.all_gather(value)[0]
