"""From a run's counts to the time of its step. docs/estimate.md gives these equations."""

from typing import NamedTuple

import numpy as np

from elastic.estimate.constants import Constants
from elastic.estimate.demand import Demand
from elastic.profiles.equations import overlapped_s, p_norm
from elastic.profiles.parallel import Numbers

_LAUNCH_SHARPNESS, _OVERLAP_SHARPNESS = 6.0, 4.0
_BACKWARD_SHARE = 2 / 3


class StepParts(NamedTuple):
    """Where the seconds of a step go. They add up to it."""

    matrix_products: Numbers
    attention: Numbers
    element_wise: Numbers
    """Norms, activations, adapters and the loss."""
    launching: Numbers
    """The GPU's waits for its host to launch kernels."""
    tensor_parallelism: Numbers
    pipeline: Numbers
    """The bubble, the waits for the slowest stage, and the sends between stages."""
    data_parallelism: Numbers
    """The part of the collectives of weights and gradients that compute does not hide."""
    optimizer: Numbers
    stragglers: Numbers

    @property
    def total_s(self) -> Numbers:
        return sum(self)


def step_parts(demand: Demand, constants: Constants) -> StepParts:
    """The time of each run's step, in its parts."""
    d, c = demand, constants.time
    flops_slowdown = np.hypot(1 + c.matmul_loss, c.power_slowdown * d.tflops_per_watt)

    # One layer, and then the head, in one pass.
    products_s = flops_slowdown * d.matmul_flops_s + c.matmul_bytes * d.matmul_bytes_s
    products_s = products_s + c.matmul_fixed_s * d.matmuls
    attention_s = flops_slowdown * c.attention_slowdown * d.attention_flops_s
    attention_s += c.flash_score_bytes * d.flash_scores_s + c.math_score_bytes * d.math_scores_s
    element_wise_s = c.residual_bytes * d.residual_s + c.eager_residual_bytes * d.eager_residual_s
    element_wise_s += c.mlp_bytes * d.mlp_s + c.lora_bytes * d.lora_s
    tensor_s = c.tensor_network * d.tensor_network_s
    busy_s = products_s + attention_s + element_wise_s + tensor_s
    launch_s = c.layer_launch_s * d.launches + c.all_reduce_launch_s * d.all_reduces
    launch_s += c.gather_launch_s * d.gathers
    layer_s = p_norm(busy_s, launch_s, _LAUNCH_SHARPNESS)
    head_products_s = flops_slowdown * d.head_flops_s + c.matmul_bytes * d.head_bytes_s
    loss_s = c.logit_bytes * d.logits_s
    head_s = head_products_s + loss_s

    # The first pass goes through every stage. Each other follows it at the slowest stage's pace.
    overhead_s = c.pass_fixed_s + d.send_s
    mean_stage_s = (d.layers * layer_s + head_s) / d.stages
    balanced_s = np.maximum(mean_stage_s, head_s)
    by_layers_s = np.maximum(
        np.ceil(d.layers / d.stages) * layer_s, np.floor(d.layers / d.stages) * layer_s + head_s
    )
    slowest_s = balanced_s + c.unbalanced_share * (by_layers_s - balanced_s) + overhead_s
    passes_s = d.stages * (mean_stage_s + overhead_s) + (d.passes - 1) * slowest_s

    def exposed_s(network_s: Numbers, hiding_share: float) -> Numbers:
        shares = hiding_share, 1 - c.exposed_share
        return (
            overlapped_s(slowest_s, c.data_network * network_s, _OVERLAP_SHARPNESS, *shares)
            - slowest_s
        )

    data_s = d.passes * exposed_s(d.pass_network_s, 1.0) + exposed_s(
        d.step_network_s, _BACKWARD_SHARE
    )
    data_s += c.data_network * d.after_network_s
    optimizer_s = c.optimizer_bytes * d.optimizer_s + c.step_fixed_s

    layer_passes, head_passes = d.passes * d.layers / d.stages, d.passes / d.stages
    parts = StepParts(
        matrix_products=layer_passes * products_s + head_passes * head_products_s,
        attention=layer_passes * attention_s,
        element_wise=layer_passes * element_wise_s + head_passes * loss_s,
        launching=layer_passes * (layer_s - busy_s) + d.passes * c.pass_fixed_s,
        tensor_parallelism=layer_passes * tensor_s,
        pipeline=np.maximum(passes_s - d.passes * (mean_stage_s + c.pass_fixed_s), 0),
        data_parallelism=np.maximum(data_s, 0),
        optimizer=optimizer_s,
        stragglers=(passes_s + data_s + optimizer_s) * (d.gpus**c.straggler_exponent - 1),
    )
    return StepParts(*(constants.time_factor * part for part in parts))
