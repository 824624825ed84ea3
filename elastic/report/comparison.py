"""The tables of a comparison of policies, and printing it in the terminal."""

from collections.abc import Callable
from dataclasses import astuple
from functools import partial
from itertools import compress

from elastic.common.diagnostics import ASSUMPTION
from elastic.common.formatting import change, figure, format_duration, percent
from elastic.common.money import money
from elastic.compare import Comparison, Scenario
from elastic.report import terminal, verdict
from elastic.report.grid import Grid
from elastic.report.verdict import TARGET_NAMES, change_between, scenario_phrases, title_of

_Format = Callable[[float | None], str]
_METRIC_ROWS: list[tuple[str, str, _Format]] = [
    ("Completion time, average", "avg_jct_s", format_duration),
    ("  median", "p50_jct_s", format_duration),
    ("  99th percentile", "p99_jct_s", format_duration),
    ("Waiting, with pauses, average", "avg_wait_s", format_duration),
    ("  99th percentile", "p99_wait_s", format_duration),
    ("GPU-hours held", "gpu_hours", figure),
    ("  their cost", "cost", money),
    ("SJS efficiency", "sjs_efficiency", figure),
    ("Drop ratio", "drop_ratio", percent),
    ("Fairness: slowdown, 99th percentile", "p99_slowdown", figure),
    ("  worst", "max_slowdown", figure),
]
_TEAM_ROWS = (
    ("Completion time of the elastic accounts", "team_jct_s"),
    ("  of others", "others_jct_s"),
)
_SPLIT_ROWS = ("Change in completion time, by order", "order"), ("  by elasticity", "elasticity")
_METRICS_WITH_RANGE = ("avg_jct_s", "p99_jct_s", "cost")


def print_comparison(found: Comparison) -> None:
    """Print the answer of a comparison, and then its tables."""
    terminal.say_answer(verdict.verdict(found))
    terminal.say("", verdict.setting_of(found))
    terminal.print_table(metrics_grid(found))
    baseline, target = title_of(found, found.baseline), TARGET_NAMES[found.target]
    if len(found.scenarios) > 1:
        terminal.say(f"Average completion time against {baseline}, as the assumptions change:")
        terminal.print_table(_scenario_grid(found))
    if len(found.sizes) > 1:
        terminal.say(f"The {target}, by cluster size:")
        terminal.print_table(_size_grid(found))
    if found.smallest:
        terminal.say(f"The smallest cluster that meets the target for {target}:")
        terminal.print_table(smallest_grid(found))
    terminal.say(*verdict.about_match(found))
    terminal.print_notes("Assumed:", found.select(ASSUMPTION))


def metrics_grid(found: Comparison) -> Grid:
    """Each policy's metrics on today's cluster, in the central scenario."""
    rows = []
    for label, metric, show in _METRIC_ROWS:
        if show is money:
            show = partial(money, currency=found.currency)
        rows.append([label, *(_value(found, policy, metric, show) for policy in found.policies)])
        if metric in _METRICS_WITH_RANGE:
            ranges = ["", *(_range(found, policy, metric, show) for policy in found.policies[1:])]
            indent = "    " if label.startswith(" ") else "  "
            if any(ranges):
                rows.append([f"{indent}over the assumptions tried", *ranges])
    each = [found.result(policy).metrics for policy in found.policies]
    for label, metric in _TEAM_ROWS if found.elastic_accounts else ():
        rows.append([label, *(_value(found, p, metric, format_duration) for p in found.policies)])
    for label, part in _SPLIT_ROWS if found.gain_split else ():
        splits = map(found.gain_split.get, found.policies)
        rows.append([label, *(change(getattr(one, part)) if one else "" for one in splits)])
    if any(one["preempted"] for one in each):
        rows.append(["Preempted and cancelled", *(f"{one['preempted']:,.0f}" for one in each)])
    total = each[0]["deadlines"]
    met = [f"{one['deadlines_met']:,.0f} of {total:,.0f}" for one in each]
    if total:
        rows.append(["Deadlines met", *met])
    rows += [["Restarts", *(f"{one['restarts']:,.0f}" for one in each)]]
    return Grid(["", *_titles(found)], rows, left=1)


def _value(found: Comparison, policy: str, metric: str, show: _Format) -> str:
    """A policy's metric, with its change against the baseline."""
    value = show(found.result(policy).metrics[metric])
    moved = found.changes.get(policy, {}).get(metric)
    return f"{value} ({change(moved.central)})" if moved else value


def _range(found: Comparison, policy: str, metric: str, show: _Format) -> str:
    """A policy's lowest and highest metric over all scenarios and seeds, if those differ."""
    runs = [
        run
        for one in found.scenarios_of(policy)
        for run in found.result(policy, scenario=one).by_seed
    ]
    values = [value for run in runs if (value := run[metric]) is not None]
    low, high = show(min(values, default=None)), show(max(values, default=None))
    return "" if low == high else f"{low} to {high}"


def _scenario_grid(found: Comparison) -> Grid:
    """Each policy's change to the average completion time, in each scenario."""
    rows = []
    for scenario in found.scenarios:
        today = found.result(found.baseline, scenario=scenario)
        changes = [
            change_between(found.result(policy, scenario=scenario), today, "avg_jct_s")
            if scenario in found.scenarios_of(policy)
            else ""
            for policy in found.policies[1:]
        ]
        rows.append([scenario_name(found, scenario), *changes])
    suffix = ", by seed" if found.seeds > 1 else ""
    return Grid(["assumptions", *(title + suffix for title in _titles(found)[1:])], rows, left=1)


def scenario_name(found: Comparison, scenario: Scenario) -> str:
    """A name for a scenario, which says how it differs from the central one."""
    values = zip(astuple(scenario), astuple(found.scenarios[0]), strict=True)
    differs = [own != central for own, central in values]
    return ", ".join(compress(scenario_phrases(scenario), differs)) or "central"


def _size_grid(found: Comparison) -> Grid:
    """Each policy's time for the target's metric, on each size of cluster."""
    rows = []
    for gpus in found.sizes:
        times = [
            format_duration(found.result(policy, gpus).metrics[found.target])
            if gpus in found.sizes_of(policy)
            else ""
            for policy in found.policies
        ]
        rows.append([f"{gpus:,}", *times])
    return Grid(["GPUs", *_titles(found)], rows)


def smallest_grid(found: Comparison) -> Grid:
    """Each policy's smallest cluster, and what it costs against today's."""
    rows = []
    for one in sorted(found.smallest, key=lambda one: found.policies.index(one.policy)):
        name = "central" if one.scenario == found.scenarios[0] else "cautious"
        cells = ["none found", "", "", "", ""]
        if one.gpus:
            ours = found.result(one.policy, one.gpus, one.scenario)
            today = found.result(found.baseline, scenario=one.scenario)
            cells = [
                f"{one.gpus:,}",
                change(one.gpus / found.gpus - 1),
                money(verdict.monthly_cost(found, ours), found.currency),
                change_between(ours, today, "p99_jct_s"),
                "the largest job" if one.is_floor else "",
            ]
        # Each scenario is set against its own replay of today, which only the central one shows.
        todays_s = found.result(found.baseline, scenario=one.scenario).metrics[found.target]
        target = "" if one.target_s == todays_s else format_duration(one.target_s)
        rows.append([title_of(found, one.policy), name, target, *cells])
    headers = ["policy", "assumptions", "target", "GPUs", "against\ntoday", "cost a\nmonth"]
    return Grid([*headers, "change for the\nslowest 1%", "limited by"], rows, left=2)


def _titles(found: Comparison) -> list[str]:
    return [title_of(found, policy, "\n") for policy in found.policies]
