"""The measurement file of a run in progress: saved at every change, and of one setup only."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from elastic.common.errors import InputError
from elastic.common.files import lock_for
from elastic.profiler.launch.messages import ModelFacts
from elastic.profiles.measurements import Failure, Measurements, Point, Setup


class MeasurementFile:
    """The measurements so far. They continue those in `path`, if that has the same setup."""

    def __init__(self, path: Path, name: str, setup: Setup, *, overwrite: bool) -> None:
        self.path = path
        # With `overwrite`, the old file stays until there is a point to put in its place.
        self._replacing = overwrite and path.exists()
        self.measurements = Measurements(name=name, setup=setup, points=())
        if overwrite or not path.exists():
            return
        earlier = Measurements.load(path)
        changes = earlier.setup.differences(setup) if earlier.setup else ["it records none"]
        if not changes:
            self.measurements = earlier
        elif earlier.points:
            raise InputError(
                f"{path} was measured with another setup: {'; '.join(changes)}. "
                "Give another --name to keep both, or --overwrite to start again."
            )

    def update(self, **fields: Any) -> None:
        """Change these fields of the measurements, and save them."""
        self.measurements = self.measurements.model_copy(update=fields)
        if self._replacing and not self.measurements.points:
            return
        with lock_for(self.path, "write-lock"):
            if self.path.exists() and not self._replacing:
                # A training run may have recorded a point, or revised one, since this run began.
                own = (point for point in self.measurements.points if not point.recorded_on)
                recorded = (p for p in Measurements.load(self.path).points if p.recorded_on)
                merged = {"points": (*own, *recorded)}
                self.measurements = self.measurements.model_copy(update=merged)
            self.measurements.save(self.path)
        self._replacing = False

    def add_facts(self, facts: ModelFacts) -> None:
        """Save what the built model has shown of itself."""
        fields, setup = facts._asdict(), self.measurements.setup
        if (seen := fields.pop("workload")) and setup:
            workload = setup.workload.model_copy(update=seen)
            fields["setup"] = setup.model_copy(update={"workload": workload})
        # Each of a script's points sees other samples, so their means are averaged.
        earlier = len(self.measurements.points)
        for name in ("tokens_per_sample", "flops_per_sample"):
            old, new = getattr(self.measurements, name), fields[name]
            fields[name] = old + (new - old) / (earlier + 1) if old and new else new or old
        # A script may be sharded only on several GPUs, so a later run must not undo that.
        if facts.sharding or not self.measurements.sharding:
            self.update(**fields)

    def add_point(self, point: Point) -> Point:
        """Save and return a point with its MFU, in place of any failure at its configuration."""
        point = self.measurements.with_mfu(point)
        points = sorted((*self.measurements.points, point), key=_configuration)
        self.update(points=tuple(points), failures=self._failures_except(point))
        return point

    def add_failure(self, failure: Failure) -> None:
        """Save a failure, in place of any earlier one at its configuration."""
        self.update(failures=(*self._failures_except(failure), failure))

    def _failures_except(self, at: Point | Failure) -> tuple[Failure, ...]:
        failures = self.measurements.failures
        return tuple(one for one in failures if _configuration(one) != _configuration(at))


def _configuration(at: Point | Failure) -> tuple[int, int, int, str]:
    return at.gpus, at.nodes, at.local_batch, at.basis


@contextmanager
def run_lock(path: Path) -> Iterator[None]:
    """Keep a second run from writing the same file. The lock ends with the process."""
    try:
        held = lock_for(path, "run-lock", timeout_s=0).acquire()
    except TimeoutError:
        raise InputError(
            f"Another `elastic profile` is writing {path}. Wait for it, or give another --name."
        ) from None
    except OSError as error:
        raise InputError(
            f"{path.parent}: cannot be written ({error.strerror}). Choose other --profiles."
        ) from None
    with held:
        yield
