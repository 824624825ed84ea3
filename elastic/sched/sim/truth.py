"""Step times taken straight from a measurement table, which policies never see."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from elastic.common.errors import InputError
from elastic.common.tables import Floats
from elastic.profiles.profile import layout_of
from elastic.profiles.readers import read_measurements
from elastic.profiles.store import name_of


class TruthTable:
    """One model's measured step times, interpolated. Repeated measurements are averaged."""

    def __init__(self, path: Path) -> None:
        points = read_measurements(path).points
        if not points:
            raise InputError(f"{path}: there are no points. Give --truth a table with some.")
        layouts = [(point.gpus, point.nodes, point.local_batch) for point in points]
        self._layouts, row_of_point = np.unique(layouts, axis=0, return_inverse=True)
        columns = [p.step_time for p in points], [p.sync_time or 0.0 for p in points]
        sums = np.column_stack([np.bincount(row_of_point, column) for column in columns])
        self._times_s = sums / np.bincount(row_of_point)[:, None]
        """A row for each layout, with its step time and its communication time."""
        self._rows_by_placement: dict[tuple[float, float], list[int]] = {}
        for row, (gpus, nodes, _) in enumerate(self._layouts.tolist()):
            self._rows_by_placement.setdefault((gpus, nodes), []).append(row)

    @classmethod
    def named(cls, folder: Path, name: str) -> "TruthTable":
        """Read the table in this folder that has a profile's name."""
        for path in sorted(folder.glob("*")):
            is_table = path.suffix.lower() == ".csv" or path.name.endswith(".measurements.json")
            if is_table and name_of(path) == name:
                return cls(path)
        raise InputError(f"--truth {folder} has no table for the profile {name}. Add {name}.csv.")

    def step_and_sync_time(
        self, gpus: ArrayLike, nodes: ArrayLike, local_batch: ArrayLike
    ) -> tuple[Floats, Floats]:
        """The step time and the communication time on each layout, as a `Profile` gives them.

        They are linear in the batch where the GPUs and nodes were measured, else linear in all
        three, and else those of the nearest row.
        """
        wanted, shape = layout_of(gpus, nodes, local_batch)
        layouts = np.column_stack(wanted)
        times_s = np.full((len(layouts), 2), np.nan)
        placements = set(zip(wanted.gpus.tolist(), wanted.nodes.tolist(), strict=True))
        for placement in placements & self._rows_by_placement.keys():
            rows = self._rows_by_placement[placement]
            here = (wanted.gpus == placement[0]) & (wanted.nodes == placement[1])
            for column in (0, 1):
                known = self._layouts[rows, 2], self._times_s[rows, column]
                times_s[here, column] = np.interp(wanted.local_batch[here], *known, np.nan, np.nan)
        is_missing = np.isnan(times_s[:, 0])
        if is_missing.any() and self._interpolator:
            times_s[is_missing] = self._interpolator(layouts[is_missing])
        for row in np.flatnonzero(np.isnan(times_s[:, 0])):
            nearest = np.square(self._layouts - layouts[row]).sum(axis=1).argmin()
            times_s[row] = self._times_s[nearest]
        return times_s[:, 0].reshape(shape), times_s[:, 1].reshape(shape)

    @cached_property
    def _interpolator(self) -> Any:
        from scipy.interpolate import LinearNDInterpolator
        from scipy.spatial import QhullError

        try:
            return LinearNDInterpolator(self._layouts, self._times_s)
        except QhullError:  # the rows lie in a plane, so they enclose nothing
            return None
