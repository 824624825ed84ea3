"""One rank's training loop: its batches, and a step of forward, backward and optimizer."""

import gc
import itertools
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from elastic.profiler import datasets, models
from elastic.profiles.measurements import Workload

Batch: TypeAlias = tuple[torch.Tensor, torch.Tensor]

PREFETCH_BATCHES = 2
_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
# Small, so that no architecture diverges: NaNs and denormals change the speed of arithmetic.
_LEARNING_RATE = 1e-3


class Trainer:
    """A model under DistributedDataParallel, trained by SGD with momentum."""

    def __init__(self, workload: Workload, source: datasets.Source, device: torch.device) -> None:
        self._workload = workload
        self._device = device
        self._layout = torch.channels_last if workload.channels_last else torch.contiguous_format
        self._images = datasets.open_images(source, workload.image_size) if source.root else None
        model = models.build_model(workload.model, workload.classes, workload.image_size)
        self._model = model.to(device, memory_format=self._layout)  # type: ignore[call-overload]
        self._ddp = DistributedDataParallel(self._model)
        self._forward: Any = self._ddp
        self.trainable = [weight for weight in model.parameters() if weight.requires_grad]
        self._new_optimizer()

    def begin_point(self, *, compiled: bool) -> None:
        """Give every rank the same state again: steps without synchronisation drift apart."""
        for weight in self.trainable:
            dist.broadcast(weight.detach(), src=0)
        self._new_optimizer()
        self._forward = self._ddp
        if compiled:
            # After a few shapes the compiler would silently fall back to eager mode.
            torch.compiler.reset()
            self._forward = torch.compile(self._ddp, dynamic=False)

    def recover(self) -> None:
        """Start DDP anew after an error inside a step, which leaves its reducer half way."""
        self._model.zero_grad()
        del self._forward, self._ddp
        if self._workload.compile:
            torch.compiler.reset()
        gc.collect()  # the old reducer's hooks go with it
        self._ddp = self._forward = DistributedDataParallel(self._model)

    def step(self, batch: Batch, *, sync: bool = True) -> None:
        images, labels = batch
        precision = _AUTOCAST.get(self._workload.precision)
        self._optimizer.zero_grad()
        with nullcontext() if sync else self._ddp.no_sync():
            with torch.autocast(self._device.type, precision, enabled=precision is not None):
                loss = models.loss_of(self._forward(images), labels)
            self._scaler.scale(loss).backward()  # type: ignore[no-untyped-call]
        self._scaler.step(self._optimizer)
        self._scaler.update()

    def checksum(self) -> int:
        """A sum over the weights' bits, equal on ranks whose weights are equal."""
        return sum(int(weight.detach().view(torch.int32).sum()) for weight in self.trainable)

    def batches(self, local_batch: int) -> Iterator[Batch]:
        """Endless batches on the device. Each rank draws its own."""
        if self._images is None:
            return self.random_batches(local_batch)
        loaders, count = self._workload.loader_workers, len(self._images)
        loader = DataLoader(
            self._images,
            batch_sampler=(torch.randint(count, [local_batch]).tolist() for _ in itertools.count()),
            num_workers=loaders,
            prefetch_factor=PREFETCH_BATCHES if loaders else None,
            pin_memory=self._device.type == "cuda",
        )
        return (
            (
                images.to(self._device, non_blocking=True, memory_format=self._layout),
                labels.to(self._device, non_blocking=True),
            )
            for images, labels in loader
        )

    def random_batches(self, local_batch: int) -> Iterator[Batch]:
        side = self._workload.image_size
        shape = (local_batch, 3, side, side)
        images = torch.empty(shape, device=self._device, memory_format=self._layout).normal_()
        labels = torch.randint(self._workload.classes, [local_batch], device=self._device)
        return itertools.repeat((images, labels))

    def _new_optimizer(self) -> None:
        self._optimizer = torch.optim.SGD(self.trainable, lr=_LEARNING_RATE, momentum=0.9)
        # From the default scale, the first steps overflow and skip the optimizer.
        self._scaler = torch.amp.GradScaler(
            self._device.type, init_scale=256.0, enabled=self._workload.precision == "fp16"
        )
