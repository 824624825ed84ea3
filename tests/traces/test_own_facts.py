"""Gaps, waits, starts and clock changes: what a log says of itself is used."""

import pytest

from elastic import InputError
from elastic.traces import LogOptions, read_trace

GAPS = "interval,run_time,gpu_num\n0,900,1\n600,900,1\n600,900,1\n600,900,1\n"
TIMED = "submit_time,start_time,end_time,duration,gpus\n"


@pytest.fixture
def read(write):
    return lambda text, **options: read_trace(write("log", text), LogOptions(**options))


def test_the_hint_names_the_option_for_gaps(elastic, write):
    log = write("log", GAPS)
    assert elastic("inspect", log).refused("Give --gaps interval,")
    assert elastic("inspect", log, "--gaps", "interval", "--json").json["span_s"] == 1800
    assert "--gaps interval" in elastic("inspect", log, "--column", "submit_time=interval").err
    assert elastic("inspect", write("other", "x" + GAPS[8:])).refused("--gaps NAME")
    assert elastic("inspect", log, "--gaps", "pause").refused("--gaps pause matches no columns")


@pytest.mark.parametrize(
    ("heading", "gaps", "units"),
    [
        ("gap", ("", "10m", "0:05:00"), {}),
        ("gap (min)", (0, 10, 5), {}),
        ("gap", (0, 6e5, 3e5), "ms"),
    ],
)
def test_gaps_take_units(read, heading, gaps, units):
    text = f"{heading},duration_s,gpus\n" + "".join(f"{gap},900,1\n" for gap in gaps)
    trace = read(text, gaps=heading, time_unit=units and {"*": units})
    assert trace.submit_time.tolist() == [0, 600, 900]


@pytest.mark.parametrize(("gap", "cause"), [("", "is not a gap"), ("-5", "is negative")])
def test_a_bad_gap_is_named(read, gap, cause):
    with pytest.raises(InputError, match=f"line 6, column interval: .* {cause}"):
        read(GAPS + f"{gap},900,1\n", gaps="interval")


def test_jobs_that_began_before_the_log(read):
    trace = read(
        "name,gpus,creation_time,scheduled_time,deletion_time\n"
        "a,1,,,5000\nb,1,,,\nc,1,100,110,4000\nd,1,120,,130\n"
    )
    assert trace.skipped_by_reason() == {"began before the log": 2, "never started": 1}


def test_a_start_stands_in_for_a_missing_submit_time(read):
    trace = read("submit,start,end,gpus\n,50,80,1\n100,110,120,1\n")
    assert (trace.submit_time.tolist(), trace.duration.tolist()) == ([50, 100], [30, 10])
    assert trace.logged_wait_s.tolist() == pytest.approx([float("nan"), 10], nan_ok=True)
    assert "the start stands in for it (1 job)" in trace.assumptions[0]


@pytest.mark.parametrize(
    ("heading", "waits"),
    [
        ("wait_time", (100, 500, "")),
        ("Queue Time", ("0:01:40", "8m 20s", -1)),
        ("queuing_delay_ms", (100_000, 500_000, "n/a")),
    ],
)
def test_a_wait_column_gives_logged_waits(elastic, write, heading, waits):
    log = write("log", f"submit,{heading},run_time,gpus\n" + "".join(f"0,{w},9,1\n" for w in waits))
    for path in (log, "out.csv"):
        out = ["--out", "out.csv"] if path == log else []
        assert elastic("inspect", path, "--json", *out).json["logged_wait_s"]["mean"] == 300


@pytest.mark.parametrize("cell", ["2025-03-14 10:00", "1741946400", "short"])
def test_a_column_that_holds_no_waits_is_passed_over(read, cell):
    text = f"submit,queue_time,duration,gpus\n0,{cell},9,1\n"
    assert read(text).logged_wait_s is None
    assert "waits are not used" in read(text).warnings[0]
    with pytest.raises(InputError, match="line 2, column queue_time"):
        read(text, column={"wait_time": "queue_time"})


def test_a_start_beats_a_wait_column_that_was_not_chosen(read):
    text = "submit,start,wait,duration,gpus\n0,10,99,9,1\n"
    assert read(text).logged_wait_s.tolist() == [10]
    assert read(text, column={"wait_time": "wait"}).logged_wait_s.tolist() == [99]


@pytest.mark.parametrize(
    "text",
    [
        "submit,wait,end,gpus\n1741946400,60,1741946490,1",
        "start,wait,duration,gpus\n2025-03-14 10:01,60,30,1",
        "submit_timestamp,start_timestamp,end_timestamp,gpus\n1741946400,1741946460,1741946490,1",
        "time_submit,time_start,duration,gpus\n1741946400,1741946460,30,1",
        "submit,start,duration,gpus\n1741946400,2025-03-14 10:01,30,1",
        "submit,start,duration,gpus\n2025-03-14 10:00,1741946460,30,1",
        "submit,start,end,duration,gpus\n2025-03-14 10:00,2025-03-14 10:01,late,30,1",
    ],
)
def test_a_start_or_a_wait_is_used_however_it_is_given(read, text):
    trace = read(text)
    assert trace.epoch_s + trace.submit_time[0] == 1741946400
    assert (trace.logged_wait_s.tolist(), trace.duration.tolist()) == ([60], [30])


@pytest.mark.parametrize("start", ["1741946460", "2025-03-14 10:01"])
def test_starts_on_another_clock_give_no_waits(read, start):
    trace = read(f"submit,start,duration,gpus\n5,{start},30,1")
    assert (trace.submit_time.tolist(), trace.logged_wait_s) == ([5], None)
    assert "start" in trace.warnings[0]


@pytest.mark.parametrize(
    ("day", "start", "end"),
    [("2025-03-30", "01:50", "03:10"), ("2025-03-09", "01:50", "03:10")],
)
def test_a_clock_change_is_not_blamed_on_queueing(read, day, start, end):
    trace = read(TIMED + f"{day} 01:00,{day} {start},{day} {end},1200,1\n")
    assert (trace.duration.tolist(), trace.assumptions) == ([1200], [])
    assert "--timezone" in trace.warnings[0]


@pytest.mark.parametrize(("day", "zone"), [("2025-01-15", ""), ("2025-03-30", "Z")])
def test_an_hour_off_with_no_clock_change(read, day, zone):
    stamps = ",".join(f"{day} {time}{zone}" for time in ("01:00", "01:50", "03:10"))
    trace = read(TIMED + f"{stamps},1200,1\n")
    assert (trace.duration.tolist(), trace.warnings) == ([4800], [])


@pytest.mark.parametrize(
    ("end", "duration", "right_s"), [("02:10", "", 1200), ("02:55", 3900, 3900)]
)
def test_an_end_in_the_second_of_a_repeated_hour(read, end, duration, right_s):
    row = f"2025-10-26 01:00,2025-10-26 02:50,2025-10-26 {end},{duration},1\n"
    assert read(TIMED + row, timezone="Europe/Berlin").duration.tolist() == [right_s]


def test_dates_cut_to_the_minute_do_not_overrule_a_duration(read):
    stamps = "3/14/25 10:00,3/14/25 10:01,3/14/25 10:01"
    assert read(TIMED + f"{stamps},42,1\n").duration.tolist() == [42]
    assert "have no seconds" in read(TIMED + f"{stamps},,1\n").warnings[0]


def test_a_spreadsheets_day_numbers_keep_their_date(elastic, write):
    log = write("log", "submit_time,duration,gpus\n45730.5,90,2\n")
    found = elastic("inspect", log, "--time-unit", "submit_time=d", "--json").json
    assert found["first_submit"] == "2025-03-14T12:00:00+00:00"
