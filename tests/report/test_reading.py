"""Pages can be read on a phone, on paper, by touch and by hovering."""

from pathlib import Path

import pytest

from elastic.report.grid import Grid
from elastic.report.html import write_replay_report
from elastic.report.html.page import Page, Section, write_page
from elastic.sched import replay
from elastic.traces import read_trace

PHONE = {"viewport": {"width": 390, "height": 700}, "has_touch": True, "is_mobile": True}
A4_PX = 718
LONG = "a_name_that_never_ends_" * 8
LINES = ["sacctmgr modify account 'a<b>' set GrpTRES=gres/gpu=32", "  scontrol reconfigure"]
DATED = """job_id,submit_time,duration,gpus
wide,2025-03-03T08:00:00Z,14400,8
next,2025-03-03T09:00:00Z,3600,4
last,2025-03-03T10:00:00Z,3600,4
"""
RANGES = "[...document.querySelectorAll('.chart')].map(one => one.layout.xaxis.range)"


@pytest.fixture
def tables():
    figures = [f"{1_234_567 + at:,} MB" for at in range(12)]
    grids = [
        Grid(["category", *["largest peak"] * 12], [[LONG, *figures], ["b", *figures]], left=1),
        Grid(["workload", "agent", LONG, *"abcdefghijk"], [["etl", "hpa", *figures]], left=2),
        Grid(["change", "gain"], [["Raise the limit of this account. " * 6, "42%"]], left=1),
    ]
    page = Page(LONG, [LONG], "", [Section(LONG, grids=grids, code=LINES)], [])
    write_page(page, "tables.html", None)
    return "tables.html"


@pytest.fixture
def dated(write):
    trace = read_trace(write("log.csv", DATED))
    outcome = replay(trace, "fifo", gpus=8, restart_delay_s=0, timeline=True)
    write_replay_report(outcome, "dated.html")
    return "dated.html"


def edges(locator):
    box = locator.bounding_box()
    return box["x"], box["x"] + box["width"]


def spot(page, chart, across, down):
    area = page.locator(".chart .nsewdrag").nth(chart)
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    return box["x"] + across * box["width"], box["y"] + down * box["height"]


def swipe(page, x, y, dx, dy):
    send = page.context.new_cdp_session(page).send
    for step in range(11):
        points = [{"x": x + dx * step / 10, "y": y + dy * step / 10}]
        kind = "touchMove" if step else "touchStart"
        send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def test_tables_keep_their_names_and_figures_on_a_phone(tables, opened):
    page = opened(tables, **PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    wide, paired, wordy = (grid.locator("td") for grid in page.locator(".grid").all())
    assert max(edges(wide.nth(1))[1], edges(wordy.nth(1))[1]) < 390
    page.evaluate("document.querySelectorAll('.grid').forEach(grid => grid.scrollLeft = 1e4)")
    for cells in ([wide.nth(0), wide.nth(12)], [paired.nth(0), paired.nth(1), paired.nth(13)]):
        sides = [round(side) for cell in cells for side in edges(cell)]
        assert [0, *sides, 390] == sorted([0, *sides, 390])


def test_print_loses_no_column(tables, opened):
    page = opened(tables, viewport={"width": A4_PX, "height": 1000})
    page.emulate_media(media="print")
    assert all(edges(table)[1] <= A4_PX for table in page.locator("table").all())


def test_commands_are_copied_as_they_are(tables, opened):
    page = opened(tables, permissions=["clipboard-read"])
    page.click("text=Copy")
    assert page.evaluate("navigator.clipboard.readText()") == "\n".join(LINES)


def test_charts_fit_the_paper_and_then_the_screen_again(dated, opened):
    page = opened(dated)
    page.evaluate(
        "addEventListener('beforeprint', () => window.printed = "
        "[...document.querySelectorAll('.main-svg')].map(one => +one.getAttribute('width')))"
    )
    before = edges(page.locator(".main-svg").first)
    page.pdf(format="A4")
    assert max(page.evaluate("printed")) <= A4_PX
    assert edges(page.locator(".main-svg").first) == before


def test_a_swipe_scrolls_the_page_and_only_a_sideways_one_zooms(dated, opened):
    page = opened(dated, **PHONE)
    whole = page.evaluate(RANGES)
    swipe(page, *spot(page, 0, 0.3, 0.5), 100, 0)
    holdings, queue, _ = zoomed = page.evaluate(RANGES)
    assert holdings == queue != whole[0]

    x, y = spot(page, 0, 0.5, 0.8)
    top = page.evaluate("scrollY")
    swipe(page, x, y, 0, -150)
    page.wait_for_function("top => scrollY > top + 100", arg=top)
    assert page.evaluate(RANGES) == zoomed


def test_a_tap_shows_a_hover(dated, opened):
    page = opened(dated, **PHONE)
    page.touchscreen.tap(*spot(page, 0, 0.2, 0.6))
    assert "job wide" in page.wait_for_selector(".hovertext").text_content()


def test_the_charts_over_time_zoom_together(dated, opened):
    page = opened(dated)
    whole = page.evaluate(RANGES)
    page.mouse.move(*spot(page, 1, 0.25, 0.5))
    page.mouse.down()
    page.mouse.move(*spot(page, 1, 0.5, 0.5), steps=4)
    page.mouse.up()
    holdings, queue, completion = page.evaluate(RANGES)
    assert (holdings, completion) == (queue, whole[2])
    assert holdings[0].startswith("2025-03-03 09:1")

    page.locator(".chart").first.locator("[data-title='Reset axes']").dispatch_event("click")
    assert page.evaluate(RANGES) == whole


def test_hovers_give_values_and_dates_in_utc_wherever_they_are_read(dated, opened):
    page = opened(dated, timezone_id="Asia/Tokyo")
    assert "peaked at 2 jobs, at 2025-03-03 10:00 UTC" in page.inner_text(".more")
    for where, lines in (
        (
            (0, 0.1, 0.5),
            ["job wide", "GPUs: up to 8", "from 2025-03-03 08:00 UTC", "to 2025-03-03 12:00 UTC"],
        ),
        ((1, 0.2, 0.53), ["fifo", "1 waiting", "2025-03-03 09:00 UTC"]),
    ):
        page.mouse.move(*spot(page, *where))
        shown = page.locator(".chart").nth(where[0]).locator(".hovertext .line")
        shown.first.wait_for()
        assert shown.all_text_contents()[: len(lines)] == lines


def test_the_home_folder_is_not_named(monkeypatch):
    monkeypatch.setenv("HOME", "/home/alice")
    page = Page("", ["/home/alice/log, line 2"], "", [], ["/home/alice/profiles/ has none"])
    write_page(page, "page.html", "elastic replay '/home/alice/a log' --truth=/home/alice/t")
    text = Path("page.html").read_text()
    assert "/alice" not in text
    assert "replay ~/&#39;a log&#39; --truth=~/t" in text
