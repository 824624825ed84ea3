"""What a log holds, and how well a workload that was fitted to it matches, for the terminal."""

from elastic.common.formatting import counted, figure, first_few, format_duration, percent
from elastic.report import terminal
from elastic.report.grid import Grid
from elastic.sched import Inspection
from elastic.traces import Calibration

_MODELS_SHOWN = 8


def print_inspection(log: Inspection) -> None:
    """Print a log's jobs, their demand, durations, sizes and arrivals, and what was assumed."""
    users = f" by {counted(log.users, 'user')}" if log.users else ""
    since = f" from {log.first_submit[:16].replace('T', ' ')}" if log.first_submit else ""
    headline = f"{log.source}: {counted(log.usable, 'job')} to replay, of {log.jobs:,}"
    terminal.say(headline, style="bold")
    terminal.say(
        f"They were submitted{users} over {format_duration(log.span_s)}{since}, "
        f"and took {figure(log.gpu_hours)} GPU-hours."
    )
    for why, count in log.skipped_by_reason.items():
        terminal.say(f"Left out, {why}: {count:,}")
    terminal.print_table(_distributions_grid(log))
    terminal.say("Demand is the GPUs that would be in use if no job ever waited.")
    terminal.print_table(_sizes_grid(log))
    bursts = log.burstiness
    rate, busiest = figure(bursts.jobs_per_hour), bursts.busiest_hour_jobs
    terminal.say(f"Arrivals: {rate} an hour, and {busiest:,} in the busiest.")
    _print_burstiness("hourly counts", bursts.hourly_cv, bursts.poisson_hourly_cv)
    _print_burstiness("gaps", bursts.gap_cv, 1.0)
    if models := [f"{name} ({count:,})" for name, count in log.jobs_by_model.items()]:
        terminal.say(f"Models: {first_few(models, _MODELS_SHOWN)}.")
    terminal.print_notes("Assumed:", log.assumptions)


def _distributions_grid(log: Inspection) -> Grid:
    demand = [figure(gpus) if gpus % 1 else f"{gpus:,.0f}" for gpus in log.demand_gpus.values()]
    rows = [["Demand, GPUs", *demand], ["Duration", *map(format_duration, log.duration_s.values())]]
    if log.logged_wait_s:
        rows.append(["Wait in the log", *map(format_duration, log.logged_wait_s.values())])
    return Grid(["", "mean", "median", "90%", "99%", "most"], rows, left=1)


def _sizes_grid(log: Inspection) -> Grid:
    rows = []
    for size in log.sizes:
        gpus = f"{size.min_gpus:,}"
        if size.max_gpus > size.min_gpus:
            gpus += f"-{size.max_gpus:,}"
        of_jobs = percent(size.jobs / log.usable)
        of_hours = percent(size.gpu_hours / log.gpu_hours if log.gpu_hours else None)
        rows.append(
            [gpus, f"{size.jobs:,}", of_jobs, of_hours, format_duration(size.median_duration_s)]
        )
    return Grid(["GPUs a job", "jobs", "of jobs", "of GPU-hours", "median duration"], rows)


def _print_burstiness(what: str, variation: float | None, if_poisson: float | None) -> None:
    if variation is not None:
        terminal.say(
            f"Burstiness of {what} (deviation over mean): {variation:.2f}; "
            f"Poisson arrivals would give {if_poisson:.2f}."
        )


EXPLANATION = (
    "Each row is fitted on one half of the jobs and scored on the other: a random half, the later "
    "half, and the random half with Poisson arrivals. KS is the two-sample Kolmogorov-Smirnov "
    "statistic, and EMD the earth mover's distance. Burstiness is the deviation over the mean of "
    "hourly counts."
)


def calibration_grid(calibration: Calibration) -> Grid:
    """A row for each way that the fit was scored, with its distances and its burstiness."""
    units = {"gaps": "s", "sizes": calibration.spec.size_unit, "durations": "s"}
    headers = ["scored on"]
    for name in calibration.scores["random half"].distances:
        headers += [f"{name}\nKS", f"{name}\nEMD, {units[name]}"]
    rows = []
    for split, score in calibration.scores.items():
        row = [split]
        for distance in score.distances.values():
            row += [f"{distance.ks:.3f}", figure(distance.emd)]
        rows.append([*row, figure(score.burstiness), figure(score.real_burstiness)])
    return Grid([*headers, "burstiness\ngenerated", "burstiness\nreal"], rows, left=1)
