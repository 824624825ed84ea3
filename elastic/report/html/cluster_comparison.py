"""The page of today's cluster against proposed ones."""

from dataclasses import replace
from pathlib import Path

from elastic.audit.privacy import renamed_groups
from elastic.common.diagnostics import NOTICE
from elastic.common.files import StrPath
from elastic.compare import ClusterComparison
from elastic.report import cluster_comparison as words
from elastic.report.cautions import skip_notices
from elastic.report.html.page import Page, Section, write_page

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
    page = Page(
        f"A change to the cluster: {Path(found.source).name}",
        words.answer(found),
        words.basis_of(found),
        [Section("All jobs", grids=[words.totals(found)]), *sections],
        found.assumptions,
        [*skip_notices(found.skipped_by_reason, found.jobs), *found.select(NOTICE)],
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
        diagnostics=aliases.in_diagnostics(found.diagnostics),
    )
