"""The same GPUs on more nodes, where the rows do or do not show what that costs."""

import numpy as np
import pytest
from toys import measurements

from elastic.fit import fit
from elastic.profiles import Profile, ProfileStore


def packed_rows(seed):
    """Most of the loss is inside a node, so a free fit finds that spreading saves it."""
    draw = np.random.default_rng(seed)
    return [
        (gpus, -(-gpus // 8), batch, (batch / 200 + 0.01 * min(gpus, 8)) * draw.lognormal(0, 0.01))
        for gpus in (1, 2, 4, 8, 16, 32)
        for batch in (8, 16, 32)
    ]


@pytest.mark.parametrize("seed", range(3))
def test_spreading_that_no_row_shows_is_no_faster_and_is_assumed(seed):
    profile = fit(measurements(packed_rows(seed)))
    for gpus, fewest in ((4, 1), (8, 1), (12, 2), (16, 2)):
        for batch in (8, 12, 32):
            p = profile.predict(gpus, np.arange(fewest, gpus + 1), batch)
            assert (np.diff(p.step_time) >= -1e-12).all()
            assert p.basis[0] in ("measured", "interpolated")
            assert set(p.basis[1:]) == {"assumed"}
            assert ((p.low < p.step_time) & (p.step_time < p.high)).all()
    assert profile.step_time(8, 8, 12) == profile.predict(8, 8, 12).step_time
    assert "two node counts" in profile.assumptions[-1]


def test_spreading_that_was_measured_to_help_still_helps():
    spread = [(gpus, 4, batch, batch / 200 + 0.03) for gpus in (4, 8) for batch in (8, 16, 32)]
    p = fit(measurements(packed_rows(0) + spread)).predict(8, [1, 4], 12)
    assert p.step_time == pytest.approx([0.14, 0.09], rel=0.1)
    assert set(p.basis) == {"interpolated"}


def test_a_fast_named_network_does_not_beat_the_one_node_that_was_measured():
    rows = [row for row in packed_rows(0) if row[1] == 1]
    profile = fit(measurements(rows), parameters=1e6, networks=["cluster-h100"])
    assert (profile.step_time(8, [2, 4, 8], 16) >= profile.step_time(8, 1, 16)).all()


def test_the_rule_is_stored():
    fit(measurements(packed_rows(0))).save("p.json")
    profile = Profile.load("p.json")
    assert profile.predict(8, 2, 16).basis == "assumed"


@pytest.mark.parametrize(
    "model", ["bert", "deepspeech2", "gpt2", "inception3", "resnet50", "vgg16"]
)
def test_the_bundled_a100_profiles_gain_nothing_by_spreading(model):
    profile = ProfileStore().load(f"a100-{model}")
    assert (np.diff(profile.step_time(8, [1, 2, 4, 8], 16)) >= 0).all()
