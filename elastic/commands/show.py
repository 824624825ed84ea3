"""`elastic show`: the list of profiles, one profile, or several side by side."""

from typing import Annotated

from typer import Argument, Context

from elastic.commands import options
from elastic.common.errors import InputError


def show(
    context: Context,
    name: Annotated[str | None, Argument(metavar="[NAME]", help="One profile to show.")] = None,
    others: Annotated[
        list[str] | None, Argument(metavar="[NAME...]", help="Others, to set beside it.")
    ] = None,
    report: options.Report = None,
    profiles: options.Profiles = options.PROFILES,
    as_json: options.AsJson = False,
) -> None:
    """List the profiles, show one with its provenance, or set several side by side."""
    from elastic.fit import side_by_side
    from elastic.profiles import ProfileStore
    from elastic.report import terminal
    from elastic.report.advice import print_side_by_side
    from elastic.report.profiles import print_listing, print_profile, summary

    store = ProfileStore(profiles)
    if report and name is None:
        raise InputError("--report needs a profile to show. Name one or more.")
    options.check_outputs(report=report)

    if name is None:
        own, listing = store.own_names(), []
        for known in dict.fromkeys(own + store.bundled_names()):
            try:
                listing.append((store.load(known), known not in own))
            except InputError as error:
                terminal.warn(str(error))
        if as_json:
            terminal.print_json([summary(one) | {"bundled": bundled} for one, bundled in listing])
        else:
            print_listing(listing)
    elif others:
        found = side_by_side([store.load(one) for one in (name, *others)])
        options.save_report(context, report, "write_side_by_side_report", found)
        if as_json:
            terminal.warn(*found.warnings, *found.doubts)
        terminal.print_result(found, print_side_by_side, as_json=as_json)
    else:
        profile = store.load(name)
        options.save_report(context, report, "write_fit_report", [profile])
        if as_json:
            terminal.print_json(profile.model_dump(mode="json"))
        else:
            print_profile(profile)
