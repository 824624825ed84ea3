"""timm's classifiers. The functions match those of `models`."""

from typing import Any

import torch

from elastic.errors import InputError, suggest
from elastic.plugins import from_extra


def _timm() -> Any:
    return from_extra("timm", "timm", "--model timm:NAME")


def check_model(name: str) -> str:
    name = name.lower().partition(".")[0]  # what follows a dot only picks the weights
    if not _timm().is_model(name):
        raise InputError(f"--model timm:{name} is unknown. {suggest(name, _timm().list_models())}")
    return name


def input_size(name: str, native: int, requested: int | None) -> int:
    """The size that the model was designed for, which many of timm's insist on."""
    config = _timm().get_pretrained_cfg(name)
    return requested or (config.input_size[-1] if config else native)


def build_model(name: str, classes: int, image_size: int) -> torch.nn.Module:
    config = _timm().get_pretrained_cfg(name)
    sized = {"img_size": image_size} if config and config.fixed_input_size else {}
    model: torch.nn.Module = _timm().create_model(name, num_classes=classes, **sized)
    return model
