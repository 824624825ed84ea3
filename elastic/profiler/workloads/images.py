"""Image classifiers from torchvision or timm, on a dataset or on random tensors of its shape."""

import contextlib
import itertools
import math
import sys
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torchvision
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from elastic.common.errors import InputError, suggest
from elastic.common.plugins import import_extra
from elastic.profiler.recipe import BatchSource, Recipe
from elastic.profiler.settings import Settings
from elastic.profiler.workloads import PREFETCH_BATCHES, WorkloadFactory, refuse_options
from elastic.profiles.measurements import ProfiledWorkload

_TIMM = "timm:"
_DEFAULT_ROOT = Path("data")
_IMAGE_FOLDER = "imagefolder"


class Classifier(WorkloadFactory):
    """A stock image classifier, which trains with SGD on cross-entropy."""

    def __init__(self, settings: Settings) -> None:
        refuse_options(settings, "seq_len")
        is_timm = settings.model.startswith(_TIMM)
        self.model = _timm_name(settings.model) if is_timm else _torchvision_name(settings.model)
        if settings.dataset is None and not is_timm:
            raise InputError(
                f"--model {self.model} needs a --dataset: food101, cifar100, or a folder of images."
            )
        data_root = None if settings.data_root is None else Path(settings.data_root)
        self.source = locate(settings.dataset, data_root, download=settings.download)
        self.image_size = input_size(self.model, self.source.image_size, settings.image_size)
        self.name = f"{self.model.replace(':', '-')}-{self.source.name}"
        self.packages = ("torchvision", "timm") if is_timm else ("torchvision",)
        self.fields = {
            "model": self.model,
            "dataset": self.source.name,
            "synthetic_data": self.source.root is None,
            "image_size": self.image_size,
            "classes": self.source.classes,
            "epoch_samples": self.source.samples,
        }

    def recipe(self, workload: ProfiledWorkload, device: torch.device) -> Recipe:
        batches = self.trial_batches(workload, device)
        if self.source.root:
            images = open_images(self.source, self.image_size)
            batches = partial(_endless_loader, images, workload.loader_workers, device)
        return Recipe(
            model=partial(build_model, self.model, self.source.classes, self.image_size),
            batches=batches,
            loss=lambda model, batch: loss_of(model(batch[0]), batch[1]),
        )

    def trial_batches(self, workload: ProfiledWorkload, device: torch.device) -> BatchSource:
        layout = torch.channels_last if workload.channels_last else torch.contiguous_format

        def random_batches(local_batch: int) -> Iterable[tuple[Tensor, Tensor]]:
            shape = (local_batch, 3, self.image_size, self.image_size)
            images = torch.empty(shape, device=device, memory_format=layout).normal_()
            labels = torch.randint(self.source.classes, [local_batch], device=device)
            return itertools.repeat((images, labels))

        return random_batches


def _timm() -> Any:
    return import_extra("timm", "timm", "--model timm:NAME")


def _timm_name(model: str) -> str:
    """The model as `timm:NAME`, in timm's spelling. Raises if timm does not have it."""
    name = model.removeprefix(_TIMM).lower().partition(".")[0]  # the rest only picks the weights
    if not _timm().is_model(name):
        raise InputError(f"--model timm:{name} is unknown. {suggest(name, _timm().list_models())}")
    return _TIMM + name


def _torchvision_name(name: str) -> str:
    """The name in torchvision's spelling. Raises if it is not one of its classifiers."""
    known = torchvision.models.list_models(module=torchvision.models)
    if name.lower() not in known:
        raise InputError(
            f"--model {name} is not a torchvision classifier. {suggest(name, known)} "
            "Others are timm:NAME, hf:NAME or file.py:factory."
        )
    return name.lower()


def input_size(name: str, native: int, requested: int | None) -> int:
    """The side of the images in pixels: the dataset's `native` one, unless the model needs more."""
    if name.startswith(_TIMM):  # many of its models insist on the size that they were designed for
        config = _timm().get_pretrained_cfg(name.removeprefix(_TIMM))
        return requested or (config.input_size[-1] if config else native)
    if name == "inception_v3":
        least = 299  # its auxiliary head, which only training runs, needs the full size
    else:
        weights = torchvision.models.get_model_weights(name)
        least = min(max(version.meta["min_size"]) for version in weights)
    if requested is None:
        return native if native >= least else least if least > 224 else 32 * math.ceil(least / 32)
    if requested < least:
        raise InputError(f"{name} cannot take --image-size {requested}. Use {least} or more.")
    return requested


def build_model(name: str, classes: int, image_size: int) -> Any:
    """Build a torchvision or `timm:` architecture with fresh weights. Nothing is downloaded."""
    options: dict[str, Any] = {}
    if name.startswith(_TIMM):
        config = _timm().get_pretrained_cfg(name.removeprefix(_TIMM))
        if config and config.fixed_input_size:
            options["img_size"] = image_size
        return _timm().create_model(name.removeprefix(_TIMM), num_classes=classes, **options)
    if name.startswith("vit_"):
        options["image_size"] = image_size
    elif name.startswith("maxvit"):
        options["input_size"] = (image_size, image_size)
    elif name in ("googlenet", "inception_v3"):
        options["init_weights"] = True
    return torchvision.models.get_model(name, num_classes=classes, **options)


def loss_of(output: Tensor | tuple[Tensor, ...], labels: Tensor) -> Tensor:
    """Cross-entropy, summed over any auxiliary heads so that every parameter gets a gradient."""
    if isinstance(output, Tensor):
        return torch.nn.functional.cross_entropy(output, labels)
    return torch.stack([loss_of(head, labels) for head in output]).sum()


class ImageSource(NamedTuple):
    """Where the training images come from. With no `root` they are random tensors."""

    name: str
    classes: int
    samples: int
    image_size: int
    root: Path | None = None
    is_folder: bool = False
    """Whether `root` has a subfolder for each class, and not a named dataset's own files."""


_NAMED = {
    "food101": ImageSource("food101", classes=101, samples=75_750, image_size=224),
    "cifar100": ImageSource("cifar100", classes=100, samples=50_000, image_size=32),
}
_LIKE_IMAGENET = ImageSource("imagenet", classes=1000, samples=1_281_167, image_size=224)


def locate(dataset: str | None, data_root: Path | None, *, download: bool) -> ImageSource:
    """Find and check a dataset, once in the parent: ranks that download together fail."""
    if dataset is None:
        return _LIKE_IMAGENET
    root = data_root or _DEFAULT_ROOT
    named = _NAMED.get(dataset.lower())
    if named is None:
        return _locate_folder(dataset, data_root)
    source = named._replace(root=root.resolve())
    try:
        with contextlib.redirect_stdout(sys.stderr):
            images = open_images(source, source.image_size, download=download)
        images[0]
    except (RuntimeError, OSError, ValueError, IndexError) as error:
        if download:
            raise InputError(
                f"{named.name} could not be downloaded to {root} ({error}). Check the network, "
                "or copy the data there by hand."
            ) from None
        if data_root is not None:
            raise InputError(
                f"--data-root {root} holds no readable copy of {named.name}. Add --download, or "
                "leave --data-root out to time random tensors of the same shape."
            ) from None
        return named
    return source._replace(classes=len(images.classes), samples=len(images))


def _locate_folder(dataset: str, data_root: Path | None) -> ImageSource:
    if data_root is None:
        folder = Path(dataset) if Path(dataset).is_dir() else _DEFAULT_ROOT / dataset
    else:
        folder = data_root if dataset.lower() == _IMAGE_FOLDER else data_root / dataset
    if not folder.is_dir():
        raise InputError(
            f"--dataset {dataset} is not a known dataset, and there is no folder {folder}. "
            f"{suggest(dataset, _NAMED)} A folder with one subfolder of images a class works too."
        )
    folder = folder.resolve()
    root = folder / "train" if (folder / "train").is_dir() else folder
    try:
        images = datasets.ImageFolder(root)
    except FileNotFoundError as error:
        raise InputError(
            f"{root} is not an ImageFolder ({error}). It needs one subfolder of images a class."
        ) from None
    return ImageSource(folder.name, len(images.classes), len(images), 224, root, is_folder=True)


def open_images(source: ImageSource, image_size: int, *, download: bool = False) -> Any:
    """The training split, as a torch dataset of normalised tensors and labels."""
    if source.name == "cifar100" and not source.is_folder:
        crop = [transforms.RandomCrop(32, padding=4), transforms.Resize(image_size)]
    else:
        crop = [transforms.RandomResizedCrop(image_size)]
    normalise = [transforms.ToTensor(), transforms.Normalize(mean=[0.5] * 3, std=[0.25] * 3)]
    transform = transforms.Compose([*crop, transforms.RandomHorizontalFlip(), *normalise])
    if source.is_folder:
        return datasets.ImageFolder(source.root, transform=transform, loader=_load_image)
    if source.name == "cifar100":
        return datasets.CIFAR100(source.root, transform=transform, download=download)
    return datasets.Food101(source.root, transform=transform, download=download, loader=_load_image)


def _load_image(path: str) -> Any:
    try:
        return datasets.folder.default_loader(path)
    except OSError:
        raise OSError(f"{path} is not a readable image. Replace or delete it.") from None


def _endless_loader(images: Any, loaders: int, device: torch.device, local_batch: int) -> Any:
    """A loader that never runs out, with which each rank draws its own random batches."""
    draws = (torch.randint(len(images), [local_batch]).tolist() for _ in itertools.count())
    return DataLoader(
        images,
        batch_sampler=draws,
        num_workers=loaders,
        prefetch_factor=PREFETCH_BATCHES if loaders else None,
        pin_memory=device.type == "cuda",
    )
