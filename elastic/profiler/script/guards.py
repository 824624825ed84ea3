"""Stopping a script before it saves where no sandbox reaches, or starts workers of its own."""

import io
import sys
from collections.abc import Callable, Mapping
from functools import reduce, wraps
from typing import Any

import torch

# A script that has loaded one of these may send its checkpoints to remote storage.
_STORAGE_CLIENTS = (
    *("adlfs", "azure.storage.blob", "boto3", "gcsfs", "google.cloud.storage", "minio"),
    *("paramiko", "s3fs", "s3torchconnector"),
)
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
_UPLOADERS = {
    "huggingface_hub.hf_api": ["HfApi.create_commit"],
    "transformers.trainer": ["Trainer._push_from_checkpoint", "Trainer.push_to_hub"],
}
_SPAWNERS = {"torch.multiprocessing": ["spawn", "start_processes"]}


def before_uploading(act: Callable[[], None]) -> None:
    """Before a save that may leave this machine, by the libraries that are imported by now."""

    def if_it_may_leave(*given: Any, **named: Any) -> None:
        has_address = any(
            isinstance(one, str) and "://" in one for one in (*given, *named.values())
        )
        if not (has_address or any(client in sys.modules for client in _STORAGE_CLIENTS)):
            return
        # A tensor is pickled by saving its storage to memory.
        is_in_memory = len(given) > 1 and isinstance(given[1], io.BytesIO)
        if not is_in_memory or isinstance(given[0], Mapping | torch.nn.Module):
            act()

    _precede(_SAVERS, if_it_may_leave)
    _precede(_UPLOADERS, lambda *_, **__: act())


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
