"""The tables of a comparison."""

from collections.abc import Callable

from elastic.common.diagnostics import ASSUMPTION
from elastic.compare import Comparison, Scenario
from elastic.report import terminal
from elastic.report.grid import Grid
from elastic.report.money import money
from elastic.report.units import change, figure, long_time, percent
from elastic.report.verdict import (
    TARGET_NAMES,
    change_between,
    mix_name,
    reality_check,
    restart_name,
    setting_of,
    title_of,
    verdict,
)

_ROWS: list[tuple[str, str, Callable[[float | None], str]]] = [
    ("Completion time, average", "avg_jct_s", long_time),
    ("  median", "p50_jct_s", long_time),
    ("  99th percentile", "p99_jct_s", long_time),
    ("Waiting, with pauses, average", "avg_wait_s", long_time),
    ("  99th percentile", "p99_wait_s", long_time),
    ("GPU-hours held", "gpu_hours", figure),
    ("Cost of those hours", "cost", money),
    ("Cost of the cluster, to the last job", "cluster_cost", money),
    ("SJS efficiency", "sjs_efficiency", figure),
    ("Drop ratio", "drop_ratio", percent),
    ("Fairness: slowdown, 99th percentile", "p99_slowdown", figure),
    ("  worst", "max_slowdown", figure),
]
_WITH_A_RANGE = ("p99_jct_s", "cost", "cluster_cost")


def print_comparison(found: Comparison) -> None:
    for sentence in verdict(found):
        terminal.say(sentence, "bold")
    terminal.say("")
    terminal.say(setting_of(found))
    terminal.print_table(*metrics_grid(found))
    if len(found.scenarios) > 1:
        terminal.say(
            f"Average completion time against {title_of(found, found.baseline)}, as the "
            "assumptions change:"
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
    terminal.print_notes("Assumed:", found.select(ASSUMPTION))


def metrics_grid(found: Comparison) -> Grid:
    metrics = {name: found.result(name).metrics for name in found.policies}

    def cell(policy: str, metric: str, spell: Callable[[float | None], str]) -> str:
        moved = found.changes.get(policy, {}).get(metric)
        return spell(metrics[policy][metric]) + (f" ({change(moved.central)})" if moved else "")

    def spread(policy: str, metric: str, spell: Callable[[float | None], str]) -> str:
        results = (found.result(policy, scenario=one) for one in found.scenarios)
        each = [v for one in results for run in one.by_seed if (v := run[metric]) is not None]
        low, high = spell(min(each, default=None)), spell(max(each, default=None))
        return f"{low} to {high}" * (low != high)

    rows = []
    for label, metric, spell in _ROWS:
        rows.append([label, *(cell(policy, metric, spell) for policy in metrics)])
        if metric in _WITH_A_RANGE and any(ends := [spread(p, metric, spell) for p in metrics]):
            rows.append([f"{'  ' * label.startswith(' ')}  over the assumptions tried", *ends])
    if deadlines := metrics[found.baseline]["deadlines"]:
        met = (f"{of['deadlines_met']:,.0f} of {deadlines:,.0f}" for of in metrics.values())
        rows.append(["Deadlines met", *met])
    else:
        rows.append(["Deadlines met", *["none set"] * len(metrics)])
    rows.append(["Restarts", *(f"{of['restarts']:,.0f}" for of in metrics.values())])
    return Grid(["", *_titles(found)], rows, left=1)


def scenario_grid(found: Comparison) -> Grid:
    def cell(policy: str, scenario: Scenario) -> str:
        ours, base = (found.result(name, scenario=scenario) for name in (policy, found.baseline))
        return change_between(ours, base, "avg_jct_s")

    return Grid(
        ["assumptions", *(title + ", by seed" * (found.seeds > 1) for title in _titles(found)[1:])],
        [
            [scenario_name(found, one), *(cell(policy, one) for policy in found.policies[1:])]
            for one in found.scenarios
        ],
        left=1,
    )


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
        ["GPUs", *_titles(found)],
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
        cells = ["none found", "", "", "", "", ""]
        if one.gpus:
            ours = found.result(one.policy, one.gpus, one.scenario)
            today = found.result(found.baseline, scenario=one.scenario)
            cells = [
                f"{one.gpus:,}",
                change(one.gpus / found.gpus - 1),
                money(ours.metrics["cluster_cost"]),
                *(change_between(ours, today, metric) for metric in ("cluster_cost", "p99_jct_s")),
                "the largest job" * one.is_floor,
            ]
        rows.append([title_of(found, one.policy), name, long_time(one.target_s), *cells])
    headers = ["policy", "assumptions", "target", "GPUs", "against\ntoday", "cluster\ncost"]
    changes = ["change\nin cost", "change for the\nslowest 1%"]
    return Grid([*headers, *changes, "limited by"], rows, left=2)


def _titles(found: Comparison) -> list[str]:
    return [title_of(found, policy, "\n") for policy in found.policies]
