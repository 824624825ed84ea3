"""The answer of a comparison of policies, in sentences."""

from collections.abc import Iterator
from pathlib import Path

from elastic.audit import Audit
from elastic.common.diagnostics import (
    ASSUMED_PRICE,
    CRITICAL,
    KEY_ASSUMPTION,
    WARNING,
    Diagnostic,
    sentences,
)
from elastic.common.formatting import change, counted, figure, format_duration, percent
from elastic.compare import ClusterComparison, Comparison, Result, Scenario, Smallest
from elastic.compare.comparison import change_of
from elastic.report.cautions import cautions, major_assumptions, major_warnings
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
_NEGLIGIBLE = 0.005  # a share or a sum of money that rounds to zero
_NOTABLE_SHARE = 0.1


def best_policy(found: Comparison) -> str:
    """The policy that does best on the target. One that a real cluster could run is preferred."""

    def rank(name: str) -> tuple[bool, float]:
        return name in found.told_lengths, found.result(name).metrics[found.target] or 0.0

    return min(found.policies[1:], key=rank)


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
    """The sentences that open a comparison: what the best policy buys, and what could undo that."""
    policy, is_trusted, said = best_policy(found), found.baseline_check.matches is not False, []
    if not is_trusted:
        said += sentences(found.select(CRITICAL))
        said.append(
            "Until the replay matches the log, no saving of GPUs is claimed, and the rest holds "
            "only for the replay."
        )
    said += _on_todays_cluster(found, policy)
    if smallest := [one for one in found.smallest if one.policy == policy]:
        said += _on_smallest_cluster(found, *smallest)
    if is_trusted:
        said += _cost_in_words(found, policy)
    return [*said, *_caveats(found, policy)]


def _on_todays_cluster(found: Comparison, policy: str) -> Iterator[str]:
    """What a policy does to jobs' times, with the cautions that bear on that."""
    ours, today = found.result(policy).metrics, found.result(found.baseline).metrics
    baseline = title_of(found, found.baseline)
    yield f"Against {baseline}, {title_of(found, policy)} {_effect(found, policy, 'avg_jct_s')}."
    yield f"It {_effect(found, policy, 'avg_wait_s')}."
    if ours["dropped"] or today["dropped"]:
        ratios = {"ours": ours["drop_ratio"], "today": today["drop_ratio"]}
        drops = Diagnostic("report.drop_ratios", WARNING, baseline=baseline, **ratios)
        yield from cautions([drops])
    share = percent(found.elastic_gpu_hours_share, 0)
    yield f"In the central case, elastic jobs hold {share} of the GPU-hours."
    yield from cautions(major_assumptions(found))
    yield from cautions(major_warnings(found, found.skipped_by_reason, found.jobs))
    slowest = _effect(found, policy, "p99_jct_s", "completion time")
    yield f"For the slowest 1% of jobs, it {slowest}."
    if (held := found.baseline_check.held_share or 0) > _NOTABLE_SHARE:
        yield f"Holds are {percent(held, 0)} of the logged wait. No policy shortens those."
    if ours["deadlines"]:
        met = f"{ours['deadlines_met']:,.0f} of {ours['deadlines']:,.0f}"
        yield f"It meets {met} deadlines, against {today['deadlines_met']:,.0f}."


def _effect(found: Comparison, policy: str, metric: str, name: str = "") -> str:
    """What a policy does to one of the times, as the predicate of a sentence."""
    name, moved = name or TARGET_NAMES[metric], found.changes[policy].get(metric)
    before, after = (
        format_duration(found.result(p).metrics[metric]) for p in (found.baseline, policy)
    )
    if moved is None and before != after:
        return f"raises the {name} from 0 to {after}"
    if moved is None:
        return f"leaves the {name} at {after}"
    low, high = change(moved.low), change(moved.high)
    central = f"from {before} to {after} ({change(moved.central)})"
    if low == high:
        if abs(moved.central) < _NEGLIGIBLE:
            return f"leaves the {name} at {after}"
        return f"{'cuts' if moved.central < 0 else 'raises'} the {name} {central}"
    if moved.high < 0:
        effect = f"cuts the {name} by {high.lstrip('-')} to {low.lstrip('-')}"
    elif moved.low > 0:
        effect = f"raises the {name} by {low.lstrip('+')} to {high.lstrip('+')}"
    else:
        effect = f"changes the {name} by {high} to {low}"
    return f"{effect}, over the assumptions tried. In the central case it goes {central}"


def _on_smallest_cluster(
    found: Comparison, central: Smallest, cautious: Smallest | None = None
) -> Iterator[str]:
    """On how few GPUs a policy meets the target, at what cost, and how much of that is its own."""
    goal = f"the target {TARGET_NAMES[found.target]} of {format_duration(central.target_s)}"
    if central.target_s == found.result(found.baseline).metrics[found.target]:
        goal = f"today's {TARGET_NAMES[found.target]}"
    if central.gpus is None:
        if found.result(central.policy).metrics["dropped"]:
            goal += " without dropping more jobs"
        yield f"On no cluster that was tried does it reach {goal}."
        return
    size = _cluster_of(found, central.gpus)
    if central.is_floor:
        size += ", the least that holds the largest job replayed"
    if cautious is None:
        said = f"It reaches {goal} on {size}."
    elif cautious.gpus is not None and cautious.gpus <= central.gpus:
        said = f"It reaches {goal} on {size}, and needs no more under cautious assumptions."
    else:
        sizes = f"{_cluster_of(found, cautious.gpus)}; in the central case, on {size}"
        said = f"Under cautious assumptions it reaches {goal} on {sizes}."
    if harms := ", and ".join(_side_effects(found, central)):
        said += f" But on {central.gpus:,}, {harms}."
    yield said
    yield from _cluster_cost_in_words(found, central, cautious)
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
    if policy in found.told_lengths:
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


def money(amount: float | None) -> str:
    """A sum of money with no currency sign. A small one has two decimals."""
    return f"{amount:.2f}" if amount is not None and 0.1 <= amount < 99.95 else figure(amount)


def price_of(comparison: Comparison) -> str:
    """The comparison's price as a phrase, such as `an assumed 2 a GPU-hour`."""
    assumed = "an assumed " if ASSUMED_PRICE in comparison.diagnostics else ""
    return f"{assumed}{comparison.price_per_gpu_hour:g} a GPU-hour"


def _cost_in_words(comparison: Comparison, policy: str) -> list[str]:
    """What a policy's GPU-hours on today's cluster cost against the baseline's, if it is known."""
    change = comparison.changes[policy].get("cost")
    if not change:
        return []
    extras = []  # for each seed of each scenario
    for scenario in comparison.scenarios:
        ours = comparison.result(policy, scenario=scenario)
        baseline = comparison.result(comparison.baseline, scenario=scenario)
        for our_run, baseline_run in zip(ours.by_seed, baseline.by_seed, strict=True):
            extras.append((our_run["cost"] or 0) - (baseline_run["cost"] or 0))
    cost = comparison.result(policy).metrics["cost"] or 0
    baseline_cost = comparison.result(comparison.baseline).metrics["cost"] or 0
    hours = "as many"
    if abs(change.central) >= _NEGLIGIBLE:
        hours = f"{percent(abs(change.central), 0)} {'more' if change.central > 0 else 'fewer'}"
    text = (
        f"On {comparison.gpus:,} GPUs it holds {hours} GPU-hours. At {price_of(comparison)}, they "
        f"cost {money(cost)} in place of {money(baseline_cost)}."
    )
    if change.high - change.low >= _NEGLIGIBLE:
        low, high = _more_or_less(min(extras)), _more_or_less(max(extras))
        text += f" Over the assumptions tried, that is from {low} to {high}."
    return [text]


def _cluster_cost_in_words(
    comparison: Comparison, central: Smallest, cautious: Smallest | None
) -> list[str]:
    """What the smallest cluster that meets the target costs, if its size differs from today's."""
    if central.gpus in (None, comparison.gpus):
        return []
    cost, difference = _cluster_cost(comparison, central)
    text = (
        f"At {price_of(comparison)}, a cluster of {central.gpus:,} costs {cost} until the last job "
        f"ends. That is {difference} than today's."
    )
    if cautious and cautious.gpus:
        _, difference = _cluster_cost(comparison, cautious)
        text += f" Under cautious assumptions, one of {cautious.gpus:,} costs {difference}."
    return [text]


def _cluster_cost(comparison: Comparison, smallest: Smallest) -> tuple[str, str]:
    """The cost of a smallest cluster, and its difference from today's, both in words."""
    ours = comparison.result(smallest.policy, smallest.gpus, smallest.scenario)
    today = comparison.result(comparison.baseline, scenario=smallest.scenario)
    cost = ours.metrics["cluster_cost"] or 0
    return money(cost), _more_or_less(cost - (today.metrics["cluster_cost"] or 0))


def _more_or_less(extra: float) -> str:
    if abs(extra) < _NEGLIGIBLE:
        return "no more"
    return f"{money(abs(extra))} {'more' if extra > 0 else 'less'}"
