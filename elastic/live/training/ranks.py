"""How a job's ranks tell each other small things."""

import atexit
import os
import time
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as dist

T = TypeVar("T")

_SETTLE_S = 0.2
_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
"""One for each default process group that the script has made."""


class Ranks:
    def __init__(self) -> None:
        self.rank = int(os.environ.get("RANK", 0))
        self.count = int(os.environ.get("WORLD_SIZE", 1))

    @property
    def group(self) -> Any:
        """A Gloo group, which waits for no GPU and needs no current device. None for one rank."""
        if self.count == 1:
            return None
        if (world := dist.group.WORLD) not in _groups:
            _groups[world] = dist.new_group(backend="gloo")
            # Gloo's threads need the GIL to drop their last tensors, and abort if Python is gone.
            atexit.register(time.sleep, _SETTLE_S)
        return _groups[world]

    def gather(self, own: T) -> list[T]:
        """Every rank's value, in order. No rank goes on until all are here."""
        values = [own] * self.count
        if self.count > 1:
            dist.all_gather_object(values, own, group=self.group)
        return values
