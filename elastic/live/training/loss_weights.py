"""Weighing each pass's loss, so that a step's gradient is that of its whole batch at once.

A pass's loss is a mean over its own count, of tokens say. Its weight is that count's share of the
step's total, times the ranks, since their gradients are averaged. The total is known only at the
last pass. So earlier passes go by an estimate, and their gradient is corrected then.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from elastic.common.errors import InputError
from elastic.live.training.loss_terms import Term, terms_of
from elastic.live.training.ranks import Ranks
from elastic.live.training.shares import Split

_SAME = 1e-6  # class weights are summed in single precision
_PREFERENCE = ("counted", "divided", "sum", "samples")


class NeedsOnePassError(InputError):
    """The loss is right over any count of ranks, but not over several passes."""


class _Pass(NamedTuple):
    samples: int
    """0 for a filler."""
    terms: dict[str, Term]
    """Without their nodes, so that they can be sent."""

    def count_of(self, name: str) -> float:
        return self.terms[name].size if self.samples and name in self.terms else 0.0


@dataclass
class _Loss:
    """One of the losses whose backward a pass runs. Most scripts have only one."""

    main: Term
    """The term that the whole loss is weighed by."""
    estimate: float
    """Of that term's total count in the step."""
    passes: list[_Pass] = field(default_factory=list)


class LossWeights:
    def __init__(
        self, ranks: Ranks, split: Split, parameters: Callable[[], Iterable[Tensor]]
    ) -> None:
        self._ranks, self._split, self._parameters = ranks, split, parameters
        self._losses: list[_Loss] = []
        self._turn = self._step_size = self._weighed = 0
        self.correction = 1.0
        """By which the latest call of `weigh` multiplied the gradient of the earlier passes."""

    @property
    def samples(self) -> int:
        """Of the pass that is under way."""
        return self._split.samples_in(self._turn, self._step_size)

    def begin_pass(self, turn: int, step_size: int) -> None:
        self._turn, self._step_size, self._weighed = turn, step_size, 0
        if not turn:
            self._losses = []

    def weigh(self, loss: Tensor, count: float | Tensor | None) -> float:
        """What to multiply the loss by. Every rank must call it, just before its backward.

        `count` is what the loss is a mean over. With none, that is read from its graph.
        """
        self.correction = 1.0
        if self._split.passes == self._ranks.count == 1:
            return 1.0
        terms = terms_of(loss, self.samples)
        if count is not None:
            _keep_nan_out(terms, [float(count)] * len(terms))
            terms = [Term("loss", "counted", float(count))]
        _keep_nan_out(terms, [term.size for term in terms])
        own = _Pass(self.samples, {term.name: term._replace(node=None) for term in terms})
        everyones: list[_Pass] = []
        if self._weighed == len(self._losses):
            everyones = self._ranks.gather(own)
            self._losses.append(self._new_loss(everyones))
        record, self._weighed = self._losses[self._weighed], self._weighed + 1
        record.passes.append(own)
        if self._turn + 1 < self._split.passes:
            return self._weight(own, record.main, record.estimate)
        if self._split.passes > 1:
            everyones = [one for passes in self._ranks.gather(record.passes) for one in passes]
        return self._last_weight(record, everyones, terms)

    def _new_loss(self, first_passes: list[_Pass]) -> _Loss:
        terms = (term for one in first_passes for term in one.terms.values())
        main = min(terms, key=lambda term: _PREFERENCE.index(term.kind))
        counted = sum(one.count_of(main.name) for one in first_passes)
        samples = sum(one.samples for one in first_passes)
        return _Loss(main, self._step_size * (counted / samples if counted else 1))

    def _weight(self, own: _Pass, term: Term, total: float) -> float:
        if term.kind == "sum":
            return self._ranks.count if own.samples else 0.0
        return self._ranks.count * own.count_of(term.name) / total if total else 0.0

    def _last_weight(self, record: _Loss, everyones: list[_Pass], terms: list[Term]) -> float:
        own, main = record.passes[-1], record.main
        total = sum(one.count_of(main.name) for one in everyones)
        names = {name for one in everyones for name in one.terms}
        shares = {name: _shares_of(name, everyones, is_main=name == main.name) for name in names}
        if not all(_are_close(own_shares, shares[main.name]) for own_shares in shares.values()):
            if self._split.passes > 1:
                raise NeedsOnePassError(
                    "This loss adds means over different things, such as tokens and samples"
                )
            by_samples = own.samples / self._step_size
            for term in terms if by_samples else ():
                _scale_gradient(term.node, shares[term.name][self._ranks.rank] / by_samples)
            return self._ranks.count * by_samples
        if total and main.kind != "sum" and not math.isclose(record.estimate, total, rel_tol=1e-12):
            self._correct_earlier_passes(record.estimate / total)
        return self._weight(own, main, total)

    def _correct_earlier_passes(self, factor: float) -> None:
        if not self._turn:
            return
        if len(self._losses) > 1:
            raise NeedsOnePassError("A pass has several losses, and one is a mean over tokens")
        self.correction = factor
        with torch.no_grad():
            for parameter in dict.fromkeys(self._parameters()):
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)


def _shares_of(name: str, passes: list[_Pass], *, is_main: bool) -> list[float]:
    """Each pass's part in one term's mean over the whole step."""
    counts = [one.count_of(name) for one in passes]
    kind = next(one.terms[name].kind for one in passes if name in one.terms)
    is_constant = len({one.count_of(name) for one in passes if one.samples}) == 1
    if kind == "divided" and is_constant and not is_main:
        counts = [one.samples for one in passes]
    return [count / (sum(counts) or 1) for count in counts]


def _are_close(these: list[float], those: list[float]) -> bool:
    return all(abs(this - that) < _SAME for this, that in zip(these, those, strict=True))


def _scale_gradient(node: Any, factor: float) -> None:
    if node is not None:
        node.register_prehook(lambda found: tuple(g if g is None else g * factor for g in found))


def _keep_nan_out(terms: list[Term], counts: list[float]) -> None:
    """A mean over nothing is 0 / 0. Its weight is 0, but 0 times that would still be NaN."""

    def zeros(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
        return tuple(one if one is None else torch.zeros_like(one) for one in gradients)

    for term, count in zip(terms, counts, strict=True):
        if term.node is not None and not count:
            term.node.register_hook(zeros)
