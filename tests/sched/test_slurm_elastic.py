"""`slurm-elastic`: Slurm's own decisions, and loans that delay no job."""

import csv
import random
from dataclasses import replace

import numpy as np
import pytest

from elastic.clusters import ClusterSpec, Limit, Outage, Partition, Pool
from elastic.common.errors import InputError
from elastic.compare import Execution, compare
from elastic.report.replay import outcome_answer
from elastic.report.verdict import verdict
from elastic.sched import replay, write_jobs
from elastic.traces import trace_from_columns

HOUR = 3600
NODE = ClusterSpec.uniform(4, 4)


@pytest.fixture
def run(toy_profiles):
    def jobs_of(spec=NODE, policy="slurm-elastic", **columns):
        count = len(columns["gpus"])
        trace = trace_from_columns(**{"profile": ["linear"] * count} | columns)
        return replay(trace, policy, cluster=spec, restart_delay_s=0, profiles=toy_profiles).jobs

    return jobs_of


def near(times_s):
    return pytest.approx(times_s, rel=0.03)


def test_a_job_grows_into_idle_gpus_and_gives_them_back_at_once(run):
    jobs = run(
        submit_time=[0, HOUR], duration=[9 * HOUR, HOUR], gpus=[1, 3], elastic=["true", "false"]
    )
    assert jobs.start_time.tolist() == [0, HOUR]
    # Four hours of its work in the first hour, one in the second, and the other four in the third.
    assert jobs.finish_time == near([3 * HOUR, 2 * HOUR])


def test_a_waiting_job_runs_small_and_keeps_its_place_in_the_queue(run):
    jobs = run(
        submit_time=[0, 1, 2],
        duration=[2 * HOUR, 3 * HOUR, HOUR],
        gpus=[2, 4, 4],
        elastic=["false", "true", "false"],
    )
    assert jobs.start_time == near([0, 1, 4 * HOUR])
    assert jobs.finish_time[1] == near(4 * HOUR)


def test_a_loan_is_recalled_for_a_job_that_backfills(run):
    jobs = run(
        submit_time=[0, 1, HOUR],
        duration=[4 * HOUR, 9 * HOUR, HOUR],
        gpus=[2, 4, 2],
        elastic=["false", "true", "false"],
    )
    assert jobs.start_time[2] == HOUR


@pytest.mark.parametrize("bound", [{"max_gpus": 2}, {"max_gpus_per_job": 2}])
def test_loans_keep_within_a_limit(bound, run):
    spec = replace(NODE, limits=(Limit({"user": ("a",)}, **bound),))
    jobs = run(spec, submit_time=[0], duration=[4 * HOUR], gpus=[1], user=["a"])
    assert jobs.finish_time == near([2 * HOUR])


def test_a_loan_is_recalled_for_a_job_under_the_same_limit(run):
    spec = replace(NODE, limits=(Limit({"user": ("a",)}, 2),))
    columns = {"duration": [9 * HOUR, HOUR], "gpus": [1, 1], "elastic": ["true", "false"]}
    assert run(spec, submit_time=[0, HOUR], user="aa", **columns).start_time[1] == HOUR


def test_a_loan_is_recalled_before_any_job_is_preempted(run):
    spec = replace(NODE, partitions=(Partition("own", 2), Partition("spare", 1, "cancel")))
    jobs = run(
        spec,
        submit_time=[0, 0, HOUR],
        duration=[9 * HOUR, 9 * HOUR, HOUR],
        gpus=[1, 1, 2],
        partition=["spare", "own", "own"],
        elastic=["false", "true", "false"],
    )
    assert (jobs.status.tolist(), jobs.start_time[2]) == (["completed"] * 3, HOUR)


def test_a_loan_is_recalled_for_a_job_with_no_gpu(run):
    spec = ClusterSpec((Pool("gpu", 4, 4, cpus_per_node=8),))
    jobs = run(spec, submit_time=[0, HOUR], duration=[14 * HOUR, HOUR], gpus=[1, 0], cpus=[2, 4])
    # It does four hours of its work in each hour but the second, when it has CPUs for two GPUs.
    assert jobs.finish_time[0] == near(4 * HOUR)


def test_loans_are_charged_in_fair_share(run):
    """User a asks for less than b, and uses more only by borrowing."""
    columns = {
        "submit_time": [0, 0, 2 * HOUR, 2.5 * HOUR, 2.5 * HOUR],
        "duration": [3 * HOUR, 2 * HOUR, 2 * HOUR, HOUR, HOUR],
        "gpus": [1, 2, 8, 8, 8],
        "user": "abcab",
        "max_gpus": [6, None, None, None, None],
        "elastic": ["true"] + ["false"] * 4,
    }
    spec = replace(ClusterSpec.uniform(8, 8), slurm={"priority_weight_fairshare": 1000})
    firsts = [
        run(spec, policy, **columns, profile=["chatty"] + ["linear"] * 4).start_time[3:].argmin()
        for policy in ("slurm", "slurm-elastic")
    ]
    assert firsts == [0, 1]


def crowd(seed, count=80):
    draw = random.Random(seed)
    gpus = [draw.choice([1, 1, 2, 4, 8]) for _ in range(count)]
    trace = trace_from_columns(
        submit_time=[draw.randrange(30_000) for _ in gpus],
        duration=[draw.randint(100, 4000) for _ in gpus],
        time_limit=[draw.choice([None, 4000, 9000]) for _ in gpus],
        gpus=gpus,
        nodes=[-(-n // 4) if seed % 2 else None for n in gpus],
        cpus=[n * draw.choice([1, 8]) for n in gpus],
        account=[draw.choice(["bio", "nlp", "cv"]) for _ in gpus],
        user=[draw.choice("abcd") for _ in gpus],
        partition=[draw.choice(["own", "own", "spare"]) for _ in gpus],
        profile=[draw.choice(["linear", "chatty", "noisy"]) for _ in gpus],
    )
    parts = {
        "limits": (Limit({"account": ("*",)}, 10), Limit({"user": ("a",)}, max_jobs=2)),
        "partitions": (Partition("own", 2), Partition("spare", 1, "requeue")),
        "outages": (Outage(9000, 12_000, (1,)),),
        "slurm": {"priority_weight_fairshare": 100, "batch_sched_delay_s": draw.choice([0, 3])},
    }
    pools = Pool("a", 12, 4, cpus_per_node=draw.choice([None, 32])), Pool("b", 8, 4)
    pools = tuple(replace(pool, partitions=("*",)) for pool in pools[: draw.choice([1, 2])])
    return trace, ClusterSpec(pools, **{k: v for k, v in parts.items() if draw.random() < 0.6})


@pytest.mark.parametrize("seed", range(30))
def test_with_no_elastic_job_its_decisions_are_slurms(seed, toy_profiles):
    (trace, spec), logs = crowd(seed), {"slurm": [], "slurm-elastic": []}
    for policy, log in logs.items():
        setting = {"cluster": spec, "profiles": toy_profiles, "on_decision": log.append}
        replay(trace, policy, elastic_share=0, pausable=seed % 3 == 0, **setting)
    assert len(logs["slurm"]) >= len(trace)
    assert logs["slurm-elastic"] == logs["slurm"]


def test_over_many_sites_elastic_jobs_gain_and_the_others_do_not_pay(toy_profiles):
    totals_s = np.zeros((2, 2))
    for seed in range(30):
        trace, spec = crowd(seed)
        for at, policy in enumerate(("slurm", "slurm-elastic")):
            found = replay(trace, policy, cluster=spec, profiles=toy_profiles, elastic_share=0.3)
            assert (found.metrics.completed, found.declined_calls) == (len(trace), 0)
            jct_s = found.jobs.finish_time - found.jobs.submit_time
            totals_s[at] += jct_s[found.jobs.is_elastic].sum(), jct_s[~found.jobs.is_elastic].sum()
    elastic, others = totals_s[1] / totals_s[0]
    assert elastic < 0.85
    assert others < 1.02


TEAMS = {
    "submit_time": [0, 0],
    "duration": [6 * HOUR] * 2,
    "gpus": [1, 1],
    "account": ["Bio", "nlp"],
}


def test_only_the_named_accounts_are_elastic_and_the_file_says_which(toy_profiles):
    trace = trace_from_columns(**TEAMS, profile=["linear"] * 2)
    setting = {"gpus": 4, "profiles": toy_profiles, "restart_delay_s": 0}
    jobs = replay(trace, "slurm-elastic", elastic_accounts=["bio"], **setting).jobs
    assert jobs.finish_time == near([2 * HOUR, 6 * HOUR])
    write_jobs(jobs, "jobs.csv")
    with open("jobs.csv") as stream:  # noqa: PTH123
        assert [row["elastic"] for row in csv.DictReader(stream)] == ["true", "false"]
    with pytest.raises(InputError, match="Did you mean bio"):
        replay(trace, elastic_accounts="bios", **setting)
    with pytest.raises(InputError, match="has no accounts"):
        replay(replace(trace, account=None), elastic_accounts="bio", **setting)


def test_a_replay_gives_the_teams_own_figures(toy_profiles):
    trace = trace_from_columns(**TEAMS, profile=["linear"] * 2)
    setting = {"gpus": 4, "profiles": toy_profiles, "restart_delay_s": 0}
    found = replay(trace, "slurm-elastic", elastic_accounts=["bio"], **setting)
    expected = {"team_jct_s": 2 * HOUR, "others_jct_s": 6 * HOUR, "team_gpu_hours": 6}
    assert found.summary()["team"] == near(expected | {"team_jobs": 1})
    assert "took 2.0 h on average, and all others 6.0 h" in outcome_answer(found)[-1]
    assert replay(trace, "slurm-elastic", **setting).team is None


def compared(trace, profiles, **options):
    setting = {"gpus": 4, "search": False, "restart_delays_s": [0], "profiles": profiles}
    return compare(trace, **setting | options, execution=Execution(workers=1))


def test_a_comparison_opens_with_what_the_team_gains(toy_profiles):
    trace = trace_from_columns(**TEAMS, profile=["linear"] * 2)
    found = compared(trace, toy_profiles, elastic_accounts=["Bio"])
    changes = found.changes["slurm-elastic"]
    assert changes["team_jct_s"].central == near(-2 / 3)
    assert changes["others_jct_s"].central == 0
    assert changes["team_gpu_hours"].central == pytest.approx(0, abs=0.03)
    assert verdict(found)[0].endswith("sooner, and all others no sooner.")
    assert verdict(found)[1].startswith("Caution: That rests on only 1 job of the team")


def test_the_policy_that_leads_has_met_every_scenario(toy_profiles):
    trace = trace_from_columns(**TEAMS, profile=["linear"] * 2)
    found = compared(trace, toy_profiles, elastic_accounts=["Bio"], restart_delays_s=[0, 900])
    assert found.scenarios_of("slurm-elastic") == found.scenarios
    assert len(found.scenarios) == 2


def test_a_gain_is_split_into_order_and_elasticity(toy_profiles):
    """Under Slurm the small job may not delay the large one, and under `greedy` it does."""
    trace = trace_from_columns(
        submit_time=[0, 0, 0],
        duration=[8 * HOUR, HOUR, 9 * HOUR],
        gpus=[3, 4, 1],
        profile=["linear"] * 3,
    )
    found = compared(trace, toy_profiles, elastic_shares=[1])
    assert found.gain_split["greedy"].order == near((8 + 10 + 9) / (8 + 9 + 18) - 1)
    assert found.gain_split["slurm-elastic"].order == 0
    for policy, split in found.gain_split.items():
        assert split.order + split.elasticity == near(found.changes[policy]["avg_jct_s"].central)


def test_greedy_passes_a_limit_on_from_a_job_with_no_room(run):
    pools = tuple(Pool(name, 4, 4, partitions=(name,)) for name in "ab")
    jobs = run(
        ClusterSpec(pools, limits=(Limit({"user": ("u",)}, 4),)),
        "greedy",
        submit_time=[0, 1, 2],
        duration=[9 * HOUR, HOUR, HOUR],
        gpus=[4, 4, 4],
        partition="aab",
        user="xuu",
        elastic=["false"] * 3,
    )
    assert jobs.start_time.tolist() == [0, 9 * HOUR, 2]


def test_greedy_shrinks_a_grown_job_for_one_that_it_strands(run):
    jobs = run(
        ClusterSpec((Pool("a", 8, 4, cpus_per_node=32),)),
        "greedy",
        submit_time=[0, HOUR],
        duration=[9 * HOUR, HOUR],
        gpus=[1, 1],
        cpus=[32, 4],
        elastic=["true", "false"],
    )
    assert jobs.start_time.tolist() == [0, HOUR]


def test_a_policy_does_not_lead_by_having_more_jobs_cancelled(toy_profiles):
    """`greedy` grows into three GPUs, so the owner's next job preempts the slow scavenger."""
    trace = trace_from_columns(
        submit_time=[0, 1, HOUR],
        duration=[50 * HOUR, 9 * HOUR, HOUR],
        gpus=[1, 1, 1],
        partition=["spare", "own", "own"],
        elastic=["false", "true", "false"],
        profile=["linear"] * 3,
    )
    spec = replace(NODE, partitions=(Partition("own", 2), Partition("spare", 1, "cancel")))
    setting = {"cluster": spec, "elastic_shares": [1]}
    found = compared(trace, toy_profiles, **setting)
    greedy, lending = (found.result(name).metrics for name in ("greedy", "slurm-elastic"))
    assert (greedy["preempted"], lending["preempted"]) == (1, 0)
    assert greedy["avg_jct_s"] < lending["avg_jct_s"]
    assert found.ranking == ["slurm-elastic", "greedy"]

    opening, caution, *_ = verdict(compared(trace, toy_profiles, policies=["greedy"], **setting))
    assert opening.startswith("Not a sure gain.")
    assert caution.startswith("Caution: Under greedy, higher tiers cancel 1 job, against 0 today.")


def test_a_comparison_says_when_its_own_restart_delay_spoils_the_baseline(toy_profiles):
    """Each job ends just as the next comes, unless it is delayed."""
    jobs = {"duration": [100] * 40, "gpus": [4] * 40, "wait_time": [0] * 40}
    trace = trace_from_columns(submit_time=range(0, 4000, 100), profile=["linear"] * 40, **jobs)
    found = compared(trace, toy_profiles, restart_delays_s=[30], elastic_shares=[1])
    assert found.baseline_check.cause.startswith("The cause is the restart delay")
    assert not any("A gain" in line or "No gain." in line for line in verdict(found))


def test_a_replay_with_no_cluster_says_that_it_ignores_the_logs_cpus(toy_profiles):
    trace = trace_from_columns(**TEAMS, cpus=[8, 8], profile=["linear"] * 2)
    said = {
        bool(spec): " ".join(outcome_answer(replay(trace, cluster=spec, profiles=toy_profiles)))
        for spec in (None, NODE)
    }
    assert ["no partitions, limits, CPUs" in said[one] for one in (False, True)] == [True, False]
