"""Other clusters' logs, their times and units, and how they arrive."""

import bz2
import gzip
import json
import lzma
import subprocess
import sys
from pathlib import Path

import pytest

from elastic import InputError
from elastic.common import files
from elastic.traces import LogOptions, read_trace

CLEAN = "submit_time,duration,gpus\n0,90,2\n60,30,1\n"
DAY = "2024-03-01 "


def jobs(path, **options):
    trace = read_trace(path, LogOptions(**options))
    rows = trace.runs_on(1000).nonzero()[0]
    first_s = trace.submit_time[rows].min()
    return [(trace.submit_time[r] - first_s, trace.duration[r], trace.gpus[r]) for r in rows]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (
            "job_id,num_gpu,submit_time,iterations,duration,interval\n0,2,0,9,90,1\n1,1,60,9,30,1",
            {},
        ),
        (",run_time,wall_time,submit_time,gpu_num\n0,90,999,1.5e9,2.0\n1,30,9,1500000060,1.0", {}),
        ("submit\tduration\tgpus\n0\t00:01:30\t2\n60\t0:00:30\t1", {}),
        ("submit,duration,gpus\n0,0 days 00:01:30,2\n60,30,1", {}),
        ("submit,duration,gpus\n0,1m 30s,2\n60,0.5 min,1", {}),
        ("submit,duration,gpus\n0,1:30,2\n60,0:30,1", {"time_unit": {"duration": "s"}}),
        ("Submit (ms),Duration (min),gpus\n0,1.5,2\n60000,0.5,1", {}),
        ("submit,duration,gpus\n0,90000,2\n60000,30000,1", {"time_unit": {"*": "ms"}}),
        ("submit,duration_s,gpus\n2e12,90,2\n2000060000000,30,1", {"time_unit": {"*": "us"}}),
        ("submit,duration,gpus\n0,90,2\n1,30,1", {"time_unit": {"submit_time": "min"}}),
        ("submit,start,end,gpus\n0,1,2.5,2\n1,2,2.5,1", {"time_unit": {"submit_time": "min"}}),
        (
            "at,took,n,gpus\n0,90,2,7\n60,30,1,7",
            {"column": {"submit_time": "AT", "duration": "took", "gpus": "n"}},
        ),
        ("0;90;2\n60;30;1", {"columns": ["submit_time", "duration", "gpus"]}),
        (
            "submit,duration,gpus\n01/02/24 10:00,90,2\n01/02/24 10:01,30,1",
            {"date_format": "%d/%m/%y %H:%M"},
        ),
        (
            "submit,duration,gpus\n2024-03-31 01:59,90,2\n2024-03-31 03:00,30,1",
            {"timezone": "Europe/Berlin"},
        ),
        (f"submit,duration,gpus\n{DAY}09:00Z,90,2\n{DAY}10:01,30,1", {"timezone": "Europe/Berlin"}),
        ("submit,duration,gpus,start,end\n0,90,2,soon,late\n60,30,1,,", {}),
    ],
)
def test_every_way_of_writing_two_jobs(write, text, options):
    assert jobs(write("log", text), **options) == [(0, 90, 2), (60, 30, 1)]


def test_spreadsheet_day_numbers(write):
    log = write("log", "submit_time;duration;gpus\n45352,25;90;2\n45352,5;30;1\n")
    assert "--time-unit submit_time=d" in read_trace(log).warnings[0]
    assert jobs(log, time_unit={"submit_time": "d"}) == [(0, 90, 2), (21_600, 30, 1)]


@pytest.mark.parametrize(
    ("rows", "fix"), [("0,1.5,1\n864000,9,1", "min, h"), ("0,9e6,1", "ms or us")]
)
def test_implausible_durations_get_a_warning(write, rows, fix):
    log = write("log", f"submit_time,duration,gpus\n{rows}")
    assert f"--time-unit duration={fix}" in read_trace(log).warnings[0]
    assert read_trace(log, LogOptions(time_unit={"duration": "s"})).warnings == []


def test_columns_in_different_units_are_refused(write):
    log = write("log", "submit,start,end,duration,gpus\n0,0,90000,90,2\n60000,60000,90000,30,1")
    with pytest.raises(InputError, match="units differ"):
        read_trace(log)
    assert jobs(log, time_unit={"submit_time": "ms"}) == [(0, 90, 2), (60, 30, 1)]


def test_short_names_of_zones_need_the_zone(write):
    log = write(
        "log", "submit,duration,gpus\n2024-03-10 01:59:00 PST,90,2\n2024-03-10 03:00:00 PDT,30,1"
    )
    with pytest.raises(InputError, match=r"line 2.*--timezone"):
        read_trace(log)
    assert jobs(log, timezone="America/Los_Angeles") == [(0, 90, 2), (60, 30, 1)]


def test_one_row_that_ends_before_it_starts_is_left_out(write):
    trace = read_trace(write("log", "submit,start,end,gpus\n1,5,9,1\n1,5,4,1"))
    assert trace.skipped_by_reason(8) == {"ends before it starts": 1}


def test_a_log_that_spans_decades_gets_a_warning(write):
    trace = read_trace(write("log", CLEAN.replace("60,", "5000000000,")))
    assert "spans 159 years" in trace.warnings[0]


def test_a_duration_that_counts_queueing_gives_way_to_end_less_start(write):
    row = f"{DAY}10:00:00+00:00,{DAY}10:00:10+00:00,{DAY}10:00:18+00:00,18,4"
    log = write("log", f"submit_time,start_time,end_time,duration,gpu_num\n{row}\n")
    assert jobs(log) == [(0, 8, 4)]
    assert "may count queueing" in read_trace(log).assumptions[0]
    assert jobs(log, column={"duration": "duration"}) == [(0, 18, 4)]


PODS = """name,num_gpu,gpu_milli,pod_phase,creation_time,deletion_time,scheduled_time
whole,2,1000,Running,0,100,10
share,1,460,Failed,5,25,5
cpu,0,0,Succeeded,6,9,6
stuck,1,1000,Pending,7,500,
live,1,1000,Running,8,,300
huge,64,1000,Succeeded,9,19,9
"""


def test_rows_left_out_are_counted_and_listed(elastic, write):
    options = "--gpus", 8, "--no-include-running", "--json", "--jobs-out", "out"
    found = elastic("replay", write("log", PODS), *options).json
    reasons = ["never started", "still running", "no GPU", "larger than the cluster"]
    assert found["skipped_by_reason"] == dict.fromkeys(reasons, 1)
    assert any("A share of a GPU (1 job)" in said for said in found["assumptions"])
    statuses = [line.split(",")[4] for line in Path("out").read_text().splitlines()[1:]]
    assert statuses == ["completed"] * 2 + ["skipped"] * 4
    assert jobs("log") == [(0, 90, 2), (5, 20, 1), (8, 200, 1), (9, 10, 64)]


def test_half_a_gpu_is_one(write):
    assert jobs(write("log", "submit_time,duration,gpus\n0,5,0.5\n")) == [(0, 5, 1)]


def attempt(start, end, gpus=2):
    times = [f"{DAY}10:{time}" if time else "None" for time in (start, end)]
    return {"start_time": times[0], "end_time": times[1], "detail": [{"gpus": ["g"] * gpus}] * 2}


def test_philly_jobs_sum_their_attempts(write):
    attempts = [
        [attempt("00:10", "00:40"), attempt(None, "00:50"), attempt("01:00", "02:00")],
        [],
        [attempt("00:00", "00:05", 1), attempt("01:00", None, 1)],
        [attempt(None, "00:30")],
        None,
    ]
    content = [
        {"jobid": f"j{at}", "status": "Pass", "submitted_time": DAY + "10:00:00", "attempts": tried}
        for at, tried in enumerate(attempts)
    ]
    log = write("log", json.dumps(content))
    assert jobs(log) == [(0, 90, 4), (0, 65, 2)]
    assert read_trace(log).skipped_by_reason(8) == {"never started": 2, "incomplete record": 1}
    assert jobs(log, include_running=False) == [(0, 90, 4)]
    with pytest.raises(InputError, match="never started: 1"):
        read_trace(write("log", json.dumps(content[1:2])))


def swf(number, submit, wait, run, held, asked, status):
    return (
        f"{number} {submit} {wait} {run} {held} -1 -1 {asked} -1 -1 {status} 3" + " -1" * 6 + "\n"
    )


def test_swf_reads_minus_one_as_unknown(write):
    text = "; Version: 2.2\n;\n" + swf(1, 0, 5, 90, 2, 4, 1) + swf(1, 0, 5, 40, 2, 4, 2)
    text += swf(2, 60, -1, 30, -1, 1, -1) + swf(3, 70, 9, -1, -1, 1, 5) + swf(4, 80, 0, -1, 1, 1, 1)
    assert jobs(write("log", text)) == [(0, 90, 2), (60, 30, 1)]
    trace = read_trace("log")
    assert trace.skipped_by_reason(8) == {"never started": 1, "incomplete record": 1}
    assert (trace.logged_wait_s[0], trace.user[0]) == (5, "3")
    assert "processors" in trace.assumptions[0]
    with pytest.raises(InputError, match="line 8: 2 fields"):
        read_trace(write("log", text + "5 90\n"))


POLLUX = "name,time,application,num_replicas,batch_size\na,0,Big-1,1,100\nb,5,small,1,100\n"


def test_models_get_their_work_and_their_profiles_from_options(elastic, write, toy_profiles):
    replay = ["replay", write("log", POLLUX), "--profiles", toy_profiles, "--json"]
    replay += ["--policy", "fifo", "--restart-delay", 0]
    assert elastic(*replay).refused("no column duration or samples", "--samples MODEL=COUNT")
    assert elastic(*replay, "--samples", "big*=1k").refused("line 3", "'small' has no work")
    replay += ["--samples", "big*=1k,small=300"]
    assert "--model NAME=PROFILE" in elastic(*replay).json["warnings"][0]

    found = elastic(*replay, "--model", "*=linear", "--model", "small=chatty").json
    assert (found["jobs_by_profile"], found["warnings"]) == ({"chatty": 1, "linear": 1}, [])
    assert found["avg_jct_s"] == pytest.approx((10 + 3) / 2)
    assert "matches none" in elastic(*replay, "--model", "gpt=linear").err
    assert elastic(*replay, "--model", "small=lineer").refused("Did you mean linear")


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (["--column", "n=gpus"], "our name comes first"),
        (["--column", "gpus=cards"], "matches no columns"),
        (["--column", "gpus"], "OURS=THEIRS"),
        (["--time-unit", "weeks"], "unknown"),
        (["--time-unit", "gpus=ms"], "not a time"),
        (["--timezone", "../Mars"], "Europe/Berlin"),
        (["--date-format", "dd/mm/yyyy"], "strptime"),
        (["--samples", "0"], "above zero"),
    ],
)
def test_bad_options(elastic, write, options, phrase):
    assert elastic("inspect", write("log", CLEAN), *options).refused(phrase)


def test_the_option_that_an_ambiguous_date_names_settles_it(elastic, write):
    log = write("log", "submit_time,duration,gpus\n01/02/2024 10:00,5,1\n02/02/2024 10:00,5,1\n")
    assert elastic("inspect", log).refused("--date-format '%d/%m/%Y %H:%M' or")
    found = elastic("inspect", log, "--date-format", "%d/%m/%Y %H:%M", "--json").json
    assert (found["first_submit"], found["span_s"]) == ("2024-02-01T10:00:00+00:00", 86_400)


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_compressed_files_whatever_their_names(module):
    packed = module.compress(CLEAN.encode())
    Path("log").write_bytes(packed)
    assert jobs("log") == [(0, 90, 2), (60, 30, 1)]
    Path("log").write_bytes(packed[:-9])
    with pytest.raises(InputError, match="cannot be unpacked"):
        read_trace("log")


def test_what_unpacks_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 10**6)
    Path("log").write_bytes(gzip.compress(CLEAN.encode() * 10**5))
    with pytest.raises(InputError, match="over the limit of 1 MB"):
        read_trace("log")


@pytest.mark.parametrize(
    "content", [CLEAN.encode(), gzip.compress(CLEAN.encode())], ids=["plain", "gzip"]
)
def test_standard_input(content):
    command = [sys.executable, "-m", "elastic", "inspect", "-", "--json"]
    found = json.loads(subprocess.run(command, input=content, capture_output=True).stdout)
    assert (found["source"], found["usable"]) == ("standard input", 2)
