import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from known_models import GRID, additive_form, error, pollux_form, sample
from toys import measurements

from elastic import InputError
from elastic.fit import fit
from elastic.profiles import Failure, Measurements, Point, Profile, ProfileStore
from elastic.profiles.parallel import ParallelConfig


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("form", [pollux_form, additive_form])
def test_known_models_are_recovered(form, sync):
    profile = fit(measurements(sample(form, sync=sync)))
    assert error(profile, form).mean() < 0.015
    assert profile.validation.mean_error < 0.05


def test_cross_validation_scores_rows_that_the_fit_did_not_see():
    profile = fit(measurements(sample(additive_form, noise=0.1)))
    assert 0.05 < profile.validation.mean_error < 0.2
    assert fit(measurements([(1, 1, 8, 0.1), (1, 1, 16, 0.2)])).validation is None


def test_intervals_cover_about_nine_runs_in_ten():
    covered = []
    for seed in range(8):
        profile = fit(measurements(sample(additive_form, count=24, noise=0.05, seed=seed)))
        runs_s = additive_form(*GRID.T)[0] * np.random.default_rng(99 + seed).lognormal(
            0, 0.05, 100
        )
        prediction = profile.predict(*GRID.T)
        covered += ((prediction.low <= runs_s) & (runs_s <= prediction.high)).tolist()
    assert 0.85 <= np.mean(covered) <= 0.97


def test_intervals_widen_beyond_the_measured_nodes():
    rows = [row for row in sample(pollux_form, count=98, noise=0.01) if row[1] <= 2]
    p = fit(measurements(rows)).predict([12, 12, 48], [2, 3, 8], 16)
    assert p.basis.tolist() == ["interpolated", "extrapolated", "extrapolated"]
    inside, near, far = np.log(p.high / p.low)
    assert 4 * inside < near < far


def test_three_points_give_a_rough_fit_that_admits_it():
    at = np.array([(1, 1, 8), (1, 1, 128), (16, 4, 32)])
    profile = fit(measurements([(*w, pollux_form(*w)[0]) for w in at.tolist()]))
    p, truth_s = profile.predict(*GRID.T), pollux_form(*GRID.T)[0]
    assert error(profile, pollux_form).mean() < 0.25
    assert ((p.low <= truth_s) & (truth_s <= p.high)).mean() > 0.85


def test_a_curve_that_is_not_monotonic_is_followed():
    def two_nodes_are_slow(gpus, nodes, batch):
        step_s, compute_s = additive_form(gpus, nodes, batch)
        return compute_s + (step_s - compute_s) * np.where(nodes == 2, 2.0, 1.0), compute_s

    profile = fit(measurements(sample(two_nodes_are_slow)))
    assert error(profile, two_nodes_are_slow).mean() < 0.03


def test_memory_is_fitted_and_a_batch_that_failed_is_out_of_range():
    points = [
        Point(gpus=1, local_batch=b, step_time=b / 100, peak_memory_bytes=10**9 + b * 10**7)
        for b in (8, 32, 128)
    ]
    failure = Failure(gpus=2, local_batch=128, kind="out_of_memory", message="")
    profile = fit(Measurements(points=points, failures=[failure]))
    assert profile.memory.peak_bytes(64) == pytest.approx(1.64e9)
    assert profile.memory.model_copy(update={"capacity_bytes": 2.005e9}).largest_batch() == 100
    assert profile.local_range == (8, 32)


def test_workers_that_slow_each_others_compute_are_not_taken_for_outliers():
    rows = [(1, 1, 2, 1.0, 0), (1, 1, 8, 3.7, 0), (2, 1, 2, 2.3, 0.4), (2, 1, 8, 6.4, 0.3)]
    profile = fit(measurements(rows))
    config = ParallelConfig([1, 1, 2, 2], 1, [2, 8, 2, 8]).flattened()
    assert profile.model.times_s(config)[0] == pytest.approx([row[3] for row in rows], rel=0.06)


def test_an_outlier_is_flagged_and_does_not_bend_the_fit():
    rows = sample(pollux_form, noise=0.01)
    *where, step_s, sync_s = rows[10]
    rows[10] = (*where, 3 * step_s, 3 * sync_s)
    profile = fit(measurements(rows))
    assert [(p.gpus, p.nodes, p.local_batch) for p in profile.points if p.outlier] == [tuple(where)]
    assert profile.step_time(*where) == pytest.approx(step_s, rel=0.05)
    assert profile.predict(*where).basis == "interpolated"


def test_repeats_count_at_their_median_and_row_order_does_not_matter():
    rows = [(1, 1, 8, 0.1), (1, 1, 8, 0.11), (1, 1, 8, 0.9), (1, 1, 16, 0.2), (2, 1, 8, 0.13)]
    profile = fit(measurements(rows))
    assert (profile.points[0].repeats, profile.step_time(1, 1, 8)) == (3, 0.11)
    assert fit(measurements(rows[::-1])) == profile


def test_each_prediction_says_what_it_rests_on():
    profile = fit(
        measurements([(g, 1, b, b / 100 + (0.02 if g > 1 else 0)) for g in (1, 4) for b in (8, 32)])
    )
    prediction = profile.predict([4, 2, 4, 8, 8], [1, 1, 1, 1, 2], [8, 16, 64, 8, 8])
    assert prediction.basis.tolist() == [
        *("measured", "interpolated", "extrapolated", "extrapolated", "assumed")
    ]
    assert prediction.step_time[0] == 0.1


@pytest.mark.parametrize("step_s", [1e-3, 0.1, 30])
def test_one_gpu_data_never_predicts_free_communication(step_s):
    profile = fit(measurements([(1, 1, 16, step_s / 2, 0), (1, 1, 32, step_s, 0)]))
    prediction = profile.predict([2, 8, 16], [1, 1, 2], 32)
    assert prediction.basis.tolist() == ["assumed"] * 3
    assert 1.03 * step_s < prediction.step_time[0] < prediction.step_time[1]
    assert prediction.step_time[1] < prediction.step_time[2] < 3 * step_s
    assert "assumed" in profile.assumptions[0]


def test_a_parameter_count_sets_the_assumed_all_reduce():
    # 1 GB over 10 GB/s, sent once between two GPUs, and one hop of 20 microseconds.
    profile = fit(measurements([(1, 1, 32, 0.5)]), parameters=250e6)
    assert profile.step_time(2, 1, 32) == pytest.approx(0.5 + 0.1 + 2e-5)


def test_the_models_size_is_kept_only_if_it_was_counted_or_given():
    rows = measurements([(1, 1, 32, 0.5)])
    counted = rows.model_copy(update={"parameters": 1000, "gradient_bytes": 2000})
    assert fit(rows).parameters is None
    assert fit(counted).parameters == 1000
    assert fit(counted, parameters=25.6e6).parameters == 25_600_000


def test_an_unmeasured_node_is_assumed_no_slower_than_the_measured_network():
    rows = [(n, n, b, b / 100 + (0.01 if n > 1 else 0)) for n in (1, 2, 4) for b in (8, 32)]
    profile = fit(measurements(rows), parameters=10e6)
    assert profile.predict(2, 1, 8).basis == "assumed"
    assert 0.08 < profile.step_time(2, 1, 8) <= 0.091


configurations = st.tuples(st.integers(1, 10**6), st.integers(1, 10**6), st.integers(1, 10**9)).map(
    lambda c: (max(c[:2]), min(c[:2]), c[2])
)


@settings(max_examples=40)
@given(
    rows=st.lists(st.tuples(configurations, st.floats(1e-7, 1e7)), min_size=1, max_size=8),
    asked=st.lists(configurations, min_size=1, max_size=20),
)
def test_any_valid_input_gives_positive_finite_ordered_times(rows, asked):
    profile = fit(measurements([(*where, step_s) for where, step_s in rows]))
    p = profile.predict(*np.array(asked).T)
    assert ((p.low > 0) & (p.low <= p.step_time) & (p.step_time <= p.high)).all()
    assert np.isfinite(p.high).all()


def test_impossible_configurations_are_refused():
    profile = ProfileStore().load("t4-bert")
    for where in [(2, 3, 8), (0, 0, 8), (1, 1, 0), (np.nan, 1, 8)]:
        with pytest.raises(InputError, match="at least 1"):
            profile.step_time(*where)


def test_a_saved_profile_predicts_exactly_the_same():
    profile = fit(measurements(sample(pollux_form, noise=0.03)))
    profile.save("toy.json")
    assert json.loads(Path("toy.json").read_text())["format_version"] == 5
    loaded = Profile.load("toy.json")
    assert loaded == profile
    assert loaded.predict(*GRID.T).high.tolist() == profile.predict(*GRID.T).high.tolist()


def test_a_profile_without_rows_is_no_less_sure_inside_its_range():
    rows = measurements(sample(pollux_form, noise=0.02))
    whole, bare = (fit(rows, coefficients_only=only).predict(8, 1, 128) for only in (False, True))
    assert bare.high / bare.low == pytest.approx(whole.high / whole.low, rel=0.1)


def test_bundled_profiles_hold_coefficients_and_credit_but_no_rows():
    store = ProfileStore()
    profiles = [store.load(name) for name in store.bundled_names()]
    assert {profile.name.split("-")[0] for profile in profiles} >= {"t4", "a100"}
    for profile in profiles:
        if profile.setup is None:
            assert "github.com" in profile.source
            assert not profile.points
            assert not any(correction.rises for correction in profile.model.corrections.values())
