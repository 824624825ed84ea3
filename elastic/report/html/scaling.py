"""The pages of fitted profiles and of advice."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from elastic.common.diagnostics import ASSUMPTION, DOUBT, Diagnostic
from elastic.common.files import StrPath
from elastic.fit import Advice, Estimate, advise
from elastic.profiles import Profile
from elastic.profiles.measurements import MAX_GPUS, device_count
from elastic.report.advice import (
    PREDICTED,
    advice_grids,
    cpu_doubts,
    tips_in_words,
    verdict,
    with_interval,
)
from elastic.report.cautions import cautions
from elastic.report.grid import Grid
from elastic.report.html.choices import speedup_section, split_section
from elastic.report.html.curves import curve_sections
from elastic.report.html.page import Page, Section, write_page
from elastic.report.measurements import devices_heading
from elastic.report.profiles import accuracy_of, origin_of
from elastic.report.units import figure, percent, short_time

_LEAST_REACH_GPUS, _TIMES_MEASURED = 64, 4
_BASES = {
    "measured": "that very run was timed",
    "interpolated": "it lies between runs that were timed",
    "extrapolated": "it lies beyond those that were timed",
    "transferred": "it is carried over from the same workload on another GPU type",
    "assumed": "its communication comes from a model of the network",
}


def write_fit_report(
    profiles: Sequence[Profile], path: StrPath, *, command: str | None = None
) -> None:
    answer, sections, assumptions = list[str](), list[Section](), list[str]()
    for profile in profiles:
        advice = advise(profile, gpus=_counts(profile))
        doubts = [*profile.diagnostics, *cpu_doubts(profile.name, profile.device)]
        if {choice.basis for choice in advice.choices[1:]} == {"assumed"}:
            doubts.append(Diagnostic("report.assumed_network", DOUBT, name=profile.name))
        answer += [_headline(advice), accuracy_of(profile), *cautions(doubts)]
        own = [
            _table(profile, advice),
            *curve_sections(profile, advice.choices[-1].gpus),
            split_section(advice),
            speedup_section(advice),
        ]
        prefix = f"{profile.name}: " * (len(profiles) > 1)
        sections += [replace(section, title=prefix + section.title) for section in own]
        assumptions += [f"{prefix}{one}" for one in (*profile.assumptions, *_assumptions(profile))]
    page = Page(
        f"How {', '.join(profile.name for profile in profiles)} scale{'s' * (len(profiles) == 1)}",
        answer,
        "Figures are predicted, unless they are marked as measured. "
        + " ".join(f"The source of {profile.name}: {origin_of(profile)}." for profile in profiles),
        sections,
        assumptions,
    )
    write_page(page, path, command)


def _counts(profile: Profile) -> list[int]:
    """Powers of two, to well past the most that were measured."""
    measured = max(profile.coverage.max_gpus, 1)
    most = min(MAX_GPUS, max(_LEAST_REACH_GPUS, _TIMES_MEASURED * measured))
    return [profile.min_gpus, measured, *(2**n for n in range(most.bit_length()))]


def _table(profile: Profile, advice: Advice) -> Section:
    rows = []
    for c in advice.choices:
        step = profile.predict(c.gpus, c.nodes, c.local_batch)
        step_s = Estimate(float(step.step_time), float(step.low), float(step.high))
        rate = float(profile.throughput(c.gpus, c.nodes, c.batch))
        rates = Estimate(1, step_s.value / step_s.high, step_s.value / step_s.low).times(rate)
        rows.append(
            [
                f"{c.gpus:,}",
                c.basis,
                with_interval(c.speedup, lambda times: f"{times:.1f}"),
                with_interval(c.efficiency, lambda share: percent(share, 0)),
                with_interval(step_s, short_time),
                with_interval(rates, figure),
                f"{c.nodes:,}",
                f"{c.local_batch:,}" + f" x {c.passes}" * (c.passes > 1),
            ]
        )
    headers = ["basis", "speed-up", "efficiency", "step time", "samples/s", "nodes", "local batch"]
    bases = dict.fromkeys(choice.basis for choice in advice.choices)
    return Section(
        "Speed at each count",
        "Each count is at its best batch. In brackets are 90% intervals. The basis says what a "
        "step time rests on. " + " ".join(f"{one.title()}: {_BASES[one]}." for one in bases),
        grids=[Grid([devices_heading(profile.device), *headers], rows)],
    )


def _assumptions(profile: Profile) -> Iterator[Diagnostic]:
    """What the page adds to the profile's own. Those of `advise` name flags that it lacks."""
    per_node = device_count(profile.coverage.likely_gpus_per_node, profile.device)
    yield Diagnostic("report.assumed_node", ASSUMPTION, devices=per_node)
    if profile.noise is None:
        yield Diagnostic("report.no_noise_table", ASSUMPTION)
    if profile.min_gpus > 1:
        yield Diagnostic("report.fewest_gpus", ASSUMPTION, gpus=profile.min_gpus)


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
        *[Section("To try", notes=tips_in_words(advice))] * bool(advice.tips),
        speedup_section(advice, is_priced=True),
        Section("The choices", PREDICTED, grids=advice_grids(advice)),
        split_section(advice),
        *curve_sections(profile, advice.choices[-1].gpus),
    ]
    page = Page(
        f"Advice for {profile.name}",
        verdict(advice),
        f"The profile's source: {origin_of(profile)}. {accuracy_of(profile)}",
        sections,
        advice.select(ASSUMPTION),
    )
    write_page(page, path, command)
