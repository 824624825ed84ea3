"""The answer of a comparison, in sentences."""

from pathlib import Path

from elastic.compare import Comparison, Scenario, Smallest
from elastic.compare.comparison import change_of
from elastic.report.units import change, long_time, percent
from elastic.traces.trace import job_count

TARGET_NAMES = {
    "avg_jct_s": "average completion time",
    "p50_jct_s": "median completion time",
    "p99_jct_s": "99th-percentile completion time",
    "avg_wait_s": "average wait",
    "p99_wait_s": "99th-percentile wait",
}
_MIX_NAMES = {"even": "all profiles", "best": "best-scaling", "worst": "worst-scaling"}
_SAME = 0.005
_NOTABLE = 0.1


def leader(found: Comparison) -> str:
    """Of the policies, the one that does best on the target's metric."""
    return min(found.policies[1:], key=lambda name: found.result(name).metrics[found.target] or 0.0)


def setting_of(found: Comparison) -> str:
    seeds = f"the mean of {found.seeds} seeds" if found.seeds > 1 else "one seed"
    return (
        f"Simulated: {job_count(found.jobs - found.skipped)} of {Path(found.source).name} on "
        f"{found.gpus:,} GPUs, {found.gpus_per_node} a node; {in_words(found.scenarios[0])}; "
        f"{seeds}."
    )


def verdict(found: Comparison) -> list[str]:
    policy = leader(found)
    said = [
        f"Against {found.baseline}, {policy} {_effect(found, policy, 'avg_jct_s')}.",
        f"It {_effect(found, policy, 'avg_wait_s')}.",
    ]
    if smallest := [one for one in found.smallest if one.policy == policy]:
        said.append(_capacity(found, smallest))
    if hours := found.changes[policy].get("gpu_hours"):
        more = f"{percent(abs(hours.central), 0)} {'more' if hours.central > 0 else 'fewer'}"
        same = abs(hours.central) < _SAME
        said.append(f"On today's cluster it holds {'the same' if same else more} GPU-hours.")
    return said


def reality_check(found: Comparison) -> list[str]:
    """How like the real cluster the baseline is, where the log can tell."""
    if not found.logged_wait_s:
        return []
    simulated_s = found.result(found.baseline).metrics["avg_queue_s"]
    return [
        f"In the log, jobs really queued {long_time(found.logged_wait_s['mean'])} on average; "
        f"under the simulated {found.baseline}, {long_time(simulated_s)}. A wide gap points to a "
        "wrong --gpus, or to quotas, partitions or dependencies that the replay lacks."
    ]


def in_words(scenario: Scenario) -> str:
    return (
        f"{percent(scenario.elastic_share, 0)} of jobs elastic, "
        f"{mix_name(scenario.mix)}, restarts of {scenario.restart_delay_s:g} s"
    )


def mix_name(mix: str) -> str:
    return _MIX_NAMES.get(mix, mix) + " profiles" * (mix in ("best", "worst"))


def _effect(found: Comparison, policy: str, metric: str) -> str:
    name, moved = TARGET_NAMES[metric], found.changes[policy].get(metric)
    before, after = (long_time(found.result(p).metrics[metric]) for p in (found.baseline, policy))
    if moved is None:
        return f"has an {name} of {after}, where {found.baseline} has none"
    if abs(moved.central) < _SAME:
        effect = f"leaves the {name} at {after}"
    else:
        verb = "cuts" if moved.central < 0 else "raises"
        effect = f"{verb} the {name} from {before} to {after} ({change(moved.central)})"
    if change(moved.low) == change(moved.high):
        return effect
    return f"{effect}; over the assumptions tried, {change(moved.low)} to {change(moved.high)}"


def _capacity(found: Comparison, smallest: list[Smallest]) -> str:
    central, *cautious = smallest
    goal = f"the target {TARGET_NAMES[found.target]} of {long_time(central.target_s)}"
    if central.target_s == found.result(found.baseline).metrics[found.target]:
        goal = f"today's {TARGET_NAMES[found.target]}"
    if central.gpus is None:
        return f"On no cluster that was tried does it reach {goal}."
    sentence = f"It reaches {goal} on {_count(found, central.gpus)}"
    sentence += ", the least that holds the largest job" * central.is_floor
    for one in cautious:
        sentence += f"; under cautious assumptions, on {_count(found, one.gpus)}"
    return f"{sentence}.{_catch(found, central.policy, central.gpus)}"


def _catch(found: Comparison, policy: str, gpus: int) -> str:
    """What meeting one figure on a smaller cluster does to the others."""
    ours, today = found.result(policy, gpus).metrics, found.result(found.baseline).metrics
    harms = {
        "p99_jct_s": "the slowest 1% of jobs take longer ({})",
        "makespan_s": "a backlog outlasts the log (makespan {})",
    }
    said = [
        harm.format(change(moved))
        for metric, harm in harms.items()
        if (moved := change_of(ours[metric], today[metric]) or 0) > _NOTABLE
    ]
    return f" But on {gpus:,}, {', and '.join(said)}." if said else ""


def _count(found: Comparison, gpus: int | None) -> str:
    if gpus is None:
        return "no cluster that was tried"
    if gpus == found.gpus:
        return f"today's {gpus:,} GPUs"
    return f"{gpus:,} GPUs ({abs(gpus - found.gpus):,} {'fewer' if gpus < found.gpus else 'more'})"
