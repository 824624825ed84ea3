"""Files that a release wrote must open, whole, in every later one."""

import csv
import json
from pathlib import Path

import pytest

from elastic.fit import fit
from elastic.profiles import Measurements, Profile

STORED = Path(__file__).parents[1] / "stored"


def is_within(stored, loaded):
    if isinstance(stored, dict):
        return all(is_within(value, loaded[key]) for key, value in stored.items())
    if isinstance(stored, list):
        return len(stored) == len(loaded) and all(map(is_within, stored, loaded))
    return stored == loaded


@pytest.mark.parametrize("path", sorted(STORED.glob("*.json")), ids=lambda path: path.name)
def test_nothing_is_lost_on_loading(path):
    kind = Measurements if ".measurements" in path.name else Profile
    assert is_within(json.loads(path.read_text()), kind.load(path).model_dump(mode="json"))


@pytest.mark.parametrize("name", ["v1", "v1-nodes", "v2-fsdp"])
def test_a_stored_profile_predicts_as_it_did(elastic, name):
    table = STORED / f"{name}.predictions.csv"
    now = elastic("predict", name, "--profiles", STORED, "--at", table, "--json").json
    for before, after in zip(csv.DictReader(table.read_text().splitlines()), now, strict=True):
        assert after.pop("basis") == before.pop("basis")
        assert after == pytest.approx({key: float(cell) for key, cell in before.items()}, rel=1e-5)


@pytest.mark.parametrize("path", sorted(STORED.glob("*.json")), ids=lambda path: path.name)
def test_a_file_is_saved_again_under_the_oldest_version_that_holds_it(path):
    (Measurements if ".measurements" in path.name else Profile).load(path).save("again.json")
    assert json.loads(Path("again.json").read_text())["format_version"] == int(path.name[1])


def test_stored_measurements_still_fit():
    profile = fit(Measurements.load(STORED / "v1.measurements.json"))
    assert (profile.device, profile.local_range) == ("cpu", (4, 16))


def test_a_copy_with_other_points_does_not_use_the_originals_cache():
    profile = Profile.load(STORED / "v1.json")
    first = profile.points[0]
    where = first.gpus, first.nodes, first.local_batch
    assert profile.step_time(*where) == first.step_time
    copy = profile.model_copy(update={"points": profile.points[1:]})
    assert copy.step_time(*where) == pytest.approx(first.step_time, rel=0.2)
    assert copy.predict(*where).basis != "measured"
