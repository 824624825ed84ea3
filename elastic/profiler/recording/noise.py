"""The gradient noise scale (McCandlish et al., 2018), from the gradients that training computes.

With m batches of b samples to a step, over all ranks, let s be the mean squared norm of this
rank's own batch gradients, and g the squared norm of the mean of all m. Then (m g - s) / (m - 1)
estimates the true gradient's squared norm, and b m (s - g) / (m - 1) one sample's variance. The
scale is the second over the first, each summed over many steps. No rank has to be asked anything.
"""

import math
from collections.abc import Sequence
from statistics import mode
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from elastic.errors import InputError

_PHASES = 10
_LEAST_SAMPLES = 10


class NoiseRows(NamedTuple):
    batch: int
    since: float
    """The share of the work that was done before this run."""
    scales: dict[float, float]
    """By the share of the work at which each phase ends."""


class _Sample(NamedTuple):
    step: int
    passes: int
    norms: Tensor
    """s and g, still on the device."""


class NoiseProbe:
    """Hooks are in place for one step in `every`, so the others run at full speed."""

    def __init__(
        self,
        weights: Sequence[Tensor],
        ranks: int,
        local_batch: int,
        every: int,
        first_step: int,
        total_steps: int | None,
    ) -> None:
        self._weights, self._ranks, self._local_batch, self._every = (
            weights,
            ranks,
            local_batch,
            every,
        )
        self._first_step, self._total_steps = first_step, total_steps
        self._step = first_step
        self._hooks: list[Any] = []
        self._own: list[Tensor] = []
        self._total: Tensor | None = None
        self._passes, self._is_in_backward = 0, False
        self._fault: Exception | None = None
        self._pending: list[_Sample] = []
        self._read: list[tuple[float, ...]] = []

    def step(self) -> int:
        """After each step of the optimizer. Gives how many samples wait to be taken."""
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
        return len(self._pending)

    def detach(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._own, self._total, self._passes, self._is_in_backward = [], None, 0, False

    def take(self) -> list[_Sample]:
        pending, self._pending = self._pending, []
        return pending

    def table(self, pending: Sequence[_Sample], *, is_last: bool) -> NoiseRows | None:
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
        return NoiseRows(batches * self._local_batch, since, scales) if scales else None

    def _on_gradient(self, gradient: Tensor) -> None:
        """This batch's own gradient, before it is accumulated or averaged."""
        try:
            self._own.append(_norm(gradient))
            if not self._is_in_backward:
                self._is_in_backward = True
                # Queued twice over, to come after DDP has written back the averaged gradients.
                _after_backward(lambda: _after_backward(self._on_backward_end))
        except Exception as error:
            self._fault = error

    def _on_backward_end(self) -> None:
        """Now, since clipping or unscaling would change the gradients before the optimizer."""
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
    """Tenths of the work. One whose signal is lost in the noise is joined to the next."""
    phase_ends = np.clip(np.ceil(progress * _PHASES - 1e-9), 1, _PHASES) / _PHASES
    scales, since = {}, 0.0
    for end in np.unique(phase_ends).tolist():
        mine = (phase_ends > since) & (phase_ends <= end)
        count = mine.sum()
        if count >= _LEAST_SAMPLES and signal[mine].mean() > 2 * signal[mine].std() / count**0.5:
            scales[end], since = max(0.0, float(variance[mine].sum() / signal[mine].sum())), end
    return scales
