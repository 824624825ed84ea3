"""What the scheduler learns of live jobs, and the names under which a run is stored."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

from elastic.live.jobs_file import JobSpec
from elastic.live.mailbox import Status
from elastic.live.records import Attempt, JobRecord, RunInfo
from elastic.live.scheduler import LiveScheduler
from elastic.live.store import StateStore
from elastic.sched import PolicyChoice

SPEC = JobSpec(name="t", command=["train.py"], elastic=True, max_gpus=1)
LAUNCH = {"gpus": 1, "nodes": 1, "batch": 32, "reason": "", "decided_s": 0, "launched_s": 0}


def test_jobs_with_no_profile_do_not_learn_from_each_other():
    machine = {"gpus": 2, "gpus_per_node": 2, "device": "cpu", "is_slurm": False}
    info = RunInfo(began_s=0, profiles="profiles", policy="fifo", **machine)
    records = {key: JobRecord(key=key, spec=SPEC) for key in (1, 2)}
    scheduler = LiveScheduler(info, PolicyChoice.of("fifo").make(), "model", records)
    scheduler.now_s = 0.0
    for record in records.values():
        scheduler.submit(record)
    jobs = scheduler.run_rounds()
    before = [job.scaling.goodput(1, 1, 32) for job in jobs]

    status = Status("training", 0, 0, batch=32, local_batch=32, passes=1, samples=64, step_s=10)
    records[1].attempts.append(Attempt(**LAUNCH, started_s=0, status=status))
    scheduler.note_progress(records[1])
    assert jobs[0].scaling.goodput(1, 1, 32) < before[0] / 2
    assert jobs[1].scaling.goodput(1, 1, 32) == before[1]


def test_a_record_is_stored_under_the_keys_of_version_2():
    attempt = Attempt(**LAUNCH, mailbox_id="box", save_requested_s=3)
    edited = {"generation": 2, "first_attempt": 1, "pending_edit": SPEC}
    record = JobRecord(key=1, spec=SPEC, attempts=[attempt], **edited)
    with StateStore(Path(), is_controller=True) as store:
        store.save(record)
        assert store.records() == [record]
    with closing(sqlite3.connect("state.sqlite")) as db:
        stored = json.loads(db.execute("SELECT body FROM jobs").fetchone()[0])
    assert stored.keys() == {"key", "spec", "runs", "edition", "first_run", "edit"}
    assert stored["runs"] == [LAUNCH | {"mark": "box", "asked_s": 3}]
