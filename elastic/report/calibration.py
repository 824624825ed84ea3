"""How like its log a fitted workload is."""

from elastic.report.grid import Grid
from elastic.report.units import figure
from elastic.traces import Calibration

EXPLANATION = (
    "Each row is fitted on one half of the jobs and scored on the other: a random half, the later "
    "half, and the random half with Poisson arrivals. KS is the two-sample Kolmogorov-Smirnov "
    "statistic, and EMD the earth mover's distance. Burstiness is the deviation over the mean of "
    "hourly counts."
)


def calibration_grid(found: Calibration) -> Grid:
    units = {"gaps": "s", "sizes": found.spec.size_unit, "durations": "s"}
    names = list(found.scores["random half"].distances)
    headers = [f"{name}\n{part}" for name in names for part in ("KS", f"EMD, {units[name]}")]
    rows = [
        [
            split,
            *(cell for d in score.distances.values() for cell in (f"{d.ks:.3f}", figure(d.emd))),
            figure(score.burstiness),
            figure(score.real_burstiness),
        ]
        for split, score in found.scores.items()
    ]
    return Grid(["scored on", *headers, "burstiness\ngenerated", "burstiness\nreal"], rows, left=1)
