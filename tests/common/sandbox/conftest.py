import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import machines
import pytest

DRIVER = """
import subprocess, sys, tempfile, time
from pathlib import Path
from elastic.common.sandbox.runner import Sandbox

confinement, allows_subprocesses, *writable = sys.argv[1:]
with tempfile.TemporaryDirectory() as folder:
    sandbox = Sandbox(
        Path(folder), map(Path, writable), allows_subprocesses=allows_subprocesses == "True"
    )
    assert sandbox.plan.confinement == confinement, sandbox.plan.confinement
    process = subprocess.Popen(sandbox.command([sys.executable, "script.py"]), process_group=0)
    while process.poll() is None and not sandbox.reason_to_stop():
        time.sleep(0.01)
    if reason := sandbox.reason_to_stop():
        print("stopped:", reason)
        subprocess.os.killpg(process.pid, 9)
    status = process.wait()
    Path("kept").mkdir(exist_ok=True)
    sandbox.keep_files(Path("kept"))
sys.exit(status)
"""


@dataclass
class Ran:
    status: int
    said: str
    changed: set[str]
    """The files and folders that are really different afterwards, new ones included."""


def snapshot():
    found = {}
    for path in Path().rglob("*"):
        if path.parts[0] not in ("kept", "cache", "home"):
            facts = path.lstat()
            content = (facts.st_mtime_ns, path.read_bytes()) if path.is_file() else None
            found[str(path)] = facts.st_mode, content
    return found


@pytest.fixture
def sandboxed(write, machine):
    """Runs a script's text in a sandbox, in a folder that has some files of value."""
    if reason := machines.lacks(machine):
        pytest.skip(reason)
    for name in ("out/last.pt", "out/config.json", "out/old/step-1.pt"):
        write(name, "precious")
    Path("latest").symlink_to("out/last.pt")
    Path("home").mkdir()
    machines.give_to_the_user(machine, ".")

    def run(text, writable=(), allows_subprocesses=False):
        write("script.py", text)
        confinement = machines.MACHINES[machine.removeprefix("user:")][1]
        arguments = confinement, allows_subprocesses, *writable
        before = snapshot()
        ended = subprocess.run(
            machines.on(machine, sys.executable, "-c", DRIVER, *arguments),
            env=os.environ | {"HOME": str(Path("home").resolve())},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
        )
        print(ended.stdout)  # shown if the test fails
        changed = {name for name, _ in before.items() ^ snapshot().items()}
        return Ran(ended.returncode, ended.stdout, changed)

    return run
