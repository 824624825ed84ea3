"""Reading a table of gradient noise scales."""

from pathlib import Path

import numpy as np

from elastic.common.errors import InputError
from elastic.common.tables import read_table
from elastic.profiles.noise import NoiseScale, NoiseTable

_MAX_PHASES = 1000
_MAX_BATCHES = 100
_COLUMNS = {
    "progress": (),
    "batch": ("global_batch", "batch_size", "global_batch_size"),
    "noise_scale": ("gradient_noise_scale", "gns"),
}


def read_noise_table(path: Path) -> NoiseTable:
    """A row holds for the phase that ends at its `progress`; a batch's last row, to the end."""
    table = read_table(path, _COLUMNS, max_rows=_MAX_PHASES * _MAX_BATCHES)
    table.require(*_COLUMNS)
    progress, batch = table.positive("progress"), table.counts("batch")
    scale = table.non_negative("noise_scale")
    table.reject(progress > 1 + 1e-6, "progress", "is above 1. Give it as a share of the work.")
    ends, batches = np.unique(progress), np.unique(batch)
    if len(ends) > _MAX_PHASES or len(batches) > _MAX_BATCHES:
        raise InputError(
            f"{path}: over the limit of {_MAX_PHASES:,} phases and {_MAX_BATCHES} batches. "
            "Average neighbouring rows."
        )
    ends = np.append(ends[:-1][ends[:-1] < 1], 1.0)

    by_batch = []
    for size in batches:
        own_ends, phase_of_row = np.unique(progress[batch == size], return_inverse=True)
        means = np.bincount(phase_of_row, scale[batch == size]) / np.bincount(phase_of_row)
        by_batch.append(means[np.minimum(np.searchsorted(own_ends, ends), len(own_ends) - 1)])
    phases = (
        NoiseScale(batches=tuple(batches.tolist()), scales=tuple(scales))
        for scales in np.transpose(by_batch).tolist()
    )
    return NoiseTable(ends=tuple(ends.tolist()), phases=tuple(phases))
