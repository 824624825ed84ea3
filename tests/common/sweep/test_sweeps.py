"""Real processes: other cores, an interrupted sweep, and a Dask cluster that loses a worker."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from elastic.common.sweep.backends import run_on_cores
from elastic.common.sweep.payload import pack
from elastic.traces import generate, write_trace

# Each run leaves a mark, and the fifth waits while there is a gate: a sure place to break in.
POLICY = """
import os, time, uuid
from pathlib import Path
from elastic.sched.policies.greedy import Greedy

class Gated(Greedy):
    def __init__(self):
        super().__init__()
        folder = Path({folder!r})
        (folder / "runs" / uuid.uuid4().hex).touch()
        if len(os.listdir(folder / "runs")) >= 5 and (folder / "gate").exists():
            (folder / "held" / str(os.getpid())).touch()
            while (folder / "gate").exists():
                time.sleep(0.02)

class Baseline(Gated):
    pass
"""
COMPARE = ["compare", "log.csv", "--gpus", "16", "--seeds", "2", "--json"]
COMPARE += ["--baseline", "gated.py:Baseline", "--policies", "gated.py:Gated"]


@pytest.fixture
def expected(elastic, write, monkeypatch):
    """The result from one process, and how many runs it takes."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    write("gated.py", POLICY.format(folder=str(Path.cwd())))
    with Path("log.csv").open("w") as stream:
        write_trace(generate(gpus=12, hours=0.3), stream)
    for folder in ("runs", "held"):
        Path(folder).mkdir()
    result = elastic(*COMPARE, "--workers", 1).json
    return result, forget_runs()


def forget_runs():
    return len([mark.unlink() for mark in Path("runs").iterdir()])


def kept_runs():
    return list(Path().rglob("*.run.json"))


@contextmanager
def process(*arguments, **options):
    command = [sys.executable, "-m", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as running:
        try:
            yield running
        finally:
            with suppress(ProcessLookupError):
                os.killpg(running.pid, signal.SIGKILL)


def wait_for(condition):
    deadline_s = time.monotonic() + 90
    while not (found := condition()):
        assert time.monotonic() < deadline_s
        time.sleep(0.05)
    return found


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def held_pids(count):
    wait_for(lambda: len(list(Path("held").iterdir())) >= count)
    return [int(mark.name) for mark in Path("held").iterdir()]


@pytest.mark.slow
def test_stopping_between_two_results_is_quiet(recwarn):
    payload = pack(lambda _, pause_s: time.sleep(pause_s), None, [])
    finished = run_on_cores(payload, 2, [0, 60, 60])
    assert next(finished) == (0, None)
    finished.close()
    assert [str(one.message) for one in recwarn if one.category is UserWarning] == []


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=lambda stop: stop.name)
def test_an_interrupted_sweep_on_two_cores_resumes(elastic, expected, stop):
    Path("gate").touch()
    with process("elastic", *COMPARE, "--workers", "2") as sweep:
        workers = [psutil.Process(pid) for pid in held_pids(2)]
        wait_for(lambda: len(kept_runs()) >= 3)
        # A terminal interrupts the whole group, and a kill may reach the parent alone.
        (os.killpg if stop == signal.SIGINT else os.kill)(sweep.pid, stop)
        errors = sweep.communicate(timeout=30)[1]
        wait_for(lambda: not any(map(is_alive, workers)))
    if stop == signal.SIGINT:
        assert (sweep.returncode, errors.count("\n")) == (130, 1), errors
        assert "are kept" in errors
    Path("gate").unlink()
    finished = len(kept_runs())
    forget_runs()

    resumed = elastic(*COMPARE, "--workers", 1)
    assert (resumed.json, forget_runs() + finished) == expected
    assert "Resuming" in resumed.err
    assert kept_runs() == []


def test_kept_runs_serve_only_the_same_log_and_code(elastic, expected):
    def runs_made():
        assert elastic(*COMPARE, "--workers", 1, "--journal", "kept", "--no-search").status == 0
        return forget_runs()

    count = runs_made()
    assert runs_made() == 0
    for run in kept_runs():
        run.write_text("{")
    assert runs_made() == count
    for name, more in (("gated.py", "# changed"), ("log.csv", Path("log.csv").read_text())):
        Path(name).write_text(Path(name).read_text() + more)
        assert runs_made() == count


def test_what_a_policy_prints_stays_out_of_the_json(elastic, expected):
    talks = "    def __init__(self):\n        print('working')\n        super().__init__()\n"
    Path("talks.py").write_text(Path("gated.py").read_text() + talks + "print('loaded')\n")
    options = "--workers", 1, "--no-search", "--policies", "talks.py:Baseline"
    found = elastic(*COMPARE, *options)
    assert found.json
    assert {"loaded", "working"} <= set(found.err.split())


def test_a_journal_that_cannot_be_written_stops_nothing(elastic, expected):
    found = elastic(*COMPARE, "--workers", 1, "--journal", "log.csv/kept")
    assert found.json == expected[0]
    assert "could not be resumed" in found.err


@pytest.mark.slow
def test_dask_gives_the_same_results_though_a_worker_is_lost(expected, tmp_path_factory):
    # The cluster runs in another folder, so that it can read neither the log nor the policy.
    elsewhere = tmp_path_factory.mktemp("cluster")
    quiet = {"cwd": elsewhere, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    loopback += ["--scheduler-file", "scheduler.json"]
    with ExitStack() as cluster:
        scheduler = cluster.enter_context(
            process("dask", "scheduler", "--port", "0", *loopback, **quiet)
        )
        for _ in range(2):
            cluster.enter_context(
                process("dask", "worker", "--no-nanny", "--nthreads", "1", *loopback, **quiet)
            )
        file = elsewhere / "scheduler.json"
        address = json.loads(wait_for(lambda: file.exists() and file.read_text()))["address"]

        Path("gate").touch()
        with process("elastic", *COMPARE, "--dask", address) as sweep:
            os.kill(held_pids(2)[0], signal.SIGKILL)
            Path("gate").unlink()
            output, errors = sweep.communicate(timeout=90)
        assert json.loads(output) == expected[0], errors
        assert forget_runs() > expected[1]

        Path("faulty.py").write_text(POLICY.format(folder="/no/such/folder"))
        with process(
            "elastic", *COMPARE, "--policies", "faulty.py:Gated", "--dask", address
        ) as sweep:
            errors = sweep.communicate(timeout=90)[1]
        assert errors.splitlines()[-1].startswith("FileNotFoundError"), errors
        for run in kept_runs():
            run.unlink()
        forget_runs()  # or those made before the fault would close the gate early

        Path("gate").touch()
        with process("elastic", *COMPARE, "--dask", address) as sweep:
            wait_for(lambda: len(kept_runs()) >= 3)
            scheduler.kill()
            errors = sweep.communicate(timeout=90)[1]
        assert sweep.returncode == 1
        assert errors.startswith(f"error: The Dask scheduler at {address} was lost"), errors
