import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elastic.compare import Execution, Scenario, compare
from elastic.compare.search import next_size, smallest_meeting
from elastic.sched import replay
from elastic.sched.policies.fifo import Fifo
from elastic.traces import generate, trace_from_columns

HERE = Execution(workers=1)
FIXED = {"elastic_shares": [1], "restart_delays_s": [0], "execution": HERE}


@pytest.fixture
def pair():
    """Two jobs of 1,000 s on one GPU, which scale perfectly up to four."""
    return trace_from_columns(
        submit_time=[0, 5000],
        duration=[1000, 1000],
        gpus=[1, 1],
        batch=[100, 100],
        profile=["linear"] * 2,
        deadline=[500, 7000],
    )


def test_a_comparison_worked_by_hand(pair, toy_profiles):
    options = FIXED | {"elastic_shares": [1, 0], "restart_delays_s": [0, 250]}
    found = compare(
        pair, gpus=4, gpus_per_node=4, profiles=toy_profiles, price_per_gpu_hour=3.6, **options
    )
    base, ours = (found.result(name).metrics for name in ("slurm", "greedy"))
    assert (base["avg_jct_s"], ours["avg_jct_s"]) == pytest.approx((1000, 250))
    assert (base["deadlines_met"], ours["deadlines_met"]) == (1, 2)
    assert (ours["cost"], ours["cluster_cost"]) == pytest.approx((2, 4 * 5.25))
    moved = found.changes["greedy"]["avg_jct_s"]
    assert (moved.central, moved.low, moved.high) == pytest.approx((-0.75, -0.75, 0))
    slow = found.result("greedy", scenario=Scenario(1, "even", 250))
    assert slow.metrics["avg_jct_s"] == pytest.approx(500)
    assert found.cautious == [Scenario(0, "even", 250)]


@pytest.mark.parametrize(("target_s", "gpus"), [(None, 8), (150, 4), (200, 3), (90, None)])
def test_the_smallest_cluster_for_a_target(target_s, gpus):
    # Eight jobs of 100 s at once. In waves of 4 they average 150 s; of 3, 187.5 s; of 2, 250 s.
    trace = trace_from_columns(submit_time=[0] * 8, duration=[100] * 8, gpus=[1] * 8)
    found = compare(
        trace,
        ["fifo"],
        gpus=20,
        gpus_per_node=1,
        mixes=["even"],
        seeds=1,
        target_s=target_s,
        **FIXED,
    )
    assert [one.gpus for one in found.smallest] == [gpus, gpus]


def test_every_size_replays_the_same_jobs():
    trace = trace_from_columns(submit_time=[0, 0, 0], duration=[100] * 3, gpus=[1, 16, 32])
    found = compare(trace, ["fifo"], gpus=[24, 8, 64], mixes=["even"], target_s=1e6, **FIXED)
    assert {result.metrics["completed"] for result in found.results} == {2}
    assert found.skipped_by_reason == {"larger than the cluster": 1}
    assert (found.sizes, found.smallest[0].gpus, found.smallest[0].is_floor) == ([24, 64], 16, True)
    assert "8 GPUs is not tried" in found.warnings[1]


def test_dropping_jobs_does_not_meet_a_target():
    trace = trace_from_columns(submit_time=[0] * 6, duration=[100] * 6, gpus=[1] * 6)
    found = compare(trace, ["fifo"], gpus=10, gpus_per_node=1, admission="drop", seeds=1, **FIXED)
    assert {one.gpus for one in found.smallest} == {6}


@given(
    st.integers(1, 300),
    st.integers(1, 60),
    st.integers(1, 100),
    st.integers(1, 8),
    st.floats(0.1, 9),
)
def test_the_search_finds_what_trying_every_size_would(needed, least, today, per_node, bend):
    today = max(today, least)
    tried, gpus = {}, today
    while gpus:
        assert gpus >= least
        assert gpus not in tried
        tried[gpus] = (needed / gpus) ** bend - 1
        gpus = next_size(tried, least, today, per_node)
    sizes = [today, *range(per_node, max(tried) + 1, per_node)]
    assert smallest_meeting(tried) == min(
        (n for n in sizes if n >= max(needed, least)), default=None
    )
    assert needed <= max(tried) or max(tried) >= 8 * today
    assert len(tried) < 25


def test_each_run_is_the_replay_with_the_same_options():
    jobs = generate(gpus=16, hours=0.5)
    trace = trace_from_columns(
        submit_time=jobs.submit_time, duration=jobs.samples % 3000, gpus=jobs.gpus
    )
    found = compare(trace, gpus=16, seeds=2, search=False, execution=HERE)
    assert len(found.scenarios) == 8
    alone = replay(trace, gpus=16, seed=1, elastic_share=0.2, mix="worst", restart_delay_s=300)
    assert (
        found.result("greedy", scenario=found.cautious[0]).by_seed[1]["avg_jct_s"]
        == alone.metrics.avg_jct_s
    )


class CountedFifo(Fifo):
    """Not known to keep requests, so it is replayed in every scenario."""


def test_a_rigid_policy_is_replayed_once_a_delay_and_gives_what_every_replay_would():
    jobs = generate(gpus=16, hours=0.5)
    trace = trace_from_columns(
        submit_time=jobs.submit_time, duration=jobs.samples % 3000, gpus=jobs.gpus
    )
    runs = []
    execution = Execution(workers=1, on_progress=lambda done, _: runs.append(done))
    options = {"baseline": "fifo", "gpus": 16, "seeds": 2, "search": False}
    found = compare(trace, [CountedFifo], **options, execution=execution)
    for scenario in found.scenarios:
        once, each = (found.result(name, scenario=scenario).by_seed for name in found.policies)
        assert once == [pytest.approx(figures) for figures in each]
    assert len({one.metrics["sjs_efficiency"] for one in found.results}) > 2
    # 16 replays of the subclass. For `fifo` 2, and only the work of the 13 other draws.
    assert runs[-1] == 16 + 2 + 13


def test_the_search_takes_few_steps_on_a_smooth_curve():
    tried, gpus = {}, 1960
    while gpus:
        tried[gpus] = 2.5 * math.log(1131 / gpus)
        gpus = next_size(tried, 8, 1960, 8)
    assert list(tried) == [1960, 1296, 1128, 1136]


def test_a_baseline_that_just_meets_its_own_target_is_tried_on_one_node_fewer():
    assert next_size({1472: 2.5, 1960: 0.0, 2448: -0.7}, 8, 1960, 8) == 1952


def test_mixes_are_ranked_by_what_more_gpus_gain():
    trace = trace_from_columns(
        submit_time=range(0, 400_000, 10_000), duration=[5000] * 40, gpus=[1, 8] * 20
    )
    best, even, worst = (
        replay(trace, gpus=32, mix=mix).metrics.avg_jct_s for mix in ("best", "even", "worst")
    )
    assert best < even < worst
    assert set(replay(trace, mix="t4-bert+A100-gpt2").jobs_by_profile) == {"t4-bert", "a100-gpt2"}


def test_the_cautious_cluster_meets_the_target_under_every_mix():
    # In a crowd, jobs that scale well gain the least, since shrinking them frees the least.
    trace = trace_from_columns(submit_time=range(0, 4000, 100), duration=[3000] * 40, gpus=[8] * 40)
    found = compare(trace, gpus=64, seeds=1, **FIXED)
    cautious = found.smallest[-1]
    assert cautious.scenario.mix == "best"
    for mix in ("best", "worst"):
        outcome = replay(trace, gpus=cautious.gpus, mix=mix, restart_delay_s=0)
        assert outcome.metrics.avg_jct_s <= cautious.target_s


@pytest.mark.parametrize("policy", ["greedy", "dp", "optimus"])
def test_only_the_elastic_share_is_resized(policy):
    trace, resized = generate(gpus=16, hours=1), []
    asked = dict(zip(trace.job_id, zip(trace.gpus, trace.batch, strict=True), strict=True))
    for share in (0, 0.5, 1):
        seen = []
        replay(trace, policy, gpus=16, elastic_share=share, on_decision=seen.append)
        held = ((d.job_id, sum(n for _, n in d.placement), d.batch) for d in seen if d.placement)
        resized.append(len({job for job, *got in held if tuple(got) != asked[job]}))
    assert 0 == resized[0] < resized[1] < 0.7 * len(trace)
    assert resized[1] < resized[2]


def test_waiting_counts_pauses_and_the_timeline_shows_them():
    # Tiresias demotes the first job after 16 GPU-hours, and pauses it for the second.
    trace = trace_from_columns(
        job_id="ab", submit_time=[10, 8010], duration=[9000, 500], gpus=[8, 4]
    )
    found = replay(trace, "tiresias", gpus=8, restart_delay_s=0, timeline=True)
    assert (found.metrics.avg_queue_s, found.metrics.avg_wait_s) == (0, 250)
    assert found.timeline.edges_s == [0, 8000, 8500, 9500]
    assert found.timeline.gpus_by_job == [[8, 0, 8], [0, 4, 0]]
    assert found.timeline.waiting == [0, 1, 0]


def test_a_long_timeline_keeps_the_gpu_hours_and_the_waiting():
    found = replay(generate(gpus=32, hours=8), "backfill", gpus=32, timeline=True)
    timeline, m = found.timeline, found.metrics
    period_s = timeline.edges_s[1]
    assert (len(timeline.job_ids), timeline.other_jobs) == (60, m.completed - 60)
    held = math.fsum(map(sum, [*timeline.gpus_by_job, timeline.other_gpus]))
    assert held * period_s / 3600 == pytest.approx(m.gpu_hours, rel=1e-3)
    assert sum(timeline.waiting) * period_s == pytest.approx(m.avg_wait_s * m.completed, rel=1e-3)


LOG = "submit_time,duration,gpus,batch,profile\n0,1000,1,100,linear\n5000,1000,1,100,linear\n"


def test_the_command_leads_with_the_answer(elastic, write, toy_profiles):
    arguments = ["compare", write("log", LOG), "--profiles", toy_profiles, "--workers", 1]
    arguments += ["--gpus", 4, "--gpus-per-node", 4, "--restart-delay", 0, "--elastic-share", "1,0"]
    assert elastic(*arguments).out.splitlines()[0] == (
        "Not a sure gain. Under greedy, jobs are predicted to finish 75% sooner if all suitable "
        "jobs can be resized, and no sooner if none can."
    )
    found = elastic(*arguments, "--json", "--target", "p99_jct=5m", "--policies", "fifo,dp").json
    assert found["policies"] == ["slurm", "fifo", "dp"]
    assert [(one["policy"], one["target_s"]) for one in found["smallest"]][2] == ("dp", 300)
    assert found["smallest"][1]["gpus"] is None


def test_the_answer_gives_no_credit_that_is_not_due(elastic, write, toy_profiles):
    arguments = ["compare", write("log", LOG + "0,500,64,6400,linear\n"), "--workers", 1]
    arguments += ["--profiles", toy_profiles, "--gpus-per-node", 4, "--elastic-share", 1]
    idle = elastic(*arguments, "--gpus", 32)
    assert (
        "today's slurm reaches that on 4 GPUs (28 fewer), so the change of policy saves 0"
        in idle.out
    )
    assert "Left out: 1 (larger than the cluster: 1)" in idle.out
    assert "94.1% of the log's GPU-hours" in idle.err
    guessed = elastic(*arguments, "--no-search", "--policies", "greedy-srpt,dp")
    answer = guessed.out.partition("Simulated")[0]
    assert "assumed to have 68 GPUs" in answer
    assert "(dp) " in answer
    dropping = elastic(*arguments, "--no-search", "--admission", "drop", "--gpus", 64)
    assert "It drops 0.0% of jobs, and today (slurm) 33.3%" in dropping.out


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (["--policies", "gredy"], "Did you mean greedy"),
        (["--policies", "slurm"], "nothing to compare"),
        (["--elastic-share", "1,50"], "from 0 to 1"),
        (["--restart-delay", "soon"], "not a time"),
        (["--mix", "even,bset"], "--mix takes"),
        (["--seeds", "0"], "at least 1"),
        (["--seeds", "1000000"], "over the limit"),
        (["--target", "speed"], "unknown"),
        (["--target", "avg_jct=soon"], "not a time"),
        (["--gpus", "0"], "from 1 to"),
        (["--gpus", "1"], "Raise --gpus"),
        (["--workers", "0"], "at least 1"),
        (["--report", "log"], "overwrite"),
        (["--report", "log/page.html"], "cannot be written"),
    ],
)
def test_bad_options(elastic, write, options, phrase):
    log = write("log", "submit_time,duration,gpus\n0,10,2\n")
    assert elastic("compare", log, *options).refused(phrase)
