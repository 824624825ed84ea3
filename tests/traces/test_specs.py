"""Workloads from parameters, and fitted to logs."""

from pathlib import Path

import numpy as np
import pytest

from elastic import InputError
from elastic.traces import Spec, calibrate, read_trace, trace_from_columns, write_trace
from elastic.traces.arrivals import burstiness_of


def drawn(**changes):
    return Spec().changed({"hours": 480} | changes).sample(np.random.default_rng(0))


@pytest.mark.parametrize(
    ("pattern", "least_cv", "most_cv"),
    [("periodic", 0, 0.02), ("poisson", 0.11, 0.15), ("bursty", 0.17, 0.3), ("daily", 0.35, 0.41)],
)
def test_every_pattern_has_the_rate_and_its_own_burstiness(pattern, least_cv, most_cv):
    found = burstiness_of(drawn(arrivals={"pattern": pattern}).submit_s)
    assert found.jobs_per_hour == pytest.approx(60, rel=0.04)
    assert least_cv <= found.hourly_cv <= most_cv


@pytest.mark.parametrize(
    ("text", "quartiles"),
    [
        ("7", [7, 7]),
        ("uniform:low=100,high=200", [125, 175]),
        ("lognormal:median=100,sigma=1", [50.94, 196.3]),
        ("pareto:min=30,alpha=1", [40, 120]),
        ("choice:values=9/1/5,weights=3/3/4", [1, 9]),
    ],
)
def test_distributions(text, quartiles):
    assert np.percentile(drawn(duration=text).duration_s, [25, 75]) == pytest.approx(
        quartiles, rel=0.002
    )


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("hours = ", "not TOML"),
        ("hour = 3", "hour: no such key"),
        ("[arrivals]\npeak = 0", "arrivals.peak"),
        ('size = "zipf:a=2"', "size"),
        ('arrivals = {pattern = "gaps"}', "needs their distribution"),
        ("hours = 1e9", "over the limit"),
    ],
)
def test_a_bad_file_is_refused_with_its_key(write, toml, message):
    with pytest.raises(InputError, match=message):
        Spec.load(write("w.toml", toml)).trace()


@pytest.fixture(scope="module")
def busy_weekdays():
    """Sweeps of jobs, submitted by day; larger jobs run longer."""
    random = np.random.default_rng(1)
    starts_s = random.uniform(0, 30 * 86_400, 3000)
    starts_s = starts_s[(starts_s % 86_400 < 30_000) & (starts_s // 86_400 % 7 < 5)]
    submit_s = np.repeat(starts_s, random.geometric(0.2, len(starts_s)))
    gpus = random.choice([1, 2, 8], len(submit_s), p=[0.6, 0.1, 0.3])
    return trace_from_columns(
        submit_time=(submit_s + random.exponential(3, len(gpus))).round(),
        gpus=gpus,
        duration=(gpus * random.lognormal(6, 1.5, len(gpus))).round(),
    )


def test_a_fit_holds_on_unseen_jobs_where_poisson_does_not(busy_weekdays):
    found = calibrate(busy_weekdays)
    score, poisson = found.scores["random half"], found.scores["Poisson"]
    assert set(score.distances) == {"gaps", "sizes", "durations"}
    assert all(distance.ks < 0.06 for distance in score.distances.values())
    assert 0.7 < score.burstiness / score.real_burstiness < 1.4
    assert poisson.distances["gaps"].ks > 0.4
    assert poisson.burstiness < score.real_burstiness / 2
    assert found.spec.correlation > 0.3


def test_the_saved_parameters_give_the_same_trace(elastic, busy_weekdays):
    with Path("log.csv").open("w") as stream:
        write_trace(busy_weekdays, stream)
    like = elastic("generate", "--like", "log.csv", "--hours", 48, "--spec-out", "w.toml")
    assert "random half" in like.err
    assert (
        like.out
        == elastic("generate", "--spec", "w.toml").out
        != elastic("generate", "--spec", "w.toml", "--seed", 1).out
    )
    assert elastic("generate", "--like", "log.csv", "--json").json["scores"]["later half"][
        "distances"
    ]
    assert elastic("generate", "--spec", "w.toml", "--gpus", 8).refused("Choose one")


@pytest.mark.parametrize("title", ["", "Facebook, 2009\n\n", "Facebook, 2009\t\t\t\t\t\n"])
def test_swim_has_bytes_and_no_durations(write, title):
    rows = (f"job{n}\t{10 * n}\t10\t{n * 10**8}\t{n}\t5\n" for n in range(100))
    trace = read_trace(write("log", title + "".join(rows)))
    assert (trace.gpus[25], trace.duration[25], trace.shuffle_bytes[25]) == (3, 48.333, 25)
    found = calibrate(trace)
    assert (found.spec.size_unit, set(found.scores["Poisson"].distances)) == (
        "bytes",
        {"gaps", "sizes"},
    )


@pytest.mark.parametrize(
    "header",
    ["", "task_create_time, task_end_time, job_id, task_id,number_of_instances, status,c,m\n"],
)
def test_alibaba_2017_keeps_terminated_tasks_with_valid_times(write, header):
    rows = "10,70,3,4,15,Terminated,50,0.1\n-5,9,3,5,1,Terminated,,\n"
    rows += "8,0,3,6,1,Terminated,,\n6,7,4,7,3,Waiting,,\n"
    trace = read_trace(write("log", header + rows))
    assert (trace.job_id[0], trace.duration[0], trace.gpus[0]) == ("4", 60, 15)
    assert trace.skipped_by_reason(99) == {"not terminated": 1, "incomplete record": 2}
