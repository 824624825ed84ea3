"""What FSDP and a measured restart change in fits, advice and replays."""

import pytest
from toys import measurements, toy_rows

from elastic import InputError
from elastic.compare import Execution, compare
from elastic.fit import advise, fit
from elastic.profiles import Failure, Measurements, Point, ProfileStore
from elastic.profiles.measurements import Restart, Sharding
from elastic.sched import replay
from elastic.sched.policies import BUILT_IN
from elastic.traces import trace_from_columns

GB = 10**9


def sharded(**fields):
    """40 GB of state. Two GPUs hold a batch of 4, and four hold 16. A step is 1 s + b / 10."""
    points = [
        Point(
            gpus=gpus,
            local_batch=batch,
            step_time=batch / 10 + 1,
            sync_time=1,
            peak_memory_bytes=40 * GB // gpus + 2 * GB + batch * GB // 2,
        )
        for gpus, batches in {2: (1, 2, 4), 4: (1, 4, 8, 16)}.items()
        for batch in batches
    ]
    failures = [
        Failure(gpus=gpus, local_batch=batch, kind="out_of_memory", message="")
        for gpus, batch in [(1, 1), (2, 8)]
    ]
    sharding = Sharding(traffic_bytes=15 * GB, state_bytes=40 * GB)
    known = {"gradient_bytes": 10 * GB, "sharding": sharding, "failures": failures}
    return Measurements(name="big", points=points, **known | fields)


@pytest.fixture(scope="module")
def big():
    return fit(sharded(tokens_per_sample=1000))


def test_memory_is_shared_out_and_larger_counts_take_larger_batches(big):
    memory = big.memory
    assert (memory.sharded_bytes, memory.fixed_bytes, memory.sample_bytes) == pytest.approx(
        (40 * GB, 2 * GB, GB / 2)
    )
    assert (big.min_gpus, big.local_range_on([2, 3, 4, 64])[1].tolist()) == (2, [4, 4, 16, 16])
    from_a_table = fit(sharded(sharding=None), strategy="fsdp")
    assert from_a_table.memory.sharded_bytes == pytest.approx(40 * GB)


def test_every_pass_communicates(big):
    # Batch 32 is four passes of 4 on two GPUs, and one of 8 on four.
    assert big.throughput([2, 4], 1, 32) == pytest.approx([32 / (4 * 1.4), 32 / 1.8])


def test_unmeasured_links_carry_half_as_much_again():
    one_gpu = measurements([row for row in toy_rows(0, 0) if row[0] == 1])
    added_s = [
        fit(
            one_gpu, parameters=1e9, networks=["ethernet-10g"], strategy=strategy
        ).step_and_sync_time(2, 2, 50)[1]
        for strategy in ("ddp", "fsdp")
    ]
    assert added_s == pytest.approx([4, 6], rel=0.001)
    with pytest.raises(InputError, match="--parameters"):
        fit(one_gpu, strategy="fsdp")


def test_counts_that_were_not_tried_are_assumed_not_to_fit():
    profile = fit(sharded(failures=[]))
    assert (profile.min_gpus, "--min-gpus" in profile.assumptions[-1]) == (2, True)
    assert fit(sharded(failures=[]), min_gpus=1).min_gpus == 1
    with pytest.raises(InputError, match="from 1 to 2"):
        fit(sharded(), min_gpus=3)


def test_advice_starts_at_the_least_count(big):
    advice = advise(big, tokens=32e6, gpus=[1, 2, 4], min_batch=32, max_batch=32)
    two, four = advice.choices
    assert (two.gpus, two.efficiency.value, two.time_s.value) == pytest.approx((2, 1, 5600))
    assert (four.speedup.value, four.tokens_per_s) == pytest.approx((2 * 5.6 / 1.8, 32_000 / 1.8))
    assert four.peak_memory_bytes == pytest.approx(16 * GB)
    with pytest.raises(InputError, match="fewer than 2"):
        advise(big, gpus=[1])


@pytest.mark.parametrize("policy", BUILT_IN)
def test_no_policy_goes_below_the_least_count_or_past_a_counts_batch(big, policy):
    ProfileStore().save(big)
    trace = trace_from_columns(
        submit_time=range(0, 900, 100),
        duration=[900] * 9,
        gpus=[4] * 9,
        min_gpus=[1] * 9,
        profile=["big"] * 9,
    )
    decisions = []
    assert replay(trace, policy, gpus=7, on_decision=decisions.append).metrics.completed == 9
    for decision in decisions:
        gpus = sum(held for _, held in decision.placement)
        assert gpus != 1
        assert decision.local_batch <= (4 if gpus < 4 else 16)


def test_a_job_on_too_few_gpus_never_gets_the_profile(big):
    ProfileStore().save(big)
    jobs = {"submit_time": [0, 0], "duration": [9, 9], "gpus": [2, 1]}
    assert replay(trace_from_columns(**jobs)).jobs_by_profile["big"] == 1
    with pytest.raises(InputError, match=r"line 2.*fewer than 2"):
        replay(trace_from_columns(**jobs, profile=["big"] * 2))


@pytest.fixture
def two_kinds(toy_profiles):
    """A job whose profile measured a restart of 100 s, and one whose profile measured none."""
    restart = Restart(
        gpus=1, checkpoint_s=10, start_s=60, load_s=25, first_step_s=5, checkpoint_bytes=1
    )
    ProfileStore().save(
        fit(measurements(toy_rows(0, 0), "slow").model_copy(update={"restarts": (restart,)}))
    )
    ProfileStore().save(ProfileStore(toy_profiles).load("linear"))
    return trace_from_columns(
        submit_time=[0, 0], duration=[50, 50], gpus=[1, 1], profile=["slow", "linear"]
    )


def test_replay_uses_each_profiles_restart_unless_told(two_kinds):
    outcome = replay(two_kinds, "fifo")
    assert outcome.jobs.finish_time.tolist() == [150, 80]
    assert outcome.restart_delay_s_by_profile == {"slow": 100}
    assert replay(two_kinds, "fifo", restart_delay_s=0).jobs.finish_time.tolist() == [50, 50]
    found = compare(two_kinds, ["fifo"], search=False, seeds=1, execution=Execution(workers=1))
    assert (found.scenarios[0].restart_delay_s, found.result("fifo").metrics["avg_jct_s"]) == (
        None,
        115,
    )


def test_backfill_counts_a_jobs_own_restart(two_kinds):
    # The wide job can start at 130 s. Only the short job that restarts in 30 s ends by then.
    trace = trace_from_columns(
        submit_time=[0] * 4,
        duration=[100, 10, 50, 50],
        gpus=[1, 2, 1, 1],
        profile=["linear", "linear", "slow", "linear"],
    )
    assert replay(trace, "backfill", gpus=2).jobs.start_time.tolist() == [0, 130, 170, 0]
