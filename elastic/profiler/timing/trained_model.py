"""Finding out what a user's loop trains, and how it is sharded, from Python's live objects.

No other rank is asked anything, so a recorder can do this too.
"""

import gc
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from elastic.profiler.timing.counting import tensors_in
from elastic.profiler.timing.weights import local_shard
from elastic.profiles.measurements import Sharding
from elastic.profiles.parallel import ShardingStage

DATA_DIMENSION = re.compile("dp|data|replica|shard|batch", re.I)
"""The names that people give to a device mesh's data-parallel dimensions."""
_ZERO_STAGES: dict[int, ShardingStage] = {1: "zero1", 2: "zero2", 3: "fsdp"}
# These are known by name, so that their libraries need not be imported, or even installed.
_CLASS_NAMES = frozenset(
    {
        *("FlatParamHandle", "FSDPParamGroup", "ZeroRedundancyOptimizer", "DeepSpeedEngine"),
        *("FullyShardedDataParallel", "_PipelineStageBase", "DeviceMesh", "OptimizedModule"),
        *("MixedPrecisionPolicy", "MixedPrecision"),
    }
)


class WholeWeight(NamedTuple):
    """One weight of the model, over all of its shards."""

    count: int  # type: ignore[assignment]
    size_bytes: int
    is_trainable: bool


class TrainedModel:
    """The model that some optimizers train, by default all that exist. Make it after a pass."""

    def __init__(self, optimizers: Sequence[Any] = ()) -> None:
        self._live = _live_objects()
        self.ddp_wrappers: list[DistributedDataParallel] = self._live["DistributedDataParallel"]
        self.optimizers = list(optimizers) or [
            one for one in self._live["Optimizer"] if "param_groups" in vars(one)
        ]
        held = (w for one in self.optimizers for group in one.param_groups for w in group["params"])
        # DeepSpeed's optimizers hold flat copies, and not the model's own weights.
        self.engine = next(
            (one for one in self.instances("DeepSpeedEngine") if one.optimizer), None
        )
        own = self.engine.module.parameters() if self.engine else held
        self.trainable = [weight for weight in dict.fromkeys(own) if weight.requires_grad]
        self.weights = _with_frozen(self.trainable, self._live.pop("Module", []))
        ids = set(map(id, self.weights))
        self.fsdp1_handles = [
            handle
            for handle in self.instances("FlatParamHandle")
            if not ids.isdisjoint(map(id, [handle.flat_param, *(handle.flat_param._params or ())]))
        ]
        self.fsdp2_groups = [
            group
            for group in self.instances("FSDPParamGroup")
            if any(id(one.sharded_param) in ids for one in group.fsdp_params)
        ]
        self.whole_weights = list(self._whole_weights())
        self.stage = self._sharding_stage()

    def instances(self, class_name: str) -> list[Any]:
        """The live objects of one of the classes that are known by name, or of its subclasses."""
        return self._live[class_name]

    @property
    def device(self) -> torch.device:
        """Where the model computes, though it may keep its weights on the CPU."""
        for part in (*self.fsdp1_handles, *self.fsdp2_groups, *filter(None, [self.engine])):
            return torch.device(part.device)
        return self.trainable[0].device  # type: ignore[no-any-return]

    @property
    def parameters(self) -> int:
        return sum(weight.count for weight in self.whole_weights)

    @property
    def trainable_parameters(self) -> int:
        return sum(weight.count for weight in self.whole_weights if weight.is_trainable)

    @property
    def gradient_bytes(self) -> int:
        return sum(weight.size_bytes for weight in self.whole_weights if weight.is_trainable)

    def optimizer_state(self) -> Iterator[Tensor]:
        """This rank's shard of each tensor in the optimizers' state."""
        return map(local_shard, tensors_in([one.state for one in self.optimizers]))

    def sharding(self, ranks: int, parts: int = 1) -> Sharding | None:
        """What is divided among the ranks and gathered, if the whole model is `parts` like this."""
        if not self.stage:
            return None
        weight_bytes = parts * sum(weight.size_bytes for weight in self.whole_weights)
        gradient_bytes = parts * self.gradient_bytes
        divided = {"zero1": 0, "zero2": gradient_bytes, "fsdp": gradient_bytes + weight_bytes}
        # Before an optimizer's first step, it has no state to measure.
        state_bytes = ranks * sum(tensor.nbytes for tensor in self.optimizer_state())
        if self.engine:  # its flat copies, in full precision
            state_bytes += 4 * parts * self.trainable_parameters
        usual = Sharding.usual(gradient_bytes, weight_bytes, self.stage)
        return usual.model_copy(update={"state_bytes": divided[self.stage] + state_bytes or None})

    def _whole_weights(self) -> Iterator[WholeWeight]:
        trainable = set(map(id, self.trainable))
        for weight in self.weights:
            if not getattr(weight, "_fsdp_flattened", False):
                # ZeRO-3 leaves a weight empty between uses. A DTensor knows its whole size.
                stored = getattr(weight, "ds_numel", weight.numel())
                quantised = getattr(weight, "quant_state", None)  # packs several to a byte
                count = math.prod(quantised.shape) if quantised else stored
                yield WholeWeight(count, stored * weight.element_size(), id(weight) in trainable)
        for flat in (handle.flat_param for handle in self.fsdp1_handles):
            originals = flat._params or [flat] * len(flat._numels)
            for weight, count in zip(originals, flat._numels, strict=True):
                yield WholeWeight(count, count * flat.element_size(), id(weight) in trainable)

    def _sharding_stage(self) -> ShardingStage | None:
        if self.engine:
            return _ZERO_STAGES.get(int(self.engine.zero_optimization_stage()))
        # On one rank FSDP1 calls itself NO_SHARD, whatever was asked for.
        if any(one.uses_sharded_strategy or one.world_size == 1 for one in self.fsdp1_handles):
            return "fsdp"
        if any(hasattr(group.mesh_info, "shard_mesh_size") for group in self.fsdp2_groups):
            return "fsdp"
        if any(DATA_DIMENSION.search(name) for w in self.weights for name in sharded_dimensions(w)):
            return "fsdp"
        return "zero1" if self.instances("ZeroRedundancyOptimizer") else None


def sharded_dimensions(weight: Any) -> dict[str, int]:
    """The size of each dimension of a mesh that a DTensor is split over, by its name or index."""
    if not hasattr(weight, "device_mesh"):
        return {}
    mesh = weight.device_mesh
    names = mesh.mesh_dim_names or map(str, range(mesh.ndim))
    dimensions = zip(names, mesh.shape, weight.placements, strict=True)
    return {name: size for name, size, placement in dimensions if not placement.is_replicate()}


def _live_objects() -> defaultdict[str, list[Any]]:
    """The objects that matter here, under the name of each class that makes them matter."""
    found, names_by_type = defaultdict[str, list[Any]](list), dict[type, list[str]]()
    for thing in gc.get_objects():
        # By type alone, since lazy modules load when `isinstance` asks them for theirs.
        if (kind := type(thing)) not in names_by_type:
            names_by_type[kind] = [
                base.__name__
                for base in kind.__mro__
                if base in (Module, DistributedDataParallel, Optimizer)
                or base.__name__ in _CLASS_NAMES
            ]
        for name in names_by_type[kind]:
            found[name].append(thing)
    return found


def _with_frozen(trainable: Sequence[Tensor], modules: Iterable[Module]) -> list[Tensor]:
    """The trainable weights, and all others of the outermost modules that hold any of them."""
    built = [module for module in modules if "_modules" in vars(module)]
    inner = {id(child) for module in built for child in module._modules.values()}
    ids, weights = set(map(id, trainable)), list(trainable)
    for root in (module for module in built if id(module) not in inner):
        own = list(Module.parameters(root))
        if not ids.isdisjoint(map(id, own)):
            weights += own
    return list(dict.fromkeys(weights))
