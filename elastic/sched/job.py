"""A job as a policy sees it. Nothing here leads to the job's length."""

from operator import attrgetter
from typing import Any

from elastic.sched.nodes import Placement
from elastic.sched.scaling import Request, Scaling


def _read_only(slot: str) -> Any:
    return property(attrgetter(slot))


class Job:
    """Read-only: a policy changes a job through its `Cluster`."""

    __slots__ = (
        "_batch",
        "_deadline_s",
        "_gpu_seconds",
        "_gpus",
        "_index",
        "_job_id",
        "_placed_s",
        "_placement",
        "_reason",
        "_request",
        "_restart_delay_s",
        "_scaling",
        "_submit_s",
        "_user",
    )

    index: int = _read_only("_index")
    """The job's place in order of arrival."""
    job_id: str = _read_only("_job_id")
    user: str = _read_only("_user")
    submit_s: float = _read_only("_submit_s")
    deadline_s: float | None = _read_only("_deadline_s")
    request: Request = _read_only("_request")
    scaling: Scaling = _read_only("_scaling")
    restart_delay_s: float = _read_only("_restart_delay_s")
    """What a new placement costs this job."""
    gpus: int = _read_only("_gpus")
    """Held now; 0 while it waits."""
    batch: int = _read_only("_batch")
    placement: Placement = _read_only("_placement")
    placed_s: float = _read_only("_placed_s")
    """When its placement last changed, or else when it was submitted."""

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
        self._index = index
        self._job_id = job_id
        self._user = user
        self._submit_s = self._placed_s = submit_s
        self._deadline_s = deadline_s
        self._request = request
        self._scaling = scaling
        self._restart_delay_s = restart_delay_s
        self._gpus = 0
        self._batch = request.batch
        self._placement: Placement = ()
        self._gpu_seconds = 0.0
        self._reason = ""

    def __repr__(self) -> str:
        return f"Job({self._job_id!r}, gpus={self._gpus}, batch={self._batch})"
