"""Repeats of a configuration that disagree."""

import pytest
from toys import measurements

from elastic.fit import fit
from elastic.profiles import Profile

ROWS = [(gpus, 1, batch, batch / 100 + gpus / 100) for gpus in (1, 2, 8) for batch in (8, 16, 32)]


def slower(rows, factor):
    return [(*where, factor * step_s) for *where, step_s in rows]


def test_two_clusters_in_one_table_get_a_message_and_intervals_that_hold_both(elastic, write):
    lines = [",".join(map(str, row)) for row in ROWS + slower(ROWS, 2.3)]
    result = elastic("fit", write("m.csv", "\n".join(["gpus,nodes,local_batch,step_time", *lines])))
    assert "repeats differ 2.3-fold" in result.err
    profile = Profile.load("profiles/m.json")
    p = profile.predict([2, 4], 1, 16)  # measured, and not
    assert (p.low <= [0.18, 0.2]).all()
    assert (p.high >= [2.3 * 0.18, 2.3 * 0.2]).all()
    # The median, 1.65, is 65% over one and 28% under the other.
    assert profile.validation.mean_error == pytest.approx(0.466, abs=0.03)


def test_one_point_that_disagrees_widens_only_its_own_interval():
    unsteady = slower(ROWS[:1], 0.5) + slower(ROWS[:1], 2)
    profile = fit(measurements(ROWS + slower(ROWS[1:], 1.02) + unsteady))
    p = profile.predict(1, 1, [8, 32])
    assert (p.low[0], p.high[0]) == pytest.approx((0.045, 0.18))
    assert p.high[1] / p.low[1] < 1.3
    assert "at 1 point of 9" in profile.doubts[-1]


def test_close_repeats_and_one_stray_among_many_are_no_cause_for_doubt():
    profile = fit(measurements(ROWS + slower(ROWS, 1.1) + 30 * ROWS[:1] + slower(ROWS[:1], 5)))
    assert profile.doubts == []
