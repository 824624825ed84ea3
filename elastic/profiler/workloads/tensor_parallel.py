"""Tensor parallelism for a Hugging Face model, by PyTorch's styles and the model's own plan."""

from fnmatch import fnmatch
from typing import Any

from torch.nn import Module

from elastic.common.errors import InputError

# The styles in Transformers' plans, by their old and new names. The second pair is for a fused
# projection, whose output is sliced and so must be whole.
_COLUMNS, _ROWS = ("colwise",), ("rowwise",)
_GATHERED_COLUMNS = ("colwise_rep", "colwise_gather_output")
_SCATTERED_ROWS = ("rowwise_rep", "rowwise_split_input")
_STYLES = (*_COLUMNS, *_ROWS, *_GATHERED_COLUMNS, *_SCATTERED_ROWS)
_HANDLED_APART = ("replicated", "embedding")


def plan_for(config: Any, tp: int, source: str) -> dict[str, str]:
    """The style of each layer to split, by a pattern of its name. Raises if it cannot be split."""
    plan = dict(getattr(config, "base_model_tp_plan", None) or {})
    plan = {name: style for name, style in plan.items() if not style.startswith(_HANDLED_APART)}
    if not plan or not set(plan.values()) <= set(_STYLES):
        raise InputError(
            f"--tp: {source} has no plan for tensor parallelism that elastic can follow. Dense "
            "models such as Llama, Qwen, Mistral and Gemma have one. Use --strategy fsdp alone."
        )
    for field in ("num_attention_heads", "num_key_value_heads", "intermediate_size"):
        if (size := getattr(config, field, None)) and size % tp:
            raise InputError(f"--tp {tp} does not divide the {field} of {source}, which is {size}.")
    return plan


def split_layers(model: Any, plan: dict[str, str], mesh: Any) -> None:
    """Split the planned layers, the embedding and the head over the ranks of a mesh."""
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    def split(layer: Module, style: str) -> None:
        is_columns = style in (*_COLUMNS, *_GATHERED_COLUMNS)
        # Of LoRA's two matrices, only one has the dimension that is split.
        if adapters := getattr(layer, "lora_B" if is_columns else "lora_A", None):
            for part in (layer.get_submodule("base_layer"), *adapters.values()):
                split(part, style)
        elif is_columns:
            gathered = Replicate() if style in _GATHERED_COLUMNS else None
            parallelize_module(layer, mesh, ColwiseParallel(output_layouts=gathered))
        else:
            whole = Replicate() if style in _SCATTERED_ROWS else None
            parallelize_module(layer, mesh, RowwiseParallel(input_layouts=whole))

    for name, layer in list(model.base_model.named_modules()):
        for pattern, style in plan.items():
            if fnmatch(name, pattern):
                split(layer, style)
    split(model.get_input_embeddings(), _SCATTERED_ROWS[0])
    split(model.get_output_embeddings(), _GATHERED_COLUMNS[0])
