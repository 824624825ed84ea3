"""A profiling run: its progress, and the tables at its end."""

from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from elastic.common.phrases import counted
from elastic.profiler import Observer
from elastic.profiles.measurements import (
    Device,
    Failure,
    Measurements,
    Point,
    Restart,
    Setup,
    device_count,
)
from elastic.report import terminal
from elastic.report.units import figure, percent, short_time, size


class ProgressDisplay(Observer):
    """A line for each point on standard error, under a live status line on a terminal."""

    def __init__(self) -> None:
        screen = terminal.console(stderr=True)
        self.live = Progress(
            SpinnerColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
            console=screen,
            transient=True,
            refresh_per_second=2,  # drawing takes CPU time from the workers
            disable=not screen.is_terminal,
        )
        self._task = self.live.add_task("", total=None)
        self._saved = 0
        self._device: Device | None = None

    def started(self, measurements: Measurements, budget_s: float | None) -> None:
        if setup := measurements.setup:
            self._device = setup.hardware.device
            within = f", with a budget of {budget_s:g} s" if budget_s else ""
            self._tell(f"Profiling {describe(setup)}{within}.")
        self._saved = len(measurements.points)
        if count := self._saved:
            self._tell(f"Resuming, with {counted(count, 'point')} already measured.")

    def working(self, activity: str) -> None:
        self.live.update(self._task, description=f"{self._saved} saved. {activity}")

    def measured(self, point: Point) -> None:
        self._saved += 1
        unit = "tokens/s" if point.tokens_per_s else "samples/s"
        speed = f"{figure(point.tokens_per_s or point.samples_per_s)} {unit}"
        self._tell(f"{self._where(point)}: {short_time(point.step_time)} a step, {speed}")
        for warning in point.warnings:
            self.warning(f"{self._where(point)}: {warning}")

    def failed(self, failure: Failure) -> None:
        self.warning(f"{self._where(failure)}: {_cause(failure)}")

    def warning(self, message: str) -> None:
        terminal.warn(message, self.live.console)

    def _tell(self, text: str) -> None:
        terminal.tell(text, screen=self.live.console)

    def _where(self, at: Point | Failure) -> str:
        return f"{device_count(at.gpus, self._device, at.nodes)}, batch {at.local_batch}"


def devices_heading(device: str | None) -> str:
    return "CPU\nworkers" if device == "cpu" else "GPUs"


def describe(setup: Setup) -> str:
    workload, hardware = setup.workload, setup.hardware
    data = f"synthetic {workload.dataset}" if workload.synthetic_data else workload.dataset
    where = f"CPU ({hardware.device_name})" if hardware.device == "cpu" else hardware.device_name
    details = (
        workload.image_size and f"{workload.image_size} px",
        workload.seq_len and f"{workload.seq_len} tokens",
        "PyTorch's default precision" if workload.precision == "default" else workload.precision,
        workload.compile and "compiled",
        workload.strategy == "fsdp" and "FSDP",
    )
    return f"{workload.model} on {data} ({', '.join(str(d) for d in details if d)}), on {where}"


def restart_in_words(restart: Restart, device: str | None) -> str:
    parts = {
        f"save {size(restart.checkpoint_bytes)}": restart.checkpoint_s,
        "start": restart.start_s,
        "load": restart.load_s,
        "warm up": restart.first_step_s,
    }
    return (
        f"A restart on {device_count(restart.gpus, device, restart.nodes)} took "
        f"{short_time(restart.total_s)}: "
        + ", ".join(f"{short_time(time_s)} to {part}" for part, time_s in parts.items())
        + "."
    )


def print_measurements(measurements: Measurements) -> None:
    setup = measurements.setup
    device = setup.hardware.device if setup else None
    workers = devices_heading(device)
    is_spread = any(point.nodes > 1 for point in measurements.points)
    if setup:
        terminal.say(f"Measured: {describe(setup)}", "bold")
    terminal.print_table(
        [
            workers,
            "nodes",
            "local\nbatch",
            "step",
            "IQR",
            "samples/s",
            "tokens/s",
            "compute",
            "comm.",
            "data",
        ],
        (
            [
                str(p.gpus),
                str(p.nodes) * is_spread,
                str(p.local_batch),
                short_time(p.step_time) + ("*" if p.steady is False else ""),
                percent(p.step_time_iqr and p.step_time_iqr / p.step_time, 0),
                figure(p.samples_per_s),
                figure(p.tokens_per_s),
                *(_share(part_s, p) for part_s in (p.compute_time, p.sync_time, p.data_time)),
            ]
            for p in measurements.points
        ),
    )
    if any(point.steady is False for point in measurements.points):
        terminal.say("* Its time ran out before the mean was steady to 1%.")
    if (passes := max((point.passes for point in measurements.points), default=1)) > 1:
        terminal.say(
            f"The script accumulates up to {passes} batches for each step of its optimizer. A step "
            "here is one batch, with the communication that ends such a series."
        )
    for flags in dict.fromkeys(point.precision_flags for point in measurements.points):
        if flags and (device == "cuda" or {flags.mkldnn_matmul, flags.mkldnn_conv} != {"ieee"}):
            terminal.say(f"On fp32 tensors, PyTorch was set to use {flags.in_words(device)}.")
    if device == "cuda":
        terminal.print_table(
            [
                workers,
                "nodes",
                "local\nbatch",
                "peak memory",
                "power, W",
                "J a step",
                "utilisation",
            ],
            (
                [
                    str(p.gpus),
                    str(p.nodes) * is_spread,
                    str(p.local_batch),
                    size(p.peak_memory_bytes),
                    figure(p.power_w),
                    figure(p.step_energy_j),
                    percent(p.utilisation, 0),
                ]
                for p in measurements.points
            ),
        )
    if measurements.all_reduce:
        terminal.print_table(
            [workers, "nodes", "all-reduce of", "time", "algbw, GB/s", "busbw, GB/s"],
            (
                [
                    str(t.gpus),
                    str(t.nodes) * is_spread,
                    ("gradients, " * (t.size_bytes == measurements.gradient_bytes))
                    + size(t.size_bytes),
                    short_time(t.time_s),
                    figure(t.algbw_gb_per_s),
                    figure(t.busbw_gb_per_s),
                ]
                for t in sorted(
                    measurements.all_reduce, key=lambda t: (t.gpus, t.nodes, t.size_bytes)
                )
            ),
        )
    for restart in measurements.restarts:
        terminal.say(restart_in_words(restart, device))
    if limit := measurements.batch_limit:
        beyond = f"{limit.too_large} does not" if limit.too_large else "no larger one was tried"
        terminal.say(f"Largest local batch found to fit: {limit.fits} ({beyond}).")
    terminal.print_notes(
        "Failed:",
        (
            f"{device_count(f.gpus, device, f.nodes)}, batch {f.local_batch}: {_cause(f)}"
            for f in measurements.failures
        ),
    )


def _share(part_s: float | None, point: Point) -> str:
    return "unknown" if part_s is None else percent(part_s / point.step_time, 0)


def _cause(failure: Failure) -> str:
    if failure.kind == "out_of_memory":
        return "out of memory, so larger batches are left out"
    return f"{failure.kind}: {failure.message}"
