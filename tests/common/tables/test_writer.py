"""What is written stays text in a spreadsheet, and reads back the same."""

import csv
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elastic.traces import read_trace, trace_from_columns, write_trace


def cells_of(path, separator=","):
    with Path(path).open(newline="", encoding="utf-8") as stream:
        return [cell for row in csv.reader(stream, delimiter=separator) for cell in row]


@pytest.mark.parametrize(
    ("rows", "ids", "models"),
    [
        ('"a\r=1+1",m,0,100,1\n', ["a\r=1+1"], ["m"]),
        ("-5,-m,0,1000,1\r\n=a,+x,0,1000,1\r\n", ["-5", "=a"], ["-m", "+x"]),
        ("\"# b\",'m,0,1,1\na;=1,''@m,0,1,1\n", ["# b", "a;=1"], ["'m", "'@m"]),
    ],
)
def test_out_is_text_and_has_the_same_ids(elastic, write, rows, ids, models):
    log = write("log", f"job_id,model,submit_time,duration,gpus\n{rows}")
    assert elastic("inspect", log, "--out", "out.csv").status == 0
    again = read_trace("out.csv")
    assert (again.job_id, again.model) == (ids, models)
    for separator in ",;":
        assert not [c for c in cells_of("out.csv", separator) if c.startswith(tuple("=+-@"))]


@given(st.lists(st.text("a1 '\"=+-@#,;|\t\r\n`", min_size=1, max_size=5), min_size=1, max_size=4))
def test_any_ids_come_back(ids):
    ones = [1] * len(ids)
    trace = trace_from_columns(job_id=ids, user=ids, submit_time=ones, duration=ones, gpus=ones)
    with Path("out.csv").open("w", newline="", encoding="utf-8") as stream:
        write_trace(trace, stream)
    again = read_trace("out.csv")
    assert (again.job_id, again.user) == (trace.job_id, trace.user)
    assert not [cell for cell in cells_of("out.csv") if cell.startswith(tuple("=+-@\t\r"))]
