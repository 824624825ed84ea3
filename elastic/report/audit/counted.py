"""What an audit counts in a log, in sentences: why jobs waited, the period, and the waste."""

import math
from collections.abc import Iterator

from elastic.audit import Audit
from elastic.audit.findings import LogPeriod, Stranding
from elastic.audit.period import moment_in_words
from elastic.audit.proposals import limit_name
from elastic.common.formatting import change, counted, figure, first_few, format_duration, percent
from elastic.compare.comparison import change_of
from elastic.report.verdict import jobs_of_log, left_out_of_log
from elastic.report.what_if import group_name
from elastic.sites.slurm import states

CAUSE_NAMES = {
    "preempted": "requeued after preemption",
    "not_eligible": "not yet eligible",
    "limit": "at a limit",
    "outage": "in an outage",
    "reserved": "idle GPUs were reserved",
    "stranded": "idle GPUs lacked CPUs or memory",
    "fragmented": "idle GPUs were in pieces",
    "kept_for_larger": "idle GPUs were kept for a larger job",
    "idle_in_pool": "unexplained",
    "idle_elsewhere": "GPUs idle in other pools",
    "full": "the cluster was full",
    "unknown": "not known",
}
_BECAUSE = {
    "preempted": "they had been preempted, and were queueing again",
    "not_eligible": "they were not yet eligible, as for a dependency or a hold",
    "limit": "they were at a limit",
    "outage": "their nodes were down",
    "reserved": "the idle GPUs were reserved",
    "stranded": "the idle GPUs were stranded, since other jobs had their CPUs or memory",
    "fragmented": "the idle GPUs were in pieces, on too many nodes",
    "kept_for_larger": "the idle GPUs were kept for a larger job ahead",
    "idle_in_pool": "enough GPUs stood idle, and the log does not explain why they were not used",
    "idle_elsewhere": "their own pool was full, and enough GPUs stood idle in others",
    "full": "the cluster was full",
    "unknown": "the log does not show why",
}
_NOTABLE_SHARE = 0.15  # of the wait
_SLIGHT_SHARE = 0.01


# Why jobs waited.


def causes_by_share(found: Audit) -> list[tuple[str, float]]:
    """Each cause and its share of the wait, largest first."""
    return sorted((found.wait_shares or {}).items(), key=lambda one: -one[1])


def why_jobs_waited(found: Audit) -> Iterator[str]:
    if (waits_s := found.logged_wait_s) is None:
        yield "The log has no starts, so it does not say how long jobs waited, or why."
        return
    waited = f"In the log, jobs waited {format_duration(waits_s['mean'])} on average."
    if not found.wait_shares:
        yield waited if waits_s["max"] else "No job waited."
        return
    (cause, share), *others = causes_by_share(found)
    yield f"{waited} For {percent(share, 0)} of that time, {_because(found, cause)}."
    for cause, share in others[:2]:
        if share >= _NOTABLE_SHARE:
            yield f"For {percent(share, 0)}, {_because(found, cause)}."
    if found.wait_shares["stranded"] >= _SLIGHT_SHARE and found.waste.stranded:
        yield f"Who stranded the most: {_stranding_in_words(found.waste.stranded[0])}."
    slowest = f"One job in a hundred waited {format_duration(waits_s['p99'])} or more."
    yield " ".join([slowest, *_who_waited_most(found)])


def _because(found: Audit, cause: str) -> str:
    """A cause as a clause, which for a limit names the main one."""
    if cause != "limit":
        return _BECAUSE[cause]
    top = found.limits[0]
    is_alone = top.share > 0.95 * sum(one.share for one in found.limits)
    return f"{_BECAUSE[cause]}{':' if is_alone else ', chiefly that of'} {limit_name(top.limit)}"


def _stranding_in_words(one: Stranding) -> str:
    needs = [f"{one.cpus_per_gpu:,.0f} CPUs"] if one.cpus_per_gpu else []
    needs += [f"{one.memory_gb_per_gpu:,.0f} GB"] if one.memory_gb_per_gpu else []
    how = f"by taking {' and '.join(needs)} for each GPU" if needs else "with jobs that have no GPU"
    return f"{group_name(one.by, one.name)}, {figure(one.gpu_hours)} GPU-hours, {how}"


def _who_waited_most(found: Audit) -> Iterator[str]:
    """The account, or else the partition, that bore far more than its share of the waiting."""
    groups = [one for one in found.groups if one.by == "account"]
    if len(groups) < 2:
        groups = [one for one in found.groups if one.by == "partition"]
    if len(groups) < 2:
        return
    top, job_share = groups[0], groups[0].jobs / (found.jobs - found.skipped or 1)
    if (top.wait_share or 0) > 1.5 * job_share:
        yield (
            f"{percent(top.wait_share, 0)} of the waiting fell on {group_name(top.by, top.name)}, "
            f"with {percent(job_share, 0)} of the jobs."
        )


# The period.


def covered_periods(found: Audit) -> list[LogPeriod]:
    """The periods from the first submission to the last. Outside them, the log lacks other jobs."""
    with_jobs = [at for at, period in enumerate(found.over_time) if period.jobs]
    return found.over_time[with_jobs[0] : with_jobs[-1] + 1]


def period_in_words(found: Audit, start_s: float, end_s: float) -> str:
    """A period by its first and last days, or by its length if the log has no dates."""
    if found.epoch_s is None:
        return f"over {format_duration(end_s - start_s)}"
    first, last = (moment_in_words(found.epoch_s, s) for s in (start_s, max(start_s, end_s - 1)))
    return f"on {first}" if first == last else f"from {first} to {last}"


def basis_of(found: Audit) -> str:
    """Which jobs were counted, over what time, and which were left out."""
    when = period_in_words(found, found.start_s, found.end_s)
    hours = "" if found.gpu_hours is None else f" {figure(found.gpu_hours)} GPU-hours were held."
    return f"Counted: {jobs_of_log(found)}, {when}.{hours}{left_out_of_log(found)}"


def since_last_period(found: Audit) -> Iterator[str]:
    """How the GPU-hours and the wait have changed since the period before, and by whom."""
    if not (before := found.previous):
        return
    changes = []
    if (moved := change_of(found.gpu_hours, before.gpu_hours)) is not None:
        hours = f"from {figure(before.gpu_hours)} to {figure(found.gpu_hours)} ({change(moved)})"
        changes.append(f"the GPU-hours went {hours}")
    if before.logged_wait_s and found.logged_wait_s:
        then, now = (
            format_duration(one["mean"]) for one in (before.logged_wait_s, found.logged_wait_s)
        )
        changes.append(f"the average wait went from {then} to {now}")
    if changes:
        yield f"Against the period before, {', and '.join(changes)}."
    if len(before.shifts) > 1:
        top = before.shifts[0]
        hours = f"{figure(top.previous_gpu_hours)} to {figure(top.gpu_hours)} GPU-hours"
        yield f"The largest change was of {group_name(top.by, top.name)}, from {hours}."


# Waste.


def _at_least(found: Audit) -> str:
    """Words that mark unallocated GPUs as a lower bound, if the cluster may be larger."""
    return "at least " if found.is_size_assumed else ""


def shares_wasted(found: Audit) -> Iterator[str]:
    waste = found.waste
    if waste.unfinished_gpu_hours and found.gpu_hours:
        share = percent(waste.unfinished_gpu_hours / found.gpu_hours, 0)
        if waste.unknown_state_gpu_hours:
            share = f"At least {share}"
        yield f"{share} of the GPU-hours went to jobs that failed, timed out or were cancelled."
    if (idle := waste.held_idle) and idle.measured_gpu_hours:
        share = percent(idle.idle_gpu_hours / idle.measured_gpu_hours, 0)
        least = "at least " if idle.is_lower_bound else ""
        read = percent(idle.measured_gpu_hours / (found.gpu_hours or math.inf), 0)
        yield f"In the {read} of GPU-hours that have a reading, {least}{share} were held but idle."
        accounts = [one for one in found.groups if one.by == "account" and one.held_idle_gpu_hours]
        if len(accounts) > 1:
            top = max(accounts, key=lambda one: one.held_idle_gpu_hours or 0)
            hours = figure(top.held_idle_gpu_hours)
            yield f"The most were of {group_name(top.by, top.name)}, with {hours} GPU-hours."
    if (whole := waste.cluster) and whole.gpu_hours:
        unheld = whole.unheld_gpu_hours / whole.gpu_hours
        if found.is_size_assumed:  # a lower bound must not be rounded up
            unheld = math.floor(100 * unheld) / 100
        yield f"On average, {_at_least(found)}{percent(unheld, 0)} of the GPUs were unallocated."


def about_waste(found: Audit) -> Iterator[str]:
    """A note on each kind of waste that the log shows."""
    waste = found.waste
    if by_state := found.gpu_hours_by_state:
        each = [f"{name} {figure(hours)}" for name, hours in by_state.items()]
        note = f"GPU-hours by how jobs ended: {first_few(each, 8)}."
        if states.TIMEOUT in by_state:
            note += " A job that timed out may have saved its work."
        if hours := waste.unknown_state_gpu_hours:
            note += (
                f" For {figure(hours)} of them, it is unknown whether the state means a failure."
            )
        yield note
    if waste.stranded:
        each = list(map(_stranding_in_words, waste.stranded[:3]))
        more = f"; and {len(waste.stranded) - 3:,} more" if len(waste.stranded) > 3 else ""
        yield f"Stranded, since their nodes had no CPUs or memory left: {'; '.join(each)}{more}."
    if idle := waste.held_idle:
        note = (
            f"Of the {figure(idle.measured_gpu_hours)} GPU-hours that have a reading, "
            f"{'at least ' if idle.is_lower_bound else ''}{figure(idle.idle_gpu_hours)} were held "
            "but idle."
        )
        if idle.is_lower_bound:
            note += " Slurm keeps only a job's busiest reading, so it may be far more."
        if idle.unused_jobs:
            jobs, held = counted(idle.unused_jobs, "job"), figure(idle.unused_gpu_hours)
            note += f" {jobs} never used a GPU, and held {held} GPU-hours."
        yield note
    if whole := waste.cluster:
        outages = "outside outages, " if found.cluster and found.cluster["outages"] else ""
        note = (
            f"Of the {figure(whole.gpu_hours)} GPU-hours in service, {outages}"
            f"{_at_least(found)}{figure(whole.unheld_gpu_hours)} were unallocated. "
        )
        if whole.peak_gpus <= whole.gpus:
            note += f"At most {whole.peak_gpus:,} of {whole.gpus:,} GPUs were held at once."
        else:
            note += (
                f"The log shows {whole.peak_gpus:,} held at once, more than the {whole.gpus:,} "
                "that there are."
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
    tip = " Leave out --allocations, since only steps have it. Or give your own with --gpu-util."
    tips = {"TRESUsageInTot": tip}
    return [f"{name}: {tells}.{tips.get(name, '')}" for name, tells in found.missing_fields.items()]
