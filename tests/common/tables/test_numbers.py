"""Decimal marks, comments and totals: what a row or a column is does not hang on its names."""

import pytest

from elastic import InputError
from elastic.profiles import read_measurements
from elastic.sizing import read_usage
from elastic.traces import LogOptions, read_trace


def table(separator, *rows):
    return "".join(separator.join(row.split()) + "\n" for row in rows)


@pytest.mark.parametrize("separator", "\t;|")
@pytest.mark.parametrize("ids", ["a b c", "4711.1 4711.2 4712.1", "1,5 1,6 1,7"])
def test_thousands_or_a_fraction_is_refused_whatever_the_ids(write, separator, ids):
    jobs = zip(ids.split(), ("0 3.600 1", "5 7.200 1", "9 900 1"), strict=True)
    log = write("log", table(separator, "job_id submit_time duration gpus", *map(" ".join, jobs)))
    with pytest.raises(InputError, match=r"line 2, column duration: '3.600' could be 3.6 or 3600"):
        read_trace(log)


@pytest.mark.parametrize("column", ["user", "model", "state", "unused"])
def test_no_text_column_settles_a_mark(write, column):
    log = write("log", table(";", f"{column} submit_time duration gpus", "3.5 0 3.600 1"))
    with pytest.raises(InputError, match=r"could be 3\.6 or 3600"):
        read_trace(log)


def test_a_category_does_not_settle_a_mark(write):
    with pytest.raises(InputError, match=r"could be 1\.2 or 1200"):
        read_usage(write("use", table(";", "category memory wall_time", "2.1 1.200 5")))


def test_a_column_goes_by_its_own_mark_first(write):
    log = write("log", table("\t", "submit_time duration gpus", "0.5 3.600 1", "1 1,5 1"))
    assert read_trace(log).duration.tolist() == [3600, 1.5]


def test_three_decimals_in_every_row_are_read_with_a_warning(write):
    trace = read_trace(write("log", table("\t", "submit_time duration gpus", "0 3.600 1")))
    assert trace.duration.tolist() == [3.6]
    assert "could be 3.6 or 3600, and is read as the first" in trace.warnings[0]


def test_a_point_is_decimal_between_commas(write):
    trace = read_trace(write("log", table(",", "submit_time duration gpus", "0 3.600 1", "1 9 1")))
    assert (trace.duration.tolist(), trace.warnings) == ([3.6, 9], [])


@pytest.mark.parametrize("separator", ",\t;|")
def test_a_point_is_decimal_where_fractions_are_usual(write, separator):
    rows = ("gpus local_batch step_time", "1 8 1.125", "1 16 2.250", "1 32 4")
    found = read_measurements(write("m.csv", table(separator, *rows)))
    assert ([p.step_time for p in found.points], found.assumptions) == ([1.125, 2.25, 4], ())
    wide = read_measurements(write("w.csv", table(separator, "batch 1 2", "8 1.250 0", "16 1 2")))
    assert [p.step_time for p in wide.points] == [0.8, 1, 0.5]
    log = write("log", table(separator, "submit duration_h gpus", "0 1.250 1", "1 2 1"))
    assert read_trace(log).duration.tolist() == [4500, 7200]


def test_throughput_may_be_in_thousands(write):
    rows = ("gpus local_batch samples_per_s", "1 8 900", "2 8 1.750")
    with pytest.raises(InputError, match=r"could be 1\.75 or 1750"):
        read_measurements(write("m.csv", table("\t", *rows)))


@pytest.mark.parametrize(
    ("text", "jobs", "warning"),
    [
        ("job_id,submit_time,duration,gpus\na,0,3600,1\n# b,0,3600,1\n", 1, "as comments"),
        ("job_id;submit_time;duration;gpus\na;0;3600;1\n ##b;0;3600;1\n", 1, "as comments"),
        ("submit_time,duration,gpus\n0,3600,1\n#0,3600,1\n", 1, "as comments"),
        ("job_id,submit_time,duration,gpus\na,0,3600,1\n#b,0,3600,1\n", 2, "put a space"),
        ('job_id,submit_time,duration,gpus\n#7,0,3600,1\n"# b",0,3600,1\n', 2, None),
        ("job_id,submit_time,duration,gpus\na,0,3600,1\n# padded,,,\n", 1, None),
    ],
)
def test_rows_that_are_commented_out(write, text, jobs, warning):
    trace = read_trace(write("log", text))
    assert len(trace) == jobs
    assert [warning in said and "line 3" in said for said in trace.warnings] == (
        [True] if warning else []
    )


@pytest.mark.parametrize("above", ["map,100,5\n", "map,100,5\nsum,50,2\n"])
def test_a_category_may_be_named_sum(elastic, write, above):
    log = write("use.csv", f"category,memory,wall_time\n{above}sum,200,5\n")
    assert (read_usage(log).category[-1], read_usage(log).warnings) == ("sum", [])
    assert elastic("size", log).status == 0


@pytest.mark.parametrize("last", ["Sum,300,12", "TOTAL,,12", "Grand Total,300,0:00:12"])
def test_a_row_that_adds_up_the_others_is_refused(write, last):
    with pytest.raises(InputError, match="looks like totals"):
        read_usage(write("use.csv", f"category,memory,wall_time\na,100,5\nb,200,7\n{last}\n"))


def test_a_total_that_does_not_add_up_gets_a_warning(write):
    usage = read_usage(write("use.csv", "category,memory,wall_time\na,1,5\nb,2,7\ntotal,9,1\n"))
    assert "If it is totals, delete it" in usage.warnings[0]


@pytest.mark.parametrize(
    ("cells", "unit"),
    [
        (("1.74099E+12", "1.74100E+12"), "ms"),
        (("1.74099E+12", "1.74100E+12"), "s"),
        (('"1,74099E+15"', '"1,741E+15"'), "us"),
        (("1.74099e+09", "1.741e+09"), "s"),
        (("1.74E+09", "1.74E+09"), "s"),
    ],
)
def test_lost_digits_are_noticed(write, cells, unit):
    rows = "".join(f"{cells[0]},{cells[0]},{end},1\n" for end in cells)
    log = write("log", f"submit_time,start_time,end_time,gpus\n{rows}")
    with pytest.raises(InputError, match=r"line 2, column submit_time: .* has lost digits"):
        read_trace(log, LogOptions(time_unit={"*": unit}))


def test_a_few_rows_with_lost_digits_get_a_warning(write):
    rows = "1740990001,5,1\n1740990002,5,1\n1.74099E+09,5,1\n"
    (warning,) = read_trace(write("log", f"submit_time,duration,gpus\n{rows}")).warnings
    assert "line 4" in warning
    assert "rounded to 10,000 s" in warning


def test_exponents_that_keep_their_digits_are_read(write):
    rows = "1.740990001E+09,3.6E+03,1\n1.740990061E+09,1.2E+02,1\n"
    trace = read_trace(write("log", f"submit_time,duration,gpus\n{rows}"))
    assert (trace.submit_time.tolist(), trace.warnings) == ([1740990001, 1740990061], [])


@pytest.mark.parametrize("error", ["#N/A", "#VALUE!", "#DIV/0!"])
def test_a_spreadsheets_error_is_no_comment(elastic, write, error):
    log = write("log", f"submit_time,duration,gpus\n{error},5,1\n0,5,1\n")
    assert elastic("inspect", log).refused("line 2", error)
