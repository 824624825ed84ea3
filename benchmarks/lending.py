"""`slurm-elastic` against `slurm`, with a fifth of the suitable jobs elastic: who gains or pays."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np

from elastic.sched import replay
from elastic.traces import read_trace

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
SEEDS = range(5)
CASES = {"usual": {}, "harsh": {"restart_delay_s": 300, "mix": "worst"}}
read_once = cache(read_trace)


def logs_in(data):
    """Each log, with the arguments that give its cluster. ITP's size is from its demand."""
    campus, itp = data.parent / "cases" / "campus", data / "traces" / "itp"
    return {
        "Example campus": (EXAMPLES / "campus.txt", {"cluster": EXAMPLES / "cluster.toml"}),
        "Larger campus": (campus / "sacct.txt", {"cluster": campus / "cluster.toml"}),
        "ITP 03": (itp / "cluster03.csv", {}),
        "ITP 06": (itp / "cluster06.csv", {}),
        "Polaris": (data / "waits" / "polaris.swf.gz", {"gpus": 552, "gpus_per_node": 1}),
    }


def figures(log, arguments, policy, seed):
    """The elastic jobs' average completion time, and the others' average and 99th percentile."""
    jobs = replay(read_once(log), policy, elastic_share=0.2, seed=seed, **arguments).jobs
    jct_s, is_done = jobs.finish_time - jobs.submit_time, jobs.status == "completed"
    others_s = jct_s[is_done & ~jobs.is_elastic]
    return jct_s[is_done & jobs.is_elastic].mean(), others_s.mean(), np.percentile(others_s, 99)


def report(logs):
    print("| Log | Case | Elastic jobs | Others | Their 99th percentile |\n|---|---|---|---|---|")
    with ProcessPoolExecutor(2) as pool:
        for (name, (log, cluster)), (case, assumed) in product(logs.items(), CASES.items()):
            runs = [
                [pool.submit(figures, log, cluster | assumed, policy, seed) for seed in SEEDS]
                for policy in ("slurm", "slurm-elastic")
            ]
            before, after = np.mean([[run.result() for run in own] for own in runs], axis=1)
            changes = " | ".join(f"{change:+.1%}" for change in after / before - 1)
            print(f"| {name} | {case} | {changes} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    report(logs_in(parser.parse_args().data))
