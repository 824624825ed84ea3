"""The gradient noise scale (McCandlish et al., 2018), from the gradients that training computes.

With m batches of b samples to a step, over all ranks, let s be the mean squared norm of this
rank's own batch gradients, and g the squared norm of the mean of all m. Then (m g - s) / (m - 1)
estimates the true gradient's squared norm, and b m (s - g) / (m - 1) one sample's variance. The
scale is the second over the first, each summed over many steps. No rank has to be asked anything.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import mode
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from elastic.common.errors import InputError
from elastic.common.files import atomic_writer, lock_for
from elastic.common.tables import read_table, write_table

_PHASES = 10
_LEAST_SAMPLES = 10
_SAMPLES_A_SAVE = 50
_COLUMNS = ("progress", "batch", "noise_scale")


class _Sample(NamedTuple):
    """The gradients' norms at one step of the optimizer."""

    step: int
    passes: int
    norms: Tensor
    """The s and g of the module's formula, still on the device."""


class NoiseProbe:
    """Estimates the noise scale in each tenth of the training, and saves it to `path`.

    Its hooks are in place for one step in `every`, so the other steps run at full speed.
    """

    def __init__(
        self,
        path: Path,
        weights: Sequence[Tensor],
        ranks: int,
        local_batch: int,
        every: int,
        first_step: int,
        total_steps: int | None,
    ) -> None:
        self._path, self._weights, self._ranks = path, weights, ranks
        self._local_batch, self._every = local_batch, every
        self._first_step, self._total_steps = first_step, total_steps
        self._step = first_step
        self._hooks: list[Any] = []
        self._own: list[Tensor] = []
        self._total: Tensor | None = None
        self._passes, self._is_in_backward = 0, False
        self._fault: Exception | None = None
        self._pending: list[_Sample] = []
        self._read: list[tuple[float, ...]] = []

    def step(self) -> Callable[[], None] | None:
        """Call after each step of the optimizer. At times it returns a function that saves."""
        if self._fault:
            raise self._fault
        self._step += 1
        if self._total is not None:
            own, mean = torch.stack(self._own).square().sum(), self._total / self._passes
            norms = torch.stack([own / self._passes, mean.square()])
            self._pending.append(_Sample(self._step, self._passes, norms))
        self.detach()
        if (self._step - self._first_step - 1) % self._every == 0:
            self._hooks = [weight.register_hook(self._on_gradient) for weight in self._weights]  # type: ignore[no-untyped-call]
        if len(self._pending) < _SAMPLES_A_SAVE:
            return None
        pending, self._pending = self._pending, []
        return partial(self._save, pending, is_last=False)

    def detach(self) -> None:
        """Take the hooks off the weights, and forget the step under way."""
        while self._hooks:
            self._hooks.pop().remove()
        self._own, self._total, self._passes, self._is_in_backward = [], None, 0, False

    def finish(self) -> None:
        """Save the estimate at the end of the run. Raises if there were too few samples."""
        self._save(self._pending, is_last=True)

    def _save(self, pending: Sequence[_Sample], *, is_last: bool) -> None:
        """Reading the samples waits for the device, so this belongs in another thread."""
        self._read += [(one.step, one.passes, *one.norms.tolist()) for one in pending]
        finite = [row for row in self._read if math.isfinite(sum(row))]  # fp16 overflows at times
        usual_passes = mode(row[1] for row in finite) if finite else 1
        steps, _, own, mean = np.array([r for r in finite if r[1] == usual_passes]).reshape(-1, 4).T
        batches, scales = self._ranks * int(usual_passes), {}
        if len(steps) and (batches == 1 or np.allclose(own, mean, rtol=1e-5, atol=0)):
            raise InputError(
                "the noise scale needs gradients from several batches a step: "
                "use DistributedDataParallel, or accumulate."
            )
        if len(steps):
            signal = (batches * mean - own) / (batches - 1)
            variance = self._local_batch * batches * (own - mean) / (batches - 1)
            scales = _by_phase(steps / (self._total_steps or steps[-1]), signal, variance)
        if is_last and not scales:
            raise InputError(
                f"{len(steps)} samples are too few for a noise scale. Train for longer, or lower "
                "noise_every."
            )
        since = self._first_step / self._total_steps if self._total_steps else 0.0
        if scales:
            _write_rows(self._path, batches * self._local_batch, since, scales)

    def _on_gradient(self, gradient: Tensor) -> None:
        """Note the norm of this batch's own gradient, before it is accumulated or averaged."""
        try:
            self._own.append(_norm(gradient))
            if not self._is_in_backward:
                self._is_in_backward = True
                # Queued twice over, to come after DDP has written back the averaged gradients.
                _after_backward(lambda: _after_backward(self._on_backward_end))
        except Exception as error:
            self._fault = error

    def _on_backward_end(self) -> None:
        """Note the norm of the gradients so far, before clipping or unscaling can change them."""
        self._passes, self._is_in_backward = self._passes + 1, False
        try:
            norms = [_norm(weight.grad) for weight in self._weights if weight.grad is not None]
            self._total = torch.linalg.vector_norm(torch.stack(norms))
        except Exception as error:
            self._fault = error


def _norm(gradient: Tensor) -> Tensor:
    values = gradient.coalesce().values() if gradient.is_sparse else gradient.detach()
    wide = torch.promote_types(values.dtype, torch.float32)
    norm: Tensor = torch.linalg.vector_norm(values, dtype=wide)
    return norm


def _after_backward(callback: Any) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def _by_phase(progress: Any, signal: Any, variance: Any) -> dict[float, float]:
    """The noise scale, by the share of the work at which each phase ends.

    The phases are tenths. One whose signal is lost in the noise is joined to the next.
    """
    phase_ends = np.clip(np.ceil(progress * _PHASES - 1e-9), 1, _PHASES) / _PHASES
    scales, since = {}, 0.0
    for end in np.unique(phase_ends).tolist():
        mine = (phase_ends > since) & (phase_ends <= end)
        count = mine.sum()
        if count >= _LEAST_SAMPLES and signal[mine].mean() > 2 * signal[mine].std() / count**0.5:
            scales[end], since = max(0.0, float(variance[mine].sum() / signal[mine].sum())), end
    return scales


def _write_rows(path: Path, batch: int, since: float, scales: dict[float, float]) -> None:
    """Add scales to a noise table, in place of its rows for this batch and this part of the work.

    `since` is the share of the work that was done before this run.
    """
    rows = [(end, float(batch), scale) for end, scale in scales.items()]
    with lock_for(path, "write-lock"):
        if path.exists():
            table = read_table(path, dict.fromkeys(_COLUMNS, ()))
            table.require(*_COLUMNS)
            stored = (table.numbers(column).tolist() for column in _COLUMNS)
            for end, stored_batch, scale in zip(*stored, strict=True):
                if stored_batch != batch or not since < end <= max(scales):
                    rows.append((end, stored_batch, scale))
        columns = zip(*sorted(rows), strict=True)
        with atomic_writer(path) as stream:
            write_table(stream, dict(zip(_COLUMNS, columns, strict=True)))
