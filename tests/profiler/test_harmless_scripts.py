"""Profiling a script harms no file, on each kind of machine. `tests/sandbox` has more ways."""

import json
import subprocess
import sys
from pathlib import Path

import machines
import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
import os, shutil, subprocess, torch
from torch import distributed as dist, save
from torch.utils.data import DataLoader

def main():
    dist.init_process_group("gloo")
    is_first = dist.get_rank() == 0
    if is_first:
        shutil.rmtree("out/old")
        {at_the_start}
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    loader = DataLoader(torch.randn(80, 8), 4, num_workers=1, persistent_workers=True)
    while True:
        for x in loader:
            model(x).sum().backward()
            optimizer.step()
        if is_first:
            {each_epoch}
        dist.barrier()

main()
"""
SAVES = (
    "os.remove('out/last.pt'); save([7], 'out/last.pt'); print('got', torch.load('out/last.pt'))"
)
COPIES = "subprocess.run(['/bin/cp', 'train.py', 'out/last.pt'], check=True)"


@pytest.fixture
def profile_on(write):
    files = [write(name, "precious") for name in ("out/last.pt", "out/old/step-1.pt")]

    def run(machine, *options, at_the_start="pass", each_epoch="pass"):
        if reason := machines.lacks(machine):
            pytest.skip(reason)
        write("train.py", SCRIPT.format(at_the_start=at_the_start, each_epoch=each_epoch))
        machines.give_to_the_user(machine, Path.cwd())
        command = "-m", "elastic", "profile", "--name", "t", "--device", "cpu", "--json"
        options = options if "--gpus" in options else ("--gpus", 1, *options)
        line = machines.on(machine, sys.executable, *command, *options, "--", "train.py")
        return subprocess.run(line, capture_output=True, text=True)

    run.is_unharmed = lambda: [file.read_text() for file in files] == ["precious"] * 2
    return run


def the_point(ended):
    assert ended.returncode == 0, ended.stderr
    (point,) = json.loads(ended.stdout)["points"]
    return point


def printed():
    (log,) = Path("profiles/t.logs").glob("*/rank-0.log")
    return log.read_text()


@pytest.mark.parametrize("machine", ["user:namespaces", "user:landlock", "neither"])
def test_a_script_that_saves_is_measured_and_its_output_is_kept(profile_on, machine):
    ended = profile_on(machine, "--gpus", 2, each_epoch=SAVES)
    assert not any("cut the timing short" in said for said in the_point(ended)["warnings"])
    assert json.loads(ended.stdout)["restarts"]
    assert profile_on.is_unharmed()
    assert ("got [7]" in printed(), "is in profiles/t.logs" in ended.stderr) == (True, True)
    assert list(Path("profiles/t.logs").glob("*/files/out/last.pt"))
    assert not list(Path("profiles").glob(".elastic-*"))


def test_under_an_overlay_another_program_writes_too(profile_on):
    reads = "; print('got', open('out/last.pt').read(10).strip())"
    the_point(profile_on("namespaces", at_the_start=COPIES + reads))
    assert ("got import os" in printed(), profile_on.is_unharmed()) == (True, True)


@pytest.mark.parametrize(
    ("machine", "line", "phrases"),
    [
        ("landlock", COPIES, ["was refused a write (/bin/cp: ", "--allow-writes"]),
        ("neither", COPIES, ["was about to run `cp`", "--allow-subprocesses"]),
        ("namespaces", "torch.save([7], 's3://bucket/last.pt')", ["perhaps to remote storage"]),
    ],
)
def test_a_script_that_cannot_go_on_is_measured_up_to_there(profile_on, machine, line, phrases):
    said = " ".join(the_point(profile_on(machine, "--gpus", 2, each_epoch=line))["warnings"])
    assert all(phrase in said for phrase in [*phrases, "after 20 steps"])
    assert profile_on.is_unharmed()


@pytest.mark.parametrize(
    ("machine", "line", "option"),
    [
        ("landlock", COPIES, "--allow-writes out"),
        ("neither", COPIES, "--allow-subprocesses"),
        ("neither", f"os.fork() and os.wait() or [{COPIES}, os._exit(0)]", "--allow-subprocesses"),
    ],
)
def test_one_that_is_stopped_at_its_start_is_told_the_option(profile_on, machine, line, option):
    refused = profile_on(machine, at_the_start=line)
    assert (refused.returncode, profile_on.is_unharmed()) == (2, True)
    assert option.split()[0] in refused.stderr.splitlines()[-1]
    the_point(profile_on(machine, *option.split(), at_the_start=line))
    assert Path("out/last.pt").read_text() == Path("train.py").read_text()


def test_compiled_kernels_are_cached_from_one_run_to_the_next(profile_on, monkeypatch):
    """Under Landlock, which would refuse the compiler's writes if they were not allowed."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(Path("kernels").resolve()))
    compiles = (
        "torch.compile(lambda x: x.sin() + 1)(torch.ones(4)); "
        "print('hits', torch._dynamo.utils.counters['inductor']['fxgraph_cache_hit'])"
    )
    for _ in "12":
        the_point(profile_on("landlock", "--overwrite", at_the_start=compiles))
    logs = sorted(Path("profiles/t.logs").glob("*/rank-0.log"))
    assert ["hits 0" in logs[0].read_text(), "hits 1" in logs[1].read_text()] == [True, True]
