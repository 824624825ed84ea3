"""Describing a real cluster: from a file, from Slurm's own output, or from what its log shows."""

from elastic.clusters.describing import describe_cluster
from elastic.clusters.file import read_cluster, write_cluster
from elastic.clusters.limits import Limit
from elastic.clusters.spec import ClusterSpec, Outage, Partition, Pool, Qos, Reservation

__all__ = [
    "ClusterSpec",
    "Limit",
    "Outage",
    "Partition",
    "Pool",
    "Qos",
    "Reservation",
    "describe_cluster",
    "read_cluster",
    "write_cluster",
]
