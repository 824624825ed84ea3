"""From measurements to a profile, and from files of measurements to saved profiles."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import get_args

from elastic import __version__
from elastic.common.diagnostics import ASSUMPTION, WARNING, Diagnostic, sentences
from elastic.common.errors import InputError, require_known
from elastic.common.files import StrPath, claim_output, one_run, will_read
from elastic.fit import inference
from elastic.fit import points as measured
from elastic.fit.all_reduce import fitted_bandwidths
from elastic.fit.emulated import CollectiveCosts
from elastic.fit.links import ACROSS, INSIDE, PRESETS, assume_network
from elastic.fit.transfer import Network, require_transferable, transfer_network, with_workload_of
from elastic.fit.work import formula_flops, with_work_sizes
from elastic.profiles.gpu_types import gpu_type_of, require_gpu_type
from elastic.profiles.measurements import (
    Measurements,
    MergedPoint,
    Point,
    Sharding,
    Strategy,
    device_count,
)
from elastic.profiles.parallel import ParallelConfig
from elastic.profiles.profile import FitOptions, Profile
from elastic.profiles.readers import Speed, read_measurements, read_noise_table
from elastic.profiles.store import DEFAULT_DIRECTORY, ProfileStore, name_of, noise_beside

_GRADIENT_BYTES_PER_PARAMETER = 4


def fit(
    measurements: Measurements,
    *,
    name: str | None = None,
    source: str = "measurements",
    noise: StrPath | None = None,
    networks: Sequence[Network] = (),
    like: Profile | None = None,
    like_networks: Sequence[Network] = (),
    parameters: float | None = None,
    strategy: Strategy | None = None,
    min_gpus: int | None = None,
    coefficients_only: bool = False,
    gpu: str | None = None,
    epoch_samples: float | None = None,
    tokens_per_sample: float | None = None,
    flops_per_sample: float | None = None,
) -> Profile:
    """Fit a scaling model. A configuration that was measured several times counts at its median.

    Args:
        measurements: The timings of one workload.
        name: The profile's name. The default is that of the measurements.
        source: Where the measurements came from, for reports and errors.
        noise: The path of a table of gradient noise scales.
        networks: nccl-tests logs, measurement files or preset names, for the GPU counts that were
            emulated or not measured. With `like`, these may also be other workloads' profiles on
            this GPU type.
        like: The same workload on another GPU type, from which those counts are then transferred.
        like_networks: As `networks`, for the GPU type of `like`.
        parameters: The model's parameter count. Each is taken to have a 4-byte gradient.
        strategy: How a table's runs were made: `ddp`, which is the default, or `fsdp`.
        min_gpus: The fewest GPUs that hold the model, if the measurements do not show it.
        coefficients_only: Keep no point and no correction, so that the profile can be shared where
            the measurements cannot.
        gpu: The type of GPU, such as `h100`, for MFU. By default it is that of the measurements.
        epoch_samples: The samples in an epoch, in place of any that were measured.
        tokens_per_sample: The mean tokens in a sample, likewise.
        flops_per_sample: The model's FLOPs for a sample, forward and backward, likewise.

    Returns:
        The profile, which is not yet saved.

    Raises:
        InputError: If there are no points, or an argument is impossible or contradicts them.
    """
    if not measurements.points:
        raise InputError(f"{source}: there are no points to fit. Measure some, or remove it.")
    if parameters is not None and not (1 <= parameters <= 1e15 and parameters % 1 == 0):
        raise InputError(f"--parameters must be a count such as 25.6M, not {parameters:g}.")
    named = [one for one in networks if not isinstance(one, Profile)]
    if like is None and (like_networks or len(named) < len(networks)):
        raise InputError(
            "--like-network, or a profile as a --network, needs --like. Name the workload's "
            "profile on another GPU type."
        )

    measurements = with_work_sizes(measurements, epoch_samples, tokens_per_sample, flops_per_sample)
    gpu_type = require_gpu_type(gpu) if gpu else gpu_type_of(measurements.device_name)

    costs = CollectiveCosts(named, measurements)
    points, emulated = _merged_points(measurements, costs)
    measured.require_one_layout(points, source)
    if emulated and coefficients_only:
        raise InputError("A profile of emulated points must keep them, to show what is measured.")
    observed = inference.Observations.of(points)
    max_knots = 1 if coefficients_only else inference.MAX_KNOTS
    model = measured.with_repeat_noise(inference.fit_model(observed, max_knots), points)
    for row, is_outlier in enumerate(inference.find_outliers(observed, model).tolist()):
        points[row] = points[row].model_copy(update={"outlier": is_outlier})
    coverage, packing = measured.coverage_of(observed.config), measured.packing_of(points)
    real = observed.config.take(observed.is_measured)

    gradient_bytes: float | None = measurements.gradient_bytes
    if parameters:
        gradient_bytes = _GRADIENT_BYTES_PER_PARAMETER * parameters
    sharding = _sharding(measurements, strategy, gradient_bytes)
    traffic_bytes = sharding.traffic_bytes if sharding else gradient_bytes
    middle_batch = (coverage.min_local_batch * coverage.max_local_batch) ** 0.5
    one_replica = ParallelConfig(coverage.replica_gpus, 1, middle_batch, tp=coverage.replica_gpus)
    step_s = float(model.times_s(one_replica.flattened())[0][0])
    if like:
        others = [like, *(one for one in (*networks, *like_networks) if isinstance(one, Profile))]
        require_transferable(others, coverage, is_emulated=bool(emulated))
        network = transfer_network(
            points, coverage, traffic_bytes, step_s, like, networks, like_networks
        )
    else:
        network = assume_network(
            measurements, coverage, named, traffic_bytes, step_s, is_sharded=bool(sharding)
        )
    assumptions = network.select(ASSUMPTION)
    if emulated:
        counts, links = sorted({point.gpus for point in emulated}), costs.sources(emulated)
        assumptions.insert(0, Diagnostic("fit.emulated", ASSUMPTION, counts=counts, links=links))
    if coverage.replica_gpus > 1:
        assumptions.append(Diagnostic("fit.whole_replicas", ASSUMPTION, gpus=coverage.replica_gpus))
    if packing and coverage.max_nodes > 1:
        assumptions.append(Diagnostic("fit.not_spread", ASSUMPTION))
    timed = measurements.all_reduce
    bandwidths = fitted_bandwidths(model, points, timed, traffic_bytes) if traffic_bytes else ()

    memory = measured.fit_memory(points, measurements, sharding)
    if min_gpus is None and sharding:
        min_gpus, notes = measured.fewest_gpus(points, measurements, memory)
        assumptions += notes
    elif min_gpus is None:
        min_gpus = min(point.replica_gpus for point in points)
    elif not 1 <= min_gpus <= coverage.min_gpus:
        raise InputError(
            f"--min-gpus must be from 1 to {coverage.min_gpus}, the fewest that were measured."
        )

    setup = measurements.setup
    device = setup.hardware.device if setup else measurements.points[0].device
    flags = {point.precision_flags for point in measurements.points} - {None}
    warnings = list(_profiler_warnings(measurements.points))
    if len(flags) > 1:
        warnings.append(Diagnostic("fit.mixed_precision_flags", WARNING))
    warnings += measured.repeat_warnings(points, device)
    warnings += [one for one in costs.diagnostics if one.severity == WARNING]
    parameters = int(parameters) if parameters else measurements.parameters
    flops_per_sample = measurements.flops_per_sample
    if (
        gpu_type
        and not flops_per_sample
        and (flops_per_sample := formula_flops(measurements, parameters))
    ):
        assumptions.append(Diagnostic("fit.formula_flops", ASSUMPTION))

    profile = Profile(
        name=measurements.name if name is None else name,
        source=source,
        fitted_by=f"elastic {__version__}",
        device=device,
        setup=setup,
        precision_flags=flags.pop() if len(flags) == 1 else None,
        parameters=parameters,
        trainable_parameters=measurements.trainable_parameters,
        flops_per_sample=flops_per_sample,
        gpu_type=gpu_type.name if gpu_type else None,
        coverage=coverage,
        real_coverage=measured.coverage_of(real) if emulated and len(real.gpus) else None,
        validation=inference.cross_validate(points, max_knots),
        model=model,
        points=() if coefficients_only else tuple(points),
        assumptions=(*measurements.assumptions, *sentences(assumptions)),
        warnings=tuple(dict.fromkeys([*sentences(warnings), *network.warnings])),
        gradient_bytes=gradient_bytes or network.gradient_bytes,
        inside_node=network.links.get(INSIDE),
        across_nodes=network.links.get(ACROSS),
        packing=packing,
        transfer=network.transfer,
        safe_batch=None if sharding else measured.safe_batch(points, measurements),
        min_gpus=min_gpus,
        sharding=sharding,
        batch_limits=measured.batch_limits(points, min_gpus, memory) if sharding else (),
        restart=max(measurements.restarts, key=lambda restart: restart.total_s, default=None),
        tokens_per_sample=measurements.tokens_per_sample,
        epoch_samples=measurements.epoch_samples,
        bandwidths=tuple(bandwidths),
        memory=memory,
        noise=None if noise is None else read_noise_table(Path(noise)),
    )
    return with_workload_of(profile, like) if like else profile


def _merged_points(
    measurements: Measurements, costs: CollectiveCosts
) -> tuple[list[MergedPoint], list[Point]]:
    """A point for each configuration, and the emulated ones among them. A real run comes first."""
    real = [point for point in measurements.points if point.basis == "measured"]
    ran = {point.config for point in real}
    emulated = [p for p in measurements.points if p.basis == "emulated" and p.config not in ran]
    points = [*measured.merge_repeats(real), *map(costs.merged, emulated)]
    if (setup := measurements.setup) and setup.workload.loader_workers:
        points = list(map(measured.behind_loaders, points))
    return sorted(points, key=lambda point: point.config), emulated


def _profiler_warnings(points: Sequence[Point]) -> Iterator[Diagnostic]:
    """What the profiler warned of, except noise, which the intervals already carry."""
    places_by_text = defaultdict(list)
    for point in points:
        for text in point.warnings:
            if not text.startswith("noisy"):
                devices = device_count(point.gpus, point.device, point.nodes)
                places_by_text[text].append(f"batch {point.local_batch} on {devices}")
    for text, places in places_by_text.items():
        yield Diagnostic("fit.flagged_points", WARNING, count=len(places), points=places, text=text)


def _sharding(
    measurements: Measurements, strategy: Strategy | None, gradient_bytes: float | None
) -> Sharding | None:
    """What FSDP moves and divides, or None under DDP. Only a table needs `strategy` to tell."""
    require_known("--strategy", strategy or "ddp", get_args(Strategy))
    if measurements.sharding or measurements.setup:
        made_with = "fsdp" if measurements.sharding else "ddp"
        if strategy not in (None, made_with):
            raise InputError(
                f"--strategy {strategy}: these are measurements of {made_with}. Drop it."
            )
    if measurements.sharding or strategy != "fsdp":
        return measurements.sharding
    if gradient_bytes is None:
        raise InputError("--strategy fsdp needs the model's size. Give it with --parameters.")
    return Sharding.usual(gradient_bytes, gradient_bytes)


@one_run()
def fit_files(
    files: Sequence[StrPath] = (),
    profiles: StrPath = DEFAULT_DIRECTORY,
    *,
    name: str | None = None,
    noise: StrPath | None = None,
    networks: Sequence[StrPath] = (),
    like: str | None = None,
    like_networks: Sequence[StrPath] = (),
    parameters: float | None = None,
    gpus_per_node: int | None = None,
    values: Speed | None = None,
    strategy: Strategy | None = None,
    min_gpus: int | None = None,
    gpu: str | None = None,
    epoch_samples: float | None = None,
    tokens_per_sample: float | None = None,
    flops_per_sample: float | None = None,
    on_warning: Callable[[str], None] = lambda message: None,
) -> list[Profile]:
    """Fit files of measurements and save their profiles, as `elastic fit` does.

    Nothing is saved unless every file can be fitted. `gpus_per_node` and `values` are as in
    `elastic.profiles.read_measurements`. `parameters`, `strategy`, `min_gpus`, `gpu`,
    `epoch_samples`, `tokens_per_sample` and `flops_per_sample` are as in `fit`.

    Args:
        files: Measurement files or tables. The default is every measurement file in `profiles`.
            A profile that was fitted with options is then kept, until its file changes.
        profiles: The folder in which the profiles are saved.
        name: The profile's name, for a single file. The default is the file's stem.
        noise: The path of a noise table. The default is `NAME.noise.csv` beside the file.
        like: The name of the same workload's profile on another GPU type. With it, each of
            `networks` and `like_networks` may also be the name of another workload's profile.
        on_warning: Is called with each warning, such as that a profile is a poor fit.

    Returns:
        The profiles, in the order of the files.
    """
    store = ProfileStore(profiles)
    paths = [Path(file) for file in files] or store.measurement_files()
    if not paths:
        raise InputError(
            f"There are no measurement files in {store.directory}. Run `elastic profile` first, "
            "or name a CSV: elastic fit FILE."
        )
    for_one_model = {"--name": name, "--noise": noise, "--parameters": parameters}
    for_one_model |= {"--min-gpus": min_gpus, "--like": like, "--epoch-samples": epoch_samples}
    for_one_model |= {"--tokens-per-sample": tokens_per_sample}
    for_one_model |= {"--flops-per-sample": flops_per_sample}
    options = for_one_model | {"--network": networks, "--like-network": like_networks}
    options |= {"--strategy": strategy, "--gpu": gpu}
    given = tuple(option for option, value in options.items() if value and option != "--name")
    for option, value in for_one_model.items():
        if value is not None and len(paths) > 1:
            raise InputError(
                f"{option} is for one model, and there are {len(paths)} files. Give one."
            )
    path_by_name: dict[str, Path] = {}
    for path in paths:
        own_name = name_of(path) if name is None else name
        if path_by_name.setdefault(own_name, path) != path:
            raise InputError(
                f"{path_by_name[own_name]} and {path} would both become {store.path(own_name)}. "
                "Fit them one at a time, with --name."
            )
    like_profile = None if like is None else store.load(like)
    if like_profile and like_profile.name in path_by_name:
        raise InputError(
            f"--like {like} is the profile that this fit would replace. Give another --name."
        )
    new_networks = [_load_network(store, one) if like else one for one in networks]
    old_networks = [_load_network(store, one) if like else one for one in like_networks]
    sources = [*paths, noise, *map(noise_beside, paths), *networks, *like_networks]
    for source in filter(None, sources):
        will_read(Path(source))
    for path in map(store.path, path_by_name):
        claim_output(f"The profile {path}", path, is_updated=True)

    fitted = []
    for own_name, path in path_by_name.items():
        measurements = read_measurements(path, gpus_per_node=gpus_per_node, values=values)
        if not measurements.points and not files and len(paths) > 1:
            on_warning(f"{path} has no points, so it is passed over.")
            continue
        digest = _digest_of(path)
        saved = None if files or given else _saved_profile(store, own_name)
        if saved and (earlier := saved.fitted_with):
            if earlier.source_sha256 == digest:
                fitted.append(saved)
                continue
            on_warning(
                f"{path} has changed, so {own_name} is fitted again, without the "
                f"{' and '.join(earlier.names)} that it had. Name the file to give them again."
            )
        profile = fit(
            measurements,
            name=own_name,
            source=path.name,
            noise=noise or noise_beside(path),
            networks=new_networks,
            like=like_profile,
            like_networks=old_networks,
            parameters=parameters,
            strategy=strategy,
            min_gpus=min_gpus,
            gpu=gpu,
            epoch_samples=epoch_samples,
            tokens_per_sample=tokens_per_sample,
            flops_per_sample=flops_per_sample,
        )
        fitted_with = FitOptions(names=given, source_sha256=digest) if given else None
        fitted.append(profile.model_copy(update={"fitted_with": fitted_with}))

    for profile in fitted:
        if (old := _saved_profile(store, profile.name)) and old.source != profile.source:
            on_warning(
                f"This replaces the profile {profile.name} that was fitted from {old.source}."
            )
        store.save(profile)
        if profile.is_poor or profile.warnings:
            for doubt in profile.doubts:
                on_warning(doubt)
    return fitted


def _digest_of(path: Path) -> str:
    """A digest of a file of measurements, and of any noise table beside it."""
    sources = [Path(one) for one in (path, noise_beside(path)) if one]
    return hashlib.sha256(
        b"".join(one.read_bytes() for one in sources if one.is_file())
    ).hexdigest()


def _saved_profile(store: ProfileStore, name: str) -> Profile | None:
    """The profile of this name in the folder. None if there is none, or it is damaged."""
    with suppress(InputError):
        return Profile.load(store.path(name))
    return None


def _load_network(store: ProfileStore, network: StrPath) -> Network:
    """The profile that `network` names, or `network` itself if it is another file or a preset."""
    name = str(network)
    if Path(network).exists():
        with suppress(InputError):
            return Profile.load(network)
        return network
    return store.load(name) if store.find([name]) and name.lower() not in PRESETS else network
