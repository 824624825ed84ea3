"""What an audit found, in sentences, which the terminal and the page both show."""

from collections.abc import Iterator
from datetime import UTC, datetime

from elastic.audit import Audit, Remedy
from elastic.audit.findings import LogPeriod
from elastic.audit.proposals import limit_name
from elastic.common.diagnostics import ASSUMED_PRICE, CRITICAL, sentences
from elastic.common.formatting import change, counted, figure, first_few, format_duration, percent
from elastic.compare.comparison import change_of
from elastic.compare.what_if import NOTICED_S
from elastic.report.cautions import cautions, major_assumptions, major_warnings
from elastic.report.verdict import jobs_of_log, left_out_of_log
from elastic.report.what_if import about_scatter, first_groups, group_name
from elastic.sites.slurm import states

CAUSE_NAMES = {
    "not_eligible": "not yet eligible",
    "limit": "at a limit",
    "outage": "in an outage",
    "idle_in_pool": "GPUs idle in the pool",
    "idle_elsewhere": "GPUs idle in other pools",
    "full": "the cluster was full",
    "unknown": "not known",
}
_BECAUSE = {
    "not_eligible": "they were not yet eligible, as for a dependency or a hold",
    "limit": "they were at a limit",
    "outage": "their nodes were down",
    "idle_in_pool": "enough GPUs stood idle in their own pool: in pieces, kept for a job ahead, or "
    "barred by a rule that is not known here",
    "idle_elsewhere": "their own pool was full, and enough GPUs stood idle in others",
    "full": "the cluster was full",
    "unknown": "the log does not show why",
}
_NOTABLE_SHARE = 0.15  # of the wait
_SLIGHT_SHARE = 0.01


def answer(found: Audit) -> list[str]:
    """The sentences that open an audit: why jobs waited, what would help, and what was wasted."""
    is_trusted, said = found.baseline_check.matches is not False, []
    if not is_trusted:
        said += sentences(found.select(CRITICAL))
        said.append(
            "Until the replay matches the log, no change is recommended, and the ranking holds "
            "only for the replay. What follows here is counted from the log itself."
        )
    said += [*_about_holds(found), *_why_jobs_waited(found)]
    if is_trusted:
        said += _what_would_help(found)
    if wasted := " ".join(_shares_wasted(found)):
        said.append(wasted)
    major = [*major_warnings(found, found.skipped_by_reason, found.jobs), *major_assumptions(found)]
    return [*said, *cautions(major)]


def _held_share(found: Audit) -> float:
    """The share of the logged wait that the replay was given, or 0 if it is too small to matter."""
    share = found.baseline_check.held_share or 0
    return share if share >= _NOTABLE_SHARE else 0


def _about_holds(found: Audit) -> Iterator[str]:
    if held := _held_share(found):
        source, doubt = "the log's eligible times", ""
        if found.holds == "inferred":
            source, doubt = "--holds inferred", ", though a change might really shorten it"
        yield (
            f"The replay takes {percent(held, 0)} of the logged wait as given, from {source}. "
            f"No gain can be predicted on that part{doubt}."
        )


def causes_by_share(found: Audit) -> list[tuple[str, float]]:
    """Each cause and its share of the wait, largest first."""
    return sorted((found.wait_shares or {}).items(), key=lambda one: -one[1])


def _why_jobs_waited(found: Audit) -> Iterator[str]:
    if (waits_s := found.logged_wait_s) is None:
        yield "The log has no starts, so it does not say how long jobs waited, or why."
        return
    waited = (
        f"Jobs waited {format_duration(waits_s['mean'])} on average, and one in a hundred "
        f"{format_duration(waits_s['p99'])} or more."
    )
    if not found.wait_shares:
        yield waited if waits_s["max"] else "No job waited."
        return
    (cause, share), *others = causes_by_share(found)
    yield f"{waited} For {percent(share, 0)} of that time, {_because(found, cause)}."
    for cause, share in others[:2]:
        if share >= _NOTABLE_SHARE:
            yield f"For {percent(share, 0)}, {_because(found, cause)}."
    yield from _who_waited_most(found)


def _because(found: Audit, cause: str) -> str:
    """A cause as a clause, which for a limit names the main one."""
    if cause != "limit":
        return _BECAUSE[cause]
    top = found.limits[0]
    if top.share > 0.95 * sum(one.share for one in found.limits):
        return f"{_BECAUSE[cause]}: {limit_name(top.limit)}"
    share = f"{percent(top.share, 0)} of the wait"
    return f"{_BECAUSE[cause]}. The limit of {limit_name(top.limit)} alone caused {share}"


def _who_waited_most(found: Audit) -> Iterator[str]:
    """The account, or else the partition, that bore far more than its share of the waiting."""
    groups = [one for one in found.groups if one.by == "account"]
    if len(groups) < 2:
        groups = [one for one in found.groups if one.by == "partition"]
    if len(groups) < 2:
        return
    top, job_share = groups[0], groups[0].jobs / (found.jobs - found.skipped)
    if (top.wait_share or 0) > 1.5 * job_share:
        yield (
            f"{percent(top.wait_share, 0)} of the waiting fell on {group_name(top.by, top.name)}, "
            f"with {percent(job_share, 0)} of the jobs. They waited "
            f"{format_duration(top.avg_wait_s)} on average."
        )


def clear_gains(found: Audit) -> list[Remedy]:
    """The changes whose gain in the replay is clear, whether or not that matches the log."""
    return [one for one in found.changes if one.is_clear]


def _what_would_help(found: Audit) -> Iterator[str]:
    if found.baseline is None:
        return
    if clear_gains(found):
        # A retirement was replayed with nothing else changed, so it may not hold beside these.
        yield from _best_changes(found)
        return
    if found.baseline.avg_wait_s <= NOTICED_S:
        yield "In the replay jobs hardly wait, so no change could gain much."
    elif _held_share(found):
        yield "On the rest of the wait, no change that was tried gains enough to recommend."
    else:
        yield "No change that was tried shortens the wait by much."
    if found.retirements:
        spare = found.retirements[0]
        gpus = f"{counted(spare.gpus, 'GPU')}{_of_pool(found, spare.pool)}"
        yield f"As things are, {gpus} could be retired with little change in anyone's wait."


def _best_changes(found: Audit) -> Iterator[str]:
    """The best change of all, the best that costs nothing, and what more GPUs would do."""
    best = _best_of(found, clear_gains(found))
    yield f"What would help most: {_prediction(found, best)}"
    free = next((one for one in clear_gains(found) if one.kind not in ("gpus", "elastic")), best)
    if free is not best:
        yield f"Of the changes that need no new GPUs or scheduler: {_prediction(found, free)}"
    purchases = [one for one in found.changes if one.kind == "gpus"]
    if not purchases or best.kind == "gpus":
        return
    gain, clear = purchases[0].gain or 0, [one for one in purchases if one.is_clear]
    more = f"up to {max(one.gpus for one in purchases):,} more, of any type that was tried,"
    if gain >= _NOTABLE_SHARE:
        yield f"The best purchase: {_prediction(found, _best_of(found, clear or purchases))}"
    elif gain >= _SLIGHT_SHARE:
        yield f"More GPUs would help little: {more} cut the wait by {percent(gain, 0)} at best."
    else:
        yield f"More GPUs would not help: {more} do not shorten the wait."


def _best_of(found: Audit, ranked: list[Remedy]) -> Remedy:
    """The cheapest of the changes that only chance sets apart from the first."""
    longest_s = ranked[0].avg_wait_s + (found.scatter_s or 0)
    tied = [one for one in ranked if one.avg_wait_s <= longest_s]
    return min(tied, key=lambda one: (one.monthly_cost, one.kind == "elastic"))


def _prediction(found: Audit, remedy: Remedy) -> str:
    """A change, its cost, and what it does to the wait, to follow a colon."""
    assert found.baseline
    action = remedy.action[0].lower() + remedy.action[1:]
    if remedy.monthly_cost:
        action += f", for {_a_month(found, remedy.subject, remedy.monthly_cost)}"
    before, after = format_duration(found.baseline.avg_wait_s), format_duration(remedy.avg_wait_s)
    effect = f"the average wait falls from {before} to {after} ({change(-(remedy.gain or 0))})"
    return f"{action}. In a replay, {effect}. {who_loses(remedy)}"


def _a_month(found: Audit, pool: str, amount: float) -> str:
    """What some of a pool's GPUs cost a month, with a word of warning if its price is assumed."""
    pools = found.cluster["pools"] if found.cluster else []
    is_assumed = any(one["name"] == pool and "price" not in one for one in pools)
    return f"{figure(amount)} a month{' at an assumed price' if is_assumed else ''}"


def _of_pool(found: Audit, pool: str) -> str:
    """Words that name a pool, unless it is the cluster's only one."""
    return f" of {pool}" if found.cluster and len(found.cluster["pools"]) > 1 else ""


def _at_least(found: Audit) -> str:
    """Words that mark unallocated GPUs as a lower bound, if the cluster may be larger."""
    return "at least " if found.is_size_assumed else ""


def _shares_wasted(found: Audit) -> Iterator[str]:
    waste = found.waste
    if waste.unfinished_gpu_hours and found.gpu_hours:
        share = percent(waste.unfinished_gpu_hours / found.gpu_hours, 0)
        yield f"{share} of the GPU-hours went to jobs that failed, timed out or were cancelled."
    if (idle := waste.held_idle) and idle.measured_gpu_hours:
        share = percent(idle.idle_gpu_hours / idle.measured_gpu_hours, 0)
        yield f"Where their use was measured, jobs left at least {share} of their GPUs idle."
    if (whole := waste.cluster) and whole.gpu_hours:
        share = percent(whole.unheld_gpu_hours / whole.gpu_hours, 0)
        yield f"On average, {_at_least(found)}{share} of the GPUs were unallocated."


def covered_periods(found: Audit) -> list[LogPeriod]:
    """The periods from the first submission to the last. Outside them, the log lacks other jobs."""
    with_jobs = [at for at, period in enumerate(found.over_time) if period.jobs]
    return found.over_time[with_jobs[0] : with_jobs[-1] + 1]


def basis_of(found: Audit) -> str:
    """Which jobs were counted, over what time, and which were left out."""
    periods = covered_periods(found)
    first_s, last_s = periods[0].start_s, periods[-1].end_s - 1
    when = f"over {format_duration(last_s - first_s)}"
    if found.epoch_s is not None:
        days = [datetime.fromtimestamp(found.epoch_s + s, UTC).date() for s in (first_s, last_s)]
        when = f"on {days[0]}" if days[0] == days[1] else f"from {days[0]} to {days[1]}"
    hours = "" if found.gpu_hours is None else f" They held {figure(found.gpu_hours)} GPU-hours."
    return f"Counted: {jobs_of_log(found)}, {when}.{hours}{left_out_of_log(found)}"


def about_ranking(found: Audit) -> list[str]:
    """How the ranking of changes was made, and how far the replay behind it can be trusted."""
    check = found.baseline_check
    method = (
        "Predicted, by replaying the log with each change. With none, the replay has an average "
        f"wait of {format_duration(check.simulated_wait_s)}"
    )
    if not check.matches:
        return [found.doubts[0], f"{method}."]
    logged = f"the log's {format_duration(check.logged_wait_s)}"
    if held := _held_share(found):
        why = f"holds give it {percent(held, 0)} of the log's wait"
        return [f"{method}, against {logged}. That proves little, since {why}."]
    return [f"{method}, which matches {logged}."]


def who_loses(remedy: Remedy) -> str:
    """The groups that a change harms the most, if it harms any."""
    losers = first_groups(remedy.losers, 2)
    return f"Who loses: {losers}." if losers else "No group finishes noticeably later."


def notes_on(found: Audit, remedy: Remedy) -> Iterator[str]:
    """What to know about a change: any effect on the GPU-hours, and its caveat."""
    moved = change_of(remedy.gpu_hours, found.baseline.gpu_hours if found.baseline else None) or 0
    if abs(moved) >= _SLIGHT_SHARE:
        yield f"Jobs hold {percent(abs(moved), 0)} {'more' if moved > 0 else 'fewer'} GPU-hours."
    if remedy.caveat:
        yield remedy.caveat


def about_small_gains(found: Audit) -> Iterator[str]:
    """From where in the ranking the gains mean nothing, and how much chance alone does."""
    clear = len(clear_gains(found))
    if any(one.kind != "gpus" for one in found.changes[clear:]):
        which = f"From {clear + 1} on, any" if clear else "Any"
        yield f"{which} cut in the wait is too small to notice, or to tell from chance."
    if scatter_s := round(found.scatter_s or 0):
        yield about_scatter(scatter_s)


def about_buying(found: Audit) -> str:
    """How to read the table of purchases."""
    text = (
        "By gain for the money: how many hours sooner jobs finish in all, for each 1,000 units of "
        "money that the new GPUs cost over the log's period."
    )
    return f"{text} {ASSUMED_PRICE}" if ASSUMED_PRICE in found.diagnostics else text


def about_retiring(found: Audit) -> list[str]:
    """Which nodes could be retired, or why none is named."""
    if why := found.why_not_retire():
        return [f"No advice is given on retiring nodes, since {why}."]
    if not found.retirements:
        return ["No node was found that could be retired without a longer wait for someone."]
    said = [
        f"{counted(one.nodes, 'node')} ({counted(one.gpus, 'GPU')}){_of_pool(found, one.pool)} "
        f"could be retired, to save {_a_month(found, one.pool, one.monthly_saving)}. "
        f"The average wait would be {format_duration(one.avg_wait_s)}."
        for one in found.retirements
    ]
    return [*said, "Each holds only by itself, and not together with any change above."]


def about_waste(found: Audit) -> Iterator[str]:
    """A note on each kind of waste that the log shows."""
    waste = found.waste
    if by_state := found.gpu_hours_by_state:
        each = [f"{name} {figure(hours)}" for name, hours in by_state.items()]
        note = f"GPU-hours by how jobs ended: {first_few(each, 8)}."
        if states.TIMEOUT in by_state:
            note += " A job that timed out may have saved its work."
        yield note
    if idle := waste.held_idle:
        note = (
            f"Of the {figure(idle.measured_gpu_hours)} GPU-hours that have a reading, at least "
            f"{figure(idle.idle_gpu_hours)} were held but idle. Slurm keeps only a job's busiest "
            "reading, so it may be far more."
        )
        if idle.unused_jobs:
            jobs, hours = counted(idle.unused_jobs, "job"), figure(idle.unused_gpu_hours)
            note += f" {jobs} never used a GPU, and held {hours} GPU-hours."
        yield note
    if whole := waste.cluster:
        note = (
            f"Of the {figure(whole.gpu_hours)} GPU-hours in service up to the last job's start, "
            f"{_at_least(found)}{figure(whole.unheld_gpu_hours)} were unallocated. At most "
            f"{whole.peak_gpus:,} of {whole.gpus:,} GPUs were held at once."
        )
        if pools := [one for one in waste.pools if one.gpu_hours and one.gpus < whole.gpus]:
            each = [f"{p.name} {percent(p.unheld_gpu_hours / p.gpu_hours, 0)}" for p in pools]
            guessed = " as guessed" if found.is_split_guessed else ""
            note += f" Unallocated, by pool{guessed}: {first_few(each, 8)}."
        yield note
    if limits := waste.time_limits:
        note = (
            f"The median job used {percent(limits.median_used_share, 0)} of its time limit, and "
            f"{percent(limits.jobs_by_tenth[0] / limits.jobs, 0)} of jobs used under a tenth."
        )
        if limits.jobs_without_limit:
            note += f" Another {limits.jobs_without_limit:,} had none."
        yield note


def about_missing_fields(found: Audit) -> list[str]:
    """Each field of sacct that the log lacks, and what it would tell."""
    tips = {"TRESUsageInTot": " Leave out --allocations, since only steps have it."}
    return [f"{name}: {tells}.{tips.get(name, '')}" for name, tells in found.missing_fields.items()]
