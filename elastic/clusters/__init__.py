"""Describing a real cluster: from a file, from Slurm's own output, or from what its log shows."""

from elastic.clusters.describing import describe_cluster
from elastic.clusters.file import read_cluster, write_cluster
from elastic.clusters.spec import ClusterSpec, Limit, Outage, Pool

__all__ = [
    "ClusterSpec",
    "Limit",
    "Outage",
    "Pool",
    "describe_cluster",
    "read_cluster",
    "write_cluster",
]
