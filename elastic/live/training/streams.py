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
    """Whether a dataset can only be iterated over, and not indexed."""
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")


# Checkpoints hold the module, names and fields of the next two classes, so none may change.


class _Start(NamedTuple):
    """The state just before a chunk of samples, from which the chunk can be read again."""

    state: Any
    """The dataset's own position, or None if it cannot save one."""
    random: randomness.RandomState


class StreamPosition(NamedTuple):
    """The place in a stream at which a step's samples begin."""

    start: _Start
    skipped: int
    """How many samples of the chunk at `start` earlier steps had."""
    digests: list[str]
    """A digest of each of the next few samples."""


class Stream:
    """Reads one epoch of a dataset. It has random generators of its own, alike on all ranks.

    It is read in chunks of `chunk_samples`. The order of the samples depends on that size, and on
    the `num_workers` in the `DataLoader` options.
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
        self._buffer: deque[tuple[_Start, int, Any]] = deque()
        """The samples that no step has had yet, each with its chunk's start and its index there."""
        self._open(None)

    def peek(self, count: int) -> list[Any]:
        """The next `count` samples, without moving past them. There are fewer only at the end."""
        while len(self._buffer) < count and self._read_chunk():
            pass
        return [sample for *_, sample in islice(self._buffer, count)]

    def skip(self, count: int) -> None:
        """Move past so many samples, or to the end."""
        while count and self.peek(1):
            self._buffer.popleft()
            count -= 1

    def digests(self) -> list[str]:
        """A digest of each of the next few samples that have been read."""
        return [_digest(sample) for *_, sample in islice(self._buffer, _SAMPLES_CHECKED)]

    def position(self) -> StreamPosition:
        """The place of the next sample, which `peek` must have read, for `resume`."""
        start, skipped, _ = self._buffer[0]
        return StreamPosition(start, skipped, self.digests())

    def resume(self, position: StreamPosition, offset: int) -> None:
        """Go to where a checkpoint was saved, `offset` samples into the epoch."""
        if position.start.state is not None:
            attributes = {name: _snapshot(one) for name, one in vars(self._dataset).items()}
            with suppress(Exception):  # a fault that is not the state's comes again below
                self._open(position.start)
                self.skip(position.skipped)
                if self._continues_with(position.digests):
                    return
            # Its state leaves something out, such as a shuffle buffer.
            logging.getLogger("elastic").warning(
                "The stream's saved position does not lead to the right samples, so it is read "
                "again from its start, up to where training stopped."
            )
            vars(self._dataset).clear()
            vars(self._dataset).update(attributes)
            self._open(None)
        self.skip(offset)
        if not self._continues_with(position.digests):
            raise InputError(
                "The stream does not give the samples that it gave before the checkpoint, so some "
                "would be skipped and others repeated. Seed its shuffling, and keep its files as "
                "they were."
            )

    def _continues_with(self, digests: list[str]) -> bool:
        self.peek(len(digests))
        return self.digests()[: len(digests)] == digests

    def _open(self, start: _Start | None) -> None:
        self._buffer.clear()
        self._random = start.random if start else randomness.seeded(self._seed)
        self._source = self._loader() if self._options.get("num_workers") else self._dataset
        if start:
            self._source.load_state_dict(start.state)
        self._chunks = self._all_chunks()

    def _loader(self) -> Any:
        """A loader of chunks. Only torchdata's can get a dataset's position from the workers."""
        loader: Any = DataLoader
        if self._is_stateful:
            needed_by = "A stream that saves its position, with num_workers,"
            torchdata = import_extra("streams", "torchdata.stateful_dataloader", needed_by)
            loader = torchdata.StatefulDataLoader
        options = self._options | {"generator": torch.Generator().manual_seed(self._seed)}
        return loader(self._dataset, self._chunk_samples, collate_fn=list, **options)

    def _all_chunks(self) -> Iterator[list[Any]]:
        if self._source is not self._dataset:
            yield from self._source
            return
        samples = iter(self._dataset)
        while chunk := list(islice(samples, self._chunk_samples)):
            yield chunk

    def _read_chunk(self) -> bool:
        """Add a chunk to the buffer, under the stream's own generators. False at the end."""
        script_random = randomness.capture()
        randomness.restore(self._random)
        try:
            state = copy.deepcopy(self._source.state_dict()) if self._is_stateful else None
            start, chunk = _Start(state, self._random), next(self._chunks, [])
            self._random = randomness.capture()
        finally:
            randomness.restore(script_random)
        self._buffer.extend((start, index, sample) for index, sample in enumerate(chunk))
        return bool(chunk)


def _snapshot(attribute: Any) -> Any:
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
