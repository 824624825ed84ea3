"""The evaluation of Saxena et al. (2020): means over seeds, with 95% intervals."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product

import numpy as np
from scipy import stats

from elastic.profiles import ProfileStore
from elastic.sched import replay
from elastic.traces import generate
from elastic.traces.generator import describe, job_classes

POLICIES = ("dp-fixed-batch", "dp", "greedy")
DIGITS = {"sjs_efficiency": 2, "drop_ratio": 3, "completed": 0, "avg_jct_s": 0}


def run(mix, gpus, arrivals, admission, policy, seed):
    trace = generate(gpus=gpus, arrivals=arrivals, mix=mix, seed=seed)
    metrics = replay(trace, policy, gpus=gpus, admission=admission, interval_s=60).metrics
    return [getattr(metrics, name) for name in DIGITS]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mix", nargs="+", default=["t4", "torchvision"])
    parser.add_argument("--arrivals", nargs="+", default=["low", "high", "bursty"])
    parser.add_argument("--gpus", nargs="+", type=int, default=[40, 400])
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        for mix in options.mix:
            print(f"\n{mix} mix:", *map(describe, job_classes(mix, ProfileStore())), sep="\n- ")
            print("\n| GPUs | Load | Admission | Policy | SJS | Drop ratio | Completed | JCT, s |")
            print("|---" * 8 + "|")
            for setting in product(options.gpus, options.arrivals, ("drop", "queue"), POLICIES):
                runs = np.array(list(pool.map(partial(run, mix, *setting), range(options.seeds))))
                margins = stats.sem(runs) * stats.t.ppf(0.975, options.seeds - 1)
                figures = zip(runs.mean(axis=0), margins, DIGITS.values(), strict=True)
                cells = [f"{mean:,.{d}f} ± {margin:,.{d}f}" for mean, margin, d in figures]
                print(f"| {' | '.join([*map(str, setting), *cells])} |", flush=True)


if __name__ == "__main__":
    main()
