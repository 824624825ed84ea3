"""An audit's top advice on a real Slurm: the cut in the wait that it predicts, and the real one."""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from real_slurm import CROWDING_JOBS, exported, run_crowded_site

from elastic.audit import audit
from elastic.compare import Execution

SEEDS = range(3)


def logged(folder, cause, seed, advice=None):
    if not (folder / "jobs.txt.gz").exists():
        folder.mkdir(parents=True, exist_ok=True)
        run_crowded_site(folder, cause, seed, advice)
    return exported(folder)


def trial(folder, cause, seed):
    """The top advice, the wait before it, and the predicted and the real cut."""
    before, spec = logged(folder / f"{cause}-{seed}", cause, seed)
    found = audit(before, cluster=spec, buy_gpus=[4], execution=Execution(workers=1))
    advice = found.changes[0]
    after, _ = logged(folder / f"{cause}-{seed}-after", cause, seed, advice)
    before_s, after_s = before.logged_wait_s.mean(), after.logged_wait_s.mean()
    return advice.action, before_s, advice.gain, 1 - after_s / before_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where Slurm's exports go, or already are")
    folder, cases = parser.parse_args().folder, list(product(CROWDING_JOBS, SEEDS))
    with ThreadPoolExecutor(len(cases)) as pool:
        results = dict(zip(cases, pool.map(lambda case: trial(folder, *case), cases), strict=True))
    print("| Cause | Top advice | Wait before, s | Predicted cut | Real cut | Worst gap, points |")
    print("|---|---|---|---|---|---|")
    for cause in CROWDING_JOBS:
        actions, *figures = zip(*(results[cause, seed] for seed in SEEDS), strict=True)
        before_s, predicted, real = np.array(figures)
        worst_points = 100 * abs(predicted - real).max()
        print(
            f"| {cause} | {'; '.join(dict.fromkeys(actions))} | {before_s.mean():.0f} | "
            f"{predicted.mean():.0%} | {real.mean():.0%} | {worst_points:.0f} |"
        )


if __name__ == "__main__":
    main()
