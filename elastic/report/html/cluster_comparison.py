"""The page of today's cluster against proposed ones."""

from dataclasses import replace
from pathlib import Path

from elastic.audit.privacy import renamed_groups
from elastic.compare import ClusterComparison
from elastic.files import StrPath
from elastic.report import cluster_comparison as words
from elastic.report.doubts import not_among
from elastic.report.html.page import Page, Section, write_page
from elastic.report.replay import skip_notes

_ROWS = 30


def write_cluster_comparison_report(
    found: ClusterComparison, path: StrPath, *, user_names: bool = False, command: str | None = None
) -> None:
    if not user_names:
        found, command = _without_user_names(found), command and found.aliases.in_paths(command)
    caption = "Those that gain the most time in all come first, and those that lose the most last."
    sections = [
        Section(f"With {one.name}", caption, grids=list(words.by_group(one.groups, _ROWS)))
        for one in found.proposals
    ]
    answer = words.answer(found)
    warnings = not_among(answer, found.warnings)
    page = Page(
        f"A change to the cluster: {Path(found.source).name}",
        answer,
        words.basis_of(found),
        [Section("All jobs", grids=[words.totals(found)]), *sections],
        found.assumptions,
        [*skip_notes(found.skipped_by_reason, found.jobs), *warnings],
    )
    write_page(page, path, command)


def _without_user_names(found: ClusterComparison) -> ClusterComparison:
    aliases = found.aliases
    today, *proposals = (
        replace(one, name=aliases.in_paths(one.name), groups=renamed_groups(one.groups, aliases))
        for one in (found.today, *found.proposals)
    )
    return replace(
        found,
        source=aliases.in_paths(found.source),
        today=today,
        proposals=proposals,
        assumptions=aliases.in_texts(found.assumptions),
        warnings=aliases.in_texts(found.warnings),
    )
