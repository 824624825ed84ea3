"""A log's jobs by account, user, partition, GPU type, QOS and size."""

from typing import NamedTuple

import numpy as np

from elastic.common.tables import Floats, Ints
from elastic.traces.trace import Trace

_LABELS = ("account", "user", "partition", "gpu_type", "qos")


class Grouping(NamedTuple):
    by: str
    names: list[str]
    """Jobs that the log leaves blank are under ""."""
    of_row: Ints

    def sums(self, rows: Ints, values: Floats | None = None) -> Floats:
        """`values` are those of `rows`. Without them, the jobs are counted."""
        return np.bincount(self.of_row[rows], values, len(self.names)).astype(float)


def groupings_of(trace: Trace) -> list[Grouping]:
    """Those that the log has."""
    labelled = [grouping_by(trace, label) for label in _LABELS if any(getattr(trace, label) or ())]
    return [*labelled, _by_size(trace.gpus)]


def grouping_by(trace: Trace, label: str) -> Grouping:
    """Slurm ignores the case of every name but a user's."""
    texts, places, names = trace.texts(label), dict[str, int](), dict[str, tuple[int, str]]()
    for text in dict.fromkeys(texts):
        key = text if label == "user" else text.casefold()
        places[text] = names.setdefault(key, (len(names), text))[0]
    of_row = np.fromiter(map(places.__getitem__, texts), np.int64, len(texts))
    return Grouping(label, [name for _, name in names.values()], of_row)


def _by_size(gpus: Ints) -> Grouping:
    """1, 2, 3 to 4, 5 to 8, and so on."""
    powers = np.ceil(np.log2(np.maximum(gpus, 1))).astype(np.int64)
    names = ["1", "2", *(f"{2**power + 1}-{2 ** (power + 1)}" for power in range(1, powers.max()))]
    return Grouping("size", names, powers)
