"""Estimating each run of a run table, as it is written there."""

from dataclasses import dataclass
from typing import Any

from elastic.common.diagnostics import Diagnosed
from elastic.common.files import StrPath
from elastic.estimate.calibration import calibrate
from elastic.estimate.estimator import Estimator, RunEstimates
from elastic.estimate.measured_runs import read_measured_runs
from elastic.estimate.run_table import RunTable, read_run_table
from elastic.profiles.gpu_types import read_gpu_types


@dataclass(frozen=True, kw_only=True)
class TableEstimate(Diagnosed):
    """The answer of `estimate_runs`: the table as it was read, and its rows' estimates."""

    table: RunTable
    estimates: RunEstimates

    def summary(self) -> list[dict[str, Any]]:
        """What `elastic estimate --runs --json` prints."""
        return self.estimates.summary()


def estimate_runs(
    runs: StrPath, *, calibration: StrPath | None = None, gpu_types: StrPath | None = None
) -> TableEstimate:
    """Estimate the step time and the peak memory of each row of a run table.

    Args:
        runs: The run table. What it says was measured has no effect on the estimates.
        calibration: A run table or a measurement file, to correct the estimates with.
        gpu_types: A file of more types of GPU.

    Raises:
        InputError: If a file cannot be read, or a run cannot exist.
    """
    known, estimator = read_gpu_types(gpu_types), Estimator()
    table = read_run_table(runs, known)
    if calibration is not None:
        estimator = calibrate(read_measured_runs(calibration, known, None))
    doubts = estimator.gpu_doubts([group.runs.gpu for group in table.groups])
    notes = list(dict.fromkeys([*table.diagnostics, *estimator.diagnostics, *doubts]))
    return TableEstimate(table=table, estimates=estimator.estimate_table(table), diagnostics=notes)
