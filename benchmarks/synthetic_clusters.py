"""Made-up step-time tables for nodes of 8 GPUs, in forms that none of the fitted models has."""

import numpy as np

from elastic.profiles import Point

LAYOUTS = [(g, 1) for g in (1, 2, 3, 4, 6, 8)] + [
    (nodes * g, nodes) for nodes in (2, 3, 4, 6, 8, 12, 16) for g in (1, 2, 4, 8)
]


def ring(members):
    """How many times its gradient each member sends in a ring all-reduce."""
    return 2 * (members - 1) / members


def synthetic_table(seed):
    """The measured points of one made-up model and cluster.

    It has PCIe or NVLink inside a node, Ethernet or InfiniBand between, and 1.5 to 5% noise.
    """
    random = np.random.default_rng(seed)

    def log_uniform(low, high):
        return np.exp(random.uniform(np.log(low), np.log(high)))

    full_s = log_uniform(0.05, 1)
    fixed_s, floor_s = full_s * log_uniform(0.01, 0.1), full_s * log_uniform(0.02, 0.25)
    gradient_gb, hop_s = full_s * log_uniform(0.1, 3), log_uniform(2e-5, 4e-4)
    inside_s = gradient_gb / random.choice([12, 150, 300])
    across_s = gradient_gb / random.choice([1.2, 3, 12, 40])
    noise, backward, stragglers = random.uniform([0.015, 0.4, 0], [0.05, 0.7, 0.015])

    def network_s(gpus, nodes):
        per_node = gpus / nodes
        if nodes == 1:
            return ring(gpus) * inside_s + 0.2 * hop_s * (gpus - 1)
        return [
            ring(gpus) * across_s + 2 * hop_s * (gpus - 1),  # one flat ring
            ring(per_node) * inside_s + ring(nodes) * across_s + 8 * hop_s * np.log2(gpus),
            ring(gpus) * across_s / per_node**0.8 * (1 + 0.1 * np.log2(nodes)),  # a card a GPU
            ring(nodes) * across_s * (1 + 0.1 * per_node) * (1.4 if nodes > 4 else 1),  # racks
        ][seed % 4]

    points = []
    for gpus, nodes in LAYOUTS:
        for batch in 4 * 2 ** np.arange(7):
            compute_s, wire_s = max(floor_s, fixed_s + full_s * batch / 256), network_s(gpus, nodes)
            hidden_s = min(backward * compute_s, (0.9, 0.6, 1.0)[seed // 4 % 3] * wire_s)
            step_s = (compute_s + wire_s - hidden_s) * (1 + stragglers * np.log2(gpus))
            error = random.lognormal(0, noise)
            sync_s = max(0, step_s - compute_s * random.lognormal(0, 0.02)) * error
            where = {"gpus": gpus, "nodes": nodes, "local_batch": int(batch)}
            points.append(Point(**where, step_time=step_s * error, sync_time=sync_s))
    return points


def with_outliers(points, seed):
    """The points, with up to two made 1.3 to 2.5 times too slow, as by a noisy neighbour."""
    random, points = np.random.default_rng(seed), list(points)
    for row in random.choice(len(points), seed % 3, replace=False):
        point, factor = points[row], random.uniform(1.3, 2.5)
        slow = {"step_time": point.step_time * factor, "sync_time": point.sync_time * factor}
        points[row] = point.model_copy(update=slow)
    return points
