"""`compare` with a second cluster file, and overflow between pools."""

import pytest

from elastic.clusters import ClusterSpec, Pool, read_cluster, write_cluster
from elastic.compare import Execution, compare_clusters
from elastic.sched import replay
from elastic.sched.policies import BUILT_IN
from elastic.traces import trace_from_columns

LOG = """submit_time,wait_time,duration,gpus,account,partition
0,0,1000,4,bio,gpu
0,1000,1000,4,bio,gpu
0,0,1000,4,nlp,gpu
"""
POOL = '[[pools]]\nname = "gpu"\nnodes = {}\ngpus_per_node = 8\n'
LIMIT = '[[limits]]\naccount = "bio"\nmax_gpus = {}\n'


@pytest.fixture
def compared(elastic, write):
    def run(proposed, *options):
        files = write("today.toml", POOL.format(1) + LIMIT.format(4)), write("new.toml", proposed)
        clusters = (word for file in files for word in ("--cluster", file))
        return elastic("compare", write("log.csv", LOG), *clusters, "--workers", 1, *options)

    return run


def test_winners_and_losers_by_group(compared):
    found = compared(POOL.format(1), "--json").json
    groups = [one for one in found["proposals"][0]["groups"] if one["by"] == "account"]
    assert [(one["name"], one["today_wait_s"], one["avg_wait_s"]) for one in groups] == [
        ("bio", 500, 0),
        ("nlp", 0, 1000),
    ]
    assert found["baseline_check"]["matches"] is True
    assert (
        "Who gains: account bio (2 jobs, 8.3 min sooner). "
        "Who loses: account nlp (1 job, 16.7 min later)."
    ) in compared(POOL.format(1)).out


def test_a_purchase_has_its_cost(compared):
    said = compared(POOL.format(2), "--price", 1).out
    assert "from 5.6 min to 0 s. It costs $5,840 a month more." in said
    assert "gpus 8 → 16, the limit of 4 GPUs for account bio removed." in said
    assert "costs CHF 11,700 a month" in compared(POOL.format(2), "--currency", "chf").out


def test_jobs_that_could_no_longer_run_stand_beside_the_answer(compared):
    said = compared(POOL.format(1) + LIMIT.format(2)).out
    assert "Caution: With new.toml, 2 jobs could never run (over a limit by itself)" in said


def test_what_belongs_to_elastic_scheduling_is_refused(compared):
    assert compared(POOL.format(2), "--elastic-share", 0.5).refused("--elastic-share does not go")


@pytest.mark.parametrize("partition", ["gpu", None])
def test_a_faster_pool_shortens_the_logged_runs(partition):
    trace = trace_from_columns(submit_time=[0], duration=[900], gpus=[1], partition=[partition])
    today, faster = (ClusterSpec((Pool("gpu", 8, 8, speed=speed),)) for speed in (1, 3))
    found = compare_clusters(trace, today, faster, execution=Execution(workers=1))
    assert (found.today.times.avg_jct_s, found.proposals[0].times.avg_jct_s) == (900, 300)


@pytest.mark.parametrize("policy", BUILT_IN)
def test_jobs_overflow_only_when_their_own_pool_is_full(policy):
    old = Pool("old", 8, 8, "v100", ("old",), speed=0.5, overflow=("NEW",))
    spec = ClusterSpec((Pool("new", 8, 8, "a100", ("new",), speed=2), old))
    trace = trace_from_columns(
        submit_time=[0, 10, 2000, 2000],
        duration=[1000] * 4,
        gpus=[8] * 4,
        partition=["old", "old", "new", "new"],
        gpu_type=["v100", "v100", "a100", "a100"],
    )
    found = replay(trace, policy, cluster=spec, restart_delay_s=0, elastic_share=0)
    assert sorted(found.jobs.finish_time) == pytest.approx([260, 1000, 3000, 4000])


def test_overflow_is_kept_in_the_file_and_must_name_a_pool(elastic, write):
    spec = read_cluster(write("a.toml", POOL.format(1) + 'overflow = "gpu"\n'))
    with write("b.toml", "").open("w") as stream:
        write_cluster(spec, stream)
    assert read_cluster("b.toml").pools[0].overflow == ("gpu",)
    wrong = write("c.toml", POOL.format(1) + 'overflow = ["gpus"]\n')
    assert elastic("audit", write("log.csv", LOG), "--cluster", wrong).refused("key overflow")
