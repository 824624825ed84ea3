"""A profiling run from start to finish."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elastic.common.errors import ElasticError, InputError
from elastic.common.files import StrPath
from elastic.profiler.grid import emulated_layouts, layouts_for
from elastic.profiler.launch.all_workers import follow
from elastic.profiler.launch.messages import TrainingSpec
from elastic.profiler.launch.nodes import NodeChannel, join_nodes, launch_environment
from elastic.profiler.measurement_file import MeasurementFile, run_lock
from elastic.profiler.settings import Observer, Settings
from elastic.profiles.measurements import Measurements, Setup
from elastic.profiles.store import DEFAULT_DIRECTORY, ProfileStore


@dataclass(frozen=True)
class ProfileRun:
    """What `profile` measured, and where it is saved."""

    path: Path
    """The measurement file."""
    measurements: Measurements
    """All that the file holds, with the points of any earlier run that this one continued."""
    is_writer: bool = True
    """Whether this task wrote the file. Under torchrun or srun only the first node's first task
    does, and the other tasks' `measurements` are empty."""
    script_output: Path | None = None
    """The folder that holds what a script printed and wrote, in a subfolder for each run of it."""


def profile(
    settings: Settings, profiles: StrPath = DEFAULT_DIRECTORY, observer: Observer | None = None
) -> ProfileRun:
    """Time real training at several GPU counts and batches, and save each point as it is measured.

    A file from an earlier run with the same setup is continued. Under torchrun or srun, every task
    makes this same call.

    Args:
        settings: What to train, and which points to measure.
        profiles: The folder in which `NAME.measurements.json` is written.
        observer: Told of the run's progress and warnings. By default nobody is.

    Returns:
        The measurements, and the path of their file.

    Raises:
        UserCodeError: The user's recipe or script failed.
        InputError: The settings do not suit this machine, or the file that is already there.
        ElasticError: No point could be measured, or another node was lost.
    """
    began_s, observer = time.monotonic(), observer or Observer()
    env = launch_environment()
    not_the_writer = ProfileRun(Path(profiles), Measurements(points=()), is_writer=False)
    if env.local_rank:
        return not_the_writer
    observer.working("loading PyTorch")
    with join_nodes(env, settings.node_timeout_s) as channel:
        from elastic.profiler import preflight
        from elastic.profiler.sweep import ProfileSweep

        def warn(messages: list[str]) -> None:
            for message in messages:
                observer.warning(f"On node {env.node}, {message}" if env.node else message)

        warn(preflight.device_warnings(settings))
        # Nodes that download together fail, so the first goes first.
        first_setup = Setup(**channel.hellos()[0]["setup"]) if env.node else None
        resolved, store = preflight.resolve(settings, env), ProfileStore(profiles)
        setup, factory, per_node = resolved
        name = settings.name or factory.name
        path, logs = store.measurements_path(name), store.logs_path(name)
        if earlier := first_setup or _stored_setup(path, settings):
            setup = preflight.resumed_setup(setup, settings, earlier)
        ranks = min(per_node, max(settings.gpus or [per_node]))
        warn(preflight.shared_memory_warnings(setup.workload, ranks, settings.batch_sizes or ()))
        warn(preflight.busy_core_warnings(setup.workload, ranks))

        usual_timeout_s = 900 if settings.compile else 300 if settings.script else 120
        spec = TrainingSpec(
            hardware=setup.hardware,
            timeout_s=settings.timeout_s or usual_timeout_s,
            log_dir=logs,
            workload=setup.workload,
            factory=factory,
            checkpoint_dir=_checkpoint_dir(settings, path),
        )
        channel.publish(hello={"gpus": per_node, "setup": setup.model_dump(mode="json")})
        if env.node:
            spec.checkpoint_dir.mkdir(parents=True, exist_ok=True)
            follow(spec, channel)
            return not_the_writer

        per_node = min([per_node, *_gpus_of_other_nodes(setup, channel)])
        layouts = emulated_layouts(settings.emulate_gpus, settings.gpus_per_node)
        if settings.has_real_runs:
            real = layouts_for(per_node, env.nodes, settings.gpus, settings.nodes, settings.tp)
            layouts = real + layouts
        if settings.download or env.nodes > 1:
            began_s = time.monotonic()  # waiting for either is not measuring time
        with run_lock(path):
            file = MeasurementFile(path, name, setup, overwrite=settings.overwrite)
            if setup.workload != resolved.setup.workload and not settings.script:
                flag = "--channels-last" if setup.workload.channels_last else "--no-channels-last"
                observer.warning(
                    f"{path} was measured with --precision {setup.workload.precision} {flag}, so "
                    "this run is too. For the defaults, give another --name, or --overwrite."
                )
            ProfileSweep(settings, spec, channel, file, observer, layouts).run(began_s)
        if not file.measurements.points:
            raise _nothing_measured(file.measurements, settings)
    script_output = logs if settings.script and logs.is_dir() else None
    return ProfileRun(path, file.measurements, script_output=script_output)


def _stored_setup(path: Path, settings: Settings) -> Setup | None:
    """The setup of the run that this one would continue, if there is one."""
    stored = Measurements.load(path) if path.exists() and not settings.overwrite else None
    return stored.setup if stored and stored.points else None


def _checkpoint_dir(settings: Settings, measurements: Path) -> Path:
    if settings.checkpoint_dir is None:
        return measurements.parent.resolve()
    if not Path(settings.checkpoint_dir).is_dir():
        raise InputError(f"--checkpoint-dir {settings.checkpoint_dir} is not a folder. Name one.")
    return Path(settings.checkpoint_dir).resolve()


def _gpus_of_other_nodes(setup: Setup, channel: NodeChannel) -> list[int]:
    """Wait for the other nodes, check that they are like this one, and return their GPU counts."""
    hellos = channel.hellos()
    for node, hello in hellos.items():
        other = _fields_that_must_match(Setup(**hello["setup"]))
        for field, ours in _fields_that_must_match(setup).items():
            if other[field] != ours:
                raise InputError(
                    f"The nodes differ: {field} is {ours} on the first, and {other[field]} on "
                    f"{channel.name(node)}. Run the same command and code on alike nodes."
                )
    return [hello["gpus"] for hello in hellos.values()]


def _fields_that_must_match(setup: Setup) -> dict[str, Any]:
    device = setup.hardware.device_name if setup.hardware.device == "cuda" else "cpu"
    workload = setup.workload.model_dump(exclude={"loader_workers"})
    return workload | {"device": device, "torch": setup.versions["torch"]}


def _nothing_measured(measurements: Measurements, settings: Settings) -> ElasticError:
    last = measurements.failures[-1] if measurements.failures else None
    cause = last.message.rstrip(".") if last else "nothing fits"
    message = f"No point could be measured. The last failure was: {cause}."
    if last is None or last.kind == "out_of_memory":
        remedy = "--strategy fsdp" if settings.strategy == "ddp" else "more GPUs, or --emulate-gpus"
        remedy = "FSDP" if settings.script else remedy
        message += f" If the model is too large for one device, try {remedy}."
    return ElasticError(message)
