"""An audit of one month, of several logs, of GPUs' measured use, and of a larger demand."""

import random
from datetime import date, datetime, timedelta

import numpy as np
import pytest

from elastic.audit import audit
from elastic.clusters import ClusterSpec, Limit, Pool
from elastic.common.errors import InputError
from elastic.compare import Execution
from elastic.traces import join_traces, read_trace, trace_from_columns
from elastic.traces.growing import grown

HOUR, DAY = 3600, 86_400
MARCH, APRIL, MAY = (datetime(2026, month, 1) for month in (3, 4, 5))
approx = pytest.approx


def two_months():
    """A job of an hour every two hours, and one of `llm` that spans the first of April."""
    jobs = [("bio", MARCH + timedelta(hours=2 * at + 1), 0.5, 1, 1) for at in range(61 * 12)]
    jobs += [("llm", APRIL - timedelta(days=10), 0, 30 * 24, 4)]
    return [
        (
            number,
            account,
            submit,
            start := submit + timedelta(hours=wait_h),
            start + timedelta(hours=run_h),
            gpus,
        )
        for number, (account, submit, wait_h, run_h, gpus) in enumerate(jobs, 100)
    ]


def export(first, last, how="later"):
    """The jobs that were alive in a period: as they ended, as they then stood, or cut to it."""
    lines = ["JobID|Account|State|Submit|Start|End|AllocTRES"]
    for number, account, submit, start, end, gpus in two_months():
        if submit < last and end > first:
            state, times = "COMPLETED", [submit, start, end]
            if how == "truncated":
                times[1:] = max(start, first), min(end, last)
            cells = [time.isoformat() for time in times]
            if how == "at once" and end > last:
                state, cells[2] = "RUNNING", "Unknown"
            lines.append("|".join([str(number), account, state, *cells, f"gres/gpu={gpus}"]))
    return "\n".join(lines) + "\n"


@pytest.fixture
def months(write):
    return write("march.txt", export(MARCH, APRIL)), write("april.txt", export(APRIL, MAY))


def counted(elastic, *arguments):
    return elastic("audit", *arguments, "--no-changes", "--json").json


def hours_by_account(found):
    return {one["name"]: one["gpu_hours"] for one in found["groups"] if one["by"] == "account"}


def test_hours_are_clipped_to_the_period_which_is_by_default_the_exports(elastic, months):
    march, april = months
    for dates in ([], ["--from", "2026-03-01", "--to", "2026-04"]):
        assert hours_by_account(counted(elastic, march, *dates)) == {"bio": 371.5, "llm": 960}
    for dates in ([], ["--from", "2026/04/01", "--to", "2026-05-01T00:00"]):
        found = counted(elastic, april, *dates)
        assert hours_by_account(found)["llm"] == 1920
        assert sum(one["gpu_hours"] for one in found["over_time"]) == approx(found["gpu_hours"])
    assert (found["jobs"], found["previous"]) == (360, None)


def test_the_dates_are_in_the_logs_zone(elastic, months):
    dates = "--from", "2026-03-01", "--to", "2026-03-25"
    found = counted(elastic, months[0], *dates, "--timezone", "Asia/Tokyo")
    assert hours_by_account(found)["llm"] == 3 * 24 * 4


@pytest.mark.parametrize("how", ["later", "at once", "truncated"])
def test_logs_are_joined_with_no_job_twice(how, write):
    march = read_trace(write("march.txt", export(MARCH, APRIL, how)))
    april = read_trace(write("april.txt", export(APRIL, MAY, how)))
    joined = join_traces([april, march, april])
    assert sorted(joined.job_id) == sorted(str(job[0]) for job in two_months())
    assert joined.duration[joined.gpus == 4].tolist() == [30 * DAY]
    assert joined.doubts == []


def test_rows_with_no_ids_are_joined_by_what_they_hold():
    def log(*submit_s):
        count = len(submit_s)
        return trace_from_columns(submit_time=submit_s, duration=[9] * count, gpus=[1] * count)

    assert join_traces([log(0, 5, 5), log(5, 5, 7)]).submit_time.tolist() == [0, 5, 5, 7]


def test_a_gap_between_logs_is_a_doubt(elastic, write, months):
    late = write("late.txt", export(APRIL + timedelta(days=21), MAY))
    assert any("No log covers the 21" in one for one in counted(elastic, months[0], late)["doubts"])


def test_a_period_stands_beside_the_one_before_with_who_changed(elastic, months):
    arguments = *months, "--from", "2026-04-01", "--to", "2026-05-01"
    before = counted(elastic, *arguments)["previous"]
    assert (before["end_s"] - before["start_s"], before["jobs"]) == (31 * DAY, 373)
    assert [
        (one["name"], one["previous_gpu_hours"], one["gpu_hours"]) for one in before["shifts"]
    ] == [
        ("llm", 960, 1920),
        ("bio", 371.5, 360),
    ]
    said = elastic("audit", *arguments, "--workers", 1, "--report", "page.html").out
    assert "The largest change was of account llm, from 960 to 1,920 GPU-hours." in said


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ("--from 2026-06-01", "The log covers 2026-03-01 to 2026-03-31"),
        ("--from 2026-03-09 --to 2026-03-09", "--to must be after --from"),
        ("--from 03/04/2026", "is not a date"),
        ("--to 2026-13-01", "is not a date"),
        ("--to 5d", "is not a date"),
        ("--growth 30", "as 30%"),
        ("--growth=-5%", "--growth must be"),
        ("--growth 30% --no-changes", "need replays"),
        ("--target p100_wait=1h", "p90_wait=1h"),
        ("--currency 12", "--currency"),
    ],
)
def test_a_bad_period_or_growth_is_refused(options, phrase, elastic, months):
    assert elastic("audit", months[0], *options.split()).refused(phrase)


def test_a_period_that_the_log_only_partly_covers_is_doubted(months):
    found = audit(read_trace(months[0]), start=date(2026, 3, 15), end=MAY, tries_changes=False)
    assert "covers only 2026-03-01 to 2026-03-31" in found.doubts[0]


def test_a_lower_bound_on_the_unallocated_leaves_out_gpus_that_were_never_seen():
    trace = trace_from_columns(
        submit_time=[HOUR * at for at in range(50)],
        wait_time=[0] * 50,
        duration=[HOUR] * 50,
        gpus=[17] * 50,
    )
    use = audit(trace, tries_changes=False).waste.cluster
    assert (use.gpus, use.unheld_gpu_hours) == (24, approx(0, abs=1e-6))


def test_a_group_whose_states_are_not_known_has_no_failed_hours_of_zero():
    trace = trace_from_columns(
        submit_time=[0] * 3,
        duration=[HOUR] * 3,
        gpus=[1, 2, 4],
        state=["FAILED", "odd", "CD"],
        account="abc",
    )
    found = audit(trace, tries_changes=False)
    hours = {one.name: one.unfinished_gpu_hours for one in found.groups if one.by == "account"}
    assert (hours, found.waste.unknown_state_gpu_hours) == ({"a": 1, "b": None, "c": 0}, 2)


LOG = "job_id,submit_time,duration,gpus{}\n7,0,3600,4{}\n8,0,3600,2{}\n9,0,3600,1{}\n"


@pytest.mark.parametrize(
    ("cells", "beside"),
    [
        ((",gpu_util", ",25", ",100", ","), None),
        ((",GPU Util", ",0.25", ",1", ","), None),
        ((",gpu_utilization", ",25%", ",100 %", ","), None),
        (("",) * 4, "JobID;gpu_util\n7.batch;10\n7.0;40\n8;100\n99;5\n"),
    ],
)
def test_a_sites_own_monitoring_gives_the_hours_held_but_idle(cells, beside, elastic, write):
    options = ["--gpu-util", write("use.csv", beside)] if beside else []
    found = counted(elastic, write("log.csv", LOG.format(*cells)), *options)
    idle = found["waste"]["held_idle"]
    assert (idle["measured_gpu_hours"], idle["idle_gpu_hours"]) == (6, 3)
    assert not idle["is_lower_bound"]


@pytest.mark.parametrize(("rows", "phrase"), [("1,50\n", "same ids"), ("7,350\n", "over 100%")])
def test_readings_that_cannot_be_of_the_log_are_refused(rows, phrase, elastic, write):
    log, use = write("log.csv", LOG.format(*[""] * 4)), write("use.csv", "job_id,gpu_util\n" + rows)
    assert elastic("audit", log, "--gpu-util", use).refused(phrase)


def bursty(seed=0, users=40):
    """Six weeks, in each of which each user submits four jobs at once."""
    draw = random.Random(seed)
    bursts = [
        (f"u{n}", (week + draw.random()) * 7 * DAY) for n in range(users) for week in range(6)
    ]
    names, submit_s = zip(*(burst for burst in bursts for _ in range(4)), strict=True)
    count = len(names)
    return trace_from_columns(
        user=names,
        submit_time=submit_s,
        duration=[6 * HOUR] * count,
        gpus=[2] * count,
        account=["a"] * count,
    )


@pytest.mark.parametrize("share", [0.3, 2.5])
def test_added_demand_is_of_whole_bursts_at_their_own_hours(share):
    trace = bursty()
    larger = grown(trace, share, seed=1)
    added_s = larger.submit_time[len(trace) :]
    assert larger.job_id[: len(trace)] == trace.job_id
    assert len(added_s) == approx(share * len(trace), abs=4)
    assert not (np.unique(added_s, return_counts=True)[1] % 4).any()
    assert set((added_s % (7 * DAY)).round()) <= set((trace.submit_time % (7 * DAY)).round())
    assert added_s.max() <= trace.submit_time.max()


def busiest_week(users_by_week, share):
    """Over some draws, the work of the busiest week of a grown log, over that of the mean week."""
    jobs = [(f"u{n}", week) for week, users in enumerate(users_by_week) for n in users]
    names, weeks = zip(*jobs, strict=True)
    trace = trace_from_columns(
        user=[*names, "last"],
        submit_time=[7 * DAY * week for week in (*weeks, len(users_by_week))],
        duration=[HOUR] * len(jobs) + [1],
        gpus=[1] * (len(jobs) + 1),
    )
    ratios = []
    for seed in range(10):
        larger = grown(trace, share, seed)
        week_of_job = np.minimum(larger.submit_time // (7 * DAY), len(users_by_week) - 1)
        work = np.bincount(week_of_job.astype(int), larger.duration)
        ratios.append(work.max() / work.mean())
    return np.mean(ratios)


def test_users_who_take_turns_still_do_at_a_larger_demand():
    # Copies in random weeks would give about 1.5.
    assert busiest_week([range(4 * week, 4 * week + 4) for week in range(20)], 0.5) < 1.2


def test_users_who_rush_together_still_do_at_a_larger_demand():
    # The busy weeks have 3.6 times the mean. Copies in random weeks would bring that to about 2.4.
    weeks = [range(20 if week % 5 == 0 else 2) for week in range(20)]
    assert busiest_week(weeks, 1.0) > 3


def planned(spec, **options):
    here = Execution(workers=1)
    return audit(bursty(users=20), cluster=spec, buy_gpus=[8], execution=here, **options).growth


def test_the_purchase_for_a_target_is_the_least_that_meets_it():
    target = {"growth": 1.0, "target": "p90_wait_s", "target_s": HOUR}
    growth = planned(ClusterSpec((Pool("gpu", 8, 8, price=1),)), **target)
    assert growth.today_s < growth.wait.low_s < growth.wait.mean_s < growth.wait.high_s
    gpus = growth.purchase.gpus_by_pool["gpu"]
    assert growth.purchase.monthly_cost == 730 * gpus
    assert growth.purchase.wait.mean_s <= HOUR
    assert planned(ClusterSpec((Pool("gpu", gpus, 8),)), **target).wait.mean_s > HOUR


def test_no_purchase_is_named_where_a_limit_holds_jobs_back():
    spec = ClusterSpec((Pool("gpu", 16, 8),), limits=(Limit({"account": ("a",)}, 8),))
    growth = planned(spec, growth=0.5)
    assert (growth.purchase, growth.wait.mean_s > growth.target_s) == (None, True)


def hourly(first_h, last_h, wait_s=0):
    """Four GPUs that are held through these hours, by a job each hour."""
    hours = range(first_h, last_h + 1)
    waits_s = [0] * (len(hours) - 1) + [wait_s]
    return trace_from_columns(
        job_id=list(map(str, hours)),
        submit_time=[HOUR * at for at in hours],
        wait_time=waits_s,
        duration=[HOUR] * len(hours),
        gpus=[4] * len(hours),
    )


def test_the_wait_of_a_late_job_is_not_counted_as_unallocated():
    use = audit(hourly(0, 50, wait_s=900 * HOUR), gpus=8, tries_changes=False).waste.cluster
    assert (use.gpu_hours, use.unheld_gpu_hours) == approx((8 * 50, 4 * 50))


def test_a_time_that_no_log_covers_is_neither_idle_nor_a_period_to_compare_with():
    logs = [hourly(0, 100), hourly(200, 300)]
    use = audit(logs, gpus=8, tries_changes=False).waste.cluster
    assert (use.gpu_hours, use.unheld_gpu_hours) == approx((8 * 200, 4 * 200))
    assert audit(logs, start=200 * HOUR, end=300 * HOUR, tries_changes=False).previous is None


def test_readings_that_may_be_shares_or_percentages_are_refused(write):
    with pytest.raises(InputError, match="may be 1% or all"):
        audit(hourly(5, 9), gpu_util=write("use.csv", "job_id,gpu_util\n5,1\n6,0\n"))
