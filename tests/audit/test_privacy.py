"""Pages name no user, whether outright or inside the name of something else."""

import re
from pathlib import Path

import made_up_site
import pytest

from elastic.clusters.privacy import Aliases
from elastic.traces import trace_from_columns


def aliases_of(users, accounts):
    count = len(users)
    trace = trace_from_columns(
        submit_time=[0] * count,
        duration=[1] * count,
        gpus=[1] * count,
        user=users,
        account=accounts,
    )
    return Aliases(trace, [])


@pytest.mark.parametrize(
    ("user", "account", "shown"),
    [
        ("zwicky", "Zwicky", "A"),
        ("zwicky", "pi_zwicky", "#1"),
        ("zwicky2", "ZwickyLab", "#1"),
        ("fritz.zwicky", "grp-zwicky-2026", "#1"),
        ("fzwicky", "zwicky_gpu", "#1"),
        ("zwickyf", "labzwicky", "#1"),
        ("müller", "ag_MÜLLER", "#1"),
        ("li", "li-group", "#1"),
        ("li", "lilab", "#1"),
        ("student", "hoffmann_hi,pi_hoffmann", "#1,#2"),
        ("u4711", "proj_u4711", "#1"),
        ("student", "def-noether", "#1"),
        ("li", "linguistics", "linguistics"),
        ("gen0", "genomics", "genomics"),
        ("gpu01", "gpu-users", "gpu-users"),
        ("7", "7", "7"),
    ],
)
def test_an_account_is_masked_if_it_holds_a_users_name(user, account, shown):
    assert aliases_of([user], [account]).of("account", account) == shown


def test_users_are_lettered_by_their_first_rows():
    aliases = aliases_of(["zoe", "bob", "zoe", "Bob"], ["x"] * 4)
    shown = [aliases.of("user", name) for name in ("zoe", "bob", "Bob", "ZOE", "eve")]
    assert shown == ["A", "B", "C", "A", "unnamed"]


def own_text(page):
    return Path(page).read_text().partition("<footer>")[0]


@pytest.fixture
def site(write):
    """The crowded account and one pool are named after their owners, and so is the folder."""

    def personal(text):
        for old, new in (("genomics", "pi_zwicky"), ("|gen", "|zwicky"), ("|vis0", "|noether")):
            text = text.replace(old, new)
        return text.replace("h100", "noetherlab")

    cluster = personal(made_up_site.cluster_file())
    write("zwicky1/noether.txt", personal(made_up_site.export(150)))
    write("today.toml", cluster)
    write("for-zwicky.toml", cluster.replace("max_gpus = 8", "max_gpus = 16"))
    return "zwicky1/noether.txt", "--cluster", "today.toml"


@pytest.mark.parametrize(
    "command",
    [
        "audit --workers 1 --price noetherlab=3",
        "compare --workers 1 --cluster for-zwicky.toml",
        "compare --workers 1 --no-search --seeds 1 --mix even --elastic-share 1",
        "replay",
    ],
)
def test_no_page_holds_a_users_name(elastic, site, command):
    name, *options = command.split()
    assert "zwicky" in elastic(name, *site, *options, "--report", "page.html").out
    assert re.findall(".{20}(?:zwicky|noether).{20}", own_text("page.html"), re.I) == []
    assert "language" in own_text("page.html")


def test_a_user_has_one_letter_on_every_page(elastic, site):
    def jobs_by_letter(page):
        rows = re.findall(r"<tr>(.*?)</tr>", own_text(page))
        cells = [re.sub("<[^>]+>", "|", row).replace(",", "").split("|") for row in rows]
        cells = [[cell for cell in row if cell] for row in cells]
        return {
            row[0]: next(cell for cell in row if cell.isdecimal())
            for row in cells
            if row and re.fullmatch("[A-Z]", row[0])
        }

    elastic("audit", *site, "--no-changes", "--report", "audit.html")
    elastic(
        "compare", *site, "--cluster", "for-zwicky.toml", "--workers", 1, "--report", "two.html"
    )
    on_audit, on_comparison = jobs_by_letter("audit.html"), jobs_by_letter("two.html")
    assert len(on_audit) == len(on_comparison) == 12
    assert on_audit == on_comparison
