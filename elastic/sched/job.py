"""A job as a policy sees it. Nothing here leads to the job's length."""

from typing import Any, Literal, NoReturn, TypeAlias

from elastic.sched.beliefs import Scaling
from elastic.sched.limits import Limits, Request
from elastic.sched.placement import Placement

Ending: TypeAlias = Literal["finished", "failed", "cancelled", "dropped"]


class _Fields:
    """Plain slots, since policies read them millions of times."""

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


class Job(_Fields):
    """Read-only: a policy changes a job through its `Cluster`."""

    __slots__ = ()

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
        # As its base class, it can be filled in five times as fast as round `__setattr__`.
        kind = type(self)
        fields: Any = self
        object.__setattr__(self, "__class__", _Fields)
        fields.key = index
        fields.index = index
        fields.job_id = job_id
        fields.user = user
        fields.submit_s = submit_s
        fields.deadline_s = deadline_s
        fields.request = request
        fields.limits = scaling.limits
        fields.scaling = scaling
        fields.restart_delay_s = restart_delay_s
        fields.gpus = 0
        fields.batch = request.batch
        fields.placement = ()
        fields.placed_s = submit_s
        fields.ending = None
        fields.__class__ = kind

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"A job is read-only. Change its {name} through the cluster.")

    def __setstate__(self, state: tuple[None, dict[str, object]]) -> None:
        """For `copy` and `pickle`."""
        for name, value in state[1].items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return f"Job({self.job_id!r}, gpus={self.gpus}, batch={self.batch})"
