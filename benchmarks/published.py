"""What the benchmarks on Pollux's and Sia's workloads share: the terms, and their table."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean
from time import process_time
from typing import NamedTuple

import numpy as np

from elastic.fit import fit
from elastic.profiles import Measurements, ProfileStore
from elastic.sched import replay

ONE_GPU, SPARSE = "one GPU", "24 rows"
_LENGTH_SIGMA = 0.7  # two jobs of one model then differ twofold, about half of the time


class Terms(NamedTuple):
    policy: str
    profiled: str = SPARSE
    learn: str | None = None
    is_varied: bool = False

    def __str__(self):
        learns = f", `--learn {self.learn}`" if self.learn else ""
        return f"`{self.policy}`, from {self.profiled}{learns}" + (
            ", lengths varied" if self.is_varied else ""
        )


OURS = [
    Terms("greedy", ONE_GPU, "job"),
    Terms("greedy", ONE_GPU, "model"),
    Terms("greedy", ONE_GPU),
    Terms("greedy"),
    Terms("greedy", learn="model"),
    Terms("greedy-srpt"),
]


def save_profiles(folder, table, sparse, noise):
    alone = [point for point in table.points if point.gpus == 1]
    for profiled, points in ((ONE_GPU, alone), (SPARSE, sparse)):
        profile = fit(Measurements(name=table.name, points=points), noise=noise)
        ProfileStore(Path(folder, profiled)).save(profile)


def varied(trace, seed):
    """Each job's work is multiplied by a log-normal draw. Each model's total work is kept."""
    random = np.random.default_rng(seed)
    factors = random.lognormal(0, _LENGTH_SIGMA, len(trace))
    models = np.unique(list(trace.profile), return_inverse=True)[1]
    factors *= (np.bincount(models) / np.bincount(models, factors))[models]
    return replace(trace, samples=np.ceil(trace.samples * factors))


def print_table(all_terms, traces, folder, **setting):
    """The first half of the workloads are those that the defaults were chosen on."""
    print("| Terms | Mean, s | First | First half | Second | 99th percentile | Replay's CPU, s |")
    print("|---|---|---|---|---|---|---|")
    for terms in all_terms:
        began_s, runs = process_time(), []
        for seed, trace in enumerate(traces):
            jobs = varied(trace, seed) if terms.is_varied else trace
            own = {"profiles": Path(folder, terms.profiled), "learn": terms.learn}
            runs.append(replay(jobs, terms.policy, **own, **setting).metrics)
        cpu_s, half = (process_time() - began_s) / len(runs), len(runs) // 2
        parts = runs, runs[:1], runs[:half], runs[half:]
        means = [fmean(one.avg_jct_s for one in part) for part in parts]
        means.append(fmean(one.p99_jct_s for one in runs))
        print(f"| {terms} | {' | '.join(f'{s:,.0f}' for s in means)} | {cpu_s:.1f} |", flush=True)


def print_bounds(traces, folder, **setting):
    began_s = process_time()
    runs = [replay(one, bound=True, profiles=Path(folder, SPARSE), **setting) for one in traces]
    print(
        f"\nNo schedule is below {fmean(one.lower_bound_jct_s for one in runs):,.0f} s. Each job "
        f"alone takes {fmean(one.alone_jct_s for one in runs):,.0f} s. A replay with the bound "
        f"takes {(process_time() - began_s) / len(runs):.0f} s."
    )
