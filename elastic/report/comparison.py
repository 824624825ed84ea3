"""The tables of a comparison."""

from collections.abc import Callable

from elastic.compare import Comparison, Scenario
from elastic.compare.comparison import change_of
from elastic.report import terminal
from elastic.report.doubts import other_assumptions
from elastic.report.grid import Grid
from elastic.report.units import change, figure, long_time, percent
from elastic.report.verdict import (
    TARGET_NAMES,
    mix_name,
    reality_check,
    restart_name,
    setting_of,
    verdict,
)

_ROWS: list[tuple[str, str, Callable[[float | None], str]]] = [
    ("Completion time, average", "avg_jct_s", long_time),
    ("  median", "p50_jct_s", long_time),
    ("  99th percentile", "p99_jct_s", long_time),
    ("Waiting, with pauses, average", "avg_wait_s", long_time),
    ("  99th percentile", "p99_wait_s", long_time),
    ("GPU-hours held", "gpu_hours", figure),
    ("Cost of those hours", "cost", figure),
    ("Cost of the cluster, to the last job", "cluster_cost", figure),
    ("SJS efficiency", "sjs_efficiency", figure),
    ("Drop ratio", "drop_ratio", percent),
    ("Fairness: slowdown, 99th percentile", "p99_slowdown", figure),
    ("  worst", "max_slowdown", figure),
]


def print_comparison(found: Comparison) -> None:
    for sentence in verdict(found):
        terminal.say(sentence, "bold")
    terminal.say("")
    terminal.say(setting_of(found))
    terminal.print_table(*metrics_grid(found))
    if len(found.scenarios) > 1:
        terminal.say(
            f"Average completion time against {found.baseline}, as the assumptions change:"
        )
        terminal.print_table(*scenario_grid(found))
    if len(found.sizes) > 1:
        terminal.say(f"The {TARGET_NAMES[found.target]}, by cluster size:")
        terminal.print_table(*size_grid(found))
    if found.smallest:
        terminal.say(
            f"The smallest cluster that meets the target for {TARGET_NAMES[found.target]}:"
        )
        terminal.print_table(*smallest_grid(found))
    for sentence in reality_check(found):
        terminal.say(sentence)
    terminal.print_notes("Assumed:", other_assumptions(found))


def metrics_grid(found: Comparison) -> Grid:
    metrics = {name: found.result(name).metrics for name in found.policies}

    def cell(policy: str, metric: str, spell: Callable[[float | None], str]) -> str:
        moved = found.changes.get(policy, {}).get(metric)
        return spell(metrics[policy][metric]) + (f" ({change(moved.central)})" if moved else "")

    rows = [[label, *(cell(p, metric, spell) for p in metrics)] for label, metric, spell in _ROWS]
    if deadlines := metrics[found.baseline]["deadlines"]:
        met = (f"{of['deadlines_met']:,.0f} of {deadlines:,.0f}" for of in metrics.values())
        rows.append(["Deadlines met", *met])
    else:
        rows.append(["Deadlines met", *["none set"] * len(metrics)])
    rows.append(["Restarts", *(f"{of['restarts']:,.0f}" for of in metrics.values())])
    return Grid(["", *found.policies], rows, left=1)


def scenario_grid(found: Comparison) -> Grid:
    def cell(policy: str, scenario: Scenario) -> str:
        mean, *by_seed = jct_changes(found, policy, scenario)
        ends = change(min(by_seed)), change(max(by_seed))
        return change(mean) + " ({} to {})".format(*ends) * (ends[0] != ends[1])

    return Grid(
        ["assumptions", *(f"{p}{' (seeds)' * (found.seeds > 1)}" for p in found.policies[1:])],
        [
            [scenario_name(found, one), *(cell(policy, one) for policy in found.policies[1:])]
            for one in found.scenarios
        ],
        left=1,
    )


def jct_changes(found: Comparison, policy: str, scenario: Scenario) -> list[float]:
    """Of the average completion time: the change of the mean, and then each seed's."""
    ours, base = (found.result(name, scenario=scenario) for name in (policy, found.baseline))
    pairs = zip([ours.metrics, *ours.by_seed], [base.metrics, *base.by_seed], strict=True)
    return [change_of(one["avg_jct_s"], other["avg_jct_s"]) or 0.0 for one, other in pairs]


def scenario_name(found: Comparison, scenario: Scenario) -> str:
    """By how it differs from the central one."""
    central = found.scenarios[0]
    differences = {
        f"{percent(scenario.elastic_share, 0)} of suitable jobs elastic": (
            scenario.elastic_share != central.elastic_share
        ),
        mix_name(scenario.mix): scenario.mix != central.mix,
        restart_name(scenario.restart_delay_s): (
            scenario.restart_delay_s != central.restart_delay_s
        ),
    }
    named = [phrase for phrase, differs in differences.items() if differs]
    return ", ".join(named) or "central"


def size_grid(found: Comparison) -> Grid:
    return Grid(
        ["GPUs", *found.policies],
        [
            [
                f"{gpus:,}",
                *(long_time(found.result(p, gpus).metrics[found.target]) for p in found.policies),
            ]
            for gpus in found.sizes
        ],
    )


def smallest_grid(found: Comparison) -> Grid:
    rows = []
    for one in sorted(found.smallest, key=lambda one: found.policies.index(one.policy)):
        name = "central" if one.scenario == found.scenarios[0] else "cautious"
        cells = ["none found", "", "", "", ""]
        if one.gpus:
            ours = found.result(one.policy, one.gpus, one.scenario).metrics
            today = found.result(found.baseline, scenario=one.scenario).metrics
            cells = [
                f"{one.gpus:,}",
                change(one.gpus / found.gpus - 1),
                *(change(change_of(ours[m], today[m])) for m in ("cluster_cost", "p99_jct_s")),
                "the largest job" * one.is_floor,
            ]
        rows.append([one.policy, name, long_time(one.target_s), *cells])
    headers = ["policy", "assumptions", "target", "GPUs", "against\ntoday", "cluster\ncost"]
    return Grid([*headers, "99th-percentile\ncompletion", "limited by"], rows, left=2)
