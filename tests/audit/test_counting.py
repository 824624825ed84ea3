"""What an audit counts from the log alone."""

import io
import json
import random
from collections import Counter

import made_up_site
import pandas as pd
import pytest

from elastic.audit import audit
from elastic.clusters import ClusterSpec, Limit, Outage, Pool
from elastic.traces import read_trace, trace_from_columns

approx = pytest.approx


def counted(trace, **options):
    return audit(trace, tries_changes=False, **options)


@pytest.mark.parametrize("seed", range(2))
def test_the_figures_are_those_of_plain_pandas(write, seed):
    text, cluster = made_up_site.export(500, seed), write("site.toml", made_up_site.cluster_file())
    found = counted(read_trace(write("jobs.txt", text)), cluster=cluster)
    jobs = pd.read_csv(io.StringIO(text), sep="|", parse_dates=["Submit", "Start", "End"])
    jobs["gpus"] = jobs.AllocTRES.str.extract(r"gres/gpu=(\d+)")[0].astype(int)
    jobs["gpu_type"] = jobs.AllocTRES.str.extract(r"gpu:(\w+)")[0]
    jobs["size"] = jobs.gpus.map({1: "1", 2: "2", 4: "3-4", 8: "5-8"})
    jobs["wait"] = (jobs.Start - jobs.Submit).dt.total_seconds()
    jobs["hours"] = (jobs.End - jobs.Start).dt.total_seconds() * jobs.gpus / 3600
    by_state = jobs.groupby(jobs.State.str.split().str[0]).hours.sum()
    assert found.gpu_hours_by_state == approx(by_state.to_dict())
    assert found.waste.unfinished_gpu_hours == approx(by_state.drop("COMPLETED").sum())
    for by in ("Account", "User", "Partition", "QOS", "gpu_type", "size"):
        ours = {
            g.name: [g.jobs, g.gpu_hours, g.avg_wait_s] for g in found.groups if g.by == by.lower()
        }
        assert ours == {
            name: approx([len(own), own.hours.sum(), own.wait.mean()])
            for name, own in jobs.groupby(by)
        }
    periods = jobs.groupby(jobs.Submit.dt.floor("6h")).wait.agg(["size", "mean"])
    assert {
        pd.Timestamp(found.epoch_s + one.start_s, unit="s"): [one.jobs, one.avg_wait_s]
        for one in found.over_time
        if one.jobs
    } == {start: approx(list(row)) for start, row in periods.iterrows()}
    last = jobs.Submit.max()
    held = (jobs.End.clip(upper=last) - jobs.Start.clip(upper=last)).dt.total_seconds() @ jobs.gpus
    unheld = approx((32 * (last - jobs.Submit.min()).total_seconds() - held) / 3600)
    assert found.waste.cluster.unheld_gpu_hours == unheld
    assert sum(one.unheld_gpu_hours for one in found.waste.pools) == unheld
    limit_s = pd.to_timedelta(jobs.Timelimit.str.replace("-", " days ")).dt.total_seconds()
    used = jobs.hours * 3600 / jobs.gpus / limit_s
    assert found.waste.time_limits.median_used_share == approx(used.median())
    assert found.waste.time_limits.jobs_by_tenth[0] == (used < 0.1).sum()
    assert sum(found.wait_shares.values()) == approx(1)


def test_each_part_of_a_wait_has_its_cause():
    pools = Pool("a", 8, 8, partitions=("a",)), Pool("b", 8, 8, partitions=("b",))
    spec = ClusterSpec(pools, (Outage(700, 800, (0,)),), (Limit({"account": ("bio",)}, 4),))
    # The last job is held to 100, is at bio's limit to 300, and has a full pool to 450, where the
    # other pool is full too until 400. Then its pool is idle, but for the outage.
    trace = trace_from_columns(
        submit_time=[0, 0, 300, 0],
        eligible_time=[0, 0, 300, 100],
        wait_time=[0, 0, 0, 1000],
        duration=[300, 400, 150, 50],
        gpus=[4, 8, 8, 4],
        account=["bio", "nlp", "nlp", "BIO"],
        partition=["a", "b", "a", "a"],
    )
    found = counted(trace, cluster=spec)
    assert {cause: share for cause, share in found.wait_shares.items() if share} == approx(
        {"not_eligible": 0.1, "limit": 0.2, "full": 0.1, "idle_elsewhere": 0.05}
        | {"outage": 0.1, "idle_in_pool": 0.45}
    )
    assert [(str(one.limit), one.share) for one in found.limits] == [
        ("4 GPUs for account bio", 0.2)
    ]
    assert found.groups[0].main_cause == "idle_in_pool"


@pytest.mark.parametrize("seed", range(20))
def test_causes_are_those_found_second_by_second(seed):
    draw = random.Random(seed)
    jobs = [
        {
            "submit_time": (submit := draw.randrange(150)),
            "eligible_time": submit + draw.choice([0, 0, 9]),
            "wait_time": draw.choice([0, draw.randrange(60)]),
            "duration": draw.randrange(50),
            "gpus": draw.choice([1, 1, 2, 4]),
            "account": draw.choice("xy"),
            "user": draw.choice("pqr"),
            "partition": draw.choice("ab"),
        }
        for _ in range(50)
    ]
    sizes = {"a": 8, "b": 6}
    pools = tuple(Pool(name, gpus, 8, partitions=(name,)) for name, gpus in sizes.items())
    limits = Limit({"account": ("x",)}, 6), Limit({"user": ("*",)}, 7, max_jobs=3)
    seconds, at_limits = Counter(), Counter()
    for job in jobs:
        for now in range(job["submit_time"], job["submit_time"] + job["wait_time"]):
            running = [
                one
                for one in jobs
                if 0 <= now - one["submit_time"] - one["wait_time"] < one["duration"]
            ]
            like = {k: [one["gpus"] for one in running if one[k] == job[k]] for k in job}
            holds = {
                "not_eligible": now < job["eligible_time"],
                0: job["account"] == "x" and sum(like["account"]) + job["gpus"] > 6,
                1: len(like["user"]) >= 3 or sum(like["user"]) + job["gpus"] > 7,
                "idle_in_pool": sum(like["partition"]) + job["gpus"] <= sizes[job["partition"]],
                "idle_elsewhere": sum(one["gpus"] for one in running) + job["gpus"] <= 14,
                "full": True,
            }
            cause = next(name for name in holds if holds[name])
            seconds["limit" if cause in (0, 1) else cause] += 1
            at_limits[cause] += 1
    trace = trace_from_columns(**{key: [job[key] for job in jobs] for key in jobs[0]})
    found, all_s = counted(trace, cluster=ClusterSpec(pools, (), limits)), seconds.total()
    shares = dict(found.wait_shares)
    shares["idle_in_pool"] += shares.pop("kept_for_larger")
    assert shares == approx({name: seconds[name] / all_s for name in shares})
    assert {limits.index(one.limit): one.share for one in found.limits} == approx(
        {at: at_limits[at] / all_s for at in (0, 1) if at_limits[at]}
    )


def test_the_wait_of_a_job_that_the_cluster_could_not_hold_has_no_cause():
    trace = trace_from_columns(
        submit_time=[0, 0], wait_time=[30, 90], duration=[9, 9], gpus=[2, 16]
    )
    found = counted(trace, cluster=ClusterSpec.uniform(8, 8))
    assert (found.wait_shares["idle_in_pool"], found.wait_shares["unknown"]) == (0.25, 0.75)
    assert "1 job ran that this cluster could not" in found.doubts[0]


def test_states_get_slurms_names():
    spelled = [
        "Pass",
        "CD",
        "CANCELLED by 7",
        "CANCELLED+",
        "Killed",
        "timed out",
        "OOM",
        "odd",
        "",
    ]
    trace = trace_from_columns(
        submit_time=[0] * 9, duration=[3600] * 9, gpus=[1] * 9, state=spelled
    )
    found = counted(trace)
    assert found.gpu_hours_by_state == {"CANCELLED": 3, "COMPLETED": 2} | dict.fromkeys(
        ["TIMEOUT", "OUT_OF_MEMORY", "ODD", "UNKNOWN"], 1
    )
    assert found.waste.unfinished_gpu_hours == 5


def test_a_bare_log_gets_what_it_supports_and_the_fields_for_the_rest(elastic, write):
    log = write("log.csv", "submit_time,duration,gpus\n0,3600,2\n10,7200,1\n")
    found = elastic("audit", log, "--json").json
    assert (found["gpu_hours"], found["changes"], found["cluster"]) == (4, [], None)
    assert found["gpu_hours_by_state"] is found["wait_shares"] is None
    assert found["baseline_check"]["matches"] is None
    assert [(one["name"], one["avg_wait_s"]) for one in found["groups"]] == [
        ("1", None),
        ("2", None),
    ]
    assert {"Start", "Account", "State"} <= set(found["missing_fields"])
    assert "- Start: how long jobs waited" in elastic("audit", log, "--report", "page.html").out


def test_work_in_samples_has_no_gpu_hours(elastic, write):
    log = write("log.csv", "submit_time,samples,gpus,profile\n0,1e5,2,t4-bert\n9,1e5,2,t4-bert\n")
    found = elastic("audit", log, "--gpus", 2, "--workers", 1, "--json", "--report", "a.html").json
    assert found["gpu_hours"] is found["groups"][0]["gpu_hours"] is None
    assert found["changes"][0]["avg_wait_s"] == 0 < found["baseline"]["avg_wait_s"]


def steps_log(field, *jobs):
    """A job is its type, GPUs and nodes, and then each step's name, seconds, tasks and reading."""
    lines = [f"JobID|Submit|ElapsedRaw|AllocTRES|NTasks|{field}"]
    for number, (kind, gpus, nodes, *steps) in enumerate(jobs):
        lines.append(f"{number}|2026-01-01T00:00:00|3600|gres/gpu:{kind}={gpus},node={nodes}||")
        lines += [
            f"{number}.{name}|2026-01-01T00:00:00|{run_s}||{tasks}|gres/gpuutil={reading},mem=1K"
            for name, run_s, tasks, reading in steps
        ]
    return "\n".join(lines) + "\n"


BUSY = "a100", 1, 1, ("batch", 3600, 1, 100)


@pytest.mark.parametrize(
    ("field", "job", "read_hours", "idle_hours"),
    [
        ("Tot", ("a100", 4, 1, ("batch", 3600, 1, 100), ("extern", 3600, 1, 0)), 4, 3),
        ("Tot", ("a100", 2, 1, ("batch", 3600, 1, 0), (0, 900, 2, 200), (1, 1800, 2, 100)), 2, 1),
        ("Ave", ("a100", 8, 2, ("batch", 3600, 1, 0), (0, 3600, 8, 75)), 8, 2),
        ("Max", ("a100", 8, 2, (0, 3600, "", 50)), 8, 4),
        ("Tot", ("a100", 2, 1, ("batch", 3600, 1, 0)), 2, 2),
        # None of these can be read: the other nodes, a huge number, a slice, a type that is all 0.
        ("Tot", ("a100", 8, 2, ("batch", 3600, 1, 400)), 0, 0),
        ("Tot", ("a100", 2, 1, ("batch", 3600, 1, 0), (0, 3600, 1, 2**63)), 0, 0),
        ("Tot", ("3g.40gb", 1, 1, ("batch", 3600, 1, 10)), 0, 0),
        ("Tot", ("mi250", 2, 1, ("batch", 3600, 1, 0)), 0, 0),
    ],
)
def test_gpus_held_but_idle(write, field, job, read_hours, idle_hours):
    log = write("jobs.txt", steps_log(f"TRESUsageIn{field}", job, BUSY))
    idle = counted(read_trace(log)).waste.held_idle
    assert (idle.measured_gpu_hours, idle.idle_gpu_hours) == approx((read_hours + 1, idle_hours))
    assert idle.unused_jobs == (0 < read_hours == idle_hours)


def test_gpu_use_is_read_from_json_too(write):
    def gres(name, count):
        return [{"type": "gres", "name": name, "count": count}]

    step = {"step": {"name": "batch"}, "time": {"elapsed": 3600}}
    step["tres"] = {"requested": {"total": gres("gpuutil", 50)}}
    job = {"job_id": 1, "time": {"submission": 10**9, "elapsed": 3600}, "steps": [step]}
    log = write("jobs.json", json.dumps({"jobs": [job | {"tres": {"allocated": gres("gpu", 2)}}]}))
    assert counted(read_trace(log)).waste.held_idle.idle_gpu_hours == 1.5


@pytest.mark.parametrize(("state", "hours"), [("EXIT", 4), ("DONE", 0), ("KAPUTT", None)])
def test_hours_lost_in_a_state_that_is_not_known_are_not_zero(elastic, write, state, hours):
    log = write("log.csv", f"submit_time,duration,gpus,state\n0,3600,2,DONE\n9,3600,4,{state}\n")
    found = elastic("audit", log, "--no-changes", "--json").json
    assert found["waste"]["unfinished_gpu_hours"] == hours
