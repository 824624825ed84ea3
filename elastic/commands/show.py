from typing import Annotated

from typer import Argument

from elastic.commands import options
from elastic.errors import InputError


def show(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="One profile to show.")] = None,
    profiles: options.Profiles = options.PROFILES,
    as_json: options.AsJson = False,
) -> None:
    """List the profiles, or show one with its provenance."""
    from elastic.profiles import ProfileStore
    from elastic.report import terminal
    from elastic.report.profiles import print_listing, print_profile, summary

    store = ProfileStore(profiles)
    if name is not None:
        profile = store.load(name)
        if as_json:
            terminal.print_json(profile.model_dump(mode="json"))
        else:
            print_profile(profile)
        return

    own, listing = store.own_names(), []
    for known in dict.fromkeys(own + store.bundled_names()):
        try:
            listing.append((store.load(known), known not in own))
        except InputError as error:
            terminal.warn(str(error))
    if as_json:
        terminal.print_json(
            [summary(profile) | {"bundled": bundled} for profile, bundled in listing]
        )
    else:
        print_listing(listing)
