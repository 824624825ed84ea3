"""The HTML pages, in headless Chromium with no network."""

import json
import re
from pathlib import Path

import numpy as np
import plotly.graph_objects as go
import pytest

from elastic.report.html import write_replay_report
from elastic.sched import replay
from elastic.traces import trace_from_columns

EXAMPLES = Path(__file__).parents[2] / "examples"
NAMES = ["<script>alert(1)</script>", "[red]", "=1+1", '<a href="x">%{y}&amp;</a>', "<!--"]


def charts_in(path):
    """Checked against Plotly's schema, which a browser would pass over in silence."""
    specs = re.findall(r'<script type="application/json">(.*?)</script>', Path(path).read_text())
    return [go.Figure(json.loads(spec)) for spec in specs]


def test_fit_shows_what_was_measured_on_its_curves(elastic, opened):
    fitted = elastic("fit", EXAMPLES / "timings.csv", "--name", "<b>mine", "--report", "fit.html")
    assert fitted.status == 0
    page = opened("fit.html")
    assert page.inner_text("h1") == "How <b>mine scales"
    assert page.inner_text("pre").endswith("--name '<b>mine' --report fit.html")
    assert {"Where a step's time goes", "Speed-up against cost", "Assumptions"} <= set(
        page.locator("h2").all_inner_texts()
    )

    by_batch = charts_in("fit.html")[1].data
    measured = np.genfromtxt(EXAMPLES / "timings.csv", delimiter=",", names=True)
    dots = sorted(y for series in by_batch if series.mode == "markers" for y in series.y)
    assert dots == pytest.approx(sorted(1e3 * measured["step_time"]))
    band, curve = by_batch[:2]
    low, high = np.split(np.array(band.y), 2)
    assert ((low < curve.y) & (curve.y < high[::-1])).all()


def test_advice_marks_its_recommendation(elastic):
    advice = elastic("advise", "a100-resnet50", "--batch", 256, "--report", "a.html", "--json").json
    (chosen,) = [c for c in advice["choices"] if c["gpus"] == advice["recommendation"]["gpus"]]
    ring = charts_in("a.html")[0].data[1]
    assert (*ring.x, *ring.y) == pytest.approx(
        (chosen["speedup"]["value"], chosen["cost"]["value"]), rel=1e-5
    )


def test_cpu_timings_are_not_shown_as_a_gpus(elastic):
    assert elastic("advise", "cpu-alexnet-cifar100", "--report", "a.html").status == 0
    assert "GPU" not in "".join(figure.to_json() for figure in charts_in("a.html"))


def test_names_stay_text_everywhere(elastic, write, opened):
    rows = [f"{name}\t{at}\t{600 - at}\t8\t{name}" for at, name in enumerate(NAMES)]
    log = write("<i>log", "\n".join(["job_id\tsubmit_time\tduration\tgpus\tmodel", *rows]))
    found = elastic(
        "replay",
        log,
        "--policy",
        "fifo",
        "--gpus",
        8,
        "--report",
        "r.html",
        "--jobs-out",
        "jobs.csv",
    )
    assert all(name in found.err for name in NAMES)
    assert "\n'=1+1," in Path("jobs.csv").read_text()

    page = opened("r.html")
    assert page.inner_text("h1") == "Replay of <i>log"
    assert all(name in page.inner_text("ul >> nth=-1") for name in NAMES)
    holdings = page.locator(".chart").first
    assert holdings.locator(".legendtext").all_text_contents()[:5] == [f"job {n}" for n in NAMES]
    area = holdings.locator(".nsewdrag").bounding_box()
    page.mouse.move(area["x"] + 0.1 * area["width"], area["y"] + 0.5 * area["height"])
    assert NAMES[0] in page.wait_for_selector(".hovertext").text_content()
    assert page.locator("a, i").count() == 0


def test_a_comparison_has_its_answer_and_its_curves(elastic, opened):
    found = elastic(
        "compare", EXAMPLES / "log.csv", "--workers", 1, "--seeds", 1, "--report", "c.html"
    )
    page = opened("c.html")
    assert page.inner_text(".answer p >> nth=0") == found.out.splitlines()[0]
    by_share, capacity, assumptions, lending, completion, queue, *holdings = charts_in("c.html")
    assert [series.name for series in capacity.data] == [
        "today (slurm)",
        "elastic scheduling (greedy)",
        "elastic scheduling (greedy), cautious",
        "target",
    ]
    assert [len(figure.data[0].y) for figure in (by_share, assumptions, lending)] == [6, 8, 3]
    assert [len(figure.data) for figure in (completion, queue)] == [3, 6]
    assert [sum(one.fill == "toself" for one in figure.data) for figure in holdings] == [40, 40]


def test_a_page_of_a_large_log_stays_small(opened):
    random, count = np.random.default_rng(0), 151_816
    trace = trace_from_columns(
        submit_time=random.uniform(0, 1e7, count).round(),
        duration=random.lognormal(6, 2, count).round(),
        gpus=random.choice([1, 2, 8], count),
    )
    write_replay_report(replay(trace, "fifo", timeline=True), "large.html")
    assert Path("large.html").stat().st_size < 6e6
    assert opened("large.html").locator("*").count() < 3000


@pytest.mark.parametrize("row", ["0,0,1", "0,5,0", "1700000000,1e-5,1"])
def test_a_page_of_next_to_nothing(elastic, write, row):
    write("log", f"submit_time,duration,gpus\n{row}\n")
    options = ["log", "--restart-delay", 0, "--report", "r.html"]
    assert elastic("replay", *options).status == 0
    compared = elastic("compare", *options, "--workers", 1, "--seeds", 1)
    assert compared.refused("no GPU") if row.endswith("0") else charts_in("r.html")


def test_size_marks_the_chosen_point_on_the_waste_curve(elastic, write, opened):
    quoted = [name.replace('"', '""') for name in NAMES]
    rows = "".join(f'"{name}",{mb},60\n' for name in quoted for mb in [100] * 9 + [400])
    log = write("log.csv", "category,memory,wall_time\n" + rows)
    assert elastic("size", log, "--mode", "waste", "--report", "size.html").status == 0
    titles = opened("size.html").locator("h2").all_inner_texts()
    assert {f"Memory: {name}" for name in NAMES} <= set(titles)

    peaks, curve, chosen = charts_in("size.html")[1].data
    waste_pct = dict(zip(curve.x, curve.y, strict=True))
    assert (sum(peaks.y), chosen.x) == (10, (100,))
    assert chosen.y[0] == waste_pct[100] == min(curve.y) == pytest.approx(100 / 14, rel=1e-4)
    assert waste_pct[400] == 100 * 27 / 40


def test_an_estimate_draws_cost_against_time_and_the_memorys_parts(elastic, write, opened):
    config = write("<img src=x>/config.json", '{"model_type": "llama"}')
    options = "--gpu", "h100", "l40s", "--deadline", "1d", "--report", "e.html", "--json"
    best = elastic("estimate", config, *options).json["layouts"][0]
    assert opened("e.html").inner_text("h1") == "Estimate: <img src=x>"
    cost, memory = charts_in("e.html")
    (ring,) = [series for series in cost.data if series.name == "recommended"]
    assert ring.y[0] == pytest.approx(best["cost"]["value"], rel=1e-5)
    held_gb = sum(series.x[0] for series in memory.data if series.type == "bar")
    assert held_gb == pytest.approx(best["peak_memory_bytes"] / 1e9, rel=1e-5)
