"""What the pages and the terminal say, and where they say it."""

import csv
import html
import re
from pathlib import Path

import numpy as np
import pytest

from elastic.common.diagnostics import Diagnosed
from elastic.common.formatting import format_exact_duration
from elastic.report.cautions import major_warnings
from elastic.sched import replay
from elastic.traces import trace_from_columns

EXAMPLES = Path(__file__).parents[2] / "examples"
QUICK = ["--workers", 1, "--seeds", 1, "--no-search", "--elastic-share", 1, "--mix", "even"]
LOG = "submit_time,duration,gpus\n0,500,2\n9,500,4\n"


def text_of(path="page.html"):
    page = re.sub(r"<(script|style).*?</\1>", "", Path(path).read_text(), flags=re.S)
    return html.unescape(re.sub(r"<[^>]*>", "", page.replace("</td>", "|")))


def answer_of(path="page.html"):
    """The verdict and its caution, and the rest of the answer, which follows the first chart."""
    parts = re.findall(r'"(?:answer|more)">(.*?)</div>', Path(path).read_text(), re.S)
    return html.unescape("".join(parts))


@pytest.mark.parametrize("command", [["replay"], ["compare", *QUICK]])
def test_doubts_about_a_log_stand_beside_the_answer(elastic, write, command):
    elastic("fit", EXAMPLES / "timings.csv")
    shown = elastic(
        *command, write("log", LOG + "9,500,64\n"), "--gpus", 8, "--report", "page.html"
    )
    doubts = [
        "1 of 3 jobs are left out (larger than the cluster: 1)",
        "The jobs that the cluster could never run hold 91.4%",
    ]
    if command == ["replay"]:
        doubts.append("In the even mix, every job that names no profile scales like timings")
    for doubt in doubts:
        assert f"Caution: {doubt}" in answer_of()
        assert f"Caution: {doubt}" in shown.out.partition("Completion time, average")[0]
        assert text_of().count(doubt) == 1


@pytest.mark.parametrize(
    ("log", "options", "doubt"),
    [
        (LOG, "--policy fifo", "assumed to have 8 GPUs, from the log's demand"),
        (LOG, "--gpus 4 --policy fifo --admission drop", "leave out 1 job that the policy dropped"),
        (LOG, "--gpus 8 --policy greedy-srpt --mix t4-bert", "told each job's exact remaining"),
        (
            "start_time,duration,gpus\n0,500,2\n",
            "--gpus 8 --column submit_time=start_time",
            "Starts stand in",
        ),
        (
            "submit_time,duration,gpus,gpu_type\n0,500,2,a100\n0,500,2,t4\n",
            "--gpus 8 --policy fifo",
            "replayed as one pool",
        ),
        (
            "submit_time,duration,gpus,wait_time\n0,500,2,7200\n",
            "--gpus 8 --policy slurm",
            "Jobs really waited 2.0 h",
        ),
        (
            "submit_time,duration,gpus\n0,5,2\n900000,5,2\n",
            "--gpus 8 --policy fifo",
            "no job lasts over 5 s",
        ),
        ("job_id,submit_time,duration,gpus\na,0,500,2\na,9,500,2\n", "--gpus 8", None),
    ],
)
def test_what_a_replay_is_doubted_for(elastic, write, log, options, doubt):
    shown = elastic("replay", write("log", log), *options.split())
    cautions = [line for line in shown.out.splitlines() if line.startswith("Caution: ")]
    assert (shown.status, [doubt in line for line in cautions]) == (0, [True] if doubt else [])


@pytest.mark.parametrize(
    ("skipped", "is_doubt"),
    [
        ({}, False),
        ({"no GPU": 40, "running": 5}, False),
        ({"running": 10}, True),
        ({"no GPU": 60}, True),
    ],
)
def test_jobs_left_out_are_a_doubt_if_they_are_many(skipped, is_doubt):
    assert len(list(major_warnings(Diagnosed(), skipped, 100))) == is_doubt


@pytest.mark.parametrize("unread", [1, 9])
def test_doubts_about_sizes_stand_beside_the_answer(elastic, write, unread):
    rows = "rare,100,60\n" * 3 + "usual,100,60\n" * 30 + "usual,,60\n" * unread
    shown = elastic(
        "size", write("log", "category,memory,wall_time\n" + rows), "--report", "page.html"
    )
    for answer in (answer_of(), shown.out.partition("category  ")[0]):
        assert "Caution: Too few tasks (under 20) to trust the advice for rare" in answer
        assert ("Caution: There is no reading of memory" in answer) == (unread == 9)
    assert "There is no reading of memory" in text_of()


def test_a_lead_on_few_seeds_is_doubted(elastic):
    options = "--classes etl --hours 0.2 --seeds 2 --agents fixed,planner --workers 1"
    shown = elastic("bench", *options.split(), "--report", "page.html")
    for answer in (answer_of(), shown.out.partition("Simulated")[0]):
        assert "Caution: Under ten seeds" in answer
        assert "Caution: The classes were changed" in answer
        assert "No agent wins clearly. planner is first on etl." in answer


def test_advice_that_rests_on_an_assumed_network_says_so(elastic):
    elastic("fit", EXAMPLES / "one-gpu.csv")
    shown = elastic("advise", "one-gpu", "--gpus", 8, "--deadline", "8h", "--report", "page.html")
    for answer in (answer_of(), shown.out.partition("speed-up")[0]):
        assert "meets the deadline of 8 h" in answer
        assert "Caution: The network was not measured for 8 GPUs" in answer
        assert "Caution: There is no noise table" in answer


def test_a_deadline_is_never_rounded():
    times = map(format_exact_duration, [45, 5400, 6000, 5001, 129_600, 172_800])
    assert list(times) == ["45 s", "1.5 h", "100 min", "5,001 s", "36 h", "2 days"]


def test_a_peak_that_averages_would_hide_is_named_with_its_holders():
    # Jobs that never wait; a burst behind a brief, wide job; and a lasting queue behind another.
    rows = [(1e4 * at, 5000, 1) for at in range(600)]
    rows += [(7000, 60, 7), *[(7010, 1, 2)] * 9, (56_000, 1e4, 6), *[(56_010, 1, 4)] * 3]
    submit_s, duration_s, gpus = np.array(rows).T
    trace = trace_from_columns(submit_time=submit_s + 50, duration=duration_s, gpus=gpus)
    timeline = replay(trace, "backfill", gpus=8, restart_delay_s=0, timeline=True).timeline
    peak = timeline.peak
    assert (peak["time_s"], peak["waiting"], peak["holders"][0]["gpus"]) == (7010, 9, 7)
    assert max(timeline.waiting) < 3 < max(timeline.most_waiting) == 9
    assert trace.job_id[600] in timeline.job_ids


def test_jobs_that_start_at_once_make_no_peak():
    trace = trace_from_columns(submit_time=[0, 0, 100], duration=[100, 100, 5], gpus=[4, 4, 8])
    assert replay(trace, "fifo", gpus=8, restart_delay_s=0, timeline=True).timeline.peak is None


def test_fit_gives_intervals_past_what_was_measured(elastic):
    options = ["--network", "ethernet-100g", "--parameters", "25.6M", "--report", "page.html"]
    assert elastic("fit", EXAMPLES / "one-gpu.csv", *options).status == 0
    rows = re.findall(r"(\d+)\|([a-z]+)\|.*ms \(\d+-\d+\)", text_of())
    assert rows == [("1", "measured"), *((str(2**n), "assumed") for n in range(1, 7))]
    assert re.search(
        r'"name":"local batch 16".*?"x":\[1,2,3,[\d,]*,64\]', Path("page.html").read_text()
    )
    flags = set(re.findall(r"--[a-z-]+", elastic("fit", "--help").out))
    assert set(re.findall(r"--[a-z-]+", text_of())) <= flags


def test_a_profile_with_no_points_claims_no_dots(elastic):
    assert elastic("advise", "a100-resnet50", "--report", "page.html").status == 0
    assert "Dots are measured" not in text_of()


def test_size_gives_one_retry_size(elastic):
    elastic("size", EXAMPLES / "usage.csv", "--resource", "memory", "--report", "page.html")
    assert "|16,192|(32,384)|" in text_of()
    assert "is 16,192 MB. Only a task larger than any seen is retried at 32,384 MB" in text_of()


def test_size_gives_its_saving(elastic, write):
    log = write("log", "memory,requested_memory,wall_time\n" + "1024,4096,3600\n" * 20)
    assert "saves 60.0 of 80.0 GB-hours" in elastic("size", log, "--mode", "waste").out


def test_a_comparison_gives_money_and_ranges(elastic, write, toy_profiles):
    log = write("log", "submit_time,duration,gpus,batch,profile\n0,3600,1,100,linear\n")
    options = ["--profiles", toy_profiles, "--workers", 1, "--gpus", 4, "--gpus-per-node", 4]
    options += ["--restart-delay", "0,900", "--elastic-share", 1, "--price", 10, "--no-search"]
    shown = elastic("compare", log, *options, "--policies", "greedy").out
    assert re.search(
        r"their cost +\$10 +\$10 \(0%\)\s+over the assumptions tried +\$10 to \$20", shown
    )
    assert "slowest 1% of jobs, it cuts the completion time from 1.0 h to 15.0 min" in shown


@pytest.mark.parametrize(
    ("options", "opening"),
    [
        ("--policy backfill", "Against today (slurm), backfill then"),
        ("--policy dp --baseline greedy", "Against elastic scheduling (greedy), elastic sch"),
        ("--elastic-share 0", "Against today (slurm), greedy "),
    ],
)
def test_a_policy_is_called_only_what_it_is(elastic, write, options, opening):
    shown = elastic("compare", write("log", LOG), *QUICK, *options.split())
    assert opening in shown.out


@pytest.mark.parametrize("command", [["replay"], ["compare", *QUICK]])
@pytest.mark.parametrize("user", ["alice", "carol"])
def test_no_page_names_a_user(elastic, write, command, user):
    limits = "".join(f"[[limits]]\nuser = '{name}'\nmax_gpus = 4\n" for name in ("alice", "bobby"))
    cluster = write("c.toml", f"[[pools]]\nname = 'p'\nnodes = 1\ngpus_per_node = 8\n{limits}")
    log = write("log", f"submit_time,duration,gpus,user\n0,500,2,{user}\n")
    assert elastic(*command, log, "--cluster", cluster, "--report", "page.html").status == 0
    assert "4 GPUs for one user (2 such limits)" in text_of()
    assert not re.search(r"\b(alice|bobby|carol)\b", Path("page.html").read_text())


def test_jobs_out_has_the_user_account_and_partition_as_text(elastic, write):
    log = write("log", 'submit_time,duration,gpus,user,account\n0,5,1,=1+1,"a,b"\n0,5,0,,bio\n')
    assert elastic("replay", log, "--jobs-out", "jobs.csv").status == 0
    assert [row[7:] for row in csv.reader(Path("jobs.csv").read_text().splitlines())] == [
        ["user", "account", "partition", "elastic"],
        ["'=1+1", "a,b", "", "true"],
        ["", "bio", "", "false"],
    ]
