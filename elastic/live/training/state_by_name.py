"""A checkpoint in PyTorch's own layout, with the optimizer's state under the weights' names.

It is what version 1 held, and the only one that can reshard the flat parameters of FSDP1.
"""

import io
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel

from elastic.live.training.state import TrainingState

_checkpoint: Any = dcp


def is_needed_for(model: torch.nn.Module) -> bool:
    return any(isinstance(layer, FullyShardedDataParallel) for layer in model.modules())


def save(state: TrainingState, folder: Path) -> None:
    optimizer, *others = state.parts.values()
    model_state, optimizer_state = get_state_dict(state.model, optimizer)
    torch.save([one.state_dict() for one in others], pickled := io.BytesIO())
    content = {"model": model_state, "optimizer": optimizer_state, "others": pickled.getvalue()}
    with state.checkpointing() as options:
        _checkpoint.save(content, checkpoint_id=folder, **options)


def load(state: TrainingState, folder: Path) -> None:
    (optimizer, *others), model = state.parts.values(), state.model
    # Loading fills only the state that exists, which PyTorch makes only for weights that train.
    frozen = [one for one in state.parameters() if not one.requires_grad]
    frozen = [] if is_needed_for(model) else [one for one in frozen if one.is_floating_point()]
    for parameter in frozen:
        parameter.requires_grad_(True)
    model_state, optimizer_state = get_state_dict(model, optimizer)
    content: dict[str, Any] = {"model": model_state, "others": b""}
    with state.checkpointing() as options:
        _checkpoint.load(content, checkpoint_id=folder, **options)
        lenient = _checkpoint.DefaultLoadPlanner(allow_partial_load=True)
        _checkpoint.load(
            {"optimizer": optimizer_state}, checkpoint_id=folder, planner=lenient, **options
        )
    keys = _checkpoint.FileSystemReader(folder).read_metadata().state_dict_metadata
    had_state = {key.rpartition(".")[0].removeprefix("optimizer.state.") for key in keys}
    by_name: Any = optimizer_state["state"]
    for name in by_name.keys() - had_state:
        by_name[name] = {}  # a weight that has had no gradient has no state yet
    set_state_dict(model, optimizer, model_state_dict=model_state, optim_state_dict=optimizer_state)
    for parameter in frozen:
        parameter.requires_grad_(False)
    saved = torch.load(io.BytesIO(content["others"]), map_location="cpu", weights_only=False)
    for one, own in zip(others, saved, strict=False):
        one.load_state_dict(own)
