"""A training run as the estimator sees it: a model, a way to train it, GPUs and their layout."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from elastic.profiles.gpu_types import GpuType
from elastic.profiles.measurements import LoraTargets
from elastic.profiles.parallel import Numbers, ParallelConfig

Attention: TypeAlias = Literal["flash", "math"]
Kernels: TypeAlias = Literal["eager", "fused"]
Precision: TypeAlias = Literal["bf16", "pure-bf16"]
Norm: TypeAlias = Literal["layer", "rms", "rms-fp32"]


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    """A transformer's sizes. Its layers are all alike."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    """The inner width of the MLP, or of one expert."""
    vocab: int
    gated_mlp: bool
    tied_embeddings: bool
    experts: int = 1
    active_experts: int = 1
    causal: bool = True
    sliding_window: int = 0
    """The tokens that a windowed layer attends to, or 0 if no layer has a window."""
    windowed_layers: int = 0
    # The rest matter only to what plain Transformers keeps for the backward pass.
    norm: Norm
    """`rms-fp32` is Gemma's, which applies its weight before it casts back."""
    norms: int = 2
    qk_norm: bool = False
    activation_tensors: int = 1
    """The tensors that the activation function keeps. One that is written in Python has several."""
    dropouts: int = 0
    """The dropouts on a layer's residual branches."""
    capped_logits: bool = False
    """Whether the logits pass through a tanh, as in Gemma 2."""

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        """The width of the keys, and also of the values."""
        return self.kv_heads * self.head_dim

    @property
    def attention_matrices(self) -> list[tuple[int, int]]:
        """The inputs and outputs of the query, key, value and output projections."""
        query, kv = (self.hidden, self.query_width), (self.hidden, self.kv_width)
        return [query, kv, kv, (self.query_width, self.hidden)]

    @property
    def mlp_matrices(self) -> list[tuple[int, int]]:
        """The inputs and outputs of each matrix of the MLP, or of one expert."""
        widening = [(self.hidden, self.ffn)] * (2 if self.gated_mlp else 1)
        return [*widening, (self.ffn, self.hidden)]

    @property
    def attention_weights(self) -> int:
        return sum(inputs * outputs for inputs, outputs in self.attention_matrices)

    @property
    def mlp_weights(self) -> int:
        """The weights of the MLP, or of one expert."""
        return sum(inputs * outputs for inputs, outputs in self.mlp_matrices)

    @property
    def layer_weights(self) -> int:
        """The weights of a layer's matrices. Biases and norms are too few to matter here."""
        return self.attention_weights + self.experts * self.mlp_weights

    @property
    def active_layer_weights(self) -> int:
        """Those that one token passes through."""
        return self.attention_weights + self.active_experts * self.mlp_weights

    @property
    def embedding_weights(self) -> int:
        """The weights of the embedding, and also of the head."""
        return self.vocab * self.hidden

    def attended(self, seq_len: Numbers, *, skips_masked: bool) -> Numbers:
        """The keys that each query meets, as a mean over the layers and the positions."""
        span = np.minimum(seq_len, self.sliding_window or seq_len)
        windowed, whole = span, seq_len
        if self.causal and skips_masked:
            windowed, whole = span * (1 - span / seq_len / 2), seq_len / 2
        return whole + (windowed - whole) * self.windowed_layers / self.layers


@dataclass(frozen=True, kw_only=True)
class Stack:
    """How the training software computes, and which weights it trains."""

    kernels: Kernels = "eager"
    """`eager` as in plain Transformers, or `fused` as in Megatron."""
    attention: Attention = "flash"
    """`math` holds every score in memory."""
    fused_loss: bool = False
    """Whether the logits are never held whole."""
    fused_optimizer: bool = False
    """Whether AdamW steps in place. PyTorch's default form makes one more copy of the weights."""
    grouped_experts: bool = False
    """Whether a layer's experts are one tensor and one product, as from Transformers 5 on."""
    sequence_parallel: bool = False
    """Whether tensor parallelism also divides the norms and the residual stream."""
    precision: Precision = "bf16"
    """`bf16` has fp32 master weights, and `pure-bf16` has none."""
    lora_rank: int = 0
    lora_targets: LoraTargets = "attention"
    base_bits: int = 16
    """The bits of each frozen weight under LoRA: 4 for QLoRA."""


@dataclass(frozen=True)
class Runs:
    """Runs of one model on one type of GPU. The counts in `config`, and `seq_len`, are arrays."""

    shape: ModelShape
    stack: Stack
    gpu: GpuType
    config: ParallelConfig
    seq_len: Numbers

    def take(self, rows: Any) -> Self:
        """Some of the runs, chosen by a mask or by indices."""
        return replace(self, config=self.config.take(rows), seq_len=self.seq_len[rows])

    @property
    def pass_tokens(self) -> Numbers:
        """The tokens of one replica's pass."""
        return self.config.local_batch * self.seq_len

    @property
    def residual_split(self) -> Numbers:
        """The GPUs among which the residual stream of a pass is divided."""
        return self.config.tp if self.stack.sequence_parallel else 1

    @property
    def logits_split(self) -> Numbers:
        """The GPUs among which the logits are divided. Plain Transformers gathers them."""
        is_split = self.stack.kernels == "fused" or self.stack.sequence_parallel
        return self.config.tp if is_split else 1

    def lora_matrices(self, experts: int) -> list[tuple[int, int]]:
        """The matrices that have an adapter, in a layer's attention and in so many experts."""
        shape, stack = self.shape, self.stack
        if not stack.lora_rank:
            return []
        if self.merges_adapters or stack.lora_targets == "attention":
            return shape.attention_matrices
        return shape.attention_matrices + shape.mlp_matrices * experts

    @property
    def has_grouped_experts(self) -> bool:
        return self.stack.grouped_experts and self.shape.experts > 1

    @property
    def merges_adapters(self) -> bool:
        """Whether each pass adds the experts' adapters to a copy of their weights, as peft does."""
        stack = self.stack
        return self.has_grouped_experts and stack.lora_rank > 0 and stack.lora_targets == "all"

    @property
    def trained_layer_weights(self) -> int:
        """The weights of a layer that have gradients."""
        shape = self.shape
        if not self.stack.lora_rank:
            return shape.layer_weights
        widths = sum(map(sum, self.lora_matrices(shape.experts)))
        if self.merges_adapters:  # the gate and the up projection share one of twice the rank
            widths += shape.experts * (3 * shape.hidden + 5 * shape.ffn)
        return self.stack.lora_rank * widths

    @property
    def layer_weight_bytes(self) -> float:
        """A layer's weights as they are computed with and gathered: in 16 bits, or quantised."""
        plain_weights = self.shape.layer_weights - self.quantised_layer_weights
        quantised_bytes = self.stack.base_bits / 8 + 4 / 64  # with a scale for each 64
        return 2.0 * plain_weights + quantised_bytes * self.quantised_layer_weights

    @property
    def quantised_layer_weights(self) -> int:
        """The weights of a layer that have fewer than 16 bits. Grouped experts never do."""
        if self.stack.base_bits == 16:
            return 0
        return (
            self.shape.attention_weights if self.has_grouped_experts else self.shape.layer_weights
        )

    @property
    def gradient_element_bytes(self) -> int:
        """The size of one gradient, as it is accumulated and exchanged."""
        return 2 if self.stack.precision == "pure-bf16" and not self.stack.lora_rank else 4

    @property
    def is_like_megatron(self) -> bool:
        """Whether it is a fused stack with layers and a loss of its own, and not one over FSDP."""
        return self.stack.kernels == "fused" and self.has_master_copy

    @property
    def has_master_copy(self) -> bool:
        """Whether 16-bit weights stand beside an optimizer's own fp32 copy."""
        stack, sharding = self.stack, self.config.sharding
        is_apart = sharding == "zero1" or (sharding == "none" and stack.kernels == "fused")
        return is_apart and stack.precision == "bf16" and not stack.lora_rank

    @property
    def is_autocast(self) -> bool:
        """Whether the model itself is in fp32, and each matrix product casts its operands."""
        stack = self.stack
        is_mixed = stack.precision == "bf16" and not stack.lora_rank
        return is_mixed and stack.kernels == "eager" and self.config.sharding == "none"

    def model_flops(self) -> Numbers:
        """The model FLOPs of a step, for MFU. Causal attention counts in full, as in PaLM."""
        shape, tokens = self.shape, self.config.global_batch * self.seq_len
        weights = shape.layers * shape.active_layer_weights + shape.embedding_weights
        attended = shape.attended(self.seq_len, skips_masked=False)
        flops = (4 if self.stack.lora_rank else 6) * weights
        if self.stack.lora_rank:
            flops += 6 * shape.layers * self.trained_layer_weights
        return tokens * (flops + 12 * shape.layers * shape.query_width * attended)
