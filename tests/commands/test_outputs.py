"""No output takes the place of a file that the run needs, or changes who may read one."""

import os
import shutil
import stat
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from elastic import InputError
from elastic.common.files import atomic_writer
from elastic.fit import fit_files

EXAMPLES = Path(__file__).parents[2] / "examples"
TIMINGS = "gpus,local_batch,step_time\n1,16,0.1\n1,64,0.34\n4,16,0.14\n4,64,0.36\n"
TRACE = "submit_time,duration,gpus\n0,900,1\n60,900,2\n"
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")


@pytest.fixture
def folder(elastic, write, monkeypatch):
    """Inputs of every kind. A command that starts its work fails the test."""
    write("t.csv", TRACE)
    write("truth/mine.csv", TIMINGS)
    write("mine.noise.csv", "progress,batch,noise_scale\n1,16,100\n")
    write("tuning.json", '{"format_version": 1, "parameters": {}}')
    write("ppo.json", "{}")
    write("benchmarks/a/1.tsv", "s\tmax_rss\n10\t100\n")
    write("own_limits.py", "LIMIT = 1\n")
    write("own_policy.py", "import own_limits\n" + (EXAMPLES / "smallest_first.py").read_text())
    shutil.copy(EXAMPLES / "backlog_agent.py", "own_agent.py")
    shutil.copy(EXAMPLES / "workload.toml", "spec.toml")
    assert elastic("fit", write("mine.csv", TIMINGS)).status == 0
    for work in (
        "sched.sim.engine.Engine.run",
        "common.sweep.runner.Sweep.run",
        "fit.fitting.fit",
        "sizing.size",
    ):
        monkeypatch.setattr(f"elastic.{work}", lambda *_, **__: pytest.fail("the work began"))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("elastic.common.plugins._folders", set())
    yield
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def by_a_linked_folder(file):
    Path("here").symlink_to(".")
    return f"here/{file}"


def by_a_link(file):
    Path("link").symlink_to(file)
    return "link"


def by_a_hard_link(file):
    Path("twin").hardlink_to(file)
    return "twin"


@pytest.mark.parametrize("spelled", [str, by_a_link, by_a_hard_link, by_a_linked_folder])
@pytest.mark.parametrize(
    ("command", "file"),
    [
        ("replay t.csv --jobs-out", "t.csv"),
        ("replay t.csv --jobs-out", "profiles/mine.json"),
        ("replay t.csv --truth truth --decisions-out", "truth/mine.csv"),
        ("replay t.csv --policy own_policy.py:SmallestFirst --report", "own_policy.py"),
        ("replay t.csv --policy own_policy:SmallestFirst --jobs-out", "own_policy.py"),
        ("replay t.csv --policy own_policy.py:SmallestFirst --jobs-out", "own_limits.py"),
        ("compare t.csv --mix own --report", "profiles/mine.json"),
        ("compare t.csv --baseline own_policy.py:SmallestFirst --report", "own_policy.py"),
        ("compare t.csv --policies fifo,own_policy:SmallestFirst --report", "own_policy.py"),
        ("inspect t.csv --out", "t.csv"),
        ("advise MINE --samples 1e6 --report", "profiles/mine.json"),
        ("fit mine.csv --report", "mine.noise.csv"),
        ("fit mine.csv --report", "profiles/mine.json"),
        ("generate --spec spec.toml --spec-out", "spec.toml"),
        ("generate --like t.csv --out", "t.csv"),
        ("size benchmarks --report", "benchmarks/a/1.tsv"),
        ("bench --agents own_agent.py:HalfOfDemand --report", "own_agent.py"),
        ("bench --agents ppo:ppo.json --report", "ppo.json"),
        ("bench --tuning tuning.json --classes etl --report", "tuning.json"),
        ("bench --spec spec.toml tune --out", "spec.toml"),
        ("bench --log t.csv train --out", "t.csv"),
    ],
)
def test_an_input_is_never_overwritten_and_no_work_begins(elastic, folder, command, file, spelled):
    output, before = spelled(file), contents()
    assert elastic(*command.split(), output).refused(output, "would overwrite", Path(file).name)
    assert contents() == before


def test_two_outputs_cannot_share_a_file_that_is_yet_to_be_made(elastic, folder):
    outputs = "--jobs-out", "new.csv", "--decisions-out", by_a_link("new.csv")
    assert elastic("replay", "t.csv", *outputs).refused("--decisions-out link", "--jobs-out")
    report = "--report", "profiles/other.json"
    assert elastic("fit", "mine.csv", "--name", "other", *report).refused("would overwrite")


def test_fitting_from_python_keeps_the_measurements_too(write):
    table = write("profiles/mine.json", TIMINGS)
    Path("mine.csv").symlink_to(table)
    with pytest.raises(InputError, match=r"would overwrite mine\.csv"):
        fit_files(["mine.csv"])
    assert table.read_text() == TIMINGS


def test_code_that_a_policy_imports_as_it_runs_is_kept(elastic, write, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    late = write("imported_late.py", "LIMIT = 1\n")
    policy = (EXAMPLES / "smallest_first.py").read_text() + "        import imported_late\n"
    options = "--policy", f"{write('p.py', policy)}:SmallestFirst", "--jobs-out", late
    assert elastic("replay", write("t.csv", TRACE), *options).refused("would overwrite")
    assert late.read_text() == "LIMIT = 1\n"


def test_an_earlier_runs_outputs_and_devices_may_be_written_again(elastic, write):
    assert elastic("fit", write("truth/mine.csv", TIMINGS)).status == 0
    outputs = "--jobs-out", "truth/jobs.csv", "--decisions-out", os.devnull, "--report", os.devnull
    for _ in range(2):
        assert elastic("replay", write("t.csv", TRACE), "--truth", "truth", *outputs).status == 0
    assert Path("truth/jobs.csv").read_text().startswith("job_id,")


@pytest.mark.parametrize(
    ("path", "phrase"),
    [
        ("loop", "link"),
        ("t.csv/jobs.csv", "Not a directory"),
        ("x" * 300, "too long"),
        ("/dev/fd/987", "cannot be written"),
        ("truth", "is a folder"),
    ],
)
def test_a_path_that_would_fail_is_refused_before_the_work(elastic, folder, path, phrase):
    Path("loop").symlink_to("loop")
    assert elastic("replay", "t.csv", "--jobs-out", path).refused("--jobs-out", phrase)


def mode_of(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.mark.parametrize("mode", [0o600, 0o666, 0o755, 0o444], ids=oct)
def test_a_rewritten_file_keeps_its_mode_even_as_a_draft(write, mode):
    old = write("kept/old.txt", "old")
    old.chmod(mode)
    os.utime(old, (0, 0))
    with atomic_writer(Path(by_a_link(old))) as stream:
        assert [mode_of(path) for path in Path("kept").iterdir()] == [mode, mode]
        stream.write("new")
    assert (old.read_text(), mode_of(old), Path("link").is_symlink()) == ("new", mode, True)
    assert old.stat().st_mtime > 0


def test_a_new_file_has_the_usual_mode(write):
    with atomic_writer(Path("new.txt")):
        pass
    assert mode_of("new.txt") == mode_of(write("usual.txt", ""))


@as_root
def test_a_rewritten_file_keeps_its_owner(write):
    os.chown(old := write("old.txt", "old"), 1234, 5678)
    with atomic_writer(old):
        pass
    assert (old.stat().st_uid, old.stat().st_gid) == (1234, 5678)


@as_root
def test_a_group_that_cannot_be_kept_gains_nothing(write, monkeypatch):
    os.chown(old := write("old.txt", "old"), -1, 5678)
    old.chmod(0o664)
    monkeypatch.setattr(os, "chown", Mock(side_effect=PermissionError))
    with atomic_writer(old):
        pass
    assert mode_of(old) == 0o644
