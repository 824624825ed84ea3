"""Giving GPUs back takes time in a live run: they are busy until the checkpoint is written."""

from collections import Counter
from collections.abc import Iterator

from elastic.sched.job import Job
from elastic.sched.placement import Placement
from elastic.sched.state import ClusterState


class Handover:
    """Where jobs' processes really are, which lags behind where the state has put the jobs."""

    def __init__(self, state: ClusterState) -> None:
        self.launched: dict[Job, Placement] = {}
        self._state = state
        self._free = Counter(dict(enumerate(state.spec.node_sizes())))

    def to_stop(self) -> list[Job]:
        """Jobs whose processes are where they no longer belong."""
        return [job for job, placement in self.launched.items() if placement != job.placement]

    def stopped(self, job: Job) -> None:
        """Its processes are gone."""
        self._free.update(dict(self.launched.pop(job)))

    def to_launch(self) -> Iterator[Job]:
        """Jobs whose GPUs are now really free. Each counts as launched once it is given."""
        for job in list(self._state.jobs):
            is_ready = all(self._free[node] >= gpus for node, gpus in job.placement)
            if job.gpus and is_ready and job not in self.launched:
                self._free.subtract(dict(job.placement))
                self.launched[job] = job.placement
                yield job
