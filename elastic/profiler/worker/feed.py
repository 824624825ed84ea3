"""One point's batches, from the recipe to the device."""

import copy
import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor


class Feed:
    """It never runs out: the source is called again."""

    def __init__(
        self,
        source: Callable[[int], Iterable[Any]],
        local_batch: int,
        device: torch.device,
        *,
        channels_last: bool,
    ) -> None:
        self.sizes_seen: set[int] = set()
        """The dimensions of the tensors in the first batch."""
        self._device = device
        self._channels_last = channels_last
        self._batches = _endless(source, local_batch, self.sizes_seen)

    def take(self) -> Any:
        return _each_tensor(next(self._batches), self._moved)

    def skip(self) -> float:
        """Throw a batch away. Gives the wait for it."""
        began_s = time.perf_counter()
        next(self._batches)
        return time.perf_counter() - began_s

    def _moved(self, tensor: Tensor) -> Tensor:
        is_image = self._channels_last and tensor.ndim == 4
        layout = torch.channels_last if is_image else torch.preserve_format
        return tensor.to(self._device, non_blocking=True, memory_format=layout)


def _endless(
    source: Callable[[int], Iterable[Any]], local_batch: int, sizes_seen: set[int]
) -> Iterator[Any]:
    while True:
        is_empty = True
        for batch in source(local_batch):
            if is_empty:
                _each_tensor(batch, lambda tensor: sizes_seen.update(tensor.shape))
            is_empty = False
            yield batch
        if is_empty:
            raise ValueError(f"Recipe's batches gave none of size {local_batch}")


def _each_tensor(batch: Any, change: Callable[[Tensor], Any]) -> Any:
    if isinstance(batch, Tensor):
        return change(batch)
    if isinstance(batch, list | tuple):
        parts = [_each_tensor(part, change) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    if isinstance(batch, Mapping):
        changed = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, part in batch.items():
            changed[key] = _each_tensor(part, change)
        return changed
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        twin = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(twin, field.name, _each_tensor(getattr(batch, field.name), change))
        return twin
    return batch
