"""Image classifiers from torchvision or timm, on a dataset or on random tensors of its shape."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeAlias

import torch
from torch.utils.data import DataLoader

from elastic.errors import InputError
from elastic.profiler.recipe import Recipe
from elastic.profiler.settings import Settings
from elastic.profiler.workloads import (
    PREFETCH_BATCHES,
    datasets,
    models,
    refuse_options,
    timm_models,
)
from elastic.profiles.measurements import ProfiledWorkload

Batch: TypeAlias = tuple[torch.Tensor, torch.Tensor]

_TIMM = "timm:"


@dataclass(frozen=True)
class Classifier:
    model: str
    source: datasets.Source
    image_size: int

    @classmethod
    def named(cls, settings: Settings) -> Self:
        refuse_options(settings, "seq_len")
        is_timm = settings.model.startswith(_TIMM)
        zoo = timm_models if is_timm else models
        model = zoo.check_model(settings.model.removeprefix(_TIMM))
        if settings.dataset is None and not is_timm:
            raise InputError(
                f"--model {model} needs a --dataset: food101, cifar100, or a folder of images."
            )
        data_root = None if settings.data_root is None else Path(settings.data_root)
        source = datasets.locate(settings.dataset, data_root, download=settings.download)
        image_size = zoo.input_size(model, source.image_size, settings.image_size)
        return cls(_TIMM * is_timm + model, source, image_size)

    def name(self) -> str:
        return f"{self.model.replace(':', '-')}-{self.source.name}"

    def fields(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "dataset": self.source.name,
            "synthetic_data": self.source.root is None,
            "image_size": self.image_size,
            "classes": self.source.classes,
            "epoch_samples": self.source.samples,
        }

    def packages(self) -> tuple[str, ...]:
        return ("torchvision", "timm") if self.model.startswith(_TIMM) else ("torchvision",)

    def recipe(self, workload: ProfiledWorkload, device: torch.device) -> Recipe:
        zoo = timm_models if self.model.startswith(_TIMM) else models
        name, classes = self.model.removeprefix(_TIMM), self.source.classes
        batches = partial(self.random_batches, workload, device)
        if self.source.root:
            images = datasets.open_images(self.source, self.image_size)
            batches = partial(_loaded_batches, images, workload.loader_workers, device)
        return Recipe(
            model=partial(zoo.build_model, name, classes, self.image_size),
            batches=batches,
            loss=lambda model, batch: models.loss_of(model(batch[0]), batch[1]),
        )

    def random_batches(
        self, workload: ProfiledWorkload, device: torch.device, local_batch: int
    ) -> Iterable[Batch]:
        layout = torch.channels_last if workload.channels_last else torch.contiguous_format
        shape = (local_batch, 3, self.image_size, self.image_size)
        images = torch.empty(shape, device=device, memory_format=layout).normal_()
        labels = torch.randint(self.source.classes, [local_batch], device=device)
        return itertools.repeat((images, labels))


def _loaded_batches(
    images: Any, loaders: int, device: torch.device, local_batch: int
) -> Iterable[Batch]:
    """Endless. Each rank draws its own."""
    draws = (torch.randint(len(images), [local_batch]).tolist() for _ in itertools.count())
    return DataLoader(
        images,
        batch_sampler=draws,
        num_workers=loaders,
        prefetch_factor=PREFETCH_BATCHES if loaders else None,
        pin_memory=device.type == "cuda",
    )
