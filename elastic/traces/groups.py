"""Grouping a log's jobs by account, user, partition, GPU type, QOS and size."""

from typing import NamedTuple

import numpy as np

from elastic.common.tables import Floats, Ints
from elastic.traces.trace import Trace

_GROUP_COLUMNS = ("account", "user", "partition", "gpu_type", "qos")


class Grouping(NamedTuple):
    """A division of a trace's jobs into groups, by one of its columns or by `size`."""

    by: str
    names: list[str]
    """The name of each group. Jobs that the log leaves blank are under ""."""
    of_row: Ints
    """The index in `names` of each row's group."""

    def sums(self, rows: Ints, values: Floats | None = None) -> Floats:
        """Each group's sum of `values`, which has one for each of `rows`; or its count of rows."""
        return np.bincount(self.of_row[rows], values, len(self.names)).astype(float)


def groupings_of(trace: Trace) -> list[Grouping]:
    """A grouping by each of the usual columns that the log fills, and one by size."""
    columns = [column for column in _GROUP_COLUMNS if any(trace.texts(column))]
    return [*(grouping_by(trace, column) for column in columns), _grouping_by_size(trace.gpus)]


def grouping_by(trace: Trace, column: str) -> Grouping:
    """Group jobs by a column of text. As in Slurm, case matters only in a user's name."""
    texts, names = trace.texts(column), list[str]()
    group_of_key, group_of_text = dict[str, int](), dict[str, int]()
    for text in dict.fromkeys(texts):
        key = text if column == "user" else text.casefold()
        if key not in group_of_key:
            group_of_key[key] = len(names)
            names.append(text)
        group_of_text[text] = group_of_key[key]
    return Grouping(column, names, np.array([group_of_text[text] for text in texts], np.int64))


def _grouping_by_size(gpus: Ints) -> Grouping:
    """Group jobs by their GPUs: 1, 2, 3 to 4, 5 to 8, and so on."""
    powers = np.ceil(np.log2(np.maximum(gpus, 1))).astype(np.int64)
    names = ["1", "2", *(f"{2**power + 1}-{2 ** (power + 1)}" for power in range(1, powers.max()))]
    return Grouping("size", names, powers)
