"""Choosing and measuring points until the budget is spent, one layout of GPUs at a time."""

import time
from dataclasses import dataclass

from elastic.fit.emulated import CollectiveCosts
from elastic.fit.planning import PointPlanner
from elastic.profiler import grid, preflight
from elastic.profiler.grid import RankLayout
from elastic.profiler.launch import messages
from elastic.profiler.launch.all_workers import AllWorkers
from elastic.profiler.launch.failures import WorkerError
from elastic.profiler.launch.nodes import NodeChannel
from elastic.profiler.measurement_file import MeasurementFile
from elastic.profiler.recipe import UserCodeError
from elastic.profiler.settings import Observer, Settings
from elastic.profiles.measurements import BatchLimit, Failure, Point, Restart, device_count

_DEFAULT_BUDGET_S = {"cpu": 180.0, "cuda": 600.0}
_LAYOUTS_A_BUDGET = 4  # with more layouts than this, the default budget grows
_OVERRUN = 4 / 3  # of a budget that the user did not set, so that each count gets enough points
_LEAST_POINTS = 3  # for each layout
_WIDEST_GAP = 2  # the most that a batch may be from a measured one as a ratio, however sure the fit
_GOOD_ENOUGH = 0.03  # as a standard deviation, so a 90% interval of about 5%
# A point is allowed this time or this many steps, whichever is longer, if the budget has them.
_POINT_S, _POINT_STEPS = 10.0, 10
_QUICKEST_POINT_S = 3.0
_WARM_UP_STEPS = 3  # the fewest that `timing.protocol` takes
_TUNING_STEPS = 10  # cuDNN tries about so many plans for each new shape


@dataclass(frozen=True)
class ProfileSweep:
    """All that one profiling run measures, on its first node."""

    settings: Settings
    spec: messages.TrainingSpec
    channel: NodeChannel
    file: MeasurementFile
    observer: Observer
    layouts: list[RankLayout]

    def run(self, began_s: float) -> None:
        """Share the budget, which began at that monotonic time, among the layouts."""
        settings, device, script = self.settings, self.spec.hardware.device, self.spec.script
        usual_s = _DEFAULT_BUDGET_S[device] * max(1, len(self.layouts) / _LAYOUTS_A_BUDGET)
        budget_s = settings.budget_s or usual_s * (3 if settings.compile else 1)
        ends_s = began_s + budget_s
        last_start_s = ends_s if settings.budget_s else began_s + _OVERRUN * budget_s
        search = settings.find_largest_batch
        if search is None:
            search = device == "cuda" and settings.batch_sizes is None
        if script and not script.takes_batch:
            search = False
        self.observer.started(self.file.measurements, None if settings.whole_grid else budget_s)
        self._warn_of_what_is_left_out()

        # A count of several ranks is timed twice over; the first also hosts the search.
        weights = [2 if layout.real.gpus > 1 or search else 1 for layout in self.layouts]
        short = []
        for index, layout in enumerate(self.layouts):
            now_s = time.monotonic()
            share_s = (ends_s - now_s) * weights[index] / sum(weights[index:])
            if settings.whole_grid and settings.budget_s is None:
                share_s = float("inf")
            part = LayoutSweep(self, layout, now_s + share_s, last_start_s)
            part.run(search=search and (index == 0 or part.may_be_sharded()))
            if part.needs_more_points():
                short.append(part.where)
        if short and self.file.measurements.points:
            self.observer.warning(
                f"The budget of {budget_s:g} s ended before three batch sizes were measured on "
                f"{' and '.join(short)}. Run the same command again to go on, or raise --budget."
            )

    def _warn_of_what_is_left_out(self) -> None:
        workload, warn = self.spec.workload, self.observer.warning
        if self.spec.hardware.device == "cpu":
            warn("These are timings of CPU workers. They say nothing about GPU speed.")
        if workload.synthetic_data and workload.classes and self.settings.dataset:
            warn(
                f"No copy of {workload.dataset} is in ./data, so synthetic tensors of its shape "
                "are timed, with no data loading. Add --download or --data-root to time real "
                "images."
            )
        elif workload.synthetic_data:
            warn("Synthetic batches are timed, so data loading is left out.")


class LayoutSweep:
    """Everything that is measured at one count of GPUs and nodes.

    Its share of the budget ends at `ends_s`, on the monotonic clock. The first three points may
    overrun that, but none starts after `last_start_s`.
    """

    def __init__(
        self, sweep: ProfileSweep, layout: RankLayout, ends_s: float, last_start_s: float
    ) -> None:
        self._settings, self._file, self._observer = sweep.settings, sweep.file, sweep.observer
        self._workload, self._script = sweep.spec.workload, sweep.spec.script
        self._hardware, self._cuda = sweep.spec.hardware, sweep.spec.hardware.device == "cuda"
        self._layouts, self._layout, self._gpus = sweep.layouts, layout, layout.gpus
        self._ends_s, self._last_start_s = ends_s, last_start_s
        self._local_ranks = len(layout.real.ranks_on(0))
        self._loader_limit = preflight.largest_loadable_batch(self._workload, self._local_ranks)
        self._workers = AllWorkers(sweep.spec, layout, sweep.channel, self._on_progress)
        self._tried: set[int] = set()
        self._script_overhead_s = 0.0
        """What a script's last point took beyond its timed steps."""
        self.where = device_count(layout.gpus, self._hardware.device, layout.nodes)
        if layout.basis == "emulated":
            self.where += " (emulated)"
        self._subject = ""
        """What is being measured, in the words of progress lines and errors."""

    def run(self, *, search: bool) -> None:
        """Measure points, a restart and collectives; with `search`, first the largest batch."""
        # The first layout that fits and the last bracket what a restart costs.
        timed = {RankLayout(one.gpus, one.nodes) for one in self._file.measurements.restarts}
        wants_restart = self._settings.restart_cost and self._layout not in timed
        real = [layout for layout in self._layouts if layout.basis == "measured"]
        wants_restart &= self._layout in (real[-1:] if timed else real)
        wants_collectives = True
        try:
            if search:
                self._find_largest_batch()
                self._workers.close()  # cuDNN would keep the trials' untuned plans
            self._warn_of_shared_memory()
            while (local_batch := self._next_batch()) is not None:
                result = self._time_point(local_batch, wants_restart)
                if result and wants_restart:
                    wants_restart = False
                    self._add_restart(result.restart)
                if len(self._points()) >= _LEAST_POINTS and wants_collectives:
                    wants_collectives = False
                    self._time_collectives()
            if wants_collectives:
                self._time_collectives()
        finally:
            self._workers.close()

    def needs_more_points(self) -> bool:
        """Whether too few batches were tried to tell how step time grows with the batch."""
        return len(self._points()) < _LEAST_POINTS and bool(self._candidates())

    def may_be_sharded(self) -> bool:
        """Whether the model is sharded, or is that of a script which has not yet shown."""
        if self._script:
            return bool(self._file.measurements.sharding) or not self._file.measurements.points
        return self._settings.strategy == "fsdp"

    def _points(self) -> list[Point]:
        points = (point for point in self._file.measurements.points if not point.recorded_on)
        return [point for point in points if (point.gpus, point.nodes, point.basis) == self._layout]

    def _candidates(self) -> list[int]:
        """The batches that may still be measured on this layout, smallest first."""
        if self._script and not self._script.takes_batch:
            own = next((point.local_batch for point in self._file.measurements.points), 1)
            return [own] if not (self._points() or self._tried) and self._may_fit(own) else []
        if len(self._tried) >= _LEAST_POINTS and not (self._points() or self._settings.batch_sizes):
            return []  # they all failed, so the batch is not the cause
        done = self._tried | {point.local_batch for point in self._points()}
        wanted = set(self._settings.batch_sizes or self._default_batches())
        return sorted(filter(self._may_fit, wanted - done))

    def _may_fit(self, local_batch: int) -> bool:
        sharded = self.may_be_sharded()
        for failure in self._file.measurements.failures:
            # More GPUs need more memory each under DDP, and less under FSDP.
            applies = failure.gpus >= self._gpus if sharded else failure.gpus <= self._gpus
            if failure.kind == "out_of_memory" and applies and local_batch >= failure.local_batch:
                return False
        return self._loader_limit is None or local_batch <= self._loader_limit

    def _default_batches(self) -> list[int]:
        """The batches to choose among. Those that fewer GPUs ran are preferred, for comparison."""
        limit = self._file.measurements.batch_limit
        earlier = {p.local_batch for p in self._file.measurements.points if p.gpus < self._gpus}
        are_enough = len(earlier) >= _LEAST_POINTS and self._may_fit(max(earlier))
        if self.may_be_sharded() and earlier and limit:
            earlier.add(2 * max(earlier))  # the shards are smaller here
        if are_enough:
            return sorted(earlier)
        least = 1 if self._workload.seq_len else grid.SMALLEST_BATCH
        return sorted({*earlier, *grid.default_batches(limit, self._cuda, least)})

    def _next_batch(self) -> int | None:
        """The two ends of the range first, then its widest gaps, then what the fit doubts most."""
        candidates, all_points = self._candidates(), self._file.measurements.points
        if not candidates:
            return None
        if self._settings.whole_grid or not (all_points or self._tried):
            return candidates[0]
        now_s, measured = time.monotonic(), [point.local_batch for point in self._points()]
        affordable = []
        for batch in candidates:
            # The second point must leave time for a third, between it and the first.
            reserved_s = self._cost_s(max(1, batch // 2)) if len(measured) == 1 else 0.0
            if now_s + self._cost_s(batch) + reserved_s <= self._ends_s:
                affordable.append(batch)
        if not (measured and affordable):
            may_overrun = self.needs_more_points() and now_s < self._last_start_s
            return candidates[0] if may_overrun else None
        if affordable[0] < min(measured):
            return affordable[0]
        if affordable[-1] > max(measured):
            return affordable[-1]
        if self.needs_more_points():
            return max(affordable, key=lambda batch: grid.distance(batch, measured))
        anywhere = [point.local_batch for point in all_points]
        farthest = max(affordable, key=lambda batch: grid.distance(batch, anywhere))
        if grid.distance(farthest, anywhere) > _WIDEST_GAP:
            return farthest
        return self._most_informative(affordable)

    def _most_informative(self, batches: list[int]) -> int | None:
        """The batch that would teach the fit most, or None once it is sure enough of them all."""
        points = self._file.measurements.points
        replica_gpus = max(point.replica_gpus for point in points)
        among = [self._layout.with_batch(batch, replica_gpus) for batch in batches]
        targets = [
            layout.with_batch(batch, replica_gpus)
            for layout in self._layouts
            for batch in self._default_batches()
        ]
        planner = PointPlanner(targets, points)
        pick = planner.pick([one for one in among if planner.log_sigma(one) > _GOOD_ENOUGH])
        return pick.local_batch if pick else None

    def _cost_s(self, local_batch: int) -> float:
        """A guess at the least time that a point at this batch would take."""
        step_s = grid.guess_step_s(self._file.measurements.points, local_batch)
        tuning_s = _TUNING_STEPS * step_s if self._cuda else 0.0
        # Several ranks run slower, and are timed with and without communication.
        timing_s = (1 if self._layout.real.gpus == 1 else 2) * max(_QUICKEST_POINT_S, 7 * step_s)
        return self._script_overhead_s + tuning_s + timing_s

    def _allowance_s(self, local_batch: int) -> float:
        """The time that the next point may spend on timed steps."""
        if self._settings.whole_grid:
            to_come = len(self._candidates())
        else:
            to_come = max(1, _LEAST_POINTS - len(self._points()))
        step_s = grid.guess_step_s(self._file.measurements.points, local_batch)
        fair_s = (self._ends_s - time.monotonic()) / to_come - _WARM_UP_STEPS * step_s
        if self._script:
            fair_s = max(fair_s - self._script_overhead_s, _QUICKEST_POINT_S)
        return min(fair_s, max(_POINT_S, _POINT_STEPS * step_s))

    def _time_point(self, local_batch: int, with_restart: bool) -> messages.PointResult | None:
        """Measure and save one point. If that fails, save the failure and return None."""
        is_chosen = self._script is None or self._script.takes_batch
        self._subject = f"batch {local_batch}" if is_chosen else "its own batch"
        try:
            self._workers.start()
            core_warnings = self._core_warnings()
            began_s = time.monotonic()
            request = messages.TimePoint(local_batch, self._allowance_s(local_batch), with_restart)
            result: messages.PointResult = self._workers.ask(request)
        except WorkerError as error:
            self._raise_if_in_user_code(error)
            kind, where = error.failure.kind, self._layout._asdict()
            failure = Failure(**where, local_batch=local_batch, kind=kind, message=str(error))
            self._file.add_failure(failure)
            self._observer.failed(failure)
            return None
        finally:
            self._tried.add(local_batch)
        warnings = (*result.point.warnings, *core_warnings)
        point = result.point.model_copy(update={"warnings": warnings})
        if self._script:
            timed_s = sum(point.step_times) + sum(point.no_sync_step_times)
            self._script_overhead_s = max(0.0, time.monotonic() - began_s - timed_s)
        self._file.add_facts(result.facts)
        if point.basis == "emulated":
            costs = CollectiveCosts(self._settings.networks, self._file.measurements)
            sharding = result.facts.sharding
            point = costs.priced(
                point, syncs_every_pass=bool(sharding and sharding.stage != "zero1")
            )
        self._observer.measured(self._file.add_point(point))
        return result

    def _raise_if_in_user_code(self, error: WorkerError) -> None:
        """A fault in the user's code ends the run, since every other point would fail alike."""
        if error.failure.traceback is not None:
            what = self._script.target if self._script else f"--model {self._settings.model}"
            message = f"{what} failed on {self.where}, {self._subject}: {error}"
            raise UserCodeError(message, error.failure.traceback) from None

    def _core_warnings(self) -> list[str]:
        threads, cores = self._local_ranks * self._workload.threads, self._hardware.cpu_cores
        if threads > cores:
            return [f"{threads} threads shared {cores} cores, which slows them. Use fewer --gpus."]
        if preflight.busy_core_warnings(self._workload, self._local_ranks):
            return ["other work kept the cores busy. Measure again without it, with --overwrite."]
        return []

    def _warn_of_shared_memory(self) -> None:
        most = self._loader_limit
        wanted = max(self._settings.batch_sizes or self._default_batches())
        if most is not None and most < wanted:
            text = preflight.shared_memory_message(self._workload, self._local_ranks, most, wanted)
            self._observer.warning(f"{self.where}: {text}")

    def _add_restart(self, restart: Restart | str | None) -> None:
        """Save the cost of a restart. A script gave it with its point; a recipe is asked now."""
        if restart is None:
            self._subject = "restart"
            try:
                restart = self._workers.ask(messages.TimeRestart(self._workers.start_s))
            except WorkerError as error:
                restart = str(error)
        if isinstance(restart, str):
            self._observer.warning(
                f"The cost of a restart could not be measured: {restart}. "
                "Give another --checkpoint-dir or a longer --timeout, or --no-restart-cost."
            )
        else:
            self._file.update(restarts=(*self._file.measurements.restarts, restart))

    def _time_collectives(self) -> None:
        """Time all-reduces by themselves, and under sharding the other two kinds that it uses."""
        saved, layout = self._file.measurements, self._layout
        if layout.real.gpus == 1 or not self._points() or not saved.gradient_bytes:
            return
        is_split = self.may_be_sharded() or any(point.tp > 1 for point in self._points())
        sizes = grid.message_sizes_bytes(saved.gradient_bytes, self._cuda, is_split)
        for kind, timings in saved.timed_collectives.items():
            if kind != "all_reduce" and not is_split:
                continue
            done = {one.size_bytes for one in timings if RankLayout(one.gpus, one.nodes) == layout}
            for size_bytes in (size for size in sizes if size not in done):
                self._subject = f"{kind.replace('_', '-')} of {size_bytes / 1e6:.3g} MB"
                try:
                    timings += (self._workers.ask(messages.TimeCollective(size_bytes, kind)),)
                except WorkerError as error:
                    self._observer.warning(f"The {self._subject} failed: {error}")
                    return
                self._file.update(**{kind: timings})

    def _find_largest_batch(self) -> None:
        """Search for the largest batch that fits, on the fewest GPUs that hold any."""
        limit, ends_s = self._file.measurements.batch_limit or BatchLimit(), self._ends_s
        if (limit.gpus or self._gpus) != self._gpus:
            if limit.fits or not self.may_be_sharded():
                return
            limit = BatchLimit()
        coarse = self._script is not None
        if self._script:  # its points need time to start too
            ends_s = (time.monotonic() + ends_s) / 2
        while time.monotonic() < ends_s and (trial := grid.next_trial(limit, coarse=coarse)):
            self._subject = f"does batch {trial} fit?"
            try:
                self._workers.ask(messages.TryBatch(trial))
                limit = BatchLimit(fits=trial, too_large=limit.too_large, gpus=self._gpus)
            except WorkerError as error:
                if error.failure.kind != "out_of_memory":
                    if not limit.fits:
                        self._raise_if_in_user_code(error)
                    self._observer.warning(f"The search ended at batch {trial}: {error}")
                    return
                limit = BatchLimit(fits=limit.fits, too_large=trial, gpus=self._gpus)
            self._file.update(batch_limit=limit)

    def _on_progress(self, activity: str) -> None:
        self._observer.working(f"{self.where}, {self._subject}: {activity}")
