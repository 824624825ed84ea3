"""Why jobs waited beside idle GPUs, in cases worked by hand and second by second."""

import random
from collections import Counter

import pytest

from elastic.audit import audit
from elastic.clusters import ClusterSpec, Partition, Pool, Reservation
from elastic.traces import read_trace, trace_from_columns

HOUR = 3600
NODES = Pool("gpu", 8, 4, cpus_per_node=64, memory_gb_per_node=512)
each_placement = pytest.mark.parametrize("names_nodes", [True, False], ids=["logged", "packed"])


def counted(spec, names_nodes=True, **columns):
    if not names_nodes:
        del columns["node_list"]
    columns = {"submit_time": [0] * len(columns["gpus"])} | columns
    return audit(trace_from_columns(**columns), cluster=spec, tries_changes=False)


def shares(found):
    return {cause: pytest.approx(share) for cause, share in found.wait_shares.items() if share}


@each_placement
@pytest.mark.parametrize(("cpus", "memory_gb"), [(64, 8), (8, 512)])
def test_gpus_with_no_cpus_or_memory_are_stranded_by_whoever_has_those(
    cpus, memory_gb, names_nodes
):
    found = counted(
        ClusterSpec((NODES,)),
        names_nodes,
        wait_time=[0, 0, 2 * HOUR, 2 * HOUR, 2 * HOUR],
        duration=[2 * HOUR, 3 * HOUR, HOUR, HOUR, HOUR],
        gpus=[1] * 5,
        nodes=[1] * 5,
        cpus=[cpus, cpus, 8, 8, 8],
        memory_gb=[memory_gb, memory_gb, 8, 8, 8],
        account=["fluids", "fluids", "nlp", "nlp", "nlp"],
        node_list=["a", "b", "a", "a", "a"],
    )
    assert shares(found) == {"stranded": 1}
    (culprit,) = found.waste.stranded
    assert (culprit.name, culprit.gpu_hours) == ("fluids", pytest.approx(3 * 5))
    assert (culprit.cpus_per_gpu, culprit.memory_gb_per_gpu) == pytest.approx((cpus, memory_gb))
    assert any("packed tightly" in one for one in found.assumptions) != names_nodes


@each_placement
def test_jobs_with_no_gpu_strand_them_too(names_nodes):
    found = counted(
        ClusterSpec((Pool("gpu", 4, 4, cpus_per_node=64),)),
        names_nodes,
        wait_time=[0, HOUR],
        duration=[HOUR, HOUR],
        gpus=[0, 1],
        cpus=[64, 8],
        account=["chem", "nlp"],
        node_list=["a", "a"],
    )
    assert shares(found) == {"stranded": 1}
    assert [(one.name, one.cpus_per_gpu) for one in found.waste.stranded] == [("chem", None)]


@each_placement
def test_a_job_of_one_node_cannot_use_pieces_of_two(names_nodes):
    found = counted(
        ClusterSpec((NODES,)),
        names_nodes,
        wait_time=[0, 0, 4 * HOUR],
        duration=[3 * HOUR, 9 * HOUR, HOUR],
        gpus=[3, 3, 2],
        nodes=[1, 1, 1],
        node_list=["a", "b", "a"],
    )
    assert shares(found) == {"fragmented": 0.75, "idle_in_pool": 0.25}


@each_placement
@pytest.mark.parametrize("reserved_node", [0, 1])
@pytest.mark.parametrize(("limit_h", "reserved"), [(1, 0.5), (4, 1)])
def test_a_reservation_keeps_off_the_jobs_that_would_reach_it(
    limit_h, reserved, reserved_node, names_nodes
):
    course = Reservation(3 * HOUR, 4 * HOUR, (reserved_node,), name="course")
    found = counted(
        ClusterSpec((NODES,), reservations=(course,)),
        names_nodes,
        wait_time=[0, 4 * HOUR],
        duration=[9 * HOUR, HOUR],
        time_limit=[9 * HOUR, limit_h * HOUR],
        gpus=[4, 4],
        node_list=["a", "b"],
    )
    assert found.wait_shares["reserved"] == pytest.approx(reserved)


@pytest.mark.parametrize(("limit_h", "kept"), [(9, 4), (1, 1)])
def test_gpus_are_kept_for_a_larger_job_unless_one_would_end_in_time(limit_h, kept):
    found = counted(
        ClusterSpec.uniform(8, 8),
        wait_time=[0, 4 * HOUR, 5 * HOUR],
        duration=[4 * HOUR, HOUR, HOUR],
        time_limit=[4 * HOUR, HOUR, limit_h * HOUR],
        gpus=[4, 8, 2],
    )
    assert found.wait_shares["kept_for_larger"] == pytest.approx(kept / 9)
    assert found.wait_shares["full"] == pytest.approx(5 / 9)


def test_the_wait_after_a_preemption_is_the_preemptions(write):
    log = write(
        "jobs.txt",
        "JobID|Partition|State|Submit|Start|End|AllocTRES\n"
        "1|spare|PREEMPTED|2026-03-02T00:00:00|2026-03-02T01:00:00|2026-03-02T02:00:00|gres/gpu=8\n"
        "2|gpu|COMPLETED|2026-03-02T02:00:00|2026-03-02T02:00:00|2026-03-02T05:00:00|gres/gpu=8\n"
        "1|spare|COMPLETED|2026-03-02T02:00:00|2026-03-02T05:00:00|2026-03-02T07:00:00|gres/gpu=8\n",
    )
    spec = ClusterSpec((NODES,), partitions=(Partition("spare", 0, "requeue"),))
    found = audit(read_trace(log), cluster=spec, tries_changes=False)
    assert shares(found) == {"preempted": 0.75, "idle_in_pool": 0.25}


@pytest.mark.parametrize("seed", range(10))
def test_stranded_and_pieces_are_those_found_second_by_second(seed):
    draw, jobs = random.Random(seed), []

    def free(node, now):
        own = [j for j in jobs if j["node_list"] == node and 0 <= now - start(j) < j["duration"]]
        return 4 - sum(j["gpus"] for j in own), 64 - sum(j["cpus"] for j in own)

    def start(job):
        return job["submit_time"] + job["wait_time"]

    for _ in range(200):
        gpus, node = draw.choice([1, 1, 2, 3]), draw.choice("abc")
        job = {"submit_time": draw.randrange(150), "wait_time": draw.randrange(30), "nodes": 1}
        job |= {"duration": draw.randint(1, 40), "gpus": gpus, "node_list": node}
        job["cpus"] = gpus * draw.choice([4, 16, 20])
        rooms = [free(node, start(job) + at) for at in range(job["duration"])]
        if all(left >= gpus and cpus >= job["cpus"] for left, cpus in rooms):
            jobs.append(job)
    seconds = Counter()
    for job in jobs:
        for now in range(job["submit_time"], start(job)):
            rooms, need = [free(node, now) for node in "abc"], job["gpus"]
            usable = [min(gpus, cpus // (job["cpus"] // need)) for gpus, cpus in rooms]
            holds = {
                "full": sum(gpus for gpus, _ in rooms) < need,
                "other": max(usable) >= need,
                "stranded": max(gpus for gpus, _ in rooms) >= need or sum(usable) < need,
                "fragmented": True,
            }
            seconds[next(cause for cause in holds if holds[cause])] += 1
    spec = ClusterSpec((Pool("gpu", 12, 4, cpus_per_node=64),))
    found = counted(spec, **{key: [job[key] for job in jobs] for key in jobs[0]})
    for cause in ("full", "stranded", "fragmented"):
        assert found.wait_shares[cause] == pytest.approx(seconds[cause] / seconds.total())
