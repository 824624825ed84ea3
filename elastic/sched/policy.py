"""The interface of a scheduling policy, and how one is connected to a cluster's state."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, ClassVar, Literal

from elastic.sched.cluster import AllPoolsView, Cluster, WorkLeft
from elastic.sched.decision import PolicyError
from elastic.sched.router import PoolRouter
from elastic.sched.state import ClusterState


class Policy(ABC):
    """Decides which jobs run, and on which GPUs. Subclass it, and write `schedule`.

    One instance serves one pool in one replay or live run, so it may keep any state. The keyword
    arguments of `__init__` are its parameters, which users can set on the command line.
    """

    knows_lengths: ClassVar[bool] = False
    """Whether the policy may ask for each job's work left. The results then say so."""
    event_driven: ClassVar[bool] = False
    """Whether to skip the ticks of `--interval` at which nothing has happened."""
    resizes_jobs: ClassVar[bool] = True
    """Whether it gives jobs other GPUs than they asked for, so that their profiles matter."""
    plans_on_time_limits: ClassVar[bool] = False
    """Whether it asks for a job's work left only where the job has no time limit."""
    default_holds: ClassVar[Literal["logged", "none"]] = "none"
    """Whether, without `--holds`, each job is held until its Eligible time in the log."""
    pool_router: ClassVar[type[PoolRouter] | None] = PoolRouter
    """What gives each pool's instance its jobs, on a cluster with several pools, limits or tiers.

    With None, one instance sees every pool and every job, and must mind limits and tiers itself.
    """

    @abstractmethod
    def schedule(self, cluster: Cluster) -> None:
        """Run one round: look at the cluster, and call its `run` and `preempt`."""


def connect(
    policy: Policy,
    state: ClusterState,
    work_left: WorkLeft,
    *,
    restart_delay_s: float = 0.0,
    interval_s: float = 0.0,
    make_policy: Callable[[], Policy] | None = None,
) -> Callable[[], None]:
    """Give a policy its view of a cluster, and return the function that runs one round.

    Each further pool gets an instance from `make_policy`, or else a copy of `policy`.
    """
    setting: dict[str, Any] = {"restart_delay_s": restart_delay_s, "interval_s": interval_s}
    if policy.knows_lengths:
        setting["work_left"] = work_left
    has_pools = len(state.pools) > 1
    if policy.pool_router and (
        has_pools or state.has_limits or state.has_tiers or state.shares_cards
    ):
        others = [make_policy() if make_policy else _copy(policy) for _ in state.pools[1:]]
        return policy.pool_router(state, [policy, *others], **setting).schedule
    view = AllPoolsView(state, **setting) if has_pools else Cluster(state, **setting)
    return partial(policy.schedule, view)


def _copy(policy: Policy) -> Policy:
    try:
        return deepcopy(policy)
    except TypeError as error:
        name = type(policy).__name__
        raise PolicyError(
            f"Each pool needs its own {name}, and this one cannot be copied ({error}). "
            f"Give PolicyChoice.of({name}, ...) in its place."
        ) from None
