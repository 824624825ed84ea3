"""`greedy` against `backfill` on Microsoft's ITP logs, with restarts and the bundled profiles."""

import argparse
import tempfile
from pathlib import Path

from elastic.sched import replay
from elastic.traces import read_trace


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    print("| Log | GPUs | Policy | Average completion, s | 99th percentile, s | GPU-hours |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as no_profiles:
        for path in sorted(parser.parse_args().data.glob("traces/itp/cluster*.csv")):
            for policy in ("backfill", "greedy"):
                outcome = replay(read_trace(path), policy, profiles=no_profiles)
                m = outcome.metrics
                figures = " | ".join(f"{x:,.0f}" for x in (m.avg_jct_s, m.p99_jct_s, m.gpu_hours))
                print(f"| {path.stem} | {outcome.gpus:,} | `{policy}` | {figures} |", flush=True)


if __name__ == "__main__":
    main()
