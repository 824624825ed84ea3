"""Fitting files of measurements, and saving their profiles."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from elastic.common.errors import InputError
from elastic.common.files import StrPath, claim_output, one_run, will_read
from elastic.fit import presets
from elastic.fit.fitting import fit
from elastic.fit.transfer import Network
from elastic.profiles.measurements import Strategy
from elastic.profiles.profile import Profile
from elastic.profiles.readers import Speed, read_measurements
from elastic.profiles.store import DEFAULT_DIRECTORY, ProfileStore, name_of, noise_beside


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
    on_warning: Callable[[str], None] = lambda message: None,
) -> list[Profile]:
    """Fit each file, or every measurement file in `profiles`, and save the profiles there.

    Nothing is saved unless every file can be fitted. `like` names the same workload's profile on
    another GPU type. With it, a network may also be the name of another workload's profile.
    """
    store = ProfileStore(profiles)
    paths = [Path(file) for file in files] or store.measurement_files()
    if not paths:
        raise InputError(
            f"There are no measurement files in {store.directory}. Run `elastic profile` first, "
            "or name a CSV: elastic fit FILE."
        )
    of_one = {"--name": name, "--noise": noise, "--parameters": parameters, "--min-gpus": min_gpus}
    of_one["--like"] = like
    for option, value in of_one.items():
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
    other = None if like is None else store.load(like)
    if other and other.name in by_name:
        raise InputError(
            f"--like {like} is the profile that this fit would replace. Give another --name."
        )
    ours, theirs = (
        [_network(store, one) if other else one for one in given]
        for given in (networks, like_networks)
    )
    for source in filter(
        None, [*paths, noise, *map(noise_beside, paths), *networks, *like_networks]
    ):
        will_read(Path(source))
    for path in map(store.path, by_name):
        claim_output(f"The profile {path}", path, is_updated=True)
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
                noise=noise or noise_beside(path),
                networks=ours,
                like=other,
                like_networks=theirs,
                parameters=parameters,
                strategy=strategy,
                min_gpus=min_gpus,
            )
        )
    for profile in fitted:
        with suppress(InputError):
            if (old := Profile.load(store.path(profile.name)).source) != profile.source:
                on_warning(f"This replaces the profile {profile.name} that was fitted from {old}.")
        store.save(profile)
        for doubt in profile.doubts if profile.is_poor or profile.warnings else ():
            on_warning(doubt)
    return fitted


def _network(store: ProfileStore, network: StrPath) -> Network:
    """The profile that it names, unless it is a log, a measurement file or a preset."""
    name = str(network)
    if Path(network).exists():
        with suppress(InputError):
            return Profile.load(network)
        return network
    is_preset = name.lower() in presets.INSIDE_NODE | presets.ACROSS_NODES
    return store.load(name) if store.find([name]) and not is_preset else network
