"""The recommendation: its limits, its scores, and tasks that did not finish."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from elastic.sizing import FirstAllocation, size, usage_from_columns
from elastic.sizing.first_allocation import Histogram

THREE = """category,cores,memory,disk,cpu_time,wall_time
a,1,100,5,1,360
a,2,960,5,1,360
b,1,50,5,1,50
"""


def tasks(memory, wall_time=60, **more):
    columns = {"memory": memory, "wall_time": wall_time, **more}
    return usage_from_columns(
        **{name: [v] * len(memory) if np.isscalar(v) else v for name, v in columns.items()}
    )


def advice(memory, **options):
    return size(tasks(memory), **options).of("memory")


def clusters(*pairs, seed=0):
    """So many tasks within 2% of each size, shuffled."""
    random = np.random.default_rng(seed)
    peaks = np.concatenate([peak * random.uniform(0.98, 1, count) for peak, count in pairs])
    return random.permutation(peaks)


def test_the_json_of_three_points(elastic, write):
    rows = elastic("size", write("log.csv", THREE), "--mode", "waste", "--json").json
    assert [(row["resource"], row["category"]) for row in rows] == list(
        itertools.product(["memory", "cores", "disk"], ["(all)", "a", "b"])
    )
    pool = rows[0]
    assert (pool["first_allocation"], pool["maximum"], pool["retries"]) == (100, 960, 1)
    assert (pool["waste"], pool["usage"], pool["count"]) == (38_500, 384_100, 3)
    assert pool["speedup"] == pytest.approx(960 * 770 / (38_500 + 384_100))
    assert rows[2]["held_out"] is None


@given(
    points=st.lists(st.tuples(st.floats(0, 4000), st.floats(0, 900)), min_size=1, max_size=30),
    mode=st.sampled_from(["waste", "throughput", "fixed"]),
    steps=st.sampled_from([(1, 1), (50, 360)]),
)
def test_with_a_mode_it_is_the_library(points, mode, steps):
    peaks, times_s = zip(*points, strict=True)
    library = FirstAllocation("memory", *steps)
    library.add_data_points(peaks, times_s)
    options = {"mode": mode, "resolution": steps[0], "time_resolution_s": steps[1]}
    ours, first = (
        size(tasks(peaks, times_s), **options).of("memory"),
        library.first_allocation(mode),
    )
    assert (ours.first_allocation, ours.maximum) == (first, library.maximum_seen)
    assert ours.in_sample.recommended.retries == library.retries(first)
    assert ours.in_sample.recommended.waste == pytest.approx(library.waste(first), abs=1e-6)


def test_held_out_scores_by_hand():
    # Each task is held out alone. Without the large one, the maximum is 100, then 200, then 400.
    scores = advice([100, 100, 100, 100, 300], mode="waste").held_out
    assert scores.recommended.waste == 60 * (100 + 200 + 400 - 300)
    assert scores.recommended.retries == 1
    assert scores.always_maximum.waste == 60 * (4 * 200 + 400)


@pytest.mark.parametrize("seed", range(3))
def test_held_out_scores_foretell_new_tasks(seed):
    random = np.random.default_rng(seed)
    past, new = random.exponential(1000, 2000), random.exponential(1000, 50_000)
    found = advice(past)
    sizes = np.array([*found.tries, *found.fallbacks])
    held = np.cumsum(sizes)[np.searchsorted(sizes, new)].sum()
    score = found.held_out.recommended
    assert score.waste_pct == pytest.approx(100 * (1 - new.sum() / held), abs=3)
    assert score.retry_rate == pytest.approx((new > sizes[0]).mean(), abs=0.03)


def test_the_default_beats_the_exact_formula_on_new_tasks_of_a_small_history():
    random, held = np.random.default_rng(0), {None: 0, "waste": 0}
    new = random.normal(2000, 40, 2000)
    for _ in range(20):
        past = random.normal(2000, 40, 12)
        for mode in held:
            found = advice(past, mode=mode)
            sizes = np.array([*found.tries, *found.fallbacks])
            held[mode] += np.cumsum(sizes)[np.searchsorted(sizes, new)].sum() - new.sum()
    assert held[None] < 0.6 * held["waste"]


def test_requests_are_scored_where_the_log_has_them():
    usage = tasks([100, 300, 500], [10, 20, 30], requested_memory=[1000, 1000, None])
    requested = size(usage).of("memory").held_out.requested
    assert (requested.count, requested.waste) == (2, 900 * 10 + 700 * 20)


def test_headroom_and_resolution():
    assert advice([100] * 30, headroom=0.1).tries == (110,)
    assert advice([100] * 30, headroom=0.1, resolution=64).tries == (128,)
    assert advice([100] * 3).first_allocation > advice([100] * 300).first_allocation > 100


def test_a_step_or_margin_in_mb_leaves_cores_alone():
    found = size(tasks([100] * 12, cores=2), resolution=256, headroom=0.1)
    assert (found.of("memory").tries, found.of("cores").tries) == ((256,), (2,))


def test_one_busy_thread_gets_one_core():
    assert size(tasks([1] * 12, cores=1.03)).of("cores").tries == (1,)


def test_a_dearer_retry_raises_the_first_try():
    peaks = [100] * 80 + [300] * 20
    assert advice(peaks, mode="waste").tries == (100, 300)
    assert advice(peaks, mode="waste", maximum=4000).tries == (300, 4000)


def test_a_node_is_the_last_resort_and_not_the_first_retry():
    peaks = clusters((1000, 450), (4000, 50))
    found = advice(peaks, maximum=500_000)
    assert found.first_allocation < 1100
    assert 4000 <= found.tries[1] < 8000
    assert (found.maximum, found.tries[-1], found.fallbacks) == (500_000, 500_000, ())
    assert len(advice(peaks, maximum=500_000, ladder=False).tries) == 2


def test_tasks_larger_than_the_node_are_named():
    found = size(tasks([100, 5000], category=["a", "b"]), maximum=4000)
    assert (found.of("memory", "b").tries, found.of("memory").too_large) == ((4000,), 1)
    assert found.of("memory", "b").in_sample.recommended.waste_pct == 100
    assert any("1 task of b, memory is over the largest size" in w for w in found.warnings)


def test_only_allowed_sizes_are_asked_for():
    found = advice(clusters((9000, 90), (30_000, 10)), sizes=[81_000, 9728, 19_968, 40_192])
    assert (found.tries, found.fallbacks) == ((9728, 40_192), (81_000,))


@given(
    peaks=st.lists(st.floats(0, 1e5), min_size=1, max_size=40),
    node=st.none() | st.floats(10, 2e5),
    sizes=st.none() | st.lists(st.floats(1, 2e5), max_size=4).map(lambda some: [10, *some]),
    rate=st.none() | st.floats(0, 1),
    mode=st.sampled_from([None, "waste"]),
)
def test_every_limit_holds_together(peaks, node, sizes, rate, mode):
    found = advice(peaks, maximum=node, sizes=sizes, max_retry_rate=rate, mode=mode, ladder=True)
    every = [*found.tries, *found.fallbacks]
    assert every == sorted(set(every))
    assert 0 < every[0] <= every[-1] <= (node or np.inf)
    assert not sizes or set(every) <= set(sizes)
    assert found.maximum >= max(peaks) or found.too_large
    assert rate is None or found.in_sample.recommended.retry_rate <= rate or found.too_large
    assert found.in_sample.recommended.waste >= -1e-6


def test_a_cap_on_retries_holds_on_new_tasks():
    random = np.random.default_rng(0)
    firsts = [
        advice(random.exponential(1000, 60), max_retry_rate=0.1, headroom=0).first_allocation
        for _ in range(40)
    ]
    assert np.exp(-np.array(firsts) / 1000).mean() <= 0.1
    assert advice(random.exponential(1000, 600)).held_out.recommended.retry_rate > 0.1


def test_a_ladder_is_offered_only_where_it_holds_up():
    mixed = clusters((1000, 700), (5000, 250), (40_000, 50))
    offered, used = advice(mixed), advice(mixed, ladder=True)
    assert len(offered.tries) == 2
    assert used.tries == offered.ladder.tries == pytest.approx((1000, 5000, 40_000), rel=0.03)
    assert used.held_out.recommended.waste < 0.7 * offered.held_out.recommended.waste
    for seed in range(5):
        assert (
            advice(np.random.default_rng(seed).normal(2000, 100, 200), ladder=True).ladder is None
        )


@given(st.lists(st.tuples(st.integers(1, 200), st.integers(1, 50)), min_size=1, max_size=9))
def test_a_ladder_equals_brute_force(points):
    peaks, times_s = np.array(points, float).T

    def held(sizes):
        return np.cumsum(sizes)[np.searchsorted(sizes, peaks)] @ times_s

    *lower, top = sorted(set(peaks))
    every = [(*some, top) for count in range(4) for some in itertools.combinations(lower, count)]
    assert held(Histogram.of(peaks, times_s).best_ladder(top, 0, 4)) == min(map(held, every))


@pytest.mark.parametrize("mode", [None, "waste", "throughput"])
@pytest.mark.parametrize("seen", [None, 5])
def test_a_killed_task_is_never_a_small_one(mode, seen):
    usage = tasks(
        [100] * 5 + [seen] * 15,
        [60] * 5 + [1] * 15,
        state=["COMPLETED"] * 5 + ["OUT_OF_MEMORY"] * 15,
        requested_memory=1000,
    )
    found = size(usage, mode=mode)
    pool = found.of("memory")
    assert (pool.killed, pool.assumed_peaks, pool.largest_peak) == (15, 15, 100)
    assert pool.maximum >= 2000
    assert pool.in_sample.recommended.usage == 60 * (5 * 100 + 15 * 2000)
    assert any("15 tasks killed for memory" in text for text in found.assumptions)


def test_a_kill_with_no_known_limit_is_above_all_that_finished():
    usage = tasks([100, 300, None], exit_code=[0, 0, 137])
    assert size(usage, mode="waste").of("memory").maximum == 600


def test_a_category_with_only_kills_is_above_all_that_finished_elsewhere():
    usage = tasks([1000, 12], category=["a", "b"], state=["COMPLETED", "OOMKilled"])
    assert size(usage, mode="waste").of("memory", "b").tries == (2000,)


@pytest.mark.parametrize(
    ("told", "kills"),
    [
        ({"state": "Failed", "reason": "OOMKilled"}, [1, 0]),
        ({"state": "MemoryError"}, [1, 0]),
        ({"killed": "yes"}, [1, 0]),
        ({"state": "CUDA out of memory"}, [0, 1]),
        ({"state": "ROOM_OK"}, [0, 0]),
        ({"state": "CANCELLED", "exit_code": 137}, [0, 0]),
    ],
)
def test_what_counts_as_a_kill(told, kills):
    found = size(tasks([100], gpu_memory=900, **told))
    assert [found.of(resource).killed for resource in ("memory", "gpu_memory")] == kills


def test_the_order_of_rows_does_not_change_the_scores():
    peaks = clusters((1000, 40), (3000, 7))
    assert (
        advice(peaks).held_out.recommended.retries
        == advice(peaks[::-1]).held_out.recommended.retries
    )


def test_a_task_cut_short_can_only_raise_the_advice():
    usage = tasks([100, 100, 100, 2, 400], state=["done"] * 3 + ["FAILED", "CANCELLED by 7"])
    pool = size(usage, mode="waste").of("memory")
    assert (pool.count, pool.first_allocation, pool.maximum) == (4, 100, 400)


def test_drift_is_told_from_noise_and_last_mends_it():
    random = np.random.default_rng(0)
    assert not any(advice(random.lognormal(7, 0.6, 300)).drift for _ in range(20))
    grown = tasks(np.r_[random.normal(1000, 50, 200), random.normal(1500, 50, 100)])
    found = size(grown)
    assert found.of("memory").drift.change == pytest.approx(0.5, abs=0.03)
    assert any("--last" in warning for warning in found.warnings)
    recent = size(grown, last=100).of("memory")
    assert (recent.count, recent.drift) == (100, None)
    assert recent.first_allocation > 1500


def test_a_few_tasks_get_a_warning_and_no_gamble():
    found = size(tasks([10, 10, 10, 900] + [50] * 20, category=["rare"] * 4 + ["usual"] * 20))
    rare, usual = found.of("memory", "rare"), found.of("memory", "usual")
    assert (rare.too_few_tasks, usual.too_few_tasks) == (True, False)
    assert rare.first_allocation > 900
    assert [w for w in found.warnings if "Too few" in w and "rare" in w and "usual" not in w]


def test_tasks_that_take_no_time(elastic, write):
    log = write("log.csv", "memory,wall_time\n" + "0,0\n" * 30 + "7,0\n")
    (pool,) = elastic("size", log, "--json").json
    assert (pool["count"], pool["waste"], pool["speedup"]) == (31, 0, None)
    assert elastic("size", log, "--report", "page.html").status == 0


def test_options_take_units_and_resources(elastic, write):
    options = ["--max", "4G,cores=16", "--resolution", "disk=1G", "--headroom", "memory=25%"]
    rows = elastic("size", write("log.csv", THREE), "--mode", "fixed", *options, "--json").json
    pools = {row["resource"]: row for row in rows if row["category"] == "(all)"}
    assert [pool["maximum"] for pool in pools.values()] == [4096, 16, 1024]
    assert [pool["headroom"] for pool in pools.values()] == [0.25, 0, 0]


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ("--resource ram", "ram is not a resource"),
        ("--resource gpu-memory", "Add a column gpu_memory"),
        ("--resolution 0", "above zero"),
        ("--resolution nan", "above zero"),
        ("--max lots", "is not a size"),
        ("--max cores=4G", "cores have no unit"),
        ("--max gpu_memory=4G", "only memory, cores, disk"),
        ("--headroom 10", "Write it with a %"),
        ("--headroom=-5%", "--headroom must be"),
        ("--max-retry-rate 150%", "from 0 to 100%"),
        ("--max-retry-rate 1", "Write it with a %"),
        ("--sizes 1g.10gb", "holds less than its name"),
        ("--sizes 1g.10gb:9G", "is given for gpu_memory"),
        ("--sizes memory=a100:9G", "only gpu_memory has types"),
        ("--sizes 8G --max 4G", "none is within --max"),
        ("--time-resolution 360", "Give --mode"),
        ("--ladder --mode throughput", "Drop one"),
        ("--last 0", "at least 1"),
        ("--emit slurm --json", "--out"),
        ("--out x", "Add --emit"),
        ("--emit slurm --out log.csv", "would overwrite"),
        ("--category-pattern (", "not a regular expression"),
        ("--category-pattern z", "matches nothing"),
    ],
)
def test_bad_options(elastic, write, options, phrase):
    assert elastic("size", write("log.csv", THREE), *options.split()).refused(phrase)


def test_names_stay_text_in_the_terminal(elastic, write):
    log = write("log.csv", "category,memory,wall_time\n[red]a\x1b[2J,5,1\n(all),6,1\n,7,1\n")
    shown = elastic("size", log)
    assert "[red]a\\x1b[2J" in shown.out
    assert "\x1b" not in shown.out + shown.err
    rows = elastic("size", log, "--json").json
    assert [(row["category"], row["count"]) for row in rows][:3] == [
        ("(all)", 3),
        ('"(all)"', 1),
        ("(unnamed)", 1),
    ]
