"""Counting what a run asks of each GPU: FLOPs, bytes, kernel launches and collectives.

Nothing here is fitted. FLOPs are given as seconds at the GPU's peak, and bytes or elements as
seconds at its memory's bandwidth, so that runs on different GPUs can be priced together.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from elastic.estimate.network import Group, collective_s, send_s
from elastic.estimate.runs import Runs
from elastic.profiles.collectives import CollectiveKind
from elastic.profiles.parallel import Numbers

_PLAIN_MATMULS = 6  # in a layer: four for attention, and two for its MLP
_ROUTED_MLPS = 3  # grouped experts, with their routing and sorting, launch as much as so many MLPs
_FLASH_BACKWARD = 2.5  # times the forward pass's FLOPs, since it computes the scores again


class Demand(NamedTuple):
    """The counts for one GPU, a row for each run. A **way** is one forward or backward sweep."""

    # One layer, in one pass
    matmul_flops_s: Numbers
    matmul_bytes_s: Numbers
    matmuls: Numbers
    attention_flops_s: Numbers
    flash_scores_s: Numbers
    math_scores_s: Numbers
    residual_s: Numbers
    eager_residual_s: Numbers
    mlp_s: Numbers
    lora_s: Numbers
    launches: Numbers
    """The kernels to launch, in units of a plain layer's forward pass."""
    all_reduces: Numbers
    gathers: Numbers
    """The all-gathers and reduce-scatters of sequence parallelism."""
    tensor_network_s: Numbers
    # The head, in one pass
    head_flops_s: Numbers
    head_bytes_s: Numbers
    logits_s: Numbers
    # One pass, and one step
    send_s: Numbers
    """What a stage sends to its neighbours in a pass."""
    pass_network_s: Numbers
    """The collectives of weights and gradients that every pass repeats."""
    step_network_s: Numbers
    """Those that only the last backward pass runs."""
    after_network_s: Numbers
    """Those of a step that no compute can hide, as after the optimizer."""
    optimizer_s: Numbers
    # The layout
    layers: Numbers
    stages: Numbers
    passes: Numbers
    gpus: Numbers
    tflops_per_watt: Numbers

    @classmethod
    def joined(cls, parts: Sequence["Demand"]) -> "Demand":
        """The rows of all the parts, in order."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, rows: Numbers) -> "Demand":
        """Some of the rows, chosen by a mask or by indices."""
        return Demand(*(column[rows] for column in self))


def demand_of(runs: Runs) -> Demand:
    """Count the work of each of these runs."""
    config, gpu = runs.config, runs.gpu
    counts = _layer_counts(runs) | _head_counts(runs) | _step_counts(runs)
    counts |= {"layers": runs.shape.layers, "stages": config.pp, "passes": config.accumulation}
    counts |= {"gpus": config.gpus, "tflops_per_watt": gpu.peak_tflops / gpu.watts}
    rows = np.ones(len(runs.seq_len))
    return Demand(**{name: count * rows for name, count in counts.items()})


def _layer_counts(runs: Runs) -> dict[str, Numbers]:
    shape, stack, config = runs.shape, runs.stack, runs.config
    flop_s, byte_s = _flop_and_byte_s(runs)
    tokens, tp = runs.pass_tokens, config.tp
    forwards = 2 if config.checkpointing == "full" else 1
    # The backward pass has a product for the inputs' gradient, and one for the weights'.
    products = forwards + (1 if stack.lora_rank else 2)
    # PyTorch's selective checkpointing keeps the products, and repeats the rest.
    repeats_rest = config.checkpointing == "selective" and not runs.is_like_megatron
    ways = forwards + repeats_rest + 2

    # Under tensor parallelism each product has one side of the whole hidden width.
    matrices = shape.attention_matrices + shape.mlp_matrices * shape.active_experts
    widths = sum(shape.hidden + (sum(sides) - shape.hidden) / tp for sides in matrices)
    operand_bytes = 2 * tokens * widths + 2 * shape.layer_weights / tp
    # Each use of a quantised weight first writes it out in 16 bits.
    operand_bytes += (stack.base_bits / 8 + 2) * runs.quantised_layer_weights / tp
    flops = products * 2 * tokens * shape.active_layer_weights / tp
    if runs.merges_adapters:  # the merged weights are written out, and have a gradient
        operand_bytes += 6 * shape.experts * shape.mlp_weights / tp
        flops += 2 * tokens * shape.active_experts * shape.mlp_weights / tp
    gradient_bytes = 2 * runs.gradient_element_bytes * runs.trained_layer_weights / tp

    is_flash = stack.attention == "flash"
    if is_flash:
        attended = shape.attended(runs.seq_len, skips_masked=True)
        attention_ways = forwards + _FLASH_BACKWARD
    else:  # a mask saves nothing, and any checkpointing computes the scores again
        attended, attention_ways = runs.seq_len, 3 if config.checkpointing == "none" else 4
    scores = attention_ways * tokens * shape.heads / tp * attended

    residual_s = ways * tokens * shape.hidden / runs.residual_split * byte_s
    routed_copies = shape.active_experts if shape.experts > 1 else 0
    is_in_python = stack.kernels == "eager" and shape.norm != "layer"
    mlp_width = shape.ffn * shape.active_experts * (len(shape.mlp_matrices) - 1)
    adapted = runs.lora_matrices(shape.active_experts)
    mlps = _ROUTED_MLPS if runs.has_grouped_experts else shape.experts
    matmuls = len(shape.attention_matrices) + mlps * len(shape.mlp_matrices)

    # Attention and the MLP each all-reduce once a way. Sequence parallelism splits that in two,
    # and gathers each block's input again for its weights' gradient.
    activation_bytes, group = 2 * tokens * shape.hidden, Group(tp, 1)
    collectives = 2 * (forwards + 1)
    each_s = collective_s(runs, "all_reduce", activation_bytes, group)
    if stack.sequence_parallel:
        collectives = 2 * collectives + 2
        each_s = collective_s(runs, "all_gather", activation_bytes, group)
    return {
        "matmul_flops_s": flops * flop_s,
        "matmul_bytes_s": (products * operand_bytes + gradient_bytes) * byte_s,
        "matmuls": products * matmuls,
        "attention_flops_s": 4 * shape.head_dim * scores * flop_s,
        "flash_scores_s": scores * byte_s if is_flash else 0,
        "math_scores_s": 0 if is_flash else scores * byte_s,
        "residual_s": residual_s * (1 + routed_copies),
        "eager_residual_s": residual_s if is_in_python else 0,
        "mlp_s": ways * tokens * mlp_width / tp * byte_s,
        "lora_s": ways * tokens * sum(map(sum, adapted)) / tp * byte_s,
        "launches": ways * (matmuls + 2 * len(runs.lora_matrices(shape.experts))) / _PLAIN_MATMULS,
        "all_reduces": np.where(tp > 1, 0 if stack.sequence_parallel else collectives, 0),
        "gathers": np.where(tp > 1, collectives if stack.sequence_parallel else 0, 0),
        "tensor_network_s": collectives * each_s,
    }


def _head_counts(runs: Runs) -> dict[str, Numbers]:
    shape, stack, tp = runs.shape, runs.stack, runs.config.tp
    flop_s, byte_s = _flop_and_byte_s(runs)
    products, logits = 2 if stack.lora_rank else 3, runs.pass_tokens * shape.vocab
    operand_bytes = 2 * (logits + shape.embedding_weights) / tp
    # The embedding's gradient is dense, and is added to as the head's is.
    gradient_bytes = (
        0 if stack.lora_rank else 4 * runs.gradient_element_bytes * shape.embedding_weights
    )
    return {
        "head_flops_s": products * 2 * logits * shape.hidden / tp * flop_s,
        "head_bytes_s": (products * operand_bytes + gradient_bytes / tp) * byte_s,
        "logits_s": logits / runs.logits_split * byte_s,
    }


def _step_counts(runs: Runs) -> dict[str, Numbers]:
    shape, config = runs.shape, runs.config
    tp, replicas = config.tp, Group(config.replicas, config.tp)
    layers = np.ceil(shape.layers / config.pp)
    # A pipeline's first and last stages hold one each of the embedding and the head.
    tables = np.where((config.pp > 1) | shape.tied_embeddings, 1, 2)
    table_weights = tables * shape.embedding_weights / tp
    trained_tables = 0 * table_weights if runs.stack.lora_rank else table_weights
    trained = layers * runs.trained_layer_weights / tp + trained_tables

    def exchange_s(kind: CollectiveKind, layer_bytes: float, table_bytes: Numbers) -> Numbers:
        """A collective for each layer, and one for the tables."""
        layers_s = layers * collective_s(runs, kind, layer_bytes / tp, replicas)
        return layers_s + collective_s(runs, kind, table_bytes, replicas)

    element_bytes = runs.gradient_element_bytes
    gradients = element_bytes * runs.trained_layer_weights, element_bytes * trained_tables
    pass_s = step_s = after_s = 0 * trained
    if config.sharding == "none":
        step_s = exchange_s("all_reduce", *gradients)
    elif config.sharding == "zero1":
        step_s = exchange_s("reduce_scatter", *gradients)
        after_s = collective_s(runs, "all_gather", 2 * trained, replicas)
    else:
        gather_s = exchange_s("all_gather", runs.layer_weight_bytes, 2 * table_weights)
        once_s = gather_s + exchange_s("reduce_scatter", *gradients)
        # A pipeline keeps its weights gathered, and its gradients whole, until its last pass.
        pass_s = np.where(config.pp > 1, 0, once_s + (gather_s if config.sharding == "fsdp" else 0))
        step_s = np.where(config.pp > 1, once_s, 0)
    if (
        runs.stack.lora_rank
    ):  # peft makes each adapter a unit of FSDP, which defeats its prefetching
        pass_s, after_s = 0 * pass_s, after_s + config.accumulation * pass_s
    if shape.tied_embeddings:  # the first and last stages sum their gradients of the one table
        after_s = after_s + send_s(runs, element_bytes * trained_tables)

    updated = trained / (1 if config.sharding == "none" else config.replicas)
    return {
        "send_s": 2 * send_s(runs, 2 * runs.pass_tokens * shape.hidden / tp),
        "pass_network_s": pass_s,
        "step_network_s": step_s,
        "after_network_s": after_s,
        "optimizer_s": updated * element_bytes / 4 * _flop_and_byte_s(runs)[1],
    }


def _flop_and_byte_s(runs: Runs) -> tuple[float, float]:
    """The time of one FLOP at the GPU's peak, and of one byte at its memory's bandwidth."""
    return 1e-12 / runs.gpu.peak_tflops, 1e-9 / runs.gpu.memory_gb_per_s
