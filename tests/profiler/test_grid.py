import pytest

from elastic.profiler import grid
from elastic.profiles.measurements import BatchLimit


@pytest.mark.parametrize("largest", [0, 1, 2, 3, 17, 1000, 50_000])
def test_the_search_brackets_the_largest_batch_in_few_trials(largest):
    limit, trials = BatchLimit(), 0
    while trial := grid.next_trial(limit):
        limit = limit.model_copy(update={"fits" if trial <= largest else "too_large": trial})
        trials += 1
    assert 15 / 16 * largest <= limit.fits <= largest < limit.too_large
    assert trials <= 21


def test_the_default_batches_run_from_the_smallest_batch_to_a_little_below_the_limit():
    assert grid.default_batches(BatchLimit(fits=800), cuda=True) == [
        *(2**n for n in range(1, 10)),
        720,
    ]
    assert grid.default_batches(BatchLimit(fits=3), cuda=True) == [2, 3]
    assert grid.default_batches(None, cuda=False) == [2, 4, 8, 16, 32, 64]
