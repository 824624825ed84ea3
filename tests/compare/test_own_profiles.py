"""`compare` and `audit` use the user's profiles only where the log or an option names them."""

import shutil
from pathlib import Path

import pytest

QUICK = "--gpus", 8, "--workers", 1, "--json"
COMPARE = "compare", "log.csv", "--no-search", "--seeds", 1, "--elastic-share", 1, *QUICK


@pytest.fixture(autouse=True)
def log(write):
    rows = [f"{600 * at},0,{3000 + 700 * at},2,{'chatty_v2' if at % 4 else ''}" for at in range(30)]
    write("log.csv", "\n".join(["submit_time,wait_time,duration,gpus,model", *rows]))


@pytest.fixture
def save_profile(toy_profiles):
    Path("profiles").mkdir()
    return lambda name: shutil.copy(toy_profiles / "chatty.json", f"profiles/{name}.json")


@pytest.mark.parametrize(
    ("command", "key"), [(COMPARE, "results"), (("audit", "log.csv", *QUICK), "changes")]
)
def test_a_profile_that_lies_in_the_folder_changes_nothing(elastic, save_profile, command, key):
    before = elastic(*command).json[key]
    for name in ("stray", "chatty", "t4-bert", "a100-gpt2"):
        save_profile(name)
    assert elastic(*command).json[key] == before


@pytest.mark.parametrize(
    "options",
    [("--mix", "own"), ("--mix", "mine"), ("--mix", "even", "--model", "*=mine")],
    ids=["own", "mix", "model"],
)
def test_an_option_may_name_it(elastic, save_profile, options):
    before = elastic(*COMPARE, "--mix", "even").json["results"]
    save_profile("mine")
    assert elastic(*COMPARE, *options).json["results"] != before


def test_the_log_may_name_it(elastic, save_profile):
    before = elastic(*COMPARE, "--mix", "even").json["results"]
    save_profile("chatty_v2")
    assert elastic(*COMPARE, "--mix", "even").json["results"] != before


def test_a_replay_takes_what_was_just_fitted(elastic, save_profile):
    assert elastic(*COMPARE, "--mix", "own").refused("--mix own", "elastic fit")
    save_profile("mine")
    assert elastic("replay", "log.csv", "--json").json["jobs_by_profile"] == {"mine": 30}
