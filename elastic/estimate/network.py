"""The network model, applied to the groups that a layout makes of its GPUs.

Ranks are numbered with tensor parallelism innermost, then the replicas, then the pipeline's stages.
"""

from typing import NamedTuple

import numpy as np

from elastic.estimate.runs import Runs
from elastic.fit.links import preset_link
from elastic.profiles.collectives import CollectiveKind
from elastic.profiles.link import Link
from elastic.profiles.parallel import Numbers, ParallelConfig

# Any network between nodes is taken to use its line rate as well as this preset's did.
_CLUSTER_PRESET, _CLUSTER_GBPS = "cluster-h100", 3200


class Group(NamedTuple):
    """The ranks that run a collective together: how many they are, and how far apart."""

    ranks: Numbers
    stride: Numbers


def collective_s(runs: Runs, kind: CollectiveKind, size_bytes: Numbers, group: Group) -> Numbers:
    """The time of one collective in each run, which is 0 where its group is a single rank."""
    if np.all(group.ranks == 1):
        return np.zeros_like(runs.seq_len)
    gpu, per_node = runs.gpu, runs.gpu.gpus_per_node
    nodes = np.minimum(group.ranks, np.ceil(group.ranks * group.stride / per_node))
    rows = ParallelConfig(group.ranks, nodes, np.ones_like(runs.seq_len)).flattened()
    inside = preset_link(gpu.link, kind).faster_by(gpu.link_factor)
    # The part inside each node runs beside the part across them, so the longer one counts.
    own_node = ParallelConfig(rows.gpus_per_node, 1, 1).flattened()
    inside_s = inside.collective_s(kind, size_bytes, own_node, per_node)
    if np.all(nodes == 1):
        return inside_s
    across_s = _across_nodes(kind, gpu.network_gbps).collective_s(kind, size_bytes, rows, per_node)
    return np.where(rows.nodes > 1, np.maximum(inside_s, across_s), inside_s)


def _across_nodes(kind: CollectiveKind, network_gbps: float) -> Link:
    """The link of full nodes that have this bandwidth each, however many GPUs they hold."""
    preset = preset_link(_CLUSTER_PRESET, kind)
    busbw_gb_per_s = preset.busbw_gb_per_s[-1] * network_gbps / _CLUSTER_GBPS
    return preset.model_copy(update={"gpus_per_node": (1,), "busbw_gb_per_s": (busbw_gb_per_s,)})


def send_s(runs: Runs, size_bytes: Numbers) -> Numbers:
    """The time in which each GPU of a stage sends so much to the next stage."""
    config = runs.config
    is_across = config.gpus > runs.gpu.gpus_per_node
    pair = Group(
        ranks=np.minimum(config.pp, 2), stride=np.where(is_across, runs.gpu.gpus_per_node, 1)
    )
    return collective_s(runs, "send", size_bytes, pair)
