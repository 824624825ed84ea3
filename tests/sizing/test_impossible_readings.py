"""Readings are checked against what a task was given, and against the log's other fields."""

import json
import math

import pytest
from sacct_logs import export, job, on_gpus

from elastic.sizing import read_usage, size, usage_from_columns

NONE = math.nan
WRAPPED = str(2**64 - 1)


@pytest.fixture
def read(write):
    """The readings of one resource, and all the warnings as one text."""

    def run(text, resource, name="log.txt"):
        usage = read_usage(write(name, text))
        said = " ".join(size(usage).warnings)
        return pytest.approx(usage.readings[resource].peak.tolist(), rel=0.01, nan_ok=True), said

    return run


def step(**cells):
    return {"step": "batch", "MaxRSS": "2000M"} | cells


@pytest.mark.parametrize(
    ("rows", "cores", "phrase"),
    [
        (job(step(TotalCPU="00:00.004", TRESUsageInTot="cpu=06:00:00")), 6, "another is used"),
        (job(step(TotalCPU=0, TRESUsageInMax="energy=0,cpu=06:00:00")), 6, "another is used"),
        (job(step(step=0, NTasks=4, TotalCPU=1, AveCPU="02:00:00")), 2, "another is used"),
        (job(step(TRESUsageInTot="cpu=06:00:00"), TotalCPU="900-00:00:00"), 6, "another is used"),
        (job(step(TRESUsageInTot="cpu=213503982334-14:25:51"), TotalCPU="06:00:00"), 6, "another"),
        (job(step(TRESUsageInTot="cpu=05:59:00"), TotalCPU="06:00:00"), 6, ""),
        (job(step(AveCPU="INVALID"), TotalCPU="06:00:00"), 6, ""),
        (job(step(), TotalCPU="40:00:00"), NONE, "impossibly far above"),
        (job(step(), TotalCPU="00:00.020"), NONE, "next to no CPU time"),
        (job(step(), TotalCPU="00:00:00"), NONE, "next to no CPU time"),
        (job(step(), TotalCPU="00:00:09", State="TIMEOUT"), NONE, "a signal ended"),
        (job(step(), TotalCPU="06:00:00", State="TIMEOUT"), 6, ""),
        (job(step(MaxRSS="2M"), TotalCPU="00:00.036"), 1e-5, ""),
    ],
)
def test_slurms_cpu_time(read, rows, cores, phrase):
    found, said = read(export(rows), "cores")
    assert found == [cores]
    assert phrase in said if phrase else "reading of cores" not in said and "field" not in said


ONE_NODE = {"NNodes": 1, "AllocCPUS": 32, "TotalCPU": "32:00:00"}


@pytest.mark.parametrize(
    "steps",
    [
        [step(**ONE_NODE)],
        [step(**ONE_NODE), {"step": "extern", "NTasks": 10, "TotalCPU": 0}],
        [step(**ONE_NODE), step(step=0, NNodes=9, NTasks=9, TotalCPU="288:00:00")],
        [step(**ONE_NODE | {"TotalCPU": 1}), step(step=0, **ONE_NODE)],
        [step(step=at, **ONE_NODE) for at in range(3)],
        [step(step=at, **ONE_NODE) for at in range(10)],
    ],
)
def test_cores_are_over_the_nodes_that_were_recorded(read, steps):
    assert read(export(job(*steps, nodes=10, cpus=320, mem="320G")), "cores")[0] == [32]


def farm(*starts, **more):
    times = {"Elapsed": "00:20:00", "MaxRSS": "3000M", "NNodes": 1}
    return job(*(times | {"Start": f"2025-03-03T10:{start}"} for start in starts), **more)


@pytest.mark.parametrize(
    ("rows", "without", "memory_mb"),
    [
        (farm("00:07", "00:08", "10:00"), (), 9000),
        (farm("00:07", "20:06", "40:07"), (), 3000),
        (farm("00:07", "15:00", "30:00"), (), 6000),
        (farm(*["00:07"] * 4, nodes=2, mem="64G"), (), 6000),
        (farm(*["00:07"] * 4, Elapsed="00:20:00"), ["Start"], 12_000),
        (farm("00:07", "20:07", "40:07"), ["Start"], 3000),
        (farm("no time", "at all"), (), 3000),
        (farm(*["00:07"] * 4, mem="8G"), (), 8192),
        (job(step(), step(step=0)), (), 4000),
    ],
)
def test_steps_that_run_at_once_add_up(read, rows, without, memory_mb):
    assert read(export(rows, without=without), "memory")[0] == [memory_mb]


def test_steps_of_sacct_json_add_up_too(read):
    def one(start):
        used = [{"type": "mem", "count": 2**30}, {"type": "cpu", "count": 600_000}]
        time = {"start": {"set": True, "number": 1_740_960_007 + start}, "elapsed": 600}
        return {"time": time, "tres": {"requested": {"max": used, "total": used}}}

    entry = {
        "job_id": 1,
        "time": {"submission": 1, "elapsed": 1200},
        "steps": [one(0), one(5), one(605)],
    }
    text = json.dumps({"jobs": [entry]})
    assert (read(text, "memory")[0], read(text, "cores")[0]) == ([2048], [1.5])


@pytest.mark.parametrize(
    ("cells", "memory_mb", "phrase"),
    [
        ({"MaxRSS": "900G"}, NONE, "impossibly far above"),
        ({"MaxRSS": "17179869184G"}, NONE, "Left out the reading of memory for 1 of 2"),
        ({"MaxRSS": WRAPPED, "TRESUsageInTot": "mem=3G"}, 3072, "another is used"),
        ({"MaxRSS": "50G"}, 51_200, "above the request"),
        ({"MaxRSS": "20G", "NTasks": 8}, 32_768, "add up to more than the job had"),
        ({"MaxRSS": "31.9G"}, 32_666, "page cache"),
    ],
)
def test_slurms_memory(read, cells, memory_mb, phrase):
    found, said = read(export(job(cells), job(step())), "memory")
    assert found == [memory_mb, 2000]
    assert phrase in said


def test_a_failure_with_an_impossible_peak_is_no_kill(write):
    log = export(job(step(MaxRSS=WRAPPED), State="FAILED", ExitCode="1:0"), job(step()))
    assert size(read_usage(write("log.txt", log))).of("memory").killed == 0


@pytest.mark.parametrize(("tasks", "is_assumed"), [(1, True), (2, True), (4, False), (8, False)])
def test_gpu_memory_is_for_each_gpu(read, tasks, is_assumed):
    found, said = read(export(on_gpus(4, tasks=tasks)), "gpu_memory")
    assert found == [30_000]
    assert ("spread evenly" in said) == is_assumed


def test_steps_that_share_a_gpu_add_up(read):
    steps = [step(step=at, TRESUsageInMax="gres/gpumem=9000M") for at in range(2)]
    assert read(export(job(*steps, gpus=1)), "gpu_memory")[0] == [18_000]


@pytest.mark.parametrize("amount", [WRAPPED, "16777216T", "4294967295K", "900G"])
def test_more_than_a_gpu_holds(read, amount):
    rows = job(step(TRESUsageInMax=f"gres/gpumem={amount}"), gpus=1)
    found, said = read(export(rows), "gpu_memory")
    assert found == [NONE]
    assert "Left out the reading of gpu_memory for 1 of 1 task (train)" in said


def test_a_peak_at_the_limit_raises_nothing_unless_told():
    usage = usage_from_columns(memory=[9990] * 9, requested_memory=[10_000] * 9, wall_time=[1] * 9)
    assert size(usage).of("memory").tries == (10_000,)
    assert size(usage, headroom=0.1).of("memory").first_allocation > 10_000


@pytest.mark.parametrize(
    ("load", "cpus", "cores"),
    [("800%", 1, 8), ("9000%", 2, NONE), ("9000%", 96, 90), ("31000%", "-", NONE), ("0%", 1, NONE)],
)
def test_nextflow_may_run_over_its_request_but_not_a_machine(read, load, cpus, cores):
    text = f"hash,realtime,%cpu,cpus,peak_rss\na,1h,{load},{cpus},1 GB\n"
    assert read(text, "cores")[0] == [cores]


def test_a_table_with_one_impossible_row(read):
    text = "memory,requested_memory,wall_time\n9,,1\n9,,1\n1.8e13,,1\n9e5,4000,1\n9e3,100,1\n"
    found, said = read(text, "memory")
    assert found == [9, 9, NONE, NONE, 9000]
    assert said.count("Left out the reading of memory for 1 of 5") == 2


@pytest.mark.parametrize(
    ("rss", "pss", "memory_mb"),
    [(9000, 2000, 2000), (2100, 2000, 2100), (9000, 0, 9000), (9000, "NA", 9000), (9000, 5, 9000)],
)
def test_snakemakes_shared_pages(read, rss, pss, memory_mb):
    assert read(f"s,max_rss,max_uss,max_pss\n60,{rss},400,{pss}\n", "memory")[0] == [memory_mb]


def test_snakemake_has_two_fields_for_cores(read):
    assert read("s,max_rss,mean_load,cpu_time\n60,9,9e6,120\n", "cores")[0] == [2]


@pytest.mark.parametrize(
    ("rows", "killed"),
    [
        ("b,7,FAILED,-,9m,1h,4 GB,-", 1),
        ("b,7,FAILED,2147483647,-,-,4 GB,-", 1),
        ("b,7,FAILED,-,9m,1h,4 GB,-\nb,8,COMPLETED,0,9m,1h,8 GB,1 GB", 1),
        ("b,7,FAILED,-,9m,1h,4 GB,-\nb,8,COMPLETED,0,9m,1h,4 GB,1 GB", 0),
        ("b,7,FAILED,-,59m 50s,1h,4 GB,-", 0),
        ("b,-,FAILED,-,-,1h,4 GB,-", 0),
        ("b,7,ABORTED,-,9m,1h,4 GB,-", 0),
        ("b,7,FAILED,1,9m,1h,4 GB,-", 0),
    ],
)
def test_a_nextflow_task_with_no_exit_status(write, rows, killed):
    top = "name,native_id,status,exit,realtime,time,memory,peak_rss\n"
    log = write("trace.csv", f"{top}a,1,COMPLETED,0,9m,1h,4 GB,1 GB\n{rows}\n")
    assert size(read_usage(log)).of("memory").killed == killed


def test_an_efficiency_report_that_has_only_steps(write):
    text = (
        ",JobID,JobName,RuleName,Elapsed,NNodes,NCPUS,MaxRSS,ReqMem,Elapsed_sec,RequestedMem_MB\n"
        "3,7.0,python,rule_sort_wildcards_a,00:01:00,1,1,204800K,,60.0,1000.0\n"
    )
    usage = read_usage(write("report.csv", text), category_pattern="^rule_(.+?)(?:_wildcards_|$)")
    assert size(usage).of("memory", "sort").in_sample.requested.waste == 800 * 60
