"""What a job may be given, however fast or slow that would be."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from numpy.typing import ArrayLike

from elastic.profiles import batching


class Request(NamedTuple):
    """What a job asked for, and how far a policy may depart from it."""

    profile: str
    gpus: int
    batch: int
    min_gpus: int
    max_gpus: int
    min_batch: int
    max_batch: int


@dataclass(frozen=True)
class Limits:
    request: Request
    local_range: tuple[int, int]
    """The least local batch that is known to work, and the largest that fits."""
    batch_limits: batching.BatchLimits = ()
    _allowed: dict[tuple[int, int], bool] = field(default_factory=dict, init=False, compare=False)

    def allows(self, gpus: int, batch: int) -> bool:
        """Whether this is the job's request, or else within its ranges."""
        if (allowed := self._allowed.get((gpus, batch))) is None:
            request = self.request
            is_asked = gpus == request.gpus and batch == request.batch
            allowed = self._allowed[gpus, batch] = is_asked or (
                request.min_gpus <= gpus <= min(request.max_gpus, batch)
                and request.min_batch <= batch <= request.max_batch
                and self.local_batch(gpus, batch) >= self.local_range[0]
            )
        return allowed

    def local_range_on(self, gpus: ArrayLike) -> batching.LocalRange:
        return batching.local_range_on(gpus, self.local_range, self.batch_limits)

    def local_batch(self, gpus: int, batch: int) -> int:
        """The samples of one pass on one GPU."""
        return batching.split_batch(batch, gpus, int(self.local_range_on(gpus)[1]))[0]

    def at_fixed_batch(self) -> Self:
        batch = self.request.batch
        return replace(self, request=self.request._replace(min_batch=batch, max_batch=batch))
