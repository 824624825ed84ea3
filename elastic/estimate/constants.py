"""The estimator's constants: one set, for every GPU and every stack.

`benchmarks/estimate_accuracy.py --fit` finds them from the public runs in docs/benchmarks.md.
"""

from typing import NamedTuple


class TimeConstants(NamedTuple):
    """What turns counts of FLOPs, bytes and launches into seconds."""

    matmul_loss: float = 0.0476
    """The share by which a large matrix product is slower than the GPU's peak, at full clock."""
    power_slowdown: float = 0.719
    """The slowdown for each peak TFLOPS a watt, since a GPU at its power limit lowers its clock."""
    matmul_bytes: float = 1.16
    """The time that a product adds for its operands, over that of moving them once."""
    matmul_fixed_s: float = 5.18e-6
    """What each product loses in filling and draining the GPU."""
    attention_slowdown: float = 2.32
    """The time of attention's FLOPs, over that of as many in a matrix product."""
    flash_score_bytes: float = 0.985
    """The softmax of one score in a fused attention, as bytes that would take as long to move."""
    math_score_bytes: float = 10.9
    """The bytes that are moved for one score that is held in memory, each way."""
    residual_bytes: float = 33.3
    """The bytes that norms, sums and rotations move for an element of a layer's input, each way."""
    eager_residual_bytes: float = 109
    """What an RMS norm and a rotation add to that when they are written in Python."""
    mlp_bytes: float = 6.96
    """The bytes that the activation moves for an element of the MLP's width, each way."""
    lora_bytes: float = 8.7
    """The bytes that an adapter moves for an element of its input and output, each way."""
    logit_bytes: float = 24.1
    """The bytes that the loss moves for one logit, both ways together."""
    optimizer_bytes: float = 53.8
    """The bytes that clipping and AdamW move for one weight in fp32."""
    layer_launch_s: float = 0.000733
    """The least time in which a host can launch a layer's kernels, each way."""
    all_reduce_launch_s: float = 4.82e-5
    """What each all-reduce within a layer adds to that."""
    gather_launch_s: float = 0.000165
    """Likewise for an all-gather or a reduce-scatter, which also makes a new tensor."""
    pass_fixed_s: float = 0.00188
    """What a pass takes beside its layers, as for its batch and its loss."""
    step_fixed_s: float = 0.00973
    tensor_network: float = 0.757
    """The time of tensor parallelism's collectives, over what the network model gives them."""
    data_network: float = 1.25
    """Likewise for the collectives of weights and gradients."""
    exposed_share: float = 0.314
    """The share of those that compute cannot hide, however long it is."""
    unbalanced_share: float = 0.374
    """How much of the head's time a pipeline's last stage bears beyond an even share."""
    straggler_exponent: float = 0.00931
    """A step waits for its slowest GPU, and so grows as this power of their count."""


class MemoryConstants(NamedTuple):
    """What cannot be counted from a run's description, since fused kernels differ in it."""

    split_logit_bytes: float = 16.3
    """The bytes held for each logit by a loss that is split over the vocabulary, as in Megatron."""
    fused_logit_bytes: float = 6.09
    """Likewise for a cross-entropy that is one kernel."""
    own_layer_activations: float = 1.37
    """What a stack like Megatron keeps for a layer, over the least that fused kernels need."""
    gathered_share: float = 0.518
    """How much of its gathered inputs a layer keeps under sequence parallelism."""
    balanced_share: float = 0.501
    """How much of the head's work a pipeline makes up for with layers on its other stages."""
    fused_backward_copies: float = 2.89
    """The 16-bit gradients that a fused layer holds at once, in units of its two widths."""
    workspace_bytes: float = 3.01e8
    """The workspaces of cuBLAS and of attention."""


class Constants(NamedTuple):
    """All of the constants, with the two factors that only a calibration changes."""

    time: TimeConstants = TimeConstants()
    memory: MemoryConstants = MemoryConstants()
    time_factor: float = 1.0
    memory_factor: float = 1.0
