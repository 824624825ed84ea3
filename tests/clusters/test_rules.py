"""Every policy obeys a cluster's rules, whether or not it can see them."""

import random
from collections import Counter

import pytest
from users_policies import OwnQueue, Scanning

from elastic.clusters import ClusterSpec, Limit, Outage, Pool
from elastic.profiles import ProfileStore
from elastic.sched import Policy, PolicyChoice, PolicyError, replay
from elastic.sched.policies import BUILT_IN
from elastic.traces import trace_from_columns

POOLS = Pool("new", 8, 4, "a100", ("new", "any"), 2.0), Pool("old", 12, 4, "v100", ("old", "any"))
LIMITS = Limit({"account": ("bio",)}, 6), Limit({"user": ("*",)}, max_jobs=3)
SPEC = ClusterSpec(POOLS, (Outage(4000, 5000, (0, 3)), Outage(9000, 9500, (0, 1, 2, 3, 4))), LIMITS)


class Trusting(Policy):
    """Takes every call to have worked, and gives each job all that it can."""

    def schedule(self, cluster):
        free, running = cluster.free_gpus, [job for job in cluster.jobs if job.gpus]
        if cluster.arrived and running:
            free += running[-1].gpus
            cluster.preempt(running[-1], reason="make way")
        for job in cluster.jobs:
            if not job.gpus and job.request.gpus <= free:
                most = max(one for one in job.scaling.options if one.gpus <= free)
                for gpus, batch in (most.gpus, most.batch), job.request[1:3]:
                    if not job.gpus:
                        cluster.run(job, gpus, batch, reason="all that is free")
                free -= job.gpus


def crowd(seed, count=60):
    draw = random.Random(seed)
    gpus = [draw.choice([1, 1, 2, 3, 4, 6, 8]) for _ in range(count)]
    return trace_from_columns(
        submit_time=[draw.randrange(9000) for _ in gpus],
        duration=[draw.randint(10, 1500) for _ in gpus],
        time_limit=[draw.choice([None, 1500, 3000]) for _ in gpus],
        eligible_time=[draw.choice([None, None, draw.randrange(9000)]) for _ in gpus],
        gpus=gpus,
        nodes=[draw.choice([None, -(-n // 4), min(n, 2)]) for n in gpus],
        profile=[draw.choice(["linear", "chatty", "noisy"]) for _ in gpus],
        elastic=[draw.choice(["true", "false"]) for _ in gpus],
        user=[draw.choice("abcd") for _ in gpus],
        account=[draw.choice(["bio", "nlp"]) for _ in gpus],
        partition=[draw.choice(["new", "old", "any", None]) for _ in gpus],
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("policy", [*BUILT_IN, OwnQueue, Scanning, Trusting])
def test_no_rule_is_broken_and_every_job_ends(policy, seed, toy_profiles):
    trace, log = crowd(seed), []
    setting = {"holds": "logged", "profiles": toy_profiles, "on_decision": log.append}
    found = replay(trace, PolicyChoice.of(policy), cluster=SPEC, **setting)
    over = sum(n > 6 and one == "bio" for n, one in zip(trace.gpus, trace.account, strict=True))
    assert found.skipped_by_reason == {"over a limit by itself": over}
    assert found.metrics.completed == len(trace) - over

    held = {}
    for now_s in sorted({one.time for one in log} | {4000, 9000}):
        for one in (one for one in log if one.time == now_s):
            row = int(one.job_id) - 1
            assert now_s >= trace.ready_s()[row]
            if not trace.elastic[row] and not one.reason.endswith("out of service"):
                assert (bool(one.placement), held.get(row, ())) == (True, ())
                if trace.gpus[row] <= 4 * trace.nodes[row]:
                    assert len(one.placement) == trace.nodes[row]
            held[row] = one.placement
        live = {
            r: dict(at) for r, at in held.items() if at and found.jobs.finish_time[r] > now_s + 1e-5
        }
        used = sum(map(Counter, live.values()), Counter())
        down = {n for one in SPEC.outages if one.start_s <= now_s < one.end_s for n in one.nodes}
        assert max(used.values(), default=0) <= 4
        assert not down & used.keys()
        assert sum(sum(at.values()) for r, at in live.items() if trace.account[r] == "bio") <= 6
        assert max(Counter(trace.user[r] for r in live).values(), default=0) <= 3
        for row, at in live.items():
            (pool,) = {"new" if node < 2 else "old" for node in at}
            assert trace.partition[row] in (pool, "any", "")


@pytest.mark.parametrize("policy", [*BUILT_IN, Trusting])
def test_a_job_that_is_not_elastic_is_never_paused(policy, toy_profiles):
    setting = {"gpus": 12, "elastic_share": 0, "profiles": toy_profiles}
    found = replay(crowd(0), PolicyChoice.of(policy), **setting)
    assert (found.metrics.completed, found.metrics.restarts) == (60, 0)
    assert bool(found.declined_calls) == (policy is Trusting)
    if policy == "greedy":
        assert replay(crowd(0), policy, pausable=True, **setting).metrics.restarts


def test_overbooking_is_still_a_policys_own_fault(toy_profiles):
    class Overbooks(Policy):
        def schedule(self, cluster):
            for job in cluster.arrived:
                cluster.run(job, job.request.gpus, reason="regardless")

    trace = trace_from_columns(submit_time=[0] * 3, duration=[9] * 3, gpus=[8] * 3)
    with pytest.raises(PolicyError, match="are free"):
        replay(trace, Overbooks(), cluster=SPEC, profiles=toy_profiles)


@pytest.mark.parametrize("policy", ["slurm", "fifo"])
def test_speed_is_for_jobs_that_name_no_pool(policy):
    jobs = {"submit_time": [0, 1000, 2000], "duration": [600] * 3, "gpus": [2] * 3}
    trace = trace_from_columns(**jobs, gpu_type=[None, "A100", "v100"])
    found = replay(trace, policy, cluster=SPEC, restart_delay_s=0)
    assert found.jobs.finish_time.tolist() == [300, 1600, 2600]


def test_a_job_uses_the_profile_of_its_pools_type(tmp_path):
    store = ProfileStore(tmp_path / "typed")
    for name, own in (("a100-bert", "bert.a100"), ("t4-bert", "bert.v100")):
        store.save(store.load(name).model_copy(update={"name": own}))
    jobs = {"submit_time": [0, 0], "samples": [1000] * 2, "gpus": [1, 1], "batch": [8, 8]}
    trace = trace_from_columns(**jobs, profile=["bert"] * 2, partition=["new", "old"])
    found = replay(trace, "fifo", cluster=SPEC, profiles=store, restart_delay_s=0)
    rates = [store.load(name).throughput(1, 1, 8) for name in ("bert.a100", "bert.v100")]
    assert found.jobs.finish_time == pytest.approx([1000 / rate for rate in rates])


def test_only_suitable_jobs_are_elastic():
    names = ["train", "jupyter-lab", "train", "train", "bash", "train"]
    trace = trace_from_columns(
        submit_time=[100_000 * at for at in range(6)],
        duration=[7200, 7200, 7200, 100, 7200, 7200],
        gpus=[1] * 6,
        job_name=names,
        state=["COMPLETED", "COMPLETED", "CANCELLED by 5", "COMPLETED", "FAILED", "COMPLETED"],
        elastic=[None, None, None, None, "true", "false"],
    )
    setting = {"gpus": 8, "mix": "a100-resnet50", "restart_delay_s": 0}
    for jobs, grown in (("likely", [1, 0, 0, 0, 1, 0]), ("all", [1, 1, 1, 1, 1, 0])):
        found = replay(trace, elastic_jobs=jobs, **setting)
        assert (found.jobs.finish_time - trace.submit_time < trace.duration).tolist() == grown
    assert found.elastic_gpu_hours_share == pytest.approx(28_900 / 36_100)


@pytest.mark.parametrize("policy", [*BUILT_IN, OwnQueue, Scanning])
def test_a_job_that_has_started_is_never_dropped(policy, toy_profiles):
    setting = {"cluster": SPEC, "admission": "drop", "profiles": toy_profiles}
    jobs = replay(crowd(1), PolicyChoice.of(policy), **setting).jobs
    assert set(jobs.status[jobs.start_time >= 0]) == {"completed"}
    assert "dropped" in jobs.status


def test_a_limit_on_a_type_covers_jobs_that_can_use_no_other():
    spec = ClusterSpec(POOLS[:1], limits=(Limit({"gpu_type": ("a100",)}, 4),))
    trace = trace_from_columns(submit_time=[0, 0], duration=[200] * 2, gpus=[4, 4])
    assert replay(trace, "slurm", cluster=spec, restart_delay_s=0).jobs.start_time[1] == 100
