"""Made-up measurements with round numbers."""

from elastic.fit import fit
from elastic.profiles import Measurements, Point, ProfileStore
from elastic.profiles.noise import NoiseScale, NoiseTable


def measurements(rows, name="toy"):
    fields = ("gpus", "nodes", "local_batch", "step_time", "sync_time")
    points = [Point(**dict(zip(fields, row, strict=False))) for row in rows]
    return Measurements(name=name, points=points)


def toy_rows(inside_s, across_s):
    """Compute takes 0.01 s a sample, and communication adds a constant."""
    return [
        (gpus, nodes, batch, batch / 100 + sync_s, sync_s)
        for gpus in range(1, 9)
        for nodes in range(-(-gpus // 4), min(gpus, 2) + 1)
        for sync_s in [0.0 if gpus == 1 else inside_s if nodes == 1 else across_s]
        for batch in (25, 50, 100)
    ]


def save_toy_profiles(folder):
    store = ProfileStore(folder)
    store.save(fit(measurements(toy_rows(0.0, 0.0), "linear")))
    chatty = fit(measurements(toy_rows(0.25, 1.0), "chatty"))
    store.save(chatty)
    # A sample at batch 400 is worth 1/2 in the first half of the work, and 4/5 in the second.
    phases = [NoiseScale(batches=(100, 400), scales=(scale, scale)) for scale in (200, 1100)]
    noise = NoiseTable(ends=(0.5, 1.0), phases=phases)
    store.save(chatty.model_copy(update={"name": "chatty-noisy", "noise": noise}))
    store.save(store.load("linear").model_copy(update={"name": "noisy", "noise": noise}))
