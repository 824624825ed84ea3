"""Files that a release wrote must open, whole, in every later one.

These tests use documented names and commands alone. Each expected result is the release's own.
"""

import csv
import io
import json
import tarfile
import tomllib
from pathlib import Path

import pytest

from elastic.bench import read_replies, write_replies
from elastic.clusters import read_cluster, write_cluster
from elastic.fit import fit
from elastic.live import RunSettings, dry_run
from elastic.profiles import Measurements, Profile
from elastic.sched import write_jobs
from elastic.traces import Spec, read_trace, write_trace

STORED = Path(__file__).parents[1] / "stored"
BENCH = "bench", "--hours", 0.3, "--seeds", 1, "--workers", 1, "--no-reference", "--json"


def assert_within(stored, found, where="the file"):
    """Every stored value is found in its place. A later release may add keys."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert key in found, f"{where} has lost {key}"
            assert_within(value, found[key], f"{where}, {key}")
    elif isinstance(stored, list):
        assert len(found) == len(stored), where
        for index, value in enumerate(stored):
            assert_within(value, found[index], f"{where}, item {index}")
    else:
        assert found == stored, where


def number_or_text(cell):
    try:
        return float(cell)
    except ValueError:
        return cell


def rows_of(path):
    rows = csv.DictReader(Path(path).read_text().splitlines())
    return [{column: number_or_text(cell) for column, cell in row.items()} for row in rows]


def assert_rows_match(stored_path, found_rows):
    """In the stored table's columns, and to rounding."""
    for stored, found in zip(rows_of(stored_path), found_rows, strict=True):
        for column, cell in stored.items():
            expected = cell if isinstance(cell, str) else pytest.approx(cell, rel=1e-5)
            assert found[column] == expected, (column, stored)


def names_of(pattern):
    """The stored files that match, each by its name up to the first dot."""
    return sorted(path.name.partition(".")[0] for path in STORED.glob(pattern))


@pytest.mark.parametrize("path", sorted(STORED.glob("*.json")), ids=lambda path: path.name)
def test_measurements_and_profiles_lose_nothing(path):
    kind = Measurements if ".measurements" in path.name else Profile
    kind.load(path).save("again.json")
    stored, again = json.loads(path.read_text()), json.loads(Path("again.json").read_text())
    assert again["format_version"] == kind.model_fields["format_version"].default
    assert again["format_version"] >= stored.pop("format_version")
    assert_within(stored, again)


@pytest.mark.parametrize("name", names_of("*.predictions.csv"))
def test_a_stored_profile_predicts_as_it_did(elastic, name):
    table = STORED / f"{name}.predictions.csv"
    now = elastic("predict", name, "--profiles", STORED, "--at", table, "--json").json
    assert_rows_match(table, now)


def test_stored_profiles_accumulate_gradients_as_they_did():
    for row in rows_of(STORED / "throughputs.csv"):
        profile = Profile.load(STORED / f"{row['profile']}.json")
        now = profile.throughput(int(row["gpus"]), int(row["nodes"]), int(row["batch"]))
        assert now == pytest.approx(row["throughput"], rel=1e-5), row


@pytest.mark.parametrize(
    ("name", "device", "local_range", "min_gpus"),
    [("v1", "cpu", (4, 16), 1), ("v3", "cuda", (8, 32), 1), ("v3-fsdp", "cuda", (4, 32), 2)],
)
def test_stored_measurements_still_fit(name, device, local_range, min_gpus):
    profile = fit(Measurements.load(STORED / f"{name}.measurements.json"))
    assert (profile.device, profile.min_gpus) == (device, min_gpus)
    assert profile.local_range == local_range


def test_a_copy_with_other_points_does_not_use_the_originals_cache():
    profile = Profile.load(STORED / "v1.json")
    first = profile.points[0]
    where = first.gpus, first.nodes, first.local_batch
    assert profile.step_time(*where) == first.step_time
    copy = profile.model_copy(update={"points": profile.points[1:]})
    assert copy.step_time(*where) == pytest.approx(first.step_time, rel=0.2)
    assert copy.predict(*where).basis != "measured"


@pytest.mark.parametrize("name", names_of("traces/*.replayed.csv"))
def test_a_trace_loses_nothing_and_replays_as_it_did(elastic, name):
    trace = STORED / f"traces/{name}.csv"
    with Path("again.csv").open("w", newline="") as stream:
        write_trace(read_trace(trace), stream)
    assert_within(rows_of(trace), rows_of("again.csv"))

    options = "--policy", "fifo", "--gpus", 4, "--profiles", STORED, "--jobs-out", "jobs.csv"
    assert elastic("replay", trace, *options).status == 0
    assert_rows_match(STORED / f"traces/{name}.replayed.csv", rows_of("jobs.csv"))


@pytest.mark.parametrize("name", names_of("specs/*.toml"))
def test_a_spec_loses_nothing_and_generates_the_same_jobs(elastic, name):
    spec = STORED / f"specs/{name}.toml"
    Spec.load(spec).save("again.toml")
    assert_within(tomllib.loads(spec.read_text()), tomllib.loads(Path("again.toml").read_text()))

    assert elastic("generate", "--spec", spec, "--seed", 1, "--out", "jobs.csv").status == 0
    assert_rows_match(STORED / f"specs/{name}.generated.csv", rows_of("jobs.csv"))


@pytest.mark.parametrize("name", ["v1", "v1-by-hand"])
def test_a_cluster_file_keeps_its_pools_limits_outages_and_slurm_settings(elastic, name):
    """`v1.toml` is how the release wrote the other file. Each job of the log meets one rule."""
    cluster = STORED / f"clusters/{name}.toml"
    again = io.StringIO()
    write_cluster(read_cluster(cluster), again)
    stored = tomllib.loads((STORED / "clusters/v1.toml").read_text())
    assert_within(stored, tomllib.loads(again.getvalue()))

    options = "--policy", "slurm", "--restart-delay", 0, "--jobs-out", "jobs.csv"
    replayed = elastic("replay", STORED / "clusters/log.csv", "--cluster", cluster, *options)
    assert replayed.status == 0
    assert_rows_match(STORED / "clusters/v1.replayed.csv", rows_of("jobs.csv"))


def test_a_jobs_file_with_every_key_has_the_same_dry_run():
    outcome = dry_run(STORED / "jobs/v1.toml", RunSettings(gpus=4, policy="fifo", profiles=STORED))
    write_jobs(outcome.jobs, "jobs.csv")
    assert_rows_match(STORED / "jobs/v1.replayed.csv", rows_of("jobs.csv"))
    assert (outcome.metrics.deadlines, outcome.metrics.deadlines_met) == (2, 1)


def test_a_runs_state_lists_its_jobs(elastic):
    """A slow test in tests/live resumes this run from its checkpoints."""
    with tarfile.open(STORED / "run-v1.tar.gz") as stored:
        stored.extractall(filter="data")
    listed = elastic("jobs", "list", "jobs.toml", "--json").json
    assert_within(json.loads((STORED / "jobs/run-v1.listed.json").read_text()), listed)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_recorded_replies_lose_nothing(version):
    stored = STORED / f"bench/{version}.replies.jsonl"
    write_replies(read_replies(stored), "again.jsonl")
    before, after = (path.read_text().splitlines() for path in (stored, Path("again.jsonl")))
    assert_within(list(map(json.loads, before)), list(map(json.loads, after)))


def bench_with(elastic, version, classes, agents):
    """The JSON of `elastic bench`, given this version's tuning, PPO weights and replies."""
    agents = "--agents", f"{agents},ppo:{version}.ppo.json", "--tuning", f"{version}.tuning.json"
    llm = "--llm-replay", f"{version}.replies.jsonl", "--llm-every", 900
    return elastic(*BENCH, "--classes", classes, *agents, *llm).json


def parameters_in(leaderboard, workload):
    entries = [entry for entry in leaderboard["entries"] if entry["workload"] == workload]
    return {entry["agent"]: entry["parameters"] for entry in entries}


def test_bench_takes_the_files_of_version_1(elastic, monkeypatch):
    """tests/bench checks the agents' scores with these files."""
    monkeypatch.chdir(STORED / "bench")
    used = parameters_in(bench_with(elastic, "v1", "queries", "spark,planner"), "queries")
    assert set(used) == {"spark", "planner", "ppo:v1.ppo.json", "llm"}
    tuning = json.loads(Path("v1.tuning.json").read_text())["parameters"]["queries"]
    assert used["spark"] == tuning["spark"]


def test_bench_scores_the_files_of_version_2_as_it_did(elastic, monkeypatch):
    monkeypatch.chdir(STORED / "bench")
    found = bench_with(elastic, "v2", "queries,training", "fixed,hpa,spark,planner")
    assert found["failures"] == []
    tuning = json.loads(Path("v2.tuning.json").read_text())["parameters"]["queries"]
    assert_within(tuning, parameters_in(found, "queries"))

    runs = {f"{run['workload']} {run['agent']}": run for run in found["runs"]}
    for name, stored in json.loads(Path("v2.bench.json").read_text()).items():
        scores = runs[name]["cost"]["total"], runs[name]["sla"]["attainment"]
        assert scores == pytest.approx(stored, abs=1e-5), name
