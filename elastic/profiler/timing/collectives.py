"""Reading a call of one of PyTorch's `c10d` operators, through which every collective passes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from elastic.profiler.timing.counting import tensors_in
from elastic.profiles.collectives import CollectiveKind

# A gather or a scatter sends the root as much as an all-gather sends each rank.
KIND_BY_OPERATOR: dict[str, CollectiveKind] = {
    "allreduce_": "all_reduce",
    "allreduce_coalesced_": "all_reduce",
    "barrier": "all_reduce",
    "allgather_": "all_gather",
    "_allgather_base_": "all_gather",
    "allgather_coalesced_": "all_gather",
    "allgather_into_tensor_coalesced_": "all_gather",
    "gather_": "all_gather",
    "gather_into_tensor_": "all_gather",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "reduce_scatter",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter",
    "scatter_": "reduce_scatter",
    "alltoall_": "all_to_all",
    "alltoall_base_": "all_to_all",
    "broadcast_": "broadcast",
    "reduce_": "reduce",
    "send": "send",
    "recv_": "send",
    "recv_any_source_": "send",
}


class CollectiveCall(NamedTuple):
    """One call of a collective, as this rank made it."""

    kind: CollectiveKind
    outputs: list[Tensor]
    inputs: list[Tensor]
    """The same as `outputs`, if the collective works in place."""
    ranks: tuple[int, ...]
    """The members of its group, by their ranks in the whole job."""
    arguments: Mapping[str, Any]

    @property
    def size_bytes(self) -> int:
        """The whole buffer: an all-gather's output, and any other collective's input."""
        tensors = self.outputs if self.kind == "all_gather" else self.inputs
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def read_call(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CollectiveCall:
    """Read the arguments of an operator that is named in `KIND_BY_OPERATOR`."""
    schema = operator._schema.arguments
    arguments = {one.name: one.default_value for one in schema}
    arguments |= dict(zip(arguments, args, strict=False)) | dict(kwargs)
    buffers = args[: list(arguments).index("process_group")]
    group = dist.ProcessGroup.unbox(arguments["process_group"])
    ranks = tuple(dist.get_process_group_ranks(group))
    outputs, inputs = list(tensors_in(buffers[0])), list(tensors_in(buffers[-1]))
    return CollectiveCall(KIND_BY_OPERATOR[operator._opname], outputs, inputs, ranks, arguments)
