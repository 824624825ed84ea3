"""Lightning's means over an epoch, kept the same however its steps are shared out.

A scheduler or early stopping may go by such a mean, so it bears on what a job learns.
"""

from typing import Any, TypeAlias

from elastic.live.training.ranks import Ranks

Totals: TypeAlias = dict[str, tuple[float, float]]
"""By metric: the sum of each value times its samples, and the sum of the samples."""


class LoggedMeans:
    def __init__(self, trainer: Any, ranks: Ranks) -> None:
        self._trainer, self._ranks = trainer, ranks

    def own(self) -> Totals:
        """This rank's, in the epoch so far."""
        return {
            key: (float(one.value), float(one.cumulated_batch_size))
            for key, one in self._metrics().items()
            if not one.has_reset
        }

    def of_all_ranks(self) -> Totals:
        return summed(*self._ranks.gather(self.own()))

    def replace(self, totals: Totals) -> None:
        for key, one in self._metrics().items():
            if not one.has_reset:
                value, samples = totals.get(key, (0.0, 0.0))
                one.value = one.value.new_tensor(value)
                one.cumulated_batch_size = one.cumulated_batch_size.new_tensor(samples)

    def _metrics(self) -> dict[str, Any]:
        logged = self._trainer.fit_loop.epoch_loop._results
        return {
            key: one
            for key, one in logged.items()
            if one.is_tensor and one.meta.on_epoch and one.meta.is_mean_reduction
        }


def summed(*parts: Totals) -> Totals:
    totals: Totals = {}
    for part in parts:
        for key, (value, samples) in part.items():
            value_so_far, samples_so_far = totals.get(key, (0.0, 0.0))
            totals[key] = value_so_far + value, samples_so_far + samples
    return totals
