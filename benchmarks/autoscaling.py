"""The agents against the best tuned rule, on the made-up, the shifted and the fitted classes."""

import argparse
from statistics import fmean

from elastic.bench import bench
from elastic.bench.workloads import CLASSES, GROUNDED, SHIFTED

SETS = {"classes": CLASSES, "shifted": [name + SHIFTED for name in CLASSES], "grounded": GROUNDED}
USES = ("work", "width", "restart", "order", "idle")


def cell(entry):
    change = f"{entry.versus.cost_change.mean:+.1%}, " if entry.versus else f"`{entry.agent}`, "
    return f"{change}{entry.mean('sla', 'attainment'):.1%}"


def print_table(found):
    print("| Class | Best rule | `planner` | `ppo` | Clairvoyant | Gap closed | Planner's hours |")
    print("|---|---|---|---|---|---|---|")
    entries = {(one.workload, one.agent): one for one in found.entries + found.references}
    for name in found.classes:
        ours = entries[name, "planner"]
        row = [
            entries[name, agent] for agent in (ours.versus.rule, "planner", "ppo", "clairvoyant")
        ]
        gap = "" if ours.gap_closed is None else f"{ours.gap_closed:.0%}"
        hours = ours.mean("cost", "worker_hours")
        uses = ", ".join(f"{use} {ours.mean('cost', f'{use}_hours') / hours:.0%}" for use in USES)
        print(f"| `{name}` | {' | '.join(map(cell, row))} | {gap} | {uses} |")
    means = [
        fmean(entries[name, agent].versus.cost_change.mean for name in found.classes)
        for agent in ("planner", "ppo", "clairvoyant")
    ]
    print(f"| Mean | | {' | '.join(f'{mean:+.1%}' for mean in means)} | | |\n")
    for verdict in found.verdicts:
        order = ", ".join(one.agent for one in found.entries if one.workload == verdict.workload)
        print(f"{verdict.workload}: {order}. Winner: {verdict.winner or 'none'}.", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", choices=SETS, nargs="+", default=SETS)
    print("Each cell is the cost against the best rule, and the share of deadlines met.")
    for name in parser.parse_args().sets:
        print_table(bench(workloads=SETS[name]))


if __name__ == "__main__":
    main()
