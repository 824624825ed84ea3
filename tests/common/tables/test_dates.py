"""Dates as spreadsheets and programs spell them, and their zones."""

from datetime import UTC, datetime

import pytest

from elastic import InputError
from elastic.traces import LogOptions, read_trace

BERLIN = "Europe/Berlin"


@pytest.fixture
def in_utc(write):
    def read(*dates, **options):
        rows = "".join(f'"{date}",60,1\n' for date in dates)
        trace = read_trace(write("log", f"submit,duration,gpus\n{rows}"), LogOptions(**options))
        moments = (datetime.fromtimestamp(trace.epoch_s + at, UTC) for at in trace.submit_time)
        return [f"{moment:%Y-%m-%d %H:%M}" for moment in moments]

    return read


@pytest.mark.parametrize(
    "date",
    [
        *(
            "3/14/25 13:00",
            "14/03/25 13:00",
            "14.03.25 13:00",
            "14-03-25 13:00",
            "14.3.2025, 13:00",
        ),
        *("14-Mar-25 13:00", "14-MAR-2025 13:00:00", "14MAR2025:13:00:00", "14/Mar/2025:13:00:00"),
        *(
            "3/14/25 1:00 PM",
            "3/14/2025 1:00:00\u202fpm",
            "2025-03-14 01:00 p.m.",
            "1:00PM 3/14/25",
        ),
        *("Friday, March 14th, 2025 at 1:00 PM", "Fri Mar 14 13:00:00 2025", "Mar 14, 25 13:00"),
        *("20250314T130000", "2025-03-14T13", "2025/3/14 13:00", "2025-03-14 13:00:00,250"),
        *("2025-03-14-13:00:00", " 2025-03-14 13:00:00 ", "20250314 13:00:00", "3/14/25 1 PM"),
    ],
)
def test_usual_spellings(in_utc, date):
    assert in_utc(date) == ["2025-03-14 13:00"]


def test_noon_midnight_and_days_with_no_time(in_utc):
    found = in_utc("3/14/25 12:00 AM", "3/14/25 12:30 PM", "3/15/25", "14-Mar-25")
    assert found == ["2025-03-14 00:00", "2025-03-14 12:30", "2025-03-15 00:00", "2025-03-14 00:00"]


@pytest.mark.parametrize("timezone", [None, BERLIN, "Asia/Tokyo"])
@pytest.mark.parametrize(
    "date",
    [
        *("Fri Mar 14 2025 10:00:00 GMT+0100", "Fri, 14 Mar 2025 09:00:00 GMT"),
        "Fri Mar 14 2025 10:00:00 GMT+0100 (Central European Standard Time)",
        *("2025-03-14 10:00:00 +0100 CET", "2025-03-14 10:00 UTC+1", "2025-03-14T14:30+05:30"),
        *("3/14/25 4:00 AM -05:00", "Fri Mar 14 09:00:00 UTC 2025", "2025-03-14t09:00:00.0z"),
        *("2025-03-14 10:00:00 Europe/Berlin", "2025-03-14T10:00+01:00[Europe/Berlin]"),
        *("20250314T100000+0100", "2025-03-14 05:30-0330", "2025-03-14 10:00:00+01"),
    ],
)
def test_a_stated_offset_is_used_once(in_utc, date, timezone):
    assert in_utc(date, timezone=timezone) == ["2025-03-14 09:00"]


@pytest.mark.parametrize(
    ("date", "spelling"),
    [
        ("14.03.2025 10:00 +0100", "%d.%m.%Y %H:%M %z"),
        ("14.03.2025 10:00 +0100", "%d.%m.%Y %H:%M"),
        ("14.03.2025 09:00Z", "%d.%m.%Y %H:%MZ"),
        ("14.03.2025 10:00 CET", "%d.%m.%Y %H:%M"),
        ("14.03.2025 10:00 CET", "%d.%m.%Y %H:%M %Z"),
        ("2025_03_14_10_00", "%Y_%m_%d_%H_%M"),
    ],
)
def test_zones_under_a_given_format(in_utc, date, spelling):
    assert in_utc(date, date_format=spelling, timezone=BERLIN) == ["2025-03-14 09:00"]


@pytest.mark.parametrize(("summer", "winter"), [("CEST", "CET"), ("MESZ", "MEZ")])
def test_a_zones_name_tells_the_repeated_hours_apart(elastic, write, summer, winter):
    row = (
        f"2025-10-26 01:00:00 {summer},2025-10-26 02:10:00 {summer},2025-10-26 02:40:00 {winter},1"
    )
    log = write("log", f"submit_time,start_time,end_time,gpus\n{row}\n")
    assert elastic("inspect", log, "--timezone", BERLIN, "--json").json["gpu_hours"] == 1.5
    assert elastic("inspect", log).refused("line 2", "--timezone")
    assert elastic("inspect", log, "--timezone", "America/Chicago").refused("CST, CDT")


def test_a_place_whose_zone_has_no_short_name(in_utc):
    assert in_utc("2025-03-14 17:00 SGT", timezone="Asia/Singapore") == ["2025-03-14 09:00"]


@pytest.mark.parametrize(
    ("dates", "first", "rival"),
    [
        (("1/2/25 1:00 PM", "2/2/25 1:00 PM"), "%d/%m/%y %I:%M %p", "%m/%d/%y %I:%M %p"),
        (("01.02.2025 13:00 +0000",), "%d.%m.%Y %H:%M", "%m.%d.%Y %H:%M"),
        (("25-03-14 13:00", "25-03-15 13:00"), "%d-%m-%y %H:%M", "%y-%m-%d %H:%M"),
    ],
)
def test_an_order_in_doubt_names_formats_that_work(in_utc, dates, first, rival):
    with pytest.raises(InputError, match=f"--date-format '{first}' or --date-format '{rival}'"):
        in_utc(*dates)
    assert in_utc(*dates, date_format=first) != in_utc(*dates, date_format=rival)


@pytest.mark.parametrize(
    "date",
    [
        *("now", "13:00", "41:01.0", "14-Mar", "Mar 14 13:00:00", "########", "2025-02-30 10:00"),
        *("2025-03-14 25:00", "2025-03-14 10:00 XYZ", "2025-03-14 10:00 +25", "2025/3/14 午後1:00"),
        *("14/3/2025 10:00", "2025-03-14 10:61", "2025-03-14 10:00:00:00"),
    ],
)
def test_what_is_not_a_whole_date_is_refused(in_utc, date):
    with pytest.raises(InputError, match=r"line 4.*is not a date"):
        in_utc("3/14/2025 10:00", "3/15/2025 10:00", date)
