"""Speeds taken straight from a measurement table, which policies never see."""

from collections.abc import Callable
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from elastic.common.errors import InputError
from elastic.common.tables import Floats
from elastic.profiles.profile import layout_of
from elastic.profiles.readers import read_measurements
from elastic.profiles.store import name_of


class TruthTable:
    def __init__(self, path: Path) -> None:
        points = read_measurements(path).points
        if not points:
            raise InputError(f"{path}: there are no points. Give --truth a table with some.")
        self._where, repeat_of = np.unique(
            [(p.gpus, p.nodes, p.local_batch) for p in points], axis=0, return_inverse=True
        )
        columns = [p.step_time for p in points], [p.sync_time or 0.0 for p in points]
        sums = np.column_stack([np.bincount(repeat_of, column) for column in columns])
        self._times_s = sums / np.bincount(repeat_of)[:, None]
        self._runs: dict[tuple[float, float], list[int]] = {}
        """The rows of each count of GPUs and nodes."""
        for row, (gpus, nodes, _) in enumerate(self._where.tolist()):
            self._runs.setdefault((gpus, nodes), []).append(row)

    @classmethod
    def named(cls, folder: Path, name: str) -> "TruthTable":
        for path in sorted(folder.glob("*")):
            is_table = path.suffix.lower() == ".csv" or path.name.endswith(".measurements.json")
            if is_table and name_of(path) == name:
                return cls(path)
        raise InputError(f"--truth {folder} has no table for the profile {name}. Add {name}.csv.")

    def step_and_sync_time(
        self, gpus: ArrayLike, nodes: ArrayLike, local_batch: ArrayLike
    ) -> tuple[Floats, Floats]:
        """Linear in the batch if that suffices, else linear in all three, else the nearest row."""
        at, shape = layout_of(gpus, nodes, local_batch)
        rows = np.column_stack(at)
        times_s = np.full((len(rows), 2), np.nan)
        for layout in (
            set(zip(at.gpus.tolist(), at.nodes.tolist(), strict=True)) & self._runs.keys()
        ):
            run, own = self._runs[layout], (at.gpus == layout[0]) & (at.nodes == layout[1])
            for column in (0, 1):
                known = self._where[run, 2], self._times_s[run, column]
                times_s[own, column] = np.interp(at.local_batch[own], *known, np.nan, np.nan)
        if (left := np.isnan(times_s[:, 0])).any() and self._linear:
            times_s[left] = self._linear(rows[left])
        for row in np.flatnonzero(np.isnan(times_s[:, 0])):
            times_s[row] = self._times_s[np.square(self._where - rows[row]).sum(axis=1).argmin()]
        return times_s[:, 0].reshape(shape), times_s[:, 1].reshape(shape)

    @cached_property
    def _linear(self) -> Any:
        from scipy.interpolate import LinearNDInterpolator
        from scipy.spatial import QhullError

        try:
            return LinearNDInterpolator(self._where, self._times_s)
        except QhullError:  # the rows lie in a plane, so they enclose nothing
            return None


Truth: TypeAlias = Callable[[str], TruthTable]


def truth_in(folder: Path) -> Truth:
    """Each profile's table is read once."""
    return cache(partial(TruthTable.named, folder))
