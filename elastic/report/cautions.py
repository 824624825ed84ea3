"""Where a report shows diagnostics: what could undo an answer stands beside it, as a caution."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from elastic.common.diagnostics import (
    CRITICAL,
    DOUBT,
    KEY_ASSUMPTION,
    NOTICE,
    WARNING,
    Diagnosed,
    Diagnostic,
)

_NOTABLE_SHARE = 0.1
_NO_GPU = "no GPU"


class Caution(str):
    """A line that warns of what could undo an answer. A page highlights lines of this type."""


def cautions(diagnostics: Iterable[Diagnostic]) -> list[Caution]:
    """Each distinct diagnostic as a line to stand beside an answer."""
    return [Caution(f"Caution: {one}") for one in dict.fromkeys(diagnostics)]


def major_assumptions(result: Diagnosed) -> list[Diagnostic]:
    """The assumptions that stand beside the answer: the doubts, and then the key assumptions."""
    return result.select(DOUBT) + result.select(KEY_ASSUMPTION)


def mismatch_causes(result: Diagnosed) -> list[Diagnostic]:
    """Why a result's replay misses the log, to follow a verdict that has said that it does."""
    causes = result.select(CRITICAL)
    return [Diagnostic("compare.mismatch_cause", CRITICAL, **one.figures) for one in causes]


def major_warnings(
    result: Diagnosed, skipped: Mapping[str, int], jobs: int
) -> Iterator[Diagnostic]:
    """The warnings that stand beside an answer about a log. Many skipped jobs are the first.

    Args:
        result: The answer, whose own warnings follow.
        skipped: For each reason, the number of the log's jobs that it left out.
        jobs: The number of jobs in the log, including the skipped ones.
    """
    count, no_gpu = sum(skipped.values()), skipped.get(_NO_GPU, 0)
    # To skip a job with no GPU is no loss, unless most of the log is skipped.
    if count and (count - no_gpu >= _NOTABLE_SHARE * (jobs - no_gpu) or 2 * count > jobs):
        reasons = [f"{why}: {number:,}" for why, number in skipped.items()]
        yield Diagnostic("report.many_skipped", WARNING, count=count, jobs=jobs, reasons=reasons)
    yield from result.select(WARNING)


def skip_notices(skipped: Mapping[str, int], jobs: int) -> Iterator[Diagnostic]:
    """A notice for each reason that some of a log's `jobs` were skipped."""
    for why, count in skipped.items():
        yield Diagnostic("report.skipped", NOTICE, count=count, jobs=jobs, reason=why)


def split_answer(lines: Sequence[str]) -> tuple[list[str], list[str]]:
    """An answer's opening, which is its first line and its first caution; and the rest of it."""
    doubt = next((line for line in lines[1:] if isinstance(line, Caution)), None)
    rest = [line for line in lines[1:] if line is not doubt]
    return [*lines[:1], *filter(None, [doubt])], sorted(
        rest, key=lambda one: isinstance(one, Caution)
    )
