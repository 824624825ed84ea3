"""The time of an audit, over that of `inspect` and of a default `compare` of the same log."""

import argparse
import sys
import tempfile
from pathlib import Path

from comparison_speed import timed_s

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import made_up_site

_PATIENCE = 2  # times the audit's time, after which `compare` is stopped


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
            quick = [("inspect", log), ("audit", log, "--no-changes")] * 3
            times_s = [timed_s(*command, folder=folder) for command in quick]
            inspect_s, counting_s = min(times_s[::2]), min(times_s[1::2])
            audit_s = timed_s("audit", log, folder=folder)
            compare_s = timed_s("compare", log, folder=folder, most_s=_PATIENCE * audit_s)
            ratio = (
                f"{audit_s / compare_s:.2f}" if audit_s / compare_s else f"under {1 / _PATIENCE}"
            )
            print(
                f"| {log.stem} | {counting_s / inspect_s:.2f}× | {ratio}× | {inspect_s:.1f} | "
                f"{audit_s:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
