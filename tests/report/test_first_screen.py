"""Every answer opens with one verdict of few figures, and a page with one chart."""

import re
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
CAMPUS = f"{EXAMPLES}/campus.txt --cluster {EXAMPLES}/cluster.toml --workers 1"
COMMANDS = {
    "audit": f"audit {CAMPUS}",
    "counted": f"audit {CAMPUS} --no-changes",
    "compare": f"compare {EXAMPLES}/log.csv --workers 1 --seeds 1 --no-search",
    "clusters": f"compare {CAMPUS} --cluster {EXAMPLES}/cluster.toml",
    "replay": f"replay {EXAMPLES}/log.csv",
    "advise": "advise a100-resnet50",
    "estimate": f"estimate {EXAMPLES}/llama-8b --gpu h100",
    "size": f"size {EXAMPLES}/usage.csv",
    "bench": "bench --classes etl,queries --hours 0.2 --seeds 2 --agents spark,planner --workers 1",
}
PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_the_first_screen_has_the_verdict_and_a_chart(command, elastic, opened):
    verdict = elastic(*command.split(), "--report", "page.html").out.splitlines()[0]
    assert len(re.findall(r"(?<![\w.-])\d[\d,.]*", verdict)) <= 3, verdict
    assert len(verdict.split()) <= 40
    page = opened("page.html", viewport={"width": 1280, "height": 800})
    shown = page.locator(".answer p").all_inner_texts()
    assert shown[0] == verdict
    assert [line[:9] for line in shown[1:]] in ([], ["Caution: "])
    chart = page.locator(".chart").first.bounding_box()
    assert chart["y"] + chart["height"] <= 800


def test_a_table_shows_that_it_scrolls_until_its_end(elastic, opened):
    elastic(*COMMANDS["counted"].split(), "--report", "page.html")
    page = opened("page.html", **PHONE)
    narrow, wide = page.locator(".scroller").all()[:2]
    assert (narrow.locator(".hint").is_visible(), wide.locator(".hint").is_visible()) == (
        False,
        True,
    )
    wide.locator(".grid").evaluate("grid => grid.scrollLeft = 1e4")
    wide.locator(".hint").wait_for(state="hidden")


def test_printing_straight_after_loading_leaves_no_chart_blank(elastic, browser):
    elastic(*COMMANDS["size"].split(), "--report", "page.html")
    page = browser.new_page(offline=True)
    page.add_init_script(
        """addEventListener("DOMContentLoaded", () => {
          dispatchEvent(new Event("beforeprint"));
          window.marks = [...document.querySelectorAll(".chart")]
            .map(chart => chart.querySelectorAll(".trace path").length);
        })"""
    )
    page.goto(Path("page.html").resolve().as_uri())
    marks = page.evaluate("marks")
    page.close()
    assert len(marks) > 3
    assert all(marks)


def test_each_change_is_copied_by_itself(elastic, opened):
    elastic(*COMMANDS["audit"].split(), "--report", "page.html")
    page, copied = opened("page.html", permissions=["clipboard-read"]), []
    for button in page.locator("text=Copy").all()[:2]:
        button.click()
        copied.append(page.evaluate("navigator.clipboard.readText()").rpartition("=")[2])
    assert copied == ["-1'", "16'"]
