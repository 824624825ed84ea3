"""Timing a script's steps from hooks, and finding out what it trains, with no change to it."""

import gc
import json
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import wraps
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from elastic.profiler.launch import messages
from elastic.profiler.launch.messages import ModelFacts, PointResult, ScriptLaunch
from elastic.profiler.machine import RankDevice
from elastic.profiler.timing import weights
from elastic.profiler.timing.batches import LoaderMonitor, tensors_in
from elastic.profiler.timing.protocol import PointTimer, Steps
from elastic.profiles.measurements import Restart, Sharding

_FEWEST_STEPS = 6
_MOST_PASSES_A_STEP = 5000
_SHAPES_KEPT = 64
_HALF_PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_MIXED_PRECISION_CLASSES = ("MixedPrecisionPolicy", "MixedPrecision")  # of the two FSDPs


class ScriptError(Exception):
    """The script cannot be profiled as it is. The message is a sentence less its subject, "it"."""


class StoreGroup:
    """A `RankGroup` that talks through torchrun's store, apart from the script's process group."""

    def __init__(self, rank: int, ranks: int) -> None:
        self._rank, self._ranks, self._turns = rank, ranks, count()
        # Read now, since scripts often set these to something else.
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self._rendezvous = messages.Rendezvous(host, port, "elastic-script")
        self._store = messages.connect_to_store(self._rendezvous)

    def barrier(self) -> None:
        """Nothing is needed: the exchange that ends each round lines the ranks up."""

    def max(self, values: Any) -> Any:
        return self._reduce(values, lambda each: np.max(each, axis=0).tolist())

    def gather(self, value: Any) -> list[Any]:
        return list(self._reduce(value, list))

    def announce_end(self) -> None:
        """Tell the other ranks that the first has its answer."""
        self._store.set("over", "")

    def on_end(self, callback: Callable[[], None]) -> None:
        """Call back from another thread at `announce_end`, since this one may be stuck waiting."""
        store = messages.connect_to_store(self._rendezvous)

        def wait() -> None:
            store.get("over")
            callback()

        threading.Thread(target=wait, daemon=True).start()

    def _reduce(self, own: Any, combine: Callable[[list[Any]], Any]) -> Any:
        """The first rank combines all of the ranks' values, and every rank gets the result."""
        if self._ranks == 1:
            return combine([own])
        turn = next(self._turns)
        if self._rank:
            self._store.set(f"{turn}/{self._rank}", json.dumps(own))
            return json.loads(self._store.get(f"{turn}/all"))
        others = self._store.multi_get([f"{turn}/{rank}" for rank in range(1, self._ranks)])
        result = combine([own, *map(json.loads, others)])
        self._store.set(f"{turn}/all", json.dumps(result))
        return result


class ScriptLoaders(LoaderMonitor):
    """Watches a script's DataLoaders: counts and times their batches, and notes their shapes."""

    def __init__(self, timer: PointTimer) -> None:
        super().__init__(
            lambda: timer.device.mark(), lambda wait: timer.step.data_waits.append(wait)
        )
        self._timer = timer
        self.workers = 0
        """The processes of the loader that gave the latest batch."""
        self.batch_size: int | None = None
        self.dimensions: set[int] = set()
        """The sizes of all dimensions of the tensors in the last batch that was inspected."""
        self.sequence_lengths: set[int] = set()
        self._is_inspecting, self._must_drain = True, False
        # For each iterator, how many batches were thrown away, and one to give in their place.
        self._owed: WeakKeyDictionary[Any, tuple[int, Any]] = WeakKeyDictionary()

    def drain_at_next_batch(self) -> None:
        """Have the next fetch throw away what is prefetched, and stop inspecting batches."""
        self._is_inspecting, self._must_drain = False, True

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
        self._timer.step.batches += 1
        self.workers = source._num_workers
        if self._must_drain:
            self._must_drain = False
            # The last of these are really waited for, which shows how long a loader's cycle is.
            with suppress(StopIteration):
                for drained in range(self.workers * (1 + getattr(source, "_prefetch_factor", 0))):
                    real(source)
                    self._owed[source] = drained + 1, batch
        if self._is_inspecting:
            self._inspect(batch, source)
        return batch

    def _inspect(self, batch: Any, source: Any) -> None:
        shapes = [tensor.shape for tensor in tensors_in(batch) if tensor.ndim][:_SHAPES_KEPT]
        asked = getattr(source._index_sampler, "batch_size", None)
        self.dimensions = {size for shape in shapes for size in shape} | {asked or 0}
        self.batch_size = asked or next((shape[0] for shape in shapes), None)
        if isinstance(batch, Mapping) and isinstance(tokens := batch.get("input_ids"), Tensor):
            self.sequence_lengths.add(tokens.shape[-1])


class ScriptModel:
    """What a script trains, and how. Make it before the script runs, and `inspect` after a step."""

    def __init__(self) -> None:
        self.first_forward_at_s: float | None = None
        self.input_size: int | None = None
        """The first dimension of what the model was first given."""
        self.ddp_wrappers: list[DistributedDataParallel] = []
        self.is_compiled = False
        self._optimizers: list[torch.optim.Optimizer] = []
        self._dtypes: set[torch.dtype] = set()
        self._hook = register_module_forward_pre_hook(self._on_forward)
        self._real_autocast_init = torch.autocast.__init__

        @wraps(self._real_autocast_init)
        def note_dtype(autocast: Any, *args: Any, **kwargs: Any) -> None:
            self._real_autocast_init(autocast, *args, **kwargs)
            if autocast._enabled:
                self._dtypes.add(autocast.fast_dtype)

        torch.autocast.__init__ = note_dtype  # type: ignore[method-assign,assignment]

    def inspect(self) -> None:
        """Find the script's wrappers, optimizers and weights among all of Python's objects."""
        torch.autocast.__init__ = self._real_autocast_init  # type: ignore[method-assign]
        self._hook.remove()
        for thing in gc.get_objects():
            # By type alone, since lazy modules load when `isinstance` asks them for theirs.
            if issubclass(kind := type(thing), DistributedDataParallel):
                self.ddp_wrappers.append(thing)
            elif issubclass(kind, torch.optim.Optimizer) and "param_groups" in vars(thing):
                self._optimizers.append(thing)
            elif kind.__name__ in _MIXED_PRECISION_CLASSES:
                self._dtypes.add(getattr(thing, "param_dtype", None) or torch.float32)
            self.is_compiled |= kind.__name__ == "OptimizedModule"
        self.weights = weights.trainable_weights(self._optimizers)
        self.size = weights.model_size(self.weights)

    def optimizer_state(self) -> Iterator[Tensor]:
        """This rank's shard of each tensor in the optimizers' state."""
        return map(weights.local_shard, tensors_in([one.state for one in self._optimizers]))

    def facts(self, ranks: int, loaders: ScriptLoaders) -> ModelFacts:
        """The model's size, and the fields of the workload that only running the script shows."""
        size, sharding = self.size, None
        if size.is_sharded:
            state_bytes = ranks * sum(tensor.nbytes for tensor in self.optimizer_state())
            update = {"state_bytes": 2.0 * size.gradient_bytes + state_bytes}
            sharding = Sharding.usual(size.gradient_bytes).model_copy(update=update)
        seq_len = min(loaders.sequence_lengths) if len(loaders.sequence_lengths) == 1 else None
        workload = {
            "strategy": "fsdp" if sharding else "ddp",
            "loader_workers": loaders.workers,
            "seq_len": seq_len,
            "compile": self.is_compiled,
        }
        dtypes = {*self._dtypes, max(self.weights, key=Tensor.numel).dtype}
        if halves := [name for dtype, name in _HALF_PRECISIONS.items() if dtype in dtypes]:
            workload["precision"] = halves[0]
        return ModelFacts(size.parameters, size.gradient_bytes, seq_len, None, sharding, workload)

    def _on_forward(self, module: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
        if torch.is_grad_enabled():
            self._hook.remove()  # before a compiler can see it
            self.first_forward_at_s = time.time()
            self.input_size = next((len(one) for one in tensors_in(inputs) if one.ndim), None)


class ScriptTimer(PointTimer):
    """The timing protocol for a script. Make it before the script runs."""

    def __init__(
        self, launch: ScriptLaunch, group: StoreGroup, heartbeat: Callable[[str], None]
    ) -> None:
        # Which GPU the script uses is known only after a step.
        super().__init__(RankDevice(torch.device("cpu")), group, heartbeat)
        self._launch, self.layout = launch, launch.layout
        self.loaders, self._model = ScriptLoaders(self), ScriptModel()
        self.steps = 0
        self._protocol = self.measure(launch.request)
        self._count_passes()

    @property
    def has_enough_steps(self) -> bool:
        """Whether there would be a point, if the script were stopped now."""
        return self.steps >= _FEWEST_STEPS

    def on_step(self) -> bool:
        """Call after each step of the optimizer. Returns whether the protocol is finished."""
        self.steps += 1
        if self.steps == 1:
            self._after_first_step()
        return next(self._protocol, "finished") == "finished"

    def result(self, ending: str, advice: str) -> PointResult | None:
        """The first rank's answer to its request, which may be asked for at any time.

        `ending` is what the script did, and `advice` what the user should do, if that cut the
        timing short.
        """
        request, warnings = self._launch.request, []
        if not self.steps:
            raise ScriptError(
                f"{ending} without one step of a torch.optim optimizer, so there is nothing to time"
            )
        if isinstance(request, messages.TryBatch):
            return None
        if not self.timings:
            if not self.has_enough_steps:
                raise ScriptError(
                    f"{ending} after only {self.steps} of its optimizer's steps, which is too few "
                    "to time. Give it arguments that make it train for longer first"
                )
            warnings.append(
                f"the script {ending} after {self.steps:,} steps, which cut the timing short. "
                + advice
            )
        facts = self._model.facts(self.layout.gpus, self.loaders)
        point = self.point(self._local_batch(request), facts.tokens_per_sample, warnings)
        restart = self._restart(point.passes * point.step_time) if request.with_restart else None
        return PointResult(point, facts, restart)

    def _after_first_step(self) -> None:
        self._first_step_at_s = time.time()
        self._model.inspect()
        self.can_skip_sync = bool(self._model.ddp_wrappers)
        self.is_compiled = self._model.is_compiled
        self.loaders.sequence_lengths.clear()  # earlier batches may be of a first validation
        if self._launch.spec.hardware.device == "cuda":
            index = self._model.size.device.index
            index = int(os.environ["LOCAL_RANK"]) if index is None else index
            self.device = RankDevice(torch.device("cuda", index))
            torch.cuda.set_device(self.device.torch)
            if not self.device.peak_memory_bytes():
                raise ScriptError("trains on the CPU. To time it there, give --device cpu")
        self._collectives_at_first_step = _collectives_so_far()

    def _after_second_step(self) -> None:
        """Refuse ranks that each train a model of their own."""
        if self.layout.gpus == 1 or self._model.size.is_sharded:
            return
        cause = "it ignores the process group"
        if _collectives_so_far() > self._collectives_at_first_step:
            if len(set(self._group.gather(self._checksum()))) == 1:
                return
            cause = "their weights differ after a step"
        raise ScriptError(
            f"trains {self.layout.gpus} separate copies of its model: {cause}. Call "
            "torch.distributed.init_process_group, and train through DistributedDataParallel or "
            "FSDP. Or measure it with --gpus 1"
        )

    def _drain_loaders(self) -> Steps[float]:
        self.loaders.drain_at_next_batch()
        drained = yield from self.time_round("emptying the loaders' queues", 1)
        return drained.waits_s[0] if self._group.max(self.loaders.workers) else 0.0

    def _stop_syncing(self) -> None:
        for wrapper in self._model.ddp_wrappers:
            wrapper.require_backward_grad_sync = False  # as `no_sync` does

    def _checksum(self) -> int | None:
        return None if self._model.size.is_sharded else weights.checksum(self._model.weights)

    def _local_batch(self, request: messages.TimePoint) -> int:
        """The batch that the script used, which must be the one asked for if it takes one."""
        has_loader = self.usual_counts()[0] > 0
        seen = self.loaders.batch_size if has_loader else self._model.input_size
        if not self._launch.script.takes_batch:
            if not seen:
                raise ScriptError("does not show its batch. Put {batch} among its arguments")
            return seen
        if has_loader and request.local_batch not in self.loaders.dimensions:
            raise ScriptError(
                f"was to give each GPU a batch of {request.local_batch}, and its loader gave "
                f"{seen}. Use {{batch}} for each GPU's batch, and {{global_batch}} for one that "
                "the script divides"
            )
        return request.local_batch

    def _restart(self, step_s: float) -> Restart | str:
        """The cost of a restart, or why it could not be measured.

        Under FSDP the ranks would save their shards side by side, so this one stands for all.
        """
        model, folder = self._model, self._launch.checkpoint_folder
        if not folder:
            return f"{self._launch.spec.checkpoint_dir} cannot be written"
        try:
            tensors = [*map(weights.local_shard, model.weights), *model.optimizer_state()]
            save_s, load_s, size_bytes = weights.time_checkpoint(tensors, folder, self._heartbeat)
        except (OSError, RuntimeError) as error:
            return str(error)
        ready_at_s = model.first_forward_at_s or self._first_step_at_s
        return Restart(
            **self.layout._asdict(),
            checkpoint_s=save_s,
            start_s=max(0.0, ready_at_s - self._launch.launched_at_s),
            load_s=load_s,
            first_step_s=max(0.0, self._first_step_at_s - ready_at_s - step_s),
            checkpoint_bytes=size_bytes * (self.layout.gpus if model.size.is_sharded else 1),
        )

    def _count_passes(self) -> None:
        """Wrap `torch.autograd.backward`, so that each pass is added to the step under way."""
        real, depth = torch.autograd.backward, 0

        @wraps(real)
        def backward(*args: Any, **kwargs: Any) -> None:
            nonlocal depth
            if not depth:  # checkpointed activations make passes within a pass
                self.step.passes += 1
                if any(one.require_forward_param_sync for one in self._model.ddp_wrappers):
                    self.step.synced_passes += 1
            if self.step.passes > _MOST_PASSES_A_STEP and not self.steps:
                raise ScriptError(
                    f"made {_MOST_PASSES_A_STEP:,} backward passes without one step of a "
                    "torch.optim optimizer, so there is nothing to time"
                )
            depth += 1
            try:
                real(*args, **kwargs)
            finally:
                depth -= 1

        torch.autograd.backward = backward


def _collectives_so_far() -> int:
    """How many collectives this rank has run, in all of its process groups."""
    groups: Any = dist.distributed_c10d._world.pg_map if dist.is_initialized() else ()
    return sum(group._get_sequence_number_for_group() for group in groups)
