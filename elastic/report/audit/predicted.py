"""What an audit's replays predict, in sentences: of each change, and of a larger demand."""

import re
from collections.abc import Iterator

from elastic.audit import Audit, Growth, Remedy
from elastic.audit.findings import WaitRange
from elastic.audit.proposals import limit_name
from elastic.audit.ranking import ONE_USER_GAINS
from elastic.common.formatting import counted, first_few, format_duration, percent
from elastic.common.money import assumed_price, is_price_assumed, money
from elastic.compare.comparison import change_of
from elastic.compare.what_if import NOTICED_S
from elastic.report.what_if import about_scatter, first_groups

_NOTABLE_HELD_SHARE = 0.15  # of the wait
_SLIGHT_SHARE = 0.01  # of the GPU-hours


# What would help.


def top_advice(found: Audit) -> str:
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


def runners_up(found: Audit) -> Iterator[str]:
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
        assert found.baseline
        most, today_s = max(purchases, key=lambda one: one.gpus), found.baseline.avg_jct_s
        yield (
            f"More GPUs would help little. Even with {most.gpus:,} more, the average job would "
            f"finish only {percent(max(0, 1 - most.avg_jct_s / today_s), 1)} sooner."
        )


def _a_month(found: Audit, pool: str, amount: float) -> str:
    """What some of a pool's GPUs cost a month, with a word of warning if its price is assumed."""
    pools = found.cluster["pools"] if found.cluster else []
    is_assumed = any(one["name"] == pool and "price" not in one for one in pools)
    return f"{money(amount, found.currency)} a month{' at an assumed price' if is_assumed else ''}"


def _of_pool(found: Audit, pool: str) -> str:
    """Words that name a pool, unless it is the cluster's only one."""
    return f" of {pool}" if found.cluster and len(found.cluster["pools"]) > 1 else ""


def notable_held_share(found: Audit) -> float:
    """The share of the logged wait that the replay was given, or 0 if it is too small to matter."""
    share = found.baseline_check.held_share or 0
    return share if share >= _NOTABLE_HELD_SHARE else 0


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
    elif held := notable_held_share(found):
        why = f"holds give it {percent(held, 0)} of the log's wait"
        said = [f"{method}, against {logged}. That proves little, since {why}."]
    else:
        said = [f"{method}, which matches {logged} for the same jobs."]
    if found.set_aside:
        said.append(
            f"Only the wait{_outside(found)} counts, since a scavenger's jobs are meant to wait, "
            "and no claim is made where the replay misses. With no change, that wait is "
            f"{format_duration(found.judged_wait_s)}."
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
        yield "The other unranked changes gain too little to notice, or to tell from chance."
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
    return [*said, "That holds only for one pool at a time, and with no other change."]


# A larger demand.


def growth_verdict(found: Audit, growth: Growth) -> str:
    when = f"With {percent(growth.share, 0)} more demand" if growth.share else "At today's demand"
    goal = "keep today's waits" if growth.is_target_todays else "meet the target"
    if growth.wait.mean_s <= growth.target_s:
        return f"{when}, today's cluster is predicted to {goal}."
    if growth.wait_with_change and growth.wait_with_change.mean_s <= growth.target_s:
        return f"{when}, one change is predicted to {goal} with no new GPUs."
    if purchase := growth.purchase:
        pool, *others = purchase.gpus_by_pool
        gpus = counted(sum(purchase.gpus_by_pool.values()), "more GPU")
        gpus += " across the pools" if others else _of_pool(found, pool)
        cost = _a_month(found, pool, purchase.monthly_cost)
        return f"{when}, you are predicted to need {gpus} to {goal}, for {cost}."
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
