"""Finding a dataset on disk, and loading it with the usual training augmentation."""

import contextlib
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torchvision import datasets, transforms

from elastic.errors import InputError, suggest

DEFAULT_ROOT = Path("data")
_IMAGE_FOLDER = "imagefolder"


@dataclass(frozen=True)
class Source:
    """Where the training images come from. With no `root` they are random tensors."""

    name: str
    kind: str
    classes: int
    samples: int
    image_size: int
    root: Path | None = None


_NAMED = {
    "food101": Source("food101", "food101", classes=101, samples=75_750, image_size=224),
    "cifar100": Source("cifar100", "cifar100", classes=100, samples=50_000, image_size=32),
}
_LIKE_IMAGENET = Source("imagenet", _IMAGE_FOLDER, classes=1000, samples=1_281_167, image_size=224)


def locate(dataset: str | None, data_root: Path | None, *, download: bool) -> Source:
    """Check the data once, before any worker starts: ranks that download together fail."""
    if dataset is None:
        return _LIKE_IMAGENET
    root = data_root or DEFAULT_ROOT
    named = _NAMED.get(dataset.lower())
    if named is None:
        return _locate_folder(dataset, data_root)
    source = replace(named, root=root.resolve())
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
    return replace(source, classes=len(images.classes), samples=len(images))


def _locate_folder(dataset: str, data_root: Path | None) -> Source:
    if data_root is None:
        folder = Path(dataset) if Path(dataset).is_dir() else DEFAULT_ROOT / dataset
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
    return Source(folder.name, _IMAGE_FOLDER, len(images.classes), len(images), 224, root)


def open_images(source: Source, image_size: int, *, download: bool = False) -> Any:
    """The training split, as a torch dataset of normalised tensors and labels."""
    if source.kind == "cifar100":
        crop = [transforms.RandomCrop(32, padding=4), transforms.Resize(image_size)]
    else:
        crop = [transforms.RandomResizedCrop(image_size)]
    transform = transforms.Compose(
        [
            *crop,
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(mean=[0.5] * 3, std=[0.25] * 3),
        ]
    )
    if source.kind == _IMAGE_FOLDER:
        return datasets.ImageFolder(source.root, transform=transform, loader=_load_image)
    if source.kind == "cifar100":
        return datasets.CIFAR100(source.root, transform=transform, download=download)
    return datasets.Food101(source.root, transform=transform, download=download, loader=_load_image)


def _load_image(path: str) -> Any:
    try:
        return datasets.folder.default_loader(path)
    except OSError:
        raise OSError(f"{path} is not a readable image. Replace or delete it.") from None
