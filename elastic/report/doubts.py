"""What could undo an answer stands beside it, and not among the notes at the foot."""

import re
from collections.abc import Iterable, Mapping
from typing import Protocol

CAUTION = "Caution: "

_NOTABLE_SHARE = 0.1
_NO_GPU = "no GPU"
# Any other warning is a doubt, so that a new one is never buried.
_HARMLESS_WARNINGS = re.compile(
    r"[\d,]+ of the rows repeat a job_id"
    r"|The log has [\d,]+ jobs? starting before being submitted"
    r"|A cluster of .* GPUs is not tried"
    r"|The jobs that the cluster could never run hold 0\.\d%"
    r"|Passed over [\d,]+ files? with no benchmark"
    r"|Sized apart, though spelled almost alike"
    r"|Many tasks would be retried"
    r"|The advice wastes more than the log's own requests"
)
_SOME_TASKS = re.compile(
    r"(?:Skipped|Failed or cancelled, [^:]*:|There is no reading of \w+ for"
    r"|Left out the reading of \w+ for) ([\d,]+) of ([\d,]+) task"
)
_WEIGHTY_ASSUMPTIONS = re.compile(
    r"Starts stand in for submissions"
    r"|GPUs of \d+ types .* are replayed as one pool"
    r"|The policy is told each job's exact remaining work"
    r"|Under ten seeds, the intervals are too narrow"
    r"|The classes were changed, and the built-in agents"
    r"|There is no noise table, so"
)


class Doubted(Protocol):
    @property
    def assumptions(self) -> list[str]: ...

    @property
    def doubts(self) -> list[str]: ...


def cautions(doubts: Iterable[str]) -> list[str]:
    return [CAUTION + doubt for doubt in dict.fromkeys(doubts)]


def doubts_in(answer: Doubted) -> list[str]:
    """Those that it names, and then the other assumptions that weigh as much."""
    return [*answer.doubts, *filter(_WEIGHTY_ASSUMPTIONS.match, answer.assumptions)]


def other_assumptions(answer: Doubted) -> list[str]:
    return not_among(doubts_in(answer), answer.assumptions)


def not_among(answer: Iterable[str], notes: Iterable[str]) -> list[str]:
    """The notes that an answer has not given already."""
    said = {sentence.removeprefix(CAUTION) for sentence in answer}
    return [note for note in notes if note not in said]


def weighty(warnings: Iterable[str]) -> list[str]:
    """Less the warnings that leave the answer standing, or that concern few of the tasks."""

    def is_weighty(warning: str) -> bool:
        if counts := _SOME_TASKS.match(warning):
            some, every = (int(count.replace(",", "")) for count in counts.groups())
            return some >= _NOTABLE_SHARE * every
        return not _HARMLESS_WARNINGS.match(warning)

    return list(filter(is_weighty, warnings))


def log_doubts(warnings: Iterable[str], skipped: Mapping[str, int], jobs: int) -> list[str]:
    """`skipped` is by reason. A job with no GPU is no loss, unless most of the log is such."""
    left_out, no_gpu = sum(skipped.values()), skipped.get(_NO_GPU, 0)
    is_many = left_out - no_gpu >= _NOTABLE_SHARE * (jobs - no_gpu) or 2 * left_out > jobs
    reasons = ", ".join(f"{why}: {count:,}" for why, count in skipped.items())
    many = f"{left_out:,} of {jobs:,} jobs are left out ({reasons}). The figures are of the rest."
    return [many] * bool(left_out and is_many) + weighty(warnings)
