"""Held-out error of step time: ours beside the additive and Pollux forms, on the same splits."""

import argparse
import itertools
import time
from pathlib import Path
from typing import get_args

import numpy as np
from baseline_models import additive, columns, pollux
from public_data import POLLUX_MODELS, a100_table, planned_draw, pollux_table, sparse_draw
from synthetic_clusters import synthetic_table, with_outliers

from elastic.fit import fit
from elastic.fit.all_reduce import curve_error, curves_of
from elastic.fit.nccl import parse_nccl_log
from elastic.profiles import Measurements
from elastic.profiles.collectives import TimedKind


def others(table, train):
    """The points of a table at configurations that are not among those of `train`."""
    seen = {point.config for point in train}
    return [point for point in table if point.config not in seen]


def report(title, splits):
    """Print a row of each model's mean error over these (train, test) splits."""
    scores = []
    for train, test in splits:
        *at, step_s, _ = columns(test)
        ours = fit(Measurements(points=train)).predict(*at)
        predicted = additive(train)(*at), pollux(train)(*at), ours.step_time
        errors = [np.abs(times_s / step_s - 1).mean() for times_s in predicted]
        scores.append([*errors, ((ours.low <= step_s) & (step_s <= ours.high)).mean()])
    *errors, coverage = np.mean(scores, axis=0)
    cells = [f"{error:.1%}" for error in errors] + [
        f"{errors[2] / errors[1]:.2f}",
        f"{coverage:.0%}",
    ]
    print(f"| {title} | {' | '.join(cells)} |", flush=True)


def drawn(tables, count=24, change=lambda train, seed: train, seeds=3):
    """Splits that train on `count` random points of each table, as `change` alters them."""
    for place, table in enumerate(tables):
        for seed in range(seeds):
            train = sparse_draw(table, seed if seeds > 1 else place, count)
            yield change(train, place), others(table, train)


def without_sync(points, seed):
    return [point.model_copy(update={"sync_time": None}) for point in points]


def planned(table):
    have = planned_draw(table)
    return have, others(table, have)


def by_nodes(table, most):
    return [p for p in table if p.nodes <= most], [p for p in table if p.nodes > most]


def random_thirds(table):
    for seed in range(3):
        shuffled = [table[row] for row in np.random.default_rng(seed).permutation(len(table))]
        yield shuffled[len(table) // 3 :], shuffled[: len(table) // 3]


def report_speed(table):
    for points in (sparse_draw(table, 0), table[:1000]):
        took_s = []
        for fitter in (lambda rows: fit(Measurements(points=rows)), pollux):
            began_s = time.perf_counter()
            fitter(points)
            took_s.append(time.perf_counter() - began_s)
        print(
            f"Fitting {len(points):,} points, with 8-fold validation: {took_s[0]:.2f} s, "
            f"{took_s[0] / took_s[1]:.0f}x one fit of the Pollux form"
        )


def report_network(folder):
    places = {"across nodes": "h100-N10_*", "inside a node": "h100-N1_*"}
    for kind, (where, pattern) in itertools.product(get_args(TimedKind), places.items()):
        curves = []
        for path in sorted(folder.glob(pattern)):
            log = parse_nccl_log(path, path.read_text(), [kind])
            curves += curves_of(log.timings, path.stem, kind)
        errors = {c.source: curve_error(c, [o for o in curves if o is not c]) for c in curves}
        each = ", ".join(f"{name} {error:.1%}" for name, error in errors.items())
        print(f"Network model, {kind} {where}, each log left out: {each}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    data = parser.parse_args().data
    t4 = [pollux_table(data / "pollux" / "upstream", model).points for model in POLLUX_MODELS]
    a100 = [a100_table(path).points for path in sorted(data.glob("scaling/elasticflow-a100/*.csv"))]
    made_up = [synthetic_table(seed) for seed in range(24)]

    print("| Fitted on | Additive | Pollux | Ours | Ours / Pollux | Our 90% interval covers |")
    print("|---|---|---|---|---|---|")
    for count in (3, 6, 12, 24, 48, 96):
        report(f"T4, {count} points{', all on one GPU' if count == 3 else ''}", drawn(t4, count))
    report("T4, 24 points with no `sync_time`", drawn(t4, change=without_sync))
    report("T4, 24 points chosen by `plan`", map(planned, t4))
    report("T4, up to two nodes; scored beyond", (by_nodes(table, 2) for table in t4))
    report("A100, two thirds of each table", (s for table in a100 for s in random_thirds(table)))
    report("Synthetic, 24 points with outliers", drawn(made_up, change=with_outliers, seeds=1))
    print()
    report_speed(max(t4, key=len))
    report_network(data / "nccl")


if __name__ == "__main__":
    main()
