"""From measurements to a profile."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import get_args

from elastic import __version__
from elastic.common.diagnostics import ASSUMPTION, WARNING, Diagnostic, sentences
from elastic.common.errors import InputError, require_known
from elastic.common.files import StrPath
from elastic.fit.assumed import assume_communication
from elastic.fit.bandwidth import bandwidths
from elastic.fit.memory import batch_limits, fewest_gpus, fit_memory, safe_batch
from elastic.fit.noise_table import read_noise_table
from elastic.fit.posterior import MOST_KNOTS, fit_model
from elastic.fit.repeats import about_repeats, with_scatter
from elastic.fit.rows import merge_repeats, rows_of
from elastic.fit.transfer import Network, Target, transfer_communication, with_workload_of
from elastic.fit.validation import cross_validate, outliers
from elastic.profiles.equations import Layout
from elastic.profiles.measurements import Measurements, Point, Sharding, Strategy, device_count
from elastic.profiles.packing import Packing
from elastic.profiles.profile import Coverage, Profile, layout_of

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
) -> Profile:
    """Fit a scaling model. Repeated configurations count once, at their median.

    `networks` are nccl-tests logs, measurement files or preset names, for the GPU counts that
    were not measured. With `coefficients_only` the profile keeps no row and no curve
    through the rows, so it can be shared where the measurements cannot.

    `like` is the same workload on another GPU type, from which those counts are then transferred.
    `like_networks` are of that type. Both lists may then hold other workloads' profiles too.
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
    points = merge_repeats(measurements.points)
    rows = rows_of(points)
    most_knots = 1 if coefficients_only else MOST_KNOTS
    model = with_scatter(fit_model(rows, most_knots), points)
    coverage = _coverage(rows.at)
    middle, _ = layout_of(1, 1, (coverage.min_local_batch * coverage.max_local_batch) ** 0.5)
    gradient_bytes = (
        _GRADIENT_BYTES_PER_PARAMETER * parameters if parameters else measurements.gradient_bytes
    )
    sharding = _sharding(measurements, strategy, gradient_bytes)
    traffic_bytes = sharding.traffic_bytes if sharding else gradient_bytes
    compute_s, transfer = float(model.times_s(middle)[0][0]), None
    if like:
        target = Target(points, coverage, traffic_bytes, compute_s)
        communication, transfer = transfer_communication(target, like, networks, like_networks)
    else:
        communication = assume_communication(
            measurements, coverage, named, traffic_bytes, compute_s
        )
    memory, of_memory = fit_memory(points, measurements, sharding), list[Diagnostic]()
    if min_gpus is None:
        min_gpus, of_memory = fewest_gpus(points, measurements, memory) if sharding else (1, [])
    elif not 1 <= min_gpus <= coverage.min_gpus:
        raise InputError(
            f"--min-gpus must be from 1 to {coverage.min_gpus}, the fewest that were measured."
        )
    flagged = (
        point.model_copy(update={"outlier": far})
        for point, far in zip(points, outliers(rows, model).tolist(), strict=True)
    )
    packing = Packing.of(rows.at)
    assumptions = communication.select(ASSUMPTION)
    if packing and coverage.max_nodes > 1:
        assumptions.append(Diagnostic("fit.not_spread", ASSUMPTION))
    setup = measurements.setup
    device = setup.hardware.device if setup else measurements.points[0].device
    flags = list({point.precision_flags for point in measurements.points} - {None})
    warnings = [
        *_warnings(measurements.points, are_flags_mixed=len(flags) > 1),
        *about_repeats(points, device),
    ]
    profile = Profile(
        name=measurements.name if name is None else name,
        source=source,
        fitted_by=f"elastic {__version__}",
        device=device,
        setup=setup,
        precision_flags=flags[0] if len(flags) == 1 else None,
        parameters=int(parameters) if parameters else measurements.parameters,
        coverage=coverage,
        validation=cross_validate(points, most_knots),
        model=model,
        points=() if coefficients_only else tuple(flagged),
        assumptions=(*measurements.assumptions, *sentences(assumptions + of_memory)),
        warnings=(*sentences(warnings), *communication.warnings),
        gradient_bytes=gradient_bytes or communication.gradient_bytes,
        inside_node=communication.inside_node,
        across_nodes=communication.across_nodes,
        packing=packing,
        transfer=transfer,
        safe_batch=None if sharding else safe_batch(points, measurements),
        min_gpus=min_gpus,
        sharding=sharding,
        batch_limits=batch_limits(points, min_gpus, memory) if sharding else (),
        restart=max(measurements.restarts, key=lambda restart: restart.total_s, default=None),
        tokens_per_sample=measurements.tokens_per_sample,
        epoch_samples=measurements.epoch_samples,
        bandwidths=tuple(
            bandwidths(model, points, measurements.all_reduce, traffic_bytes)
            if traffic_bytes
            else ()
        ),
        memory=memory,
        noise=None if noise is None else read_noise_table(Path(noise)),
    )
    return with_workload_of(profile, like) if like else profile


def _warnings(points: Sequence[Point], *, are_flags_mixed: bool) -> Iterator[Diagnostic]:
    """What the profiler warned of, but for noise, which the intervals already carry."""
    told = defaultdict(list)
    for point in points:
        for warning in (one for one in point.warnings if not one.startswith("noisy")):
            where = device_count(point.gpus, point.device, point.nodes)
            told[warning].append(f"batch {point.local_batch} on {where}")
    for text, places in told.items():
        yield Diagnostic("fit.flagged_points", WARNING, count=len(places), points=places, text=text)
    if are_flags_mixed:
        yield Diagnostic("fit.mixed_precision_flags", WARNING)


def _sharding(
    measurements: Measurements, strategy: Strategy | None, gradient_bytes: float | None
) -> Sharding | None:
    require_known("--strategy", strategy or "ddp", get_args(Strategy))
    made_with = "fsdp" if measurements.sharding else "ddp" if measurements.setup else strategy
    if strategy not in (None, made_with):
        raise InputError(f"--strategy {strategy}: these are measurements of {made_with}. Drop it.")
    if measurements.sharding or strategy != "fsdp":
        return measurements.sharding
    if gradient_bytes is None:
        raise InputError("--strategy fsdp needs the model's size. Give it with --parameters.")
    return Sharding.usual(gradient_bytes)


def _coverage(at: Layout) -> Coverage:
    return Coverage(
        min_local_batch=int(at.local_batch.min()),
        max_local_batch=int(at.local_batch.max()),
        min_gpus=int(at.gpus.min()),
        max_gpus_per_node=at.per_node.max(),
        max_gpus_on_one_node=int(at.gpus[at.nodes == 1].max(initial=0)),
        max_gpus_across_nodes=int(at.gpus[at.nodes > 1].max(initial=0)),
        max_nodes=int(at.nodes.max()),
    )
