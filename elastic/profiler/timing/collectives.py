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
_FUNCTIONAL_KINDS: tuple[CollectiveKind, ...] = (
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "broadcast",
)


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
    arguments = _by_name(operator, args, kwargs)
    buffers = args[: list(arguments).index("process_group")]
    group = dist.ProcessGroup.unbox(arguments["process_group"])
    ranks = tuple(dist.get_process_group_ranks(group))
    outputs, inputs = list(tensors_in(buffers[0])), list(tensors_in(buffers[-1]))
    return CollectiveCall(KIND_BY_OPERATOR[operator._opname], outputs, inputs, ranks, arguments)


def read_any_call(
    operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
) -> CollectiveCall | None:
    """Read a call of any operator, or return None if it is no collective.

    DTensors use functional collectives, which call those of `c10d` where a dispatch mode is blind.
    """
    if operator.namespace == "c10d" and operator._opname in KIND_BY_OPERATOR:
        return read_call(operator, args, kwargs)
    if operator.namespace != "_c10d_functional":
        return None
    if not (kind := next(filter(operator._opname.startswith, _FUNCTIONAL_KINDS), None)):
        return None
    arguments = _by_name(operator, args, kwargs)
    if isinstance(group := arguments["group_name"], str):
        group = dist.distributed_c10d._resolve_process_group(group)  # type: ignore[attr-defined,arg-type]
    ranks = tuple(dist.get_process_group_ranks(group))
    return CollectiveCall(
        kind, list(tensors_in(result)), list(tensors_in(args[0])), ranks, arguments
    )


def _by_name(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {one.name: one.default_value for one in operator._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)
