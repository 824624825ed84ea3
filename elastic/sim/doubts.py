"""Warnings that could undo the result of any replay of a log."""

from collections.abc import Sequence

import numpy as np

from elastic.tables import Bools
from elastic.traces.trace import Trace

_FEW_PROFILES = 3


def of_lost_work(trace: Trace, replayed: Bools) -> list[str]:
    gpu_s = np.nan_to_num(trace.gpus * trace.duration)
    if not (lost_s := gpu_s[~replayed].sum()):
        return []
    return [
        f"The jobs that the cluster could never run hold {lost_s / gpu_s.sum():.1%} of the "
        "log's GPU-hours. Is --gpus right, or the --cluster file?"
    ]


def of_even_mix(own_profiles: Sequence[str]) -> list[str]:
    """For a log whose jobs draw their profiles."""
    if not 0 < len(own_profiles) < _FEW_PROFILES:
        return []
    return [
        f"In the even mix, every job that names no profile scales like "
        f"{' or '.join(own_profiles)}. For the bundled profiles, give an empty --profiles."
    ]
