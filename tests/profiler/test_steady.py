import numpy as np
import pytest

from elastic.profiler import ladder, steady
from elastic.profiles.measurements import BatchLimit


def collect(draw, least_s=1.0, most_s=20.0):
    times_s = []
    while count := steady.next_round(times_s, least_s, most_s):
        times_s += [draw() for _ in range(count)]
    return times_s


def test_fast_steps_are_timed_for_the_least_duration():
    assert 1.0 <= sum(collect(lambda: 0.01)) < 1.5


def test_noisy_steps_are_timed_for_longer_and_give_a_good_median():
    random = np.random.default_rng(0)
    times_s = collect(lambda: 0.1 * random.lognormal(0, 0.1))
    assert 50 < len(times_s) < 200
    assert np.median(times_s) == pytest.approx(0.1, rel=0.03)
    assert "noisy" in steady.warnings_for(times_s)[0]


def test_slow_steps_stop_at_the_allowance_but_number_at_least_three():
    assert len(collect(lambda: 30.0)) == 3
    assert not steady.is_steady([30.0] * 3)


def test_a_drift_is_not_steady_though_its_spread_is_small():
    drifting = np.linspace(1, 1.08, 100).tolist()
    assert not steady.is_steady(drifting)
    assert steady.warnings_for(drifting) == []


@pytest.mark.parametrize("largest", [0, 1, 2, 3, 17, 1000, 50_000])
def test_the_search_brackets_the_largest_batch_in_few_trials(largest):
    limit, trials = BatchLimit(), 0
    while trial := ladder.next_trial(limit):
        limit = limit.model_copy(update={"fits" if trial <= largest else "too_large": trial})
        trials += 1
    assert 15 / 16 * largest <= limit.fits <= largest < limit.too_large
    assert trials <= 21


def test_the_ladder_ends_a_little_below_the_limit():
    assert ladder.batch_ladder(BatchLimit(fits=800), cuda=True) == [32, 64, 128, 256, 512, 720]
    assert ladder.batch_ladder(BatchLimit(fits=3), cuda=True) == [2, 3]
    assert ladder.batch_ladder(None, cuda=False) == [2, 4, 8, 16, 32, 64]
