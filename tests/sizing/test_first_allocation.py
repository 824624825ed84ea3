"""The library against cases worked by hand, and against brute force in exact arithmetic."""

import math
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elastic.sizing import FirstAllocation

THREE = [(100, 360), (960, 360), (50, 50)]


def filled(points, **resolutions):
    allocation = FirstAllocation("memory", **resolutions)
    for value, time in points:
        allocation.add_data_point(value=value, time=time)
    return allocation


def test_three_points_by_hand():
    three = filled(THREE)
    assert (three.name, three.count, three.maximum_seen) == ("memory", 3, 960)
    assert three.first_allocation() == three.first_allocation(mode="waste") == 100
    assert three.first_allocation("fixed") == 960
    assert three.usage() == 100 * 360 + 960 * 360 + 50 * 50
    assert three.waste(100) == 100 * 360 + 50 * 50
    assert three.wastepercentage(100) == pytest.approx(100 * 38_500 / (38_500 + 384_100))
    assert [three.retries(a) for a in (49, 50, 100, 960)] == [3, 2, 1, 0]
    assert three.throughput(100) == pytest.approx((2 * 9.6 + 1) / (770 + 360))


def test_choosing_rounds_and_scoring_does_not():
    rounded = filled(THREE, value_resolution=250, time_resolution=1000)
    assert (rounded.first_allocation("waste"), rounded.maximum_seen) == (250, 1000)
    assert rounded.waste(250) == 150 * 360 + (250 + 40) * 360 + 200 * 50


def test_ties_go_to_the_larger():
    assert filled([(1, 1), (2, 1)]).first_allocation("waste") == 2  # each holds 4


@given(
    points=st.lists(st.tuples(st.integers(1, 3000), st.integers(0, 900)), min_size=1, max_size=25),
    scale=st.sampled_from(["0.1", "1", "10"]),
    step=st.sampled_from(["0.1", "0.25", "1", "7", "50"]),
    time_step=st.sampled_from([1, 360]),
)
def test_it_equals_brute_force(points, scale, step, time_step):
    exact, step = [(value * Fraction(scale), time) for value, time in points], Fraction(step)
    rounded = [(math.ceil(v / step) * step, math.ceil(t / time_step) * time_step) for v, t in exact]
    top = max(value for value, _ in rounded)

    def waste(a, tasks=rounded):
        return sum((a - v if v <= a else a + top - v) * t for v, t in tasks)

    def throughput(a):
        done = sum(top / a if v <= a else 1 for v, _ in rounded)
        time = sum(t if v <= a else 2 * t for v, t in rounded)
        return done / time if time else math.inf

    sizes = sorted({value for value, _ in rounded}, reverse=True)
    ours = filled(
        [(float(v), t) for v, t in exact], value_resolution=float(step), time_resolution=time_step
    )
    best = min(sizes, key=waste)
    assert ours.maximum_seen == float(top)
    assert ours.first_allocation("waste") == float(best)
    assert ours.first_allocation("throughput") == float(max(sizes, key=throughput))
    assert ours.waste(float(best)) == pytest.approx(float(waste(best, exact)), abs=1e-6)
    assert ours.retries(float(best)) == sum(v > best for v, _ in exact)


def test_many_points_at_once_and_more_after_asking():
    allocation = FirstAllocation("disk")
    assert allocation.add_data_points([100, 960], [360, 360]) == 2
    assert allocation.first_allocation("waste") == 100
    assert allocation.add_data_point(960, 1e6) == 3
    assert allocation.first_allocation("waste") == 960


def test_zero_durations_count():
    instant = filled([(10, 0), (40, 0)])
    assert (instant.count, instant.retries(10), instant.first_allocation()) == (2, 1, 40)
    assert (instant.waste(10), instant.wastepercentage(10)) == (0, 0)
    assert instant.throughput(10) == math.inf


def test_a_zero_peak_is_given_one_step():
    idle = filled([(0, 5), (0, 5)], value_resolution=50)
    assert (idle.first_allocation(), idle.maximum_seen, idle.wastepercentage(50)) == (50, 50, 100)


def test_no_data():
    empty = FirstAllocation("cores")
    assert (empty.count, empty.maximum_seen, empty.usage()) == (0, None, 0)
    assert (empty.waste(1), empty.wastepercentage(1), empty.retries(1)) == (0, 0, 0)
    for ask in (empty.first_allocation, lambda: empty.throughput(1)):
        with pytest.raises(ValueError, match="cores has no data"):
            ask()


@pytest.mark.parametrize("bad", [-1, math.nan, math.inf, None])
def test_bad_numbers_are_refused_and_leave_no_trace(bad):
    three = filled(THREE)
    for call in (
        lambda: three.add_data_point(bad, 1),
        lambda: three.add_data_point(1, bad),
        lambda: three.add_data_points([1, 1], [1, bad]),
        lambda: three.waste(bad),
        lambda: FirstAllocation("x", value_resolution=bad),
    ):
        with pytest.raises(ValueError, match="must be a finite number"):
            call()
    assert (three.count, three.waste(100)) == (3, 38_500)


def test_an_unknown_mode():
    with pytest.raises(ValueError, match="Choose from fixed, throughput, waste"):
        filled(THREE).first_allocation("best")
