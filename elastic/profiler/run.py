"""A profiling run from start to finish."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elastic.errors import ElasticError, InputError
from elastic.files import StrPath
from elastic.profiler.launch.all_workers import follow
from elastic.profiler.launch.environment import launch_environment
from elastic.profiler.launch.layouts import RankLayout, layouts_for
from elastic.profiler.launch.messages import TrainingSpec, WorkerSpec
from elastic.profiler.launch.node_channel import NodeChannel, joined
from elastic.profiler.measurement_file import MeasurementFile, exclusive
from elastic.profiler.observer import Observer
from elastic.profiler.settings import Settings
from elastic.profiles.measurements import Measurements, Setup, device_count
from elastic.profiles.store import DEFAULT_DIRECTORY, ProfileStore

_DEFAULT_BUDGET_S = {"cpu": 180.0, "cuda": 600.0}
_LAYOUTS_A_BUDGET = 4
_OVERRUN = 4 / 3  # of a budget that the user did not set, so that each count gets enough points


@dataclass(frozen=True)
class ProfileRun:
    path: Path
    measurements: Measurements
    is_writer: bool = True
    """Under a launcher, only the first node's first task is. The others' measurements are empty."""
    script_output: Path | None = None
    """The folder that holds what a script printed and wrote, in a subfolder for each run of it."""


def profile(
    settings: Settings, profiles: StrPath = DEFAULT_DIRECTORY, observer: Observer | None = None
) -> ProfileRun:
    """Time training and save each point to `profiles/NAME.measurements.json`.

    A file from an earlier run with the same setup is continued. Under torchrun or srun, every task
    makes this same call.
    """
    began_s, observer = time.monotonic(), observer or Observer()
    launched = launch_environment()
    helper = ProfileRun(Path(profiles), Measurements(points=()), is_writer=False)
    if launched.local_rank:
        return helper
    observer.working("loading PyTorch")
    with joined(launched, settings.node_timeout_s) as channel:
        from elastic.profiler.doctor import preflight
        from elastic.profiler.setup import resolve, resuming

        def warn(messages: list[str]) -> None:
            for message in messages:
                observer.warning(f"On node {launched.node}, " * bool(launched.node) + message)

        warn(preflight.device_warnings(settings))
        # Nodes that download together fail, so the first goes first.
        first_nodes = Setup(**channel.greetings()[0]["setup"]) if launched.node else None
        resolved, store = resolve(settings, launched), ProfileStore(profiles)
        setup, name = resolved.setup, settings.name or resolved.blueprint.name()
        path = store.measurements_path(name)
        if earlier := first_nodes or _stored_setup(path, settings):
            setup = resuming(setup, settings, earlier)
        ranks = min(resolved.gpus_per_node, max(settings.gpus or [resolved.gpus_per_node]))
        warn(preflight.shared_memory_warnings(setup.workload, ranks, settings.batch_sizes or ()))
        warn(preflight.busy_core_warnings(setup.workload, ranks))

        training = TrainingSpec(setup.workload, resolved.blueprint, _checkpoint_dir(settings, path))
        timeout_s = settings.timeout_s or (
            900 if settings.compile else 300 if settings.script else 120
        )
        spec = WorkerSpec(setup.hardware, training, timeout_s, log_dir=store.logs_path(name))
        channel.say(hello={"gpus": resolved.gpus_per_node, "setup": setup.model_dump(mode="json")})
        if launched.node:
            training.checkpoint_dir.mkdir(parents=True, exist_ok=True)
            follow(spec, channel)
            return helper

        per_node = min([resolved.gpus_per_node, *_gpus_of_others(setup, channel)])
        layouts = layouts_for(per_node, launched.nodes, settings.gpus, settings.nodes)
        if settings.download or launched.nodes > 1:
            began_s = time.monotonic()  # waiting for either is not measuring time
        with exclusive(path):
            file = MeasurementFile(path, name, setup, overwrite=settings.overwrite)
            if setup.workload != resolved.setup.workload and not settings.script:
                observer.warning(_as_stored(path, setup))
            _measure(settings, spec, channel, file, observer, layouts, began_s)
        if not file.measurements.points:
            raise _nothing_measured(file.measurements, settings)
    logs = store.logs_path(name)
    script_output = logs if settings.script and logs.is_dir() else None
    return ProfileRun(path, file.measurements, script_output=script_output)


def _measure(
    settings: Settings,
    spec: WorkerSpec,
    channel: NodeChannel,
    file: MeasurementFile,
    observer: Observer,
    layouts: list[RankLayout],
    began_s: float,
) -> None:
    from elastic.profiler.layout_sweep import LayoutSweep
    from elastic.profiler.workloads.script import Script

    device = spec.hardware.device
    usual_s = _DEFAULT_BUDGET_S[device] * max(1, len(layouts) / _LAYOUTS_A_BUDGET)
    budget_s = settings.budget_s or usual_s * (3 if settings.compile else 1)
    ends_s = began_s + budget_s
    last_start_s = ends_s if settings.budget_s else began_s + _OVERRUN * budget_s
    search = settings.find_largest_batch
    if search is None:
        search = device == "cuda" and settings.batch_sizes is None
    assert spec.training
    if isinstance(script := spec.training.blueprint, Script) and not script.takes_batch:
        search = False
    observer.started(file.measurements, None if settings.whole_grid else budget_s)
    _explain(spec, settings, observer)

    # A count of several ranks is timed twice over; the first also hosts the search.
    weights = [2 if layout.gpus > 1 or search else 1 for layout in layouts]
    short = []
    for index, layout in enumerate(layouts):
        now_s = time.monotonic()
        if settings.whole_grid and settings.budget_s is None:
            share_s = float("inf")
        else:
            share_s = (ends_s - now_s) * weights[index] / sum(weights[index:])
        sweep = LayoutSweep(settings, spec, channel, file, observer, layouts, layout)
        searches_here = search and (index == 0 or sweep.may_be_sharded())
        sweep.run(share_ends_s=now_s + share_s, last_start_s=last_start_s, search=searches_here)
        if sweep.is_short():
            short.append(device_count(layout.gpus, device, layout.nodes))
    if short and file.measurements.points:
        observer.warning(
            f"The budget of {budget_s:g} s ended before three batch sizes were measured on "
            f"{' and '.join(short)}. Run the same command again to go on, or raise --budget."
        )


def _stored_setup(path: Path, settings: Settings) -> Setup | None:
    """Of the run that this one would continue."""
    stored = Measurements.load(path) if path.exists() and not settings.overwrite else None
    return stored.setup if stored and stored.points else None


def _as_stored(path: Path, setup: Setup) -> str:
    layout = "--channels-last" if setup.workload.channels_last else "--no-channels-last"
    return (
        f"{path} was measured with --precision {setup.workload.precision} {layout}, so this run "
        "is too. For the defaults, give another --name, or --overwrite."
    )


def _checkpoint_dir(settings: Settings, measurements: Path) -> Path:
    if settings.checkpoint_dir is None:
        return measurements.parent.resolve()
    if not Path(settings.checkpoint_dir).is_dir():
        raise InputError(f"--checkpoint-dir {settings.checkpoint_dir} is not a folder. Name one.")
    return Path(settings.checkpoint_dir).resolve()


def _must_match(setup: Setup) -> dict[str, Any]:
    hardware = setup.hardware
    device = hardware.device_name if hardware.device == "cuda" else hardware.device
    workload = setup.workload.model_dump(exclude={"loader_workers"})
    return workload | {"device": device, "torch": setup.versions["torch"]}


def _gpus_of_others(setup: Setup, channel: NodeChannel) -> list[int]:
    greetings = channel.greetings()
    for node, hello in greetings.items():
        other = _must_match(Setup(**hello["setup"]))
        for field, ours in _must_match(setup).items():
            if (theirs := other[field]) != ours:
                raise InputError(
                    f"The nodes differ: {field} is {ours} on the first, and {theirs} on "
                    f"{channel.name(node)}. Run the same command and code on alike nodes."
                )
    return [hello["gpus"] for hello in greetings.values()]


def _nothing_measured(measurements: Measurements, settings: Settings) -> ElasticError:
    last = measurements.failures[-1] if measurements.failures else None
    fix = ""
    if last is None or last.kind == "out_of_memory":
        more = "--strategy fsdp" if settings.strategy == "ddp" else "more GPUs"
        more = "FSDP" if settings.script else more
        fix = f" If the model is too large for one device, try {more}."
    cause = last.message.rstrip(".") if last else "nothing fits"
    return ElasticError(f"No point could be measured. The last failure was: {cause}.{fix}")


def _explain(spec: WorkerSpec, settings: Settings, observer: Observer) -> None:
    assert spec.training
    workload = spec.training.workload
    if spec.hardware.device == "cpu":
        observer.warning("These are timings of CPU workers. They say nothing about GPU speed.")
    if workload.synthetic_data and workload.classes and settings.dataset:
        observer.warning(
            f"No copy of {workload.dataset} is in ./data, so synthetic tensors of its shape are "
            "timed, with no data loading. Add --download or --data-root to time real images."
        )
    elif workload.synthetic_data:
        observer.warning("Synthetic batches are timed, so data loading is left out.")
