"""Training on a dataset that can only be read in order.

Every rank reads the whole stream and keeps its own share, so the steps are the same on any count of
GPUs. A checkpoint holds digests of the samples that come next, by which a resume is verified.
"""

import copy
import hashlib
import logging
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from elastic.common.errors import InputError
from elastic.common.plugins import import_extra
from elastic.live.training import randomness
from elastic.live.training.trees import leaves_of

_SAMPLES_CHECKED = 16
_WORKER_OPTIONS = ("num_workers", "prefetch_factor", "worker_init_fn", "multiprocessing_context")


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")


class _Start(NamedTuple):
    """What it takes to read a chunk of samples again."""

    state: Any
    """The dataset's own position, or None if it cannot save one."""
    random: randomness.RandomState


class StreamPosition(NamedTuple):
    """Just before a step's samples."""

    start: _Start
    skipped: int
    """The samples of that chunk which earlier steps had."""
    digests: list[str]


class Stream:
    """One epoch of a dataset. It draws from random generators of its own, alike on all ranks.

    It is read in chunks of `chunk_samples`, which like the count of workers sets the order.
    """

    def __init__(
        self, dataset: Any, epoch: int, seed: int, chunk_samples: int, options: dict[str, Any]
    ) -> None:
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        self._dataset, self._chunk_samples = dataset, chunk_samples
        self._seed = randomness.seed_from(seed, epoch)
        self._options = {name: options[name] for name in _WORKER_OPTIONS if name in options}
        self._is_stateful = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        self._read: deque[tuple[_Start, int, Any]] = deque()
        """Samples that no step has had yet, each with its chunk and its place in that."""
        self._open(None)

    def peek(self, count: int) -> list[Any]:
        """The next samples. There are fewer only at the end."""
        while len(self._read) < count and self._read_chunk():
            pass
        return [sample for *_, sample in islice(self._read, count)]

    def skip(self, count: int) -> None:
        while count and self.peek(1):
            self._read.popleft()
            count -= 1

    def digests(self) -> list[str]:
        """Of the next few samples that have been read."""
        return [_digest(sample) for *_, sample in islice(self._read, _SAMPLES_CHECKED)]

    def position(self) -> StreamPosition:
        start, skipped, _ = self._read[0]
        return StreamPosition(start, skipped, self.digests())

    def resume(self, position: StreamPosition, offset: int) -> None:
        """Go to where a checkpoint was saved, `offset` samples into the epoch."""
        if position.start.state is not None:
            attributes = {name: _copy_of(one) for name, one in vars(self._dataset).items()}
            with suppress(Exception):  # a fault that is not the state's comes again below
                self._open(position.start)
                self.skip(position.skipped)
                if self._goes_on_with(position.digests):
                    return
            # Its state is not the whole story: a shuffle buffer, for one, is left out of it.
            logging.getLogger("elastic").warning(
                "The stream's saved position does not lead to the right samples, so it is read "
                "again from its start, up to where training stopped."
            )
            vars(self._dataset).clear()
            vars(self._dataset).update(attributes)
            self._open(None)
        self.skip(offset)
        if not self._goes_on_with(position.digests):
            raise InputError(
                "The stream does not give the samples that it gave before the checkpoint, so some "
                "would be skipped and others repeated. Seed its shuffling, and keep its files as "
                "they were."
            )

    def _goes_on_with(self, digests: list[str]) -> bool:
        self.peek(len(digests))
        return self.digests()[: len(digests)] == digests

    def _open(self, start: _Start | None) -> None:
        self._read.clear()
        self._random = start.random if start else randomness.seeded(self._seed)
        self._source = self._loader() if self._options.get("num_workers") else self._dataset
        if start:
            self._source.load_state_dict(start.state)
        self._chunks = self._all_chunks()

    def _loader(self) -> Any:
        """A dataset's position is in the workers, from where only torchdata's loader can get it."""
        kind: Any = DataLoader
        if self._is_stateful:
            needed_by = "A stream that saves its position, with num_workers,"
            kind = import_extra("streams", "torchdata.stateful_dataloader", needed_by)
            kind = kind.StatefulDataLoader
        generator = torch.Generator().manual_seed(self._seed)
        return kind(
            self._dataset,
            self._chunk_samples,
            collate_fn=list,
            generator=generator,
            **self._options,
        )

    def _all_chunks(self) -> Iterator[list[Any]]:
        if self._source is not self._dataset:
            yield from self._source
            return
        samples = iter(self._dataset)
        while chunk := list(islice(samples, self._chunk_samples)):
            yield chunk

    def _read_chunk(self) -> bool:
        scripts = randomness.capture()
        randomness.restore(self._random)
        try:
            state = copy.deepcopy(self._source.state_dict()) if self._is_stateful else None
            start, chunk = _Start(state, self._random), next(self._chunks, [])
            self._random = randomness.capture()
        finally:
            randomness.restore(scripts)
        self._read.extend((start, at, sample) for at, sample in enumerate(chunk))
        return bool(chunk)


def _copy_of(attribute: Any) -> Any:
    return copy.copy(attribute) if isinstance(attribute, dict | list) else attribute


def _digest(sample: Any) -> str:
    digest = hashlib.sha256()
    for _, leaf in leaves_of(sample):
        if isinstance(leaf, torch.Tensor):
            leaf = leaf.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
        if isinstance(leaf, np.ndarray) and leaf.dtype.hasobject:
            leaf = str(leaf.shape)
        if hasattr(leaf, "tobytes"):  # an array or an image
            digest.update(leaf.tobytes())
        elif isinstance(leaf, str | bytes | int | float):
            digest.update(ascii(leaf).encode())
    return digest.hexdigest()[:16]
