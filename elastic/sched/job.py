"""A job as a policy sees it. Nothing here leads to the job's length."""

from typing import Literal, TypeAlias

from elastic.sched.beliefs import Scaling
from elastic.sched.booking import UNBOUND, Booking
from elastic.sched.limits import Limits, Request
from elastic.sched.placement import Placement

Ending: TypeAlias = Literal["finished", "failed", "cancelled", "dropped", "declined"]
_LATER = (
    *("batch", "booking", "ending", "gpus", "key", "limits", "placed_s", "placement"),
    "restart_delay_s",
)


class Job:
    """Read-only: a policy changes a job through its `Cluster`."""

    __slots__ = (
        "batch",
        "booking",
        "deadline_s",
        "ending",
        "gpus",
        "index",
        "job_id",
        "key",
        "limits",
        "placed_s",
        "placement",
        "request",
        "restart_delay_s",
        "scaling",
        "submit_s",
        "user",
    )

    key: int
    """What its submitter knows it by."""
    index: int
    """Its place in order of arrival."""
    job_id: str
    user: str
    submit_s: float
    deadline_s: float | None
    request: Request
    limits: Limits
    scaling: Scaling
    """How fast it is believed to run."""
    restart_delay_s: float
    """What a new placement costs it."""
    booking: Booking
    gpus: int
    """Held now; 0 while it waits."""
    batch: int
    placement: Placement
    placed_s: float
    """When its placement last changed, or else when it was submitted."""
    ending: Ending | None

    def __init__(
        self,
        index: int,
        job_id: str,
        user: str,
        submit_s: float,
        deadline_s: float | None,
        request: Request,
        scaling: Scaling,
        restart_delay_s: float = 0.0,
        booking: Booking | None = None,
    ) -> None:
        object.__setattr__(self, "key", index)
        object.__setattr__(self, "index", index)
        object.__setattr__(self, "job_id", job_id)
        object.__setattr__(self, "user", user)
        object.__setattr__(self, "submit_s", submit_s)
        object.__setattr__(self, "deadline_s", deadline_s)
        object.__setattr__(self, "request", request)
        object.__setattr__(self, "limits", scaling.limits)
        object.__setattr__(self, "scaling", scaling)
        object.__setattr__(self, "restart_delay_s", restart_delay_s)
        object.__setattr__(self, "booking", booking or UNBOUND)
        object.__setattr__(self, "gpus", 0)
        object.__setattr__(self, "batch", request.batch)
        object.__setattr__(self, "placement", ())
        object.__setattr__(self, "placed_s", submit_s)
        object.__setattr__(self, "ending", None)

    @property
    def is_pausable(self) -> bool:
        """If not, it stays where it starts until it ends."""
        return self.booking.is_pausable

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"A job is read-only. Change its {name} through the cluster.")

    def __reduce__(self) -> tuple[object, ...]:
        """For `copy` and `pickle`."""
        given = self.job_id, self.user, self.submit_s, self.deadline_s, self.request, self.scaling
        return Job, (self.index, *given), {name: getattr(self, name) for name in _LATER}

    def __setstate__(self, state: dict[str, object]) -> None:
        for name, value in state.items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return f"Job({self.job_id!r}, gpus={self.gpus}, batch={self.batch})"
