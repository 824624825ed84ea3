from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from elastic.commands import options


def fit(
    files: Annotated[
        list[Path] | None,
        Argument(
            metavar="[FILE]...",
            show_default="every measurement file in --profiles",
            help="Files from `elastic profile`, or CSVs of gpus, nodes, local_batch, step_time.",
        ),
    ] = None,
    name: Annotated[
        str | None, Option(show_default="the file's stem", help="The profile's name.")
    ] = None,
    parameters: Annotated[
        float | None,
        Option(metavar="COUNT", help="The model's parameters, each with a 4-byte gradient."),
    ] = None,
    profiles: options.Profiles = options.PROFILES,
    as_json: options.AsJson = False,
) -> None:
    """Fit a scaling model to each file of measurements, and save it as a profile."""
    from elastic.fit import fit_files
    from elastic.profiles import ProfileStore
    from elastic.report import terminal
    from elastic.report.profiles import fit_summary, print_fit

    fitted = fit_files(files or (), profiles, name=name, parameters=parameters)
    if as_json:
        terminal.print_json([fit_summary(profile) for profile in fitted])
    for profile in fitted:
        if not as_json:
            print_fit(profile)
        terminal.tell(f"Saved {ProfileStore(profiles).path(profile.name)}")
