"""A profiling run from start to finish."""

import time
from dataclasses import dataclass
from pathlib import Path

from elastic.errors import ElasticError
from elastic.files import StrPath
from elastic.profiler.journal import Journal, exclusive
from elastic.profiler.observer import Observer
from elastic.profiler.settings import Settings
from elastic.profiles.measurements import Measurements, Setup, device_count
from elastic.profiles.store import DEFAULT_DIRECTORY, ProfileStore

_DEFAULT_BUDGET_S = {"cpu": 180.0, "cuda": 600.0}


@dataclass(frozen=True)
class ProfileRun:
    path: Path
    measurements: Measurements


def profile(
    settings: Settings, profiles: StrPath = DEFAULT_DIRECTORY, observer: Observer | None = None
) -> ProfileRun:
    """Time training and save each point to `profiles/NAME.measurements.json`.

    A file from an earlier run with the same setup is continued.
    """
    began_s = time.monotonic()
    observer = observer or Observer()
    observer.working("loading PyTorch")
    from elastic.profiler.setup import resolve
    from elastic.profiler.sweep import Sweep

    resolved = resolve(settings)
    setup, counts = resolved.setup, resolved.gpu_counts
    device = setup.hardware.device
    name = settings.name or f"{setup.workload.model}-{setup.workload.dataset}"
    path = ProfileStore(profiles).measurements_path(name)
    if settings.download:
        began_s = time.monotonic()  # a download is not measuring time
    budget_s = settings.budget_s or _DEFAULT_BUDGET_S[device] * (3 if settings.compile else 1)
    ends_s = began_s + budget_s
    search = settings.find_largest_batch
    if search is None:
        search = device == "cuda" and settings.batch_sizes is None

    with exclusive(path):
        journal = Journal(path, name, setup, overwrite=settings.overwrite)
        observer.started(journal.measurements, None if settings.whole_grid else budget_s)
        _explain(setup, observer)
        # A count of several ranks is timed twice over; the first also hosts the search.
        weights = [2 if gpus > 1 or search else 1 for gpus in counts]
        short = []
        for index, gpus in enumerate(counts):
            now_s = time.monotonic()
            if settings.whole_grid and settings.budget_s is None:
                share_s = float("inf")
            else:
                share_s = (ends_s - now_s) * weights[index] / sum(weights[index:])
            sweep = Sweep(settings, resolved, journal, observer, gpus)
            sweep.run(
                share_ends_s=now_s + share_s, budget_ends_s=ends_s, search=search and index == 0
            )
            if sweep.is_short():
                short.append(device_count(gpus, device))

    measurements = journal.measurements
    if not measurements.points:
        cause = measurements.failures[-1].message if measurements.failures else "nothing fits"
        raise ElasticError(f"No point could be measured. The last failure was: {cause}")
    if short:
        observer.warning(
            f"The budget of {budget_s:g} s ended before two batch sizes were measured on "
            f"{' and '.join(short)}. Run the same command again to go on, or raise --budget."
        )
    return ProfileRun(path, measurements)


def _explain(setup: Setup, observer: Observer) -> None:
    workload = setup.workload
    if setup.hardware.device == "cpu":
        observer.warning("These are timings of CPU workers. They say nothing about GPU speed.")
    if workload.synthetic_data:
        observer.warning(
            f"No copy of {workload.dataset} is in ./data, so synthetic tensors of its shape are "
            "timed, with no data loading. Add --download or --data-root to time real images."
        )
