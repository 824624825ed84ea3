"""Files as people save them give the clean file's result, or a message that names the cause."""

import pytest

from elastic import InputError
from elastic.common.tables import read_table
from elastic.traces import read_trace

CLEAN = "job_id,submit_time,duration,gpus\na,0,1200.5,2\nb,60,30,1\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", "\n\n , ,,\n"),
        CLEAN + CLEAN.splitlines()[0],
        "Jobs, by submit_time\n\n# exported today\n" + CLEAN,
        "# job_id,submit_time,duration,gpus,batch\n" + CLEAN,
        "# " + CLEAN,
        "```csv\n" + CLEAN + "```\n",
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
        "Job ID,Submit Time (s),DURATION,NumGpus\na,0,1200.5,2\nb,60,30,1",
        'job_id,submit_time,duration,gpus\n"a","0","1,200.5","2.0"\nb,6e1,30,1\n',
        "job_id;submit_time;duration;gpus\na;0;1.200,5;2\nb;60;30;1\n",
        "job_id;submit_time;duration;gpus\na;0;1\u00a0200,5;2\nb;60;30;1\n",
        "gpus,duration,note,submit_time,job_id\n2,1200.5,x,0,a\n1,30,y,60,b\n",
    ],
)
def test_every_spelling_gives_the_clean_result(write, text):
    trace = read_trace(write("trace.csv", text))
    assert trace.job_id == ["a", "b"]
    assert trace.submit_time.tolist() == [0, 60]
    assert trace.duration.tolist() == [1200.5, 30]
    assert trace.gpus.tolist() == [2, 1]


def test_one_clear_number_settles_the_decimal_mark_of_the_file(write):
    trace = read_trace(write("t.csv", "submit_time;duration;gpus\n1.000.000;1.075;1\n"))
    assert trace.duration.tolist() == [1075]
    trace = read_trace(write("t.csv", "submit_time;duration;gpus\n0.5;1.075;1\n"))
    assert trace.duration.tolist() == [1.075]


def test_a_job_named_like_a_comment_is_kept(write):
    trace = read_trace(write("t.csv", CLEAN.replace("a,0", "#7,0") + "# the end\n"))
    assert trace.job_id == ["#7", "b"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("2024-03-12 23:00:00", "2024-03-13T01:00:00"),
        ("2024/03/12 23:00", "2024/03/13 01:00"),
        ("12.03.2024 23:00", "13.03.2024 01:00"),
        ("3/12/2024 23:00", "3/13/2024 01:00"),
        ("12 Mar 2024 23:00", "13 Mar 2024 01:00"),
        ("2024-03-12T23:00:00Z", "2024-03-13T03:00:00+02:00"),
    ],
)
def test_timestamps_count_from_the_first(write, first, second):
    text = f"submit_time,duration,gpus,deadline\n{second},1,1,\n{first},1,1,{second}\n"
    trace = read_trace(write("t.csv", text))
    assert trace.submit_time.tolist() == [7200, 0]
    assert trace.deadline[1] == 7200


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("01/02/2024 10:00,1,1\n03/02/2024 10:00,1,1", "line 2.*day first or month first"),
        ("2024-01-02 10:00Z,1,1\n2024-01-02 11:00,1,1", "line 3.*no time zone"),
        ("2024-01-02 10:00,1,1\nsoon,1,1", "line 3.*'soon' is not a date"),
        ('0,"1,075",1', "line 2, column duration: '1,075' could be 1.075 or 1075"),
        ("0,1,5,1", "line 2: 4 cells under a header of 3"),
        ("0,1,1\n5,1", "line 3: 2 cells"),
        ("0,1,1\nTotal,1,1", "looks like totals"),
        ("0,12 mo,1", "line 2, column duration: '12 mo' is not a number"),
        ("0,5:30,1", "hours and minutes, or minutes and seconds"),
        ("0,inf,1", "too large"),
        ("0,,1", "an empty cell leaves the job with no work"),
        ("0,-5,1", "line 2, column duration: '-5' is negative"),
        ("0,5,1.5", "column gpus: '1.5' is not a whole number"),
        ("0,5,-1", "column gpus: '-1' must be at least 0"),
        ("nan,5,1", "column submit_time"),
        ("1700000000000,5,1", "milliseconds"),
        ('0,5,"1\n1,5,1\n2,5,1', "line 2: a quote opens"),
        ("", "no rows"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(write, rows, message):
    with pytest.raises(InputError, match=f"t.csv.*{message}"):
        read_trace(write("t.csv", f"submit_time,duration,gpus\n{rows}\n"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("submit_time,gpus\n0,1\n", "no column duration or samples.*has: submit_time, gpus"),
        ("submit_time,duration (weeks),gpus\n0,1,1\n", "no column duration"),
        ("submit_time,duration,gpus,GPUs\n0,1,1,2\n", "two columns are named gpus"),
        ("submit_time,duration,gpus,max_gpus\n0,1,4,2\n", "max_gpus: '2' is below gpus"),
        ("submit_time,duration,gpus,min_batch,max_batch\n0,1,1,9,8\n", "above max_batch"),
    ],
)
def test_a_bad_header_or_range_is_named(write, text, message):
    with pytest.raises(InputError, match=message):
        read_trace(write("t.csv", text))


def test_another_encoding_is_named(tmp_path):
    (tmp_path / "t.csv").write_bytes(CLEAN.encode("utf-16"))
    with pytest.raises(InputError, match="not UTF-8"):
        read_trace("t.csv")


def test_input_past_a_limit_is_refused(write):
    with pytest.raises(InputError, match="limit of 1 rows"):
        read_table(write("t.csv", CLEAN), {"gpus": ()}, max_rows=1)
    with write("huge.csv", "").open("r+") as sparse:
        sparse.truncate(10**9)
    with pytest.raises(InputError, match="1,000 MB is over the limit"):
        read_trace("huge.csv")


@pytest.mark.parametrize("days", [(45352.41, 45353.5), (20240131, 20240201)])
def test_day_numbers_get_a_warning(write, days):
    trace = read_trace(
        write("t.csv", "submit_time,duration,gpus\n{},600,1\n{},6,1\n".format(*days))
    )
    assert "day numbers" in trace.warnings[0]
