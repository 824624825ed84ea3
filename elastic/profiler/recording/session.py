"""One recording, on the first rank: what it watches, and when it has something to save."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from elastic.errors import InputError
from elastic.files import StrPath
from elastic.profiler import machine, steady
from elastic.profiler.launch.environment import launch_environment
from elastic.profiler.recording import saving
from elastic.profiler.recording.noise import NoiseProbe
from elastic.profiler.recording.timer import LoopTimes, StepTimer
from elastic.profiler.recording.weights import whole_model
from elastic.profiles.measurements import Measurements, Point, Sharding
from elastic.profiles.store import ProfileStore

_LOG = logging.getLogger("elastic")
_SAMPLES_A_SAVE = 50


def is_first_rank() -> bool:
    return not (dist.is_available() and dist.is_initialized() and dist.get_rank())


class Session:
    def __init__(
        self,
        *,
        name: str,
        optimizer: Any,
        local_batch: int,
        profiles: StrPath,
        timed_steps: int,
        tokens_per_sample: float | None,
        noise_every: int | None,
        total_steps: int | None,
        first_step: int,
        gpus: int | None,
        nodes: int | None,
    ) -> None:
        # Lightning and Accelerate wrap it.
        optimizer = getattr(optimizer, "optimizer", optimizer)
        weights = [
            w for group in optimizer.param_groups for w in group["params"] if w.requires_grad
        ]
        ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        self._store, self._name = ProfileStore(Path(profiles).resolve()), name
        self._store.measurements_path(name)  # a bad name is told now, not in an hour
        for option, count in {"local_batch": local_batch, "timed_steps": timed_steps}.items():
            if not (isinstance(count, int) and count >= 1):
                raise InputError(f"{option} must be a whole number from 1 up, not {count!r}.")
        whole = whole_model(weights)
        self._device = whole.device
        self._where: dict[str, Any] = {
            "gpus": gpus or ranks,
            "nodes": nodes or min(gpus or ranks, launch_environment().nodes),
            "local_batch": local_batch,
        }
        self._model = Measurements(
            name=name,
            parameters=whole.parameters,
            gradient_bytes=whole.gradient_bytes,
            tokens_per_sample=tokens_per_sample,
            sharding=Sharding.usual(whole.gradient_bytes) if whole.is_sharded else None,
            points=(),
        )
        self._timer: StepTimer | None = StepTimer(weights[0], whole.device, timed_steps)
        self._probe = None
        if noise_every and whole.is_sharded:
            _LOG.warning("elastic cannot estimate the noise scale under FSDP. It records the rest.")
        elif noise_every:
            self._probe = NoiseProbe(
                weights, ranks, local_batch, noise_every, first_step, total_steps
            )
        self._has_stepped = False
        self._saved: Point | None = None
        self._hook = optimizer.register_step_post_hook(self._on_optimizer_step)

    def step(self) -> Sequence[Callable[[], None]]:
        """What is now ready to be saved, which is seldom anything."""
        has_stepped, self._has_stepped = self._has_stepped, False
        ready = []
        if self._timer and (read := self._timer.step(has_stepped)):
            ready.append(partial(self._save_point, read))
        if self._timer and self._timer.is_done:
            self._timer = None
            if not self._probe:
                self.detach()
        if self._probe and has_stepped and self._probe.step() == _SAMPLES_A_SAVE:
            ready.append(partial(self._save_noise, self._probe, self._probe.take()))
        return ready

    def finish(self) -> Sequence[Callable[[], None]]:
        self.detach()
        read = self._timer.rest() if self._timer else None
        ready = [partial(self._save_point, read)] if read else []
        if self._probe:
            ready.append(partial(self._save_noise, self._probe, self._probe.take(), is_last=True))
        return ready

    def detach(self) -> None:
        self._hook.remove()
        for part in (self._timer, self._probe):
            if part:
                part.detach()

    def _on_optimizer_step(self, *_: object) -> None:
        self._has_stepped = True

    def _save_point(self, read: Callable[[], LoopTimes]) -> None:
        times, cuda = read(), self._device.type == "cuda"
        may_sync = self._where["gpus"] > 1 and not self._model.sharding
        step_s, sync_s = times.step_and_sync_s(may_sync=may_sync)
        rate, tokens = (
            self._where["gpus"] * self._where["local_batch"] / step_s,
            self._model.tokens_per_sample,
        )
        is_split = times.data_s is not None and (self._where["gpus"] == 1 or sync_s is not None)
        compute_s = max(0.0, step_s - (sync_s or 0) - (times.data_s or 0))
        point = Point(
            **self._where,
            step_time=step_s,
            compute_time=compute_s if is_split else None,
            sync_time=sync_s,
            data_time=times.data_s,
            step_time_iqr=steady.iqr(times.stepping_s),
            samples_per_s=rate,
            tokens_per_s=tokens and tokens * rate,
            device="cuda" if cuda else "cpu",
            recorded_on=torch.cuda.get_device_name(self._device) if cuda else machine.cpu_name(),
            precision_flags=machine.precision_flags(self._device),
            steady=times.iterations.is_steady,
            warnings=tuple(steady.warnings_for(times.iterations)),
            step_times=tuple(times.stepping_s),
            no_sync_step_times=tuple(times.accumulating_s),
        )
        earlier, self._saved = self._saved, point
        path = saving.add_point(self._store, self._model, point, in_place_of=earlier)
        if path != self._store.measurements_path(self._name) and not earlier:
            _LOG.warning(
                "elastic saved this run to %s: the file of %s is damaged, or is not of %s "
                "parameters on %s under this strategy.",
                path,
                self._name,
                self._model.parameters,
                point.recorded_on,
            )

    def _save_noise(self, probe: NoiseProbe, pending: Any, *, is_last: bool = False) -> None:
        if table := probe.table(pending, is_last=is_last):
            saving.put_noise(self._store.noise_path(self._name), table)
