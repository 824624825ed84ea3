"""PBS's accounting log, replayed and sized."""

import pytest

from elastic.sizing import read_usage
from elastic.sizing.usage import Ending
from elastic.traces import LogOptions, read_trace

ZERO = 1_740_787_200


def record(kind, job_id, more="", **times):
    stamps = " ".join(f"{name}={ZERO + time_s}" for name, time_s in times.items())
    who = 'user=ann group=g account="bio lab" jobname=train queue=gpu'
    return f"03/01/2025 01:10:00;{kind};{job_id}.head;{who} {stamps} {more}\n"


LOG = "".join(
    [
        "03/01/2025 00:00:00;L;license;floating license hour:0 day:0\n",
        record("Q", 1, "etime=0 Resource_List.ngpus=4", ctime=0),
        record("S", 1, "Resource_List.ngpus=4", ctime=0, start=600),
        record("R", 1, "Resource_List.ngpus=4", ctime=0, start=600, end=1000),
        record(
            "E",
            1,
            "Resource_List.ngpus=4 Resource_List.walltime=48:00:00 Exit_status=0",
            ctime=0,
            etime=0,
            start=1500,
            end=5100,
        ),
        record("E", "2[]", "Resource_List.ngpus=1 Exit_status=0", ctime=0, start=0, end=900),
        record("E", "2[0]", "Resource_List.select=2:ngpus=2+ngpus=1", ctime=0, start=0, end=100),
        record("E", 3, "exec_vnode=(a:ngpus=2)+(b:ngpus=1) Exit_status=1", qtime=0, start=5, end=9),
        record("E", 4, "Resource_List.nodes=2:ppn=4:gpus=3", ctime=0, start=0, end=7),
        record("E", 5, "start=0 Resource_List.ngpus=1", ctime=0, end=7),
        record("Q", 6, "Resource_List.ngpus=1", ctime=0),
        "03/01/2025 00:10:00;D;6.head;requestor=ann@head\n",
        record("S", 7, "Resource_List.ngpus=1", ctime=0, start=50),
        record("E", 8, "Resource_List.ncpus=16 Exit_status=0", ctime=0, start=0, end=7),
    ]
)


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_each_run_is_a_job(write, ending):
    trace = read_trace(write("log", LOG.replace("\n", ending)))
    ran = [
        (trace.job_id[r], trace.logged_wait_s[r], trace.duration[r], trace.gpus[r], trace.state[r])
        for r in trace.runs_on(100).nonzero()[0]
    ]
    assert ran == [
        ("1.head", 600, 400, 4, "REQUEUED"),
        ("1.head", 500, 3600, 4, "COMPLETED"),
        ("2[0].head", 0, 100, 5, ""),
        ("3.head", 5, 4, 3, "FAILED"),
        ("4.head", 0, 7, 6, ""),
        ("7.head", 50, 5050, 1, "RUNNING"),
    ]
    assert trace.skipped_by_reason() == {"never started": 2, "no GPU": 1}
    assert (trace.account[1], trace.partition[1], trace.time_limit[1]) == (
        "bio lab",
        "gpu",
        172_800,
    )


def gpu_hours(elastic, write, *records):
    found = elastic("inspect", write("log", "".join(records)), "--json").json
    return found["usable"], found["gpu_hours"]


def test_a_rerun_that_is_logged_twice_counts_once(elastic, write):
    rerun = record("R", 1, "Resource_List.ngpus=2", ctime=0, start=0, end=3600)
    ended = record("E", 1, "Resource_List.ngpus=2", ctime=0, start=7200, end=10_800)
    assert gpu_hours(elastic, write, rerun, rerun, ended) == (1, 4)


def test_a_kill_after_the_walltime_is_a_timeout(write):
    more = "Resource_List.ngpus=1 Resource_List.walltime=01:00:00 Exit_status=271 "
    used = "resources_used.walltime=01:00:40"
    log = record("E", 1, more + used, ctime=0, start=0, end=3640)
    log += record("E", 2, more + "resources_used.walltime=00:10:00", ctime=0, start=0, end=600)
    assert read_trace(write("log", log)).state == ["TIMEOUT", "CANCELLED"]


def test_any_attribute_can_be_counted(elastic, write):
    trace = read_trace(
        write("log", LOG.splitlines()[-1]), LogOptions({"gpus": "Resource_List.ncpus"})
    )
    assert trace.gpus.tolist() == [16]
    assert elastic("inspect", "log", "--column", "gpus=ncpus").refused("no record has ncpus")


def used(job_id, status, memory, cput="08:00:00"):
    more = "Resource_List.mem=16gb Resource_List.ncpus=16 Resource_List.nodect=2 "
    more += f"Exit_status={status} resources_used.mem={memory} resources_used.cput={cput} "
    more += "resources_used.walltime=01:00:00 resources_used.cpupercent=600"
    return record("E", job_id, more, ctime=0, start=0, end=3600)


def test_usage_is_for_a_chunk(elastic, write):
    rows = [(0, "4194304kb"), (-27, "1gb"), (271, "17gb"), (271, "1gb"), (0, "2048mb", "00:00:00")]
    usage = read_usage(write("log", "".join(used(at, *one) for at, one in enumerate(rows))))
    assert usage.readings["memory"].peak.tolist() == [2048, 512, 8704, 512, 1024]
    assert usage.readings["memory"].requested.tolist() == [8192] * 5
    assert usage.readings["cores"].peak.tolist() == [4, 4, 4, 4, 3]
    kinds = Ending.FINISHED, Ending.KILLED, Ending.KILLED, Ending.CUT_SHORT, Ending.FINISHED
    assert tuple(usage.ending) == kinds
    assert {one["category"] for one in elastic("size", "log", "--json").json} >= {"train"}


def test_unlike_chunks_are_not_averaged(write):
    log = used(1, 0, "4gb").replace("\n", " Resource_List.select=1:ncpus=1+1:ncpus=15\n")
    assert read_usage(write("log", log)).readings["memory"].peak.tolist() == [4096]


def test_a_job_deleted_after_a_rerun_ran_once(write):
    log = "".join(
        record(kind, 1, "Resource_List.ngpus=4", ctime=0, start=5, end=9) for kind in "RE"
    )
    assert read_trace(write("log", log)).duration.tolist() == [4]
