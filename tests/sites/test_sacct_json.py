"""`sacct --json`, as each release of Slurm writes it."""

import json

import pytest

from elastic.common.tables.headings import Headings
from elastic.sites.slurm import sacct_json

T0 = 1_740_960_000


def job(number, state="COMPLETED", qos=None, **time):
    return {
        "job_id": number,
        "qos": qos,
        "state": {"current": state},
        "time": {"submission": T0, "eligible": T0, "start": T0, "suspended": 0} | time,
        "tres": {"allocated": [{"type": "gres", "name": "gpu", "count": 8}]},
    }


def export(jobs, release=None):
    return {"jobs": jobs} | ({"meta": {"Slurm": {"release": release}}} if release else {})


def cells(field, jobs, release=None):
    return sacct_json.read_rows("log", export(jobs, release), Headings({field: ()})).text(field)


def waits_s(jobs, release=None):
    return [int(cell) - T0 if cell else None for cell in cells("Start", jobs, release)]


@pytest.mark.parametrize("release", ["21.08.5", "22.05.7", "23.02.1", None])
def test_a_start_that_is_the_eligible_time_is_worked_out_from_the_end(elastic, write, release):
    jobs = [job(n, end=T0 + 7200 * n, elapsed=7200) for n in (1, 2, 3)]
    log = write("log.json", json.dumps(export(jobs, release)))
    assert elastic("inspect", log, "--json").json["logged_wait_s"]["mean"] == 7200


def test_a_suspension_is_no_wait():
    assert waits_s([job(1, end=T0 + 900, elapsed=600, suspended=300)]) == [0]
    assert waits_s([job(1, end=T0 + 950, elapsed=600, suspended=300)]) == [50]


def test_a_patched_release_keeps_its_starts():
    jobs = [job(1, start=T0 + 60, end=T0 + 900, elapsed=600), job(2, "RUNNING", end=0, elapsed=5)]
    assert waits_s(jobs, "21.08.5") == [60, 0]


def test_an_old_release_and_jobs_that_have_not_ended():
    jobs = [
        job(1, "RUNNING", end=0, elapsed=1000),
        job(2, "RUNNING", end=0, elapsed=400),
        job(3, "PENDING", end=0, elapsed=0),
    ]
    assert waits_s(jobs, "21.08.5") == [0, 600, None]


@pytest.mark.parametrize(
    ("limit", "minutes"),
    [
        (90, "90"),
        ({"set": True, "infinite": False, "number": 90}, "90"),
        ({"set": False, "infinite": True, "number": 0}, ""),
        ({"set": True, "infinite": True, "number": 1}, ""),
        *((unset, "") for unset in (None, 0, -1, 2**32 - 1, 2**32 - 2)),
    ],
)
def test_time_limits(limit, minutes):
    assert cells("TimelimitRaw", [job(1, limit=limit)]) == [minutes]


def test_qos_and_suspended():
    jobs = [job(1, qos="long", suspended=30), job(2)]
    assert (cells("QOS", jobs), cells("Suspended", jobs)) == (["long", ""], ["30", "0"])
