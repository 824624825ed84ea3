"""The agents against the best tuned rule, on the made-up, the shifted and the fitted classes."""

import argparse
from statistics import fmean

from elastic.bench import bench
from elastic.bench.workloads import CLASSES, FITTED_CLASSES, SHIFTED

SETS = {
    "classes": CLASSES,
    "shifted": [name + SHIFTED for name in CLASSES],
    "grounded": FITTED_CLASSES,
}
USES = ("work", "width", "restart", "order", "idle")


def cost_and_sla(entry):
    """A table's cell: the change in cost, or the best rule's name, and then the attainment."""
    change = f"{entry.versus.cost_change.mean:+.1%}, " if entry.versus else f"`{entry.agent}`, "
    return f"{change}{entry.mean('sla', 'attainment'):.1%}"


def print_table(board):
    """Print a leaderboard as a Markdown table, and then each workload's ranking."""
    print("| Class | Best rule | `planner` | `ppo` | Clairvoyant | Gap closed | Planner's hours |")
    print("|---|---|---|---|---|---|---|")
    entries = {(one.workload, one.agent): one for one in board.entries + board.references}
    for name in board.classes:
        planner = entries[name, "planner"]
        agents = planner.versus.rule, "planner", "ppo", "clairvoyant"
        cells = [cost_and_sla(entries[name, agent]) for agent in agents]
        gap = "" if planner.gap_closed is None else f"{planner.gap_closed:.0%}"
        hours = planner.mean("cost", "worker_hours")
        uses = ", ".join(
            f"{use} {planner.mean('cost', f'{use}_hours') / hours:.0%}" for use in USES
        )
        print(f"| `{name}` | {' | '.join(cells)} | {gap} | {uses} |")
    means = [
        fmean(entries[name, agent].versus.cost_change.mean for name in board.classes)
        for agent in ("planner", "ppo", "clairvoyant")
    ]
    print(f"| Mean | | {' | '.join(f'{mean:+.1%}' for mean in means)} | | |\n")
    for verdict in board.verdicts:
        order = ", ".join(one.agent for one in board.entries if one.workload == verdict.workload)
        print(f"{verdict.workload}: {order}. Winner: {verdict.winner or 'none'}.", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", choices=SETS, nargs="+", default=SETS)
    print("Each cost_and_sla is the cost against the best rule, and the share of deadlines met.")
    for name in parser.parse_args().sets:
        print_table(bench(workloads=SETS[name]))


if __name__ == "__main__":
    main()
