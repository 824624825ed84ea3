"""Advice that does no harm: who pays, whose waits count, and which limit a line changes."""

from dataclasses import replace

import pytest

from elastic.audit import audit
from elastic.audit.proposals import raised_limit
from elastic.clusters import ClusterSpec, Limit, Partition, Pool, Reservation, describe_cluster
from elastic.common.errors import InputError
from elastic.compare import Execution
from elastic.report.audit.answer import answer
from elastic.report.audit.counted import about_waste
from elastic.report.audit.predicted import who_loses
from elastic.sched import replay
from elastic.traces import read_trace, trace_from_columns

HOUR, DAY = 3600, 86_400


def logged(spec, *kinds, days=10):
    """A log in which each kind of job comes daily at its `hour`, and waits as under Slurm."""
    jobs = [
        {"submit_time": day * DAY + kind.get("hour", 0) * HOUR, "duration": HOUR} | kind
        for day in range(days)
        for kind in kinds
    ]
    columns = {key: [job.get(key) for job in jobs] for key in set().union(*jobs) - {"hour"}}
    trace = trace_from_columns(**columns)
    start_s = replay(trace, "slurm", cluster=spec, restart_delay_s=0).jobs.start_time
    return replace(trace, logged_wait_s=start_s - trace.submit_time)


def audited(spec, *kinds):
    return audit(logged(spec, *kinds), cluster=spec, buy_gpus=[4], execution=Execution(workers=1))


FLOOD = [{"user": "flood", "account": "sweep", "gpus": 1}] * 16
OTHERS = [{"user": f"u{n}", "account": f"a{n}", "gpus": 1, "hour": 0.1} for n in range(4)]
CAPPED = ClusterSpec((Pool("gpu", 8, 4),), limits=(Limit({"user": ("*",)}, 4),))


def test_a_cap_on_one_flooding_user_is_not_to_be_lifted_and_every_loser_is_counted():
    found = audited(CAPPED, *FLOOD, *OTHERS)
    raised = [one for one in found.changes if one.kind == "limit"]
    assert [(one.gain > 0.2, one.is_harsh, one.is_clear) for one in raised] == [
        (True, True, False)
    ] * 2
    assert found.changes[-2:] == raised
    assert answer(found)[0].startswith("Keep the limit of 4 GPUs for each user as it is.")
    assert {one.name for one in raised[0].losers if one.by == "account"} == {"a0", "a1", "a2", "a3"}
    assert who_loses(raised[0]).endswith(", and 1 more.")


def test_a_cap_that_one_user_meets_is_not_inferred_to_be_the_accounts():
    (limit,) = describe_cluster(logged(CAPPED, *FLOOD, *OTHERS), gpus=8).limits
    assert (limit.on, limit.max_gpus) == ({"user": ("*",)}, 4)


@pytest.mark.parametrize(
    ("greed", "kind", "cap"),
    [({"cpus": 64}, "cpus_per_gpu", "16 CPUs"), ({"memory_gb": 500}, "memory_per_gpu", "128 GB")],
)
def test_a_cap_frees_stranded_gpus_and_leads_the_purchase(greed, kind, cap):
    spec = ClusterSpec((Pool("gpu", 4, 4, cpus_per_node=64, memory_gb_per_node=512),))
    best = audited(spec, *[{"gpus": 1, "cpus": 4, "memory_gb": 8} | greed] * 4).changes[0]
    assert (best.kind, best.action, best.gain) == (kind, f"Cap jobs at {cap} for each GPU", 1)


def test_owners_nodes_are_borrowed_and_not_taken():
    pools = Pool("gpu", 4, 4, partitions=("gpu",)), Pool("lab", 4, 4, partitions=("lab",))
    public = {"gpus": 4, "partition": "gpu", "account": "all", "duration": 4 * HOUR}
    owner = {"gpus": 4, "partition": "lab", "account": "lab", "hour": 9}
    found = audited(ClusterSpec(pools), *[public] * 6, owner)
    borrowed, taken = (
        next(one for one in found.changes if (one.kind, one.subject) == (kind, "gpu"))
        for kind in ("scavenger", "overflow")
    )
    assert (borrowed.is_clear, borrowed.losers) == (True, ())
    assert "lab" in [one.name for one in taken.losers]
    assert found.changes.index(borrowed) < found.changes.index(taken)


def test_nothing_is_bought_for_a_scavengers_waits():
    spec = ClusterSpec((Pool("gpu", 4, 4),), partitions=(Partition("spare", 0, "cancel"),))
    found = audited(spec, {"gpus": 4, "partition": "gpu"}, *[{"gpus": 4, "partition": "spare"}] * 3)
    (purchase,) = (one for one in found.changes if one.kind == "gpus")
    assert (purchase.gain > 0.5, found.recommended(), found.set_aside) == (True, [], ["spare"])


def test_a_reservation_that_others_wait_beside_is_questioned():
    course = Reservation(0, 10 * DAY, (1,), name="course")
    spec = ClusterSpec((Pool("gpu", 8, 4),), reservations=(course,))
    found = audited(spec, {"gpus": 4}, {"gpus": 4}, {"gpus": 1, "reservation": "course", "hour": 9})
    assert (found.changes[0].kind, found.changes[0].avg_wait_s) == ("reservation", 0)


ANN = {"user": ("ann",), "account": ("bio",)}
ON_ANN = "user where name='ann' account='bio' partition='\"\"' cluster='tern' set"


@pytest.mark.parametrize(
    ("limit", "doubled", "lifted"),
    [
        (Limit(ANN, max_jobs=2, slurm_limit="MaxJobs"), f"{ON_ANN} MaxJobs=4", "MaxJobs=1000000"),
        (Limit(ANN, max_jobs=2, slurm_limit="GrpJobs"), f"{ON_ANN} GrpJobs=4", "GrpJobs=-1"),
        (
            Limit({"user": ("*",), "account": ("bio",)}, max_jobs=2, slurm_limit="MaxJobs"),
            "account where name='bio' cluster='tern' set MaxJobs=4",
            "MaxJobs=1000000",
        ),
        (
            Limit(
                {"partition": ("a", "b"), "user": ("*",)},
                2,
                slurm_limit="MaxTRESPerUser",
                partition_qos="pq",
            ),
            "qos where name='pq' set MaxTRESPerUser='gres/gpu=4'",
            "MaxTRESPerUser='gres/gpu=-1'",
        ),
    ],
)
def test_a_line_changes_the_very_limit_that_was_read(limit, doubled, lifted):
    spec = ClusterSpec((Pool("gpu", 8, 4),), limits=(limit,), name="tern")
    first, second = (one.remedy.setting for one in raised_limit(spec, 0, "normal"))
    assert (first, second.split()[-1]) == (f"sacctmgr modify {doubled}", lifted)


def test_growth_asks_for_no_gpus_where_a_free_change_meets_the_target():
    trace = logged(CAPPED, *FLOOD[:8])
    found = audit(trace, cluster=CAPPED, growth=0.1, target_s=900, execution=Execution(workers=1))
    assert found.growth.wait_with_change.mean_s <= 900 < found.growth.wait.mean_s
    assert answer(found)[0].endswith("meet the target with no new GPUs.")


def test_growths_verdict_names_the_pool_to_buy_for():
    spec = ClusterSpec(tuple(Pool(name, 4, 4, partitions=(name,)) for name in ("busy", "calm")))
    busy, calm = {"partition": "busy", "gpus": 4}, {"partition": "calm", "gpus": 1}
    trace = logged(spec, busy, busy, calm)
    found = audit(trace, cluster=spec, target_s=60, execution=Execution(workers=1))
    assert "need 4 more GPUs of busy to meet the target" in answer(found)[0]


def test_a_peak_above_the_clusters_size_is_not_given_as_a_part_of_it():
    trace = logged(ClusterSpec.uniform(101, 1), {"gpus": 100}, {"gpus": 1})
    notes = " ".join(about_waste(audit(trace, gpus=100, gpus_per_node=1, tries_changes=False)))
    assert "The log shows 101 held at once, more than the 100 that there are." in notes


def test_growth_is_refused_for_a_handful_of_jobs():
    with pytest.raises(InputError, match="at least 10 that ran on GPUs"):
        audit(logged(CAPPED, *OTHERS[:1], days=9), cluster=CAPPED, growth=0.3)


def test_nothing_is_retired_on_a_part_of_the_period():
    trace, setting = logged(CAPPED, *OTHERS[:1]), {"execution": Execution(workers=1)}
    assert audit(trace, cluster=CAPPED, start=0, end=9 * DAY, **setting).retirements
    partial = audit(trace, cluster=CAPPED, start=0, end=90 * DAY, **setting)
    assert partial.retirements == []
    assert partial.why_not_retire() == "the log covers only a part of the period"


def test_a_pod_that_was_deleted_while_pending_waited_only_until_then(write):
    rows = "1,Running,0,9000,0\n1,Pending,100,400,\n0,Pending,100,900,\n1,Running,200,9000,200\n"
    header = "num_gpu,pod_phase,creation_time,deletion_time,scheduled_time\n"
    found = audit(read_trace(write("pods.csv", header + rows)), gpus=2, tries_changes=False)
    assert found.logged_wait_s["mean"] == 300 / 3


def test_nodes_that_jobs_with_no_gpu_have_filled_are_in_no_outage():
    columns = {
        "submit_time": [0, HOUR, 2 * HOUR],
        "wait_time": [0, 0, 4 * HOUR],
        "duration": [HOUR, 5 * HOUR, HOUR],
        "gpus": [4, 0, 4],
        "cpus": [64, 64, 64],
        "nodes": [1, 1, 1],
        "partition": ["gpu"] * 3,
    }
    assert describe_cluster(trace_from_columns(**columns, node_list=["g1"] * 3)).outages == ()
    elsewhere = trace_from_columns(**columns, node_list=["g1", "c1", "g1"])
    assert len(describe_cluster(elsewhere).outages) == 1
