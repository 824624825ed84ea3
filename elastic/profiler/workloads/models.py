"""torchvision's classifiers."""

import math
from typing import Any

import torch
import torchvision

from elastic.errors import InputError, suggest


def check_model(name: str) -> str:
    """The name as torchvision spells it."""
    known = torchvision.models.list_models(module=torchvision.models)
    if name.lower() not in known:
        raise InputError(
            f"--model {name} is not a torchvision classifier. {suggest(name, known)} "
            "Others are timm:NAME, hf:NAME or file.py:factory."
        )
    return name.lower()


def input_size(name: str, native: int, requested: int | None) -> int:
    """The side of the images in pixels: the dataset's own, unless the model needs more."""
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


def build_model(name: str, classes: int, image_size: int) -> torch.nn.Module:
    """The architecture with fresh weights; nothing is downloaded."""
    options: dict[str, Any] = {}
    if name.startswith("vit_"):
        options["image_size"] = image_size
    elif name.startswith("maxvit"):
        options["input_size"] = (image_size, image_size)
    elif name in ("googlenet", "inception_v3"):
        options["init_weights"] = True
    model: torch.nn.Module = torchvision.models.get_model(name, num_classes=classes, **options)
    return model


def loss_of(output: torch.Tensor | tuple[torch.Tensor, ...], labels: torch.Tensor) -> torch.Tensor:
    """Cross-entropy, summed over any auxiliary heads so that every parameter gets a gradient."""
    if isinstance(output, torch.Tensor):
        return torch.nn.functional.cross_entropy(output, labels)
    return torch.stack([loss_of(head, labels) for head in output]).sum()
