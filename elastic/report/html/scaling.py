"""The pages of fitted profiles and of advice."""

from collections.abc import Sequence
from dataclasses import replace

from elastic.files import StrPath
from elastic.fit import Advice, advise
from elastic.profiles import Profile
from elastic.profiles.measurements import device_count
from elastic.report.advice import PREDICTED, advice_grids, verdict
from elastic.report.doubts import cautions, other_assumptions
from elastic.report.html.choices import speedup_section, split_section
from elastic.report.html.curves import curve_sections
from elastic.report.html.page import Page, Section, write_page
from elastic.report.profiles import accuracy_of, origin_of

_CPU = "measured on CPU workers, so none of its times is a GPU's"


def write_fit_report(
    profiles: Sequence[Profile], path: StrPath, *, command: str | None = None
) -> None:
    answer, sections, assumptions = list[str](), list[Section](), list[str]()
    for profile in profiles:
        advice = advise(profile)
        answer += [_headline(advice), accuracy_of(profile), *cautions(profile.doubts)]
        own = [*curve_sections(profile), split_section(advice), speedup_section(advice)]
        prefix = f"{profile.name}: " * (len(profiles) > 1)
        sections += [replace(section, title=prefix + section.title) for section in own]
        said = dict.fromkeys([*profile.assumptions, *other_assumptions(advice)])
        assumptions += [prefix + sentence for sentence in said]
    page = Page(
        f"How {', '.join(profile.name for profile in profiles)} scale{'s' * (len(profiles) == 1)}",
        answer,
        "Points are measured; lines and bars are predicted. "
        + " ".join(f"The source of {profile.name}: {origin_of(profile)}." for profile in profiles),
        sections,
        assumptions,
        [f"{profile.name} was {_CPU}." for profile in profiles if profile.device == "cpu"],
    )
    write_page(page, path, command)


def _headline(advice: Advice) -> str:
    """At the largest count that the measurements reach, or else the next."""
    first, *rest = advice.choices
    within = [choice for choice in rest if choice.basis in ("measured", "interpolated")]
    choice = (within[-1:] or rest or [first])[0]
    gain = choice.speedup.times(1 / first.speedup.value)
    return (
        f"{advice.profile} is predicted to train {gain.value:.1f} ({gain.low:.1f} to "
        f"{gain.high:.1f}) times as fast on {device_count(choice.gpus, advice.device)} as on "
        f"{first.gpus}, at batch {choice.batch:,} (basis: {choice.basis})."
    )


def write_advice_report(
    advice: Advice, profile: Profile, path: StrPath, *, command: str | None = None
) -> None:
    sections = [
        speedup_section(advice, is_priced=True),
        Section("The choices", PREDICTED, grids=advice_grids(advice)),
        split_section(advice),
        *curve_sections(profile),
    ]
    page = Page(
        f"Advice for {profile.name}",
        verdict(advice),
        f"The profile's source: {origin_of(profile)}. {accuracy_of(profile)}",
        sections,
        other_assumptions(advice),
        [f"{profile.name} was {_CPU}."] * (profile.device == "cpu"),
    )
    write_page(page, path, command)
