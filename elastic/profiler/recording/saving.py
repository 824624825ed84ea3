"""Adding to files that other jobs may be adding to at the same moment."""

import itertools
from pathlib import Path

from elastic.errors import InputError
from elastic.files import atomic_writer, lock_for
from elastic.profiler import machine
from elastic.profiler.recording.noise import NoiseRows
from elastic.profiles.measurements import Measurements, Point
from elastic.profiles.store import ProfileStore
from elastic.tables import read_table, write_table

_NOISE_COLUMNS = ("progress", "batch", "noise_scale")


def add_point(
    store: ProfileStore, model: Measurements, point: Point, in_place_of: Point | None = None
) -> Path:
    """To the model's file; or, if that is not one that it belongs in, to NAME-2, and so on."""
    for number in itertools.count(1):
        name = model.name + f"-{number}" * (number > 1)
        with lock_for(path := store.measurements_path(name), "write-lock"):
            try:
                stored = Measurements.load(path) if path.exists() else model
            except InputError:
                continue
            if _belongs(point, model, stored):
                points = (*(other for other in stored.points if other != in_place_of), point)
                stored.model_copy(update={"name": name, "points": points}).save(path)
                break
    return path


def _belongs(point: Point, model: Measurements, stored: Measurements) -> bool:
    devices = {other.recorded_on for other in stored.points if other.recorded_on}
    if stored.setup:
        devices.add(stored.setup.hardware.device_name)
    return (
        devices <= {point.recorded_on, machine.cpu_family() * (point.device == "cpu")}
        and stored.parameters in (None, model.parameters)
        and bool(stored.sharding) == bool(model.sharding)
        and (stored.tokens_per_sample == model.tokens_per_sample or not model.tokens_per_sample)
    )


def put_noise(path: Path, new: NoiseRows) -> None:
    """In place of any rows for the same batch and the same part of the work."""
    rows = [(end, float(new.batch), scale) for end, scale in new.scales.items()]
    with lock_for(path, "write-lock"):
        if path.exists():
            table = read_table(path, dict.fromkeys(_NOISE_COLUMNS, ()))
            table.require(*_NOISE_COLUMNS)
            rows += [
                (end, batch, scale)
                for end, batch, scale in zip(
                    *(table.numbers(c).tolist() for c in _NOISE_COLUMNS), strict=True
                )
                if batch != new.batch or not new.since < end <= max(new.scales)
            ]
        columns = zip(*sorted(rows), strict=True)
        with atomic_writer(path) as stream:
            write_table(stream, dict(zip(_NOISE_COLUMNS, columns, strict=True)))
