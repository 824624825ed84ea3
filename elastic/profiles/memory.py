"""Peak memory against local batch."""

from pydantic import NonNegativeFloat, PositiveFloat

from elastic.profiles.documents import Record


class MemoryModel(Record):
    """Weights, gradients and optimizer state are fixed; activations grow with the batch."""

    fixed_bytes: NonNegativeFloat
    sample_bytes: NonNegativeFloat
    capacity_bytes: PositiveFloat | None = None
    sharded_bytes: NonNegativeFloat = 0.0
    """The fixed part that FSDP divides among the GPUs."""

    def peak_bytes(self, local_batch: int, gpus: int = 1) -> float:
        return self.fixed_bytes + self.sharded_bytes / gpus + self.sample_bytes * local_batch

    def largest_batch(self, gpus: int = 1) -> int | None:
        """Where the line meets the device's capacity."""
        if self.capacity_bytes is None or not self.sample_bytes:
            return None
        return max(0, int((self.capacity_bytes - self.peak_bytes(0, gpus)) / self.sample_bytes))
