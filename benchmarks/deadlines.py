"""Deadlines met on ElasticFlow's traces. A job that is declined has missed its deadline."""

import argparse
import tempfile
from pathlib import Path

from elastic.fit import fit
from elastic.profiles import ProfileStore, read_measurements
from elastic.sched import replay
from elastic.traces import read_trace

GPUS_PER_NODE = 8
# The GPUs, a restart's seconds, and ElasticFlow's own result.
TRACES = {"195job": (128, 10, "171"), "cluster03": (512, 20, "45.5%")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds deadlines/")
    parser.add_argument("--policies", nargs="+", default=["deadline", "greedy-srpt"])
    options = parser.parse_args()
    data = options.data / "deadlines"
    print("| Trace | Policy | Met | Declined | Of those admitted | Spread out | ElasticFlow |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for path in (data / "measurements").glob("*.csv"):
            ProfileStore(folder).save(fit(read_measurements(path)))
        for name, (gpus, delay_s, theirs) in TRACES.items():
            for policy in options.policies:
                log = []
                m = replay(
                    read_trace(data / "workloads" / f"{name}.csv"),
                    policy,
                    gpus=gpus,
                    gpus_per_node=GPUS_PER_NODE,
                    restart_delay_s=delay_s,
                    interval_s=60,
                    profiles=folder,
                    truth=data / "truth",
                    on_decision=log.append,
                ).metrics
                placements = [dict(one.placement) for one in log if one.placement]
                spread = [len(at) > -(-sum(at.values()) // GPUS_PER_NODE) for at in placements]
                print(
                    f"| {name} | `{policy}` | {m.deadlines_met:,} of {m.deadlines:,} "
                    f"({m.deadlines_met / m.deadlines:.1%}) | {m.declined:,} "
                    f"| {m.deadlines_met / (m.deadlines - m.declined):.1%} "
                    f"| {sum(spread) / len(spread):.0%} | {theirs} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
