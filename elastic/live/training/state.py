"""Saving and loading all that a plain training loop has, on any count of GPUs.

Every tensor goes to `torch.distributed.checkpoint`, which reshards it. The rest is pickled by each
rank, with a `_Stored` in each tensor's place. So whatever was saved comes back, even if the new
process has nothing of its shape yet.
"""

import pickle
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
import torch.distributed.tensor
from torch import Tensor
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from elastic.common.errors import InputError
from elastic.live.training.ranks import Ranks
from elastic.live.training.trees import TreePath, leaves_of, modes_of, with_leaves


@dataclass(frozen=True)
class _Stored:
    key: str
    shape: torch.Size
    dtype: torch.dtype
    device_type: str
    placements: tuple[Any, ...] | None
    """Of a sharded tensor."""
    own: Tensor | None = None
    """This rank's, if it differed from the first rank's."""


class TrainingState:
    """`parts` are all that is saved besides the model, by name. The first is the optimizer."""

    def __init__(self, model: torch.nn.Module, parts: dict[str, Any], ranks: Ranks) -> None:
        self.model, self.parts, self._ranks = model, parts, ranks

    def parameters(self) -> Iterator[Tensor]:
        """All that may train. Some may come twice."""
        yield from self.model.parameters()
        for optimizer in self.optimizers().values():
            yield from parameters_of(optimizer)

    def optimizers(self) -> dict[str, Optimizer]:
        return {name: part for name, part in self.parts.items() if isinstance(part, Optimizer)}

    def group_counts(self) -> dict[str, int]:
        return {name: len(one.param_groups) for name, one in self.optimizers().items()}

    def signature(self) -> bytes:
        """It changes when the state does. Raises `InputError` if the state could not be saved."""
        try:
            versions = with_leaves(self._state_dict(), Tensor, lambda _, one: one._version)
            signature = pickle.dumps((versions, modes_of(self.model)))
        except Exception as error:
            raise InputError(f"What was given to Training cannot be saved ({error}).") from error
        if DTensor.__module__.encode() in signature:
            raise InputError(
                "A state_dict holds a sharded tensor inside an object of its own, where it cannot "
                "be resharded. Keep such tensors in dicts and lists."
            )
        return signature

    def save(self, folder: Path) -> None:
        state, tensors = self._state_dict(), dict[str, Tensor]()
        differing = self._paths_that_differ(state)

        def stored(path: TreePath, tensor: Tensor) -> _Stored:
            tensors[key := ".".join(map(str, path))] = tensor.detach()
            placements = tensor.placements if isinstance(tensor, DTensor) else None
            found = _Stored(key, tensor.shape, tensor.dtype, tensor.device.type, placements)
            return replace(found, own=tensor.detach().cpu()) if path in differing else found

        outline = with_leaves(state, Tensor, stored)
        with self.checkpointing() as options:
            planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)  # type: ignore[attr-defined]
            dcp.save(tensors, checkpoint_id=folder, planner=planner, **options)  # type: ignore[attr-defined]
        (folder / f"state-{self._ranks.rank}.pickle").write_bytes(pickle.dumps(outline))

    def load(
        self, folder: Path, rank: int, group_counts: dict[str, int] | None, *, is_resized: bool
    ) -> bool:
        """Take that rank's state. False if some had to be left, since it has no place yet.

        An optimizer's later groups of parameters are added, but only up to its `group_counts`.
        """
        outline = pickle.loads((folder / f"state-{rank}.pickle").read_bytes())
        is_whole: bool = outline["parts"].keys() <= self.parts.keys()
        outline["parts"] = {k: one for k, one in outline["parts"].items() if k in self.parts}
        for name, optimizer in self.optimizers().items():
            if saved := outline["parts"].get(name):
                most = group_counts.get(name) if group_counts else None
                is_whole &= self._match_groups(optimizer, saved, most)
            optimizer.state.clear()  # so that its memory is free for what is loaded
        state = self._with_tensors(outline, folder, is_own=not is_resized)
        set_model_state_dict(self.model, state["model"])
        for name, saved in state["parts"].items():
            _set_state(self.parts[name], saved)
        return is_whole

    @contextmanager
    def checkpointing(self) -> Iterator[dict[str, Any]]:
        """Gives the options for `dcp`. With these, a script need never have set its device."""
        device = next(self.parameters()).device
        with (
            torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
            warnings.catch_warnings(action="ignore", category=UserWarning),  # of a lone process
        ):
            yield {"process_group": self._ranks.group, "no_dist": self._ranks.count == 1}

    def _state_dict(self) -> dict[str, Any]:
        places = {parameter: at for at, parameter in enumerate(self.model.parameters())}
        parts = {name: _state_of(part) for name, part in self.parts.items()}
        for name, optimizer in self.optimizers().items():
            groups = [group["params"] for group in optimizer.param_groups]
            parts[name] = {
                "own": parts[name],
                "places": [[places.get(parameter) for parameter in group] for group in groups],
                "outside_the_model": {
                    at: parameter
                    for at, parameter in enumerate(parameters_of(optimizer))
                    if parameter not in places
                },
            }
        return {"model": get_model_state_dict(self.model), "parts": parts}

    def _paths_that_differ(self, state: dict[str, Any]) -> set[TreePath]:
        """From the first rank's, as batch statistics do. Optimizers' states are always alike."""
        if self._ranks.count == 1:
            return set()
        weights = {one.data_ptr() for one in self.parameters() if not isinstance(one, DTensor)}
        sums = {
            path: checksum_of(leaf)
            for path, leaf in leaves_of(state)
            if isinstance(leaf, Tensor) and not isinstance(leaf, DTensor)
            if leaf.data_ptr() not in weights and path[1] not in self.optimizers()
        }
        first = self._ranks.gather(sums)[0]
        return {path for path, own in sums.items() if own != first.get(path)}

    def _match_groups(self, optimizer: Optimizer, saved: dict[str, Any], most: int | None) -> bool:
        """Add the saved groups that the optimizer lacks, and drop those that must come later."""
        of_the_model, own = list(self.model.parameters()), saved["own"]
        for places in saved["places"][len(optimizer.param_groups) : most]:
            if None in places:
                break  # only the script can make parameters that are not the model's
            optimizer.add_param_group({"params": [of_the_model[at] for at in places]})
        groups, count = len(optimizer.param_groups), len(parameters_of(optimizer))
        own["param_groups"] = own["param_groups"][:groups]
        for at in range(count, sum(map(len, saved["places"]))):
            own["state"].pop(at, None)
        outside = saved["outside_the_model"]
        saved["outside_the_model"] = {at: one for at, one in outside.items() if at < count}
        return groups == len(saved["places"])

    def _with_tensors(self, outline: dict[str, Any], folder: Path, *, is_own: bool) -> Any:
        current = dict(leaves_of(self._state_dict()))
        by_optimizer = {name: parameters_of(one) for name, one in self.optimizers().items()}
        tensors: dict[str, Tensor] = {}

        def place_for(path: TreePath, stored: _Stored) -> Tensor:
            like = current.get(path)
            if path[1] in by_optimizer and path[2:4] == ("own", "state") and stored.shape:
                like = by_optimizer[path[1]][path[4]]
            if not (isinstance(like, Tensor) and like.shape == stored.shape):
                like = None
            if stored.own is not None and is_own:
                return stored.own if like is None else stored.own.to(like.device)
            if like is None:
                tensors[stored.key] = self._empty(stored)
            elif path[0] == "model":
                tensors[stored.key] = like  # in place, since a second copy may not fit
            else:
                tensors[stored.key] = torch.empty_like(like, dtype=stored.dtype)
            return tensors[stored.key]

        state = with_leaves(outline, _Stored, place_for)
        with self.checkpointing() as options:
            dcp.load(tensors, checkpoint_id=folder, **options)  # type: ignore[attr-defined]
        return state

    def _empty(self, stored: _Stored) -> Tensor:
        """For a tensor that has no counterpart in this process yet."""
        for parameter in self.parameters() if stored.placements else ():
            if isinstance(parameter, DTensor) and stored.placements:
                if parameter.device_mesh.ndim != len(stored.placements):
                    continue
                # A replica stands in for a sum that was still pending.
                replica = torch.distributed.tensor.Replicate()
                return torch.distributed.tensor.empty(
                    stored.shape,
                    dtype=stored.dtype,
                    device_mesh=parameter.device_mesh,
                    placements=[replica if one.is_partial() else one for one in stored.placements],
                )
        device = "cpu" if stored.device_type == "cpu" else next(self.parameters()).device
        return torch.empty(stored.shape, dtype=stored.dtype, device=device)


def checksum_of(tensor: Tensor) -> float:
    return float(tensor.detach().abs().nan_to_num().sum(dtype=torch.float64))


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _state_of(part: Any) -> Any:
    match part:
        case torch.nn.Module():
            return get_model_state_dict(part)
        case dict():
            return dict(part)
        case torch.Generator():
            return part.get_state()
        case np.random.Generator():
            return part.bit_generator.state
        case random.Random():
            return part.getstate()
    return part.state_dict()


def _set_state(part: Any, state: Any) -> None:
    match part:
        case torch.nn.Module():
            set_model_state_dict(part, state)
        case Optimizer():
            _set_optimizer(part, state)
        case dict():
            part.clear()
            part.update(state)
        case torch.Generator():
            part.set_state(state)
        case np.random.Generator():
            part.bit_generator.state = state
        case random.Random():
            part.setstate(state)
        case _:
            part.load_state_dict(state)


def _set_optimizer(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    optimizer.load_state_dict(saved["own"])
    parameters = parameters_of(optimizer)
    with torch.no_grad():
        for at, value in saved["outside_the_model"].items():
            parameters[at].copy_(value)
    # PyTorch casts each state to its parameter's type, which rounds fp32 moments of bf16 weights.
    for at, state in saved["own"]["state"].items():
        for name, value in state.items() if isinstance(at, int) else ():
            loaded = optimizer.state[parameters[at]].get(name)
            if isinstance(loaded, Tensor) and loaded.dtype != value.dtype:
                optimizer.state[parameters[at]][name] = value.to(loaded.device)
