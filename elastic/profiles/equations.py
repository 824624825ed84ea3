"""The equations of step time. docs/scaling-model.md explains them.

Coefficients and inputs broadcast, so one call evaluates many points under many coefficients.
"""

from typing import NamedTuple

import numpy as np

from elastic.common.tables import Floats
from elastic.profiles.parallel import Numbers, ParallelConfig

_LAUNCH_FLOOR_SHARPNESS = 6.0


class Coefficients(NamedTuple):
    """What a fit estimates. Names that end in `_s` are positive, and in `_share` from 0 to 1."""

    # Compute
    launch_s: Numbers
    """The least compute time, where the host cannot launch kernels as fast as they run."""
    fixed_s: Numbers
    batch_s: Numbers
    """The compute time that grows with the batch, at the reference batch."""
    batch_exponent: Numbers
    crowding_exponent: Numbers
    """How compute slows as the GPUs of one node share its cores, cooling and PCIe."""
    straggler_exponent: Numbers
    """How compute slows as a step waits for the slowest of more nodes."""
    # All-reduce inside a node
    node_ring_s: Numbers
    node_tree_s: Numbers
    node_hop_s: Numbers
    # All-reduce across nodes
    flat_ring_s: Numbers
    leader_ring_s: Numbers
    sharing_exponent: Numbers
    """Above 0 where a node's GPUs share one network card, below where each brings its own."""
    tree_s: Numbers
    gpu_hop_s: Numbers
    leader_hop_s: Numbers
    two_node_log_factor: Numbers
    """Two nodes are a special case to NCCL, and often off the curve of three and more."""
    # Overlap
    gamma: Numbers
    """The sharpness of the overlap, from 1 for none up to infinity for a perfect one."""
    backward_share: Numbers
    """The backward pass's share of compute."""
    hideable_share: Numbers
    """The share of the all-reduce that can run during the backward pass."""


def p_norm(a: Floats, b: Floats, p: Numbers) -> Numbers:
    """(a^p + b^p)^(1/p): the sum at p = 1, and the maximum as p grows."""
    high, low = np.maximum(a, b), np.minimum(a, b)
    return high * (1 + (low / high) ** p) ** (1 / p)


def ring_factor(members: Numbers) -> Numbers:
    """The bytes that each member of a ring all-reduce sends, as a multiple of the message."""
    return 2 * (members - 1) / members


def compute_s(c: Coefficients, config: ParallelConfig, reference_batch: float) -> Numbers:
    """The time of a step without its communication."""
    relative_batch = config.batch_per_gpu / reference_batch
    busy_s = c.fixed_s + c.batch_s * relative_batch**c.batch_exponent
    slowdown = config.gpus_per_node**c.crowding_exponent * config.nodes**c.straggler_exponent
    return p_norm(c.launch_s, busy_s, _LAUNCH_FLOOR_SHARPNESS) * slowdown


def network_s(c: Coefficients, config: ParallelConfig) -> Numbers:
    """The whole time of the all-reduce, inside nodes and across them, before any overlap."""
    config = config.as_replicas
    per_node = config.gpus_per_node
    inside_s = (
        c.node_ring_s * ring_factor(per_node)
        + c.node_tree_s * np.log2(per_node)
        + c.node_hop_s * (per_node - 1)
    )
    two_node_factor = np.exp(c.two_node_log_factor * (config.nodes == 2))
    return inside_s + two_node_factor * across_nodes_s(c, config.gpus, config.nodes, per_node)


def across_nodes_s(c: Coefficients, gpus: Floats, nodes: Floats, per_node: Floats) -> Numbers:
    """The part of the all-reduce that is spent between nodes. It is 0 on one node."""
    transfer_s = c.flat_ring_s * ring_factor(gpus) + c.leader_ring_s * ring_factor(nodes)
    latency_s = c.tree_s * np.log2(gpus) + c.gpu_hop_s * (gpus - 1) + c.leader_hop_s * (nodes - 1)
    return (nodes > 1) * (transfer_s * per_node**c.sharing_exponent + latency_s)


def overlapped_s(
    compute_s: Floats,
    network_s: Floats,
    gamma: Numbers = 2.35,
    backward_share: Numbers = 0.73,
    hideable_share: Numbers = 0.73,
) -> Numbers:
    """The time of a step in which the backward pass hides some of the communication.

    With both shares at 1 this is Pollux's overlap; with gamma at 1 it is the additive model. The
    defaults are the middle of the fit's priors, for a step whose overlap was not measured.
    """
    backward_s, hideable_s = backward_share * compute_s, hideable_share * network_s
    return compute_s - backward_s + network_s - hideable_s + p_norm(backward_s, hideable_s, gamma)


def step_s(c: Coefficients, compute_s: Floats, network_s: Floats) -> Numbers:
    """The time of a step, with the overlap that was fitted."""
    return overlapped_s(compute_s, network_s, c.gamma, c.backward_share, c.hideable_share)


def constrain(unconstrained: Floats) -> Coefficients:
    """Map the values that a fit moves freely, along the first axis, into their proper ranges."""
    return Coefficients(*map(_constrained, Coefficients._fields, unconstrained))


def unconstrain(c: Coefficients) -> Floats:
    """Map coefficients to the values that a fit moves freely. It is the inverse of `constrain`."""
    return np.array(list(map(_unconstrained, Coefficients._fields, c)))


def _constrained(name: str, value: Floats) -> Numbers:
    if name.endswith("_s"):
        return np.exp(value)
    if name.endswith("_share"):
        return 1 / (1 + np.exp(-value))
    return 1 + np.exp(value) if name == "gamma" else value


def _unconstrained(name: str, value: float) -> float:
    if name.endswith("_s"):
        return float(np.log(value))
    if name.endswith("_share"):
        return float(np.log(value) - np.log1p(-value))
    return float(np.log(value - 1)) if name == "gamma" else value
