"""What an audit found. Whatever the log cannot tell is None."""

from dataclasses import dataclass, field
from typing import Any

from elastic.clusters.history import Holds
from elastic.clusters.limits import Limit
from elastic.clusters.privacy import Aliases
from elastic.common.diagnostics import Diagnosed, Severity, sentences
from elastic.compare import BaselineCheck
from elastic.compare.what_if import GroupEffect, JobTimes


@dataclass(frozen=True)
class JobGroup:
    """The waits and GPU-hours of one group of jobs, such as an account's.

    Attributes:
        by: The kind of group: `account`, `user`, `partition`, `gpu_type`, `qos` or `size`.
        wait_share: The group's share of all the logged waiting.
        main_cause: The cause of the largest part of its waiting.
        unfinished_gpu_hours: The GPU-hours of its jobs that failed, timed out or were cancelled.
        held_idle_gpu_hours: The least that its jobs held and did not use.
    """

    by: str
    name: str
    jobs: int
    gpu_hours: float | None
    avg_wait_s: float | None
    wait_share: float | None
    main_cause: str | None
    unfinished_gpu_hours: float | None
    held_idle_gpu_hours: float | None


@dataclass(frozen=True)
class LogPeriod:
    """An hour, a day or a week of a log. Its jobs and waits are of those submitted in it."""

    start_s: float
    """When it begins on the log's clock, whose zero is the audit's `epoch_s`."""
    end_s: float
    jobs: int
    avg_wait_s: float | None
    wait_s_by_cause: dict[str, float] | None
    gpu_hours: float | None
    """The GPU-hours held within it. A job with no logged start counts where it was submitted."""


@dataclass(frozen=True)
class LimitWait:
    """A limit, and the share of all the logged waiting that passed at it."""

    limit: Limit
    share: float


@dataclass(frozen=True)
class HeldIdle:
    """GPUs that jobs held and did not use."""

    measured_gpu_hours: float
    """The GPU-hours of the jobs that have a reading."""
    idle_gpu_hours: float
    unused_jobs: int
    """How many jobs never used a GPU at all."""
    unused_gpu_hours: float
    is_lower_bound: bool
    """Whether any reading is Slurm's `gres/gpuutil`, which is a job's peak and not its mean."""


@dataclass(frozen=True)
class Stranding:
    """Idle GPUs that no usual job could use, since one group's jobs had their CPUs or memory."""

    by: str
    """The kind of group: the first of `account`, `user` and `partition` that the log has."""
    name: str
    gpu_hours: float
    cpus_per_gpu: float | None
    """What the jobs at fault took for each of their own GPUs. None if they had none."""
    memory_gb_per_gpu: float | None


@dataclass(frozen=True)
class PoolUse:
    """How far a pool or the cluster was used, from the log's first submission until its last."""

    name: str
    gpus: int
    peak_gpus: int
    gpu_hours: float
    """The GPU-hours that were in service."""
    unheld_gpu_hours: float
    """The GPU-hours in service that no job held."""


@dataclass(frozen=True)
class TimeLimitUse:
    """How much of their time limits jobs used."""

    jobs: int
    jobs_without_limit: int
    median_used_share: float
    jobs_by_tenth: list[int]
    """How many jobs used under a tenth of their limit, under two tenths, and so on."""


@dataclass(frozen=True)
class Waste:
    """The GPU-hours that gave no result, and the time limits that mislead the scheduler.

    Attributes:
        unfinished_gpu_hours: The GPU-hours of jobs that failed, timed out or were cancelled.
        held_idle: What jobs held and did not use.
        cluster: How much of the cluster no job held.
        pools: The same for each pool of which the log shows which jobs ran there.
        time_limits: The jobs' run times against their limits.
        unknown_state_gpu_hours: The GPU-hours of jobs whose state is not one that is recognised.
        stranded: The groups that stranded GPUs, by falling GPU-hours.
    """

    unfinished_gpu_hours: float | None
    held_idle: HeldIdle | None
    cluster: PoolUse | None
    pools: list[PoolUse]
    time_limits: TimeLimitUse | None
    unknown_state_gpu_hours: float
    stranded: list[Stranding]


@dataclass(frozen=True)
class GroupShift:
    """One group's use and waits, in the audit's period and in the one before."""

    by: str
    name: str
    gpu_hours: float
    previous_gpu_hours: float
    avg_wait_s: float | None
    previous_avg_wait_s: float | None


@dataclass(frozen=True)
class PreviousPeriod:
    """The period before the audit's, with the groups whose GPU-hours changed most first."""

    start_s: float
    end_s: float
    jobs: int
    gpu_hours: float | None
    logged_wait_s: dict[str, float] | None
    shifts: list[GroupShift]


@dataclass(frozen=True)
class WaitRange:
    """A figure of the waits: its mean over several draws of the demand, and its least and most."""

    mean_s: float
    low_s: float
    high_s: float


@dataclass(frozen=True)
class Purchase:
    """GPUs to buy, by pool, with what they cost and the target's figure that they would give."""

    gpus_by_pool: dict[str, int]
    monthly_cost: float
    wait: WaitRange


@dataclass(frozen=True)
class Growth:
    """The waits if demand grows, and what to buy. All are predicted.

    Attributes:
        share: By how much the GPU-hours that are asked for grow.
        draws: How many times the added demand was drawn.
        target: The figure that is to be kept: `avg_wait_s`, or a percentile such as `p90_wait_s`.
        target_s: The most that it may be.
        is_target_todays: Whether that is what it is today.
        today_s: That figure today.
        wait: That figure at the grown demand, on today's cluster.
        avg_wait: The average wait then.
        wait_with_change: The target's figure then, with the audit's `best_free_change` if any.
        purchase: The cheapest that meets the target. None if none is needed, or none was found.
    """

    share: float
    draws: int
    target: str
    target_s: float
    is_target_todays: bool
    today_s: float
    wait: WaitRange
    avg_wait: WaitRange
    wait_with_change: WaitRange | None
    purchase: Purchase | None


@dataclass(frozen=True)
class Remedy:
    """One change to the cluster, and what a replay with only that change showed.

    Attributes:
        kind: `limit`, `cpus_per_gpu`, `memory_per_gpu`, `overflow`, `scavenger`, `reservation`,
            `time_limits`, `gpus` or `elastic`.
        subject: The account, pool or partitions that it is about, or `all`.
        action: The change, in words.
        avg_wait_s: The average wait with the change. `avg_jct_s` and `gpu_hours` are with it too.
        gain: The share of the baseline's average wait that it takes away.
        judged_wait_s: The average wait with the change, but for the audit's `set_aside` groups.
        is_clear: Whether that gain is large enough to notice, is more than chance, rests on a
            replay that matches the log, and is not one user's at a heavy cost to others.
        is_harsh: Whether it makes many other jobs wait much longer.
        gpus: The GPUs that it adds.
        monthly_cost: What those cost a month.
        hours_saved_per_1000: How much sooner jobs finish in all, for each 1,000 units of money.
        setting: The lines that tell Slurm, if there are any.
        caveat: What to know before making the change.
        limit: The limit that it changes, as that is today.
        winners: The groups whose jobs finish noticeably sooner, with the largest gain first.
        losers: All the groups whose jobs finish noticeably later, with the largest loss first.
    """

    kind: str
    subject: str
    action: str
    avg_wait_s: float = 0.0
    gain: float | None = None
    judged_wait_s: float = 0.0
    is_clear: bool = False
    is_harsh: bool = False
    avg_jct_s: float = 0.0
    gpu_hours: float = 0.0
    gpus: int = 0
    monthly_cost: float = 0.0
    hours_saved_per_1000: float | None = None
    setting: str | None = None
    caveat: str | None = None
    limit: Limit | None = None
    winners: tuple[GroupEffect, ...] = ()
    losers: tuple[GroupEffect, ...] = ()


@dataclass(frozen=True)
class Retirement:
    """Nodes of one pool whose loss nobody would notice, if they alone were retired.

    Attributes:
        nodes: How many nodes could go, which have `gpus` in all.
        avg_wait_s: The average wait without them.
        monthly_saving: What they cost a month.
    """

    pool: str
    nodes: int
    gpus: int
    avg_wait_s: float
    monthly_saving: float


@dataclass(frozen=True)
class FailedReplay:
    """A replay that crashed: the change that it was to try, or today's cluster, and its error."""

    what: str
    error: str


@dataclass(frozen=True, kw_only=True)
class Audit(Diagnosed):
    """What `audit` found. Every counted figure is over the jobs that had or sought GPUs."""

    source: str
    """Where the log came from."""
    jobs: int
    """All of the period's jobs, including those that were `skipped`."""
    skipped: int
    skipped_by_reason: dict[str, int]
    epoch_s: float | None
    """The zero of the log's clock, in seconds since 1970, if the log has dates."""
    start_s: float
    """When the period begins, on that clock."""
    end_s: float
    gpu_hours: float | None
    """Those that were held within the period, by any job."""
    logged_wait_s: dict[str, float] | None
    """The mean and percentiles of the waits."""
    wait_shares: dict[str, float] | None
    """Each cause's share of all the waiting. They add up to 1."""
    limits: list[LimitWait]
    """The limits that jobs waited at, by falling share of the wait."""
    groups: list[JobGroup]
    over_time: list[LogPeriod]
    gpu_hours_by_state: dict[str, float] | None
    waste: Waste
    previous: PreviousPeriod | None
    """None unless a period was given, and the log covers the one before it."""
    currency: str
    cluster: dict[str, Any] | None
    """Today's cluster, with a cluster file's keys and a `basis`: file, inferred or uniform."""
    is_size_assumed: bool
    """Whether the cluster's size comes from the log's busiest moments."""
    is_split_guessed: bool
    """Whether GPUs that the log never shows in use were shared between its pools by a guess."""
    holds: Holds
    baseline_check: BaselineCheck
    baseline: JobTimes | None = None
    """The replay of today's cluster, which `changes` are set against. None if none was made."""
    scatter_s: float | None = None
    """How far the baseline's average wait moves by chance."""
    set_aside: list[str] = field(default_factory=list)
    """The partitions or QOSs whose gains count for nothing: scavengers, and those that miss."""
    judged_wait_s: float | None = None
    """The baseline's average wait, but for those."""
    changes: list[Remedy] = field(default_factory=list)
    """Every change that was replayed, the most advisable first."""
    growth: Growth | None = None
    retirements: list[Retirement] = field(default_factory=list)
    missing_fields: dict[str, str]
    """The fields of sacct that the log lacks, and what each would tell."""
    failed_replays: list[FailedReplay] = field(default_factory=list)
    """The replays that crashed. What they would show is not in `changes` or `retirements`."""
    aliases: Aliases = field(compare=False, repr=False)
    """What a page shows in place of users' names."""

    @property
    def assumptions(self) -> list[str]:
        """What the audit takes for granted. Its doubts are about the log, so they are not here."""
        return sentences(self.select(Severity.ASSUMPTION, Severity.KEY_ASSUMPTION))

    @property
    def doubts(self) -> list[str]:
        """What could undo the answer, including a replay that misses the log."""
        return sentences(self.select(Severity.CRITICAL, Severity.DOUBT))

    def recommended(self) -> list[Remedy]:
        """The changes with a clear gain."""
        return [one for one in self.changes if one.is_clear]

    def best_free_change(self) -> Remedy | None:
        """The first of the recommended changes that needs no new GPUs and no elastic jobs."""
        return next((c for c in self.recommended() if c.kind not in ("gpus", "elastic")), None)

    def why_not_retire(self) -> str | None:
        """Why the replay cannot show which nodes are spare, if it cannot."""
        reasons = {
            "the replay could not be checked against the log": self.baseline_check.matches is None,
            "the replay does not match the log": not self.baseline_check.matches,
            "the replay misses some jobs' waits": bool(self.baseline_check.missed),
            "inferred holds fix waits that fewer GPUs might lengthen": self.holds == "inferred",
            "the pools' sizes are a guess": self.is_split_guessed,
            "the log covers only a part of the period": any(
                one.code == "audit.period_not_covered" for one in self.diagnostics
            ),
        }
        return next((why for why, applies in reasons.items() if applies), None)

    def summary(self) -> dict[str, Any]:
        """What `elastic audit --json` prints."""
        return self._summary("doubts", "assumptions", "warnings", omit=["aliases"])
