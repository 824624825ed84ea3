"""What could undo an answer stands beside it, and not among the assumptions at the foot."""

from typing import Protocol

CAUTION = "Caution: "


class Doubted(Protocol):
    @property
    def assumptions(self) -> list[str]: ...

    @property
    def doubts(self) -> list[str]: ...


def cautions(doubts: list[str]) -> list[str]:
    return [CAUTION + doubt for doubt in doubts]


def other_assumptions(answer: Doubted) -> list[str]:
    return [sentence for sentence in answer.assumptions if sentence not in answer.doubts]
