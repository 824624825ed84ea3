import csv
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

TIMINGS = "gpus,local_batch,step_time\n1,16,0.1\n1,64,0.34\n4,16,0.14\n4,64,0.36\n"
TRACE = "submit_time,duration,gpus\n" + "".join(f"{60 * i},900,{1 + i % 4}\n" for i in range(12))


@pytest.fixture
def mine(elastic, write):
    assert elastic("fit", write("mine.csv", TIMINGS)).status == 0
    return Path("profiles/mine.json")


def test_fit_shows_its_error_and_predict_reads_the_profile(elastic, write):
    fitted = elastic("fit", write("mine.measurements.csv", TIMINGS))
    assert "Cross-validated error" in fitted.out
    at = write("at.csv", "gpus,nodes,local_batch\n16,2,16\n1,1,16\n")
    far, near = elastic("predict", "mine", "--at", at, "--json").json
    assert list(far) == ["gpus", "nodes", "local_batch", "step_time", "low", "high", "basis"]
    assert (far["gpus"], far["basis"]) == (16, "assumed")
    assert (near["step_time"], near["basis"]) == (0.1, "measured")
    assert "25 Gb/s" in elastic("predict", "mine", "--at", at).out


def test_fit_with_no_file_fits_the_whole_folder(elastic, write):
    assert elastic("fit").refused("no measurement files", "elastic profile")
    for name in "ab":
        write(f"profiles/{name}.measurements.csv", TIMINGS)
    assert [profile["name"] for profile in elastic("fit", "--json").json] == ["a", "b"]
    assert elastic("fit", "--name", "x").refused("2 files")


@pytest.mark.parametrize(
    ("row", "phrase"),
    [
        ("1,1,8,nan,0", "column step_time"),
        ("1,1,8,0,0", "above zero"),
        ("1,1,8,-1,0", "above zero"),
        ("2,3,8,1,0", "more nodes than GPUs"),
        ("2,1,8,1,1", "not less than step_time"),
    ],
)
def test_a_bad_measurement_names_its_row_and_nothing_is_saved(elastic, write, row, phrase):
    bad = write("bad.csv", f"gpus,nodes,local_batch,step_time,sync_time\n1,1,4,1,0\n{row}\n")
    assert elastic("fit", write("good.csv", TIMINGS), bad).refused("bad.csv, line 3", phrase)
    assert not Path("profiles").exists()


def test_a_missing_column_or_file_is_named(elastic, write):
    assert elastic("fit", write("m.csv", "gpus,local_batch\n1,8\n")).refused("column step_time")
    assert elastic("replay", write("t.csv", "submit_time,duration\n0,1\n")).refused("column gpus")
    assert elastic("replay", "absent.csv").refused("absent.csv", "No such file")


@pytest.mark.parametrize("name", ["../escape", "a/b", ".hidden", "", "x.measurements"])
def test_a_name_cannot_leave_the_folder_or_hit_a_measurement_file(elastic, write, name):
    assert elastic("fit", write("m.csv", TIMINGS), "--name", name).refused("cannot name a profile")


def test_fit_never_replaces_other_json_or_a_newer_profile(elastic, write, mine):
    for content in ('{"mine": true}', '{"format_version": 99}'):
        mine.write_text(content)
        assert elastic("fit", "mine.csv").refused("mine.json")
        assert mine.read_text() == content


def test_two_files_cannot_become_one_profile(elastic, write):
    files = write("a/m.csv", TIMINGS), write("b/m.csv", TIMINGS)
    assert elastic("fit", *files).refused("would both become")


@pytest.mark.parametrize(
    ("damage", "phrase"),
    [
        (lambda text: text[: len(text) // 2], "truncated"),
        (lambda text: re.sub(r'("format_version": )\d', r"\g<1>9", text), "Upgrade"),
        (lambda text: text.replace('"profile"', '"measurements"'), "a measurements file"),
        (lambda text: text.replace('"max_nodes": 1', '"max_nodes": 0'), "coverage.max_nodes"),
        (lambda text: text.replace('"fixed_s": ', '"fixed_s": -'), "outside its range"),
        (lambda text: "[]", "format_version"),
    ],
)
def test_a_damaged_or_newer_profile_is_named(elastic, write, mine, damage, phrase):
    mine.write_text(damage(mine.read_text()))
    assert elastic("predict", "mine", "--at", "mine.csv").refused("mine.json", phrase)
    assert elastic("replay", write("t.csv", TRACE)).refused("mine.json", phrase)


def test_a_truncated_measurement_file_is_named(elastic, write):
    write("profiles/m.measurements.json", '{"format_version": 1, "points": [{"gpus"')
    assert elastic("fit").refused("m.measurements.json", "truncated")


def test_an_unknown_profile_is_an_error_with_the_nearest_name(elastic, write, mine):
    trace = write("t.csv", "submit_time,duration,gpus,profile\n0,9,1,MINE\n0,9,1,mien\n")
    assert elastic("replay", trace).refused("t.csv, line 3", "'mien'", "Did you mean mine?")
    write("profiles/new.measurements.csv", TIMINGS)
    assert elastic("predict", "new", "--at", "mine.csv").refused("Run `elastic fit`")


def test_a_logs_own_model_name_only_warns(elastic, write):
    trace = write("t.csv", "submit_time,duration,gpus,model_name\n0,9,1,GPT-2\n0,9,1,t4-ncf\n")
    result = elastic("replay", trace, "--json")
    assert result.json["jobs_by_profile"] == {"a100-gpt2": 1, "t4-ncf": 1}
    assert "The model of 1 job has no profile" in result.err


def test_jobs_with_no_profile_draw_from_the_bundled_ones_by_seed(elastic, write):
    trace = write("t.csv", TRACE)
    first, again, other = (elastic("replay", trace, "--json", "--seed", s).json for s in (0, 0, 1))
    assert first == again
    assert first["jobs_by_profile"] != other["jobs_by_profile"]
    shown = elastic("replay", trace).out
    assert "from the bundled GPU profiles" in shown
    assert f"the cluster has {first['gpus']}" in shown


def test_the_users_own_profiles_are_preferred(elastic, write, mine):
    assert elastic("replay", write("t.csv", TRACE), "--json").json["jobs_by_profile"] == {
        "mine": 12
    }


@pytest.mark.parametrize(
    "option",
    [
        ("--gpus", "0"),
        ("--gpus-per-node", "-1"),
        ("--restart-delay", "nan"),
        ("--interval", "-1"),
        ("--seed", "-1"),
        ("--policy", "gredy"),
        ("--truth", "nowhere"),
        ("--jobs-out", "t.csv"),
        ("--decisions-out", "."),
    ],
)
def test_a_bad_option_is_named_and_the_trace_is_untouched(elastic, write, option):
    trace = write("t.csv", TRACE)
    assert elastic("replay", trace, *option).refused(option[0])
    assert trace.read_text() == TRACE


def test_a_failed_replay_leaves_the_old_log(elastic, write):
    old = write("log.jsonl", "old\n")
    elastic("replay", write("t.csv", TRACE), "--decisions-out", old, "--policy", "none")
    assert sorted(path.name for path in Path().iterdir()) == ["log.jsonl", "t.csv"]
    assert old.read_text() == "old\n"


def test_users_text_stays_text(elastic, write):
    trace = write("t.csv", "job_id,submit_time,duration,gpus,model\n=1+1,0,9,1,[red]\x1b[2J\n")
    result = elastic("replay", trace, "--jobs-out", "j.csv", "--decisions-out", "d.jsonl")
    assert "[red]\\x1b[2J" in result.err
    assert next(csv.DictReader(Path("j.csv").read_text().splitlines()))["job_id"] == "'=1+1"
    assert json.loads(Path("d.jsonl").read_text().splitlines()[0])["job_id"] == "=1+1"


@pytest.mark.parametrize(
    "arguments", [["--help"], ["profile", "--help"], ["fit", "m.csv"], ["replay", "t.csv"]]
)
def test_torch_is_imported_only_to_profile(write, arguments):
    write("m.csv", TIMINGS)
    write("t.csv", TRACE)
    command = [sys.executable, "-X", "importtime", "-m", "elastic", *arguments]
    stderr = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in stderr.splitlines()}
    assert "elastic.cli" in imported
    assert not imported & {"torch", "pynvml", "pandas"}


def test_fit_passes_over_a_run_that_measured_nothing(elastic, write):
    write("profiles/good.measurements.csv", TIMINGS)
    write("profiles/none.measurements.json", '{"format_version": 1, "points": []}')
    result = elastic("fit", "--json")
    assert [profile["name"] for profile in result.json] == ["good"]
    assert "none.measurements.json has no points" in result.err


def test_fit_says_when_it_replaces_another_files_profile(elastic, write, mine):
    assert "warning" not in elastic("fit", "mine.csv").err
    assert "fitted from mine.csv" in elastic("fit", write("b.csv", TIMINGS), "--name", "mine").err


def test_a_plain_fit_keeps_the_options_of_an_earlier_one_or_says_that_it_cannot(elastic, write):
    def measured(step_s):
        points = [
            {"gpus": 1, "nodes": 1, "local_batch": n, "step_time": n * step_s} for n in (1, 2)
        ]
        content = json.dumps({"format_version": 1, "points": points})
        return write("profiles/one.measurements.json", content)

    elastic("fit", measured(0.1), "--epoch-samples", 500)
    assert elastic("fit", "--json").json[0]["epoch_samples"] == 500
    measured(0.2)
    again = elastic("fit", "--json")
    assert again.json[0]["epoch_samples"] is None
    assert "without the --epoch-samples that it had" in " ".join(again.err.split())


def test_a_profile_may_be_given_by_its_path(elastic, mine):
    assert len(elastic("predict", mine, "--at", "mine.csv", "--json").json) == 4


def test_a_misspelt_optional_column_is_named(elastic, write):
    trace = write("t.csv", "submit_time,duration,gpus,max_gpu,state\n0,9,1,1,done\n")
    (warning,) = elastic("replay", trace, "--json").json["warnings"]
    assert warning == "The column max_gpu is not used. If it is max_gpus, rename it."


def test_a_model_takes_a_bundled_namesake_before_an_unrelated_profile(elastic, write, mine):
    trace = write("t.csv", "submit_time,duration,gpus,model\n0,9,1,vgg16\n0,9,1,unheard-of\n")
    assert elastic("replay", trace, "--json").json["jobs_by_profile"] == {
        "a100-vgg16": 1,
        "mine": 1,
    }


def test_a_parameter_count_that_lost_its_unit_is_refused(elastic, write):
    table = write("m.csv", TIMINGS)
    assert elastic("fit", table, "--parameters", "25.6").refused("such as 25.6M")
    assert "102.4 MB" in elastic("fit", table, "--parameters", "25.6M").out
