"""From measurements to a profile."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from elastic import __version__
from elastic.errors import InputError
from elastic.files import StrPath
from elastic.fit.assumed import assume_communication
from elastic.fit.memory import fit_memory, safe_batch
from elastic.fit.noise_table import read_noise_table
from elastic.fit.posterior import MOST_KNOTS, fit_model
from elastic.fit.rows import merge_repeats, rows_of
from elastic.fit.validation import cross_validate, outliers
from elastic.profiles.equations import Layout
from elastic.profiles.measurements import Measurements
from elastic.profiles.profile import Coverage, Profile, layout_of
from elastic.profiles.readers import Speed, read_measurements
from elastic.profiles.store import DEFAULT_DIRECTORY, ProfileStore, name_of

_GRADIENT_BYTES_PER_PARAMETER = 4


def fit(
    measurements: Measurements,
    *,
    name: str | None = None,
    source: str = "measurements",
    noise: StrPath | None = None,
    networks: Sequence[StrPath] = (),
    parameters: float | None = None,
    coefficients_only: bool = False,
) -> Profile:
    """Fit a scaling model. Repeated configurations count once, at their median.

    `networks` are nccl-tests logs, measurement files or preset names, for the GPU counts that
    were not measured. With `coefficients_only` the profile keeps no row and no curve
    through the rows, so it can be shared where the measurements cannot.
    """
    if not measurements.points:
        raise InputError(f"{source}: there are no points to fit. Measure some, or remove it.")
    if parameters is not None and not (1 <= parameters <= 1e15 and parameters % 1 == 0):
        raise InputError(f"--parameters must be a count such as 25.6M, not {parameters:g}.")
    points = merge_repeats(measurements.points)
    rows = rows_of(points)
    most_knots = 1 if coefficients_only else MOST_KNOTS
    model = fit_model(rows, most_knots)
    coverage = _coverage(rows.at)
    middle, _ = layout_of(1, 1, (coverage.min_local_batch * coverage.max_local_batch) ** 0.5)
    communication = assume_communication(
        measurements,
        coverage,
        networks,
        _GRADIENT_BYTES_PER_PARAMETER * parameters if parameters else measurements.gradient_bytes,
        compute_s=float(model.times_s(middle)[0][0]),
    )
    flagged = (
        point.model_copy(update={"outlier": far})
        for point, far in zip(points, outliers(rows, model).tolist(), strict=True)
    )
    setup = measurements.setup
    return Profile(
        name=measurements.name if name is None else name,
        source=source,
        fitted_by=f"elastic {__version__}",
        device=setup.hardware.device if setup else measurements.points[0].device,
        setup=setup,
        coverage=coverage,
        validation=cross_validate(rows, most_knots),
        model=model,
        points=() if coefficients_only else tuple(flagged),
        assumptions=(*measurements.assumptions, *communication.assumptions),
        gradient_bytes=communication.gradient_bytes,
        inside_node=communication.inside_node,
        across_nodes=communication.across_nodes,
        safe_batch=safe_batch(points, measurements),
        memory=fit_memory(points, measurements),
        noise=None if noise is None else read_noise_table(Path(noise)),
    )


def fit_files(
    files: Sequence[StrPath] = (),
    profiles: StrPath = DEFAULT_DIRECTORY,
    *,
    name: str | None = None,
    noise: StrPath | None = None,
    networks: Sequence[StrPath] = (),
    parameters: float | None = None,
    gpus_per_node: int | None = None,
    values: Speed | None = None,
    on_warning: Callable[[str], None] = lambda message: None,
) -> list[Profile]:
    """Fit each file, or every measurement file in `profiles`, and save the profiles there.

    Nothing is saved unless every file can be fitted.
    """
    store = ProfileStore(profiles)
    paths = [Path(file) for file in files] or store.measurement_files()
    if not paths:
        raise InputError(
            f"There are no measurement files in {store.directory}. Run `elastic profile` first, "
            "or name a CSV: elastic fit FILE."
        )
    for option, value in (("--name", name), ("--noise", noise), ("--parameters", parameters)):
        if value is not None and len(paths) > 1:
            raise InputError(
                f"{option} is for one model, and there are {len(paths)} files. Give one."
            )
    by_name: dict[str, Path] = {}
    for path in paths:
        chosen = name_of(path) if name is None else name
        if by_name.setdefault(chosen, path) != path:
            raise InputError(
                f"{by_name[chosen]} and {path} would both become {store.path(chosen)}. "
                "Fit them one at a time, with --name."
            )
    fitted = []
    for chosen, path in by_name.items():
        measurements = read_measurements(path, gpus_per_node=gpus_per_node, values=values)
        if not (measurements.points or files) and len(paths) > 1:
            on_warning(f"{path} has no points, so it is passed over.")
            continue
        fitted.append(
            fit(
                measurements,
                name=chosen,
                source=path.name,
                noise=noise,
                networks=networks,
                parameters=parameters,
            )
        )
    for profile in fitted:
        with suppress(InputError):
            if (old := Profile.load(store.path(profile.name)).source) != profile.source:
                on_warning(f"This replaces the profile {profile.name} that was fitted from {old}.")
        store.save(profile)
        if profile.validation and profile.validation.is_poor:
            on_warning(
                f"The points of {profile.name} predict each other poorly. "
                "Measure more of them, on a machine that is doing nothing else."
            )
    return fitted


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
