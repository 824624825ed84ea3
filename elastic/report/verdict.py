"""The answer of a comparison, in sentences."""

from pathlib import Path

from elastic.common.diagnostics import CRITICAL, KEY_ASSUMPTION, WARNING, Diagnostic, sentences
from elastic.common.phrases import counted
from elastic.compare import Comparison, Scenario, Smallest
from elastic.compare.comparison import Result, change_of
from elastic.report.cautions import cautions, major_assumptions, major_warnings
from elastic.report.money import cluster_cost_in_words, cost_in_words
from elastic.report.policies import is_elastic
from elastic.report.units import change, long_time, percent

TARGET_NAMES = {
    "avg_jct_s": "average completion time",
    "p50_jct_s": "median completion time",
    "p99_jct_s": "99th-percentile completion time",
    "avg_wait_s": "average wait",
    "p99_wait_s": "99th-percentile wait",
}
_MIX_NAMES = {"even": "an even mix of profiles", "best": "best-scaling", "worst": "worst-scaling"}
_UNTRUSTED = (
    "Until the replay matches the log, no saving of GPUs is claimed, and the rest holds only for "
    "the replay."
)
_SAME = 0.005
_NOTABLE = 0.1


def leader(found: Comparison) -> str:
    """The policy that does best on the target, of those that a real cluster could run if any."""

    def rank(name: str) -> tuple[bool, float]:
        return name in found.told_lengths, found.result(name).metrics[found.target] or 0.0

    return min(found.policies[1:], key=rank)


def title_of(found: Comparison, policy: str, gap: str = " ") -> str:
    """What a policy stands for, where that is known, and then its name."""
    if policy == found.baseline and not is_elastic(policy):
        return f"today{gap}({policy})"
    if is_elastic(policy) and found.elastic_gpu_hours_share:
        return f"elastic scheduling{gap}({policy})"
    return policy


def setting_of(found: Comparison) -> str:
    seeds = f"the mean of {found.seeds} seeds" if found.seeds > 1 else "one seed"
    left_out = ", ".join(f"{why}: {count:,}" for why, count in found.skipped_by_reason.items())
    pools = len(found.cluster.get("pools", ()))
    shape = f" in {pools} pools" if pools > 1 else f", {found.gpus_per_node} a node"
    return (
        f"Simulated: {counted(found.jobs - found.skipped, 'job')} of {Path(found.source).name} on "
        f"{found.gpus:,} GPUs{shape}. The central case is {in_words(found.scenarios[0])}; "
        f"{seeds}." + f" Left out: {found.skipped:,} ({left_out})." * bool(left_out)
    )


def verdict(found: Comparison) -> list[str]:
    policy = leader(found)
    ours, today = (found.result(name).metrics for name in (policy, found.baseline))
    is_trusted = found.baseline_check.matches is not False
    said = [] if is_trusted else [*sentences(found.select(CRITICAL)), _UNTRUSTED]
    said += [
        f"Against {title_of(found, found.baseline)}, {title_of(found, policy)} "
        f"{_effect(found, policy, 'avg_jct_s')}.",
        f"It {_effect(found, policy, 'avg_wait_s')}.",
    ]
    if ours["dropped"] or today["dropped"]:
        ratios = {"ours": ours["drop_ratio"], "today": today["drop_ratio"]}
        baseline = title_of(found, found.baseline)
        said += cautions([Diagnostic("report.drop_ratios", WARNING, baseline=baseline, **ratios)])
    said += [
        f"In the central case, elastic jobs hold {percent(found.elastic_gpu_hours_share, 0)} of "
        "the GPU-hours.",
        *cautions(major_assumptions(found)),
        *cautions(major_warnings(found, found.skipped_by_reason, found.jobs)),
        f"For the slowest 1% of jobs, it {_effect(found, policy, 'p99_jct_s', 'completion time')}.",
    ]
    if (held := found.baseline_check.held_share or 0) > _NOTABLE:
        said.append(f"Holds are {percent(held, 0)} of the logged wait. No policy shortens those.")
    if ours["deadlines"]:
        said.append(
            f"It meets {ours['deadlines_met']:,.0f} of {ours['deadlines']:,.0f} deadlines, against "
            f"{today['deadlines_met']:,.0f}."
        )
    if smallest := [one for one in found.smallest if one.policy == policy]:
        said += _capacity(found, *smallest)
    if is_trusted:
        said += cost_in_words(found, policy)
    if policy in found.told_lengths:
        said.append("It is told how much work each job has left, which a real scheduler is not.")
    if found.is_size_assumed:
        source = "busiest moments" if found.cluster.get("basis") == "inferred" else "demand"
        size = Diagnostic("report.assumed_size", KEY_ASSUMPTION, gpus=found.gpus, source=source)
        said.append(str(size))
    if found.baseline_check.matches is None:
        said.append("The log has no waits, so the baseline could not be checked against it.")
    if found.cluster.get("basis") == "inferred":
        counts = (
            counted(len(found.cluster[f"{one}s"]), one) for one in ("pool", "limit", "outage")
        )
        said.append(
            "The cluster is inferred from the log: {}, {} and {}. To correct that, see "
            "`elastic cluster`.".format(*counts)
        )
    return said


def reality_check(found: Comparison) -> list[str]:
    """How like the real cluster the baseline is, where the log can tell."""
    check = found.baseline_check
    if not check.matches:
        return []
    return [
        f"The baseline matches the log. Jobs really waited {long_time(check.logged_wait_s)} on "
        f"average, and in a replay under the {found.baseline} policy they wait "
        f"{long_time(check.simulated_wait_s)}."
    ]


def in_words(scenario: Scenario) -> str:
    return (
        f"{percent(scenario.elastic_share, 0)} of suitable jobs elastic, "
        f"{mix_name(scenario.mix)}, {restart_name(scenario.restart_delay_s)}"
    )


def restart_name(delay_s: float | None) -> str:
    return "restarts as measured" if delay_s is None else f"restarts of {delay_s:g} s"


def mix_name(mix: str) -> str:
    return _MIX_NAMES.get(mix, mix) + " profiles" * (mix in ("best", "worst"))


def change_between(ours: Result, today: Result, metric: str, form: str = "{} ({} to {})") -> str:
    """The change of the mean, with the range over the seeds if they differ."""
    mean, *by_seed = changes_by_seed(ours, today, metric)
    low, high = change(min(by_seed)), change(max(by_seed))
    return change(mean) if low == high else form.format(change(mean), low, high)


def changes_by_seed(ours: Result, today: Result, metric: str) -> list[float]:
    """The change of the mean, and then each seed's."""
    pairs = zip([ours.metrics, *ours.by_seed], [today.metrics, *today.by_seed], strict=True)
    return [change_of(one[metric], other[metric]) or 0.0 for one, other in pairs]


def _effect(found: Comparison, policy: str, metric: str, name: str = "") -> str:
    name, moved = name or TARGET_NAMES[metric], found.changes[policy].get(metric)
    before, after = (long_time(found.result(p).metrics[metric]) for p in (found.baseline, policy))
    if moved is None or abs(moved.central) < _SAME:
        is_same = moved or before == after
        effect = (
            f"leaves the {name} at {after}" if is_same else f"raises the {name} from 0 to {after}"
        )
    else:
        verb = "cuts" if moved.central < 0 else "raises"
        effect = f"{verb} the {name} from {before} to {after} ({change(moved.central)})"
    if moved is None or change(moved.low) == change(moved.high):
        return effect
    low, high = (change(end).lstrip("+-") for end in (moved.low, moved.high))
    spread = f"changes the {name} by {change(moved.high)} to {change(moved.low)}"
    if moved.high < 0 or moved.low > 0:
        spread = (
            f"cuts the {name} by {high} to {low}"
            if moved.high < 0
            else f"raises the {name} by {low} to {high}"
        )
    return (
        f"{spread}, over the assumptions tried. In the central case it goes from {before} to "
        f"{after} ({change(moved.central)})"
    )


def _capacity(found: Comparison, central: Smallest, cautious: Smallest | None = None) -> list[str]:
    goal = f"the target {TARGET_NAMES[found.target]} of {long_time(central.target_s)}"
    if central.target_s == found.result(found.baseline).metrics[found.target]:
        goal = f"today's {TARGET_NAMES[found.target]}"
    if central.gpus is None:
        drops = " without dropping more jobs" * bool(
            found.result(central.policy).metrics["dropped"]
        )
        return [f"On no cluster that was tried does it reach {goal}{drops}."]
    floor = ", the least that holds the largest job replayed" * central.is_floor
    sentence = f"It reaches {goal} on {_count(found, central.gpus)}{floor}"
    if cautious and (cautious.gpus is None or cautious.gpus > central.gpus):
        sentence = (
            f"Under cautious assumptions it reaches {goal} on {_count(found, cautious.gpus)}; in "
            f"the central case, on {_count(found, central.gpus)}{floor}"
        )
    elif cautious:
        sentence += ", and needs no more under cautious assumptions"
    said = [f"{sentence}.{_catch(found, central.policy, central.gpus)}"]
    said += cluster_cost_in_words(found, central, cautious)
    if (own := found.smallest[0].gpus) != found.gpus:
        saving = ""
        if own:
            verb = "saves" if central.gpus <= own else "needs another"
            saving = f", so the change of policy {verb} {abs(own - central.gpus):,}"
        whose = found.baseline if is_elastic(found.baseline) else f"today's {found.baseline}"
        said.append(f"By itself, {whose} reaches that on {_count(found, own)}{saving}.")
    return said


def _catch(found: Comparison, policy: str, gpus: int) -> str:
    """What meeting one figure on a smaller cluster does to the others."""
    ours, today = found.result(policy, gpus), found.result(found.baseline)
    harms = {
        "p99_jct_s": "the slowest 1% of jobs take longer ({})",
        "makespan_s": "a backlog outlasts the log (makespan {})",
    }
    said = [
        harm.format(change_between(ours, today, metric, "{}, or {} to {} by seed"))
        for metric, harm in harms.items()
        if (change_of(ours.metrics[metric], today.metrics[metric]) or 0) > _NOTABLE
    ]
    return f" But on {gpus:,}, {', and '.join(said)}." if said else ""


def _count(found: Comparison, gpus: int | None) -> str:
    if gpus is None:
        return "no cluster that was tried"
    if gpus == found.gpus:
        return f"today's {gpus:,} GPUs"
    return f"{gpus:,} GPUs ({abs(gpus - found.gpus):,} {'fewer' if gpus < found.gpus else 'more'})"
