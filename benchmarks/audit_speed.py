"""The time of an audit, over that of `inspect` and of a default `compare` of the same log."""

import argparse
import math
import sys
import tempfile
from pathlib import Path

from comparison_speed import timed_s

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import made_up_site

_TIMEOUT_RATIO = 2  # `compare` is stopped after so many times the audit's time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    philly = parser.parse_args().data.resolve() / "traces" / "philly-attempts.csv"
    print(
        "| Log | `--no-changes` over `inspect` | All over `compare` | `inspect`, s | `audit`, s |"
    )
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        (site := Path(folder, "made-up.txt")).write_text(made_up_site.export(150_000, scale=3))
        for log in (site, philly):
            inspect_s = counting_s = math.inf
            for _ in range(3):
                inspect_s = min(inspect_s, timed_s("inspect", log, folder=folder))
                counting_s = min(counting_s, timed_s("audit", log, "--no-changes", folder=folder))
            audit_s = timed_s("audit", log, folder=folder)
            compare_s = timed_s("compare", log, folder=folder, timeout_s=_TIMEOUT_RATIO * audit_s)
            ratio = f"{audit_s / compare_s:.2f}"
            if compare_s == math.inf:
                ratio = f"under {1 / _TIMEOUT_RATIO}"
            print(
                f"| {log.stem} | {counting_s / inspect_s:.2f}× | {ratio}× | {inspect_s:.1f} | "
                f"{audit_s:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
