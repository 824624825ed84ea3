"""The measurement file of a run in progress: saved at every change, and never mixed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from elastic.errors import InputError
from elastic.files import lock_for
from elastic.profiler.launch.messages import Facts
from elastic.profiles.measurements import AllReduce, Failure, Measurements, Point, Setup


class MeasurementFile:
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
        self.measurements = self.measurements.model_copy(update=fields)
        if self._replacing and not self.measurements.points:
            return
        with lock_for(self.path, "write-lock"):
            if self.path.exists() and not self._replacing:
                # A training run may have recorded a point, or revised one, since this run began.
                own = (point for point in self.measurements.points if not point.recorded_on)
                recorded = (p for p in Measurements.load(self.path).points if p.recorded_on)
                self.measurements = self.measurements.model_copy(
                    update={"points": (*own, *recorded)}
                )
            self.measurements.save(self.path)
        self._replacing = False

    def describe(self, facts: Facts) -> None:
        """A script may be sharded only on several GPUs, so a later run does not undo that."""
        fields, setup = facts._asdict(), self.measurements.setup
        if (seen := fields.pop("workload")) and setup:
            workload = setup.workload.model_copy(update=seen)
            fields["setup"] = setup.model_copy(update={"workload": workload})
        if facts.sharding or not self.measurements.sharding:
            self.update(**fields)

    def add_point(self, point: Point) -> None:
        points = sorted(
            (*self.measurements.points, point), key=lambda p: (p.gpus, p.nodes, p.local_batch)
        )
        self.update(points=tuple(points), failures=self._failures_except(point))

    def add_failure(self, failure: Failure) -> None:
        self.update(failures=(*self._failures_except(failure), failure))

    def add_all_reduce(self, timing: AllReduce) -> None:
        self.update(all_reduce=(*self.measurements.all_reduce, timing))

    def _failures_except(self, at: Point | Failure) -> tuple[Failure, ...]:
        return tuple(
            failure
            for failure in self.measurements.failures
            if (failure.gpus, failure.nodes, failure.local_batch)
            != (at.gpus, at.nodes, at.local_batch)
        )


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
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
