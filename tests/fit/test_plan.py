import numpy as np
from known_models import GRID, additive_form, error, pollux_form, sample
from toys import measurements

from elastic.fit import fit, plan
from elastic.fit.planning import PointPlanner
from elastic.profiles.parallel import ParallelConfig


def measure(form, picks, random):
    return [(*pick, form(*pick)[0] * random.lognormal(0, 0.02)) for pick in picks]


def test_planned_points_give_a_better_fit_than_random_ones():
    planned, drawn = [], []
    for seed in range(6):
        form, random = (additive_form, pollux_form)[seed % 2], np.random.default_rng(seed)
        rows = measure(form, plan(GRID, 6), random)
        rows += measure(form, plan(GRID, 6, measurements(rows).points), random)
        planned.append(error(fit(measurements(rows)), form).mean())
        rows = sample(form, count=12, noise=0.02, seed=seed, sync=False)
        drawn.append(error(fit(measurements(rows)), form).mean())
    assert np.mean(planned) < 0.95 * np.mean(drawn)


def test_a_plan_starts_with_the_ends_of_the_batch_range_and_then_spreads():
    picks = plan(GRID, 12)
    assert picks[:2] == [(1, 1, 128), (1, 1, 8)]
    assert len(set(picks)) == 12
    assert {(p.gpus > 1) + (p.nodes > 1) for p in picks} == {0, 1, 2}
    assert plan(GRID[::-1], 12) == picks


def test_a_plan_goes_where_nothing_was_measured():
    have = measurements([row for row in sample(pollux_form, count=98) if row[1] == 1]).points
    assert all(pick.nodes > 1 for pick in plan(GRID, 4, have))


def test_doubt_falls_below_the_profilers_bar_as_points_come_in():
    grid, middle = (
        [ParallelConfig(1, 1, 2**power) for power in range(1, 8)],
        ParallelConfig(1, 1, 16),
    )
    rows = [(1, 1, b, 0.01 + b / 100) for b in (2, 128, 8, 32, 4, 64)]
    few, many = (
        PointPlanner(grid, measurements(rows[:n]).points).log_sigma(middle) for n in (2, 6)
    )
    assert many < 0.03 < few


def test_the_command_never_repeats_a_measured_point(elastic, write):
    candidates = write("c.csv", "gpus,nodes,local_batch\n1,1,8\n2,1,8\n2,1,8\n4,2,8\n")
    have = write("h.csv", "gpus,nodes,local_batch,step_time\n1,1,8,0.1\n4,2,8,0.3\n")
    result = elastic("plan", "--candidates", candidates, "--have", have, "--count", 3, "--json")
    assert result.json == [{"gpus": 2, "nodes": 1, "local_batch": 8}]
    assert "Only 1" in result.err
    assert elastic("plan", "--candidates", candidates, "--count", 0).refused("--count")
