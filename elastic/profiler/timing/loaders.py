"""Watching a loop's DataLoaders: how long it waits for them, and what they give it to train on."""

import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Sized
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from elastic.profiler.machine import Mark
from elastic.profiler.timing.counting import BatchSize, size_of

_MOST_FETCHED_AHEAD = 2  # by a framework, which fetches early to see the end of an epoch coming
_SAMPLERS_OF_A_PART = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
_monitors: list["LoaderMonitor"] = []
_drawn: WeakKeyDictionary[Any, deque[int]] = WeakKeyDictionary()
"""For each iterator, the samples of each batch that its sampler has drawn and it has not given."""


class LoaderMonitor:
    """Reports each wait for a DataLoader, and counts its batches.

    Loaders have no hook, so three of their methods are wrapped. Only the thread that makes the
    monitor is watched: one that loads ahead keeps nobody waiting. `on_wait` gets the results of
    `mark` from before and after the wait. On a GPU those are events, so a wait counts only where
    the device had no work.
    """

    def __init__(
        self, mark: Callable[[], Mark], on_wait: Callable[[tuple[Mark, Mark]], None]
    ) -> None:
        self.mark, self.on_wait = mark, on_wait
        self.is_loading = False
        self.epoch_samples: int | None = None
        """The size of the dataset that training last took a batch from, if it has one."""
        self._owner = os.getpid(), threading.get_ident()
        # These are by the id of a dataset, since a loop may make new loaders for it.
        self._fetched: dict[int, list[BatchSize]] = {}
        self._epochs: dict[int, int | None] = {}
        self._times_taken = Counter[int]()
        if not _monitors:
            for (owner, name), (_, wrapper) in _METHODS.items():
                setattr(owner, name, wrapper)
        _monitors.append(self)

    def detach(self) -> None:
        """Stop watching. The last monitor to stop puts the real methods back."""
        if self in _monitors:
            _monitors.remove(self)
            if not _monitors:
                for (owner, name), (real, _) in _METHODS.items():
                    setattr(owner, name, real)

    def is_on_own_thread(self) -> bool:
        """Whether the caller is the process and thread that made this monitor."""
        return self._owner == (os.getpid(), threading.get_ident())

    def fetch(self, real: Callable[[Any], Any], source: Any) -> Any:
        """Call the real method, on a loader for its iterator or on an iterator for a batch."""
        return real(source)

    def is_training(self) -> bool:
        """Whether a batch that is fetched now may be trained on, and is not for validation."""
        return torch.is_grad_enabled()

    def note(self, batch: Any, iterator: Any, samples: int | None) -> None:
        """Count a batch that the loop has been given."""
        if self.is_training() and (size := size_of(batch, samples)):
            key = id(iterator._dataset)
            self._fetched[key] = self._fetched.pop(key, [])  # so that the latest comes last
            self._fetched[key].append(size)
            if key not in self._epochs:
                self._epochs[key] = _epoch_samples(iterator)

    @property
    def has_batches(self) -> bool:
        """Whether any batch has been fetched and not yet taken."""
        return bool(self._fetched)

    def take(self, passes: int, expected: int | None = None) -> list[BatchSize]:
        """The batches that the last so many passes trained on.

        They are of one loader: that which has served most often, or else that whose batches are of
        the `expected` size. Any other is for validation, or gives extra inputs.
        """
        if not self._fetched:
            return []

        def likelihood(key: int) -> tuple[int, bool]:
            return self._times_taken[key], bool(self._fetched[key][-1].samples == expected)

        key = max(reversed(self._fetched), key=likelihood)
        fetched = self._fetched[key]
        count = max(1, passes, len(fetched) - _MOST_FETCHED_AHEAD)
        self._fetched = {key: fetched[count:]} if fetched[count:] else {}
        self._times_taken[key] += 1
        self.epoch_samples = self._epochs[key]
        return fetched[:count]


def samples_drawn(iterator: Any) -> int | None:
    """The samples of the batch that an iterator has just given, if its sampler drew them."""
    drawn = _drawn.get(iterator)
    return drawn.popleft() if drawn else None


def _epoch_samples(iterator: Any) -> int | None:
    """The samples of an epoch over all ranks. None for a stream, or a dataset of batches."""
    sampler = iterator._index_sampler
    if not iterator._auto_collation:
        return None
    if isinstance(sampler, list):
        return sum(map(len, sampler)) or None
    if isinstance(inner := getattr(sampler, "sampler", None), _SAMPLERS_OF_A_PART):
        return len(inner)
    try:
        return len(iterator._dataset) or None
    except (TypeError, NotImplementedError):
        return None


def _monitored(real: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @wraps(real)
    def method(source: Any) -> Any:
        active = [one for one in _monitors if one.is_on_own_thread() and not one.is_loading]
        starts = [monitor.mark() for monitor in active]
        for monitor in active:
            monitor.is_loading = True
        try:
            result = active[0].fetch(real, source) if active else real(source)
        finally:
            for monitor, start in zip(active, starts, strict=True):
                monitor.is_loading = False
                monitor.on_wait((start, monitor.mark()))
        if not isinstance(source, DataLoader):
            samples = samples_drawn(source)
            for monitor in active:
                monitor.note(result, source, samples)
        return result

    return method


def _counting_indices(real: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @wraps(real)
    def method(iterator: Any) -> Any:
        indices = real(iterator)
        if iterator._auto_collation and isinstance(indices, Sized):
            _drawn.setdefault(iterator, deque()).append(len(indices))
        return indices

    return method


# Each real method, with its wrapper. Beginning an epoch is a wait too, since it starts processes.
_METHODS = {
    (owner, name): (getattr(owner, name), wrap(getattr(owner, name)))
    for owner, name, wrap in (
        (_BaseDataLoaderIter, "__next__", _monitored),
        (DataLoader, "__iter__", _monitored),
        (_BaseDataLoaderIter, "_next_index", _counting_indices),
    )
}
