"""Two torchrun nodes in network namespaces, over a link of known rate. Needs root and iproute2."""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch

from elastic.fit import fit_files
from elastic.profiler import Recipe

ADDRESSES = ("10.203.0.1", "10.203.0.2")
PAYLOAD_SHARE = 1448 / 1514  # of a full Ethernet frame, with TCP's timestamps
WIDTH = 512


def workload():
    """4.2 MB of gradients."""
    return Recipe(
        model=torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(4))),
        batches=lambda size: [torch.randn(size, WIDTH)] * 1000,
        loss=lambda model, batch: model(batch).square().mean(),
    )


def run(command):
    subprocess.run(command.split(), check=True)


@contextmanager
def linked_namespaces(mbit_per_s):
    names = [f"elastic-{os.getpid()}-{node}" for node in range(2)]
    try:
        for name in names:
            run(f"ip netns add {name}")
        run(f"ip link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            run(f"ip -n {name} address add {address}/24 dev wire")
            for link in ("wire", "lo"):
                run(f"ip -n {name} link set {link} up")
            limit = f"rate {mbit_per_s}mbit burst 64kb latency 100ms"
            run(f"tc -n {name} qdisc add dev wire root tbf {limit}")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def profile_over(names, options):
    launch = f"torch.distributed.run --nnodes 2 --master-addr {ADDRESSES[0]}"
    nodes = [
        subprocess.Popen(
            [
                *("ip", "netns", "exec", name, sys.executable, "-m", *launch.split()),
                *("--node-rank", str(node), "-m", "--", "elastic", "profile", *options),
            ],
            stdout=subprocess.DEVNULL,
        )
        for node, name in enumerate(names)
    ]
    if any([node.wait() for node in nodes]):  # noqa: C419 (both must be waited for)
        sys.exit("profiling failed")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mbit", type=int, nargs="+", default=[50, 200, 800])
    print("| Link, Mbit/s | Its TCP payload, MB/s | Fitted from steps | All-reduce alone |")
    print("|---|---|---|---|")
    options = ["--model", f"{Path(__file__).resolve()}:workload", "--device", "cpu"]
    options += ["--batch-sizes", "16,256,1024", "--budget", "60"]
    for mbit_per_s in parser.parse_args().mbit:
        with tempfile.TemporaryDirectory() as folder, linked_namespaces(mbit_per_s) as names:
            profile_over(names, [*options, "--profiles", folder])
            (found,) = fit_files(profiles=folder)[0].bandwidths
        true_mb_per_s = mbit_per_s / 8 * PAYLOAD_SHARE
        cells = (
            f"{1e3 * rate:.1f} ({1e3 * rate / true_mb_per_s:.2f}×)"
            for rate in (found.fitted_gb_per_s, found.timed_gb_per_s)
        )
        print(f"| {mbit_per_s} | {true_mb_per_s:.1f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
