"""What the profiler measured and what `elastic doctor` found, for the terminal."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import get_args

from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from elastic.common.formatting import counted, figure, format_short_duration, percent, size
from elastic.profiler import Check, Observer
from elastic.profiles.measurements import (
    Failure,
    Measurements,
    Point,
    PointBasis,
    Restart,
    Setup,
    device_count,
)
from elastic.report import terminal
from elastic.report.grid import Grid

STRATEGY_NAMES = {"fsdp": "FSDP", "zero1": "ZeRO-1", "zero2": "ZeRO-2"}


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
        self._device: str | None = None

    def started(self, measurements: Measurements, budget_s: float | None) -> None:
        if setup := measurements.setup:
            self._device = setup.hardware.device
            within = f", with a budget of {budget_s:g} s" if budget_s else ""
            self._tell(f"Profiling {describe(setup)}{within}.")
        self._saved = len(measurements.points)
        if self._saved:
            self._tell(f"Resuming, with {counted(self._saved, 'point')} already measured.")

    def working(self, activity: str) -> None:
        self.live.update(self._task, description=f"{self._saved} saved. {activity}")

    def measured(self, point: Point) -> None:
        self._saved += 1
        unit = "tokens/s" if point.tokens_per_s else "samples/s"
        speed = f"{figure(point.tokens_per_s or point.samples_per_s)} {unit}"
        if point.mfu:
            speed += f", MFU {percent(point.mfu)}"
        if point.basis == "emulated":
            speed += ", with predicted communication"
        step = format_short_duration(point.step_time)
        self._tell(f"{_where(point, self._device)}: {step} a step, {speed}")
        for warning in point.warnings:
            self.warning(f"{_where(point, self._device)}: {warning}")

    def failed(self, failure: Failure) -> None:
        self.warning(_failure_in_words(failure, self._device))

    def warning(self, message: str) -> None:
        terminal.warn(message, screen=self.live.console)

    def _tell(self, text: str) -> None:
        terminal.tell(text, screen=self.live.console)


def devices_heading(device: str | None) -> str:
    """The heading of a column of device counts."""
    return "CPU\nworkers" if device == "cpu" else "GPUs"


def describe(setup: Setup) -> str:
    """A phrase for what was trained, how, and on which device."""
    workload, hardware = setup.workload, setup.hardware
    data = f"synthetic {workload.dataset}" if workload.synthetic_data else workload.dataset
    where = f"CPU ({hardware.device_name})" if hardware.device == "cpu" else hardware.device_name
    details = (
        workload.image_size and f"{workload.image_size} px",
        workload.seq_len and f"{workload.seq_len} tokens",
        "PyTorch's default precision" if workload.precision == "default" else workload.precision,
        workload.compile and "compiled",
        STRATEGY_NAMES.get(workload.strategy),
        workload.tp > 1 and f"tp {workload.tp}",
        workload.lora_rank and f"LoRA of rank {workload.lora_rank}",
        workload.checkpointing != "none" and f"{workload.checkpointing} checkpointing",
    )
    return f"{workload.model} on {data} ({', '.join(str(d) for d in details if d)}), on {where}"


def restart_in_words(restart: Restart, device: str | None) -> str:
    """A sentence on how long a restart took, and its parts."""
    parts = {
        f"save {size(restart.checkpoint_bytes)}": restart.checkpoint_s,
        "start": restart.start_s,
        "load": restart.load_s,
        "warm up": restart.first_step_s,
    }
    each = ", ".join(f"{format_short_duration(time_s)} to {part}" for part, time_s in parts.items())
    devices = device_count(restart.gpus, device, restart.nodes)
    return f"A restart on {devices} took {format_short_duration(restart.total_s)}: {each}."


def print_measurements(measurements: Measurements) -> None:
    """Print all that a measurement file holds: timings, resources, all-reduces and failures."""
    setup, points = measurements.setup, measurements.points
    device = setup.hardware.device if setup else None
    shows_nodes = any(point.nodes > 1 for point in points)

    def place(gpus: int, nodes: int) -> dict[str, str]:
        return {devices_heading(device): str(gpus), "nodes": str(nodes) if shows_nodes else ""}

    if setup:
        title = "Measured" if any(p.basis == "measured" for p in points) else "Emulated"
        terminal.say(f"{title}: {describe(setup)}", style="bold")
    for basis in get_args(PointBasis):
        if own := [point for point in points if point.basis == basis]:
            if basis == "emulated":
                terminal.say(*_emulation_in_words(own, device))
            terminal.print_table(Grid.of([place(p.gpus, p.nodes) | _timing_cells(p) for p in own]))
    if any(point.steady is False for point in points):
        terminal.say("* Its time ran out before the mean was steady to 1%.")
    passes = max((point.passes for point in points), default=1)
    if passes > 1:
        terminal.say(
            f"The script accumulates up to {passes} batches for each step of its optimizer. A step "
            "here is one batch, with the communication and the optimizer that end such a series. "
            "The speeds are those of the whole series."
        )
    terminal.say(*_work_in_words(measurements))
    for flags in dict.fromkeys(point.precision_flags for point in points):
        if flags and (device == "cuda" or {flags.mkldnn_matmul, flags.mkldnn_conv} != {"ieee"}):
            terminal.say(f"On fp32 tensors, PyTorch was set to use {flags.in_words(device)}.")
    if points and device == "cuda":
        terminal.print_table(Grid.of([place(p.gpus, p.nodes) | _usage_cells(p) for p in points]))

    for kind, timings in measurements.timed_collectives.items():
        rows = []
        for one in sorted(timings, key=lambda t: (t.gpus, t.nodes, t.size_bytes)):
            what = "gradients, " if one.size_bytes == measurements.gradient_bytes else ""
            cells = {
                f"{kind.replace('_', '-')} of": what + size(one.size_bytes),
                "time": format_short_duration(one.time_s),
                "algbw, GB/s": figure(one.algbw_gb_per_s),
                "busbw, GB/s": figure(one.busbw_gb_per_s),
            }
            rows.append(place(one.gpus, one.nodes) | cells)
        if rows:
            terminal.print_table(Grid.of(rows))
    for restart in measurements.restarts:
        terminal.say(restart_in_words(restart, device))
    if limit := measurements.batch_limit:
        beyond = f"{limit.too_large} does not" if limit.too_large else "no larger one was tried"
        on = (
            f" on {device_count(limit.gpus, device)}"
            if measurements.sharding and limit.gpus
            else ""
        )
        terminal.say(f"Largest local batch found to fit{on}: {limit.fits} ({beyond}).")
    terminal.print_notes("Failed:", [_failure_in_words(f, device) for f in measurements.failures])


def _emulation_in_words(points: Sequence[Point], device: str | None) -> Iterator[str]:
    yield (
        f"These are emulated on {device_count(1, device)}. Compute and memory are measured, on the "
        "first rank. Communication is predicted, and so are the step and the speeds."
    )
    if networks := list(dict.fromkeys(point.network for point in points if point.network)):
        yield f"That assumes {max(networks, key=len)}. --network names the real links."


def _work_in_words(measurements: Measurements) -> Iterator[str]:
    """Sentences on what the table cannot show of the work: padding, and shared batches."""
    points = measurements.points
    if padding := max((point.padding_share or 0 for point in points), default=0):
        yield (
            f"A sample has {figure(measurements.tokens_per_sample)} real tokens on average. Up to "
            f"{percent(padding, 0)} of a batch is padding, which is not counted."
        )
    if any(point.layout for point in points):
        yield (
            "Ranks that share a batch count it once, so the local batch is that of a replica. In a "
            "real run, their communication with each other is within compute."
        )


def _timing_cells(point: Point) -> dict[str, str]:
    def share(part_s: float | None) -> str:
        return "unknown" if part_s is None else percent(part_s / point.step_time, 0)

    return {
        "layout": point.layout or "",
        "local\nbatch": _batch_text(point),
        "step": format_short_duration(point.step_time) + ("*" if point.steady is False else ""),
        "IQR": "" if point.step_time_iqr is None else share(point.step_time_iqr),
        "samples/s": figure(point.samples_per_s),
        "tokens/s": figure(point.tokens_per_s),
        "MFU": percent(point.mfu, 0),
        "compute": share(point.compute_time),
        "comm.": share(point.sync_time),
        "data": share(point.data_time),
    }


def _batch_text(point: Point) -> str:
    mean = point.mean_batch
    return f"{point.local_batch} (mean {figure(mean)})" if mean else str(point.local_batch)


def _usage_cells(point: Point) -> dict[str, str]:
    return {
        "basis": "emulated" if point.basis == "emulated" else "",
        "local\nbatch": str(point.local_batch),
        "peak memory": size(point.peak_memory_bytes),
        "power, W": figure(point.power_w),
        "J a step": figure(point.step_energy_j),
        "utilisation": percent(point.utilisation, 0),
    }


def _where(at: Point | Failure, device: str | None) -> str:
    emulated = " (emulated)" if at.basis == "emulated" else ""
    return f"{device_count(at.gpus, device, at.nodes)}{emulated}, batch {at.local_batch}"


def _failure_in_words(failure: Failure, device: str | None) -> str:
    if failure.kind == "out_of_memory":
        return f"{_where(failure, device)}: out of memory, so larger batches are left out"
    return f"{_where(failure, device)}: {failure.kind}: {failure.message}"


_STYLES = {"ok": "", "warning": "yellow", "problem": "bold red"}


def print_checks(checks: Sequence[Check]) -> None:
    """Print each check with its fix. One that holds on several nodes is printed once."""
    nodes_of = defaultdict(list)
    for check in checks:
        nodes_of[replace(check, node=0)].append(str(check.node))
    all_nodes = len({check.node for check in checks})
    for check, nodes in nodes_of.items():
        line = f"{check.status:8}{check.subject}: {check.finding}"
        if len(nodes) < all_nodes and check.subject != "all-reduce":
            line += f" (node {', '.join(nodes)})"
        terminal.say(line, style=_STYLES[check.status])
        if check.fix:
            terminal.say(f"{'':8}Fix: {check.fix}")
    problems = sum(check.status == "problem" for check in nodes_of)
    terminal.say(f"Problems: {problems}." if problems else "No problem was found.", style="bold")
