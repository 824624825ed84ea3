"""The profiler's and the recorder's step times beside a long bare run's, behind slow loaders.

Storage and compute are both sleeps, so the machine's speed does not matter.
"""

import itertools
import json
import os
import statistics
import tempfile
import time
import warnings

import torch

from elastic.profiler import Recipe, Recorder, Settings, profile
from elastic.profiles import Measurements

COMPUTE_S, PAUSE_S = 0.04, 3.0
SKIPPED_STEPS, LONG_STEPS = 150, 320
# Loaders, the time that each takes for a batch, and the step at which the run pauses once.
CASES = [(8, 1.0, None), (8, 1.0, 25), (8, 0.4, None), (8, 0.2, 25), (2, 0.2, None), (16, 2.0, 25)]


class SlowStorage(torch.utils.data.Dataset):
    def __init__(self, batch_s):
        self.batch_s = batch_s

    def __len__(self):
        return 100_000

    def __getitems__(self, indices):
        time.sleep(self.batch_s)
        return [torch.ones(4)] * len(indices)


def build():
    loaders, batch_s, pause_at = json.loads(os.environ["LOADER_CASE"])
    steps = itertools.count()

    def loss(model, batch):
        time.sleep(COMPUTE_S + (PAUSE_S if next(steps) == pause_at else 0))
        return model(batch).square().mean()

    def batches(size):
        return torch.utils.data.DataLoader(SlowStorage(batch_s), size, num_workers=loaders)

    return Recipe(model=torch.nn.Linear(4, 4), loss=loss, batches=batches)


def loop(steps, folder=None):
    """Gives each step's time."""
    recipe = build()
    optimizer = torch.optim.SGD(recipe.model.parameters(), lr=0)
    recorder, ends_s = folder and Recorder("m", optimizer, 8, profiles=folder), []
    for batch in itertools.islice(recipe.batches(8), steps):
        recipe.loss(recipe.model, batch).backward()
        optimizer.step()
        ends_s.append(time.perf_counter())
        if recorder:
            recorder.step()
    if recorder:
        recorder.close()
    return [end - start for start, end in itertools.pairwise(ends_s)]


def main():
    warnings.filterwarnings("ignore", "This DataLoader will create")
    print(
        "| Loaders | A batch takes, s | Stray pause | Long run, ms | Profiler | Recorder | Median |"
    )
    print("|---|---|---|---|---|---|---|")
    for loaders, batch_s, pause_at in CASES:
        os.environ["LOADER_CASE"] = json.dumps([loaders, batch_s, None])
        long_s = loop(1 + SKIPPED_STEPS + LONG_STEPS)[SKIPPED_STEPS:]
        with tempfile.TemporaryDirectory() as folder:
            os.environ["LOADER_CASE"] = json.dumps([loaders, batch_s, pause_at])
            settings = Settings(model=f"{__file__}:build", device="cpu", gpus=[1], batch_sizes=[8])
            (profiled,) = profile(settings, folder).measurements.points
            # Later, so that it falls among the steps that a short run times.
            os.environ["LOADER_CASE"] = json.dumps([loaders, batch_s, pause_at and 4 * pause_at])
            loop(200, folder)
            (recorded,) = Measurements.load(f"{folder}/m.measurements.json").points
        mean_s = statistics.fmean(long_s)
        times_s = profiled.step_time, recorded.step_time, statistics.median(long_s)
        cells = [loaders, batch_s, f"{PAUSE_S:g} s" if pause_at else "none", f"{1e3 * mean_s:.0f}"]
        cells += [f"{time_s / mean_s:.3f}" for time_s in times_s]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
