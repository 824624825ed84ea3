"""What `elastic cluster` makes of a site's exports, and of its log alone."""

import random
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

from elastic import InputError
from elastic.audit import audit
from elastic.clusters import ClusterSpec, Partition, Pool, describe_cluster, read_cluster
from elastic.compare import Execution, compare, compare_clusters
from elastic.sched import replay
from elastic.traces import read_trace, trace_from_columns

HEADER = "JobID|User|Account|QOS|Partition|State|Submit|Start|End|AllocTRES|NodeList|Reservation\n"
SINFO = "NODELIST PARTITION GRES CPUS MEMORY\ng1 gpu* gpu:a100:4 64 524288\n"
ASSOC = "Cluster|Account|User|GrpTRES|MaxJobs\n"


def at(hours):
    return (datetime(2026, 3, 2) + timedelta(hours=hours)).isoformat()


def job(number, submit, start, end, tres="gres/gpu=1", **told):
    cells = {"user": "ann", "account": "bio", "qos": "normal", "partition": "gpu"}
    cells |= {"state": "COMPLETED", "submit": at(submit), "start": at(start), "end": at(end)}
    cells |= {"tres": tres, "nodes": "g1", "reservation": ""}
    return "|".join([str(number), *(cells | told).values()]) + "\n"


@pytest.fixture
def site(write):
    def describe(jobs, sinfo=SINFO, sacctmgr=None, config=None, **options):
        trace = read_trace(write("jobs.txt", HEADER + "".join(jobs)))
        files = {"sinfo": sinfo and write("sinfo", sinfo), "config": config and write("c", config)}
        tables = [write("sacctmgr", sacctmgr)] if sacctmgr else []
        return trace, describe_cluster(trace, sacctmgr=tables, **files, **options)

    return describe


def starts_h(trace, spec):
    found = replay(trace, "slurm:batch_sched_delay_s=0", cluster=spec, restart_delay_s=0)
    return (found.jobs.start_time / 3600).tolist()


THREE = [job(number, 0, 0, 1) for number in (1, 2, 3)]


def test_a_qos_limit_replaces_the_associations(site):
    assoc = ASSOC + "a|bio|ann||1\n"
    assert starts_h(*site(THREE, sacctmgr=assoc)) == [0, 1, 2]
    assert starts_h(*site(THREE, sacctmgr=assoc + "Name|MaxJobsPU\nnormal|2\n")) == [0, 0, 1]


def test_an_account_is_below_its_parent_in_any_letter_case(site):
    assoc = "Account|User|ParentName|GrpJobs\nScience||root|1\nbio||SCIENCE|\n"
    assert starts_h(*site(THREE, sacctmgr=assoc)) == [0, 1, 2]


def test_max_jobs_is_each_users_and_grp_jobs_is_shared(site):
    jobs = [job(1, 0, 0, 1), job(2, 0, 0, 1, user="bob")]
    assert starts_h(*site(jobs, sacctmgr="Account|User|MaxJobs\nbio||1\n")) == [0, 0]
    assert starts_h(*site(jobs, sacctmgr="Account|User|GrpJobs\nbio||1\n")) == [0, 1]


@pytest.mark.parametrize("policy", ["slurm:batch_sched_delay_s=0", "fifo", "gavel"])
def test_a_job_with_no_gpu_counts_towards_max_jobs(policy, site):
    jobs = [job(1, 0, 0, 3, "cpu=4", partition="cpu", nodes="c1"), job(2, 1, 3, 4)]
    trace, spec = site(jobs, sacctmgr="Account|User|MaxJobs\nbio||1\n")
    assert replay(trace, policy, cluster=spec).jobs.start_time[1] == pytest.approx(
        3 * 3600, abs=400
    )


@pytest.mark.parametrize("last_run_h", [1, 3])
@pytest.mark.parametrize("elastic_share", [0, 1])
def test_a_requeued_job_is_one_job_with_the_hours_of_all_its_runs(last_run_h, elastic_share, site):
    whole = {"tres": "gres/gpu=4", "partition": "spare"}
    jobs = [job(1, 0, 0, 2, state="REQUEUED", **whole), job(2, 2, 2, 3, "gres/gpu=4")]
    trace, _ = site([*jobs, job(1, 2, 3, 3 + last_run_h, **whole)], sinfo=None)
    spec = ClusterSpec((Pool("all", 4, 4),), partitions=(Partition("spare", 0, "requeue"),))
    found = replay(trace, "slurm", cluster=spec, restart_delay_s=0, elastic_share=elastic_share)
    assert (found.metrics.jobs, found.metrics.skipped, found.metrics.restarts) == (2, 0, 1)
    assert found.metrics.gpu_hours == pytest.approx(4 * (3 + last_run_h), rel=0.01)


def test_a_job_that_ran_across_two_pools_keeps_its_hours(site):
    sinfo = "NODELIST PARTITION GRES\ng1 lab gpu:4\ng1 spare gpu:4\ng2 spare gpu:4\n"
    wide = job(1, 0, 0, 1, "gres/gpu=8,node=2", partition="spare", nodes="g[1-2]")
    trace, spec = site([wide], sinfo=sinfo)
    assert replay(trace, "slurm", cluster=spec, restart_delay_s=0).metrics.gpu_hours == 8


def test_a_limit_on_jobs_is_not_taken_for_a_want_of_cpus(site):
    jobs = []
    for day in range(0, 240, 24):
        for at, (start, gpus) in enumerate([(0, 1), (0, 1), (5, 2), (5, 2)]):
            tres = f"cpu=2,mem=8G,gres/gpu={gpus}"
            jobs.append(job(day + at + 1, day, day + start, day + start + 5, tres))
    assert site(jobs, sinfo=None)[1].pools[0].node == (4, None, None)


def test_only_one_clusters_limits_are_read(site):
    assoc = ASSOC + "a|bio||gres/gpu=2|\nb|bio||gres/gpu=1|\n"
    with pytest.raises(InputError, match="several clusters: a, b"):
        site(THREE, sacctmgr=assoc)
    assert starts_h(*site(THREE, sacctmgr=assoc, cluster_name="A")) == [0, 0, 1]
    config = "ClusterName = b\nSchedulerType = sched/backfill\n"
    assert starts_h(*site(THREE, sacctmgr=assoc, config=config)) == [0, 1, 2]


def test_events_are_drains_and_reservations_have_their_nodes(site):
    tables = f"Cluster|NodeName|TimeStart|TimeEnd|State\na|g1|{at(-1)}|{at(2)}|DRAIN\n"
    tables += f"Cluster|Name|TimeStart|TimeEnd|NodeName\na|course|{at(2)}|{at(5)}|g[1-2]\n"
    jobs = [job(1, 0, 5, 6), job(2, 0, 2, 3, reservation="course")]
    assert starts_h(*site(jobs, sacctmgr=tables)) == [5, 2]


def test_tiers_are_read_and_what_is_not_modelled_is_named(site):
    config = "PreemptType = preempt/partition_prio\nPreemptMode = REQUEUE\n"
    config += "TopologyPlugin = topology/tree\nPartitionName=gpu PriorityTier=5\n"
    config += "PartitionName=spare PriorityTier=1 GraceTime=120\n"
    _, spec = site(THREE, config=config)
    assert spec.partitions == (Partition("gpu", 5), Partition("spare", 1, "requeue"))
    assert "TopologyPlugin=topology/tree, GraceTime" in spec.notes[0]


def test_a_misspelt_limit_gets_the_nearest_name_but_a_page_names_no_user(site, elastic, write):
    site([job(1, 0, 0, 1, user="zwicky")])
    limit = '[[limits]]\nuser = "zwiky"\nmax_gpus = 1\n'
    write("c.toml", '[[pools]]\nname = "gpu"\nnodes = 1\ngpus_per_node = 4\n' + limit)
    found = elastic(
        "audit", "jobs.txt", "--cluster", "c.toml", "--no-changes", "--report", "p.html"
    )
    assert "Is user zwicky meant?" in " ".join((found.out + found.err).split())
    assert "zwi" not in Path("p.html").read_text()


def test_nodes_tiers_and_cpus_are_inferred_and_survive_the_file(site, elastic, write):
    jobs = []
    for day in range(0, 240, 24):
        whole = {"tres": "cpu=64,mem=512G,gres/gpu=4,node=1"}
        spare = {"partition": "spare", "state": "PREEMPTED", **whole}
        jobs += [
            job(day + 1, day, day, day + 1, **spare),
            job(day + 2, day, day, day + 2, nodes="g2", **whole),
            job(day + 4, day + 2, day + 2, day + 9, "cpu=64,mem=512G,gres/gpu=1", nodes="g2"),
            job(day + 3, day + 1, day + 1, day + 3, **whole),
        ]
    _, spec = site(jobs, sinfo=None)
    assert {pool.node for pool in spec.pools} == {(4, 64, 512)}
    assert spec.gpus == 8
    assert [(one.name, one.preempt) for one in spec.partitions if one.preempt] == [
        ("spare", "cancel")
    ]
    stored = read_cluster(write("c.toml", elastic("cluster", "jobs.txt").out))
    assert (stored.pools, stored.partitions) == (spec.pools, spec.partitions)


def test_a_few_odd_hours_do_not_size_a_cluster():
    hours = np.arange(2000)
    trace = trace_from_columns(
        submit_time=[*(3600 * hours), 7200],
        wait_time=[0] * 2001,
        duration=[3600] * 2001,
        gpus=[64] * 2000 + [16],
    )
    assert describe_cluster(trace, gpus_per_node=8).gpus == 64


def test_slices_are_priced_as_their_share_of_a_card():
    trace = trace_from_columns(submit_time=[0], duration=[3600], gpus=[7], gpu_type=["1g.10gb"])
    spec = ClusterSpec((Pool("slices", 14, 7, "1g.10gb"),))
    found = compare(
        trace, ["fifo", "slurm"], cluster=spec, price_per_gpu_hour=3, execution=Execution(workers=1)
    )
    today = next(one.metrics for one in found.results if one.gpus == 14)
    assert (today["cost"], today["cluster_cost"]) == pytest.approx((3, 6), rel=0.02)


def test_a_job_that_gave_up_has_waited(write):
    gave_up = job(2, 0, 9, 10, tres="", state="CANCELLED").replace(at(9), "None")
    log = HEADER + job(1, 0, 0, 12, "gres/gpu=4") + gave_up
    found = audit(read_trace(write("log", log)), tries_changes=False)
    assert found.logged_wait_s["mean"] == 5 * 3600


ONE_POOL = ClusterSpec((Pool("all", 16, 4),))


def logged_under(spec, seed=0, count=1500):
    """A busy log in which one user of six submits half of the jobs."""
    draw = random.Random(seed)
    users = draw.choices("abcdef", [5, 1, 1, 1, 1, 1], k=count)
    trace = trace_from_columns(
        submit_time=sorted(draw.randrange(count * 2000) for _ in users),
        duration=[draw.randint(600, 15_000) for _ in users],
        time_limit=[15_000] * count,
        gpus=[4] * count,
        user=users,
        partition=["bulk" if user == "a" else "gpu" for user in users]
        if spec.partitions
        else [""] * count,
    )
    found = replay(trace, "slurm", cluster=spec, restart_delay_s=0)
    return replace(trace, logged_wait_s=found.jobs.start_time - trace.submit_time)


def test_priorities_are_learned_only_where_age_does_not_explain_the_order():
    assert describe_cluster(logged_under(ONE_POOL), gpus=16).slurm == {}
    trace = logged_under(replace(ONE_POOL, slurm={"priority_weight_fairshare": 1000}))
    spec = describe_cluster(trace, gpus=16, gpus_per_node=4)
    assert spec.slurm["priority_weight_fairshare"] > 0
    found, is_light = (
        replay(trace, "slurm", cluster=spec, restart_delay_s=0),
        np.array(trace.user) != "a",
    )
    light_s = (found.jobs.start_time - trace.submit_time)[is_light].mean()
    assert light_s == pytest.approx(trace.logged_wait_s[is_light].mean(), rel=0.25)


def test_a_right_mean_is_no_match_if_the_wrong_jobs_wait():
    tiered = replace(ONE_POOL, partitions=(Partition("gpu", 2),))
    trace, alone = logged_under(tiered, count=600), Execution(workers=1)
    check = compare_clusters(trace, ONE_POOL, ONE_POOL.resized(20), execution=alone).baseline_check
    assert check.simulated_wait_s == pytest.approx(check.logged_wait_s, rel=0.2)
    assert check.matches is False
    assert "gpu" in [group.name for group in check.missed]
    assert compare_clusters(
        trace, tiered, tiered.resized(20), execution=alone
    ).baseline_check.matches


def reserved(name, start, end, nodes="g1"):
    return f"Cluster|Name|TimeStart|TimeEnd|NodeName\na|{name}|{at(start)}|{at(end)}|{nodes}\n"


def test_the_wait_before_maintenance_is_no_outage(site):
    jobs = [job(1, 0, 0, 1), job(2, 2, 24, 26)]
    assert len(site(jobs)[1].outages) == 1
    assert site(jobs, sacctmgr=reserved("maint", 20, 24))[1].outages == ()


def test_a_reservation_that_did_not_close_its_nodes_is_left_out(site):
    jobs = [job(number, number, number, number + 1) for number in (1, 2, 3)]
    _, spec = site(jobs, sacctmgr=reserved("monitor", 0, 9))
    assert (spec.reservations, "nodes of monitor" in spec.notes[0]) == ((), True)
    own = [job(number, number, number, number + 1, reservation="course") for number in (1, 2, 3)]
    assert len(site(own, sacctmgr=reserved("course", 0, 9))[1].reservations) == 1

    cores = f"ReservationName=monitor StartTime={at(-1)} EndTime={at(9)}\n   Nodes=g1 CoreCnt=2\n"
    _, spec = site(THREE[:1], config=cores + "     NodeName=g1 CoreIDs=0-1\n")
    assert (spec.reservations, "reservations of cores" in spec.notes[0]) == ((), True)


@pytest.mark.parametrize(("consumed", "starts"), [("CR_CORE", [0, 0]), ("CR_Core_Memory", [0, 1])])
def test_memory_holds_jobs_back_only_where_slurm_counts_it(consumed, starts, site):
    jobs = [job(number, 0, 0, 1, "cpu=1,gres/gpu=1,mem=400G") for number in (1, 2)]
    config = f"SchedulerType = sched/backfill\nSelectTypeParameters = {consumed}\n"
    assert starts_h(*site(jobs, config=config)) == starts


def test_a_job_with_shards_runs_only_where_there_are_some(site):
    sinfo = SINFO + "g2 gpu* gpu:l40:1,shard:l40:8 64 524288\n"
    jobs = [job(number, 0, number, number + 1, "gres/shard=8", nodes="g2") for number in (0, 1)]
    assert starts_h(*site(jobs, sinfo=sinfo)) == [0, 1]


@pytest.mark.parametrize(("typed", "is_slip"), [("scavanger", True), ("gpu-h100", False)])
def test_a_misspelt_tier_gets_the_nearest_name(typed, is_slip):
    columns = {"submit_time": [0, 0], "duration": [9, 9], "gpus": [1, 1]}
    trace = trace_from_columns(**columns, partition=["scavenger", "gpu-a100"])
    spec = replace(ONE_POOL, partitions=(Partition(typed, 0, "cancel"),))
    warnings = " ".join(replay(trace, "slurm", cluster=spec).warnings)
    assert ("so its rules do nothing. Is scavenger meant?" in warnings) == is_slip
    assert ("meant?" in warnings) == is_slip


def pbs_run(number, host, gpus):
    times = "ctime=1772409600 start=1772409600 end=1772413200"
    held = f"exec_host={host}/0*8 Resource_List.ngpus={gpus}"
    return f"03/01/2026 17:00:00;E;{number}.srv;user=ann queue=gpu {times} {held}\n"


def test_pbs_names_the_nodes_and_ends_the_wait_of_a_deleted_job(write):
    queued = "queue=gpu ctime=1772409600 qtime=1772409600 Resource_List.ngpus=4"
    log = f"03/01/2026 16:00:00;Q;3.srv;{queued}\n03/01/2026 16:30:00;D;3.srv;requestor=bob@a\n"
    trace = read_trace(write("pbs.log", log + pbs_run(1, "g1", 4) + pbs_run(2, "g2", 1)))
    assert describe_cluster(trace).node_sizes() == [4, 4]
    found = audit(trace, tries_changes=False)
    assert found.logged_wait_s["mean"] == 1800 / 3
