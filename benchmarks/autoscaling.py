"""Our agent against the best tuned rule, on each class and its shifted variant."""

from statistics import fmean

from elastic.bench import bench, workload_named
from elastic.bench.workloads import CLASSES, SHIFTED


def main():
    found = bench(workloads=[name + suffix for suffix in ("", SHIFTED) for name in CLASSES])
    print("| Class | Best rule | Its SLA | Our SLA | Our cost against it | Bare work against it |")
    print("|---|---|---|---|---|---|")
    entries = {(entry.workload, entry.agent): entry for entry in found.entries}
    for name in found.classes:
        ours = entries[name, "planner"]
        rule, change = entries[name, ours.versus.rule], ours.versus.cost_change
        jobs = (workload_named(name).jobs(seed) for seed in range(found.seeds))
        bare_hours = fmean(sum(job.time_s(1) for job in run) / 3600 for run in jobs)
        print(
            f"| `{name}` | `{rule.agent}` | {rule.mean('sla', 'attainment'):.1%} | "
            f"{ours.mean('sla', 'attainment'):.1%} | "
            f"{change.mean:+.0%} ({change.low:+.0%} to {change.high:+.0%}) | "
            f"{bare_hours / rule.mean('cost', 'worker_hours') - 1:+.0%} |"
        )


if __name__ == "__main__":
    main()
