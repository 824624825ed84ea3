"""A profile that may be wrong is flagged beside every answer that rests on it."""

from pathlib import Path

import pytest
from toys import measurements

from elastic.fit import fit
from elastic.profiles import ProfileStore
from elastic.profiles.profile import Validation

WHERE = [(gpus, 1, batch) for batch in (2, 8, 4) for gpus in (1, 2)]
QUIET_S, BUSY_S = [0.9, 1.0, 3.4, 3.6, 1.6, 1.8], [3.1, 1.0, 3.4, 12.0, 1.6, 6.5]
LOG = "submit_time,duration,gpus\n0,500,2\n9,500,4\n"


def fitted(steps_s):
    return fit(measurements([(*at, s) for at, s in zip(WHERE, steps_s, strict=False)], "mine"))


@pytest.mark.parametrize(
    ("steps_s", "doubt"),
    [
        (QUIET_S, None),
        (BUSY_S, "mine is a poor fit: its points predict each other poorly, with an error"),
        (QUIET_S[:4], "mine has too few points to validate"),
        (BUSY_S[:4], "mine is a poor fit: its points predict each other poorly, and are too few"),
    ],
)
def test_what_is_doubted(steps_s, doubt):
    profile = fitted(steps_s)
    assert [said[: len(doubt)] for said in profile.doubts] == ([doubt] if doubt else [])
    assert profile.model_dump()["validation"]["has_enough_points"] == (len(steps_s) == 6)


def test_a_figure_from_too_few_points_is_not_shown(elastic):
    stored = Validation(points=4, folds=4, mean_error=0.031, worst_error=0.05)
    ProfileStore().save(fitted(QUIET_S[:4]).model_copy(update={"validation": stored}))
    for shown in (elastic("show").out, elastic("show", "mine").out):
        assert ("too few points" in shown, "3.1%" in shown) == (True, False)


@pytest.mark.parametrize(
    "command",
    [
        "advise mine --report page.html",
        "replay log.csv --report page.html",
        "compare log.csv --gpus 8 --workers 1 --seeds 1 --no-search --mix own --report page.html",
        "bench --spec spec.toml --seeds 1 --agents spark --workers 1 --report page.html",
        "predict mine --at at.csv",
    ],
)
def test_a_poor_fit_stands_beside_the_answer(elastic, write, command):
    ProfileStore().save(fitted(BUSY_S))
    write("log.csv", LOG)
    write("at.csv", "gpus,nodes,local_batch\n1,1,4\n")
    write("spec.toml", "hours = 0.2\n[shape]\nprofiles = ['mine']\n")
    shown = elastic(*command.split()).out
    assert shown.count("mine is a poor fit") == 1
    if "--report" in command:
        assert "Caution: mine is a poor fit" in "".join(shown.splitlines()[:4])
        page = Path("page.html").read_text()
        assert page.index("Caution: mine is a poor fit") < page.index("<h2>")
    found = elastic(*command.split(), "--json")
    assert "poor fit" in (found.err if "predict" in command else found.json["doubts"][0])


def test_a_profile_that_no_job_uses_is_not_flagged(elastic, write):
    ProfileStore().save(fitted(BUSY_S))
    assert (
        elastic("replay", write("log.csv", LOG), "--mix", "t4-bert", "--json").json["doubts"] == []
    )
