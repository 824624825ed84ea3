"""Spending one layout's share of the budget."""

import time

from elastic.fit.planning import Configuration, PointPlanner
from elastic.profiler import ladder
from elastic.profiler.doctor import preflight
from elastic.profiler.launch.all_workers import AllWorkers
from elastic.profiler.launch.layouts import RankLayout
from elastic.profiler.launch.local_workers import WorkerError
from elastic.profiler.launch.messages import (
    Describe,
    TimeAllReduce,
    TimePoint,
    TimeRestart,
    TryBatch,
    WorkerSpec,
)
from elastic.profiler.launch.node_channel import NodeChannel
from elastic.profiler.measurement_file import MeasurementFile
from elastic.profiler.observer import Observer
from elastic.profiler.recipe import UserCodeError
from elastic.profiler.settings import Settings
from elastic.profiler.workloads.script import Script
from elastic.profiles.measurements import BatchLimit, Failure, Point, device_count

_LEAST_POINTS = 3
_FARTHEST = 2  # a rung may be from a measured batch, however sure the fit is
_GOOD_ENOUGH = 0.03  # as a standard deviation, so a 90% interval of about 5%
_POINT_S = 10.0
_POINT_STEPS = 10
_QUICKEST_POINT_S = 3.0
_TUNING_STEPS = 10  # cuDNN tries about so many plans for each new shape


class LayoutSweep:
    """Everything measured at one count of GPUs and nodes."""

    def __init__(
        self,
        settings: Settings,
        spec: WorkerSpec,
        channel: NodeChannel,
        file: MeasurementFile,
        observer: Observer,
        layouts: list[RankLayout],
        layout: RankLayout,
    ) -> None:
        self._settings = settings
        assert spec.training
        self._hardware, self._workload = spec.hardware, spec.training.workload
        self._ranks_here = len(layout.ranks_on(0))
        self._most_loaded = preflight.largest_loaded_batch(self._workload, self._ranks_here)
        self._cuda = spec.hardware.device == "cuda"
        blueprint = spec.training.blueprint
        self._script = blueprint if isinstance(blueprint, Script) else None
        self._launch_s = 0.0
        """What a script's last point took beyond its timed steps."""
        self._file = file
        self._observer = observer
        self._layouts = layouts
        self._layout, self._gpus = layout, layout.gpus
        self._subject = ""
        self._tried: set[int] = set()
        self._workers = AllWorkers(spec, layout, channel, self._heard)

    def run(self, *, share_ends_s: float, last_start_s: float, search: bool) -> None:
        """Both times are on the monotonic clock. The first three points may overrun the share."""
        # The first layout that fits and the last bracket what a restart costs.
        measurements = self._file.measurements
        timed = {RankLayout(restart.gpus, restart.nodes) for restart in measurements.restarts}
        wants_restart = self._settings.restart_cost and self._layout not in timed
        wants_restart &= not timed or self._layout == self._layouts[-1]
        wants_all_reduces = True
        try:
            if search:
                self._find_largest_batch(share_ends_s)
                self._workers.close()  # cuDNN would keep the trials' untuned plans
            self._warn_of_shared_memory()
            while (local_batch := self._next_batch(share_ends_s, last_start_s)) is not None:
                if self._time_point(local_batch, share_ends_s, wants_restart) and wants_restart:
                    wants_restart = False
                    self._time_restart()
                if len(self._points()) >= _LEAST_POINTS and wants_all_reduces:
                    wants_all_reduces = False
                    self._time_all_reduces()
            if wants_all_reduces:
                self._time_all_reduces()
        finally:
            self._workers.close()

    def is_short(self) -> bool:
        """Whether too few batches were tried to tell how step time grows with the batch."""
        return len(self._points()) < _LEAST_POINTS and bool(self._candidates())

    def may_be_sharded(self) -> bool:
        """A script does not say, until it has run."""
        measurements = self._file.measurements
        if self._script:
            return bool(measurements.sharding) or not measurements.points
        return self._settings.strategy == "fsdp"

    def _points(self) -> list[Point]:
        points = self._file.measurements.points
        return [p for p in points if (p.gpus, p.nodes) == self._layout and not p.recorded_on]

    def _candidates(self) -> list[int]:
        if self._script and not self._script.takes_batch:
            own = next((point.local_batch for point in self._file.measurements.points), 1)
            return [own] * (not (self._points() or self._tried) and self._may_fit(own))
        if len(self._tried) >= _LEAST_POINTS and not (self._points() or self._settings.batch_sizes):
            return []  # they all failed, so the batch is not the cause
        done = self._tried | {point.local_batch for point in self._points()}
        return sorted(
            filter(self._may_fit, set(self._settings.batch_sizes or self._ladder()) - done)
        )

    def _may_fit(self, local_batch: int) -> bool:
        # More GPUs need more memory each under DDP, and less under FSDP.
        return (self._most_loaded is None or local_batch <= self._most_loaded) and all(
            local_batch < failure.local_batch
            for failure in self._file.measurements.failures
            if failure.kind == "out_of_memory"
            and (
                failure.gpus >= self._gpus if self.may_be_sharded() else failure.gpus <= self._gpus
            )
        )

    def _ladder(self) -> list[int]:
        """If they will do, the batches that fewer GPUs ran: then each has one to compare with."""
        measurements = self._file.measurements
        limit = measurements.batch_limit
        earlier = {point.local_batch for point in measurements.points if point.gpus < self._gpus}
        will_do = len(earlier) >= _LEAST_POINTS and self._may_fit(max(earlier))
        if self.may_be_sharded() and earlier and limit:
            earlier.add(2 * max(earlier))  # the shards are smaller here
        if will_do:
            return sorted(earlier)
        least = 1 if self._workload.seq_len else ladder.SMALLEST_BATCH
        return sorted({*earlier, *ladder.batch_ladder(limit, self._cuda, least)})

    def _next_batch(self, share_ends_s: float, last_start_s: float) -> int | None:
        """The two ends of the range first, then its widest gaps, then what the fit doubts most."""
        candidates = self._candidates()
        if not candidates:
            return None
        if self._settings.whole_grid or not (self._file.measurements.points or self._tried):
            return candidates[0]
        now_s = time.monotonic()
        measured = [point.local_batch for point in self._points()]
        # The second point must leave time for a third, between it and the first.
        affordable = [
            batch
            for batch in candidates
            if self._cost_s(batch) + (len(measured) == 1) * self._cost_s(max(1, batch // 2))
            <= share_ends_s - now_s
        ]
        if not (measured and affordable):
            return candidates[0] if self.is_short() and now_s < last_start_s else None
        if affordable[0] < min(measured):
            return affordable[0]
        if affordable[-1] > max(measured):
            return affordable[-1]
        if self.is_short():
            return max(affordable, key=lambda batch: ladder.distance(batch, measured))
        anywhere = [point.local_batch for point in self._file.measurements.points]
        loneliest = max(affordable, key=lambda batch: ladder.distance(batch, anywhere))
        if ladder.distance(loneliest, anywhere) > _FARTHEST:
            return loneliest
        return self._planned(affordable)

    def _planned(self, batches: list[int]) -> int | None:
        """The most informative batch, or None once the fit is sure enough of them all."""
        among = [Configuration(*self._layout, batch) for batch in batches]
        grid = [(*layout, batch) for layout in self._layouts for batch in self._ladder()]
        planner = PointPlanner(grid, self._file.measurements.points)
        pick = planner.pick([where for where in among if planner.doubt(where) > _GOOD_ENOUGH])
        return pick.local_batch if pick else None

    def _cost_s(self, local_batch: int) -> float:
        step_s = ladder.guess_step_s(self._file.measurements.points, local_batch)
        tuning_s = _TUNING_STEPS * step_s * self._cuda
        # Several ranks run slower, and are timed with and without communication.
        return (
            self._launch_s
            + tuning_s
            + (1 if self._gpus == 1 else 2) * max(_QUICKEST_POINT_S, 7 * step_s)
        )

    def _allowance_s(self, local_batch: int, share_ends_s: float) -> float:
        if self._settings.whole_grid:
            to_come = len(self._candidates())
        else:
            to_come = max(1, _LEAST_POINTS - len(self._points()))
        step_s = ladder.guess_step_s(self._file.measurements.points, local_batch)
        fair_s = (share_ends_s - time.monotonic()) / to_come - 2 * step_s  # less the warm-up
        fair_s = max(fair_s - self._launch_s, _QUICKEST_POINT_S) if self._script else fair_s
        return min(fair_s, max(_POINT_S, _POINT_STEPS * step_s))

    def _time_point(self, local_batch: int, share_ends_s: float, with_restart: bool) -> bool:
        is_chosen = self._script is None or self._script.takes_batch
        self._subject = f"batch {local_batch}" if is_chosen else "its own batch"
        try:
            self._workers.start()
            of_cores = self._core_warnings()
            began_s, allowance_s = time.monotonic(), self._allowance_s(local_batch, share_ends_s)
            point = self._workers.ask(TimePoint(local_batch, allowance_s, with_restart))
            if self._script:
                timed_s = sum(point.step_times) + sum(point.no_sync_step_times)
                self._launch_s = max(0.0, time.monotonic() - began_s - timed_s)
            point = point.model_copy(update={"warnings": (*point.warnings, *of_cores)})
            if self._file.measurements.parameters is None or self._script:
                self._file.describe(self._workers.ask(Describe()))
        except WorkerError as error:
            self._stop_for_users_code(error)
            kind, where = error.failure.kind, self._layout._asdict()
            failure = Failure(**where, local_batch=local_batch, kind=kind, message=str(error))
            self._file.add_failure(failure)
            self._observer.failed(failure)
            return False
        finally:
            self._tried.add(local_batch)
        self._file.add_point(point)
        self._observer.measured(point)
        return True

    def _stop_for_users_code(self, error: WorkerError) -> None:
        """Every other point would fail in the same way."""
        if error.failure.traceback is not None:
            what = self._script.target if self._script else f"--model {self._settings.model}"
            message = f"{what} failed on {self._where()}, {self._subject}: "
            raise UserCodeError(message + str(error), error.failure.traceback) from None

    def _core_warnings(self) -> list[str]:
        threads, cores = self._ranks_here * self._workload.threads, self._hardware.cpu_cores
        if threads > cores:
            return [f"{threads} threads shared {cores} cores, which slows them. Use fewer --gpus."]
        if preflight.busy_core_warnings(self._workload, self._ranks_here):
            return ["other work kept the cores busy. Measure again without it, with --overwrite."]
        return []

    def _warn_of_shared_memory(self) -> None:
        most, top = self._most_loaded, max(self._settings.batch_sizes or self._ladder())
        if most is not None and most < top:
            told = preflight.too_little_shared_memory(self._workload, self._ranks_here, most, top)
            self._observer.warning(f"{self._where()}: {told}")

    def _time_restart(self) -> None:
        self._subject = "restart"
        try:
            restart = self._workers.ask(TimeRestart(self._workers.start_s))
        except WorkerError as error:
            self._observer.warning(
                f"The cost of a restart could not be measured: {error}. "
                "Give another --checkpoint-dir or a longer --timeout, or --no-restart-cost."
            )
        else:
            self._file.update(restarts=(*self._file.measurements.restarts, restart))

    def _time_all_reduces(self) -> None:
        measurements = self._file.measurements
        if self._gpus == 1 or not self._points() or not measurements.gradient_bytes:
            return
        done = {t.size_bytes for t in measurements.all_reduce if (t.gpus, t.nodes) == self._layout}
        sizes_bytes = ladder.message_sizes_bytes(
            measurements.gradient_bytes, self._cuda, sharded=self.may_be_sharded()
        )
        for size_bytes in (size for size in sizes_bytes if size not in done):
            self._subject = f"all-reduce of {size_bytes / 1e6:.3g} MB"
            try:
                self._file.add_all_reduce(self._workers.ask(TimeAllReduce(size_bytes)))
            except WorkerError as error:
                self._observer.warning(f"The {self._subject} failed: {error}")
                return

    def _find_largest_batch(self, share_ends_s: float) -> None:
        """On the fewest GPUs that hold any."""
        limit = self._file.measurements.batch_limit or BatchLimit()
        if (limit.gpus or self._gpus) != self._gpus:
            if limit.fits or not self.may_be_sharded():
                return
            limit = BatchLimit()
        if self._script:  # its points need time to start too
            share_ends_s = (time.monotonic() + share_ends_s) / 2
        while (
            trial := ladder.next_trial(limit, is_dear=bool(self._script))
        ) and time.monotonic() < share_ends_s:
            self._subject = f"does batch {trial} fit?"
            try:
                self._workers.ask(TryBatch(trial))
                limit = BatchLimit(fits=trial, too_large=limit.too_large, gpus=self._gpus)
            except WorkerError as error:
                if error.failure.kind != "out_of_memory":
                    if not limit.fits:
                        self._stop_for_users_code(error)
                    self._observer.warning(f"The search ended at batch {trial}: {error}")
                    return
                limit = BatchLimit(fits=limit.fits, too_large=trial, gpus=self._gpus)
            self._file.update(batch_limit=limit)

    def _where(self) -> str:
        return device_count(self._gpus, self._hardware.device, self._layout.nodes)

    def _heard(self, activity: str) -> None:
        self._observer.working(f"{self._where()}, {self._subject}: {activity}")
