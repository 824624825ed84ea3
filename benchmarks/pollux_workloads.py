"""Average completion time on Pollux's eight workloads, starting from its `simulator/` folder.

Policies see profiles fitted from 24 rows of each table. Jobs run at the whole tables' speeds.
"""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

from public_data import POLLUX_MODELS, pollux_table, rows, sparse_draw

from elastic.fit import fit
from elastic.profiles import Measurements, ProfileStore
from elastic.sched import replay
from elastic.traces import trace_from_columns

# From the artifact's results-jobload folder.
PUBLISHED_MEAN_S = {"Pollux": 2751, "tiresias": 4038, "optimus": 5682}
EPOCHS = {"bert": 2, "cifar10": 100, "deepspeech2": 80, "imagenet": 90, "ncf": 10, "yolov3": 50}
NCF_BATCH = 32_768  # Pollux holds ncf to this, on one GPU
POLICIES = ("fifo", "backfill", "tiresias", "optimus", "dp", "greedy", "greedy-srpt")


def prepare(upstream, model, folder):
    """Write the model's profile and truth table; return its samples and its batch range."""
    by_batch = {
        int(path.stem.removeprefix("validation-")): rows(path)[: EPOCHS[model]]
        for path in (upstream / "traces" / model).glob("validation-*.csv")
    }
    base = min(by_batch)
    ends = [
        min(float(row["progress"]) for row in epoch)
        for epoch in zip(*by_batch.values(), strict=True)
    ]
    lines = ["progress,batch,noise_scale"]
    for batch, epochs in by_batch.items():
        for end, row in zip(ends, epochs, strict=True):
            signal = float(row["grad_sqr"])
            scale = base * float(row["grad_var"]) / signal if signal else 1e9
            lines.append(f"{end / ends[-1]},{batch},{scale}")
    noise = folder / f"{model}-noise.csv"
    noise.write_text("\n".join(lines))

    table = pollux_table(upstream, model)
    table.save(folder / "truth" / f"{model}.measurements.json")
    sparse = Measurements(name=model, points=sparse_draw(table.points, seed=0))
    ProfileStore(folder / "profiles").save(fit(sparse, noise=noise))
    batches = (NCF_BATCH, NCF_BATCH) if model == "ncf" else (base, max(by_batch))
    return round(ends[-1] * base), *batches


def workload(path, facts):
    jobs = rows(path)
    models = [job["application"] for job in jobs]
    samples, min_batch, max_batch = zip(*(facts[model] for model in models), strict=True)
    return trace_from_columns(
        job_id=[job["name"] for job in jobs],
        submit_time=[job["time"] for job in jobs],
        gpus=[job["num_replicas"] for job in jobs],
        batch=[job["batch_size"] for job in jobs],
        max_gpus=[1 if model == "ncf" else 64 for model in models],
        profile=models,
        samples=samples,
        min_batch=min_batch,
        max_batch=max_batch,
    )


def run(folder, policy, load, trace):
    return replay(
        replace(trace, submit_time=trace.submit_time / load),
        policy,
        gpus=64,
        gpus_per_node=4,
        interval_s=60,
        restart_delay_s=30,
        profiles=folder / "profiles",
        truth=folder / "truth",
    ).metrics


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--upstream", type=Path, required=True, help="holds traces/ and workloads/")
    parser.add_argument("--policies", nargs="+", default=POLICIES)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor() as pool:
        folder = Path(name)
        facts = {model: prepare(options.upstream, model, folder) for model in POLLUX_MODELS}
        paths = sorted((options.upstream / "workloads").glob("workload-*.csv"))
        traces = [workload(path, facts) for path in paths]
        print("| Policy | Mean, s | Workloads 1-4 | 5-8 | 99th percentile | Half load | Twice |")
        print("|---|---|---|---|---|---|---|")
        for policy in options.policies:
            usual, half, twice = (
                list(pool.map(partial(run, folder, policy, load), traces)) for load in (1, 0.5, 2)
            )
            means = [fmean(m.avg_jct_s for m in runs) for runs in (usual, usual[:4], usual[4:])]
            means.append(fmean(m.p99_jct_s for m in usual))
            means += [fmean(m.avg_jct_s for m in runs) for runs in (half, twice)]
            print(f"| `{policy}` | {' | '.join(f'{mean:,.0f}' for mean in means)} |", flush=True)
            if policy == "greedy":
                by_workload = ", ".join(f"{m.avg_jct_s:,.0f}" for m in usual)
    if "greedy" in options.policies:
        print(f"\ngreedy by workload: {by_workload}")
    print(f"Published means: {PUBLISHED_MEAN_S}")


if __name__ == "__main__":
    main()
