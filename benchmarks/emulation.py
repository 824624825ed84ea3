"""One emulated rank against real ranks on CPU: collectives, peak memory and step time.

The step times are of two nodes over a link of known rate, which needs root and iproute2.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from network_bandwidth import linked_namespaces, profile_over
from transformers import LlamaConfig

from elastic.profiles import Measurements

SCRIPT = Path(__file__).resolve().with_name("parallel_script.py")
COMMON = ["--device", "cpu", "--batch-sizes", "8", "--no-restart-cost", "--overwrite"]
RECIPES = {"ddp": [], "fsdp": ["--strategy", "fsdp"], "tp": ["--tp", "2"]}


def profile_here(folder, name, options):
    command = [sys.executable, "-m", "elastic", "profile", "--profiles", folder, "--name", name]
    done = subprocess.run([*command, *COMMON, *options], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return point_of(folder, name)


def point_of(folder, name):
    (point,) = Measurements.load(folder / f"{name}.measurements.json").points
    return point


def printed_by_the_script(folder, name):
    (log,) = folder.glob(f"{name}.logs/*/rank-0.log")
    return json.loads(re.search(r'\{"collectives.*', log.read_text())[0])


def compare_work(folder, strategy, ranks):
    """A row on whether an emulated rank sends and holds what a real one does."""
    script, name = ["--", SCRIPT, strategy, "{batch}"], f"{strategy.replace('+', '-')}{ranks}"
    profile_here(folder, f"real-{name}", ["--gpus", str(ranks), "--budget", "1", *script])
    point = profile_here(folder, name, ["--emulate-gpus", str(ranks), "--budget", "1", *script])
    real, emulated = (printed_by_the_script(folder, one) for one in (f"real-{name}", name))
    sent = Counter(map(tuple, real["collectives"]))
    recorded = Counter((one.kind, one.size_bytes) for one in point.collectives)
    megabytes = sum(size for _, size in sent.elements()) / 1e6
    verdict = "the same" if sent == recorded else f"DIFFERENT: {sent - recorded}, {recorded - sent}"
    memory = emulated["peak_bytes"] / real["peak_bytes"]
    return (
        f"{strategy} | {ranks} | {sent.total()}, of {megabytes:.1f} MB | {verdict} | {memory:.3f}"
    )


def compare_time(folder, workload, mbit_per_s):
    """An emulated point and a real one. The emulated one knows only collectives timed alone."""
    with linked_namespaces(mbit_per_s) as names:
        real = ["--profiles", folder, "--name", "real", "--gpus", "2", "--nodes", "2"]
        profile_over(names, [*real, *COMMON, *workload])
    network = ["--gpus-per-node", "1", "--network", folder / "real.measurements.json"]
    # Two at once, since the real ranks share this machine's cores and caches, as GPUs would not.
    emulate = partial(profile_here, folder, options=["--emulate-gpus", "2", *network, *workload])
    with ThreadPoolExecutor(2) as pool:
        emulated, _ = pool.map(emulate, ["emulated", "beside"])
    return emulated, point_of(folder, "real")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["work", "time"], metavar="work|time")
    parser.add_argument("--mbit", type=int, nargs="+", default=[200, 800])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if "work" in options.parts:
            print("| Strategy | Ranks | Real collectives | Emulated | Peak memory, over real |")
            print("|---|---|---|---|---|")
            for strategy, ranks in [("ddp", 4), ("fsdp", 4), ("tp", 4), ("fsdp+tp", 4)]:
                print(f"| {compare_work(folder, strategy, ranks)} |", flush=True)
        if "time" in options.parts:
            report_times(folder, options.mbit)


def report_times(folder, rates_mbit_per_s):
    shape = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 2}
    LlamaConfig(**shape, num_attention_heads=4, vocab_size=512).save_pretrained(folder / "llama")
    recipe = ["--model", f"hf:{folder / 'llama'}", "--seq-len", "128"]
    workloads = {f"script, {name}": ["--", SCRIPT, name, "{batch}"] for name in RECIPES}
    workloads |= {f"recipe, {name}": [*recipe, *flags] for name, flags in RECIPES.items()}
    print("| Workload | Mbit/s | Real step, s | Emulated, over real | Its communication |")
    print("|---|---|---|---|---|")
    errors = []
    for name, workload in workloads.items():
        for mbit_per_s in rates_mbit_per_s:
            emulated, real = compare_time(folder, workload, mbit_per_s)
            ratio, share = (
                emulated.step_time / real.step_time,
                emulated.sync_time / emulated.step_time,
            )
            errors.append(abs(ratio - 1))
            cells = f"{real.step_time:.3f} | {ratio:.2f} | {share:.0%}"
            print(f"| {name} | {mbit_per_s} | {cells} |", flush=True)
    print(f"Mean error {statistics.fmean(errors):.1%}, worst {max(errors):.1%}")


if __name__ == "__main__":
    main()
