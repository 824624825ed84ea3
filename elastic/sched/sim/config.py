"""The settings of one replay."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import get_args

from elastic.clusters.describing import check_size
from elastic.clusters.history import Holds
from elastic.clusters.spec import ClusterSpec
from elastic.common.defaults import GPUS_PER_NODE
from elastic.common.errors import InputError, require_known, require_seed
from elastic.common.files import StrPath
from elastic.sched.policies import PolicyChoice
from elastic.sched.policy import Policy
from elastic.sched.sim.workload import USUAL_RESTART_S
from elastic.sched.state import Admission
from elastic.sched.throughput.learning import LearningScope
from elastic.traces.assignment import ElasticJobs
from elastic.traces.trace import Trace

_LEAST_INTERVAL_S = 1e-3
_MOST_DELAY_S = 1e9


@dataclass(frozen=True, kw_only=True)
class ReplayConfig:
    """All that decides one replay of a trace. It is checked when it is made, and can be hashed.

    `replay` documents the fields that are among its arguments.
    """

    policy: str | Policy | PolicyChoice = "greedy"
    cluster: ClusterSpec | None = None
    gpus: int | None = None
    gpus_per_node: int = GPUS_PER_NODE
    restart_delay_s: float | None = None
    interval_s: float = 0.0
    admission: Admission = "queue"
    holds: Holds | None = None
    elastic_share: float = 1.0
    elastic_jobs: ElasticJobs = "likely"
    elastic_accounts: tuple[str, ...] = ()
    pausable: bool = False
    mix: str = "even"
    truth: StrPath | None = None
    learn: LearningScope | None = None
    seed: int = 0
    timeline: bool = False
    bound: bool = False
    edit: Callable[[Trace, ClusterSpec], Trace] | None = None
    """A change to the trace, given `cluster`. Its `repr` must say all that it does."""
    delays_rigid_jobs: bool = True
    """Whether a rigid job pays a restart delay, although a logged run time has its start-up."""

    @property
    def usual_restart_delay_s(self) -> float:
        """The restart delay of a job for which neither its trace nor its profile has one."""
        return USUAL_RESTART_S if self.restart_delay_s is None else self.restart_delay_s

    def __post_init__(self) -> None:
        check_size(self.gpus, self.gpus_per_node)
        times_s = {"--restart-delay": self.restart_delay_s or 0, "--interval": self.interval_s}
        for option, time_s in times_s.items():
            if not 0 <= time_s <= _MOST_DELAY_S:
                raise InputError(
                    f"{option} must be from 0 to {_MOST_DELAY_S:.0e} s, not {time_s:g}."
                )
        if 0 < self.interval_s < _LEAST_INTERVAL_S:
            raise InputError("--interval is under a millisecond. Use 0 to schedule at every event.")
        if not 0 <= self.elastic_share <= 1:
            raise InputError(
                f"--elastic-share must be from 0 to 1, such as 0.5, not {self.elastic_share:g}."
            )
        require_seed(self.seed)
        require_known("--admission", self.admission, get_args(Admission))
        require_known("--holds", self.holds or "none", get_args(Holds))
        require_known("--elastic-jobs", self.elastic_jobs, get_args(ElasticJobs))
        require_known("--learn", self.learn or "job", get_args(LearningScope))


def names_of(names: Sequence[str]) -> tuple[str, ...]:
    """Some names, as a config holds them. One string is one name, and not its letters."""
    return (names,) if isinstance(names, str) else tuple(names)
