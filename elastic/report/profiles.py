"""Fitted profiles and their predictions."""

from typing import Any

import numpy as np

from elastic.profiles.profile import Profile, layout_of
from elastic.report import terminal
from elastic.report.measurements import describe
from elastic.report.units import percent, short_time

_ROWS_SHOWN = 30


def devices_heading(profile: Profile) -> str:
    return "CPU\nworkers" if profile.device == "cpu" else "GPUs"


def print_fit(profile: Profile) -> None:
    origin = describe(profile.setup) if profile.setup else profile.source
    terminal.say(f"{profile.name}: {origin}", "bold")
    if points := profile.points:
        picks = np.linspace(0, len(points) - 1, min(len(points), _ROWS_SHOWN)).round().astype(int)
        shown = [points[pick] for pick in picks]
        at, _ = layout_of(*np.array([(p.gpus, p.nodes, p.local_batch) for p in shown]).T)
        terminal.print_table(
            [
                devices_heading(profile),
                *("nodes", "local\nbatch", "measured\nstep", "fitted\nstep"),
                *("fitted\ncompute", "fitted\ncomm.", "error"),
            ],
            (
                [
                    *map(str, (p.gpus, p.nodes, p.local_batch)),
                    *map(short_time, (p.step_time, step_s, compute_s, max(0, step_s - compute_s))),
                    f"{step_s / p.step_time - 1:+.1%}",
                ]
                for p, step_s, compute_s in zip(shown, *profile.model.times_s(at), strict=True)
            ),
        )
        if len(shown) < len(points):
            terminal.say(f"{len(shown)} of {len(points):,} configurations are shown.")
    if check := profile.validation:
        terminal.say(
            f"Cross-validated error: {percent(check.mean_error)} on average, "
            f"{percent(check.worst_error)} at worst ({check.points:,} points, {check.folds} folds)."
        )
    else:
        terminal.say("Cross-validated error: unknown, since that takes three points or more.")
    if far := [f"({p.gpus}, {p.nodes}, {p.local_batch})" for p in points if p.outlier]:
        terminal.say(
            f"Outliers, where predictions follow the model and not the row: {len(far)}. As (gpus, "
            f"nodes, local_batch): {', '.join(far[:10])}{', ...' * (len(far) > 10)}"
        )
    terminal.print_notes("Assumed:", profile.assumptions)


def fit_summary(profile: Profile) -> dict[str, Any]:
    fields = {"name", "source", "device", "coverage", "validation", "assumptions"}
    return profile.model_dump(mode="json", include=fields)


def print_predictions(profile: Profile, rows: list[dict[str, Any]]) -> None:
    terminal.print_table(
        [devices_heading(profile), "nodes", "local batch", "step", "90% interval", "basis"],
        (
            [
                *(str(row[name]) for name in ("gpus", "nodes", "local_batch")),
                short_time(row["step_time"]),
                f"{short_time(row['low'])} to {short_time(row['high'])}",
                row["basis"],
            ]
            for row in rows
        ),
    )
    if any(row["basis"] == "assumed" for row in rows):
        terminal.print_notes("Assumed:", profile.assumptions)
