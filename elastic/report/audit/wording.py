"""What an audit found, in sentences."""

from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from elastic.audit import Audit, Remedy
from elastic.audit.findings import LogPeriod
from elastic.audit.proposals import named
from elastic.common.diagnostics import ASSUMED_PRICE, CRITICAL, sentences
from elastic.common.phrases import counted, first_few, long_time
from elastic.compare.comparison import change_of
from elastic.compare.what_if import NOTICED_S
from elastic.report.cautions import cautions, major_assumptions, major_warnings
from elastic.report.effects import about_scatter, foremost, group_name
from elastic.report.units import change, figure, percent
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
_NOTABLE = 0.15
_LEAST_GAIN = 0.01
_UNTRUSTED = (
    "Until the replay matches the log, no change is recommended, and the ranking holds only for "
    "the replay. What follows here is counted from the log itself."
)


def answer(found: Audit) -> list[str]:
    is_off = found.baseline_check.matches is False
    major = [*major_warnings(found, found.skipped_by_reason, found.jobs), *major_assumptions(found)]
    return [
        *([*sentences(found.select(CRITICAL)), _UNTRUSTED] if is_off else []),
        *_about_holds(found),
        *_why(found),
        *([] if is_off else _what_helps(found)),
        *_wasted(found),
        *cautions(major),
    ]


def covered_periods(found: Audit) -> list[LogPeriod]:
    """From the first submission to the last. Outside those, the log lacks the other jobs."""
    places = [at for at, one in enumerate(found.over_time) if one.jobs]
    return found.over_time[places[0] : places[-1] + 1]


def basis_of(found: Audit) -> str:
    periods = covered_periods(found)
    first, last = periods[0].start_s, periods[-1].end_s - 1
    when = f"over {long_time(last - first)}"
    if found.epoch_s is not None:
        days = [datetime.fromtimestamp(found.epoch_s + one, UTC).date() for one in (first, last)]
        when = f"on {days[0]}" if days[0] == days[1] else f"from {days[0]} to {days[1]}"
    hours = f" They held {figure(found.gpu_hours)} GPU-hours." * (found.gpu_hours is not None)
    left_out = ", ".join(f"{why}: {count:,}" for why, count in found.skipped_by_reason.items())
    return (
        f"Counted: {counted(found.jobs - found.skipped, 'job')} of {Path(found.source).name}, "
        f"{when}.{hours}" + f" Left out: {found.skipped:,} ({left_out})." * bool(left_out)
    )


def helpful(found: Audit) -> list[Remedy]:
    return [one for one in found.changes if one.is_clear]


def listed(found: Audit) -> list[Remedy]:
    """A purchase that gains little is left to the table of purchases."""
    return [one for one in found.changes if one.is_clear or one.kind != "gpus"]


def about_ranking(found: Audit) -> list[str]:
    check = found.baseline_check
    today = f"an average wait of {long_time(check.simulated_wait_s)}"
    if check.matches:
        logged = f"the log's {long_time(check.logged_wait_s)}"
        how = f"which matches {logged}"
        if held := _held_share(found):
            how = f"against {logged}. That proves little, since holds give it {percent(held, 0)}"
            how += " of the log's wait"
        return [
            f"Predicted, by replaying the log with each change. With none, the replay has {today}, "
            f"{how}."
        ]
    return [
        found.doubts[0],
        f"Predicted, by replaying the log with each change. With none, the replay has {today}.",
    ]


def who_loses(remedy: Remedy) -> str:
    losers = foremost(remedy.losers)
    return f"Who loses: {losers}." if losers else "No group finishes noticeably later."


def notes_on(found: Audit, remedy: Remedy) -> list[str]:
    moved = change_of(remedy.gpu_hours, found.baseline.gpu_hours if found.baseline else None) or 0
    hours = f"Jobs hold {percent(abs(moved), 0)} {'more' if moved > 0 else 'fewer'} GPU-hours."
    return [hours] * (abs(moved) >= 0.01) + [remedy.caveat or ""] * bool(remedy.caveat)


def about_the_rest(found: Audit) -> list[str]:
    useful, said = len(helpful(found)), []
    if any(one.kind != "gpus" for one in found.changes[useful:]):
        which = f"From {useful + 1} on, any" if useful else "Any"
        said.append(f"{which} cut in the wait is too small to notice, or to tell from chance.")
    if scatter_s := round(found.scatter_s or 0):
        said.append(about_scatter(scatter_s))
    return said


def about_buying(found: Audit) -> Iterator[str]:
    yield (
        "By gain for the money: how many hours sooner jobs finish in all, for each 1,000 units of "
        "money that the new GPUs cost over the log's period."
    )
    if ASSUMED_PRICE in found.diagnostics:
        yield str(ASSUMED_PRICE)


def about_retiring(found: Audit) -> list[str]:
    if why := found.bar_to_retiring():
        return [f"No advice is given on retiring nodes, since {why}."]
    if not found.retirements:
        return ["No node was found that could be retired without a longer wait for someone."]
    return [
        f"{counted(one.nodes, 'node')} ({counted(one.gpus, 'GPU')}){_of(found, one.pool)} could be "
        f"retired, to save {figure(one.monthly_saving)} a month{_if_assumed(found, one.pool)}. "
        f"The average wait would be {long_time(one.avg_wait_s)}."
        for one in found.retirements
    ] + ["Each holds only by itself, and not together with any change above."]


def about_waste(found: Audit) -> Iterator[str]:
    waste = found.waste
    if by_state := found.gpu_hours_by_state:
        each = (f"{name} {figure(hours)}" for name, hours in by_state.items())
        saves = " A job that timed out may have saved its work." * (states.TIMEOUT in by_state)
        yield f"GPU-hours by how jobs ended: {first_few(list(each), 8)}.{saves}"
    if idle := waste.held_idle:
        unused = (
            f" {counted(idle.unused_jobs, 'job')} never used a GPU, and held "
            f"{figure(idle.unused_gpu_hours)} GPU-hours."
        )
        yield (
            f"Of the {figure(idle.measured_gpu_hours)} GPU-hours that have a reading, at least "
            f"{figure(idle.idle_gpu_hours)} were held but idle. Slurm keeps only a job's busiest "
            f"reading, so it may be far more.{unused * bool(idle.unused_jobs)}"
        )
    if whole := waste.cluster:
        guessed = " as guessed" * found.is_split_guessed
        pools = [
            f"{one.name} {percent(one.unheld_gpu_hours / one.gpu_hours, 0)}"
            for one in waste.pools
            if one.gpu_hours and one.gpus < whole.gpus
        ]
        yield (
            f"Of the {figure(whole.gpu_hours)} GPU-hours in service up to the last job's start, "
            f"{_at_least(found)}{figure(whole.unheld_gpu_hours)} were unallocated. At most "
            f"{whole.peak_gpus:,} of {whole.gpus:,} GPUs were held at once."
            + f" Unallocated, by pool{guessed}: {first_few(pools, 8)}."
            * bool(pools)
        )
    if limits := waste.time_limits:
        yield (
            f"The median job used {percent(limits.median_used_share, 0)} of its time limit, and "
            f"{percent(limits.jobs_by_tenth[0] / limits.jobs, 0)} of jobs used under a tenth."
            + f" Another {limits.jobs_without_limit:,} had none."
            * bool(limits.jobs_without_limit)
        )


def to_export(found: Audit) -> list[str]:
    needs = {"TRESUsageInTot": ". Leave out --allocations, since only steps have it"}
    return [
        f"{name}: {gives}{needs.get(name, '')}." for name, gives in found.missing_fields.items()
    ]


def _held_share(found: Audit) -> float:
    """Of the logged wait, what the replay was given. 0 if that is too little to matter."""
    share = found.baseline_check.held_share or 0
    return share if share >= _NOTABLE else 0


def _about_holds(found: Audit) -> Iterator[str]:
    if held := _held_share(found):
        source = "--holds inferred" if found.holds == "inferred" else "the log's eligible times"
        yield (
            f"The replay takes {percent(held, 0)} of the logged wait as given, from {source}. "
            "No gain can be predicted on that part"
            + ", though a change might really shorten it" * (found.holds == "inferred")
            + "."
        )


def _why(found: Audit) -> Iterator[str]:
    if (waits_s := found.logged_wait_s) is None:
        yield "The log has no starts, so it does not say how long jobs waited, or why."
        return
    waited = (
        f"Jobs waited {long_time(waits_s['mean'])} on average, and one in a hundred "
        f"{long_time(waits_s['p99'])} or more."
    )
    if not found.wait_shares:
        yield waited if waits_s["max"] else "No job waited."
        return
    first, *others = sorted(found.wait_shares.items(), key=lambda one: -one[1])
    yield f"{waited} For {percent(first[1], 0)} of that time, {_because(found, first[0])}."
    for cause, share in others[:2]:
        if share >= _NOTABLE:
            yield f"For {percent(share, 0)}, {_because(found, cause)}."
    for by in ("account", "partition"):
        if len(own := [one for one in found.groups if one.by == by]) > 1:
            top, jobs = own[0], found.jobs - found.skipped
            if (top.wait_share or 0) > 1.5 * top.jobs / jobs:
                name = group_name(by, top.name)
                yield (
                    f"{percent(top.wait_share, 0)} of the waiting fell on {name}, with "
                    f"{percent(top.jobs / jobs, 0)} of the jobs. They waited "
                    f"{long_time(top.avg_wait_s)} on average."
                )
            return


def _because(found: Audit, cause: str) -> str:
    if cause != "limit":
        return _BECAUSE[cause]
    top = found.limits[0]
    if top.share > 0.95 * sum(one.share for one in found.limits):
        return f"{_BECAUSE[cause]}: {named(top.limit)}"
    share = f"{percent(top.share, 0)} of the wait"
    return f"{_BECAUSE[cause]}. The limit of {named(top.limit)} alone caused {share}"


def _what_helps(found: Audit) -> Iterator[str]:
    if found.baseline is None:
        return
    if useful := helpful(found):
        # A retirement was replayed with nothing else changed, so it may not hold beside these.
        yield from _best_changes(found, useful)
        return
    if found.baseline.avg_wait_s <= NOTICED_S:
        yield "In the replay jobs hardly wait, so no change could gain much."
    elif _held_share(found):
        yield "On the rest of the wait, no change that was tried gains enough to recommend."
    else:
        yield "No change that was tried shortens the wait by much."
    if found.retirements:
        spare = found.retirements[0]
        yield (
            f"As things are, {counted(spare.gpus, 'GPU')}{_of(found, spare.pool)} could be retired "
            "with little change in anyone's wait."
        )


def _best_changes(found: Audit, useful: list[Remedy]) -> Iterator[str]:
    best = _best_of(found, useful)
    yield f"What would help most: {_predicted(found, best)}"
    easy = next((one for one in useful if one.kind not in ("gpus", "elastic")), best)
    if easy is not best:
        yield f"Of the changes that need no new GPUs or scheduler: {_predicted(found, easy)}"
    buys = [one for one in found.changes if one.kind == "gpus"]
    if not buys or best.kind == "gpus":
        return
    gain, clear = buys[0].gain or 0, [one for one in buys if one.is_clear]
    more = f"up to {max(one.gpus for one in buys):,} more, of any type that was tried,"
    if gain >= _NOTABLE:
        yield f"The best purchase: {_predicted(found, _best_of(found, clear or buys))}"
    elif gain >= _LEAST_GAIN:
        yield f"More GPUs would help little: {more} cut the wait by {percent(gain, 0)} at best."
    else:
        yield f"More GPUs would not help: {more} do not shorten the wait."


def _best_of(found: Audit, ranked: list[Remedy]) -> Remedy:
    """The cheapest of those that only chance sets apart from the first."""
    longest_s = ranked[0].avg_wait_s + (found.scatter_s or 0)
    tied = [one for one in ranked if one.avg_wait_s <= longest_s]
    return min(tied, key=lambda one: (one.monthly_cost, one.kind == "elastic"))


def _predicted(found: Audit, remedy: Remedy) -> str:
    assert found.baseline
    return (
        f"{remedy.action[0].lower()}{remedy.action[1:]}"
        + f", for {figure(remedy.monthly_cost)} a month{_if_assumed(found, remedy.subject)}"
        * bool(remedy.monthly_cost)
        + f". In a replay, the average wait falls from {long_time(found.baseline.avg_wait_s)} to "
        f"{long_time(remedy.avg_wait_s)} ({change(-(remedy.gain or 0))}). " + who_loses(remedy)
    )


def _wasted(found: Audit) -> Iterator[str]:
    waste, said = found.waste, []
    if waste.unfinished_gpu_hours and found.gpu_hours:
        said.append(
            f"{percent(waste.unfinished_gpu_hours / found.gpu_hours, 0)} of the GPU-hours went to "
            "jobs that failed, timed out or were cancelled."
        )
    if (idle := waste.held_idle) and idle.measured_gpu_hours:
        share = percent(idle.idle_gpu_hours / idle.measured_gpu_hours, 0)
        said.append(f"Where their use was measured, jobs left at least {share} of their GPUs idle.")
    if (whole := waste.cluster) and whole.gpu_hours:
        share = percent(whole.unheld_gpu_hours / whole.gpu_hours, 0)
        said.append(f"On average, {_at_least(found)}{share} of the GPUs were unallocated.")
    yield from [" ".join(said)] * bool(said)


def _if_assumed(found: Audit, pool: str) -> str:
    own = (one for one in (found.cluster or {}).get("pools", ()) if one["name"] == pool)
    return " at an assumed price" * any(one.get("price") is None for one in own)


def _at_least(found: Audit) -> str:
    return "at least " * found.is_size_assumed


def _of(found: Audit, pool: str) -> str:
    return f" of {pool}" if found.cluster and len(found.cluster["pools"]) > 1 else ""
