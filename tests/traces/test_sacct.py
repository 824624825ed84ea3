"""Slurm's accounting, with the traps that real exports hold."""

import json

import pytest

from elastic import InputError
from elastic.traces import LogOptions, read_trace

FIELDS = "JobID,JobName,User,State,Submit,Start,End,Elapsed,AllocTRES"
DAY = "2024-03-01T"
ROWS = f"""\
10|train|ann|COMPLETED|{DAY}10:00:00|{DAY}10:05:00|2024-03-02T11:05:00|1-01:00:00|gres/gpu:a100=2,gres/gpu=2
10.batch|batch||COMPLETED|{DAY}10:05:00|{DAY}10:05:00|{DAY}11:05:00|01:00:00|gres/gpu=2
10.0|python||COMPLETED|{DAY}10:05:00|{DAY}10:05:00|{DAY}11:05:00|01:00:00|gres/gpu=2
11_1|"a|b|bob|CANCELLED by 123|{DAY}10:01:00|{DAY}10:01:00|{DAY}10:11:00|10:00|gres/gpu:v100=4
11_[2-9]|sweep|bob|PENDING|{DAY}10:01:00|Unknown|Unknown|00:00:00|
12|gone|ann|CANCELLED by 5|{DAY}10:02:00|None|{DAY}10:03:00|00:00:00|
13|old|ann|CANCELLED|{DAY}10:02:00|{DAY}10:03:00|{DAY}10:03:00|00:00:00|
14|live|ann|RUNNING|{DAY}10:04:00|{DAY}10:04:00|Unknown|00:30:00|gres/gpu=1
15|prep|ann|COMPLETED|{DAY}09:59:00|{DAY}10:04:00|{DAY}10:04:30|00:00:30|cpu=4,mem=8G
"""
LOG = FIELDS.replace(",", "|") + "\n" + ROWS
FINISHED_ONLY = LogOptions(include_running=False)


def ran(trace):
    rows = trace.runs_on(1000).nonzero()[0]
    return [(trace.job_id[r], trace.submit_time[r], trace.duration[r], trace.gpus[r]) for r in rows]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (LOG, []),
        (LOG.replace("\n", "|\n"), []),
        (LOG.replace("AllocTRES", "ReqTRES").replace(":00|\n", ":00|gres/gpu=9\n"), []),
        (LOG.replace("\n", "\r\n"), []),
        (ROWS, ["--columns", FIELDS]),
        (ROWS, ["--columns", FIELDS.lower().replace("jobname", "jobname%30")]),
        (LOG, ["--columns", FIELDS]),
        ("March||||||||\n" + ROWS, ["--columns", FIELDS]),
    ],
)
def test_jobs_count_once_and_the_rest_by_reason(elastic, write, text, options):
    write("log", text)
    found = elastic("replay", "log", "--policy", "fifo", "--restart-delay", 0, "--json", *options)
    assert found.json["skipped_by_reason"] == {"never started": 3, "no GPU": 1}
    assert (found.json["jobs"], found.json["completed"], found.json["skipped"]) == (7, 3, 4)
    assert found.json["gpu_hours"] == pytest.approx(2 * 25 + 4 / 6 + 1 / 2)
    assert "Skipped 3 of 7 jobs: never started" in found.err
    assert any("2 types (a100, v100)" in said for said in found.json["assumptions"])


def test_run_times_and_waits(write):
    trace = read_trace(write("log", LOG))
    assert ran(trace) == [("10", 60, 90_000, 2), ("11_1", 120, 600, 4), ("14", 300, 1800, 1)]
    assert trace.logged_wait_s[:2].tolist() == [300, 0]


def test_options_choose_other_fields(write):
    told = LogOptions(column={"model": "JobName", "submit_time": "start"})
    trace = read_trace(write("log", LOG), told)
    assert trace.model[:2] == ["train", '"a|b']
    assert ran(trace) == [("10", 240, 90_000, 2), ("11_1", 0, 600, 4), ("14", 180, 1800, 1)]
    assert trace.logged_wait_s is None


@pytest.mark.parametrize(
    ("field", "cell", "gpus"),
    [
        ("AllocTRES", "billing=8,gres/gpu=3,gres/gpumem=80G,gres/gpuutil=99", 3),
        ("AllocTRES", "gres/gpu:a100=1,gres/gpu:v100=2", 3),
        ("AllocTRES", "gres/gpu=3,gres/gpu:a100_3g.20gb=3", 3),
        ("ReqTRES", "gres/gpu=3", 3),
        ("AllocGRES", "gpu:3", 3),
        ("AllocGRES", "gpu:2080:3(IDX:0-2)", 3),
        ("ReqGRES", "gpu:v100:3", 6),
    ],
)
def test_gpu_counts(write, field, cell, gpus):
    text = f"JobID|Submit|Elapsed|NNodes|{field}\n1|{DAY}10:00:00|00:01:00|2|{cell}\n"
    assert read_trace(write("log", text)).gpus.tolist() == [gpus]


def test_exports_that_overlap_count_a_job_once_as_it_ended(write):
    later = f"14|live|ann|COMPLETED|{DAY}10:04:00|{DAY}10:04:00|{DAY}11:04:00|01:00:00|gres/gpu=1\n"
    trace = read_trace(write("log", LOG + LOG.splitlines()[0] + "\n" + later))
    assert ran(trace)[2:] == [("14", 300, 3600, 1)]
    assert trace.skipped_by_reason(8)["listed twice"] == 1


def test_epoch_times(write):
    text = "JobIDRaw|Submit|Start|End|AllocTRES\n7|1709287200|1709287260|1709287360|gres/gpu=1\n"
    trace = read_trace(write("log", text + "8|1709287300|1709287300|Unknown|gres/gpu=1\n"))
    assert ran(trace) == [("7", 1709287200, 100, 1), ("8", 1709287300, 60, 1)]
    assert read_trace("log", FINISHED_ONLY).skipped_by_reason(8) == {"still running": 1}


@pytest.mark.parametrize(
    ("text", "options", "phrases"),
    [
        (ROWS, [], ["no header", "9 fields", "--columns"]),
        (ROWS, ["--columns", "JobID,Submit"], ["names 2 fields", "has 9"]),
        (LOG.replace("Submit", "Eligible"), [], ["no column submit_time", "submit_time=Start"]),
        (LOG.replace("gres/gpu", "gres/nic"), [], ["no GPU: 4", "--column gpus=NCPUS"]),
        ("JobID   JobName\n------- -------\n1       train\n", [], ["--parsable2"]),
        (LOG.splitlines()[0], [], ["no rows"]),
    ],
)
def test_a_missing_fact_is_named_with_its_option(elastic, write, text, options, phrases):
    assert elastic("replay", write("log", text), *options).refused(*phrases)


def json_job(job_id, state, start, end, elapsed, wrap=lambda value: value):
    times = {"submission": 1_700_000_000, "start": start, "end": end, "elapsed": elapsed}
    gpus = [{"type": "gres", "name": name, "count": 2} for name in ("gpu", "gpu:a100")]
    return {
        "job_id": job_id,
        "user": "ann",
        "state": {"current": state},
        "time": {name: wrap(value) for name, value in times.items()},
        "tres": {"allocated": gpus if start else [], "requested": gpus},
        "steps": [{"tres": {"allocated": gpus}}],
    }


def test_json_of_old_and_new_releases(write):
    start = 1_700_000_010
    jobs = [
        json_job(1, "COMPLETED", start, start + 90, 90),
        json_job(2, ["FAILED"], start, start + 5, 5, lambda n: {"set": True, "number": n}),
        json_job(3, ["RUNNING"], start, 0, 40),
        json_job(4, ["PENDING"], 0, 0, 0),
    ]
    trace = read_trace(write("log", json.dumps({"jobs": jobs}, indent=2)))
    assert ran(trace) == [("1", 1.7e9, 90, 2), ("2", 1.7e9, 5, 2), ("3", 1.7e9, 40, 2)]
    assert trace.skipped_by_reason(8) == {"never started": 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"jobs": [json_job(1, "RUNNING", 1_700_000_000, 0, 9)]}, "--no-include-running"),
        ({"jobs": [{"job_id": 1, "time": {"submission": "soon"}}]}, "job 1, field time.submission"),
        ({"jobs": []}, "no rows"),
        ({"nodes": []}, "neither from `sacct --json`"),
    ],
)
def test_json_that_cannot_be_replayed(write, content, message):
    with pytest.raises(InputError, match=message):
        read_trace(write("log", json.dumps(content)), FINISHED_ONLY)
    with pytest.raises(InputError, match="truncated"):
        read_trace(write("log", json.dumps(content)[:-1]))
