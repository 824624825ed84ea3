"""What several commands assume where the user says nothing."""

GPUS_PER_NODE = 8
MONTH_H = 730
NODE_TIMEOUT_S = 60.0
PRICE_PER_GPU_HOUR = 2.0
ASSUMED_PRICE = f"A GPU-hour is assumed to cost {PRICE_PER_GPU_HOUR:g} (--price)."

ALLOCATIONS_A_COLLECTION = 100_000
"""For the garbage collector: a replay makes millions of short-lived tuples, and no cycles."""
