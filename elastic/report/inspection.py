"""The summary of a job log."""

from collections.abc import Callable, Mapping

from elastic.common.phrases import counted, first_few
from elastic.report import terminal
from elastic.report.units import figure, long_time, percent
from elastic.sched import Inspection

_MODELS_SHOWN = 8


def print_inspection(found: Inspection) -> None:
    users = f" by {counted(found.users, 'user')}" if found.users else ""
    first = f" from {found.first_submit[:16].replace('T', ' ')}" if found.first_submit else ""
    terminal.say(
        f"{found.source}: {counted(found.usable, 'job')} to replay, of {found.jobs:,}", "bold"
    )
    terminal.say(
        f"They were submitted{users} over {long_time(found.span_s)}{first}, "
        f"and took {figure(found.gpu_hours)} GPU-hours."
    )
    for why, count in found.skipped_by_reason.items():
        terminal.say(f"Left out, {why}: {count:,}")
    terminal.print_table(
        ["", "mean", "median", "90%", "99%", "most"],
        [
            _row("Demand, GPUs", found.demand_gpus, lambda n: figure(n) if n % 1 else f"{n:,.0f}"),
            _row("Duration", found.duration_s, long_time),
            *(
                [_row("Wait in the log", found.logged_wait_s, long_time)]
                if found.logged_wait_s
                else []
            ),
        ],
        left=1,
    )
    terminal.say("Demand is the GPUs that would be in use if no job ever waited.")
    terminal.print_table(
        ["GPUs a job", "jobs", "of jobs", "of GPU-hours", "median duration"],
        (
            [
                f"{size.min_gpus:,}" + f"-{size.max_gpus:,}" * (size.max_gpus > size.min_gpus),
                f"{size.jobs:,}",
                percent(size.jobs / found.usable),
                percent(size.gpu_hours / found.gpu_hours if found.gpu_hours else None),
                long_time(size.median_duration_s),
            ]
            for size in found.sizes
        ),
    )
    bursts = found.burstiness
    terminal.say(
        f"Arrivals: {figure(bursts.jobs_per_hour)} an hour, and {bursts.busiest_hour_jobs:,} in "
        "the busiest."
    )
    for what, cv, poisson in (
        ("hourly counts", bursts.hourly_cv, bursts.poisson_hourly_cv),
        ("gaps", bursts.gap_cv, 1.0),
    ):
        if cv is not None:
            terminal.say(
                f"Burstiness of {what} (deviation over mean): {cv:.2f}; "
                f"Poisson arrivals would give {poisson:.2f}."
            )
    if models := [f"{name} ({count:,})" for name, count in found.jobs_by_model.items()]:
        terminal.say(f"Models: {first_few(models, _MODELS_SHOWN)}.")
    terminal.print_notes("Assumed:", found.assumptions)


def _row(label: str, spread: Mapping[str, float], spell: Callable[[float], str]) -> list[str]:
    return [label, *map(spell, spread.values())]
