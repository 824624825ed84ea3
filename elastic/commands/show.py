from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context

from elastic.commands import options
from elastic.common.errors import InputError

if TYPE_CHECKING:
    from elastic.profiles import Profile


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
    from elastic.profiles import ProfileStore
    from elastic.report import terminal
    from elastic.report.profiles import print_listing, print_profile, summary

    store = ProfileStore(profiles)
    if report and name is None:
        raise InputError("--report needs a profile to show. Name one or more.")
    options.check_outputs(report=report)
    if name is not None and others:
        _set_side_by_side([store.load(one) for one in (name, *others)], context, report, as_json)
        return
    if name is not None:
        profile = store.load(name)
        if report:
            from elastic.report.html import write_fit_report

            write_fit_report([profile], report, command=options.command_line(context))
            terminal.tell(f"Saved {report}")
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


def _set_side_by_side(
    profiles: "list[Profile]", context: Context, report: Path | None, as_json: bool
) -> None:
    from elastic.fit import side_by_side
    from elastic.report import terminal
    from elastic.report.alternatives import print_side_by_side

    found = side_by_side(profiles)
    if report:
        from elastic.report.html import write_side_by_side_report

        write_side_by_side_report(found, report, command=options.command_line(context))
        terminal.tell(f"Saved {report}")
    if as_json:
        for warning in (*found.warnings, *found.doubts):
            terminal.warn(warning)
        terminal.print_json(found.summary())
    else:
        print_side_by_side(found)
