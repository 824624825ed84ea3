"""Default values that several commands share."""

GPUS_PER_NODE = 8
MONTH_H = 730
"""The hours of an average month."""
NODE_TIMEOUT_S = 60.0
"""How long a node may be silent during profiling before it counts as lost."""
PRICE_PER_GPU_HOUR = 2.0

GC_THRESHOLD = 100_000
"""The garbage collector's threshold. A replay makes millions of tuples, and no cycles."""
