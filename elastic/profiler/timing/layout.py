"""Finding which of a job's ranks share a batch, by tensor, pipeline or context parallelism."""

import math
import re
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed as dist

from elastic.profiler.timing.survey import SeenCollective
from elastic.profiler.timing.trained_model import DATA_DIMENSION, TrainedModel, sharded_dimensions

_CONTEXT_DIMENSION = re.compile("cp|sp|context.*|seq.*|ulysses|ring", re.I)


class Layout(NamedTuple):
    """The degrees of tensor, pipeline and context parallelism."""

    tp: int = 1
    pp: int = 1
    cp: int = 1

    @property
    def replica_gpus(self) -> int:
        """The ranks that share each batch."""
        return self.tp * self.pp * self.cp


def find_layout(
    model: TrainedModel, ranks: int, seen: Sequence[SeenCollective] = (), sequence_parts: int = 1
) -> Layout:
    """The layout of a job on so many ranks, from the objects that parallelise its model.

    Code that is parallel by hand has none. That shows in the collectives that a step was `seen` to
    run, or in a model that is given one of `sequence_parts` of each batch that is loaded.
    """
    megatron = sys.modules.get("megatron.core.parallel_state")
    if megatron and megatron.model_parallel_is_initialized():
        return Layout(
            megatron.get_tensor_model_parallel_world_size(),
            megatron.get_pipeline_model_parallel_world_size(),
            megatron.get_context_parallel_world_size(),
        )
    tp, pp = split_by_dtensors(model), _stages(model)
    cp = _context_ranks(model) or sequence_parts
    averaging = _data_parallel_ranks(model)
    if not averaging and tp == 1:
        reducing = ("all_reduce", "reduce_scatter")
        groups = [one.ranks for one in seen if one.is_of_activations and one.kind in reducing]
        tp = max(map(len, groups), default=1)
    # The ranks that are left over, beyond those that average gradients, must share the model.
    unexplained = ranks // (averaging or 1) // (tp * pp)
    if unexplained > 1 and unexplained != cp:
        if any(one.kind == "send" for one in seen) and pp == 1:
            pp = unexplained
        elif averaging:
            tp *= unexplained
    layout = Layout(tp, pp, cp)
    return layout if ranks % layout.replica_gpus == 0 else layout._replace(cp=1)


def split_by_dtensors(model: TrainedModel) -> int:
    """The ranks over which DTensors split a weight, other than for data parallelism."""
    fsdp_ranks = {
        id(weight.sharded_param): getattr(group.mesh_info, "shard_mesh_size", 1)
        for group in model.fsdp2_groups
        for weight in group.fsdp_params
    }
    degrees = []
    for weight in model.weights:
        sizes = sharded_dimensions(weight)
        if id(weight) in fsdp_ranks:
            degrees.append(math.prod(sizes.values()) // fsdp_ranks[id(weight)])
        else:
            degrees.append(
                math.prod(n for name, n in sizes.items() if not DATA_DIMENSION.search(name))
            )
    averaging = _data_parallel_ranks(model)
    # Experts are split over ranks that each have their own batch.
    most = dist.get_world_size() // averaging if averaging and dist.is_initialized() else math.inf
    return max((degree for degree in degrees if degree <= most), default=1)


def _data_parallel_ranks(model: TrainedModel) -> int | None:
    """The ranks that average their gradients, or None if no wrapper says."""
    if model.engine:
        return int(model.engine.dp_world_size)
    counts = [wrapper.process_group.size() for wrapper in model.ddp_wrappers]
    counts += [group.mesh_info.mesh.size() for group in model.fsdp2_groups]
    for wrapper in model.instances("FullyShardedDataParallel"):
        across_nodes = getattr(wrapper, "_inter_node_pg", None)
        counts.append(wrapper.world_size * (across_nodes.size() if across_nodes else 1))
    return max(counts, default=None)


def _stages(model: TrainedModel) -> int:
    stages = [stage.group_size for stage in model.instances("_PipelineStageBase")]
    return int(max(stages, default=getattr(model.engine, "num_stages", 1)))


def _context_ranks(model: TrainedModel) -> int | None:
    """The ranks that divide each sequence, if DeepSpeed or the name of a mesh's dimension says."""
    sizes = [getattr(model.engine, "sequence_parallel_size", 1)]
    for mesh in model.instances("DeviceMesh"):
        dimensions = zip(mesh.mesh_dim_names or (), mesh.shape, strict=False)
        sizes += [size for name, size in dimensions if _CONTEXT_DIMENSION.fullmatch(name)]
    return int(max(sizes)) if max(sizes) > 1 else None
