"""Which of a log's tasks are sized together."""

from dataclasses import replace

import numpy as np

from elastic.common.errors import InputError
from elastic.common.phrases import counted
from elastic.common.tables import Ints
from elastic.sizing.usage import Usage

MAX_CATEGORIES = 100_000


def rows_by_category(usage: Usage) -> dict[str, Ints]:
    """In the log's order."""
    names = sorted(set(usage.category))
    if len(names) > MAX_CATEGORIES:
        raise InputError(
            f"{usage.source}: {len(names):,} categories are over the limit of {MAX_CATEGORIES:,}. "
            "Merge them with --category-pattern, or choose them with --column category=NAME."
        )
    number = {name: at for at, name in enumerate(names)}
    codes = np.fromiter(map(number.__getitem__, usage.category), np.int64, len(usage))
    ends = np.cumsum(np.bincount(codes))[:-1]
    return dict(zip(names, np.split(np.argsort(codes, kind="stable"), ends), strict=True))


def split_by_gpus(usage: Usage) -> tuple[Usage, dict[str, str]]:
    """A job's needs grow with its GPUs, so each count under one name is a category of its own.

    Also gives the name that each new category came from.
    """
    gpus, origins = usage.known_shapes().gpus, dict[str, str]()
    if np.isnan(gpus).all():
        return usage, origins
    categories = list(usage.category)
    for name, rows in rows_by_category(usage).items():
        if name and np.fmin.reduce(gpus[rows]) < np.fmax.reduce(gpus[rows]):
            for row in rows.tolist():
                categories[row] = f"{name} ({_spelled(gpus[row])})"
                origins[categories[row]] = name
    return replace(usage, category=categories), origins


def _spelled(gpus: float) -> str:
    """submit.sh spells these too."""
    if np.isnan(gpus):
        return "GPUs unknown"
    return counted(int(gpus), "GPU") if gpus else "no GPU"
