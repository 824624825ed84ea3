"""The page of today's cluster against proposed ones."""

from pathlib import Path

from elastic.common.diagnostics import NOTICE
from elastic.common.files import StrPath
from elastic.compare import ClusterComparison
from elastic.report.cautions import skip_notices
from elastic.report.html.page import Page, Section, write_page
from elastic.report.html.privacy import masked
from elastic.report.what_if import answer, basis_of, clusters_grid, effect_grids

_MAX_GROUPS = 30


def write_cluster_comparison_report(
    found: ClusterComparison, path: StrPath, *, user_names: bool = False, command: str | None = None
) -> None:
    """Write the page of a comparison of clusters, as one HTML file that works offline.

    Args:
        found: What `compare_clusters` gave.
        path: The file to write.
        user_names: Whether to name users. Otherwise they are A, B and so on, and whatever is named
            after one is #1, #2 and so on.
        command: The command line to show at the foot.
    """
    if not user_names:
        found, command = masked(found, command)
    caption = "Those that gain the most time in all come first, and those that lose the most last."
    sections = [Section("All jobs", grids=[clusters_grid(found)])]
    for proposal in found.proposals:
        grids = list(effect_grids(proposal.groups, _MAX_GROUPS))
        sections.append(Section(f"With {proposal.name}", caption, grids=grids))
    title = f"A change to the cluster: {Path(found.source).name}"
    notices = [*skip_notices(found.skipped_by_reason, found.jobs), *found.select(NOTICE)]
    page = Page(title, answer(found), basis_of(found), sections, found.assumptions, notices)
    write_page(page, path, command)
