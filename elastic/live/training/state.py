"""Saving and loading all that a plain training loop has, on any count of GPUs.

Every tensor goes to `torch.distributed.checkpoint`, which reshards it. The rest is pickled by each
rank, with a `_Stored` in each tensor's place. So whatever was saved comes back, even if the new
process has nothing of its shape yet.

The other layout, **by name**, is PyTorch's own: an optimizer's state lies under the names of its
weights. Checkpoints of version 1 have it, and only it can reshard the flat parameters of FSDP1.
"""

import gc
import io
import pickle
import random
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.distributed import tensor as dtensor
from torch.distributed.checkpoint import state_dict as state_dicts
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from elastic.common.errors import InputError
from elastic.live.training.checkpoints import Checkpoint
from elastic.live.training.ranks import Ranks
from elastic.live.training.trees import TreePath, leaves_of, map_leaves, modes_of

dcp: Any = torch.distributed.checkpoint  # whose exports the type checker does not see


@dataclass(frozen=True)
class _Stored:
    """What a pickled state has in a tensor's place.

    Checkpoints hold this class's module, name and fields, so none of them may change.
    """

    key: str
    shape: torch.Size
    dtype: torch.dtype
    device_type: str
    placements: tuple[Any, ...] | None
    """How the tensor was sharded, if it was."""
    own: Tensor | None = None
    """This rank's copy, if it differed from the first rank's."""


class TrainingState:
    """A model, and the **components** that are saved with it: its optimizer, and any others."""

    def __init__(
        self, model: torch.nn.Module, optimizer: Optimizer, others: Sequence[Any], ranks: Ranks
    ) -> None:
        self._model, self._ranks = model, ranks
        self._components: dict[str, Any] = {"optimizer": optimizer}
        self._components |= {f"other-{index}": other for index, other in enumerate(others)}
        self.is_fsdp1 = any(isinstance(one, FullyShardedDataParallel) for one in model.modules())

    def parameters(self) -> Iterator[Tensor]:
        """All the tensors that may train. Some may come twice."""
        yield from self._model.parameters()
        for optimizer in self._optimizers().values():
            yield from _parameters_of(optimizer)

    def group_counts(self) -> dict[str, int]:
        """How many groups of parameters each optimizer has now."""
        return {name: len(optimizer.param_groups) for name, optimizer in self._optimizers().items()}

    def signature(self) -> bytes:
        """Bytes that change when the state does. Raises `InputError` if it could not be saved."""
        try:
            versions = map_leaves(self._state_dict(), Tensor, lambda _, tensor: tensor._version)
            signature = pickle.dumps((versions, modes_of(self._model)))
        except Exception as error:
            raise InputError(f"What was given to Training cannot be saved ({error}).") from error
        if DTensor.__module__.encode() in signature:
            raise InputError(
                "A state_dict holds a sharded tensor inside an object of its own, where it cannot "
                "be resharded. Keep such tensors in dicts and lists."
            )
        return signature

    def add_unlisted_components(self) -> None:
        """Find the optimizers, schedulers and gradient scaler that the script did not list."""
        gc.collect()  # or an earlier fold's would be found
        # By type alone, since lazy modules load when `isinstance` asks them for theirs.
        kinds = Optimizer, LRScheduler, GradScaler
        candidates = [one for one in gc.get_objects() if issubclass(type(one), kinds)]
        optimizers = list(self._optimizers().values())
        uncovered = set(self._model.parameters()).difference(*map(_parameters_of, optimizers))
        found = [one for one in candidates if "param_groups" in vars(one)]
        found = [one for one in found if uncovered.intersection(_parameters_of(one))]
        optimizers += found
        for one in candidates:
            is_scaler = isinstance(one, GradScaler) and one.is_enabled()
            is_scheduler = isinstance(one, LRScheduler) and vars(one).get("optimizer") in optimizers
            if is_scaler or is_scheduler:
                found.append(one)

        # A component saves those that it holds, as SequentialLR does, but not its optimizer.
        saved_ids = set(map(id, self._components.values()))
        for holder in (*self._components.values(), *found):
            attributes = leaves_of(getattr(holder, "__dict__", {}))
            saved_ids.update(id(leaf) for path, leaf in attributes if path[0] != "optimizer")
        unlisted: dict[str, Any] = {}
        for one in found:
            name = type(one).__name__
            if id(one) not in saved_ids and unlisted.setdefault(name, one) is not one:
                raise InputError(
                    f"The script has several of {name} that Training was not given, so "
                    "they would start again after a pause. Give them to it, after the optimizer."
                )
        self._components.update(sorted(unlisted.items()))

    def save(self, folder: Path) -> None:
        """Write the state into a folder. Every rank must call this."""
        if self.is_fsdp1:
            self._save_by_name(folder)
            return
        state, tensors = self._state_dict(), dict[str, Tensor]()
        differing = self._paths_that_differ(state)

        def set_aside(path: TreePath, tensor: Tensor) -> _Stored:
            key = ".".join(map(str, path))
            tensors[key] = tensor.detach()
            placements = tensor.placements if isinstance(tensor, DTensor) else None
            own = tensor.detach().cpu() if path in differing else None
            return _Stored(key, tensor.shape, tensor.dtype, tensor.device.type, placements, own)

        skeleton = map_leaves(state, Tensor, set_aside)
        planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
        with self._dcp_options(folder) as options:
            dcp.save(tensors, planner=planner, **options)
        (folder / f"state-{self._ranks.rank}.pickle").write_bytes(pickle.dumps(skeleton))

    def load(self, checkpoint: Checkpoint, group_counts: dict[str, int] | None) -> bool:
        """Load a checkpoint on every rank. Returns False if some of it may have had no place yet.

        Groups of parameters that an optimizer gained in training are added, up to `group_counts`.
        """
        if self.is_fsdp1 or checkpoint.format_version == 1:
            self._load_by_name(checkpoint.folder)
            return False
        path = checkpoint.folder / f"state-{checkpoint.rank_for(self._ranks)}.pickle"
        skeleton = pickle.loads(path.read_bytes())
        is_whole: bool = skeleton["parts"].keys() <= self._components.keys()
        skeleton["parts"] = {k: v for k, v in skeleton["parts"].items() if k in self._components}
        for name, optimizer in self._optimizers().items():
            if saved := skeleton["parts"].get(name):
                max_groups = group_counts.get(name) if group_counts else None
                is_whole &= self._match_groups(optimizer, saved, max_groups)
            optimizer.state.clear()  # so that its memory is free for what is loaded
        state = self._load_tensors(skeleton, checkpoint)
        state_dicts.set_model_state_dict(self._model, state["model"])
        for name, saved in state["parts"].items():
            _set_state(self._components[name], saved)
        return is_whole

    def _save_by_name(self, folder: Path) -> None:
        optimizer, *others = self._components.values()
        model_state, optimizer_state = state_dicts.get_state_dict(self._model, optimizer)
        pickled = io.BytesIO()
        torch.save([other.state_dict() for other in others], pickled)
        content = {"model": model_state, "optimizer": optimizer_state, "others": pickled.getvalue()}
        with self._dcp_options(folder) as options:
            dcp.save(content, **options)

    def _load_by_name(self, folder: Path) -> None:
        optimizer, *others = self._components.values()
        # Loading fills only the state that exists, which PyTorch makes only for weights that train.
        frozen = [one for one in self.parameters() if not one.requires_grad]
        frozen = [] if self.is_fsdp1 else [one for one in frozen if one.is_floating_point()]
        for parameter in frozen:
            parameter.requires_grad_(True)
        model_state, optimizer_state = state_dicts.get_state_dict(self._model, optimizer)
        content: dict[str, Any] = {"model": model_state, "others": b""}
        with self._dcp_options(folder) as options:
            dcp.load(content, **options)
            lenient = dcp.DefaultLoadPlanner(allow_partial_load=True)
            dcp.load({"optimizer": optimizer_state}, planner=lenient, **options)
        keys = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        had_state = {key.rpartition(".")[0].removeprefix("optimizer.state.") for key in keys}
        by_name: Any = optimizer_state["state"]
        for name in by_name.keys() - had_state:
            by_name[name] = {}  # a weight that has had no gradient has no state yet
        state_dicts.set_state_dict(
            self._model, optimizer, model_state_dict=model_state, optim_state_dict=optimizer_state
        )
        for parameter in frozen:
            parameter.requires_grad_(False)
        saved = torch.load(io.BytesIO(content["others"]), map_location="cpu", weights_only=False)
        for other, other_state in zip(others, saved, strict=False):
            other.load_state_dict(other_state)

    @contextmanager
    def _dcp_options(self, folder: Path) -> Iterator[dict[str, Any]]:
        """Yield the options for `dcp`. In this block, a script need never have set its device."""
        device, is_alone = next(self.parameters()).device, self._ranks.count == 1
        with (
            torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
            warnings.catch_warnings(action="ignore", category=UserWarning),  # of a lone process
        ):
            yield {"checkpoint_id": folder, "process_group": self._ranks.group, "no_dist": is_alone}

    def _optimizers(self) -> dict[str, Optimizer]:
        return {name: one for name, one in self._components.items() if isinstance(one, Optimizer)}

    def _state_dict(self) -> dict[str, Any]:
        """The whole state, under the keys that checkpoints hold."""
        indices = {parameter: index for index, parameter in enumerate(self._model.parameters())}
        states = {name: _get_state(component) for name, component in self._components.items()}
        for name, optimizer in self._optimizers().items():
            # Each group's parameters, as indices among the model's; and those that have none.
            groups = [list(map(indices.get, group["params"])) for group in optimizer.param_groups]
            parameters = enumerate(_parameters_of(optimizer))
            outside = {index: one for index, one in parameters if one not in indices}
            states[name] = {"own": states[name], "places": groups, "outside_the_model": outside}
        return {"model": state_dicts.get_model_state_dict(self._model), "parts": states}

    def _paths_that_differ(self, state: dict[str, Any]) -> set[TreePath]:
        """Find the tensors that differ from the first rank's, as batch statistics do."""
        if self._ranks.count == 1:
            return set()
        weights = {one.data_ptr() for one in self.parameters() if not isinstance(one, DTensor)}
        checksums, optimizers = {}, self._optimizers()
        for path, leaf in leaves_of(state):
            is_unsharded = isinstance(leaf, Tensor) and not isinstance(leaf, DTensor)
            # Weights and optimizers' states are always alike.
            if is_unsharded and leaf.data_ptr() not in weights and path[1] not in optimizers:
                checksums[path] = checksum_of(leaf)
        first = self._ranks.broadcast(checksums)
        return {path for path, checksum in checksums.items() if checksum != first.get(path)}

    def _match_groups(self, optimizer: Optimizer, saved: dict[str, Any], most: int | None) -> bool:
        """Add the saved groups that an optimizer lacks, up to `most` groups in all.

        Any others are dropped from `saved`. Returns whether there were none.
        """
        model_parameters, own = list(self._model.parameters()), saved["own"]
        for indices in saved["places"][len(optimizer.param_groups) : most]:
            if None in indices:
                break  # only the script can make parameters that are not the model's
            optimizer.add_param_group({"params": [model_parameters[index] for index in indices]})
        groups, count = len(optimizer.param_groups), len(_parameters_of(optimizer))
        own["param_groups"] = own["param_groups"][:groups]
        for index in range(count, sum(map(len, saved["places"]))):
            own["state"].pop(index, None)
            saved["outside_the_model"].pop(index, None)
        return groups == len(saved["places"])

    def _load_tensors(self, skeleton: dict[str, Any], checkpoint: Checkpoint) -> Any:
        """Return a pickled state with its tensors back, each sharded as its present counterpart."""
        current = dict(leaves_of(self._state_dict()))
        by_optimizer = {name: _parameters_of(one) for name, one in self._optimizers().items()}
        tensors: dict[str, Tensor] = {}

        def allocate(path: TreePath, stored: _Stored) -> Tensor:
            like = current.get(path)
            if path[1] in by_optimizer and path[2:4] == ("own", "state") and stored.shape:
                like = by_optimizer[path[1]][path[4]]  # a moment is laid out as its parameter
            if not (isinstance(like, Tensor) and like.shape == stored.shape):
                like = None
            if stored.own is not None and checkpoint.ranks == self._ranks.count:
                return stored.own if like is None else stored.own.to(like.device)
            if like is None:
                tensors[stored.key] = self._empty(stored)
            elif path[0] == "model":
                tensors[stored.key] = like  # in place, since a second copy may not fit
            else:
                tensors[stored.key] = torch.empty_like(like, dtype=stored.dtype)
            return tensors[stored.key]

        state = map_leaves(skeleton, _Stored, allocate)
        with self._dcp_options(checkpoint.folder) as options:
            dcp.load(tensors, **options)
        return state

    def _empty(self, stored: _Stored) -> Tensor:
        """Allocate a tensor that has no counterpart in this process yet."""
        if stored.placements:
            # A replica stands in for a sum that was still pending.
            placed = [dtensor.Replicate() if one.is_partial() else one for one in stored.placements]
            for mesh in (one.device_mesh for one in self.parameters() if isinstance(one, DTensor)):
                if mesh.ndim == len(placed):
                    return dtensor.empty(
                        stored.shape, dtype=stored.dtype, device_mesh=mesh, placements=placed
                    )
        device = "cpu" if stored.device_type == "cpu" else next(self.parameters()).device
        return torch.empty(stored.shape, dtype=stored.dtype, device=device)


def checksum_of(tensor: Tensor) -> float:
    """A number by which ranks can tell whether their copies of a tensor differ."""
    return float(tensor.detach().abs().nan_to_num().sum(dtype=torch.float64))


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _get_state(component: Any) -> Any:
    match component:
        case torch.nn.Module():
            return state_dicts.get_model_state_dict(component)
        case dict():
            return dict(component)
        case torch.Generator():
            return component.get_state()
        case np.random.Generator():
            return component.bit_generator.state
        case random.Random():
            return component.getstate()
    return component.state_dict()


def _set_state(component: Any, state: Any) -> None:
    match component:
        case torch.nn.Module():
            state_dicts.set_model_state_dict(component, state)
        case Optimizer():
            _set_optimizer_state(component, state)
        case dict():
            component.clear()
            component.update(state)
        case torch.Generator():
            component.set_state(state)
        case np.random.Generator():
            component.bit_generator.state = state
        case random.Random():
            component.setstate(state)
        case _:
            component.load_state_dict(state)


def _set_optimizer_state(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    optimizer.load_state_dict(saved["own"])
    parameters = _parameters_of(optimizer)
    with torch.no_grad():
        for index, value in saved["outside_the_model"].items():
            parameters[index].copy_(value)
    # PyTorch casts each state to its parameter's type, which rounds fp32 moments of bf16 weights.
    for index, state in saved["own"]["state"].items():
        if not isinstance(index, int):
            continue
        for name, value in state.items():
            loaded = optimizer.state[parameters[index]].get(name)
            if isinstance(loaded, Tensor) and loaded.dtype != value.dtype:
                optimizer.state[parameters[index]][name] = value.to(loaded.device)
