"""The estimator: a step's time with its interval, and a GPU's peak memory, for any runs."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from elastic.common.diagnostics import DOUBT, Diagnosed, Diagnostic
from elastic.common.tables import Bools, Floats
from elastic.estimate.constants import Constants
from elastic.estimate.demand import demand_of
from elastic.estimate.memory import MemoryParts, peak_memory, usable_bytes
from elastic.estimate.run_table import RunTable
from elastic.estimate.runs import Runs
from elastic.estimate.step_time import StepParts, step_parts
from elastic.profiles.gpu_types import GpuType
from elastic.profiles.model import Z90

# The sources of error, as standard deviations of log time. They add as squares.
_BASE_SIGMA = 0.105
_HOST_SIGMA = 0.25  # of the share of a step that waits for the host's launches
_NETWORK_SIGMA = 0.35  # of the share that waits for collectives
_NODES_SIGMA = 0.06  # for a run across nodes, whose hosts and network are shared
_UNTESTED_GPU_SIGMA = 0.17


class RunEstimates(NamedTuple):
    """What is estimated of some runs, as arrays with a row for each.

    Attributes:
        step_time: The seconds of a whole step, with all of its passes.
        low: The quick end of its 90% interval.
        high: The slow end.
        peak_memory_bytes: The most that tensors take on the fullest GPU.
        usable_bytes: The most that they may take there.
        step_parts: Where the step's time goes.
        memory_parts: What the GPU holds at its peak.
    """

    step_time: Floats
    low: Floats
    high: Floats
    peak_memory_bytes: Floats
    usable_bytes: Floats
    step_parts: StepParts
    memory_parts: MemoryParts

    @property
    def fits(self) -> Bools:
        """Whether each run fits in memory."""
        return self.peak_memory_bytes <= self.usable_bytes

    def summary(self) -> list[dict[str, Any]]:
        """What `elastic estimate --runs --json` prints."""
        peak_bytes = self.peak_memory_bytes.round().tolist()
        columns = {name: getattr(self, name).tolist() for name in ("step_time", "low", "high")}
        columns |= {"peak_memory_bytes": list(map(int, peak_bytes)), "fits": self.fits.tolist()}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


@dataclass(frozen=True, kw_only=True)
class Estimator(Diagnosed):
    """The model of a step, with its constants. `calibrate` makes one for a user's own stack."""

    constants: Constants = Constants()  # noqa: RUF009 (it is immutable)
    calibrated_gpus: frozenset[str] = frozenset()
    """The types of GPU that a calibration's runs were on."""
    sigma_factor: float = 1.0
    """What a calibration has made of the intervals' width."""

    def estimate(self, runs: Runs) -> RunEstimates:
        """Estimate runs of one model on one type of GPU."""
        parts, memory = (
            step_parts(demand_of(runs), self.constants),
            peak_memory(runs, self.constants),
        )
        step_s = parts.total_s
        network_s = parts.tensor_parallelism + parts.data_parallelism
        variance = (
            _BASE_SIGMA**2
            + (_HOST_SIGMA * parts.launching / step_s) ** 2
            + (_NETWORK_SIGMA * network_s / step_s) ** 2
            + np.where(runs.config.nodes > 1, _NODES_SIGMA**2, 0)
            + (0 if self.has_runs_on(runs.gpu) else _UNTESTED_GPU_SIGMA**2)
        )
        spread = np.exp(Z90 * self.sigma_factor * np.sqrt(variance))
        times_s = step_s, step_s / spread, step_s * spread
        usable = np.full(len(step_s), usable_bytes(runs.gpu))
        return RunEstimates(*times_s, memory.total_bytes, usable, parts, memory)

    def estimate_table(self, table: RunTable) -> RunEstimates:
        """Estimate each row of a run table, whatever it says was measured."""
        *totals, steps, memories = zip(*(self.estimate(g.runs) for g in table.groups), strict=True)
        step = StepParts(*map(table.in_row_order, zip(*steps, strict=True)))
        memory = MemoryParts(*map(table.in_row_order, zip(*memories, strict=True)))
        return RunEstimates._make([*map(table.in_row_order, totals), step, memory])

    def has_runs_on(self, gpu: GpuType) -> bool:
        """Whether the constants were fitted to any run on this type of GPU."""
        return gpu.has_public_runs or gpu.name in self.calibrated_gpus

    def gpu_doubts(self, gpus: list[GpuType]) -> list[Diagnostic]:
        """A doubt about those of these types that have no runs behind them, if there are any."""
        names = list(dict.fromkeys(gpu.name for gpu in gpus if not self.has_runs_on(gpu)))
        return [Diagnostic("estimate.untested_gpus", DOUBT, names=names)] if names else []
