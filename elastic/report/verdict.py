"""The answer of a comparison of policies, in sentences."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from elastic.audit import Audit
from elastic.common.defaults import MONTH_H
from elastic.common.diagnostics import (
    KEY_ASSUMPTION,
    WARNING,
    Diagnostic,
)
from elastic.common.formatting import change, counted, first_few, format_duration, percent
from elastic.common.money import exact_money, is_price_assumed, money
from elastic.compare import ClusterComparison, Comparison, Result, Scenario, Smallest
from elastic.compare.comparison import change_of
from elastic.report.cautions import cautions, major_assumptions, major_warnings, mismatch_causes
from elastic.report.policies import is_elastic

TARGET_NAMES = {
    "avg_jct_s": "average completion time",
    "p50_jct_s": "median completion time",
    "p99_jct_s": "99th-percentile completion time",
    "avg_wait_s": "average wait",
    "p99_wait_s": "99th-percentile wait",
}
_MIX_NAMES = {
    "even": "an even mix of profiles",
    "best": "best-scaling profiles",
    "worst": "worst-scaling profiles",
}
_SHARE_WORDS = {1: "all", 0.5: "half", 0.25: "a quarter", 0.2: "a fifth", 0.1: "a tenth", 0: "none"}
_RULE_NAMES = {"limits": "limits", "stranding": "GPUs stranded for want of CPUs or memory"}
_NEGLIGIBLE = 0.005  # a share that rounds to zero
_SLIGHT_SHARE, _NOTABLE_SHARE = 0.01, 0.1
_FEW_TEAM_JOBS = 30


def best_searched(found: Comparison) -> str:
    """The most advisable policy whose smallest cluster was sought, or else the most advisable."""
    searched = {one.policy for one in found.smallest}
    return next((name for name in found.ranking if name in searched), found.ranking[0])


def _is_told_lengths(found: Comparison, policy: str) -> bool:
    """Slurm's backfill is told only what stands in for a missing time limit, as today's is."""
    return policy in found.told_lengths and not policy.startswith("slurm")


def title_of(found: Comparison, policy: str, separator: str = " ") -> str:
    """What a policy stands for, where that is known, and then its name."""
    if policy == found.baseline and not is_elastic(policy):
        return f"today{separator}({policy})"
    if is_elastic(policy) and found.elastic_gpu_hours_share:
        return f"elastic scheduling{separator}({policy})"
    return policy


def jobs_of_log(found: Audit | Comparison | ClusterComparison) -> str:
    """The jobs that a result is about, such as "400 jobs of campus.txt"."""
    return f"{counted(found.jobs - found.skipped, 'job')} of {Path(found.source).name}"


def left_out_of_log(found: Audit | Comparison) -> str:
    """A sentence to append on the jobs that were skipped, or "" if none was."""
    reasons = ", ".join(f"{why}: {count:,}" for why, count in found.skipped_by_reason.items())
    return f" Left out: {found.skipped:,} ({reasons})." if reasons else ""


def setting_of(found: Comparison) -> str:
    """What was replayed, on which cluster, and under which central assumptions."""
    seeds = f"the mean of {found.seeds} seeds" if found.seeds > 1 else "one seed"
    pools = len(found.cluster["pools"])
    shape = f" in {pools} pools" if pools > 1 else f", {found.gpus_per_node} a node"
    return (
        f"Simulated: {jobs_of_log(found)} on {found.gpus:,} GPUs{shape}. The central case is "
        f"{', '.join(scenario_phrases(found.scenarios[0]))}; {seeds}.{left_out_of_log(found)}"
    )


def scenario_phrases(scenario: Scenario) -> list[str]:
    """A scenario's elastic share, mix and restart delay, each in words."""
    delay_s = scenario.restart_delay_s
    return [
        f"{percent(scenario.elastic_share, 0)} of suitable jobs elastic",
        _MIX_NAMES.get(scenario.mix, scenario.mix),
        "restarts as measured" if delay_s is None else f"restarts of {delay_s:g} s",
    ]


def verdict(found: Comparison) -> list[str]:
    """What the best policy buys at each share of elastic jobs, the doubts, and the rest."""
    policy, is_trusted = found.ranking[0], found.baseline_check.matches is not False
    judgement, gain = _gain_by_share(found, policy)
    said = [f"{judgement} {gain}" if is_trusted else gain]
    if "team_jct_s" in found.changes[policy]:
        said = [*_gain_of_team(found, policy), gain]
    if not is_trusted:
        miss = "The replay does not match the log. So no gain is claimed."
        said[:0] = [miss, "What follows is true of the replay, and may not be of your cluster."]
    said += cautions([*mismatch_causes(found), *_risks(found, policy)])
    said += _sources_of_gain(found, policy)
    said += _on_todays_cluster(found, policy)
    if is_trusted:
        said += _cost_in_words(found, policy)
    searched = best_searched(found)
    if smallest := [one for one in found.smallest if one.policy == searched]:
        said += _on_smallest_cluster(found, *smallest)
    return [*said, *_caveats(found, policy)]


def share_scenarios(found: Comparison) -> list[Scenario]:
    """The scenarios that differ from the central one only in their share, from the largest."""
    own = filter(found.scenarios[0].differs_only_in_share, found.scenarios)
    return sorted(own, key=lambda scenario: -scenario.elastic_share)


def change_in(
    found: Comparison, policy: str, scenario: Scenario, metric: str = "avg_jct_s"
) -> float:
    """A policy's change to a metric in one scenario, on today's cluster."""
    ours, today = (found.result(one, scenario=scenario) for one in (policy, found.baseline))
    return change_of(ours.metrics[metric], today.metrics[metric]) or 0.0


def share_in_words(share: float) -> str:
    """A share of the jobs, such as `half` or `30%`."""
    return _SHARE_WORDS.get(share, percent(share, 0))


def sooner_in_words(moved: float) -> str:
    """A change in the completion time, such as `26% sooner`."""
    if abs(moved) < _SLIGHT_SHARE:
        return "no sooner"
    return f"{percent(abs(moved), 0)} {'later' if moved > 0 else 'sooner'}"


def _gain_by_share(found: Comparison, policy: str) -> tuple[str, str]:
    """A judgement, and how much sooner jobs finish at up to three shares of elastic jobs."""
    scenarios = share_scenarios(found) if is_elastic(policy) else found.scenarios[:1]
    changes = [change_in(found, policy, scenario) for scenario in scenarios]
    if min(changes) > -_SLIGHT_SHARE:
        judgement = "No gain."
    elif (
        max(changes) > -_SLIGHT_SHARE
        or found.changes[policy]["avg_jct_s"].high > _SLIGHT_SHARE
        or _cancels_more(found, policy)
    ):
        judgement = "Not a sure gain."
    else:
        judgement = "A gain."
    clauses: list[str] = []
    for at in sorted({0, len(scenarios) // 2, len(scenarios) - 1}):
        clause, share = sooner_in_words(changes[at]), scenarios[at].elastic_share
        if is_elastic(policy) and (share or clauses):
            team = " of the team" if found.elastic_accounts else ""
            whom = "all" if share == 1 else f"{share_in_words(share)} of the"
            clause += (
                f" if {share_in_words(share)} can"
                if clauses
                else f" if {whom} suitable jobs{team} can be resized"
            )
        clauses.append(clause)
    listed = f"{', '.join(clauses[:-1])}, and {clauses[-1]}" if clauses[1:] else clauses[0]
    jobs = "the cluster's jobs" if found.elastic_accounts else "jobs"
    return judgement, f"Under {policy}, {jobs} are predicted to finish {listed}."


def _cancels_more(found: Comparison, policy: str) -> bool:
    return found.result(policy).cancels_more_than(found.result(found.baseline))


def _cancelled_jobs(found: Comparison, policy: str) -> Diagnostic:
    """How many jobs higher tiers cancel under a policy and today, and what that does to times."""
    ours, today = (found.result(one).metrics["preempted"] or 0 for one in (policy, found.baseline))
    counts = {"ours": round(ours), "today": round(today)}
    return Diagnostic("report.other_jobs_complete", WARNING, policy=policy, **counts)


def _gain_of_team(found: Comparison, policy: str) -> Iterator[str]:
    """What the elastic accounts gain and what the rest pay, then any doubt, and the ranges."""
    changes, share = found.changes[policy], found.scenarios[0].elastic_share
    team, others = changes["team_jct_s"], changes.get("others_jct_s")
    rest = f", and all others {sooner_in_words(others.central)}" if others else ""
    how = f" with {share_in_words(share)} of its suitable jobs elastic" if share < 1 else ""
    yield (
        f"Under {policy}{how}, the jobs of {first_few(found.elastic_accounts, 3)} are predicted to "
        f"finish {sooner_in_words(team.central)}{rest}."
    )
    if (jobs := found.result(policy).metrics["team_jobs"] or 0) < _FEW_TEAM_JOBS:
        yield from cautions([Diagnostic("report.few_team_jobs", WARNING, jobs=round(jobs))])
    if others and others.high > 2 * _SLIGHT_SHARE:
        yield from cautions([Diagnostic("report.others_may_slow", WARNING, share=others.high)])
    for whose, moved in (("the team's jobs", team), ("the others", others)):
        if moved and (low := sooner_in_words(moved.low)) != (high := sooner_in_words(moved.high)):
            yield f"Over the assumptions and seeds tried, {whose} finish from {low} to {high}."
    if hours := changes.get("team_gpu_hours"):
        yield f"The team's own GPU-hours change by {change(hours.central)}."


def _sources_of_gain(found: Comparison, policy: str) -> Iterator[str]:
    """What the other usual policy gives, and how much is only another order of the queue."""
    for name, split in found.gain_split.items():
        if name != policy and {name, policy} == {"greedy", "slurm-elastic"}:
            _, gain = _gain_by_share(found, name)
            yield gain
            if _cancels_more(found, name):
                yield str(_cancelled_jobs(found, name))
        if name in (policy, "greedy") and abs(split.order) >= _SLIGHT_SHARE:
            yield (
                f"With no elastic job at all, {name}'s order of the queue makes them finish "
                f"{sooner_in_words(split.order)}. Only the rest of its effect is from elasticity."
            )


def _risks(found: Comparison, policy: str) -> Iterator[Diagnostic]:
    """That jobs may be cancelled or get slower, and that a mere setting may gain more."""
    if _cancels_more(found, policy):
        yield _cancelled_jobs(found, policy)
    for code, metric, least in (
        ("report.jobs_may_slow", "avg_jct_s", 2 * _SLIGHT_SHARE),
        ("report.slowest_may_slow", "p99_jct_s", _NOTABLE_SHARE),
    ):
        worst = max(
            found.scenarios_of(policy), key=partial(change_in, found, policy, metric=metric)
        )
        if (share := change_in(found, policy, worst, metric)) > least:
            yield Diagnostic(
                code, WARNING, share=share, scenario=", ".join(scenario_phrases(worst))
            )
    gain = -change_in(found, policy, found.scenarios[0])
    if team := found.changes[policy].get("team_jct_s"):
        gain = max(gain, -team.central)
    for rule, moved in found.relaxed_changes.items():
        if found.baseline_check.matches and -moved > max(gain, _NOTABLE_SHARE):
            yield Diagnostic(
                "report.setting_gains_more", WARNING, what=_RULE_NAMES[rule], share=-moved
            )


def _on_todays_cluster(found: Comparison, policy: str) -> Iterator[str]:
    """What a policy does to jobs' times, with the cautions that bear on that."""
    ours, today = found.result(policy).metrics, found.result(found.baseline).metrics
    baseline = title_of(found, found.baseline)
    share, held = found.scenarios[0].elastic_share, percent(found.elastic_gpu_hours_share, 0)
    team = " of the team" if found.elastic_accounts else ""
    yield (
        f"In the central case, {share_in_words(share)} of the suitable jobs{team} are elastic, "
        f"and hold {held} of the GPU-hours. Against {baseline}, {title_of(found, policy)} then "
        f"{_effect(found, policy, 'avg_jct_s')}. It {_effect(found, policy, 'avg_wait_s')}."
    )
    if ours["dropped"] or today["dropped"]:
        ratios = {"ours": ours["drop_ratio"], "today": today["drop_ratio"]}
        drops = Diagnostic("report.drop_ratios", WARNING, baseline=baseline, **ratios)
        yield from cautions([drops])
    if found.result(found.baseline).cancels_more_than(found.result(policy)):
        yield str(_cancelled_jobs(found, policy))
    yield from cautions(major_assumptions(found))
    yield from cautions(major_warnings(found, found.skipped_by_reason, found.jobs))
    slowest = _effect(found, policy, "p99_jct_s", "completion time")
    yield f"For the slowest 1% of jobs, it {slowest}."
    if (held_share := found.baseline_check.held_share or 0) > _NOTABLE_SHARE:
        yield f"Holds are {percent(held_share, 0)} of the logged wait. No policy shortens those."
    if ours["deadlines"]:
        met = f"{ours['deadlines_met']:,.0f} of {ours['deadlines']:,.0f}"
        yield f"It meets {met} deadlines, against {today['deadlines_met']:,.0f}."


def _effect(found: Comparison, policy: str, metric: str, name: str = "") -> str:
    """What a policy does to one of the times in the central case, as a predicate."""
    name, moved = name or TARGET_NAMES[metric], found.changes[policy].get(metric)
    before, after = (
        format_duration(found.result(p).metrics[metric]) for p in (found.baseline, policy)
    )
    if before == after:
        return f"leaves the {name} at {after}"
    if moved is None:
        return f"raises the {name} from 0 to {after}"
    verb = "cuts" if moved.central < 0 else "raises"
    return f"{verb} the {name} from {before} to {after} ({change(moved.central)})"


def _on_smallest_cluster(
    found: Comparison, central: Smallest, cautious: Smallest | None = None
) -> Iterator[str]:
    """On how few GPUs a policy meets the target, at what cost, and how much of that is its own."""
    it = "it" if central.policy == found.ranking[0] else central.policy
    goal = f"the target {TARGET_NAMES[found.target]} of {format_duration(central.target_s)}"
    if central.target_s == found.result(found.baseline).metrics[found.target]:
        goal = f"today's {TARGET_NAMES[found.target]}"
    if central.gpus is None:
        if found.result(central.policy).metrics["dropped"]:
            goal += " without dropping more jobs"
        yield f"On no cluster that was tried does {it} reach {goal}."
        return
    size = _cluster_of(found, central.gpus)
    if central.is_floor:
        size += ", the least that holds the largest job replayed"
    if cautious is None:
        said = f"{it.capitalize()} reaches {goal} on {size}."
    elif cautious.gpus is not None and cautious.gpus <= central.gpus:
        said = f"{it.capitalize()} reaches {goal} on {size}, under cautious assumptions too."
    else:
        sizes = f"{_cluster_of(found, cautious.gpus)}; in the central case, on {size}"
        said = f"Under cautious assumptions {it} reaches {goal} on {sizes}."
    if harms := ", and ".join(_side_effects(found, central)):
        said += f" But on {central.gpus:,}, {harms}."
    yield said
    yield from _cluster_cost_in_words(found, central)
    if (own := found.smallest[0].gpus) != found.gpus:
        saving = ""
        if own:
            verb = "saves" if central.gpus <= own else "needs another"
            saving = f", so the change of policy {verb} {abs(own - central.gpus):,}"
        whose = found.baseline if is_elastic(found.baseline) else f"today's {found.baseline}"
        yield f"By itself, {whose} reaches that on {_cluster_of(found, own)}{saving}."


def _side_effects(found: Comparison, smallest: Smallest) -> Iterator[str]:
    """The other figures that get notably worse on the smallest cluster that meets the target."""
    ours, today = found.result(smallest.policy, smallest.gpus), found.result(found.baseline)
    for metric, harm in (
        ("p99_jct_s", "the slowest 1% of jobs take longer ({})"),
        ("makespan_s", "a backlog outlasts the log (makespan {})"),
    ):
        if (change_of(ours.metrics[metric], today.metrics[metric]) or 0) > _NOTABLE_SHARE:
            yield harm.format(change_between(ours, today, metric, "{}, or {} to {} by seed"))
    if ours.cancels_more_than(today):
        counts = ours.metrics["preempted"], today.metrics["preempted"]
        yield "higher tiers cancel {:,.0f} jobs in place of {:,.0f}".format(*counts)


def _cluster_of(found: Comparison, gpus: int | None) -> str:
    """A cluster's size in words, against today's."""
    if gpus is None:
        return "no cluster that was tried"
    if gpus == found.gpus:
        return f"today's {gpus:,} GPUs"
    return f"{gpus:,} GPUs ({abs(gpus - found.gpus):,} {'fewer' if gpus < found.gpus else 'more'})"


def _caveats(found: Comparison, policy: str) -> Iterator[str]:
    """What the answer rests on that a real cluster may not bear out."""
    is_inferred = found.cluster["basis"] == "inferred"
    if _is_told_lengths(found, policy):
        yield "It is told how much work each job has left, which a real scheduler is not."
    if found.is_size_assumed:
        source = "busiest moments" if is_inferred else "demand"
        yield str(Diagnostic("report.assumed_size", KEY_ASSUMPTION, gpus=found.gpus, source=source))
    if found.baseline_check.matches is None:
        yield "The log has no waits, so the baseline could not be checked against it."
    if is_inferred:
        parts = [counted(len(found.cluster[f"{one}s"]), one) for one in ("pool", "limit", "outage")]
        yield (
            f"The cluster is inferred from the log: {parts[0]}, {parts[1]} and {parts[2]}. To "
            "correct that, see `elastic cluster`."
        )


def about_match(found: Comparison) -> Iterator[str]:
    """A sentence that says that the baseline matches the log, if it does."""
    if (check := found.baseline_check).matches:
        yield (
            f"The baseline matches the log. Jobs really waited "
            f"{format_duration(check.logged_wait_s)} on average, and in a replay under the "
            f"{found.baseline} policy they wait "
            f"{format_duration(check.simulated_wait_s)}."
        )


def change_between(ours: Result, today: Result, metric: str, form: str = "{} ({} to {})") -> str:
    """The change of a metric's mean. If the seeds differ, `form` adds their lowest and highest."""
    mean, *by_seed = changes_by_seed(ours, today, metric)
    low, high = change(min(by_seed)), change(max(by_seed))
    return change(mean) if low == high else form.format(change(mean), low, high)


def changes_by_seed(ours: Result, today: Result, metric: str) -> list[float]:
    """The change of a metric's mean against today, and then its change in each seed."""
    pairs = zip([ours.metrics, *ours.by_seed], [today.metrics, *today.by_seed], strict=True)
    return [change_of(one[metric], other[metric]) or 0.0 for one, other in pairs]


def price_of(comparison: Comparison) -> str:
    """The comparison's price as a phrase, such as `an assumed $2 a GPU-hour`."""
    assumed = "an assumed " if is_price_assumed(comparison) else ""
    return f"{assumed}{exact_money(comparison.price_per_gpu_hour, comparison.currency)} a GPU-hour"


def monthly_cost(comparison: Comparison, result: Result) -> float:
    """What the cluster of a result costs a month."""
    hours = (result.metrics["makespan_s"] or 0) / 3600
    return MONTH_H * (result.metrics["cluster_cost"] or 0) / hours if hours else 0.0


def _cost_in_words(comparison: Comparison, policy: str) -> list[str]:
    """What a policy's GPU-hours on today's cluster cost against the baseline's, if they differ."""
    moved = comparison.changes[policy].get("cost")
    if not moved or abs(moved.central) < _NEGLIGIBLE:
        return []
    ours, today = (
        money(comparison.result(one).metrics["cost"], comparison.currency)
        for one in (policy, comparison.baseline)
    )
    hours = f"{percent(abs(moved.central), 0)} {'more' if moved.central > 0 else 'fewer'}"
    return [
        f"It holds {hours} GPU-hours. If you pay by the hour, at {price_of(comparison)}, the log's "
        f"jobs cost {ours} in place of {today}."
    ]


def _cluster_cost_in_words(comparison: Comparison, smallest: Smallest) -> list[str]:
    """What the smallest cluster that meets the target costs, if its size differs from today's."""
    if smallest.gpus in (None, comparison.gpus):
        return []
    ours, today = (
        money(monthly_cost(comparison, result), comparison.currency)
        for result in (
            comparison.result(smallest.policy, smallest.gpus),
            comparison.result(comparison.baseline),
        )
    )
    return [
        f"At {price_of(comparison)}, {smallest.gpus:,} GPUs cost about {ours} a month, and today's "
        f"{comparison.gpus:,} cost {today}."
    ]
