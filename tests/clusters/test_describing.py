"""Cluster files: read, written, taken from Slurm's output, and inferred from a log."""

import random
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest

from elastic.clusters import ClusterSpec, Limit, Outage, Pool, describe_cluster, read_cluster
from elastic.sched import replay
from elastic.traces import trace_from_columns, write_trace

POOL = '[[pools]]\nname = "gpu"\nnodes = 2\ngpus_per_node = 8\n'
LOG = "submit_time,duration,gpus,partition\n2026-06-03 07:00,7200,16,gpu\n2026-06-03 07:00,9,1,x\n"
SPEC = ClusterSpec(
    (Pool("a", 16, 8, "a100", ("a",)), Pool("v", 32, 4, "v100", ("v",))),
    (Outage(400_000, 420_000, tuple(range(10))),),
    (Limit({"account": ("bio",)}, 8),),
)


@pytest.fixture(scope="module")
def campus():
    """A log whose waits are those of SPEC."""
    draw, count = random.Random(0), 900
    types = [draw.choice(["a100", "v100", "v100"]) for _ in range(count)]
    trace = trace_from_columns(
        submit_time=sorted(draw.randrange(900_000) for _ in types),
        duration=[draw.randint(600, 20_000) for _ in types],
        gpus=[draw.choice([1, 2, 4, 8 if kind == "a100" else 4]) for kind in types],
        nodes=[1] * count,
        gpu_type=types,
        partition=[kind[0] for kind in types],
        account=[draw.choice(["bio", "nlp", "vision", "robots"]) for _ in types],
    )
    found = replay(trace, "slurm", cluster=SPEC, restart_delay_s=0)
    return replace(trace, logged_wait_s=found.jobs.start_time - trace.submit_time)


@pytest.fixture
def campus_file(campus):
    with Path("campus.csv").open("w") as stream:
        write_trace(campus, stream)
    return "campus.csv"


def test_a_log_shows_its_pools_its_limit_and_its_outage(campus):
    found = describe_cluster(campus)
    assert [(p.gpu_type, p.gpus, p.gpus_per_node) for p in found.pools] == [
        ("a100", 16, 8),
        ("v100", 32, 4),
    ]
    assert list(map(str, found.limits)) == ["8 GPUs for account bio"]
    assert [outage.end_s for outage in found.outages] == [420_000]
    assert all(one.is_inferred for one in (*found.pools, *found.limits, *found.outages))


def test_partitions_alone_are_pools_unless_they_share_gpus(campus):
    untyped = replace(campus, gpu_type=None)
    assert [(p.name, p.gpus) for p in describe_cluster(untyped).pools] == [("v", 32), ("a", 16)]
    halves = [name + "xy"[row % 2] for row, name in enumerate(campus.partition)]
    pools = describe_cluster(replace(untyped, partition=halves)).pools
    assert [(p.partitions, p.gpus) for p in pools] == [(("vx", "vy"), 32), (("ax", "ay"), 16)]


def test_the_written_file_replays_the_log(elastic, campus_file):
    assert "inferred from the log" in elastic("cluster", campus_file, "--out", "c.toml").out
    options = "--cluster", "c.toml", "--policy", "slurm", "--restart-delay", 0, "--json"
    found = elastic("replay", campus_file, *options).json
    assert found["avg_queue_s"] == pytest.approx(found["logged_wait_s"], rel=0.05)


COMPARE = "--seeds", 1, "--workers", 1, "--elastic-share", 1, "--mix", "even", "--restart-delay", 0


def test_compare_infers_the_cluster_and_shrinks_its_pools(elastic, campus_file):
    found = elastic("compare", campus_file, *COMPARE, "--policies", "backfill", "--json").json
    assert (found["baseline"], found["gpus"], found["cluster"]["basis"]) == (
        "slurm",
        48,
        "inferred",
    )
    assert found["baseline_check"]["matches"] is True
    assert found["smallest"][0]["gpus"] <= 48
    assert [pool.gpus for pool in SPEC.resized(24).pools] == [8, 16]


def test_a_baseline_that_misses_the_log_opens_the_answer(elastic, write, campus_file):
    roomy = write("c.toml", POOL.replace("2", "40") + 'partitions = ["*"]')
    arguments = "compare", campus_file, *COMPARE, "--policies", "fifo", "--cluster", roomy
    found = elastic(*arguments, "--json", "--report", "page.html").json
    assert (found["baseline_check"]["matches"], found["smallest"]) == (False, [])
    assert "never shows more than 48 of the 320 GPUs" in found["warnings"][0]
    assert elastic(*arguments).out.startswith("The replay does not match the log.")
    assert "The replay does not match the log." in Path("page.html").read_text()


def test_a_log_with_no_waits_is_not_checked(elastic, write):
    found = elastic("compare", write("log", LOG), *COMPARE, "--no-search", "--json").json
    assert found["baseline_check"]["matches"] is found["baseline_check"]["logged_wait_s"] is None


@pytest.mark.parametrize("start", ["2026-06-03T08:00:00Z", '"2026-06-03 10:00+02:00"'])
def test_a_dated_outage_and_a_job_with_no_pool(elastic, write, start):
    write("c.toml", f"{POOL}[[outages]]\nstart = {start}\nend = 2026-06-03T14:00:00\nnodes = 1")
    found = elastic(
        "replay", write("log", LOG), "--cluster", "c.toml", "--policy", "slurm", "--json"
    )
    assert (found.json["avg_queue_s"], found.json["skipped"]) == (7 * 3600, 1)
    assert "No pool serves x" in found.err


@pytest.mark.parametrize(
    ("text", "phrases"),
    [
        (POOL.replace("nodes =", "node ="), ["[[pools]] 1, key node", "Did you mean nodes"]),
        (POOL.replace("2", '"two"'), ["key nodes", "integer"]),
        (POOL.replace("2", "0"), ["key nodes"]),
        (POOL + "speed = nan", ["key speed"]),
        (POOL + POOL, ["[[pools]] 2, key name"]),
        (POOL.replace("[[pools]]", "[pools]"), ["two brackets"]),
        (POOL + "[[limit]]", ["limit", "Did you mean limits"]),
        (POOL + "[[limits]]\nmax_gpus = 2", ["[[limits]] 1", "account"]),
        (POOL + '[[limits]]\nuser = "*"', ["max_gpus"]),
        (POOL + "[[outages]]\nstart = 9\nend = 5", ["key end"]),
        (POOL + '[[outages]]\nstart = 1\nend = 5\npool = "cpu"', ["key pool"]),
        (POOL + "[[outages]]\nstart = 1\nend = 5\nnodes = [2]", ["key nodes", "0 to 1"]),
        (POOL + "[slurm]\nbf_window = 5", ["key bf_window", "bf_window_s"]),
        ("", ["pools", "missing"]),
        ("pools: []", ["TOML"]),
    ],
)
def test_a_wrong_file_names_the_key(elastic, write, text, phrases):
    result = elastic("replay", write("log", LOG), "--cluster", write("c.toml", text))
    assert result.refused("c.toml", *phrases)


SINFO = """NODELIST PARTITION GRES
g[01-02] gpu* gpu:a100:4(S:0-1),shard:16
g01 debug gpu:a100:4(S:0-1),shard:16
old1 gpu* gpu:8
c1 cpu (null)
"""
SACCTMGR = """Account|User|Par Name|Share|GrpTRES|MaxJobs
root|||1||
life||root|5|cpu=100,gres/gpu=16|
bio||life|1||2
bio|ann||1||2
Name|Priority|MaxTRESPU
normal|0|gres/gpu:a100=4
"""
CONFIG = """PriorityType            = priority/multifactor
PriorityWeightFairShare = 1000
PriorityDecayHalfLife   = 14-00:00:00
SchedulerParameters     = bf_continue,bf_window=2880
"""


def test_slurms_own_output(elastic, write):
    files = ["--sinfo", write("a", SINFO), "--sacctmgr", write("b", SACCTMGR)]
    text = elastic("cluster", write("log", LOG), *files, "--config", write("c", CONFIG)).out
    spec = read_cluster(write("c.toml", text))
    assert [(p.gpu_type, p.gpus, p.partitions) for p in spec.pools] == [
        ("a100", 4, ("debug", "gpu")),
        ("a100", 4, ("gpu",)),
        ("", 8, ("gpu",)),
    ]
    assert tomllib.loads(text)["limits"] == [
        {"account": ["life", "bio"], "max_gpus": 16, "slurm_limit": "GrpTRES"},
        {"account": "bio", "user": "ann", "max_jobs": 2, "slurm_limit": "MaxJobs"},
        {"qos": "normal", "user": "*", "gpu_type": "a100", "max_gpus": 4}
        | {"slurm_limit": "MaxTRESPerUser"},
    ]
    assert spec.slurm == {
        "priority_weight_fairshare": 1000,
        "priority_decay_half_life_s": 14 * 86_400,
        "batch_sched_delay_s": 3,
        "bf_window_s": 2 * 86_400,
        "shares": {"root": 1, "life": 5, "bio": 1},
        "parents": {"bio": "life"},
    }
