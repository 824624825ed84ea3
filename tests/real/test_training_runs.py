"""`elastic estimate` on public runs. benchmarks/estimate_accuracy.py scores them in folds."""

import pandas as pd
import pytest
from public_files import files, name_of

pytestmark = pytest.mark.real


@pytest.mark.parametrize("path", files("llm/*.csv"), ids=name_of)
def test_runs_are_estimated_near_what_they_measured(path, elastic):
    found, ran = pd.DataFrame(elastic("estimate", "--runs", path, "--json").json), pd.read_csv(path)
    assert (found.step_time / ran.step_time - 1).abs().median() < 0.1
    assert (found.fits == (ran.status == "ok")).mean() > 0.88
    if "peak_memory_bytes" in ran:
        assert (found.peak_memory_bytes / ran.peak_memory_bytes - 1).abs().mean() < 0.15
