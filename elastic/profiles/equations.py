"""The equations of step time. docs/scaling-model.md explains them.

Coefficients and inputs broadcast, so one call evaluates many points under many coefficients.
"""

from typing import Any, NamedTuple

import numpy as np

from elastic.common.tables import Floats

_FLOOR_SHARPNESS = 6.0


class Layout(NamedTuple):
    """Configurations, as equal-length arrays."""

    gpus: Floats
    nodes: Floats
    local_batch: Floats

    @property
    def per_node(self) -> Floats:
        return self.gpus / self.nodes

    def take(self, rows: Any) -> "Layout":
        return Layout(self.gpus[rows], self.nodes[rows], self.local_batch[rows])


class Coefficients(NamedTuple):
    # Compute
    launch_s: Any
    """The floor, where the host cannot launch kernels as fast as they run."""
    fixed_s: Any
    batch_s: Any
    """What grows with the batch, at the reference batch."""
    batch_exponent: Any
    crowding_exponent: Any
    """GPUs of one node share cores, cooling and PCIe."""
    straggler_exponent: Any
    # All-reduce inside a node
    node_ring_s: Any
    node_tree_s: Any
    node_hop_s: Any
    # All-reduce across nodes
    flat_ring_s: Any
    leader_ring_s: Any
    sharing_exponent: Any
    """Above 0 where a node's GPUs share one network card, below where each brings its own."""
    tree_s: Any
    gpu_hop_s: Any
    leader_hop_s: Any
    two_node_log_factor: Any
    """Two nodes are a special case to NCCL, and often off the curve of three and more."""
    # Overlap
    gamma: Any
    backward_share: Any
    hideable_share: Any


def p_norm(a: Floats, b: Floats, p: Any) -> Floats:
    """(a^p + b^p)^(1/p): the sum at p = 1, and the maximum as p grows."""
    high, low = np.maximum(a, b), np.minimum(a, b)
    norm: Floats = high * (1 + (low / high) ** p) ** (1 / p)
    return norm


def ring_factor(members: Floats) -> Floats:
    """The bytes that each member of a ring all-reduce sends, as a multiple of the message."""
    return 2 * (members - 1) / members


def compute_s(c: Coefficients, at: Layout, reference_batch: float) -> Floats:
    busy_s = c.fixed_s + c.batch_s * (at.local_batch / reference_batch) ** c.batch_exponent
    slowdown: Floats = at.per_node**c.crowding_exponent * at.nodes**c.straggler_exponent
    return p_norm(c.launch_s, busy_s, _FLOOR_SHARPNESS) * slowdown


def network_s(c: Coefficients, at: Layout) -> Floats:
    gpus, nodes, per_node = at.gpus, at.nodes, at.per_node
    inside = (
        c.node_ring_s * ring_factor(per_node)
        + c.node_tree_s * np.log2(per_node)
        + c.node_hop_s * (per_node - 1)
    )
    across = across_s(c, gpus, nodes, per_node)
    total: Floats = inside + np.exp(c.two_node_log_factor * (nodes == 2)) * across
    return total


def across_s(c: Coefficients, gpus: Floats, nodes: Floats, per_node: Floats) -> Floats:
    transfer = c.flat_ring_s * ring_factor(gpus) + c.leader_ring_s * ring_factor(nodes)
    latency = c.tree_s * np.log2(gpus) + c.gpu_hop_s * (gpus - 1) + c.leader_hop_s * (nodes - 1)
    time_s: Floats = (nodes > 1) * (transfer * per_node**c.sharing_exponent + latency)
    return time_s


def step_s(c: Coefficients, compute: Floats, network: Floats) -> Floats:
    return overlapped_s(compute, network, c.gamma, c.backward_share, c.hideable_share)


def overlapped_s(
    compute: Floats, network: Floats, gamma: Any, backward_share: Any, hideable_share: Any
) -> Floats:
    """Only the backward pass can hide communication, and never the last bucket of it.

    With both shares at 1 this is Pollux's overlap; with gamma at 1 it is the additive model.
    """
    backward, hideable = backward_share * compute, hideable_share * network
    total: Floats = compute - backward + network - hideable + p_norm(backward, hideable, gamma)
    return total


def to_coefficients(free: Floats) -> Coefficients:
    """From the unconstrained values that a fit moves, one coefficient along the first axis."""

    def bounded(name: str, value: Floats) -> Any:
        if name.endswith("_s"):
            return np.exp(value)
        if name.endswith("_share"):
            return 1 / (1 + np.exp(-value))
        return 1 + np.exp(value) if name == "gamma" else value

    return Coefficients(*map(bounded, Coefficients._fields, free))


def to_free(c: Coefficients) -> Floats:
    def unbounded(name: str, value: float) -> float:
        if name.endswith("_s"):
            return float(np.log(value))
        if name.endswith("_share"):
            return float(np.log(value) - np.log1p(-value))
        return float(np.log(value - 1)) if name == "gamma" else value

    return np.array(list(map(unbounded, Coefficients._fields, c)))
