"""Average completion time on Sia's eight Philly workloads, with three types of GPU."""

import argparse
import tempfile
from pathlib import Path
from time import process_time
from unittest.mock import patch

from public_data import planned_draw
from published import ONE_GPU, OURS, Terms, print_bounds, print_table, save_profiles

from elastic.profiles import read_measurements
from elastic.sched import replay
from elastic.sched.router import PoolRouter
from elastic.traces import read_trace

PUBLISHED = "Sia 0.6 h, Pollux 1.0 h, Gavel 1.9 h. Sia's simulator gives 1,950 s on the first."


def print_round_time(trace, folder, **setting):
    times_s = []

    def timed(router, schedule=PoolRouter.schedule):
        began_s = process_time()
        schedule(router)
        times_s.append(process_time() - began_s)

    with patch.object(PoolRouter, "schedule", timed):
        replay(trace, learn="job", profiles=Path(folder, ONE_GPU), **setting)
    print(f"A round on even terms takes {1000 * sum(times_s) / len(times_s):.2f} ms of CPU.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds sia/ and pollux/noise/")
    data = parser.parse_args().data
    truth, cluster = data / "sia" / "measurements", data / "sia" / "cluster.toml"
    traces = list(map(read_trace, sorted((data / "sia" / "workloads").glob("*.csv"))))
    setting = {"cluster": cluster, "truth": truth, "interval_s": 60}
    with tempfile.TemporaryDirectory() as folder:
        for table in map(read_measurements, sorted(truth.glob("*.csv"))):
            noise = data / "pollux" / "noise" / f"{table.name.partition('.')[0]}.csv"
            save_profiles(folder, table, planned_draw(table.points), noise)
        print_table([*OURS, Terms("gavel"), Terms("tiresias")], traces, folder, **setting)
        print_bounds(traces, folder, **setting)
        print_round_time(traces[0], folder, **setting)
    print(f"Published: {PUBLISHED}")


if __name__ == "__main__":
    main()
