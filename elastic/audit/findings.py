"""What an audit found. Whatever the log cannot tell is None."""

from dataclasses import dataclass, field
from typing import Any

from elastic.clusters.holds import Holds
from elastic.clusters.privacy import Aliases
from elastic.clusters.spec import Limit
from elastic.common.diagnostics import (
    ASSUMPTION,
    CRITICAL,
    DOUBT,
    KEY_ASSUMPTION,
    Diagnosed,
    sentences,
)
from elastic.compare import BaselineCheck
from elastic.compare.what_if import GroupEffect, JobTimes


@dataclass(frozen=True)
class JobGroup:
    by: str
    """`account`, `user`, `partition`, `gpu_type`, `qos` or `size`."""
    name: str
    jobs: int
    gpu_hours: float | None
    avg_wait_s: float | None
    wait_share: float | None
    """Of all the logged waiting."""
    main_cause: str | None
    unfinished_gpu_hours: float | None
    held_idle_gpu_hours: float | None


@dataclass(frozen=True)
class LogPeriod:
    """An hour, a day or a week. The waits are those of the jobs that were submitted in it."""

    start_s: float
    """On the log's clock, whose zero is the audit's `epoch_s`."""
    end_s: float
    jobs: int
    avg_wait_s: float | None
    wait_s_by_cause: dict[str, float] | None
    gpu_hours: float | None
    """Held within it. A job with no logged start counts where it was submitted."""


@dataclass(frozen=True)
class LimitWait:
    limit: Limit
    share: float
    """Of all the logged waiting, what passed at this limit."""


@dataclass(frozen=True)
class HeldIdle:
    """By `gres/gpuutil`, which is a peak. So at least this much was idle."""

    measured_gpu_hours: float
    idle_gpu_hours: float
    unused_jobs: int
    """Those that never used a GPU at all."""
    unused_gpu_hours: float


@dataclass(frozen=True)
class PoolUse:
    """From the start of the log until its last job started."""

    name: str
    gpus: int
    peak_gpus: int
    gpu_hours: float
    """In service."""
    unheld_gpu_hours: float


@dataclass(frozen=True)
class LimitUse:
    """How much of their time limits jobs used."""

    jobs: int
    jobs_without_limit: int
    median_used_share: float
    jobs_by_tenth: list[int]
    """The first is those that used under a tenth."""


@dataclass(frozen=True)
class Waste:
    unfinished_gpu_hours: float | None
    """Of the jobs that failed in any way, timed out or were cancelled."""
    held_idle: HeldIdle | None
    cluster: PoolUse | None
    pools: list[PoolUse]
    """Those for which the log shows which jobs ran there."""
    time_limits: LimitUse | None


@dataclass(frozen=True, kw_only=True)
class Remedy:
    """One change, replayed by itself."""

    kind: str
    """`limit`, `overflow`, `time_limits`, `gpus` or `elastic`."""
    subject: str
    action: str
    avg_wait_s: float = 0.0
    gain: float | None = None
    """The share of the baseline's average wait that it takes away."""
    is_clear: bool = False
    """Whether the gain is large enough to notice, and more than chance."""
    avg_jct_s: float = 0.0
    gpu_hours: float = 0.0
    gpus: int = 0
    """That it adds."""
    monthly_cost: float = 0.0
    hours_saved_per_1000: float | None = None
    """How much sooner jobs finish in all, for each 1,000 units of money spent."""
    setting: str | None = None
    caveat: str | None = None
    limit: Limit | None = None
    """As it is today."""
    winners: tuple[GroupEffect, ...] = ()
    losers: tuple[GroupEffect, ...] = ()


@dataclass(frozen=True)
class Retirement:
    """Nodes whose loss nobody would notice, if they alone were retired."""

    pool: str
    nodes: int
    gpus: int
    avg_wait_s: float
    monthly_saving: float


@dataclass(frozen=True)
class FailedReplay:
    what: str
    """The change that was to be tried, or today's cluster."""
    error: str


@dataclass(frozen=True)
class Audit(Diagnosed):
    """Every counted figure is over the jobs that ran on GPUs."""

    source: str
    jobs: int
    skipped: int
    skipped_by_reason: dict[str, int]
    epoch_s: float | None
    gpu_hours: float | None
    logged_wait_s: dict[str, float] | None
    wait_shares: dict[str, float] | None
    """By cause. They add up to 1."""
    limits: list[LimitWait]
    groups: list[JobGroup]
    over_time: list[LogPeriod]
    gpu_hours_by_state: dict[str, float] | None
    waste: Waste
    cluster: dict[str, Any] | None
    """With the keys of a cluster file. Its `basis` is `file`, `inferred` or `uniform`."""
    is_size_assumed: bool
    is_split_guessed: bool
    """Whether GPUs that the log never shows in use were shared between its pools by a guess."""
    holds: Holds
    baseline_check: BaselineCheck
    baseline: JobTimes | None
    """What `changes` are set against. None if nothing was replayed."""
    scatter_s: float | None
    """How far the baseline's average wait moves by chance."""
    changes: list[Remedy]
    """By falling gain."""
    retirements: list[Retirement]
    missing_fields: dict[str, str]
    """The fields of sacct that the log lacks, and what each would tell."""
    failed_replays: list[FailedReplay]
    """What they would have shown is missing from `changes` and `retirements`."""
    aliases: Aliases = field(compare=False, repr=False)
    """What a page shows in place of users' names."""

    @property
    def assumptions(self) -> list[str]:
        """What the audit takes for granted. Its doubts are about the log, so they are not here."""
        return sentences(self.select(ASSUMPTION, KEY_ASSUMPTION))

    @property
    def doubts(self) -> list[str]:
        """What could undo the answer, including a replay that misses the log."""
        return sentences(self.select(CRITICAL, DOUBT))

    def recommended(self) -> list[Remedy]:
        """The changes with a clear gain, unless the replay misses the log."""
        is_off = self.baseline_check.matches is False
        return [one for one in self.changes if one.is_clear and not is_off]

    def bar_to_retiring(self) -> str | None:
        """Why the replay cannot show which nodes are spare, if it cannot."""
        bars = {
            "the replay could not be checked against the log": self.baseline_check.matches is None,
            "the replay does not match the log": not self.baseline_check.matches,
            "inferred holds fix waits that fewer GPUs might lengthen": self.holds == "inferred",
            "the pools' sizes are a guess": self.is_split_guessed,
        }
        return next((why for why, holds in bars.items() if holds), None)

    def summary(self) -> dict[str, Any]:
        """What `elastic audit --json` prints."""
        return self._summary("doubts", "assumptions", "warnings", omit=["aliases"])
