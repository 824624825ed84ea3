"""The public job logs: the options that each needs, and its jobs as plain pandas reads them.

Each reader gives a row for every job that ran on GPUs: `gpus`, `run_s`, and `wait_s` if it is
logged. None shares code with elastic.
"""

import json
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

SACCT_26 = (
    "JobID,JobIDRaw,Cluster,Partition,QOS,Account,Group,GID,User,UID,Submit,Eligible,Start,End,"
    "Elapsed,ExitCode,State,NNodes,NCPUS,ReqCPUS,ReqMem,ReqTRES,AllocTRES,Timelimit,NodeList,JobName"
)
SACCT_13 = (
    "JobID,JobName,State,ExitCode,Start,End,Elapsed,Timelimit,Partition,NodeList,AllocTRES,ReqMem,"
    "MaxRSS"
)


def jobs(gpus, run_s, wait_s=np.nan):
    frame = pd.DataFrame({"gpus": gpus, "run_s": run_s, "wait_s": wait_s})
    return frame[(frame.gpus > 0) & (frame.run_s >= 0)]


def between_s(first, last):
    first, last = (pd.to_datetime(one, format="ISO8601", errors="coerce") for one in (first, last))
    return (last - first).dt.total_seconds()


def swf(path):
    table = pd.read_csv(path, sep=r"\s+", comment=";", header=None, encoding="latin-1")
    table = table[(table[10] != 5) | (table[3] > 0)]  # less those cancelled in the queue
    return jobs(table[4].where(table[4] > 0, table[7]), table[3], table[2].where(table[2] >= 0))


def csv_of(gpus, run_s, wait_s=None):
    def read(path):
        table = pd.read_csv(path, comment="#")
        return jobs(table[gpus], table[run_s], table[wait_s] if wait_s else np.nan)

    return read


def dated_csv(path):
    table = pd.read_csv(path)
    run_s = between_s(table.start_time, table.end_time)
    return jobs(table.gpu_num, run_s, between_s(table.submit_time, table.start_time))


def alibaba_pods(path):
    table = pd.read_csv(path)
    started = table.scheduled_time
    return jobs(table.num_gpu, table.deletion_time - started, started - table.creation_time)


def alibaba_tasks(path):
    table = pd.read_csv(path, skipinitialspace=True)
    table = table[(table.status == "Terminated") & (table.task_create_time > 0)]
    run_s = table.task_end_time - table.task_create_time
    return jobs(table.number_of_instances, run_s.where(table.task_end_time > 0))


def swim(path):
    """From the input's bytes, by the assumptions in docs/logs.md."""
    size_bytes = pd.read_csv(path, sep="\t", header=None)[3]
    workers = np.ceil(size_bytes / 1e9).clip(1, 256)
    return jobs(workers, (15 + size_bytes / workers / 25e6).round(3))


def philly_json(path):
    rows = []
    for job in json.loads(path.read_text()):
        runs = pd.DataFrame(job["attempts"])
        gpus = max(sum(len(node["gpus"]) for node in nodes) for nodes in runs.detail)
        wait = pd.Timestamp(runs.start_time[0]) - pd.Timestamp(job["submitted_time"])
        rows.append((gpus, between_s(runs.start_time, runs.end_time).sum(), wait.total_seconds()))
    return jobs(*map(pd.Series, zip(*rows, strict=True)))


def sacct(columns):
    def read(path):
        table = pd.read_csv(path, sep="|", names=columns.split(","), dtype=str, quoting=3)
        table = table[~table.JobID.str.contains(".", regex=False) & table.Start.notna()]
        gpus = table.AllocTRES.str.extract(r"gres/gpu=(\d+)")[0].astype(float)
        wait_s = between_s(table.Submit, table.Start) if "Submit" in table else np.nan
        return jobs(gpus, between_s(table.Start, table.End), wait_s)

    return read


def sacct_json(path):
    (job,) = json.loads(path.read_text())["jobs"]  # which still runs
    (gpus,) = (one["count"] for one in job["tres"]["allocated"] if one["name"] == "gpu")
    times = job["time"]
    return jobs(
        pd.Series([gpus]), pd.Series([times["elapsed"]]), times["start"] - times["submission"]
    )


class Log(NamedTuple):
    read: Callable | None
    """None if it holds no GPU job, so that every command must refuse it."""
    options: str = ""


ITP = Log(csv_of("num_gpu", "duration"))
KNOWN = {
    "*.swf.gz": Log(swf),
    "itp/*.csv": ITP,
    "acme-*.csv": Log(dated_csv),
    "helios-three-jobs.csv": Log(dated_csv),
    "helios-venus-slice.csv": Log(
        csv_of("num_chips", "duration_s"), "--column gpus=num_chips --time-unit submit_time=us"
    ),
    "alibaba-2023-pods.csv": Log(alibaba_pods),
    "alibaba-2017-batch-tasks.csv": Log(alibaba_tasks),
    "philly-attempts.csv": Log(csv_of("gpu_num", "run_time", "wait_time")),
    "philly-one-job.json": Log(philly_json),
    "swim-*.tsv": Log(swim),
    "4285-jobs-no-header.txt": Log(sacct(SACCT_26), f"--columns {SACCT_26}"),
    "gpu-no-header.txt": Log(sacct(SACCT_13), f"--columns {SACCT_13} --column submit_time=Start"),
    "51-columns.txt": Log(None),
    "sacct-23.11.json": Log(sacct_json),
    "tres-gpu-counts.json": Log(None),
}


def known(path):
    """None for a file that has been added to the folder since."""
    return next((log for pattern, log in KNOWN.items() if path.match(pattern)), None)
