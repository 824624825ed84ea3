"""Repeats of one configuration that disagree: how much less is known, and what to say."""

from collections.abc import Sequence
from statistics import median

import numpy as np

from elastic.phrases import counted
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


def about_repeats(points: Sequence[MergedPoint], device: str | None) -> list[str]:
    ranges = [(ends, point) for point in points if (ends := point.repeat_range_s)]
    if not ranges:
        return []
    (quick_s, slow_s), worst = max(ranges, key=lambda one: one[0][1] / one[0][0])
    return [
        f"repeats differ {slow_s / quick_s:.1f}-fold at batch {worst.local_batch} on "
        f"{device_count(worst.gpus, device, worst.nodes)}, from {quick_s:.3g} to {slow_s:.3g} s. "
        f"They disagree at {counted(len(ranges), 'point')} of {len(points):,}, where the median is "
        "used with a wide interval. If they are of different hardware or settings, fit each apart."
    ]
