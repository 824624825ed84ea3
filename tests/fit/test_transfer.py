"""Another GPU type, from one GPU of it and the workload's profile on an old type."""

import json
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from toys import measurements

from elastic.common.errors import InputError
from elastic.fit import fit
from elastic.profiles import Profile, ProfileStore
from elastic.profiles.parallel import ParallelConfig
from elastic.profiles.predictors import Transfer, TransferredPredictor

BATCHES = (8, 12, 16, 24, 32, 48)
LAYOUTS = [(1, 1), (2, 1), (4, 1), (2, 2), (4, 2), (8, 2), (4, 4), (8, 4), (16, 4)]
OLD = {"sample_s": 0.02, "inside_gb_per_s": 8, "across_gb_per_s": 1}
NEW = {"sample_s": 0.005, "inside_gb_per_s": 100, "across_gb_per_s": 4}


def table(parameters, wait_s, sample_s, inside_gb_per_s, across_gb_per_s):
    """Half of the backward pass hides the all-reduce. It is not the overlap that a fit assumes."""
    rows = []
    for gpus, nodes in LAYOUTS:
        gb_per_s = inside_gb_per_s if nodes == 1 else across_gb_per_s
        network_s = 2 * (gpus - 1) / gpus * 4e-9 * parameters / gb_per_s
        for batch in BATCHES:
            compute_s = 0.02 + batch * sample_s
            sync_s = max(0.2 * network_s, network_s - compute_s / 3) + parameters * 1e-11
            sync_s += wait_s * np.log2(min(gpus, 4))
            rows.append((gpus, nodes, batch, compute_s + sync_s, sync_s))
    return rows


def alone(rows, name="net.new"):
    return measurements([row for row in rows if row[0] == 1], name)


def error_and_coverage(profile, rows):
    *at, step_s, _ = np.array([row for row in rows if row[0] > 1]).T
    p = profile.predict(*at)
    return np.abs(p.step_time / step_s - 1).mean(), np.mean((p.low <= step_s) & (step_s <= p.high))


TRUTH = table(50e6, 0.05, **NEW)


@pytest.fixture(scope="module")
def known():
    tables = {
        "net.old": (50e6, table(50e6, 0.05, **OLD)),
        "other.old": (100e6, table(100e6, 0, **OLD)),
        "other.new": (100e6, table(100e6, 0, **NEW)),
    }
    return {
        name: fit(measurements(rows, name), parameters=size)
        for name, (size, rows) in tables.items()
    }


@pytest.fixture
def new_csv(known, write):
    for profile in known.values():
        ProfileStore().save(profile)
    lines = [",".join(map(str, row[:4])) for row in TRUTH if row[0] == 1]
    return write("net.new.csv", "\n".join(["gpus,nodes,local_batch,step_time", *lines]))


@pytest.mark.parametrize("is_sized", [True, False])
def test_the_workloads_waits_are_kept_and_its_network_is_replaced(known, is_sized):
    unsized = {"parameters": None, "bandwidths": ()}
    like, theirs, ours = (
        one.model_copy(update={} if is_sized else unsized) for one in known.values()
    )
    profile = fit(alone(TRUTH), like=like, networks=[ours], like_networks=[theirs])
    error, coverage = error_and_coverage(profile, TRUTH)
    assert error < 0.1
    assert coverage >= 0.9
    assert error < 0.5 * error_and_coverage(fit(alone(TRUTH), parameters=50e6), TRUTH)[0]
    assert any("sync times" in one for one in profile.assumptions) != is_sized


def test_a_step_is_compute_and_waits_overlapped_with_the_all_reduce():
    transfer = Transfer(
        like="x",
        max_gpus_on_one_node=4,
        max_gpus_across_nodes=4,
        gpus=(1, 4),
        local_batches=(8, 32),
        waits_s=((0, 0), (0.2, 0.6)),
    )
    config = ParallelConfig([2, 4, 64], 1, [16, 8, 100]).flattened()
    assert transfer.wait_s(config) == pytest.approx([0.2, 0.2, 0.6])
    links = Mock()
    links.split.return_value = replace(config, gpus=np.ones(3)), np.ones(3), None
    links.measured.times_s.return_value = np.array([0.8, 0.8, 0.4]), None
    # 1 s of each: 0.27 of both is never hidden, and the rest takes 0.73 * 2^(1/2.35).
    step_s, _ = TransferredPredictor(links, transfer).times_s(config)
    assert step_s == pytest.approx([1.520] * 3, abs=1e-3)


def test_the_command_transfers_as_far_as_the_evidence_reaches(elastic, new_csv):
    result = elastic(
        "fit", new_csv, "--like", "net.old", "--network", "nvlink-a100", "--network", "other.new"
    )
    assert "transferred from net.old, up to 16 GPUs" in result.out
    assert "warning" not in result.err
    profile = Profile.load("profiles/net.new.json")
    assert profile.parameters == 50_000_000
    p = profile.predict([1, 4, 16, 64, 4], [1, 1, 4, 16, 1], [16, 16, 16, 16, 500])
    assert p.basis.tolist() == ["measured", "transferred", "transferred", "assumed", "assumed"]
    assert p.step_time[0] == pytest.approx(0.1005)
    assert p.step_time[2] == profile.step_time(16, 4, 16)
    assert elastic("advise", "net.new", "--report", "a.html").status == 0
    assert (
        elastic(
            "fit", new_csv, "--like", "net.old", "--network", "pcie4", "--report", "f.html"
        ).status
        == 0
    )
    assert "Transferred: " in Path("f.html").read_text()


def test_a_network_that_is_not_named_is_assumed(known):
    like = known["net.old"]
    unnamed = fit(alone(TRUTH), like=like)
    assert set(unnamed.predict(4, [1, 2], 16).basis) == {"assumed"}
    assert "Give --network" in unnamed.doubts[-1]
    half = fit(alone(TRUTH), like=like, networks=["pcie4"])
    assert half.predict(4, [1, 2], 16).basis.tolist() == ["transferred", "assumed"]


def test_what_was_measured_on_the_new_type_is_not_transferred(known):
    like, networks = known["net.old"], [known["other.new"]]
    one_node = fit(measurements([r for r in TRUTH if r[1] == 1]), like=like, networks=networks)
    p = one_node.predict([4, 16], [1, 4], 16)
    assert p.basis.tolist() == ["measured", "transferred"]
    assert p.step_time == pytest.approx([0.2011, 0.2609], rel=0.1)
    assert fit(measurements(TRUTH), like=like, networks=networks).transfer is None


def test_workloads_that_differ_are_warned_of(elastic, new_csv):
    like = "--like", "net.old", "--network", "pcie4"
    assert "70,000,000 and 50,000,000" in elastic("fit", new_csv, *like, "--parameters", "70M").err
    assert "Nothing shows" in elastic("fit", new_csv, *like, "--name", "else").err


def test_bad_input_is_refused(elastic, new_csv):
    assert elastic("fit", new_csv, "--name", "lone").status == 0
    for flags, phrase in {
        "--like nothing": "is not a profile",
        "--like lone": "one GPU only",
        "--like net.old --name net.old": "would replace",
        "--like net.old --network lone": "shows no network",
        "--like net.old --like-network nothing": "--like-network nothing is neither",
        "--like-network pcie4": "needs --like",
        "--like t4-bert --network pcie4": "--parameters",
        "--like t4-bert --network other.new": "--parameters",
    }.items():
        elastic("fit", new_csv, *flags.split()).refused(phrase)


def test_a_damaged_table_of_waits_is_refused(known):
    stored = json.loads(fit(alone(TRUTH), like=known["net.old"]).model_dump_json())
    stored["transfer"]["waits_s"].pop()
    Path("p.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match="a row for each"):
        Profile.load("p.json")
