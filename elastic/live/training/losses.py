"""Weighing each pass's loss, so that a step's gradient is that of its whole batch at once.

A pass's loss is a mean over its own **count**: of samples, tokens, class weights or a mask's
entries. Its weight is that count's share of the step's total, times the ranks, since their
gradients are averaged. The total is known only at the last pass. So earlier passes go by an
estimate, and their gradient is corrected then.

Unless the script gives the count, it is read from the loss's autograd graph. The loss is taken
apart through its sums and constant factors, and each **term** that is left has a count of its own.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from elastic.common.errors import InputError
from elastic.live.training.ranks import Ranks
from elastic.live.training.sampler import StepLayout
from elastic.live.training.trees import leaves_of

_SHARE_TOLERANCE = 1e-6  # class weights are summed in single precision
_KINDS_BY_PRIORITY = "counted", "divided", "sum", "samples"
_IGNORED_LABEL = -100
_MEAN, _SUM = 1, 2  # PyTorch's numbers for `reduction`

# Autograd's operations, by the names that `_operation` gives.
_SCALINGS = {"Mul", "Div"}
_LINEAR = {"Add", "Sub", "Rsub", "Neg", "ToCopy", "Clone", "Alias", "View", "Squeeze", "Unsqueeze"}
_ELEMENTWISE = {*_LINEAR, *_SCALINGS, "Abs", "Exp", "Log", "Pow", "Sqrt", "Reciprocal", "Softplus"}
_IN_PENALTIES = {*_ELEMENTWISE, "Cat", "Stack", "Sum", "Mean", "Norm", "LinalgVectorNorm"}
_SELECTIONS = {"Index", "MaskedSelect"}
_CROSS_ENTROPIES = {"NllLoss", "NllLoss2D"}
_ELEMENTWISE_LOSSES = {
    *("BinaryCrossEntropy", "BinaryCrossEntropyWithLogits", "HuberLoss", "MseLoss"),
    *("SmoothL1Loss", "SoftMarginLoss"),
}


class NeedsOnePassError(InputError):
    """The loss can be weighed over any count of ranks, but not over several passes."""


class _Term(NamedTuple):
    """One summand of a pass's loss."""

    name: str
    """A name that is the same in each pass and on each rank."""
    kind: Literal["counted", "divided", "samples", "sum"]
    """A mean over a known count; a sum over a divisor; a mean over samples; or a bare sum."""
    size: float
    """Its count or its divisor. For the kinds `samples` and `sum`, the pass's samples."""
    node: Any = None


class _Pass(NamedTuple):
    """The terms of one pass's loss, without their nodes, so that ranks can exchange them."""

    samples: int
    """The samples in the pass, or 0 for a filler."""
    terms: dict[str, _Term]

    def count_of(self, name: str) -> float:
        return self.terms[name].size if self.samples and name in self.terms else 0.0


@dataclass
class _StepLoss:
    """One of the losses whose backward each pass of a step runs. Most scripts have only one."""

    main: _Term
    """The term by whose count the whole loss is weighed."""
    estimated_total: float
    """That term's count over the whole step, as estimated from the first pass of each rank."""
    passes: list[_Pass] = field(default_factory=list)


class LossWeights:
    """Works out the weights of one rank's passes. `parameters` returns all that may train."""

    def __init__(
        self, ranks: Ranks, layout: StepLayout, parameters: Callable[[], Iterable[Tensor]]
    ) -> None:
        self._ranks, self._layout, self._parameters = ranks, layout, parameters
        self._losses: list[_StepLoss] = []
        self._pass_index = self._step_size = self._loss_index = 0
        self.correction = 1.0
        """The factor by which the latest `weigh` multiplied the gradient of the earlier passes."""

    @property
    def samples(self) -> int:
        """The samples in the current pass, or 0 if it has a filler."""
        return self._layout.samples_in(self._pass_index, self._step_size)

    def begin_pass(self, pass_index: int, step_size: int) -> None:
        """Start a pass of a step that has `step_size` samples over all ranks."""
        self._pass_index, self._step_size, self._loss_index = pass_index, step_size, 0
        if pass_index == 0:
            self._losses = []

    def weigh(self, loss: Tensor, count: float | Tensor | None) -> float:
        """The factor for a loss. Every rank must call this, just before the loss's backward.

        `count` is what the loss is a mean over. If it is None, that is read from the graph.
        """
        self.correction = 1.0
        if self._layout.passes == self._ranks.count == 1:
            return 1.0
        terms = _terms_of(loss, self.samples)
        for term in terms:
            if term.node is not None and not (term.size if count is None else float(count)):
                term.node.register_hook(_zero_gradients)
        if count is not None:
            terms = [_Term("loss", "counted", float(count))]
        own = _Pass(self.samples, {term.name: term._replace(node=None) for term in terms})
        all_passes: list[_Pass] = []
        if self._loss_index == len(self._losses):
            all_passes = self._ranks.all_gather(own)
            self._losses.append(self._new_loss(all_passes))
        step_loss = self._losses[self._loss_index]
        step_loss.passes.append(own)
        self._loss_index += 1
        if self._pass_index + 1 < self._layout.passes:
            return self._weight(own, step_loss.main, step_loss.estimated_total)
        if self._layout.passes > 1:
            by_rank = self._ranks.all_gather(step_loss.passes)
            all_passes = [one for passes in by_rank for one in passes]
        return self._last_weight(step_loss, all_passes, terms)

    def _new_loss(self, first_passes: list[_Pass]) -> _StepLoss:
        terms = (term for one in first_passes for term in one.terms.values())
        main = min(terms, key=lambda term: _KINDS_BY_PRIORITY.index(term.kind))
        count = sum(one.count_of(main.name) for one in first_passes)
        samples = sum(one.samples for one in first_passes)
        return _StepLoss(main, self._step_size * (count / samples if count else 1))

    def _weight(self, own: _Pass, term: _Term, total: float) -> float:
        if term.kind == "sum":
            return self._ranks.count if own.samples else 0.0
        return self._ranks.count * own.count_of(term.name) / total if total else 0.0

    def _last_weight(self, loss: _StepLoss, all_passes: list[_Pass], terms: list[_Term]) -> float:
        """The weight of a step's last pass, when the counts of all ranks' passes are known."""
        own, main = loss.passes[-1], loss.main
        names = {name for one in all_passes for name in one.terms}
        shares = {name: _shares_of(name, all_passes, is_main=name == main.name) for name in names}
        if all(_are_close(term_shares, shares[main.name]) for term_shares in shares.values()):
            total = sum(one.count_of(main.name) for one in all_passes)
            is_estimate_off = not math.isclose(loss.estimated_total, total, rel_tol=1e-12)
            if self._pass_index and total and main.kind != "sum" and is_estimate_off:
                self._correct_earlier_passes(loss.estimated_total / total)
            return self._weight(own, main, total)
        if self._layout.passes > 1:
            raise NeedsOnePassError(
                "This loss adds means over different things, such as tokens and samples"
            )
        # No one weight suits all terms. The loss goes by its samples, and a hook mends each term.
        sample_share = own.samples / self._step_size
        for term in terms:
            if sample_share and term.node is not None:
                _scale_gradients(term.node, shares[term.name][self._ranks.rank] / sample_share)
        return self._ranks.count * sample_share

    def _correct_earlier_passes(self, factor: float) -> None:
        if len(self._losses) > 1:
            raise NeedsOnePassError("A pass has several losses, and one is a mean over tokens")
        self.correction = factor
        with torch.no_grad():
            for parameter in dict.fromkeys(self._parameters()):
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)


def _shares_of(name: str, passes: list[_Pass], *, is_main: bool) -> list[float]:
    """Each pass's share in one term's mean over the whole step."""
    counts = [one.count_of(name) for one in passes]
    kind = next(one.terms[name].kind for one in passes if name in one.terms)
    is_constant = len({one.count_of(name) for one in passes if one.samples}) == 1
    if kind == "divided" and is_constant and not is_main:  # so its divisor is not a count
        counts = [one.samples for one in passes]
    return [count / (sum(counts) or 1) for count in counts]


def _are_close(these: list[float], those: list[float]) -> bool:
    return all(abs(a - b) < _SHARE_TOLERANCE for a, b in zip(these, those, strict=True))


def _scale_gradients(node: Any, factor: float) -> None:
    node.register_prehook(lambda grads: tuple(g if g is None else g * factor for g in grads))


def _zero_gradients(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
    """A hook for a mean over nothing, which is 0 / 0. Its weight is 0, but 0 times NaN is NaN."""
    return tuple(one if one is None else torch.zeros_like(one) for one in gradients)


# Reading a loss's autograd graph.


def is_opaque(loss: Tensor) -> bool:
    """Whether a term of the loss comes from compiled or custom code, whose graph shows nothing."""
    return any(hasattr(term.node, "_forward_cls") for term in _terms_of(loss, 1))


def refuse_hidden_padding(loss: Tensor, batch: Any) -> None:
    """Raise if the batch has padded labels, and the loss's graph cannot show how many."""
    if not is_opaque(loss):
        return
    tensors = [leaf for _, leaf in leaves_of(batch) if isinstance(leaf, Tensor)]
    if any(one.dtype == torch.int64 and (one == _IGNORED_LABEL).any() for one in tensors):
        raise InputError(
            "The batch has padded labels, and the loss comes from compiled or custom code, which "
            "hides how many tokens it is a mean over. Give that as the loss's count."
        )


class _Summand(NamedTuple):
    """A node of the graph, with the constant factors that lie between it and the loss."""

    node: Any
    divisor: float | None
    """The product of the constants that it is divided by, if there are any."""
    is_scaled: bool


def _terms_of(loss: Tensor, samples: int) -> list[_Term]:
    """A loss's terms that depend on the data. A penalty on the weights is alike in every pass."""
    summands = [summand for summand in _summands_of(loss) if not _is_weight_penalty(summand.node)]
    terms, seen = [], Counter[str]()
    for summand in summands:
        operation = _operation(summand.node)
        seen[operation] += 1
        term = _Term(f"{operation} {seen[operation]}", "samples", samples, summand.node)
        terms.append(_with_count(term, summand, is_alone=len(summands) == 1))
    return terms or [_Term("loss", "samples", samples)]


def _summands_of(loss: Tensor) -> Iterator[_Summand]:
    """Walk down from a loss through its sums and factors, and yield the nodes beyond them."""
    pending, seen = [_Summand(loss.grad_fn, None, False)], set()
    while pending:
        node, divisor, is_scaled = summand = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        operation, inputs = _operation(node), _inputs(node)
        if operation == "Div" and len(inputs) == 1 and node.next_functions[0][0] is not None:
            divisor = float(node._saved_other) * (1.0 if divisor is None else divisor)
        reduces_a_scalar = operation in ("Mean", "Sum") and node._saved_self_sym_sizes == ()
        if operation in _LINEAR or operation in _SCALINGS or reduces_a_scalar:
            is_scaled = is_scaled or operation in _SCALINGS
            pending += [_Summand(one, divisor, is_scaled) for one in reversed(inputs)]
        else:
            yield summand


def _with_count(term: _Term, summand: _Summand, *, is_alone: bool) -> _Term:
    """Give a term the kind and size that its node shows. Otherwise it stays a mean over samples."""
    node, operation = summand.node, _operation(summand.node)
    reduction = {"Mean": _MEAN, "Sum": _SUM}.get(operation)
    if operation in _CROSS_ENTROPIES or operation in _ELEMENTWISE_LOSSES:
        reduction = node._saved_reduction
    adds_other_losses = any(_operation(one) == "Stack" for one in _inputs(node))
    if reduction == _SUM and not adds_other_losses:
        if summand.divisor is not None:
            return term._replace(kind="divided", size=abs(summand.divisor))
        if is_alone and not summand.is_scaled:
            return term._replace(kind="sum")
    elif reduction == _MEAN and operation in _CROSS_ENTROPIES:
        return term._replace(kind="counted", size=float(node._saved_total_weight))
    elif reduction == _MEAN and operation == "Mean":
        if _reduces_a_selection(node):
            return term._replace(kind="counted", size=math.prod(node._saved_self_sym_sizes))
    elif reduction == _MEAN and (is_alone or _reduces_a_selection(node)):
        return term._replace(kind="counted", size=node._saved_self.numel())
    return term


def _reduces_a_selection(node: Any) -> bool:
    """Whether a reduction is over selected entries, as in `errors[mask].abs().mean()`."""
    return any(_operation(one) in _SELECTIONS for one in _first_beyond(_ELEMENTWISE, _inputs(node)))


def _is_weight_penalty(node: Any) -> bool:
    """Whether a node is a function of the weights alone, whose own nodes have a `variable`."""
    return all(hasattr(one, "variable") for one in _first_beyond(_IN_PENALTIES, [node]))


def _first_beyond(operations: set[str], nodes: list[Any]) -> Iterator[Any]:
    """On each path from these nodes to the inputs, the first node that is none of `operations`."""
    pending, seen = list(nodes), set()
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if _operation(node) in operations:
            pending += _inputs(node)
        else:
            yield node


def _inputs(node: Any) -> list[Any]:
    return [one for one, _ in node.next_functions if one is not None]


def _operation(node: Any) -> str:
    """The name of a node's forward operation: `Add` for an `AddBackward0`."""
    return type(node).__name__.partition("Backward")[0]
