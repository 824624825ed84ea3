"""The collectives of a training step, and how much of their time the step's compute hides."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from elastic.profiles.documents import Record

TimedKind: TypeAlias = Literal["all_reduce", "all_gather", "reduce_scatter"]
"""The collectives that the network model has timings of."""
CollectiveKind: TypeAlias = TimedKind | Literal["all_to_all", "broadcast", "reduce", "send"]


def all_reduces_in(kind: CollectiveKind) -> float:
    """What a collective sends, as a multiple of an all-reduce of the same buffer.

    A ring all-reduce is a reduce-scatter and then an all-gather, so each of those is a half.
    """
    return 1.0 if kind == "all_reduce" else 0.5


class Collective(Record):
    """One collective of an emulated step.

    Its times count from the start of the step, on a clock that stops for all communication.
    """

    kind: CollectiveKind
    size_bytes: NonNegativeInt
    """The whole buffer, as nccl-tests counts it: an all-gather's output, or else the input."""
    gpus: PositiveInt
    """The ranks of its group."""
    nodes: PositiveInt = 1
    """The nodes that those ranks are on."""
    start_s: NonNegativeFloat
    """When it could begin."""
    needed_s: NonNegativeFloat
    """When compute could go no further without it."""
    is_within_replica: bool = False
    """Whether its ranks share a batch, so that every pass repeats it."""


def exposed_s(collectives: Sequence[Collective], times_s: Sequence[float]) -> float:
    """The time that a step waits for these collectives, if each takes so long by itself.

    They use the network one at a time, in the order of their starts. Compute goes on meanwhile,
    until it needs one that has not ended. That wait delays all that follows.
    """
    starts = [(one.start_s, index, False) for index, one in enumerate(collectives)]
    needs = [(max(one.start_s, one.needed_s), index, True) for index, one in enumerate(collectives)]
    waited_s = network_free_s = 0.0
    ends_s: dict[int, float] = {}
    for clock_s, index, is_needed in sorted(starts + needs):
        if is_needed:
            waited_s = max(waited_s, ends_s[index] - clock_s)
        else:
            network_free_s = max(network_free_s, clock_s + waited_s) + times_s[index]
            ends_s[index] = network_free_s
    return waited_s
