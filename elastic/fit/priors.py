"""What a fit believes before it sees the rows. Times are relative to the rows' own."""

import numpy as np

from elastic.common.tables import Floats
from elastic.fit.rows import Rows
from elastic.profiles.equations import Coefficients

# Each scale is where the fit starts; the rows then move it, by their evidence.
STEP_NOISE = 0.02
NETWORK_NOISE = 0.06
COMPUTE_NOISE = 0.03
CORRECTION_SCALES = {
    "compute_by_batch": 0.06,
    "compute_by_per_node": 0.03,
    "network_by_batch": 0.03,
    "network_inside_by_gpus": 0.25,
    "network_across_by_gpus": 0.08,
    "network_across_by_nodes": 0.15,
    "network_across_by_per_node": 0.10,
}
SCALE_WEIGHT_ROWS = 3.0
"""A prior scale counts for as much as this many rows."""


def coefficient_prior(rows: Rows) -> tuple[Floats, Floats]:
    """Mean and standard deviation of each unconstrained coefficient (for a time, of its log)."""
    least, batch, inside, across = np.log(_magnitudes_s(rows))
    # Only sync times can tell slower compute from communication.
    split = (~np.isnan(rows.sync_s) & (rows.at.per_node > 1)).any()
    prior = Coefficients(
        launch_s=(least - 0.7, 1.0),
        fixed_s=(least - 1.0, 1.2),
        batch_s=(batch, 1.0),
        batch_exponent=(1.0, 0.1),
        crowding_exponent=(0.0, 0.3 if split else 0.03),
        straggler_exponent=(0.0, 0.015),
        node_ring_s=(inside - 1.0, 1.5),
        node_tree_s=(inside - 2.0, 1.5),
        node_hop_s=(inside - 3.5, 1.5),
        flat_ring_s=(across - 1.2, 1.5),
        leader_ring_s=(across - 1.5, 1.5),
        sharing_exponent=(0.0, 0.4),
        tree_s=(across - 3.0, 1.5),
        gpu_hop_s=(across - 6.0, 1.5),
        leader_hop_s=(across - 5.5, 1.5),
        two_node_log_factor=(0.0, 0.35),
        gamma=(0.3, 0.6),
        backward_share=(1.0, 1.2),
        hideable_share=(1.0, 1.2),
    )
    mean, sigma = np.array(prior).T
    return mean, sigma


def _magnitudes_s(rows: Rows) -> tuple[float, float, float, float]:
    """Roughly: the least compute, compute at the largest batch, and the two kinds of network."""
    at = rows.at
    compute_s = rows.step_s - np.nan_to_num(rows.sync_s)
    share = at.local_batch / at.local_batch.max()
    anchor = np.argmax(np.where(at.gpus == at.gpus.min(), share, 0))
    least_s, batch_s = compute_s.min(), compute_s[anchor] / share[anchor] ** 0.8
    excess_s = np.maximum(rows.step_s - np.maximum(least_s, batch_s * share), 0.1 * rows.step_s)
    inside, across = excess_s[(at.nodes == 1) & (at.gpus > 1)], excess_s[at.nodes > 1]
    inside_s = float(np.quantile(inside, 0.3)) if inside.size else 0.1 * least_s
    across_s = float(np.median(across)) if across.size else 4 * inside_s
    return least_s, batch_s, inside_s, across_s
