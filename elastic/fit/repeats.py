"""Repeats of one configuration that disagree: how much less is known, and what to say."""

from collections.abc import Iterator, Sequence
from statistics import median

import numpy as np

from elastic.common.diagnostics import WARNING, Diagnostic
from elastic.profiles.measurements import device_count
from elastic.profiles.model import HEAVY_TAILS, ScalingModel
from elastic.profiles.profile import Z90, MergedPoint

_DISAGREEING_RATIO = 1.25


def disagreement_s(times_s: Sequence[float]) -> tuple[float, float] | None:
    """The quickest and the slowest, if they are far apart. Of many, the middle 90% count."""
    quick_s, slow_s = np.quantile(times_s, [0.05, 0.95], method="nearest").tolist()
    return (quick_s, slow_s) if slow_s > _DISAGREEING_RATIO * quick_s else None


def with_scatter(model: ScalingModel, points: Sequence[MergedPoint]) -> ScalingModel:
    """If repeats usually disagree, so would those of a point that was run once, or never."""
    distances = [
        float(np.abs(np.log(np.divide(p.repeat_range_s or p.step_time, p.step_time))).max())
        for p in points
        if p.repeats > 1
    ]
    if not distances or not (usual := median(distances)):
        return model
    noise = float(np.hypot(model.step_noise, usual / Z90 / HEAVY_TAILS))
    return model.model_copy(update={"step_noise": noise})


def about_repeats(points: Sequence[MergedPoint], device: str | None) -> Iterator[Diagnostic]:
    """A warning that quotes the point whose repeats disagree the most, if any do."""
    if ranges := [(ends, point) for point in points if (ends := point.repeat_range_s)]:
        (quick_s, slow_s), worst = max(ranges, key=lambda one: one[0][1] / one[0][0])
        where = {
            "batch": worst.local_batch,
            "devices": device_count(worst.gpus, device, worst.nodes),
        }
        times = {"quick_s": quick_s, "slow_s": slow_s, "ratio": slow_s / quick_s}
        yield Diagnostic(
            "fit.repeats_differ", WARNING, count=len(ranges), points=len(points), **where, **times
        )
