"""Speeds taken straight from a measurement table, which policies never see."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from elastic.errors import InputError
from elastic.profiles.profile import layout_of
from elastic.profiles.readers import read_measurements
from elastic.profiles.store import name_of
from elastic.tables import Floats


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
        at, shape = layout_of(gpus, nodes, local_batch)
        step_s, sync_s = np.array([self._lookup(row) for row in np.column_stack(at)]).T
        return step_s.reshape(shape), sync_s.reshape(shape)

    def _lookup(self, row: Floats) -> Floats:
        """Linear in the batch if that suffices, else linear in all three, else the nearest row."""
        same = (self._where[:, :2] == row[:2]).all(axis=1)
        batches = self._where[same, 2]
        if same.any() and batches[0] <= row[2] <= batches[-1]:
            return np.array([np.interp(row[2], batches, times) for times in self._times_s[same].T])
        times_s: Floats = self._linear(row).ravel() if self._linear else np.array([np.nan])
        if np.isnan(times_s).any():
            times_s = self._times_s[np.square(self._where - row).sum(axis=1).argmin()]
        return times_s

    @cached_property
    def _linear(self) -> Any:
        from scipy.interpolate import LinearNDInterpolator
        from scipy.spatial import QhullError

        try:
            return LinearNDInterpolator(self._where, self._times_s)
        except QhullError:  # the rows lie in a plane, so they enclose nothing
            return None
