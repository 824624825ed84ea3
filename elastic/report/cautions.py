"""Where a report shows diagnostics: what could undo an answer stands beside it, as a caution."""

from collections.abc import Iterable, Iterator, Mapping

from elastic.common.diagnostics import DOUBT, KEY_ASSUMPTION, NOTICE, WARNING, Diagnosed, Diagnostic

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
