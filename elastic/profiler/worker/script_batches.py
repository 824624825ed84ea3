"""Following the batches of a script: from its DataLoaders, or else as its model is given them."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.data import DataLoader

from elastic.profiler.machine import Mark
from elastic.profiler.timing.counting import BatchSize, first_tensor, size_of, tensors_in
from elastic.profiler.timing.loaders import LoaderMonitor, samples_drawn
from elastic.profiler.timing.steps import Work

_SHAPES_KEPT = 64
_watching: list["ModelInputs"] = []


class ModelInputs:
    """Watches the script's model, which is the first module with weights to compute a gradient."""

    def __init__(self, on_first_forward: Callable[[], None]) -> None:
        self.is_in_forward = False
        """Whether a forward pass has begun, and no backward pass since."""
        self.latest: BatchSize | None = None
        self.new: list[BatchSize] = []
        """The inputs since the last step, less those that the model had just been given."""
        self._model: Module | None = None
        self._was_training = True
        self._last: tuple[Callable[[], object], object] = lambda: None, None
        self._on_first_forward = on_first_forward
        self._hook = register_module_forward_pre_hook(self._on_any_forward)
        _watching.append(self)

    @property
    def is_evaluating(self) -> bool:
        """Whether the model has been put in another mode than that in which it trains."""
        return self._model is not None and self._model.training != self._was_training

    def stop_looking(self) -> None:
        """Stop looking for the model, if it has not been found."""
        self._hook.remove()

    def _on_any_forward(self, module: Module, args: tuple[Any, ...]) -> None:
        if torch.is_grad_enabled() and next(module.parameters(), None) is not None:
            self._hook.remove()  # before a compiler can see it
            self._model, self._was_training = module, module.training
            self._on_first_forward()
            self.note(args)
            module.register_forward_pre_hook(_on_model_forward, with_kwargs=True)

    def note(self, inputs: Any) -> None:
        """Count what the model is given, if that is for training and is not made by a model."""
        first = first_tensor(inputs)
        # Checkpointing may run the model again within the backward pass.
        is_training = torch.is_grad_enabled() and torch._C._current_graph_task_id() == -1
        self.is_in_forward |= is_training
        if not is_training or first is None or first.grad_fn is not None:
            return
        base = first if first._base is None else first._base
        is_plain = type(first) is Tensor and first.layout == torch.strided and not first.is_nested
        place = first.storage_offset() if is_plain else None, first._version
        if base is not self._last[0]() or place != self._last[1]:
            self._last, self.latest = (weakref.ref(base), place), size_of(inputs)
            self.new += filter(None, [self.latest])


def _on_model_forward(module: Module, args: Any, kwargs: Any) -> None:
    """A function of the module's own, so that the script can still copy and pickle its model."""
    if not torch.compiler.is_compiling():
        for inputs in _watching:
            if module is inputs._model:
                inputs.note((args, kwargs))


class ScriptLoaders(LoaderMonitor):
    """Watches a script's DataLoaders, and can empty their queues."""

    def __init__(
        self,
        mark: Callable[[], Mark],
        on_wait: Callable[[tuple[Mark, Mark]], None],
        inputs: ModelInputs,
    ) -> None:
        super().__init__(mark, on_wait)
        self.workers = 0
        """The processes of the loader that gave the latest batch."""
        self.dimensions: set[int] = set()
        """The sizes of all dimensions of the tensors in the first batches."""
        self.was_asked = False
        """Whether the script has asked for a batch since this was cleared, even past the end."""
        self._inputs = inputs
        self._is_inspecting, self._must_drain = True, False
        self._running: weakref.WeakSet[Any] = weakref.WeakSet()
        # For each iterator, how many batches were thrown away, and one to give in their place.
        self._owed: weakref.WeakKeyDictionary[Any, tuple[int, Any]] = weakref.WeakKeyDictionary()

    @property
    def is_in_use(self) -> bool:
        """Whether the script is part of the way through a loader that it trains from."""
        return self.has_batches or bool(self._running)

    def drain_at_next_batch(self) -> None:
        """Have the next fetch throw away what is prefetched, and stop inspecting batches."""
        self._is_inspecting, self._must_drain = False, True

    def is_training(self) -> bool:
        return super().is_training() and not self._inputs.is_evaluating

    def fetch(self, real: Callable[[Any], Any], source: Any) -> Any:
        if isinstance(source, DataLoader) or not self.is_training():
            return real(source)
        self.was_asked = True
        try:
            batch = real(source)
        except StopIteration:
            # The script may count on the length of an epoch.
            owed, batch = self._owed.get(source, (0, None))
            if not owed:
                self._running.discard(source)
                raise
            self._owed[source] = owed - 1, batch
        self._running.add(source)
        self.workers = source._num_workers
        if self._must_drain:
            self._must_drain = False
            # The last of these are really waited for, which shows how long a loader's cycle is.
            with suppress(StopIteration):
                for drained in range(self.workers * (1 + getattr(source, "_prefetch_factor", 0))):
                    real(source)
                    samples_drawn(source)
                    self._owed[source] = drained + 1, batch
        if self._is_inspecting:
            tensors = [one for one in tensors_in(batch) if not one.is_nested][:_SHAPES_KEPT]
            self.dimensions.update(size for tensor in tensors for size in tensor.shape)
        return batch


class ScriptBatches:
    """Says which batches each of a script's steps trained on. `asked` is its `{batch}`, if any."""

    def __init__(
        self, loaders: ScriptLoaders, inputs: ModelInputs, ranks: int, asked: int | None
    ) -> None:
        self._loaders, self._inputs, self._ranks, self._asked = loaders, inputs, ranks, asked
        self.is_from_loader = False
        self.is_static = True
        """Whether it trains on one batch again and again, as benchmarks do, as far as is known."""
        self.sequence_parts = 1
        """The parts into which each loaded sequence is cut, of which the model is given one."""
        self._latest: BatchSize | None = None

    @property
    def has_new(self) -> bool:
        """Whether the script has moved on to another batch since `take`."""
        if self._loaders.is_in_use:  # a batch that was fetched early waits for the next request
            return self._loaders.has_batches and self._loaders.was_asked
        return bool(self._inputs.new)

    def take(self, passes: int) -> list[BatchSize]:
        """The new batches of a step that has just ended, after so many backward passes."""
        passes, uses_loader = max(1, passes), self._loaders.is_in_use
        # A model may be run twice for one pass, as on the two of a pair.
        given, self._inputs.new = self._inputs.new[:passes], []
        batches, was_asked, self._loaders.was_asked = given, self._loaders.was_asked, False
        if uses_loader and not was_asked:
            batches = []
        elif uses_loader:
            batches = self._as_trained(self._loaders.take(passes, self._asked), given)
        elif len(given) > 1 and sum(one.samples for one in given) == self._asked:
            batches = [BatchSize(*map(sum, zip(*given, strict=True)))]  # it was cut into chunks
        if batches:
            self.is_from_loader, self._latest = uses_loader, batches[-1]
        elif self.is_static and self._latest:
            return [self._latest] * passes
        return batches

    def _as_trained(self, loaded: list[BatchSize], given: list[BatchSize]) -> list[BatchSize]:
        """The batches that were loaded, with what the model's inputs show of them."""
        if not (loaded and given):
            return loaded
        if not loaded[0].positions and given[0].positions and len(loaded) == len(given):
            # The loader gave text, which the loop has made into tokens.
            return [
                new._replace(samples=old.samples) for old, new in zip(loaded, given, strict=True)
            ]
        if self._ranks > 1:
            whole, own = Work.of(loaded), Work.of(one._replace(tokens=0) for one in given)
            is_a_part = not whole.positions or whole.positions > own.positions
            if whole.samples == self._ranks * own.samples and is_a_part:
                return given  # this rank loads for all of them
            if whole.samples == own.samples and own.positions:
                parts = round(whole.positions / own.positions)
                is_cut = abs(parts * own.positions - whole.positions) <= parts * whole.samples
                self.sequence_parts = parts if parts and is_cut else 1
        return loaded
