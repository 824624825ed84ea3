"""Stopping a script before it saves over its real checkpoints, or starts workers of its own."""

import io
import sys
from collections.abc import Callable, Mapping
from functools import reduce, wraps
from typing import Any

import torch

# The outermost of each, so that no checkpoint is left half written.
_SAVERS = {
    "torch": ["save"],
    "torch.distributed.checkpoint": ["save", "async_save"],
    "safetensors.torch": ["serialize_file"],
    "accelerate.accelerator": ["Accelerator.save_state", "Accelerator.save_model"],
    "transformers.modeling_utils": ["PreTrainedModel.save_pretrained"],
    "transformers.trainer": ["Trainer._save_checkpoint", "Trainer.save_model"],
    "lightning.pytorch.trainer.trainer": ["Trainer.save_checkpoint"],
    "pytorch_lightning.trainer.trainer": ["Trainer.save_checkpoint"],
}
_SPAWNERS = {"torch.multiprocessing": ["spawn", "start_processes"]}


def before_saving(act: Callable[[], None]) -> None:
    """Of the libraries that have been imported by now."""

    def unless_pickling(*given: Any, **_: Any) -> None:
        # A tensor is pickled by saving its storage to memory.
        is_in_memory = len(given) > 1 and isinstance(given[1], io.BytesIO)
        if not is_in_memory or isinstance(given[0], Mapping | torch.nn.Module):
            act()

    _precede(_SAVERS, unless_pickling)


def before_spawning(act: Callable[[], None]) -> None:
    _precede(_SPAWNERS, lambda *_, **__: act())


def _precede(functions: Mapping[str, list[str]], act: Callable[..., None]) -> None:
    def preceded(real: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(real)
        def function(*given: Any, **named: Any) -> Any:
            act(*given, **named)
            return real(*given, **named)

        return function

    for module, paths in functions.items():
        for *within, name in (path.split(".") for path in paths if module in sys.modules):
            owner = reduce(getattr, within, sys.modules[module])
            if hasattr(owner, name):
                setattr(owner, name, preceded(getattr(owner, name)))
