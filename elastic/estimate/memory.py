"""A GPU's peak memory, by following what is alive at each moment of a step that could be the peak.

The moments are the loss, the first layer of the backward pass, its last layer, and the optimizer.
In a pipeline, the first and the last stage are both followed.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from elastic.estimate.constants import Constants
from elastic.estimate.runs import Runs
from elastic.profiles.gpu_types import GpuType
from elastic.profiles.parallel import Numbers

_CONTEXT_BYTES = 1.5e9  # CUDA's own context, and NCCL's buffers
_FRAGMENTATION = 1.08  # what PyTorch's allocator reserves, over what it has handed out
# Transformers' loss holds the log-probabilities, their gradient and the logits' gradient, in fp32.
_EAGER_LOGIT_COPIES = 3
_EAGER_BACKWARD_COPIES = 2


class MemoryParts(NamedTuple):
    """The bytes that a GPU holds at one moment."""

    weights: Numbers
    """With any copies that are cast or gathered."""
    gradients: Numbers
    optimizer: Numbers
    """Its state, its fp32 copy of the weights if it has one, and its temporaries."""
    activations: Numbers
    logits: Numbers
    workspace: Numbers

    @property
    def total_bytes(self) -> Numbers:
        return sum(self)


def usable_bytes(gpu: GpuType) -> float:
    """The most that a run's tensors may take on this GPU, with room left for the allocator."""
    return (gpu.memory_gib * 2**30 - _CONTEXT_BYTES) / _FRAGMENTATION


def peak_memory(runs: Runs, constants: Constants) -> MemoryParts:
    """What the fullest GPU of each run holds, at its fullest moment."""
    rows = np.ones(len(runs.seq_len))
    moments = np.array(
        [
            [part * rows for part in moment]
            for is_last in (False, True)
            for moment in _moments(runs, constants, is_last_stage=is_last)
        ]
    )
    fullest = moments.sum(axis=1).argmax(axis=0)
    parts = moments[fullest, :, np.arange(len(rows))].T
    return MemoryParts(*constants.memory_factor * parts)


class _State(NamedTuple):
    """The bytes of a stage's weights, gradients and optimizer on one GPU."""

    weights: Numbers
    copies: Numbers
    """Weights that are cast or gathered for the passes, and are gone by the optimizer's step."""
    gradients: Numbers
    kept_gradients: Numbers
    """Those that exist before a pass begins, in buffers or from the passes before."""
    transient_gradients: Numbers
    """Those that exist for a moment, before they are added to others or scattered."""
    optimizer: Numbers
    optimizer_temporary: Numbers


def _moments(runs: Runs, constants: Constants, *, is_last_stage: bool) -> Iterator[MemoryParts]:
    shape, stack, config = runs.shape, runs.stack, runs.config
    layers = np.floor(shape.layers / config.pp)
    if not is_last_stage:  # which may take over some layers, to make up for the last stage's head
        head_layers = shape.embedding_weights / shape.active_layer_weights
        moved = np.where(config.pp > 1, constants.memory.balanced_share * head_layers, 0)
        layers = np.maximum(np.ceil(shape.layers / config.pp), (shape.layers + moved) / config.pp)
    state = _state(runs, layers)
    # Under 1F1B, the first stage has a pass in flight for each stage.
    in_flight = 1 if is_last_stage else np.minimum(config.pp, config.accumulation)
    whole, kept = _layer_activations(runs, constants)
    saved, recomputed = in_flight * layers * kept, whole - kept
    if config.checkpointing == "full":  # the input is in both
        recomputed = whole
    is_fused, tokens = stack.kernels == "fused", runs.pass_tokens
    copies = constants.memory.fused_backward_copies if is_fused else _EAGER_BACKWARD_COPIES
    widths = shape.ffn / config.tp + shape.hidden / runs.residual_split
    working = recomputed + copies * 2 * tokens * widths + _score_gradients(runs)
    if runs.merges_adapters:  # the merged weights' gradient
        working = working + 2 * shape.experts * shape.mlp_weights / config.tp
    logits = _logits(runs, constants) * (is_last_stage | (config.pp == 1))
    # FSDP1 holds each frozen layer's input, and its gradient, until the backward pass ends.
    is_held = stack.lora_rank and config.sharding == "fsdp"
    held = 2 * layers * _input_bytes(runs) if is_held else saved - (layers - 1) * kept

    def moment(gradients: Numbers, activations: Numbers, logits: Numbers = 0) -> MemoryParts:
        weights, workspace = state.weights + state.copies, constants.memory.workspace_bytes
        return MemoryParts(weights, gradients, state.optimizer, activations, logits, workspace)

    yield moment(state.kept_gradients, saved + _norm_bytes(runs) * tokens, logits)
    yield moment(state.kept_gradients + state.transient_gradients, saved + working)
    last_layer = moment(state.gradients + state.transient_gradients, held + working)
    yield last_layer._replace(weights=state.weights) if runs.is_autocast else last_layer
    optimizer = state.optimizer + state.optimizer_temporary
    yield moment(state.gradients, 0)._replace(weights=state.weights, optimizer=optimizer)


def _state(runs: Runs, layers: Numbers) -> _State:
    shape, stack, config = runs.shape, runs.stack, runs.config
    sharding, tp, replicas = config.sharding, config.tp, config.replicas
    table = shape.embedding_weights / tp
    tables = table * np.where((config.pp > 1) | shape.tied_embeddings, 1, 2)
    layer_bytes, element_bytes = runs.layer_weight_bytes / tp, runs.gradient_element_bytes
    compute_bytes = layers * layer_bytes + 2 * tables
    trained_layer = runs.trained_layer_weights / tp
    trained = layers * trained_layer + (0 if stack.lora_rank else tables)
    trained_bytes = element_bytes * trained
    largest_unit = trained_layer if stack.lora_rank else np.maximum(trained_layer, table)
    shards = 1 if sharding == "none" else replicas

    if runs.has_master_copy:  # its gradients are added in place, and its Adam is fused
        return _State(compute_bytes, 0, trained_bytes, trained_bytes, 0, 12 * trained / shards, 0)

    weights = trained_bytes + (compute_bytes if stack.lora_rank else 0)
    gradients, copies = trained_bytes, 0.0
    kept = np.where(config.accumulation > 1, gradients, 0)
    transient = element_bytes * largest_unit
    if sharding in ("none", "zero1"):
        if runs.is_autocast:  # autocast keeps each cast weight until the forward pass ends
            copies = layers * layer_bytes + 2 * table
        if stack.kernels == "eager":  # DDP's buckets are a second copy
            buckets = np.where(replicas > 1, gradients, 0)
            gradients, kept = gradients + buckets, kept + buckets
    else:
        # FSDP gathers the tables, the layer at work and the next. Other kinds gather everything.
        is_whole = (config.pp > 1) | (sharding == "zero2")
        copies = np.where(is_whole, compute_bytes, 2 * tables + 2 * layer_bytes)
        weights = weights / replicas
        gradients = np.where(config.pp > 1, gradients, gradients / replicas)
        kept = np.where(config.accumulation > 1, gradients, 0)
        transient = (2 + element_bytes) * largest_unit
    moment_bytes = trained_bytes / shards
    temporary = 0 if stack.fused_optimizer else moment_bytes
    return _State(weights, copies, gradients, kept, transient, 2 * moment_bytes, temporary)


def _layer_activations(runs: Runs, constants: Constants) -> tuple[Numbers, Numbers]:
    """The bytes that a layer needs for its backward pass, and those that it keeps until then."""
    shape, stack, config = runs.shape, runs.stack, runs.config
    is_eager, is_frozen = stack.kernels == "eager", bool(stack.lora_rank)
    query, kv = shape.query_width, shape.kv_width
    widening = len(shape.mlp_matrices) - 1

    # For each token. A matrix keeps its input only for its own gradient.
    inputs = 0 if is_frozen else 2 * shape.hidden * (3 + widening if runs.is_autocast else 2)
    residual = shape.norms * _norm_bytes(runs) + inputs + shape.dropouts * shape.hidden
    attention = 2 * (2 * query + 2 * kv)
    if shape.qk_norm:
        attention += _norm_bytes(runs) // shape.hidden * (query + kv)
    # The activation's own tensors, the other factor and its result if it is gated, and the output.
    mlp_tensors = (shape.activation_tensors if is_eager else 1) + (not is_frozen)
    if shape.gated_mlp:
        mlp_tensors += 2 if is_eager else 1
    mlp = 2 * shape.ffn * mlp_tensors * shape.active_experts
    if shape.experts > 1:  # each expert has its own copies of its inputs and its outputs
        widened = 2 if runs.is_autocast else 1  # autocast does not reach a grouped product
        residual += widened * (4 if is_frozen else 6) * shape.hidden * shape.active_experts
        mlp *= widened
    # Each adapter keeps a copy of its input, which peft casts to fp32 unless autocast is on.
    adapted = sum(width for width, _ in runs.lora_matrices(shape.active_experts))
    adapters = (2 if stack.precision == "bf16" else 4) * adapted
    scores = 0.0
    if stack.attention == "math":
        scores = (6 if is_eager else 5) * shape.heads * runs.seq_len

    tokens, tp = runs.pass_tokens, config.tp
    without_scores = tokens * (residual / runs.residual_split + (attention + mlp + adapters) / tp)
    if stack.sequence_parallel:  # some stacks keep the gathered inputs, and some gather them again
        without_scores += constants.memory.gathered_share * tokens * inputs * (1 - 1 / tp)
    if runs.is_like_megatron:
        without_scores *= constants.memory.own_layer_activations
    whole = without_scores + tokens * scores / tp
    if runs.merges_adapters:
        whole = whole + 2 * shape.experts * shape.mlp_weights / tp
    if config.checkpointing == "none":
        return whole, whole
    if config.checkpointing == "full":
        return whole, _input_bytes(runs)
    if runs.is_like_megatron:  # its selective checkpointing drops the scores alone
        return whole, without_scores
    split = query + 2 * kv + widening * shape.ffn * shape.active_experts
    products = 2 * tokens * (split / tp + 2 * shape.hidden / runs.residual_split)
    return whole, np.minimum(whole, _input_bytes(runs) + products)


def _input_bytes(runs: Runs) -> Numbers:
    """The size of a layer's input."""
    element_bytes = 4 if runs.is_autocast else 2
    return element_bytes * runs.pass_tokens * runs.shape.hidden / runs.residual_split


def _norm_bytes(runs: Runs) -> int:
    """What a norm keeps for each token."""
    shape, element_bytes = runs.shape, 4 if runs.is_autocast else 2
    if runs.stack.kernels == "fused" or shape.norm == "layer":
        return element_bytes * shape.hidden
    # In Python it keeps its input in fp32, and the normalised values for its weight's gradient.
    normalised_bytes = 4 if shape.norm == "rms-fp32" else element_bytes
    return (4 + (0 if runs.stack.lora_rank else normalised_bytes)) * shape.hidden


def _score_gradients(runs: Runs) -> Numbers:
    """The gradients of a layer's attention scores, if those are held in memory."""
    if runs.stack.attention == "flash":
        return 0
    element_bytes = 6 if runs.stack.kernels == "eager" else 2
    return element_bytes * runs.pass_tokens * runs.shape.heads * runs.seq_len / runs.config.tp


def _logits(runs: Runs, constants: Constants) -> Numbers:
    stack = runs.stack
    if stack.fused_loss:
        return 0
    each_bytes = constants.memory.fused_logit_bytes
    if runs.is_like_megatron:
        each_bytes = constants.memory.split_logit_bytes
    if stack.kernels == "eager":  # only a decoder's loss casts to fp32 by itself
        is_in_fp32 = runs.shape.causal or stack.precision == "bf16"
        each_bytes = _EAGER_LOGIT_COPIES * (4 if is_in_fp32 else 2)
        each_bytes += 2 if runs.shape.capped_logits else 0
    return each_bytes * runs.pass_tokens * runs.shape.vocab / runs.logits_split
