"""Redirections and signals, with a real shell and real processes."""

import os
import re
import shlex
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and /dev/full")

ELASTIC = f"{shlex.quote(sys.executable)} -m elastic"
REPLAY = f"{ELASTIC} replay t.csv --policy fifo --mix t4-ncf"
WAITS_AT_A_GATE = """
import time
from pathlib import Path
from elastic.sched.policies.fifo import Fifo

class Gated(Fifo):
    def schedule(self, cluster):
        Path("reached").touch()
        while not Path("open").exists():
            time.sleep(0.02)
        super().schedule(cluster)
"""


@pytest.fixture(autouse=True)
def trace(write):
    return write("t.csv", "submit_time,duration,gpus\n0,900,1\n60,900,2\n")


def shell(line):
    return subprocess.run(["bash", "-o", "pipefail", "-c", line], capture_output=True, text=True)


def the_error(result, status):
    (message,) = [line for line in result.stderr.splitlines() if not line.startswith("warning: ")]
    assert (result.returncode, message[:7]) == (status, "error: ")
    return message


@pytest.mark.parametrize(
    "output",
    [
        "/dev/stdout >> run.log",
        "/dev/stderr 2>> run.log",
        "/dev/fd/7 7>> run.log",
        "/proc/self/fd/1 >> run.log",
        "link >> run.log",
        "descriptors/1 >> run.log",
    ],
)
def test_an_open_descriptor_is_added_to(write, output):
    log = write("run.log", "earlier\n")
    Path("link").symlink_to("/dev/stdout")
    Path("descriptors").symlink_to("/dev/fd")
    assert shell(f"{REPLAY} --jobs-out {output}").returncode == 0
    assert log.read_text().startswith("earlier\njob_id,")


def test_all_that_goes_to_standard_output_arrives_in_order():
    outputs = "--decisions-out /dev/stdout --jobs-out /dev/fd/1 --json"
    assert shell(f"(echo first; {REPLAY} {outputs}; echo bye) > run.log").returncode == 0
    text = Path("run.log").read_text()
    places = [text.index(part) for part in ("first", '"placement"', "job_id,", "avg_jct_s", "bye")]
    assert places == sorted(places)


def test_a_named_pipe_is_written_and_stays_one():
    os.mkfifo("pipe")
    assert shell(f"cat pipe & {REPLAY} --jobs-out pipe >/dev/null; wait").stdout[:7] == "job_id,"
    assert Path("pipe").is_fifo()


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        (f"{REPLAY} --jobs-out run.log >> run.log", "the file that standard output goes to"),
        (f"{REPLAY} --jobs-out /dev/stdout >> t.csv", "t.csv, which this run reads"),
        (f"{REPLAY} --jobs-out /dev/fd/5 --report run.log 5>> run.log", "another output"),
        (f"{REPLAY} --jobs-out /dev/stdin < run.log", "cannot be written"),
        (f"{ELASTIC} inspect - --out t.csv < t.csv", "standard input, which this run reads"),
    ],
)
def test_a_redirected_file_is_not_overwritten(write, trace, line, phrase):
    log, before = write("run.log", "earlier\n"), trace.read_text()
    assert phrase in the_error(shell(line), 2)
    assert (log.read_text(), trace.read_text()) == ("earlier\n", before)


def test_a_private_file_stays_private(write):
    (jobs := write("jobs.csv", "old")).chmod(0o600)
    assert shell(f"umask 022; {REPLAY} --jobs-out jobs.csv").returncode == 0
    assert (jobs.read_text()[:7], stat.S_IMODE(jobs.stat().st_mode)) == ("job_id,", 0o600)


@pytest.mark.parametrize(
    ("redirection", "cause"), [("> /dev/full", "No space left"), (">&-", "Bad file descriptor")]
)
@pytest.mark.parametrize(
    "command",
    [f"{ELASTIC} --version", f"{ELASTIC} --help", REPLAY, f"PYTHONUNBUFFERED=1 {REPLAY} --json"],
    ids=["print", "help", "table", "unbuffered"],
)
def test_a_full_or_closed_standard_output_is_one_message(command, redirection, cause):
    message = the_error(shell(f"{command} {redirection}"), 1)
    assert "standard output" in message
    assert cause in message


@pytest.mark.parametrize(
    "line",
    [
        f"{ELASTIC} generate --jobs-per-hour 5000 --hours 4 | head -1",
        f"{ELASTIC} --help | true",
        f"{REPLAY} | true",
        f"{REPLAY} --json | true",
        f"{REPLAY} --jobs-out /dev/stdout --report page.html | true",
        f"{REPLAY} 2>&1 | true",
    ],
    ids=["csv", "help", "table", "json", "output", "errors"],
)
def test_a_reader_that_leaves_early_ends_the_command_quietly(line):
    result = shell(line)
    assert result.returncode == 141
    assert not re.search("error|pipe|traceback|exception", result.stderr, re.I)
    assert not list(Path().glob(".*.tmp"))


def test_closed_streams_do_not_stop_a_command_that_prints_nothing():
    assert (
        shell(f"{ELASTIC} generate --jobs-per-hour 50 --out new.csv <&- >&- 2>&-").returncode == 0
    )
    assert "Generated" not in Path("new.csv").read_text()


def test_a_disk_that_fills_leaves_the_old_file(write):
    old = write("old.csv", "old")
    result = shell(f"ulimit -f 1; {ELASTIC} generate --jobs-per-hour 500 --out old.csv")
    assert "old.csv: cannot be written" in the_error(result, 2)
    assert (old.read_text(), list(Path().glob(".*.tmp"))) == ("old", [])


@pytest.fixture
def start(write):
    """A replay that waits, with its output half written, until the file `open` exists."""
    write("gated.py", WAITS_AT_A_GATE)
    write("d.jsonl", "old\n")
    started = []

    def run(hangup):
        line = f"exec {REPLAY} --policy gated.py:Gated --decisions-out d.jsonl"
        process = subprocess.Popen(
            ["bash", "-c", line],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGHUP, hangup),
        )
        started.append(process)
        while not Path("reached").exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)
        assert list(Path().glob(".*.tmp"))
        return process

    yield run
    for process in started:
        process.kill()
        process.wait()


@pytest.mark.parametrize("names", ["SIGHUP", "SIGTERM", "SIGTERM SIGHUP"])
def test_a_signal_leaves_the_old_file_and_no_other(start, names):
    process = start(signal.SIG_DFL)
    for name in names.split():
        process.send_signal(signal.Signals[name])
    assert (process.communicate()[1], process.returncode) == (b"", 130)
    assert (Path("d.jsonl").read_text(), list(Path().glob(".*.tmp"))) == ("old\n", [])


def test_a_hangup_stays_ignored_under_nohup(start):
    process = start(signal.SIG_IGN)
    process.send_signal(signal.SIGHUP)
    Path("open").touch()
    process.communicate()
    assert process.returncode == 0
    assert "placement" in Path("d.jsonl").read_text()
