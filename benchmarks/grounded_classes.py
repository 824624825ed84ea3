"""The benchmark's classes that are fitted to public logs, and how near to those logs they are."""

import argparse
from pathlib import Path

import numpy as np

from elastic.bench import workload_named
from elastic.traces import calibrate, read_trace, trace_from_columns

CLASSES_FOLDER = Path(__file__).parents[1] / "elastic" / "bench" / "classes"
# For each class: its log, the most workers and seconds that a kept job may have, the share of such
# jobs that is sampled, and the hours of one run.
LOGS = {
    "swim": ("swim-facebook-2009.tsv", None, None, 1, 1.5),
    "alibaba": ("alibaba-2017-batch-tasks.csv", 64, 3600, 0.05, 1.5),
    "itp": ("itp/cluster03.csv", 64, 6 * 3600, 1, 8),
}
CREDITS = {
    "swim": "Facebook's 2009 Hadoop jobs, as sampled by SWIM (SWIMProjectUCB/SWIM, BSD-3)",
    "alibaba": "Alibaba's 2017 batch tasks (alibaba/clusterdata)",
    "itp": "cluster 03 of Microsoft's ITP logs (microsoft/elasticflow-traces, MIT)",
}


def runnable_part(trace, max_workers, max_duration_s, share):
    """A sample of a log's smaller jobs, which a cluster of 256 workers could run within a day."""
    if max_workers is None:
        return trace
    rows = trace.timed_rows()
    rows = rows[(trace.gpus[rows] <= max_workers) & (trace.duration[rows] <= max_duration_s)]
    rows = rows[np.random.default_rng(0).random(len(rows)) < share]
    return trace_from_columns(
        submit_time=trace.submit_time[rows], duration=trace.duration[rows], gpus=trace.gpus[rows]
    )


def write_class(name, spec, hours):
    """Replace a bundled class with a fitted spec, under a comment that credits its log."""
    profiles = workload_named("training").specs[0].shape.profiles if name == "itp" else ()
    path = CLASSES_FOLDER / f"{name}.toml"
    spec.changed({"hours": hours, "shape": {"profiles": profiles}}).save(path)
    credit = f"# Fitted by benchmarks/grounded_classes.py to\n# {CREDITS[name]}.\n"
    path.write_text(credit + path.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--write", action="store_true", help="replace the bundled classes")
    options = parser.parse_args()
    print("Each cell is the KS statistic, and the earth mover's distance over the log's mean.")
    print("| Class | Of the log's jobs | Scored on | Gaps | Sizes | Durations |")
    print("|---|---|---|---|---|---|")
    for name, (file, *limits, hours) in LOGS.items():
        whole = read_trace(options.data / "traces" / file)
        calibration = calibrate(runnable_part(whole, *limits))
        share = calibration.jobs / len(whole.timed_rows())
        for split in ("random half", "later half"):
            distances = calibration.scores[split].distances.values()
            cells = [f"{one.ks:.2f}, {one.emd / one.real_mean:.0%}" for one in distances]
            print(f"| `{name}` | {share:.0%} | {split} | {' | '.join([*cells, ''][:3])} |")
        if options.write:
            write_class(name, calibration.spec, hours)


if __name__ == "__main__":
    main()
