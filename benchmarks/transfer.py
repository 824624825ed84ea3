"""Error of predicting a GPU type's whole table from one GPU of it, and another type's profile.

DIR holds a table for each model and type, as MODEL.TYPE.csv. Each is left out in turn but for its
one-GPU rows, and predicted from each other type. The networks are learned from the other models.
Without --parameters, the tables need `sync_time`, which then stands in for the models' sizes.
"""

import argparse
from pathlib import Path

import numpy as np

from elastic.fit import fit
from elastic.profiles import read_measurements


def tables_in(data):
    """The measurements in the data folder, by (model, GPU type)."""
    folder = next(
        (one for one in (data / "sia/measurements", data / "measurements") if one.is_dir()), data
    )
    return {
        tuple(p.stem.rsplit(".", 1)): read_measurements(p) for p in sorted(folder.glob("*.*.csv"))
    }


def score(profile, points):
    """The mean error on these points, the share inside their intervals, and the median width."""
    *at, step_s = np.array([(p.gpus, p.nodes, p.local_batch, p.step_time) for p in points]).T
    found = profile.predict(*at)
    is_inside = (found.low <= step_s) & (step_s <= found.high)
    error = np.abs(found.step_time / step_s - 1)
    return error.mean(), is_inside.mean(), np.median(found.high / found.low)


def cases(tables, parameters):
    """For each left-out table and each source: its type, and the scores of each way."""
    full = {
        key: fit(table, name=".".join(key), parameters=parameters.get(key[0]))
        for key, table in tables.items()
    }

    def others(model, kind):
        return [profile for (m, k), profile in full.items() if k == kind and m != model]

    for (model, kind), table in tables.items():
        alone = table.model_copy(update={"points": [p for p in table.points if p.gpus == 1]})
        unseen = [p for p in table.points if p.gpus > 1]
        size = parameters.get(model)
        for source in (k for m, k in tables if m == model and k != kind):
            like, networks = full[model, source], others(model, kind)
            ways = {
                "One-GPU points alone": fit(alone, parameters=size),
                "With the other type's profile, and no network": fit(alone, like=like),
            }
            if all(m in parameters for m, _ in tables):
                ways["Transferred, with the new type's network"] = fit(
                    alone, like=like, networks=networks
                )
            ways["Transferred, with both types' networks"] = fit(
                alone, like=like, networks=networks, like_networks=others(model, source)
            )
            yield kind, {way: score(profile, unseen) for way, profile in ways.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument(
        "--parameters", nargs="*", default=[], metavar="MODEL=COUNT", help="such as bert=110e6"
    )
    options = parser.parse_args()
    parameters = {one.partition("=")[0]: float(one.partition("=")[2]) for one in options.parameters}
    found = list(cases(tables_in(options.data), parameters))
    if not found:
        parser.error(f"{options.data} has no model with tables of two types, as MODEL.TYPE.csv")
    kinds = sorted({kind for kind, _ in found})
    print(f"{len(found)} transfers, scored on every row of several GPUs.\n")
    print(
        "| Fitted | Mean error | Against one GPU alone | 90% interval covers | High / low "
        f"| {' | '.join(f'Error on {kind}' for kind in kinds)} |"
    )
    print("|---" * (5 + len(kinds)) + "|")
    means = {way: np.mean([one[way] for _, one in found], axis=0) for way in found[0][1]}
    alone_error = next(iter(means.values()))[0]
    for way, (error, coverage, width) in means.items():
        by_kind = (np.mean([one[way][0] for k, one in found if k == kind]) for kind in kinds)
        print(
            f"| {way} | {error:.1%} | {error / alone_error:.2f} | {coverage:.0%} | {width:.1f} "
            f"| {' | '.join(f'{one:.1%}' for one in by_kind)} |"
        )


if __name__ == "__main__":
    main()
