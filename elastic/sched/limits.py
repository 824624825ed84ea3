"""What a job may be given, however fast or slow that would be."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from numpy.typing import ArrayLike

from elastic.profiles import batching


class Request(NamedTuple):
    """What a job asked for, and how far a policy may depart from it. Batches are global ones."""

    profile: str
    """The name of the profile that predicts its speeds."""
    gpus: int
    batch: int
    min_gpus: int
    max_gpus: int
    min_batch: int
    max_batch: int


@dataclass(frozen=True)
class Limits:
    """The counts of GPUs and the batches that a job may be given, by its request and its memory."""

    request: Request
    local_range: tuple[int, int]
    """The least local batch that is known to work, and the largest that fits in memory."""
    batch_limits: batching.BatchLimits = ()
    """For a sharded model: from each GPU count on, the largest local batch that fits."""
    replica_gpus: int = 1
    """The GPUs that share each batch. The job grows by whole replicas of so many."""
    _allowed: dict[tuple[int, int], bool] = field(default_factory=dict, init=False, compare=False)

    def allows(self, gpus: int, batch: int) -> bool:
        """Whether this count of GPUs and global batch are the request, or within its ranges."""
        if (allowed := self._allowed.get((gpus, batch))) is None:
            request = self.request
            is_requested = gpus == request.gpus and batch == request.batch
            allowed = self._allowed[gpus, batch] = is_requested or (
                request.min_gpus <= gpus <= request.max_gpus
                and batching.is_whole_replicas(gpus, self.replica_gpus)
                and self.replicas_on(gpus) <= batch
                and request.min_batch <= batch <= request.max_batch
                and self.local_batch(gpus, batch) >= self.local_range[0]
            )
        return allowed

    def replicas_on(self, gpus: int) -> int:
        """The copies of the model on so many GPUs, each of which takes its own samples."""
        return int(batching.replicas_on(gpus, self.replica_gpus))

    def local_range_on(self, gpus: ArrayLike) -> batching.LocalRange:
        """The least and the largest local batch on each of these counts of GPUs."""
        return batching.local_range_on(gpus, self.local_range, self.batch_limits)

    def local_batch(self, gpus: int, batch: int) -> int:
        """The samples of one pass on one replica, at this global batch on so many GPUs."""
        most = int(self.local_range_on(gpus)[1])
        return batching.split_batch(batch, self.replicas_on(gpus), most)[0]

    def at_fixed_batch(self) -> Self:
        """The limits of the same job, if it had to keep its requested batch."""
        batch = self.request.batch
        return replace(self, request=self.request._replace(min_batch=batch, max_batch=batch))
