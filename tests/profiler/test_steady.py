import itertools

import numpy as np
import pytest
from loaders import Loaders

from elastic.profiler.timing import length_grouping, steady


def collect(draw, least_s=1.0, most_s=20.0, **options):
    times_s = []
    while count := steady.next_round(times_s, least_s, most_s, **options):
        times_s += [draw() for _ in range(count)]
    return times_s


def test_fast_steps_are_timed_for_the_least_duration():
    assert 1.0 <= sum(collect(lambda: 0.01)) < 1.6


def test_noisy_steps_are_timed_for_longer_and_give_a_good_mean():
    random = np.random.default_rng(0)
    times_s = collect(lambda: 0.1 * random.lognormal(0, 0.1))
    found = steady.sustained(times_s)
    assert 50 < len(times_s) <= 200
    assert found.step_s == pytest.approx(0.1, rel=0.03)
    assert "noisy" in steady.warnings_for(found, times_s)[0]


def test_slow_steps_stop_at_the_allowance_but_number_at_least_three():
    assert len(collect(lambda: 30.0)) == 3
    assert not steady.sustained([30.0] * 3).is_steady


def test_a_drift_is_not_steady_though_its_spread_is_small():
    drifting = np.linspace(1, 1.08, 100)
    found = steady.sustained(drifting)
    assert (found.is_steady, steady.warnings_for(found, drifting)) == (False, [])


@pytest.mark.parametrize(
    ("times_s", "step_s", "pause_s"),
    [
        # Whole cycles count, wherever the series begins and ends.
        ([1, 1, 1, 1, 1, 9, 1, 1, 1, 9, 1, 1, 1, 9, 1], 3, 0),
        ([9, 1, 1, 1, 9, 1, 1, 1, 9], 3, 0),
        # So the steps that prefetching made quick do not.
        ([1] * 20 + [3] * 30, 3, 0),
        ([1] * 10 + [50] + [1] * 10, 1, 49),
        # Nor do those that the pause made quick.
        ([9, 1, 1, 1, 9, 1, 50, 1, 1, 1, 1, 1, 1, 1, 9, 1, 1, 1, 9], 3, 47),
        # A spell of noise is no cycle.
        ([1] * 40 + [2, 2] + [1] * 58, 1.02, 0),
        ([2] * 30 + [1] * 70, 1.3, 0),
    ],
)
def test_means_worked_by_hand(times_s, step_s, pause_s):
    found = steady.sustained(times_s)
    assert (found.step_s, found.pause_s) == pytest.approx((step_s, pause_s))


def test_small_stalls_within_epochs_are_not_taken_for_unevenness():
    found = steady.sustained([9, 1, 1, 1, 4, 1, 1, 1, 4, 1] * 6)
    assert (found.step_s, found.is_steady) == (pytest.approx(2.4), True)


@pytest.mark.parametrize("count", [1, 2, 8, 32])
def test_throughput_is_within_a_tenth_of_a_long_runs(count):
    random = np.random.default_rng(count)
    for batch_s, need, pause_s in itertools.product([0.2, 1], [0.5, 1.05, 1.3, 3, 20], [0, 0.5, 4]):
        loaders, compute_s = Loaders(count, batch_s), batch_s / count / need
        steps_s = compute_s * random.lognormal(0, 0.02, 1000)
        steps_s[random.integers(20)] += pause_s
        loaders.train(compute_s)
        times_s = map(loaders.train, steps_s)
        found = steady.sustained(collect(times_s.__next__, 3 * batch_s, 10, has_stalls=True))
        assert found.step_s == pytest.approx(max(compute_s, batch_s / count), rel=0.1)


def test_a_pause_is_waited_out_or_else_told():
    def with_a_pause(most_s):
        times_s = itertools.chain([0.1, 0.1, 2.1], itertools.repeat(0.1))
        return steady.sustained(collect(times_s.__next__, 1, most_s))

    assert steady.warnings_for(with_a_pause(100)) == []
    assert steady.warnings_for(with_a_pause(8)) == [
        "one pause of 2 s was left out. If such pauses recur, steps take up to 25% longer."
    ]


def test_jitter_in_a_sliver_of_the_step_is_not_called_noise():
    busy_s = np.tile([0.002, 0.004], 20)
    assert steady.warnings_for(steady.sustained(busy_s + 0.067), busy_s) == []
    assert "50% of a step" in steady.warnings_for(steady.sustained(busy_s + 0.001), busy_s)[0]


def test_shuffled_lengths_cost_few_more_steps_and_are_not_taken_for_sorted():
    random, counts = np.random.default_rng(0), []
    for _ in range(100):
        times_s, lengths = [], []
        while steady.next_round(times_s, 1, 20, lengths=lengths):
            times_s.append(10.0)
            lengths.append(random.uniform(20, 180))
        counts.append(len(times_s))
        assert not length_grouping.is_sorted(lengths)
    assert np.mean(counts) < 7
