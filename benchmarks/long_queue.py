"""What a long queue costs the controller of `elastic run`, beside a queue of one job."""

import argparse
import os
import pty
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import tomli_w

SLOTS = 4
COMMAND = ["sleep", "600"]
QUEUES = {
    "plain": {},
    "elastic": {"elastic": True, "max_gpus": 1},
    "with a profile": {"elastic": True, "max_gpus": 1, "profile": "t4-cifar10"},
    "after another": {"after": ["first"]},
}


def drain(descriptor):
    with suppress(OSError):
        while os.read(descriptor, 2**16):
            pass


def measure(count, keys, options):
    """The seconds until a job is started, and the share of a core that idling then takes."""
    jobs = [{"name": "first", "command": COMMAND, "gpus": SLOTS}]
    jobs += [{"name": f"job-{at}", "command": COMMAND, **keys} for at in range(count - 1)]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "jobs.toml").write_text(tomli_w.dumps({"jobs": jobs}))
        command = [sys.executable, "-m", "elastic", "run", "jobs.toml", "--device", "cpu"]
        command += ["--gpus", str(SLOTS), "--policy", options.policy]
        screen, terminal = pty.openpty()  # so that the table of jobs is drawn
        threading.Thread(target=drain, args=[screen], daemon=True).start()
        began_s = time.monotonic()
        controller = psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=terminal)
        while not any(Path(folder).glob("jobs.run/jobs/*/log.txt")):
            assert controller.poll() is None
            time.sleep(0.02)
        start_s = time.monotonic() - began_s
        time.sleep(options.settle)
        idle_share = controller.cpu_percent(options.idle) / 100
        for process in [controller, *controller.children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()
        controller.wait()
        os.close(terminal)
    return start_s, idle_share


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--policy", default="greedy")
    parser.add_argument("--queues", nargs="+", default=list(QUEUES), choices=list(QUEUES))
    parser.add_argument("--settle", type=float, default=5, help="seconds before idling is measured")
    parser.add_argument("--idle", type=float, default=10, help="seconds for which it is measured")
    options = parser.parse_args()

    one_s, one_share = measure(1, {}, options)
    print("| Queue | Start, s | Over one job's | Idle, of a core | Over one job's |")
    print(f"|---|---|---|---|---|\n| one job | {one_s:.1f} | | {one_share:.1%} | |")
    for name in options.queues:
        start_s, share = measure(options.jobs, QUEUES[name], options)
        print(
            f"| {options.jobs:,} {name} | {start_s:.1f} | {start_s / one_s:.1f} | {share:.1%} "
            f"| {share / one_share:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
