"""Peak memory against local batch."""

from pydantic import NonNegativeFloat, PositiveFloat

from elastic.profiles.documents import Record


class MemoryModel(Record):
    """Weights, gradients and optimizer state are fixed; activations grow with the batch."""

    fixed_bytes: NonNegativeFloat
    sample_bytes: NonNegativeFloat
    capacity_bytes: PositiveFloat | None = None

    def peak_bytes(self, local_batch: int) -> float:
        return self.fixed_bytes + self.sample_bytes * local_batch

    def largest_batch(self) -> int | None:
        """Where the line meets the device's capacity."""
        if self.capacity_bytes is None or not self.sample_bytes:
            return None
        return max(0, int((self.capacity_bytes - self.fixed_bytes) / self.sample_bytes))
