"""A job as a policy sees it. Nothing here leads to the job's length."""

from typing import Literal, NoReturn, TypeAlias

from elastic.sched.beliefs import Scaling
from elastic.sched.limits import Limits, Request
from elastic.sched.placement import Placement

Ending: TypeAlias = Literal["finished", "failed", "cancelled", "dropped"]


class Job:
    """Read-only: a policy changes a job through its `Cluster`.

    The fields are plain slots, since policies read them millions of times.
    """

    __slots__ = (
        "batch",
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
    ) -> None:
        put = object.__setattr__.__get__(self)
        put("key", index)
        put("index", index)
        put("job_id", job_id)
        put("user", user)
        put("submit_s", submit_s)
        put("deadline_s", deadline_s)
        put("request", request)
        put("limits", scaling.limits)
        put("scaling", scaling)
        put("restart_delay_s", restart_delay_s)
        put("gpus", 0)
        put("batch", request.batch)
        put("placement", ())
        put("placed_s", submit_s)
        put("ending", None)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"A job is read-only. Change its {name} through the cluster.")

    def __setstate__(self, state: tuple[None, dict[str, object]]) -> None:
        """For `copy` and `pickle`."""
        for name, value in state[1].items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return f"Job({self.job_id!r}, gpus={self.gpus}, batch={self.batch})"
