"""A job as a policy sees it. Nothing here leads to the job's length or to its true speed."""

from typing import Literal, TypeAlias

from elastic.sched.constraints import UNCONSTRAINED, JobConstraints
from elastic.sched.limits import Limits, Request
from elastic.sched.placement import Placement
from elastic.sched.throughput.scaling import Scaling

Ending: TypeAlias = Literal["finished", "failed", "cancelled", "dropped", "declined", "preempted"]


class Job:
    """A job that has been submitted. It is read-only: a policy changes it through `Cluster`."""

    __slots__ = (
        "batch",
        "constraints",
        "deadline_s",
        "ending",
        "gpus",
        "index",
        "job_id",
        "key",
        "limits",
        "placed_s",
        "placement",
        "pool",
        "request",
        "restart_delay_s",
        "scaling",
        "submit_s",
        "user",
    )

    key: int
    """The number by which the replay or the live controller knows the job."""
    index: int
    """Its place in the order in which jobs arrived in its policy's queue."""
    job_id: str
    user: str
    submit_s: float
    deadline_s: float | None
    constraints: JobConstraints
    restart_delay_s: float
    """The time that it loses whenever it gets a new placement."""
    pool: int
    """The index of the pool in which it runs or waits. The next three are for that pool."""
    request: Request
    limits: Limits
    scaling: Scaling
    """How fast it is believed to run."""
    gpus: int
    """The GPUs that it holds now, which are 0 while it waits."""
    batch: int
    """Its global batch."""
    placement: Placement
    """The GPUs that it holds on each node. A pool's nodes are numbered from 0."""
    placed_s: float
    """When its placement last changed, or else when it was submitted."""
    ending: Ending | None
    """How it ended, or None if it has not."""

    def __init__(
        self,
        key: int,
        job_id: str,
        user: str,
        submit_s: float,
        deadline_s: float | None,
        scaling: Scaling,
        restart_delay_s: float = 0.0,
        constraints: JobConstraints = UNCONSTRAINED,
        request: Request | None = None,
    ) -> None:
        limits, speeds = scaling.limits, constraints.speeds
        request = request or limits.request
        object.__setattr__(self, "key", key)
        object.__setattr__(self, "index", key)
        object.__setattr__(self, "job_id", job_id)
        object.__setattr__(self, "user", user)
        object.__setattr__(self, "submit_s", submit_s)
        object.__setattr__(self, "deadline_s", deadline_s)
        object.__setattr__(self, "constraints", constraints)
        object.__setattr__(self, "restart_delay_s", restart_delay_s)
        object.__setattr__(self, "pool", next(iter(speeds)) if speeds else 0)
        object.__setattr__(self, "request", request)
        object.__setattr__(self, "limits", limits)
        object.__setattr__(self, "scaling", scaling)
        object.__setattr__(self, "gpus", 0)
        object.__setattr__(self, "batch", request.batch)
        object.__setattr__(self, "placement", ())
        object.__setattr__(self, "placed_s", submit_s)
        object.__setattr__(self, "ending", None)

    @property
    def is_pausable(self) -> bool:
        """Whether it can be stopped and moved. If not, it stays where it starts until it ends."""
        return self.constraints.is_pausable

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"A job is read-only. Change its {name} through the cluster.")

    def __reduce__(self) -> tuple[object, ...]:
        """Let `copy` and `pickle` work, although attributes cannot be set."""
        arguments = self.key, self.job_id, self.user, self.submit_s, self.deadline_s, self.scaling
        return Job, arguments, {name: getattr(self, name) for name in _CHANGING_FIELDS}

    def __setstate__(self, state: dict[str, object]) -> None:
        for name, value in state.items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return f"Job({self.job_id!r}, gpus={self.gpus}, batch={self.batch})"


# The compiler drops docstrings, and `help(Job)` must still explain the class.
setattr(  # noqa: B010
    Job,
    "__doc__",
    "A job that has been submitted: its `request`, the `gpus`, `batch` and `placement` that it has "
    "now, its `limits` and its `scaling`. It is read-only: a policy changes it through `Cluster`.",
)

_CHANGING_FIELDS = (
    *("index", "constraints", "restart_delay_s", "pool", "request"),
    *("gpus", "batch", "placement", "placed_s", "ending"),
)
