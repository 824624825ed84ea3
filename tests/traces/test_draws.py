"""What is drawn for a job does not depend on the other rows, or on where its own stands."""

import numpy as np
import pytest

from elastic.traces import trace_from_columns
from elastic.traces.assignment import uniform_per_job


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows[::-1],
        lambda rows: ["2025-01-01 00:00:00,600,0", *rows],
        lambda rows: ["2025-01-01 00:00:00,600,4096", *rows],
    ],
    ids=["reversed", "a row with no GPU", "a row too large"],
)
def test_a_replay_is_the_same(elastic, write, change):
    random = np.random.default_rng(0)
    rows = [
        f"2025-01-02 {at // 60:02}:{at % 60:02}:00,{random.choice([600, 900, 5000])},{gpus}"
        for at, gpus in enumerate(random.choice([1, 2, 8], 200))
    ]

    def replayed(rows):
        log = write("log.csv", "\n".join(["submit_time,duration,gpus", *rows]))
        found = elastic("replay", log, "--gpus", 64, "--elastic-share", 0.5, "--json").json
        return found["jobs_by_profile"], found["restarts"], round(found["avg_jct_s"], 3)

    assert replayed(change(rows)) == replayed(rows)


def test_twins_and_seeds_get_even_and_unrelated_draws():
    twins = trace_from_columns(submit_time=[0] * 4000, duration=[60] * 4000, gpus=[1] * 4000)
    draws = [
        uniform_per_job(twins, *key) for key in ((0, "profile"), (1, "profile"), (0, "elastic"))
    ]
    for each in draws:
        assert np.histogram(each, 4, (0, 1))[0] == pytest.approx([1000] * 4, rel=0.1)
    assert np.corrcoef(draws) == pytest.approx(np.eye(3), abs=0.05)
