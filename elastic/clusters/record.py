"""What really happened on a cluster, by its log's own starts."""

from dataclasses import dataclass

import numpy as np

from elastic.common.tables import Bools, Floats, Ints
from elastic.traces.formats.log import STILL_RUNNING
from elastic.traces.steps import Steps
from elastic.traces.trace import ANY_CLUSTER_GPUS, Trace


@dataclass(frozen=True)
class LoggedRuns:
    """The jobs that are known to have held GPUs, and when."""

    trace: Trace
    rows: Ints
    ready_s: Floats
    start_s: Floats
    end_s: Floats
    gpus: Floats

    @classmethod
    def of(cls, trace: Trace) -> "LoggedRuns":
        start_s = trace.submit_time + trace.amounts("logged_wait_s")
        end_s = np.where(trace.runs_on(ANY_CLUSTER_GPUS), start_s + trace.duration, np.nan)
        last_s = np.fmax.reduce(np.r_[end_s, start_s], initial=-np.inf)
        end_s[trace.left_out.get(STILL_RUNNING, np.zeros(len(trace), bool))] = last_s
        rows = np.flatnonzero((trace.gpus > 0) & (end_s >= start_s))
        ready_s = np.minimum(trace.ready_s(), start_s)[rows]
        return cls(trace, rows, ready_s, start_s[rows], end_s[rows], trace.gpus[rows].astype(float))

    def __len__(self) -> int:
        return len(self.rows)

    def is_telling(self) -> bool:
        """Whether it has the most of the log's jobs."""
        return 2 * len(self) > int(self.trace.runs_on(ANY_CLUSTER_GPUS).sum())

    def groups(self, column: str) -> dict[str, Ints]:
        """By each value of a column of text, the places of its jobs."""
        texts, places = self.trace.texts(column), dict[str, list[int]]()
        for place, row in enumerate(self.rows.tolist()):
            places.setdefault(texts[row].casefold(), []).append(place)
        return {texts[self.rows[own[0]]]: np.array(own) for _, own in sorted(places.items())}

    def held(self, jobs: Ints | Bools | slice = slice(None), *, counts_jobs: bool = False) -> Steps:
        """The GPUs that these jobs held, or how many of them ran."""
        heights = np.ones(len(self)) if counts_jobs else self.gpus
        return Steps.summing(self.start_s[jobs], self.end_s[jobs], heights[jobs])
