"""What `fit` and `show` say that a profile is of, and where its time goes."""

from pathlib import Path

from elastic.profiles import Measurements, Point

STORED = Path(__file__).parents[1] / "stored"


def save(**fields):
    points = [Point(gpus=1, local_batch=b, step_time=b / 100, **fields) for b in (10, 20, 40)]
    Measurements(points=points, tokens_per_sample=512).save("m.json")
    return "m.json"


def test_what_is_not_known_is_shown_as_unknown(elastic):
    out = " ".join(elastic("fit", save()).out.split())
    assert (
        "Parameters: unknown. Sequence length: 512. Precision: unknown. Hardware: unknown." in out
    )
    assert "waiting for data was not measured" in out
    assert elastic("fit", "m.json", "--json").json[0]["workload"]["parameters"] is None


def test_a_profile_shows_its_size_precision_and_hardware(elastic):
    stored = Measurements.load(STORED / "v1.measurements.json")
    elastic("fit", STORED / "v1.measurements.json")
    out = " ".join(elastic("show", "v1").out.split())
    assert f"Parameters: {stored.parameters:,}." in out
    assert f"Precision: {stored.setup.workload.precision}." in out
    assert f"Hardware: {stored.setup.hardware.device_name}." in out


def test_a_wait_for_data_is_not_shown_as_compute(elastic):
    out = elastic("fit", save(data_time=0.075)).out
    assert "Up to 75% of a measured step is spent waiting for data" in out
    row = next(
        cells for line in out.splitlines() if (cells := line.split())[:3] == ["1", "1", "10"]
    )
    _, step_ms, compute_ms, wait_ms = map(float, row[3:11:2])
    assert wait_ms == 75
    assert abs(step_ms - compute_ms - wait_ms) < 1
