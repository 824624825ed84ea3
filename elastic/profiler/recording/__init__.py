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
from elastic.profiler.grid import RankLayout
from elastic.profiler.launch.nodes import launch_environment
from elastic.profiles.measurements import Measurements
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
        local_batch: The samples of one batch on one GPU. If batches vary, they are counted.
        profiles: The folder to write in.
        timed_steps: The optimizer steps to time before the point is first saved.
        tokens_per_sample: The mean tokens in a sample. By default they are counted, less padding.
        epoch_samples: The samples in an epoch. By default, those of the DataLoader's dataset.
        flops_per_sample: The model's FLOPs for a sample, forward and backward, for MFU.
        tp: The GPUs that share each batch, if the model is split by hand. PyTorch's own tensor,
            pipeline and context parallelism are recognised.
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
        epoch_samples: int | None = None,
        flops_per_sample: float | None = None,
        tp: int | None = None,
        noise: bool = False,
        noise_every: int = 10,
        total_steps: int | None = None,
        first_step: int = 0,
        gpus: int | None = None,
        nodes: int | None = None,
    ) -> None:
        self._name, self._profiles, self._local_batch = name, profiles, local_batch
        self._timed_steps, self._tp = timed_steps, tp
        self._work_sizes: dict[str, Any] = {
            "tokens_per_sample": tokens_per_sample,
            "epoch_samples": epoch_samples,
            "flops_per_sample": flops_per_sample,
        }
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

    def step(self, batch: Any = None) -> None:
        """Call after every batch's backward pass, and after the optimizer's step if it has one.

        Args:
            batch: The batch, whose samples and tokens are counted. A DataLoader's is seen anyway.
        """
        try:
            if self._optimizer is not None:
                self._begin()
            else:
                self._record_batch(batch)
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
        optimizer, self._optimizer = self._optimizer, None
        while getattr(optimizer, "optimizer", optimizer) not in (optimizer, None):
            optimizer = optimizer.optimizer  # Lightning, Accelerate and DeepSpeed wrap it
        import torch.distributed as dist

        from elastic.profiler.machine import RankDevice
        from elastic.profiler.recording.noise import NoiseProbe
        from elastic.profiler.recording.points import PointWriter
        from elastic.profiler.recording.timer import LoopTimer
        from elastic.profiler.timing.layout import Layout, find_layout, split_by_dtensors
        from elastic.profiler.timing.trained_model import TrainedModel

        is_distributed = dist.is_available() and dist.is_initialized()
        if is_distributed and dist.get_rank():
            return
        ranks = dist.get_world_size() if is_distributed else 1
        store, local_batch = ProfileStore(Path(self._profiles).resolve()), self._local_batch
        store.measurements_path(self._name)  # a bad name is told now, not in an hour
        for option, count in {"local_batch": local_batch, "timed_steps": self._timed_steps}.items():
            if not (isinstance(count, int) and count >= 1):
                raise InputError(f"{option} must be a whole number from 1 up, not {count!r}.")
        model, gpus = TrainedModel([optimizer]), self._gpus or ranks
        layout = Layout(tp=self._tp) if self._tp else find_layout(model, ranks)
        # A stage, or a slice that was cut by hand, is taken to be like the others.
        parts = max(1, layout.tp * layout.pp // split_by_dtensors(model))
        sharding = model.sharding(ranks, parts)
        known = Measurements(
            name=self._name,
            parameters=parts * model.parameters,
            trainable_parameters=parts * model.trainable_parameters,
            gradient_bytes=parts * model.gradient_bytes,
            # The optimizer may have no state yet.
            sharding=sharding and sharding.model_copy(update={"state_bytes": None}),
            points=(),
            **self._work_sizes,
        )
        placed = RankLayout(gpus, self._nodes or min(gpus, launch_environment().nodes))
        self._points = PointWriter(store, known, RankDevice(model.device), placed, layout)
        weights = model.trainable
        self._timer = LoopTimer(weights[0], model.device, local_batch, self._timed_steps)
        if self._noise_every and (sharding or model.engine or layout.replica_gpus > 1):
            _LOG.warning(
                "elastic cannot estimate the noise scale under FSDP, ZeRO or model parallelism. "
                "It records the rest."
            )
        elif self._noise_every:
            path, every = store.noise_path(self._name), self._noise_every
            self._noise = NoiseProbe(
                path, weights, ranks, local_batch, every, self._first_step, self._total_steps
            )
        self._optimizer_hook = optimizer.register_step_post_hook(self._on_optimizer_step)

    def _on_optimizer_step(self, *_: object) -> None:
        self._has_stepped = True
        if self._timer:
            self._timer.on_optimizer_step()

    def _record_batch(self, batch: Any) -> None:
        has_stepped, self._has_stepped = self._has_stepped, False
        if self._timer and (read := self._timer.step(has_stepped, batch)):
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
