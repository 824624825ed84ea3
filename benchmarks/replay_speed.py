"""Whole `elastic replay` processes, timed beside a plain SimPy FIFO replay in the same run."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import accumulate
from pathlib import Path
from random import Random

from pollux_workloads import prepare, workload
from public_data import POLLUX_MODELS, rows
from published import SPARSE

from elastic import compiled
from elastic.traces import write_trace

SIMPY = [sys.executable, str(Path(__file__).resolve().with_name("simpy_fifo.py"))]
REPLAY = [sys.executable, "-m", "elastic", "replay", "--json"]
COMPARE = [sys.executable, "-m", "elastic", "compare", "--json", "--workers", 2]
CROWDED_GPUS = 16_384
POLICY_REPEATS = {"fifo": 3, "greedy": 3, "slurm": 2, "slurm-elastic": 1}
PARTS = ["simpy", "compare", "tiresias", "limits", "hosts", "growth"]


def measure(*command):
    """Wall seconds and peak resident GB of one process."""
    began_s = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {command}")
    return time.perf_counter() - began_s, usage.ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e6
    )


def beside_simpy(title, philly, gpus, arguments, repeats, command=REPLAY):
    """SimPy runs before and after each repeat, since a machine's speed drifts."""
    baseline_s, ours_s = [measure(*SIMPY, philly, gpus)[0]], []
    for _ in range(repeats):
        ours_s.append(measure(*command, *arguments)[0])
        baseline_s.append(measure(*SIMPY, philly, gpus)[0])
    ours, baseline = statistics.median(ours_s), statistics.median(baseline_s)
    print(f"| {title} | {ours / baseline:.2f}× | {ours:.1f} | {baseline:.1f} |", flush=True)


def repeated(philly, path, copies, jobs_a_copy):
    """The log's first jobs over and over, each copy starting as the last one's arrivals end."""
    jobs = rows(philly)[:jobs_a_copy]
    times_s = [int(job["submit_time"]) for job in jobs]
    with path.open("w") as stream:
        stream.write("submit_time,run_time,gpu_num\n")
        for copy in range(copies):
            shift_s = copy * (max(times_s) - min(times_s))
            for job, time_s in zip(jobs, times_s, strict=True):
                stream.write(f"{time_s + shift_s},{job['run_time']},{job['gpu_num']}\n")
    return path


def reliable_columns(log, path):
    """Philly's waits cannot be trusted, so it is replayed from its submit and run times alone."""
    return repeated(log, path, 1, None)


def crowded(path, jobs):
    """Jobs of up to 32 GPUs, which arrive a tenth faster than 16,384 GPUs can finish them."""
    random = Random(0)
    sizes, mean_run_s = (1, 2, 4, 8, 16, 32), 3600
    gap_s = statistics.mean(sizes) * mean_run_s / (1.1 * CROWDED_GPUS)
    times_s = accumulate(random.expovariate(1 / gap_s) for _ in range(jobs))
    with path.open("w") as stream:
        stream.write("submit_time,run_time,gpu_num\n")
        for time_s in times_s:
            run_s = 1 + random.expovariate(1 / mean_run_s)
            stream.write(f"{time_s:.3f},{run_s:.0f},{random.choice(sizes)}\n")
    return path


def with_limits(folder, limits):
    """10,000 jobs of 5,000 users, on a cluster where so many users may each run only one."""
    random, log, cluster = Random(0), folder / "users.csv", folder / "limits.toml"
    jobs = [
        f"{10 * at},{random.randint(60, 100_000)},{random.choice((1, 2, 4))},u{at % 5000}"
        for at in range(10_000)
    ]
    log.write_text("\n".join(["submit_time,duration,gpus,user", *jobs]))
    tables = ['[[pools]]\nname = "all"\nnodes = 2048\ngpus_per_node = 8']
    tables += [f'[[limits]]\nuser = "u{user}"\nmax_jobs = 1' for user in range(limits)]
    cluster.write_text("\n".join(tables))
    return log, "--cluster", cluster, "--elastic-share", 0


def with_hosts(philly, folder):
    """Philly's jobs on 192 nodes, with CPUs and memory. One in twenty takes twice its share."""
    random, log, cluster = Random(0), folder / "hosts.csv", folder / "hosts.toml"
    lines = ["submit_time,run_time,gpu_num,cpus,memory_gb"]
    for job in rows(philly):
        gpus = int(job["gpu_num"])
        share = gpus * (2 if gpus <= 4 and random.random() < 0.05 else random.choice((0.5, 1)))
        lines.append(f"{job['submit_time']},{job['run_time']},{gpus},{8 * share},{64 * share}")
    log.write_text("\n".join(lines))
    sizes = "nodes = 192\ngpus_per_node = 8\ncpus_per_node = 64\nmemory_gb_per_node = 512"
    cluster.write_text(f'[[pools]]\nname = "all"\n{sizes}')
    return log, "--cluster", cluster


def pollux_arguments(upstream, folder):
    facts = {model: prepare(upstream, model, folder) for model in POLLUX_MODELS}
    with (folder / "pollux.csv").open("w") as stream:
        write_trace(workload(upstream / "workloads" / "workload-1.csv", facts), stream)
    cluster = "--gpus", 64, "--gpus-per-node", 4, "--interval", 60
    tables = "--profiles", folder / SPARSE, "--truth", folder / "truth"
    return folder / "pollux.csv", *cluster, *tables


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--part", choices=PARTS, nargs="+", default=PARTS)
    parser.add_argument("--gpus", type=int, nargs="+", default=[1536, 1024], help="for Philly")
    options = parser.parse_args()
    print("Compiled." if compiled.is_in_use() else "Not compiled.")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        log = options.data / "traces" / "philly-attempts.csv"
        philly = reliable_columns(log, folder / "philly.csv")
        bundled = "--profiles", folder / "none"
        if "simpy" in options.part:
            print("| Replay | Time over SimPy's | Ours, s | SimPy, s |\n|---|---|---|---|")
            for gpus in options.gpus:
                for policy, repeats in POLICY_REPEATS.items():
                    arguments = philly, "--gpus", gpus, "--policy", policy, *bundled
                    beside_simpy(
                        f"Philly, {gpus:,} GPUs, `{policy}`", philly, gpus, arguments, repeats
                    )
            curie = options.data / "waits" / "curie.swf.gz"
            arguments = curie, "--gpus", 93_312, "--gpus-per-node", 16, "--policy", "fifo", *bundled
            beside_simpy("Curie, 93,312 processors, `fifo`", philly, 1536, arguments, 2)
            arguments = *arguments[:5], "--policy", "slurm", *bundled
            beside_simpy("Curie, 93,312 processors, `slurm`", philly, 1536, arguments, 1)
            arguments = pollux_arguments(options.data / "pollux" / "upstream", folder)
            beside_simpy("Pollux workload 1, `greedy`", philly, 1536, arguments, 2)
        if "compare" in options.part:
            arguments = philly, *bundled
            beside_simpy("Philly, default `compare`", philly, 1536, arguments, 1, COMPARE)
        if "tiresias" in options.part:
            arguments = "--gpus", CROWDED_GPUS, "--policy", "tiresias", *bundled
            small_s, large_s = (
                measure(*REPLAY, crowded(folder / "crowded.csv", jobs), *arguments)[0]
                for jobs in (2_000, 20_000)
            )
            print(
                f"tiresias: 20,000 jobs take {large_s / small_s:.1f}× the time of 2,000 "
                f"({large_s:.1f} s)",
                flush=True,
            )
        if "limits" in options.part:
            for policy in ("fifo", "slurm", "greedy"):
                few_s, many_s = (
                    measure(*REPLAY, *with_limits(folder, limits), "--policy", policy, *bundled)[0]
                    for limits in (50, 5000)
                )
                print(
                    f"{policy}: 5,000 limits take {many_s / few_s:.1f}× the time of 50 "
                    f"({many_s:.1f} s)",
                    flush=True,
                )
        if "hosts" in options.part:
            simpy_s, hosts = measure(*SIMPY, philly, 1536)[0], with_hosts(philly, folder)
            for policy in ("fifo", "slurm", "greedy"):
                alone_s, hosts_s = (
                    measure(*REPLAY, *where, "--policy", policy, *bundled)[0]
                    for where in ((philly, "--gpus", 1536), hosts)
                )
                print(
                    f"{policy}: CPUs and memory take {hosts_s / alone_s:.1f}× the time of GPUs "
                    f"alone, which take {alone_s / simpy_s:.1f}× SimPy's ({alone_s:.1f} s)",
                    flush=True,
                )
        if "growth" in options.part:
            paths = [repeated(philly, folder / f"{n}.csv", n, 100_000) for n in (1, 10)]
            for policy in ("fifo", "greedy"):
                (small_s, _), (large_s, peak_gb) = (
                    measure(*REPLAY, path, "--gpus", 1536, "--policy", policy, *bundled)
                    for path in paths
                )
                print(
                    f"{policy}: a million jobs take {large_s / small_s:.1f}× the time of 100,000 "
                    f"({large_s:.0f} s), and {peak_gb:.2f} GB",
                    flush=True,
                )


if __name__ == "__main__":
    main()
