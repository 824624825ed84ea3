"""Average completion time on Pollux's eight workloads, starting from its `simulator/` folder.

Policies see profiles fitted from a few rows of each table. Jobs run at the whole tables' speeds.
"""

import argparse
import tempfile
from pathlib import Path

from public_data import POLLUX_MODELS, pollux_table, rows, sparse_draw
from published import OURS, Terms, print_bounds, print_table, save_profiles

from elastic.traces import trace_from_columns

# From the artifact's results-jobload folder.
PUBLISHED_MEAN_S = {"Pollux": 2751, "tiresias": 4038, "optimus": 5682}
EPOCHS = {"bert": 2, "cifar10": 100, "deepspeech2": 80, "imagenet": 90, "ncf": 10, "yolov3": 50}
NCF_BATCH = 32_768  # Pollux holds ncf to this, on one GPU
BASELINES, VARIED = ("tiresias", "optimus", "dp"), ("greedy", "tiresias")
SETTING = {"gpus": 64, "gpus_per_node": 4, "interval_s": 60, "restart_delay_s": 30}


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
    save_profiles(folder, table, sparse_draw(table.points, seed=0), noise)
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--upstream", type=Path, required=True, help="holds traces/ and workloads/")
    parser.add_argument("--policies", nargs="*", default=BASELINES, help="to run beside ours")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        facts = {model: prepare(options.upstream, model, folder) for model in POLLUX_MODELS}
        paths = sorted((options.upstream / "workloads").glob("workload-*.csv"))
        traces = [workload(path, facts) for path in paths]
        setting = SETTING | {"truth": folder / "truth"}
        terms = [*OURS, *map(Terms, options.policies)]
        terms += [one._replace(is_varied=True) for one in (OURS[0], *map(Terms, VARIED))]
        print_table(terms, traces, folder, **setting)
        print_bounds(traces, folder, **setting)
    print(f"Published means: {PUBLISHED_MEAN_S}")


if __name__ == "__main__":
    main()
