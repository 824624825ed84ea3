"""Where a report shows diagnostics: what could undo an answer stands beside it, as a caution."""

from collections.abc import Iterable, Iterator, Mapping

from elastic.common.diagnostics import DOUBT, KEY_ASSUMPTION, NOTICE, WARNING, Diagnosed, Diagnostic

_NOTABLE_SHARE = 0.1
_NO_GPU = "no GPU"


class Caution(str):
    """A line of an answer that a page highlights."""


def cautions(diagnostics: Iterable[Diagnostic]) -> list[Caution]:
    """Each distinct diagnostic as a line to stand beside an answer."""
    return [Caution(f"Caution: {one}") for one in dict.fromkeys(diagnostics)]


def major_assumptions(result: Diagnosed) -> list[Diagnostic]:
    """The assumptions that stand beside the answer: the doubts, and then the key assumptions."""
    return result.select(DOUBT) + result.select(KEY_ASSUMPTION)


def major_warnings(
    result: Diagnosed, skipped: Mapping[str, int], jobs: int
) -> Iterator[Diagnostic]:
    """The warnings that stand beside an answer about a log, of whose `jobs` some were `skipped`.

    Skipped jobs come first, if they are many. One with no GPU is no loss, unless most are such.
    """
    count, no_gpu = sum(skipped.values()), skipped.get(_NO_GPU, 0)
    if count and (count - no_gpu >= _NOTABLE_SHARE * (jobs - no_gpu) or 2 * count > jobs):
        reasons = [f"{why}: {n:,}" for why, n in skipped.items()]
        yield Diagnostic("report.many_skipped", WARNING, count=count, jobs=jobs, reasons=reasons)
    yield from result.select(WARNING)


def skip_notices(skipped: Mapping[str, int], jobs: int) -> Iterator[Diagnostic]:
    """A notice for each reason that some of a log's `jobs` were skipped."""
    for why, count in skipped.items():
        yield Diagnostic("report.skipped", NOTICE, count=count, jobs=jobs, reason=why)
