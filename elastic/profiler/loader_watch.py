"""Timing a loop's waits for its DataLoaders. They have no hook, so two methods are wrapped."""

import os
import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

# Beginning an epoch is a wait too, since it starts the loaders' processes.
_METHODS = {
    (kind, name): getattr(kind, name)
    for kind, name in ((_BaseDataLoaderIter, "__next__"), (DataLoader, "__iter__"))
}
_watches: list["LoaderWatch"] = []


class LoaderWatch:
    """Of the thread that makes it. One that loads ahead for the loop does not keep it waiting."""

    def __init__(self, mark: Callable[[], Any]) -> None:
        self.mark = mark
        """On a GPU it gives an event, so a wait counts only where the device had no work."""
        self.waits: list[tuple[Any, Any]] = []
        self.is_inside = False
        self._owner = os.getpid(), threading.get_ident()
        if not _watches:
            for (kind, name), real in _METHODS.items():
                setattr(kind, name, _watched(real))
        _watches.append(self)

    def detach(self) -> None:
        if self in _watches:
            _watches.remove(self)
            for (kind, name), real in () if _watches else _METHODS.items():
                setattr(kind, name, real)

    def is_on_own_thread(self) -> bool:
        return self._owner == (os.getpid(), threading.get_ident())

    def fetch(self, real: Callable[[Any], Any], source: Any) -> Any:
        """`source` is a loader that is asked for its iterator, or that for a batch."""
        return real(source)


def _watched(real: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @wraps(real)
    def method(source: Any) -> Any:
        began = {
            one: one.mark() for one in _watches if one.is_on_own_thread() and not one.is_inside
        }
        for watch in began:
            watch.is_inside = True
        try:
            return next(iter(began)).fetch(real, source) if began else real(source)
        finally:
            for watch, mark in began.items():
                watch.is_inside = False
                watch.waits.append((mark, watch.mark()))

    return method
