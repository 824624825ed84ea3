"""What an audit found, in sentences, which the terminal and the page both show."""

import math
import re
from collections.abc import Iterator

from elastic.audit import Audit, Growth, Remedy
from elastic.audit.findings import LogPeriod, Stranding, WaitRange
from elastic.audit.period import moment_in_words
from elastic.audit.proposals import limit_name
from elastic.audit.ranking import ONE_USER_GAINS
from elastic.common.diagnostics import WARNING, Diagnostic
from elastic.common.formatting import change, counted, figure, first_few, format_duration, percent
from elastic.common.money import assumed_price, is_price_assumed, money
from elastic.compare.comparison import change_of
from elastic.compare.what_if import NOTICED_S
from elastic.report.cautions import cautions, major_assumptions, major_warnings, mismatch_causes
from elastic.report.verdict import jobs_of_log, left_out_of_log
from elastic.report.what_if import about_scatter, first_groups, group_name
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


def answer(found: Audit) -> list[str]:
    """An audit's verdict, its doubts from the gravest, and then the sentences that bear it out."""
    best = next(iter(found.recommended()), None)
    doubts = [*mismatch_causes(found), *_about_holds(found)]
    if best and best.is_harsh and not found.growth:
        doubts.append(Diagnostic("report.others_pay", WARNING, groups=first_groups(best.losers, 1)))
    doubts += [
        *major_warnings(found, found.skipped_by_reason, found.jobs),
        *major_assumptions(found),
    ]

    said = [who_loses(best)] if best and best.losers and not best.is_harsh else []
    said += [*_why_jobs_waited(found), *_other_changes(found), *_since_last_period(found)]
    if wasted := " ".join(_shares_wasted(found)):
        said.append(wasted)
    if found.baseline_check.matches is False:
        verdict = "The replay does not match the log. So no change is recommended."
    elif found.growth:
        verdict = _growth_verdict(found, found.growth)
        said[:0] = [*about_growth(found), f"At today's demand: {_advice(found)}"]
    elif found.baseline:
        verdict = _advice(found)
    else:
        verdict = said.pop(0)
    return [verdict, *cautions(doubts), *said]


def _held_share(found: Audit) -> float:
    """The share of the logged wait that the replay was given, or 0 if it is too small to matter."""
    share = found.baseline_check.held_share or 0
    return share if share >= _NOTABLE_SHARE else 0


def _about_holds(found: Audit) -> Iterator[Diagnostic]:
    if held := _held_share(found):
        is_inferred = found.holds == "inferred"
        yield Diagnostic("report.held_wait", WARNING, share=held, is_inferred=is_inferred)


# Why jobs waited.


def causes_by_share(found: Audit) -> list[tuple[str, float]]:
    """Each cause and its share of the wait, largest first."""
    return sorted((found.wait_shares or {}).items(), key=lambda one: -one[1])


def _why_jobs_waited(found: Audit) -> Iterator[str]:
    if (waits_s := found.logged_wait_s) is None:
        yield "The log has no starts, so it does not say how long jobs waited, or why."
        return
    waited = f"Jobs waited {format_duration(waits_s['mean'])} on average."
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


# What would help.


def _advice(found: Audit) -> str:
    """The change to make, or that there is none."""
    assert found.judged_wait_s is not None
    if found.recommended():
        return _prediction(found, found.recommended()[0])
    if found.retirements:  # which were replayed with nothing else changed
        spare = found.retirements[0]
        gpus = f"{counted(spare.gpus, 'GPU')}{_of_pool(found, spare.pool)}"
        saving = _a_month(found, spare.pool, spare.monthly_saving)
        return f"No change shortens the wait by much, and {gpus} could be retired to save {saving}."
    if found.judged_wait_s <= NOTICED_S:
        return f"No change is needed. In a replay, jobs{_outside(found)} hardly wait."
    if one_users := [one for one in found.changes if one.caveat == ONE_USER_GAINS]:
        limit = one_users[0].limit
        what = f"the limit of {limit_name(limit)}" if limit else "things"
        return f"Keep {what} as it is. The waiting falls on one user, and all others would pay."
    return f"No change that was tried shortens the wait{_outside(found)} by much."


def _outside(found: Audit) -> str:
    """Words that leave out the groups whose waits count for nothing, if there are any."""
    return f" outside {first_few(found.set_aside, 2)}" if found.set_aside else ""


def _prediction(found: Audit, remedy: Remedy) -> str:
    """A change, its cost, and what it does to the wait."""
    assert found.judged_wait_s
    action, before_s, after_s = remedy.action, found.judged_wait_s, remedy.judged_wait_s
    effect = f"from {format_duration(before_s)} to {format_duration(after_s)}"
    if remedy.monthly_cost:
        action = re.sub(r" \(\d[\d,]* nodes?\)", "", action)
        action += f", for {_a_month(found, remedy.subject, remedy.monthly_cost)}"
    if len(re.findall(r"\b\d[\d,.]*\b", action)) > 1:
        effect = f"by {format_duration(before_s - after_s)}"
    return f"{action}. That is predicted to cut the average wait{_outside(found)} {effect}."


def _other_changes(found: Audit) -> Iterator[str]:
    """The best change that costs nothing, and what more GPUs would do, unless those lead."""
    if found.growth or not (clear := found.recommended()):
        return
    if (free := found.best_free_change()) and free is not clear[0]:
        yield f"With no new GPUs or scheduler: {_prediction(found, free)}"
    purchases = [one for one in found.changes if one.kind == "gpus"]
    if not purchases or clear[0].kind == "gpus":
        return
    if purchases[0].is_clear:
        yield f"The best purchase: {_prediction(found, purchases[0])}"
    else:
        most = max(one.gpus for one in purchases)
        yield f"More GPUs would help little, even {most:,} more."


def _a_month(found: Audit, pool: str, amount: float) -> str:
    """What some of a pool's GPUs cost a month, with a word of warning if its price is assumed."""
    pools = found.cluster["pools"] if found.cluster else []
    is_assumed = any(one["name"] == pool and "price" not in one for one in pools)
    return f"{money(amount, found.currency)} a month{' at an assumed price' if is_assumed else ''}"


def _of_pool(found: Audit, pool: str) -> str:
    """Words that name a pool, unless it is the cluster's only one."""
    return f" of {pool}" if found.cluster and len(found.cluster["pools"]) > 1 else ""


def about_ranking(found: Audit) -> list[str]:
    """How the ranking of changes was made, and how far the replay behind it can be trusted."""
    check = found.baseline_check
    method = (
        "Predicted, by replaying the log with each change. With none, the replay has an average "
        f"wait of {format_duration(check.simulated_wait_s)}"
    )
    logged = f"the log's {format_duration(check.logged_wait_s)}"
    if not check.matches:
        said = [found.doubts[0], f"{method}."]
    elif held := _held_share(found):
        why = f"holds give it {percent(held, 0)} of the log's wait"
        said = [f"{method}, against {logged}. That proves little, since {why}."]
    else:
        said = [f"{method}, which matches {logged} for the same jobs."]
    if found.set_aside:
        said.append(
            f"Only the wait{_outside(found)} counts, since a scavenger's jobs are meant to wait, "
            "and no claim is made where the replay misses."
        )
    return said


def who_loses(remedy: Remedy) -> str:
    """The groups that a change harms, if it harms any."""
    losers = first_groups(remedy.losers, 3)
    return f"Who loses: {losers}." if losers else "No group finishes noticeably later."


def notes_on(found: Audit, remedy: Remedy) -> Iterator[str]:
    """What to know about a change: who loses, any effect on the GPU-hours, and its caveat."""
    yield who_loses(remedy)
    moved = change_of(remedy.gpu_hours, found.baseline.gpu_hours if found.baseline else None) or 0
    if abs(moved) >= _SLIGHT_SHARE:
        yield f"Jobs hold {percent(abs(moved), 0)} {'more' if moved > 0 else 'fewer'} GPU-hours."
    if remedy.caveat:
        yield remedy.caveat


def about_other_changes(found: Audit) -> Iterator[str]:
    """Why the changes that are not recommended are not, and how much chance alone does."""
    if found.baseline_check.matches is False:
        return
    for one in found.changes:
        if one.caveat == ONE_USER_GAINS:
            yield f"Not advised: {one.action}. {ONE_USER_GAINS} {who_loses(one)}"
    if any(not (one.is_clear or one.caveat == ONE_USER_GAINS) for one in found.changes):
        yield "The other changes with no number gain too little to notice, or to tell from chance."
    if scatter_s := round(found.scatter_s or 0):
        yield about_scatter(scatter_s)


def about_buying(found: Audit) -> str:
    """How to read the table of purchases."""
    text = (
        f"By gain for the money: how many hours sooner jobs finish in all, for each "
        f"{money(1000, found.currency)} that the new GPUs cost over the log's period."
    )
    return f"{text} {assumed_price(found.currency)}" if is_price_assumed(found) else text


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


# A larger demand.


def _growth_verdict(found: Audit, growth: Growth) -> str:
    when = f"With {percent(growth.share, 0)} more demand" if growth.share else "At today's demand"
    goal = "keep today's waits" if growth.is_target_todays else "meet the target"
    if growth.wait.mean_s <= growth.target_s:
        return f"{when}, today's cluster is predicted to {goal}."
    if growth.wait_with_change and growth.wait_with_change.mean_s <= growth.target_s:
        return f"{when}, one change is predicted to {goal} with no new GPUs."
    if purchase := growth.purchase:
        gpus = counted(sum(purchase.gpus_by_pool.values()), "GPU")
        cost = _a_month(found, next(iter(purchase.gpus_by_pool)), purchase.monthly_cost)
        return f"{when}, you are predicted to need {gpus} more to {goal}, for {cost}."
    return f"{when}, no purchase is predicted to {goal}. A limit or a hold keeps jobs waiting."


def figure_name(target: str) -> str:
    """A figure of the waits in words: `the average wait`, or `the wait that 90% stay within`."""
    name = target.removesuffix("_wait_s")
    return "the average wait" if name == "avg" else f"the wait that {name[1:]}% stay within"


def about_growth(found: Audit) -> list[str]:
    """The waits at the grown demand, and what the purchase would do."""
    if not (growth := found.growth):
        return []
    name = figure_name(growth.target) + _outside(found)
    said = [
        f"With {percent(growth.share, 0)} more demand and no new GPUs, {name} is predicted to go "
        f"from {format_duration(growth.today_s)} to {_with_range(growth.wait)}."
        if growth.share
        else f"In a replay, {name} is {format_duration(growth.today_s)}."
    ]
    if growth.share and growth.target != "avg_wait_s":
        said.append(f"The average wait would be {_with_range(growth.avg_wait)}.")
    if growth.wait_with_change and (free := found.best_free_change()):
        said.append(f"{free.action}, and {name} would be {_with_range(growth.wait_with_change)}.")
    if purchase := growth.purchase:
        gpus = [
            f"{counted(n, 'GPU')}{_of_pool(found, pool)}"
            for pool, n in purchase.gpus_by_pool.items()
        ]
        said.append(
            "With no other change, the cheapest purchase that keeps it within "
            f"{format_duration(growth.target_s)} is {' and '.join(gpus)}. "
            f"It would then be {_with_range(purchase.wait)}."
        )
    return said


def _with_range(wait: WaitRange) -> str:
    mean, low, high = map(format_duration, (wait.mean_s, wait.low_s, wait.high_s))
    return mean if low == high else f"{mean} ({low} to {high})"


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


def _since_last_period(found: Audit) -> Iterator[str]:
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


def _shares_wasted(found: Audit) -> Iterator[str]:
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
    tip = " Leave out --allocations, since only steps have it. Or give your own with --gpu-util."
    tips = {"TRESUsageInTot": tip}
    return [f"{name}: {tells}.{tips.get(name, '')}" for name, tells in found.missing_fields.items()]
