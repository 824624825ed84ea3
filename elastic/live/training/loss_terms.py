"""What a loss is a mean over, read from its autograd graph.

A loss is taken apart through its sums and constant factors. Each term that is left is a mean
over samples, or over something that it counts: tokens, class weights, or a mask's entries.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from torch import Tensor

_MEAN, _SUM = 1, 2  # PyTorch's numbers for `reduction`
_SCALINGS = {"Mul", "Div"}
_LINEAR = {"Add", "Sub", "Rsub", "Neg", "ToCopy", "Clone", "Alias", "View", "Squeeze", "Unsqueeze"}
_ELEMENTWISE = {*_LINEAR, *_SCALINGS, "Abs", "Exp", "Log", "Pow", "Sqrt", "Reciprocal", "Softplus"}
_OF_WEIGHTS_ALONE = {*_ELEMENTWISE, "Cat", "Stack", "Sum", "Mean", "Norm", "LinalgVectorNorm"}
_SELECTIONS = {"Index", "MaskedSelect"}
_CROSS_ENTROPIES = {"NllLoss", "NllLoss2D"}
_ELEMENTWISE_LOSSES = {
    *("BinaryCrossEntropy", "BinaryCrossEntropyWithLogits", "HuberLoss", "MseLoss"),
    *("SmoothL1Loss", "SoftMarginLoss"),
}


class Term(NamedTuple):
    name: str
    """The same in each pass and on each rank."""
    kind: Literal["counted", "divided", "samples", "sum"]
    """A `divided` term is a sum over a divisor: its count, unless every pass has the same."""
    size: float
    """What it is a mean over. For the kinds `samples` and `sum`, the pass's samples."""
    node: Any = None

    @property
    def is_opaque(self) -> bool:
        """Whether it was made by compiled or custom code, whose graph shows nothing."""
        return hasattr(self.node, "_forward_cls")


def terms_of(loss: Tensor, samples: int) -> list[Term]:
    """Those that depend on the data. A penalty on the weights is the same in every pass."""
    ends = [end for end in _ends_of(loss) if not _is_of_weights_alone(end.node)]
    terms, seen = [], Counter[str]()
    for end in ends:
        operation = _operation(end.node)
        seen[operation] += 1
        term = Term(f"{operation} {seen[operation]}", "samples", samples, end.node)
        terms.append(_with_its_count(term, end, is_alone=len(ends) == 1))
    return terms or [Term("loss", "samples", samples)]


class _End(NamedTuple):
    """A node at which the taking apart stops."""

    node: Any
    divisor: float | None
    """The product of the constants that it is divided by, if there are any."""
    is_scaled: bool


def _ends_of(loss: Tensor) -> Iterator[_End]:
    pending, seen = [_End(loss.grad_fn, None, False)], set()
    while pending:
        end = node, divisor, is_scaled = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        operation, inputs = _operation(node), _inputs(node)
        if operation == "Div" and len(inputs) == 1 and node.next_functions[0][0] is not None:
            divisor = float(node._saved_other) * (1.0 if divisor is None else divisor)
        is_of_a_scalar = operation in ("Mean", "Sum") and node._saved_self_sym_sizes == ()
        if operation in _LINEAR or operation in _SCALINGS or is_of_a_scalar:
            is_scaled = is_scaled or operation in _SCALINGS
            pending += [_End(one, divisor, is_scaled) for one in reversed(inputs)]
        else:
            yield end


def _with_its_count(term: Term, end: _End, *, is_alone: bool) -> Term:
    node, operation = end.node, _operation(end.node)
    reduction = {"Mean": _MEAN, "Sum": _SUM}.get(operation)
    if operation in _CROSS_ENTROPIES or operation in _ELEMENTWISE_LOSSES:
        reduction = node._saved_reduction
    is_of_scalars = any(_operation(one) == "Stack" for one in _inputs(node))
    if reduction == _SUM and not is_of_scalars:
        if end.divisor is not None:
            return term._replace(kind="divided", size=abs(end.divisor))
        if is_alone and not end.is_scaled:
            return term._replace(kind="sum")
    elif reduction == _MEAN and operation in _CROSS_ENTROPIES:
        return term._replace(kind="counted", size=float(node._saved_total_weight))
    elif reduction == _MEAN and operation == "Mean":
        if _is_of_a_selection(node):
            return term._replace(kind="counted", size=math.prod(node._saved_self_sym_sizes))
    elif reduction == _MEAN and (is_alone or _is_of_a_selection(node)):
        return term._replace(kind="counted", size=node._saved_self.numel())
    return term


def _is_of_a_selection(node: Any) -> bool:
    """As in `errors[mask].abs().mean()`."""
    beyond = _first_beyond(_ELEMENTWISE, _inputs(node))
    return any(_operation(one) in _SELECTIONS for one in beyond)


def _is_of_weights_alone(node: Any) -> bool:
    return all(map(_is_a_weight, _first_beyond(_OF_WEIGHTS_ALONE, [node])))


def _is_a_weight(node: Any) -> bool:
    return hasattr(node, "variable")


def _first_beyond(operations: set[str], nodes: list[Any]) -> Iterator[Any]:
    """On each path towards the inputs, the first node that is none of these operations."""
    pending, seen = list(nodes), set()
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            if _operation(node) in operations:
                pending += _inputs(node)
            else:
                yield node


def _inputs(node: Any) -> list[Any]:
    return [one for one, _ in node.next_functions if one is not None]


def _operation(node: Any) -> str:
    """`Add`, for an `AddBackward0`."""
    return type(node).__name__.partition("Backward")[0]
