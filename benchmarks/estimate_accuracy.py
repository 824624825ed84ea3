"""The accuracy of `elastic estimate` on public runs, beside the plain formula.

Every figure is of runs that the constants were not fitted to. `--fit` prints the constants that
all of the runs give, which are those in elastic/estimate/constants.py.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from elastic.estimate.calibration import calibrate, fit_memory, fit_time
from elastic.estimate.constants import Constants, MemoryConstants, TimeConstants
from elastic.estimate.estimator import Estimator
from elastic.estimate.run_table import read_run_table
from elastic.profiles.gpu_types import gpu_types

FOLDS, CALIBRATION_RUNS, DRAWS = 5, 3, 20
TIME_PULL, MEMORY_PULL = 0.055, 0.15
# Every fit starts from these round figures, and never from the fitted ones.
START = Constants(
    TimeConstants(
        matmul_loss=0.05,
        power_slowdown=0.5,
        matmul_bytes=1,
        matmul_fixed_s=5e-6,
        attention_slowdown=2,
        flash_score_bytes=1,
        math_score_bytes=12,
        residual_bytes=30,
        eager_residual_bytes=100,
        mlp_bytes=6,
        lora_bytes=8,
        logit_bytes=25,
        optimizer_bytes=60,
        layer_launch_s=7e-4,
        all_reduce_launch_s=5e-5,
        gather_launch_s=1.5e-4,
        pass_fixed_s=2e-3,
        step_fixed_s=1e-2,
        tensor_network=1,
        data_network=1.2,
        exposed_share=0.3,
        unbalanced_share=0.5,
        straggler_exponent=0.01,
    ),
    MemoryConstants(
        split_logit_bytes=16,
        fused_logit_bytes=6,
        own_layer_activations=1.1,
        gathered_share=0.5,
        balanced_share=0.5,
        fused_backward_copies=3,
        workspace_bytes=3e8,
    ),
)


def describe(name, table):
    """A row for each run: what it measured, and the keys by which runs are grouped."""
    frames = []
    for rows, runs in table.groups:
        config = runs.config
        frame = pd.DataFrame({"row": rows, "gpus": config.gpus, "nodes": config.nodes})
        frame["shape"] = str(runs.shape)
        sizes = zip(config.gpus, config.global_batch, runs.seq_len, strict=True)
        frame["job"] = [str((name, runs.shape, runs.gpu, runs.stack, *one)) for one in sizes]
        frame["formula"], frame["formula_bytes"] = formula_s(runs), formula_bytes(runs)
        frames.append(frame)
    frame = pd.concat(frames).sort_values("row").assign(set=name, step_s=table.step_s)
    frame["formula"] *= np.nanmedian(frame.step_s / frame.formula)  # one MFU, fitted to this set
    return frame.assign(peak_bytes=table.peak_memory_bytes, ran_out=table.ran_out)


def formula_s(runs):
    """6N with attention, recomputation and the pipeline's bubble, at the GPUs' peak."""
    config = runs.config
    recomputed = 4 / 3 if config.checkpointing == "full" else 1
    bubble = 1 + (config.pp - 1) / config.accumulation
    return runs.model_flops() * recomputed * bubble / (config.gpus * runs.gpu.peak_tflops * 1e12)


def formula_bytes(runs):
    """ZeRO's count of the state, and Korthikanti's 34 bytes for each element of a layer's input."""
    shape, stack, config = runs.shape, runs.stack, runs.config
    weights = shape.layers * shape.layer_weights + shape.embedding_weights * (
        2 - shape.tied_embeddings
    )
    sharded = {"none": 0, "zero1": 0.75, "zero2": 0.875, "fsdp": 1}[config.sharding]
    each_bytes = stack.base_bits / 8 if stack.lora_rank else 16 if stack.precision == "bf16" else 8
    state = each_bytes * weights * (1 - sharded + sharded / config.replicas) / config.pp
    kept = 2 * shape.layers + 34 if config.checkpointing == "full" else 34 * shape.layers
    return (state + runs.pass_tokens * (kept * shape.hidden + 4 * shape.vocab)) / config.tp


def subsets(tables, runs):
    """The tables that hold just these runs."""
    return [tables[name].take(own.row.to_numpy()) for name, own in runs.groupby("set")]


def fit(tables, runs):
    """The constants that these runs give. A set's runs across nodes weigh as much as its others."""
    timed = runs[runs.step_s.notna()]
    parts = [one for _, own in timed.groupby(timed.nodes > 1) for one in subsets(tables, own)]
    constants = fit_time(START, parts, TIME_PULL)
    return fit_memory(constants, subsets(tables, timed), MEMORY_PULL)


def estimated(tables, runs, estimator):
    """These runs, with their estimates beside them."""
    frames = []
    for name, own in runs.groupby("set"):
        found = estimator.estimate_table(tables[name].take(own.row.to_numpy()))
        frames.append(
            pd.concat([own.reset_index(drop=True), pd.DataFrame(found.summary())], axis=1)
        )
    return pd.concat(frames, ignore_index=True)


def in_folds(tables, runs):
    """Each model's runs, estimated with constants that were fitted without that model."""
    folds = pd.factorize(runs["shape"])[0] % FOLDS
    estimators = [Estimator(constants=fit(tables, runs[folds != fold])) for fold in range(FOLDS)]
    found = [estimated(tables, runs[folds == k], one) for k, one in enumerate(estimators)]
    return pd.concat(found, ignore_index=True)


def error(estimates, measured):
    mean = (estimates / measured - 1).abs().mean()
    return f"{mean:.1%}" if np.isfinite(mean) else ""


def coverage(runs):
    timed = runs[runs.step_s.notna()]
    return f"{timed.step_s.between(timed.low, timed.high).mean():.0%}"


def regrets(runs, column):
    """For each job with several layouts, how much slower than the best is its first by `column`."""
    jobs = [job for _, job in runs[runs.step_s.notna()].groupby("job") if len(job) > 1]
    return np.array([job.step_s[job[column].idxmin()] / job.step_s.min() - 1 for job in jobs])


def report_folds(runs):
    groups = dict(list(runs.groupby("set")))
    groups |= {
        f"{name}, one node": own[own.nodes == 1]
        for name, own in groups.items()
        if own.nodes.max() > 1
    }
    groups = dict(sorted(groups.items())) | {"64 GPUs or more": runs[runs.gpus >= 64], "All": runs}
    print("| Runs | Count | Time: formula | Ours | Covered | Memory: formula | Ours | Fits |")
    print("|---|---|---|---|---|---|---|---|")
    for name, own in groups.items():
        cells = [name, len(own), error(own.formula, own.step_s), error(own.step_time, own.step_s)]
        cells += [coverage(own), error(own.formula_bytes, own.peak_bytes)]
        cells += [
            error(own.peak_memory_bytes, own.peak_bytes),
            f"{(own.fits != own.ran_out).mean():.1%}",
        ]
        print("|", " | ".join(map(str, cells)), "|")
    ours, formula = regrets(runs, "step_time"), regrets(runs, "formula")
    print(f"\nThe run ranked first is {ours.mean():.1%} slower than the best, in {len(ours)} jobs.")
    print(f"By the formula it is {formula.mean():.1%} slower.")
    for name, own in runs.groupby("set"):
        if len(slower := regrets(own, "step_time")):
            print(f"- {name}: {slower.mean():.1%}, over {len(slower)}")


def report_left_out(tables, runs):
    print("\n| Set left out | Time | Covered | Given 3 runs | Covered | Memory | Given 3 |")
    print("|---|---|---|---|---|---|---|")
    random = np.random.default_rng(0)
    for name, whole in runs.groupby("set"):
        constants = fit(tables, runs[runs.set != name])
        parts = {name: whole}
        if whole.nodes.max() > 1:
            parts[f"{name}, one node"] = whole[whole.nodes == 1]
        for title, own in parts.items():
            plain, draws = estimated(tables, own, Estimator(constants=constants)), []
            for _ in range(DRAWS):
                given = np.sort(
                    random.choice(own.row[own.step_s.notna()], CALIBRATION_RUNS, replace=False)
                )
                estimator = calibrate(tables[name].take(given), constants)
                draws.append(estimated(tables, own[~own.row.isin(given)], estimator))
            both = plain, pd.concat(draws, ignore_index=True)
            cells = [
                cell for one in both for cell in (error(one.step_time, one.step_s), coverage(one))
            ]
            cells += [error(one.peak_memory_bytes, one.peak_bytes) for one in both]
            print("|", " | ".join([title, *cells]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="A folder with llm/ in it.")
    parser.add_argument("--fit", action="store_true")
    options = parser.parse_args()
    if not (paths := sorted(options.data.glob("llm/*.csv"))):
        parser.error(f"{options.data} has no run tables in llm/")
    tables = {path.stem: read_run_table(path, gpu_types()) for path in paths}
    runs = pd.concat([describe(name, table) for name, table in tables.items()], ignore_index=True)
    if options.fit:
        constants = fit(tables, runs)
        for name, value in (constants.time._asdict() | constants.memory._asdict()).items():
            print(f"{name} = {value:.3g}")
        return
    report_folds(in_folds(tables, runs))
    report_left_out(tables, runs)


if __name__ == "__main__":
    main()
