"""Run tables and model configurations for the estimator's tests."""

import csv
from pathlib import Path

from elastic.estimate import estimate_runs

LLAMA_8B = Path(__file__).parents[2] / "examples" / "llama-8b"
SMALL = {"gpu": "a100-80gb", "layers": 24, "hidden": 2048, "heads": 16, "ffn": 8192}
SMALL |= {"vocab": 50000, "seq_len": 2048}


def run_table(*changes, name="runs.csv", base=SMALL):
    """A table with a row for each set of changes to a small GPT."""
    rows = [base | change for change in changes]
    with Path(name).open("w", newline="") as stream:
        writer = csv.DictWriter(stream, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows(rows)
    return name


def estimates_of(*changes, **options):
    return estimate_runs(run_table(*changes), **options).estimates
