"""How well `elastic generate --like` fits public logs, on jobs that the fit did not see."""

import argparse
from pathlib import Path

from elastic.traces import calibrate, read_trace

LOGS = [
    *(f"itp/cluster0{number}.csv" for number in (3, 4, 6)),
    "swim-facebook-2009.tsv",
    "alibaba-2017-batch-tasks.csv",
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    traces = parser.parse_args().data / "traces"
    print("| Log | Scored on | Gaps | Sizes | Durations | Burstiness over the log's |")
    print("|---|---|---|---|---|---|")
    for name in LOGS:
        for split, score in calibrate(read_trace(traces / name)).scores.items():
            cells = {key: f"{d.ks:.3f} ({d.emd:.3g})" for key, d in score.distances.items()}
            distances = " | ".join(cells.get(key, "") for key in ("gaps", "sizes", "durations"))
            ratio = score.burstiness / score.real_burstiness
            print(f"| {Path(name).stem} | {split} | {distances} | {ratio:.2f}× |")


if __name__ == "__main__":
    main()
