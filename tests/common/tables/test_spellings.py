"""One table in many spellings gives one result or a refusal; and so does any damage to it."""

import csv
import io
import random
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from damage import ROUNDS

from elastic import InputError
from elastic.profiles import read_measurements
from elastic.traces import LogOptions, read_trace

MARKS = [(".", ""), (",", ""), (".", ","), (",", "."), (",", "\u00a0"), (".", "'")]
DAYS = ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%m/%d/%y", "%d/%m/%y", "%d-%b-%y", "%A, %B %d, %Y"]
CLOCKS = [" %H:%M:%S", "T%H:%M:%S.%f", " %I:%M:%S %p"]
ZONES = [  # how it is written, where the clock was, and what the user says
    ("", UTC, None),
    ("", ZoneInfo("Asia/Kolkata"), "Asia/Kolkata"),
    ("Z", UTC, "Asia/Tokyo"),
    (" %z", ZoneInfo("America/St_Johns"), None),
    (" GMT%z", timezone(timedelta(hours=1)), "Europe/Berlin"),
    (" %Z", ZoneInfo("Europe/Berlin"), "Europe/Berlin"),
]
DAMAGE = [
    *",;\t|\"'#\r\n\0 .-+:/eETZ%\u0663\u00b2\u017f\ufeff",
    *("", "nan", "inf", "1e308", "1e-320", "-1", "0", "9" * 400, "1.000", "1,000", "now", "Total"),
    *("0001-01-01 00:00+14:00", "9999-12-31 23:59 CET", "1:30", "1-00:00:00", "1.7E+12", "5 GB"),
    *("wait", "start", "end", "state", "deadline", "samples", "running", "Europe/Berlin", "8"),
]
TOLD = [
    *({}, {}, {"timezone": "Europe/Berlin"}, {"gaps": "duration"}, {"include_running": True}),
    *({"time_unit": {"*": "d"}}, {"date_format": "%Y-%m-%d %H:%M:%S"}),
    {"columns": ["id", "submit", "start", "end", "duration", "gpus"]},
]


def speller(draw):
    decimal, thousands = draw.choice(MARKS)
    return lambda value: f"{value:,}".translate({ord(","): thousands, ord("."): decimal})


def saved(draw, header, rows):
    """The table's bytes, in a layout and an encoding of some program's choosing."""
    case = draw.choice([str, str.upper, lambda name: name.replace("_", " ").title()])
    order = draw.sample(range(len(header)), len(header))
    lines = [[row[at] for at in order] for row in (list(map(case, header)), *rows)]
    for _ in range(draw.randrange(3)):
        lines.insert(draw.randrange(len(lines) + 1), draw.choice([[], [""] * len(header)]))
    title = draw.choice([[], [["Export for März, 2025"], []], [["# 1.5 GB"] + [""] * 2]])
    text = io.StringIO()
    csv.writer(
        text,
        delimiter=draw.choice(",;\t|"),
        lineterminator=draw.choice(["\n", "\r\n", "\r"]),
        quoting=draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ).writerows([*title, *lines])
    return text.getvalue().encode(draw.choice(["utf-8", "utf-8-sig"] * 5 + ["utf-16", "cp1252"]))


def job_log(draw):
    number, (zone, place, told) = speller(draw), draw.choice(ZONES)
    spelling, case = draw.choice(DAYS) + draw.choice(CLOCKS), draw.choice([str, str.upper])
    first_s, jobs, rows = draw.randrange(1_735_700_000, 1_767_000_000), [], []
    for job in range(draw.randint(1, 5)):
        submit_s, wait_s = first_s + draw.randrange(10**6), draw.randrange(9000)
        run_s, gpus = draw.choice([900, 3600, 7265, draw.randrange(1, 10**5)]), draw.choice([1, 8])
        stamps = (submit_s, submit_s + wait_s, submit_s + wait_s + run_s)
        dates = [case(datetime.fromtimestamp(at, place).strftime(spelling + zone)) for at in stamps]
        jobs.append((submit_s, wait_s, run_s, gpus))
        rows.append([draw.choice(["j{}", "4711.{}", "1,{}"]).format(job), *dates])
        rows[-1] += [number(run_s), str(gpus)]
    header = ["job_id", "submit_time", "start_time", "end_time", "duration", "gpus"]
    return saved(draw, header, rows), jobs, LogOptions(timezone=told)


def measurement_table(draw):
    number = speller(draw)
    points = [(2**n, draw.choice([8, 512]), draw.choice([0.25, 1.125, 2.5, 3])) for n in range(3)]
    rows = [list(map(number, point)) for point in points]
    return saved(draw, ["gpus", "local_batch", "step_time"], rows), points


def jobs_in(options):
    trace = read_trace("table", options)
    submit_s = trace.epoch_s + trace.submit_time
    return list(zip(submit_s, trace.logged_wait_s, trace.duration, trace.gpus, strict=True))


def points_in():
    return [(p.gpus, p.local_batch, p.step_time) for p in read_measurements("table").points]


def right_or_refused(content, right, read, *arguments):
    """Whether it was read. The only refusals are of what could mean two things, or is not UTF-8."""
    Path("table").write_bytes(content)
    try:
        found = read(*arguments)
    except InputError as error:
        found = str(error)
    if isinstance(found, str):
        assert any(why in found for why in (" could be ", "thousands mark", "not UTF-8")), content
        return False
    assert found == right, content
    return True


@pytest.mark.parametrize("seed", range(4))
def test_a_job_log_in_any_spelling(seed):
    draw = random.Random(seed)
    logs = (job_log(draw) for _ in range(60))
    assert sum(right_or_refused(text, jobs, jobs_in, told) for text, jobs, told in logs) > 20


@pytest.mark.parametrize("seed", range(2))
def test_a_measurement_table_in_any_spelling(seed):
    draw = random.Random(seed)
    assert sum(right_or_refused(*measurement_table(draw), points_in) for _ in range(100)) > 70


def damaged(draw, content):
    text = content.decode("utf-8", "ignore")
    for _ in range(draw.randint(1, 4)):
        if draw.random() < 0.5:
            at = draw.randrange(len(text) + 1)
            text = text[:at] + draw.choice(DAMAGE) + text[at + draw.choice([0, 1, 9]) :]
        else:
            mark = max(",;\t|", key=text.count)
            cells = text.split(mark)
            cells[draw.randrange(len(cells))] = draw.choice(DAMAGE)
            text = mark.join(cells)
    return text.encode()


def numbered_log(draw):
    names = ["submit", "gpus", *draw.sample(["start", "end", "wait", "duration", "deadline"], 3)]
    cells = ["", "0", "1", "60", "3600", "1741946400"]
    return saved(draw, names, [[draw.choice(cells[2:3] * 3 + cells) for _ in names] for _ in "abc"])


@pytest.mark.parametrize("seed", range(3))
def test_any_damage_gives_a_result_or_a_message(seed):
    draw, outcomes = random.Random(seed), set()
    for _ in range(2 * ROUNDS):
        kind = draw.randrange(3)
        content = numbered_log(draw) if kind == 2 else (measurement_table, job_log)[kind](draw)[0]
        Path("table").write_bytes(damaged(draw, content))
        try:
            read_trace("table", LogOptions(**draw.choice(TOLD))) if kind else points_in()
            outcomes.add("read")
        except InputError as error:
            outcomes.add(str(error)[:5])
    assert outcomes == {"read", "table"}
