"""The batches that a script takes from its DataLoaders."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.utils.data import DataLoader

from elastic.profiler.loader_watch import LoaderWatch

_SHAPES_KEPT = 64


class ScriptBatches(LoaderWatch):
    def __init__(self, mark: Callable[[], Any]) -> None:
        super().__init__(mark)
        self.count = 0
        self.workers = 0
        """The processes of the loader that gave the latest batch."""
        self.size: int | None = None
        self.dimensions: set[int] = set()
        """Of the tensors in the latest batches that were looked into."""
        self.sequence_lengths: set[int] = set()
        self._is_looking, self._must_drain = True, False
        self._owed: WeakKeyDictionary[Any, tuple[int, Any]] = WeakKeyDictionary()

    def begin_training(self) -> None:
        """Any batches before the last were of something else, such as a first validation."""
        self.waits.clear()
        self.sequence_lengths.clear()

    def drain(self) -> None:
        """Pass over what has been prefetched, which would hide that loaders cannot keep up."""
        self._is_looking, self._must_drain = False, True

    def fetch(self, real: Callable[[Any], Any], source: Any) -> Any:
        if isinstance(source, DataLoader):
            return real(source)
        try:
            batch = real(source)
        except StopIteration:
            # The script may count on the length of an epoch.
            owed, batch = self._owed.get(source, (0, None))
            if not owed:
                raise
            self._owed[source] = owed - 1, batch
        self.count, self.workers = self.count + 1, source._num_workers
        if self._must_drain:
            self._must_drain = False
            self._pass_over(real, source, batch)
        if self._is_looking:
            self._look_into(batch, source)
        return batch

    def _pass_over(self, real: Callable[[Any], Any], source: Any, batch: Any) -> None:
        """The last of them are really waited for, which shows how long a loader's cycle is."""
        with suppress(StopIteration):
            for _ in range(self.workers * (1 + getattr(source, "_prefetch_factor", 0))):
                real(source)
                self._owed[source] = self._owed.get(source, (0,))[0] + 1, batch

    def _look_into(self, batch: Any, source: Any) -> None:
        shapes = [tensor.shape for tensor in tensors_in(batch) if tensor.ndim][:_SHAPES_KEPT]
        asked = getattr(source._index_sampler, "batch_size", None)
        self.dimensions = {size for shape in shapes for size in shape} | {asked or 0}
        self.size = asked or next((shape[0] for shape in shapes), None)
        if isinstance(batch, Mapping) and isinstance(tokens := batch.get("input_ids"), Tensor):
            self.sequence_lengths.add(tokens.shape[-1])


def tensors_in(batch: Any) -> Iterator[Tensor]:
    if isinstance(batch, Tensor):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from tensors_in(part)
