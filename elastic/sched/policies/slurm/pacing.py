"""When Slurm's main pass and its backfill cycle next run."""

import math
from typing import Final

from mypy_extensions import mypyc_attr

from elastic.sched.cluster import Cluster
from elastic.sites.slurm.settings import SlurmSettings

_TICK_S: Final = 1.0  # Slurm looks for work once a second, and a job ends just after a look
# A job that one pass starts runs a little over its logged seconds, so it misses a pass that is
# due just as it ends. Running each pass early by this much keeps that order.
_EARLY_S: Final = 1e-3


@mypyc_attr(serializable=True)
class Pacing:
    """With no delay between passes, this is an ideal Slurm, which acts as soon as it can."""

    def __init__(self, settings: SlurmSettings) -> None:
        self._delay_s: float = settings.batch_sched_delay_s
        self._interval_s: float = settings.bf_interval_s
        self._pass_s = self._cycle_s = -math.inf
        self._awaits_pass = self._awaits_cycle = False

    def is_pass_due(self, cluster: Cluster) -> bool:
        if not self._delay_s or cluster.admission == "drop":
            return True
        now_s = cluster.now_s
        if not self._awaits_pass:
            seen_s = now_s + _TICK_S if cluster.departed else now_s
            self._pass_s = max(self._pass_s + self._delay_s, seen_s) - _EARLY_S
        self._awaits_pass = now_s < self._pass_s
        if self._awaits_pass:
            cluster.wake_at(self._pass_s)
        else:
            self._pass_s = now_s
        return not self._awaits_pass

    def is_cycle_due(self, cluster: Cluster, is_wanted: bool) -> bool:
        now_s = cluster.now_s
        if is_wanted and self._delay_s and self._interval_s and not self._awaits_cycle:
            # The real cycle keeps its beat, whether or not it has anything to do.
            self._cycle_s = (now_s // self._interval_s + 1) * self._interval_s
        self._awaits_cycle = is_wanted and now_s < self._cycle_s
        if self._awaits_cycle:
            cluster.wake_at(self._cycle_s)
        return is_wanted and not self._awaits_cycle

    def note_cycle(self, now_s: float) -> None:
        """It had a job to try. One that has none takes no time."""
        self._cycle_s = now_s + self._interval_s
