"""What schedulers' own fields mean, in the small logs of `cases/` and in other spellings."""

import random
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

from elastic.traces import LogOptions, read_trace

CASES = Path(__file__).parent / "cases"
HEADER = "JobID|State|Submit|Start|End|Elapsed|AllocTRES\n"


def at(hours):
    return (datetime(2025, 3, 3) + timedelta(hours=hours)).isoformat()


def row(job_id, submit, start, end, tres="gres/gpu=8", state="COMPLETED", elapsed=None):
    elapsed_s = round(3600 * (end - start if elapsed is None else elapsed))
    return f"{job_id}|{state}|{at(submit)}|{at(start)}|{at(end)}|{elapsed_s}|{tres}\n"


@pytest.fixture
def inspect(elastic, write):
    def run(log, *options):
        path = write("log", log) if "\n" in log else CASES / log
        return elastic("inspect", path, "--json", *options).json

    return run


@pytest.mark.parametrize(
    ("name", "options", "jobs", "gpu_hours"),
    [
        ("suspended.txt", [], 2, 48),
        ("truncate-joined.txt", [], 1, 384),
        ("swf-parts-only.swf", [], 2, 9),
        ("extra-fields.swf", [], 2, 6),
        ("k-suffix.txt", ["--column", "gpus=NNodes"], 3, 2568),
        ("bar-in-submitline.txt", [], 2, 8),
        ("numeric-tres.csv", ["--gpu-tres", 1001], 2, 4),
        ("numeric-tres.csv", ["--column", "gpus=nodes_alloc"], 2, 2),
        ("pbs.log", [], 1, 4),
    ],
)
def test_gpu_hours(inspect, name, options, jobs, gpu_hours):
    found = inspect(name, *options)
    assert (found["usable"], found["gpu_hours"]) == (jobs, gpu_hours)


def test_old_json_gives_the_real_waits(inspect):
    assert inspect("json-2108.json")["logged_wait_s"]["mean"] == 7200


def test_a_suspension_shows_without_its_field_but_a_clock_change_is_none(inspect):
    found = inspect(HEADER + row(1, 0, 0, 5, elapsed=1))
    assert found["gpu_hours"] == 40
    assert "suspended job keeps its GPUs" in found["assumptions"][0]
    march_30 = 27 * 24
    assert inspect(HEADER + row(1, 0, march_30, march_30 + 5, elapsed=4))["gpu_hours"] == 32


@pytest.mark.parametrize(
    ("tres", "cards"),
    [
        ("gres/gpu:a100_1g.10gb=7,gres/gpu=7", 1),
        ("gres/gpu:3g.40gb=7", 3),
        ("gres/gpu:nvidia_a30_2g.12gb=2,gres/gpu=2", 1),
    ],
)
def test_mig_slices_count_as_their_share_of_a_card(inspect, tres, cards):
    assert inspect(HEADER + row(1, 0, 0, 1, tres))["gpu_hours"] == pytest.approx(cards)


def test_jobs_on_shards_and_mps_are_kept(inspect):
    found = inspect("shard.txt")
    assert (found["usable"], found["skipped"]) == (3, 0)
    assert "by shards or MPS (2 jobs)" in found["warnings"][0]
    assert inspect(HEADER + row(1, 0, 0, 1, "gres/shard:a40=6,node=2"))["gpu_hours"] == 2


def test_counts_with_a_suffix_in_tres(write):
    trace = read_trace(write("log", HEADER + row(1, 0, 0, 1, "gres/gpu=1.50K,node=1K")))
    assert (trace.gpus[0], trace.nodes[0]) == (1536, 1024)


@pytest.mark.parametrize("straggler_starts", [1, -1200])
def test_utilisation_is_over_the_window(elastic, write, straggler_starts):
    log = HEADER + row(7, -1200, straggler_starts, 2, "gres/gpu=1")
    log += "".join(row(100 + hour, hour, hour, hour + 1) for hour in range(24))
    options = "--gpus", 16, "--policy", "fifo", "--restart-delay", 0, "--json"
    found = elastic("replay", write("log", log), *options).json
    inside_h = 2 - max(straggler_starts, 0)
    assert found["utilisation"] == pytest.approx((24 * 8 + inside_h) / (24 * 16))
    assert found["makespan_s"] == pytest.approx(24 * 3600)
    assert "50 days after its first submission" in found["assumptions"][0]


def test_a_cluster_that_starts_empty_has_no_window(write):
    long_jobs = "".join(row(job, job / 6, job / 6, job / 6 + 100) for job in range(200))
    assert read_trace(write("log", HEADER + long_jobs)).window_start_s is None
    assert read_trace(CASES / "window.txt").window_start_s == 50 * 86_400


@pytest.mark.parametrize("seed", range(6))
def test_truncated_exports_join_into_the_whole_in_any_order(write, seed):
    draw, pieces, whole = random.Random(seed), [], {}
    for job in range(20):
        submit = draw.randrange(60)
        start = submit + draw.randrange(30)
        end = start + draw.randint(1, 70)
        whole[str(job)] = (start - submit) * 3600, (end - start) * 3600
        for day in range(submit // 24, (end - 1) // 24 + 1):
            first, last = 24 * day, 24 * day + 24
            state = "COMPLETED" if end <= last else "RUNNING" if start < last else "PENDING"
            span = min(max(start, first), last), min(end, last)
            pieces.append(row(job, submit, *span, state=state))
    draw.shuffle(pieces)
    trace = read_trace(write("log", HEADER + "".join(pieces)))
    rows = np.flatnonzero(trace.has_work())
    assert {trace.job_id[r]: (trace.logged_wait_s[r], trace.duration[r]) for r in rows} == whole
    assert len(rows) == 20


def test_a_requeued_job_is_one_job_with_all_its_hours(inspect):
    found = inspect(HEADER + row(1, 0, 0, 1, state="REQUEUED") + row(1, 0, 1, 3))
    assert (found["usable"], found["gpu_hours"]) == (1, 24)


@pytest.mark.parametrize("seed", range(40))
def test_free_text_may_hold_bars_and_lines_wherever_it_stands(write, seed):
    draw = random.Random(seed)
    fields = ["JobID", "State", "Submit", "Elapsed", "AllocTRES"]
    for name in draw.sample(["JobName", "SubmitLine", "Comment"], draw.randint(1, 3)):
        fields.insert(draw.randint(1, len(fields)), name)
    texts = ["plain", "", "ls | wc -l", 'a "b', "x\ny", "cat f |\n grep -c 'z' | sort", "a\n\nb"]
    lines, ending = ["|".join(fields)], draw.choice(["\n", "\r\n", "|\n"])
    for job in range(1, 9):
        cells = {"JobID": job, "State": "COMPLETED", "Submit": at(job)}
        cells |= {"Elapsed": f"0{job}:00:00", "AllocTRES": f"cpu=4,gres/gpu={job}"}
        lines.append("|".join(str(cells.get(name) or draw.choice(texts)) for name in fields))
    trace = read_trace(write("log", ending.join(lines) + ending))
    assert trace.gpus.tolist() == (trace.duration / 3600).tolist() == list(range(1, 9))


def test_a_field_that_either_text_could_hold_is_refused(elastic, write):
    log = "JobName|User|Comment|" + HEADER + "a|b|ann|c|" + row(1, 0, 0, 1)
    assert elastic("inspect", write("log", log)).refused("JobName and Comment", "--format")


def test_a_stray_line_is_not_taken_for_part_of_a_field(elastic, write):
    log = HEADER.replace("|", "|JobName|", 1) + row("1|x", 0, 0, 1) + "sacct: error: timed out\n"
    assert elastic("inspect", write("log", log)).refused("line 2", "not sacct's")


@pytest.mark.parametrize("cut", ["2|COMPLETED|2025-03", "2|COMPLETED"])
def test_a_row_cut_short_is_not_taken_for_a_name(elastic, write, cut):
    log = HEADER.replace("\n", "|JobName\n") + row(1, 0, 0, 1).replace("\n", "|x\n") + cut
    assert elastic("inspect", write("log", log)).refused("line 3", "cells under a header of 8")


def test_numbered_resources_need_their_number(elastic):
    assert elastic("inspect", CASES / "numeric-tres.csv").refused("--gpu-tres 1001")
    trace = read_trace(CASES / "numeric-tres.csv", LogOptions(gpu_tres={1001: "volta"}))
    assert trace.skipped_by_reason() == {"never started": 1}
    assert (trace.gpu_type[0], trace.time_limit[0], trace.state[0]) == ("volta", 3600, "COMPLETED")


def test_an_swf_header_gives_the_size_and_the_date(elastic, inspect):
    assert elastic("replay", CASES / "header.swf", "--json").json["gpus"] == 100
    assert elastic("replay", CASES / "header.swf", "--gpus", 8, "--json").json["gpus"] == 8
    assert inspect("header.swf")["first_submit"] == "2020-09-13T12:26:40+00:00"
    dated = "; StartTime: Sun Sep 13 14:26:40 CEST 2020\n;TimeZoneString: Europe/Paris"
    text = (CASES / "header.swf").read_text().replace("; UnixStartTime: 1600000000", dated)
    assert inspect(text)["first_submit"] == "2020-09-13T12:26:40+00:00"
    assert read_trace(CASES / "header.swf").time_limit.tolist() == [7200, 7200]


@pytest.mark.parametrize(
    ("field", "cells"),
    [
        ("Timelimit", ["1-00:00:00", "UNLIMITED", "Partition_Limit"]),
        ("TimelimitRaw", ["1440", "4294967295", ""]),
    ],
)
def test_time_limits(write, field, cells):
    rows = (row(job, 0, 0, 1).replace("\n", f"|{cell}\n") for job, cell in enumerate(cells))
    trace = read_trace(write("log", HEADER.replace("\n", f"|{field}\n") + "".join(rows)))
    np.testing.assert_equal(trace.time_limit, [86_400, np.nan, np.nan])


def test_a_detail_that_cannot_be_true_is_passed_over(write):
    log = "submit_time,duration,gpus,timelimit,nodes\n0,3600,1,120,gpu01\n"
    trace = read_trace(write("log", log))
    assert trace.time_limit is trace.nodes is None
    assert "--time-unit time_limit=min" in trace.warnings[1]
    assert read_trace("log", LogOptions(time_unit={"time_limit": "min"})).time_limit == [7200]


def test_details_survive_the_native_format(elastic, write):
    header = HEADER.replace("\n", "|Partition|Account|QOS|Eligible|Timelimit|JobName\n")
    tres = f"gres/gpu:h100=8,node=2|gpu|bio|high|{at(1)}|04:00:00|train"
    elastic("inspect", write("log", header + row(1, 0, 2, 3, tres)), "--out", "native.csv")
    for trace in (read_trace("log"), read_trace("native.csv")):
        texts = trace.partition + trace.gpu_type + trace.account + trace.qos + trace.job_name
        assert texts == ["gpu", "h100", "bio", "high", "train"]
        assert [*trace.nodes, *trace.eligible_time, *trace.time_limit] == [2, 3600, 14_400]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ('"JOB_FINISH" "10.1" 1740791400 11 1001 33554450 4\n', "LSF"),
        ("JOBID   USER    STAT  QUEUE   FROM_HOST\n11 ann DONE gpu head\n", "LSF"),
        ("# Version: 8.1.9\nall.q:n1:g:ann:x:11:sge:0:17407:17408:17409" + ":0" * 34, "SGE"),
        ("=" * 62 + "\nqname        all.q\nhostname     n1\n", "SGE"),
    ],
)
@pytest.mark.parametrize("command", ["inspect", "size"])
def test_other_schedulers_are_named(elastic, write, text, name, command):
    assert elastic(command, write("log", text)).refused(name, "not supported", "CSV")


def test_a_spreadsheets_day_numbers_are_noticed(inspect):
    log = HEADER + "1|COMPLETED|45719|45719|45720|1-00:00:00|gres/gpu=1\n"
    assert "--time-unit submit_time=d" in inspect(log)["warnings"][0]


def test_an_swf_header_with_any_line_ends(write):
    text = (CASES / "header.swf").read_text().replace("\n", "\r")
    assert read_trace(write("log", text)).cluster_gpus == 100


def test_a_step_whose_id_a_spreadsheet_cut_is_no_job(inspect, write):
    log = HEADER + "".join(row(name, 0, 0, 1) for name in ("100", "100.batch", "100", "101"))
    assert inspect(log.replace("|", ","))["gpu_hours"] == 16


def test_two_clusters_may_use_one_id(inspect):
    log = "Cluster|" + HEADER + row("a|1", 0, 0, 1) + row("b|1", 0, 0, 2)
    assert inspect(log)["gpu_hours"] == 24


@pytest.mark.parametrize("separator", "|,")
@pytest.mark.parametrize("later", ["Start|Submit|End", "Submit|Start|End|User"])
def test_exports_that_were_joined_under_different_headers_are_refused(
    elastic, write, separator, later
):
    second = HEADER.replace("Submit|Start|End", later)
    log = write(
        "log", (HEADER + row(1, 0, 1, 2) + second + row(2, 1, 1, 3)).replace("|", separator)
    )
    assert elastic("inspect", log).refused("line 3: a second header")


def test_an_elapsed_that_a_spreadsheet_cut_is_not_taken_for_minutes(elastic, inspect, write):
    whole = inspect(HEADER + row(1, 0, 1, 2.5).replace("5400", "1:30"))
    assert (whole["gpu_hours"], whole["assumptions"]) == (12, [])
    log = write("log", f"JobID,Submit,Elapsed,AllocTRES\n1,{at(0)},1:30,gres/gpu=8\n")
    assert elastic("inspect", log).refused("cut short, as by a spreadsheet")
