"""The time of a default comparison, in replays of the same log, and the size of its report."""

import argparse
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CASES = [
    ("itp/cluster06.csv", ["--workers", "1"]),
    ("itp/cluster06.csv", []),
    ("philly-attempts.csv", []),
]


def timed_s(*arguments: object, folder: str, timeout_s: float | None = None) -> float:
    """How long one `elastic` command takes in a folder, or infinity if it is timed out."""
    command = [sys.executable, "-m", "elastic", *map(str, arguments)]
    start_s = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=folder, **quiet) as process:
        try:
            if process.wait(timeout_s):
                sys.exit(f"failed: {command}")
        except subprocess.TimeoutExpired:
            process.terminate()
            return math.inf
    return time.perf_counter() - start_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    traces = parser.parse_args().data.resolve() / "traces"
    print(
        "| Log | Workers | Replays made | Time over one `greedy` replay's | Time, s | Report, MB |"
    )
    print("|---|---|---|---|---|---|")
    for name, options in CASES:
        with tempfile.TemporaryDirectory() as folder:
            log, outputs = traces / name, ["--journal", "runs", "--report", "report.html"]
            replay_s = timed_s("replay", log, folder=folder)
            compare_s = timed_s("compare", log, *options, *outputs, folder=folder)
            runs = len(list(Path(folder, "runs").iterdir()))
            size_mb = Path(folder, "report.html").stat().st_size / 1e6
        print(
            f"| {log.stem} | {options[-1] if options else 'all'} | {runs} | "
            f"{compare_s / replay_s:.1f}× | {compare_s:.0f} | {size_mb:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
