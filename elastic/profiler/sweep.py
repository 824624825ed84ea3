"""Spending one group of workers' share of the budget."""

import time
from typing import Any

from elastic.fit.planning import Configuration, Planner
from elastic.profiler import ladder
from elastic.profiler.group import WorkerError, WorkerGroup
from elastic.profiler.journal import Journal
from elastic.profiler.messages import Request, TimeAllReduce, TimePoint, TryBatch
from elastic.profiler.observer import Observer
from elastic.profiler.settings import Settings
from elastic.profiler.setup import Resolved
from elastic.profiles.measurements import BatchLimit, Failure, Point, device_count

_LEAST_POINTS = 2
_GOOD_ENOUGH = 0.03  # as a standard deviation, so a 90% interval of about 5%
_POINT_S = 10.0
_POINT_STEPS = 10
_QUICKEST_POINT_S = 3.0


class Sweep:
    """Everything measured at one GPU count."""

    def __init__(
        self,
        settings: Settings,
        resolved: Resolved,
        journal: Journal,
        observer: Observer,
        gpus: int,
    ) -> None:
        self._settings = settings
        self._setup = resolved.setup
        self._gpu_counts = resolved.gpu_counts
        self._cuda = resolved.setup.hardware.device == "cuda"
        self._journal = journal
        self._observer = observer
        self._gpus = gpus
        self._subject = ""
        self._tried: set[int] = set()
        timeout_s = settings.timeout_s or (900.0 if settings.compile else 120.0)
        self._group = WorkerGroup(resolved, gpus, timeout_s, self._heard)

    def run(self, *, share_ends_s: float, budget_ends_s: float, search: bool) -> None:
        """Both ends are on the monotonic clock. The first two points may overrun the share."""
        try:
            if search:
                self._find_largest_batch(share_ends_s)
            while (local_batch := self._next_batch(share_ends_s, budget_ends_s)) is not None:
                self._time_point(local_batch, share_ends_s)
                if len(self._points()) >= _LEAST_POINTS:
                    self._time_all_reduces()
            self._time_all_reduces()
        finally:
            self._group.close()

    def is_short(self) -> bool:
        """Whether too few batches were tried to tell how step time grows with the batch."""
        return len(self._points()) < _LEAST_POINTS and bool(self._candidates())

    def _points(self) -> list[Point]:
        return [point for point in self._journal.measurements.points if point.gpus == self._gpus]

    def _candidates(self) -> list[int]:
        measurements = self._journal.measurements
        batches = self._settings.batch_sizes or self._ladder()
        too_large = [
            failure.local_batch
            for failure in measurements.failures
            if failure.kind == "out_of_memory" and failure.gpus <= self._gpus
        ]
        done = self._tried | {point.local_batch for point in self._points()}
        return sorted(b for b in set(batches) - done if all(b < limit for limit in too_large))

    def _ladder(self) -> list[int]:
        """The batches that fewer GPUs ran, so that each point has one to compare with."""
        measurements = self._journal.measurements
        earlier = {point.local_batch for point in measurements.points if point.gpus < self._gpus}
        if len(earlier) >= _LEAST_POINTS:
            return sorted(earlier)
        return ladder.batch_ladder(measurements.batch_limit, self._cuda)

    def _next_batch(self, share_ends_s: float, budget_ends_s: float) -> int | None:
        candidates = self._candidates()
        if not candidates:
            return None
        if self._settings.whole_grid or not (self._journal.measurements.points or self._tried):
            return candidates[0]
        now_s = time.monotonic()
        measured = [point.local_batch for point in self._points()]
        affordable = [b for b in candidates if now_s + self._cost_s(b) <= share_ends_s]
        if measured and affordable:
            return affordable[-1] if len(measured) < _LEAST_POINTS else self._planned(affordable)
        return candidates[0] if self.is_short() and now_s < budget_ends_s else None

    def _planned(self, batches: list[int]) -> int | None:
        """The most informative batch, or None once the fit is sure enough of them all."""
        among = [Configuration(self._gpus, 1, batch) for batch in batches]
        grid = [(gpus, 1, batch) for gpus in self._gpu_counts for batch in self._ladder()]
        planner = Planner(grid, self._journal.measurements.points)
        pick = planner.pick([where for where in among if planner.doubt(where) > _GOOD_ENOUGH])
        return pick.local_batch if pick else None

    def _cost_s(self, local_batch: int) -> float:
        step_s = ladder.guess_step_s(self._journal.measurements.points, local_batch)
        # Several ranks run slower, and are timed with and without communication.
        return (1 if self._gpus == 1 else 2) * max(_QUICKEST_POINT_S, 7 * step_s)

    def _allowance_s(self, local_batch: int, share_ends_s: float) -> float:
        if self._settings.whole_grid:
            to_come = len(self._candidates())
        else:
            to_come = max(1, _LEAST_POINTS - len(self._points()))
        step_s = ladder.guess_step_s(self._journal.measurements.points, local_batch)
        fair_s = (share_ends_s - time.monotonic()) / to_come - 2 * step_s  # less the warm-up
        return min(fair_s, max(_POINT_S, _POINT_STEPS * step_s))

    def _time_point(self, local_batch: int, share_ends_s: float) -> None:
        self._subject = f"batch {local_batch}"
        try:
            self._group.start()
            request = TimePoint(local_batch, self._allowance_s(local_batch, share_ends_s))
            point: Point = self._ask(request)
        except WorkerError as error:
            failure = Failure(
                gpus=self._gpus, local_batch=local_batch, kind=error.kind, message=str(error)
            )
            self._journal.add_failure(failure)
            self._observer.failed(failure)
        else:
            point = self._with_core_warning(point)
            self._journal.add_point(point)
            self._observer.measured(point)
        self._tried.add(local_batch)

    def _with_core_warning(self, point: Point) -> Point:
        threads, cores = self._gpus * self._setup.workload.threads, self._setup.hardware.cpu_cores
        if threads <= cores:
            return point
        warning = f"{threads} threads shared {cores} cores, which slows them. Use fewer --gpus."
        return point.model_copy(update={"warnings": (*point.warnings, warning)})

    def _time_all_reduces(self) -> None:
        gradient_bytes = self._journal.measurements.gradient_bytes
        if self._gpus == 1 or not self._points() or gradient_bytes is None:
            return
        done = {t.size_bytes for t in self._journal.measurements.all_reduce if t.gpus == self._gpus}
        for size_bytes in ladder.message_sizes_bytes(gradient_bytes, self._cuda):
            if size_bytes in done:
                continue
            self._subject = f"all-reduce of {size_bytes / 1e6:.3g} MB"
            try:
                self._journal.add_all_reduce(self._ask(TimeAllReduce(size_bytes)))
            except WorkerError as error:
                self._observer.warning(f"The {self._subject} failed: {error}")
                return

    def _find_largest_batch(self, share_ends_s: float) -> None:
        limit = self._journal.measurements.batch_limit or BatchLimit()
        while (trial := ladder.next_trial(limit)) and time.monotonic() < share_ends_s:
            self._subject = f"does batch {trial} fit?"
            try:
                self._ask(TryBatch(trial))
                limit = BatchLimit(fits=trial, too_large=limit.too_large)
            except WorkerError as error:
                if error.kind != "out_of_memory":
                    self._observer.warning(f"The search ended at batch {trial}: {error}")
                    return
                limit = BatchLimit(fits=limit.fits, too_large=trial)
            self._journal.update(batch_limit=limit)

    def _ask(self, request: Request) -> Any:
        answer = self._group.ask(request)
        if self._journal.measurements.parameters is None and self._group.model_size:
            parameters, gradient_bytes = self._group.model_size
            self._journal.update(parameters=parameters, gradient_bytes=gradient_bytes)
        return answer

    def _heard(self, activity: str) -> None:
        workers = device_count(self._gpus, self._setup.hardware.device)
        self._observer.working(f"{workers}, {self._subject}: {activity}")
