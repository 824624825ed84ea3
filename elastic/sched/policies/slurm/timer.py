"""When Slurm's main pass and its backfill cycle are due."""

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
class Timer:
    """Says when the main pass and the backfill cycle are due, and wakes the policy for them.

    With no `batch_sched_delay_s`, this is an ideal Slurm, which acts as soon as it can.
    """

    def __init__(self, settings: SlurmSettings) -> None:
        self._delay_s: float = settings.batch_sched_delay_s
        self._interval_s: float = settings.bf_interval_s
        self._pass_s = self._backfill_s = -math.inf
        self._awaits_pass = self._awaits_backfill = False

    def is_pass_due(self, cluster: Cluster) -> bool:
        """Whether the main pass runs in this round."""
        if not self._delay_s or cluster.admission == "drop":
            return True
        now_s = cluster.now_s
        if not self._awaits_pass:
            noticed_s = now_s + _TICK_S if cluster.departed else now_s
            self._pass_s = max(self._pass_s + self._delay_s, noticed_s) - _EARLY_S
        self._awaits_pass = now_s < self._pass_s
        if self._awaits_pass:
            cluster.wake_at(self._pass_s)
        else:
            self._pass_s = now_s
        return not self._awaits_pass

    def is_backfill_due(self, cluster: Cluster, is_needed: bool) -> bool:
        """Whether a backfill cycle runs in this round."""
        now_s = cluster.now_s
        if is_needed and self._delay_s and self._interval_s and not self._awaits_backfill:
            # The real cycle runs at fixed times, whether or not it has anything to do.
            self._backfill_s = (now_s // self._interval_s + 1) * self._interval_s
        self._awaits_backfill = is_needed and now_s < self._backfill_s
        if self._awaits_backfill:
            cluster.wake_at(self._backfill_s)
        return is_needed and not self._awaits_backfill

    def is_waiting(self) -> bool:
        """Whether a pass or a backfill cycle is needed, and not yet due."""
        return self._awaits_pass or self._awaits_backfill

    def note_backfill(self, now_s: float) -> None:
        """Record that a cycle had a job to try. One that has none does not delay the next."""
        self._backfill_s = now_s + self._interval_s
