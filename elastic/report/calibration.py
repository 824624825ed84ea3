"""The table that shows how like its log a fitted workload is."""

from elastic.report.grid import Grid
from elastic.report.units import figure
from elastic.traces import Calibration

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
