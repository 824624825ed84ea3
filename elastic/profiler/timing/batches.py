"""Finding the tensors in a batch, and timing a loop's waits for its DataLoaders."""

import copy
import dataclasses
import os
import threading
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import wraps
from typing import Any

from torch import Tensor
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from elastic.profiler.machine import Mark

# Beginning an epoch is a wait too, since it starts the loaders' processes.
_REAL_METHODS = {
    (owner, name): getattr(owner, name)
    for owner, name in ((_BaseDataLoaderIter, "__next__"), (DataLoader, "__iter__"))
}
_monitors: list["LoaderMonitor"] = []


def tensors_in(batch: Any) -> Iterator[Tensor]:
    """The tensors in nested containers. PyTorch's pytree would miss those in a `BatchEncoding`."""
    if isinstance(batch, Tensor):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from tensors_in(part)


def map_tensors(batch: Any, change: Callable[[Tensor], Any]) -> Any:
    """A copy of the batch with `change` applied to each tensor. Containers keep their types."""
    if isinstance(batch, Tensor):
        return change(batch)
    if isinstance(batch, list | tuple):
        parts = [map_tensors(part, change) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    if isinstance(batch, Mapping):
        changed = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, part in batch.items():
            changed[key] = map_tensors(part, change)
        return changed
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        clone = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(clone, field.name, map_tensors(getattr(batch, field.name), change))
        return clone
    return batch


class LoaderMonitor:
    """Reports each wait for a DataLoader. They have no hook, so two of their methods are wrapped.

    Only the thread that makes the monitor is timed: one that loads ahead keeps nobody waiting.
    `on_wait` gets the results of `mark` from before and after the wait. On a GPU those are
    events, so a wait counts only where the device had no work.
    """

    def __init__(
        self, mark: Callable[[], Mark], on_wait: Callable[[tuple[Mark, Mark]], None]
    ) -> None:
        self.mark, self.on_wait = mark, on_wait
        self.is_loading = False
        self._owner = os.getpid(), threading.get_ident()
        if not _monitors:
            for (owner, name), real in _REAL_METHODS.items():
                setattr(owner, name, _monitored(real))
        _monitors.append(self)

    def detach(self) -> None:
        """Stop timing. The last monitor to stop puts the real methods back."""
        if self in _monitors:
            _monitors.remove(self)
            if not _monitors:
                for (owner, name), real in _REAL_METHODS.items():
                    setattr(owner, name, real)

    def is_on_own_thread(self) -> bool:
        """Whether the caller is the process and thread that made this monitor."""
        return self._owner == (os.getpid(), threading.get_ident())

    def fetch(self, real: Callable[[Any], Any], source: Any) -> Any:
        """Call the real method, on a loader for its iterator or on an iterator for a batch."""
        return real(source)


def _monitored(real: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @wraps(real)
    def method(source: Any) -> Any:
        active = [one for one in _monitors if one.is_on_own_thread() and not one.is_loading]
        starts = [monitor.mark() for monitor in active]
        for monitor in active:
            monitor.is_loading = True
        try:
            return active[0].fetch(real, source) if active else real(source)
        finally:
            for monitor, start in zip(active, starts, strict=True):
                monitor.is_loading = False
                monitor.on_wait((start, monitor.mark()))

    return method
