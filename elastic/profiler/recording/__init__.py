"""Measuring from inside a training loop that is not ours."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.util import Finalize
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from elastic.common.errors import InputError
from elastic.common.files import StrPath
from elastic.profiles.store import DEFAULT_DIRECTORY, ProfileStore

if TYPE_CHECKING:
    from torch.optim import Optimizer

    from elastic.profiler.recording.noise import NoiseProbe
    from elastic.profiler.recording.timer import LoopTimer

_LOG = logging.getLogger("elastic")


class Recorder:
    """Adds the step time of your own training run to `profiles/NAME.measurements.json`.

    Make one on every rank, and call `step` after each batch. Only the first rank records. Nothing
    here raises, or waits for another rank: a fault is logged, and recording stops.

    Args:
        name: The name of the model's measurement file.
        optimizer: The optimizer that trains the model.
        local_batch: The samples of one batch on one GPU.
        profiles: The folder to write in.
        timed_steps: The optimizer steps to time before the point is first saved.
        tokens_per_sample: The tokens in one sample, for tokens a second.
        noise: Whether to estimate the gradient noise scale too, and save it to `NAME.noise.csv`.
        noise_every: The noise scale is sampled at one step in so many.
        total_steps: The optimizer steps of the whole training, by which the noise scale is placed
            in it. By default, those that this run reaches.
        first_step: The optimizer steps that were done before this run, if it resumes another.
        gpus: The GPUs that train. By default, the size of the process group.
        nodes: The nodes that they are on. By default, as torchrun or srun says.
    """

    def __init__(
        self,
        name: str,
        optimizer: "Optimizer",
        local_batch: int,
        *,
        profiles: StrPath = DEFAULT_DIRECTORY,
        timed_steps: int = 100,
        tokens_per_sample: float | None = None,
        noise: bool = False,
        noise_every: int = 10,
        total_steps: int | None = None,
        first_step: int = 0,
        gpus: int | None = None,
        nodes: int | None = None,
    ) -> None:
        self._name, self._profiles, self._local_batch = name, profiles, local_batch
        self._timed_steps, self._tokens_per_sample = timed_steps, tokens_per_sample
        self._noise_every = noise_every if noise else None
        self._first_step, self._total_steps = first_step, total_steps
        self._gpus, self._nodes = gpus, nodes
        self._optimizer: Any = optimizer
        """Held only until recording begins."""
        self._optimizer_hook: Any = None
        self._has_stepped = False
        self._timer: LoopTimer | None = None
        self._noise: NoiseProbe | None = None
        self._writer: ThreadPoolExecutor | None = None
        # Unlike atexit, this also runs in the children of torch.multiprocessing.spawn.
        self._at_exit = Finalize(None, self.close, exitpriority=0)

    def step(self) -> None:
        """Call after every batch's backward pass, and after the optimizer's step if it has one."""
        try:
            if self._optimizer is not None:
                self._begin()
            else:
                self._record_batch()
        except Exception as error:
            _LOG.warning("elastic has stopped recording, and training goes on: %s", error)
            _log_errors(self._detach)

    def close(self) -> None:
        """Stop recording, and save what is not yet saved. This is also called at exit."""
        if self._writer:
            self._writer.shutdown()
        self._at_exit.cancel()
        timer, noise, self._optimizer = self._timer, self._noise, None
        self._detach()
        if timer and (read := timer.rest()):
            _log_errors(partial(self._points.save, read))
        if noise:
            _log_errors(noise.finish)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _begin(self) -> None:
        """Set up at the first batch, since the process group and the device may come late."""
        # Lightning and Accelerate wrap the optimizer.
        optimizer, self._optimizer = getattr(self._optimizer, "optimizer", self._optimizer), None
        import torch.distributed as dist

        from elastic.profiler.recording.noise import NoiseProbe
        from elastic.profiler.recording.timer import LoopTimer, PointWriter
        from elastic.profiler.timing.weights import model_size, trainable_weights

        is_distributed = dist.is_available() and dist.is_initialized()
        if is_distributed and dist.get_rank():
            return
        ranks = dist.get_world_size() if is_distributed else 1
        store, local_batch = ProfileStore(Path(self._profiles).resolve()), self._local_batch
        store.measurements_path(self._name)  # a bad name is told now, not in an hour
        for option, count in {"local_batch": local_batch, "timed_steps": self._timed_steps}.items():
            if not (isinstance(count, int) and count >= 1):
                raise InputError(f"{option} must be a whole number from 1 up, not {count!r}.")
        weights = trainable_weights([optimizer])
        size, gpus = model_size(weights), self._gpus or ranks
        self._points = PointWriter(
            store, self._name, size, gpus, self._nodes, local_batch, self._tokens_per_sample
        )
        self._timer = LoopTimer(weights[0], size.device, self._timed_steps)
        if self._noise_every and size.is_sharded:
            _LOG.warning("elastic cannot estimate the noise scale under FSDP. It records the rest.")
        elif self._noise_every:
            path, every = store.noise_path(self._name), self._noise_every
            self._noise = NoiseProbe(
                path, weights, ranks, local_batch, every, self._first_step, self._total_steps
            )
        self._optimizer_hook = optimizer.register_step_post_hook(self._on_optimizer_step)

    def _on_optimizer_step(self, *_: object) -> None:
        self._has_stepped = True

    def _record_batch(self) -> None:
        has_stepped, self._has_stepped = self._has_stepped, False
        if self._timer and (read := self._timer.step(has_stepped)):
            self._in_background(partial(self._points.save, read))
        if self._timer and self._timer.is_done:
            self._timer = None
            if not self._noise:
                self._detach()
        if self._noise and has_stepped and (save := self._noise.step()):
            self._in_background(save)

    def _in_background(self, save: Callable[[], None]) -> None:
        """A network disk may take seconds, and every rank would wait for this one."""
        self._writer = self._writer or ThreadPoolExecutor(1, "elastic-recorder")
        self._writer.submit(_log_errors, save)

    def _detach(self) -> None:
        """Stop recording, and take every hook off the user's objects."""
        parts, self._timer, self._noise = (self._timer, self._noise), None, None
        if self._optimizer_hook:
            self._optimizer_hook.remove()
        for part in parts:
            if part:
                part.detach()


def _log_errors(action: Callable[[], object]) -> None:
    try:
        action()
    except Exception as error:
        _LOG.warning("elastic could not save part of its recording: %s", error)
