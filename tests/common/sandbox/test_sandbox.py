"""However a script writes, and whatever the kernel offers, no file that was there is harmed."""

import os
import socket
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import machines
import pytest

WITH_OVERLAY = ["namespaces", "user:namespaces", "user:namespaces-only"]
WITH_LANDLOCK = ["landlock", "user:landlock"]
EVERY = [*WITH_OVERLAY, *WITH_LANDLOCK, "neither"]


def on(names):
    return pytest.mark.parametrize("machine", names)


FROM_PYTHON = """
import io, mmap, multiprocessing, os, shutil, sqlite3, subprocess, sys, tarfile, tempfile
from os import remove
from pathlib import Path

def child():
    assert last.read_text() == "from the parent"
    last.write_text("from a child")

last = Path("out/last.pt")
if __name__ == "__main__":
    with open(last, "a") as file:
        assert file.name == "out/last.pt"
        file.write("!")
    assert Path("latest").read_text() == "precious!"
    with open("out/config.json", "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[:3] = b"atr"
    assert Path("out/config.json").read_text() == "atrcious"
    with io.FileIO("latest", "w") as file:
        file.write(b"through a link")
    assert last.read_text() == "through a link"
    assert isinstance(open(last, "rb", buffering=0), io.FileIO)

    os.rename("out/old", "out/older")
    assert sorted(os.listdir("out")) == ["config.json", "last.pt", "older"]
    os.link("out/older/step-1.pt", "second-name")
    os.truncate("second-name", 3)
    assert Path("out/older/step-1.pt").read_text() == "pre"
    with tempfile.NamedTemporaryFile("w", delete=False) as draft:
        draft.write("atomic")
    os.replace(draft.name, last)
    assert last.read_text() == "atomic"
    remove("out/config.json")
    with sqlite3.connect("out/runs.db") as database:
        database.execute("create table runs (loss)")
    with tarfile.open("backup.tar", "w") as archive:
        archive.add("out")
    shutil.rmtree("out")
    assert not Path("out").exists()
    with tarfile.open("backup.tar") as archive:
        archive.extractall()
    assert sorted(map(str, Path("out").rglob("*.*"))) == [
        "out/last.pt", "out/older/step-1.pt", "out/runs.db"
    ]

    for method in ("fork", "spawn"):
        last.write_text("from the parent")
        process = multiprocessing.get_context(method).Process(target=child)
        process.start()
        process.join()
        assert last.read_text() == "from a child"
    subprocess.run([sys.executable, "-c", "open('out/last.pt', 'w').write('done')"], check=True)

    here = os.getcwd()
    os.makedirs("outputs/today")
    os.chdir("outputs/today")
    Path("made_here.py").write_text("answer = 42")
    assert (os.getcwd(), Path("../../script.py").exists()) == (f"{here}/outputs/today", True)
    sys.path.append(os.getcwd())
    import made_here
    print(made_here.answer)
"""


@on(EVERY)
def test_python_reads_back_what_it_wrote_and_that_is_kept_apart(sandboxed):
    ran = sandboxed(FROM_PYTHON)
    assert (ran.said, ran.status, ran.changed) == ("42\n", 0, set())
    assert Path("kept/files/out/last.pt").read_text() == "done"


COMMANDS = [
    "echo new > out/last.pt",
    "sed -i s/precious/new/ out/config.json",
    "/bin/mv out/old/step-1.pt out/old/step-2.pt",
    "rm --recursive out/old",
    "truncate -s 1 latest",
]
FROM_OUTSIDE = f"""
import ctypes, os, subprocess
print(*(subprocess.run(line, shell=True, capture_output=True).returncode for line in {COMMANDS}))
print(open("out/last.pt").read(), open("out/config.json").read(), os.path.exists("out/old"))
libc = ctypes.CDLL(None)
print(libc.truncate(b"out/config.json", 0), libc.unlink(b"out/config.json"))
"""


@on(WITH_OVERLAY)
def test_an_overlay_takes_the_writes_of_other_programs_and_native_code(sandboxed):
    ran = sandboxed(FROM_OUTSIDE)
    assert (ran.said, ran.changed) == ("0 0 0 0 0\nn new False\n0 0\n", set())


@on(WITH_LANDLOCK)
def test_landlock_refuses_them(sandboxed):
    ran = sandboxed(FROM_OUTSIDE)
    statuses, *rest = ran.said.splitlines()
    assert ("0" in statuses.split(), rest) == (False, ["precious precious True", "-1 -1"])
    assert ran.changed == set()


@on(["namespaces", *WITH_LANDLOCK])
def test_the_usual_file_commands_work(sandboxed):
    ran = sandboxed(
        "import glob, os, subprocess\n"
        "os.system('mkdir -p out/a/b && cp -r out/old out/a/b && touch out/a/new')\n"
        "open('out/last.pt', 'w').write('mine')\n"
        "subprocess.run(['mv', 'out/last.pt', 'out/a/'], check=True)\n"
        "subprocess.run(['rm', '-rf', 'out/old', 'out/absent'], check=True)\n"
        "print(*sorted(glob.glob('out/**/*', recursive=True)), open('out/a/last.pt').read())"
    )
    made = "a a/b a/b/old a/b/old/step-1.pt a/last.pt a/new config.json"
    assert (ran.said.replace("out/", ""), ran.changed) == (f"{made} mine\n", set())


DATABASES = """
import sqlite3

def count(name):
    return sqlite3.connect(name, uri=True).execute("select count(*) from runs").fetchone()[0]

print(count("file:out/runs.db?mode=ro"))
with sqlite3.connect("file:out/runs.db?mode=rwc", uri=True) as database:
    database.execute("insert into runs values (2)")
print(count("file:out/runs.db?mode=ro"), count("out/runs.db"))
try:
    sqlite3.connect(":memory:").executescript("attach 'out/runs.db' as a; delete from a.runs")
except sqlite3.DatabaseError:
    pass
"""


@on(["namespaces", "landlock", "neither"])
def test_a_database_is_safe_by_any_of_its_names(sandboxed):
    with closing(sqlite3.connect("out/runs.db")) as database:
        database.executescript("pragma journal_mode = wal; create table runs as select 1")
    ran = sandboxed(DATABASES)
    assert (ran.said, ran.changed) == ("1\n2 2\n", set())


@on(["neither"])
@pytest.mark.parametrize(
    ("line", "program"),
    [
        ("subprocess.run(['rm', 'out/last.pt'])", "rm"),
        ("os.system('echo > out/last.pt')", "sh"),
        ("os.popen('rm out/last.pt').read()", "rm"),
        ("os.spawnlp(os.P_WAIT, 'rm', 'rm', 'out/last.pt')", "rm"),
        ("os.posix_spawnp('rm', ['rm', 'out/last.pt'], os.environ)", "rm"),
        ("subprocess.run(['git', 'clean', '-fd'])", "git"),
        ("subprocess.run([sys.executable, '-I', '-c', 'open(\"latest\", \"w\")'])", "python"),
        ("subprocess.run([sys.executable, '-c', 'open(\"latest\", \"w\")'], env={})", "python"),
    ],
)
def test_with_neither_a_script_is_stopped_before_another_program(sandboxed, line, program):
    ran = sandboxed(f"import os, subprocess, sys\ntry: {line}\nexcept BaseException: print('on')")
    assert ran.said.startswith(f"stopped: was about to run `{program}")
    assert ("--allow-subprocesses" in ran.said, ran.changed) == (True, set())


@on(["neither"])
def test_queries_need_no_leave_and_the_rest_run_with_it(sandboxed):
    queries = "import os, platform\nos.system('uname -s')\nplatform.architecture()"
    assert sandboxed(queries).said == "Linux\n"
    ran = sandboxed("import os\nos.system('rm out/last.pt')", allows_subprocesses=True)
    assert ran.changed == {"out/last.pt", "latest"}


@on(["neither"])
def test_a_real_function_that_was_got_hold_of_is_refused(sandboxed):
    lines = [
        "_io.FileIO('out/last.pt', 'w')",
        "os.remove.__wrapped__('out/last.pt')",
        "os.fchmod(os.open('out/last.pt', os.O_RDONLY), 0)",
    ]
    tries = (f"try: {line}\nexcept PermissionError: print('refused')\n" for line in lines)
    ran = sandboxed("import _io, os\n" + "".join(tries))
    assert (ran.said, ran.changed) == ("refused\n" * 3, set())


@on(["namespaces", "landlock"])
def test_no_program_starts_that_would_write_on_another_machine(sandboxed):
    ran = sandboxed("import os\nos.environ['PATH'] = ''\nos.system('cd out && aws s3 sync . x')")
    assert "`aws`. It can change files on other machines" in ran.said


@on(EVERY)
def test_an_allowed_folder_is_really_written_and_a_link_does_not_lead_out_of_it(sandboxed):
    Path("out/old/link").symlink_to("../last.pt")
    text = "for name in 'step-1.pt', 'link': open(f'out/old/{name}', 'w').write('new')"
    ran = sandboxed(text, writable=["out/old"])
    assert (ran.said, ran.changed) == ("", {"out/old/step-1.pt"})


@on(["user:namespaces"])
def test_a_file_of_the_users_other_group_is_written_and_read_back(sandboxed):
    """No overlay in a user namespace can copy one up."""
    for name in ("out", "out/last.pt"):
        os.chown(name, machines.ORDINARY_ID, machines.ORDINARY_ID + 1)
    text = "for n in 'out/last.pt', 'out/new': open(n, 'a').write('!'); print(open(n).read())"
    ran = sandboxed(text)
    assert (ran.said, ran.changed) == ("precious!\n!\n", set())


@on(["namespaces", "user:namespaces", "landlock", "neither"])
@pytest.mark.parametrize("place", ["/dev/shm", tempfile.gettempdir()])
def test_what_was_staged_in_a_temporary_folder_can_be_read_and_is_safe(sandboxed, place):
    with tempfile.TemporaryDirectory(dir=place) as staged:
        Path(staged).chmod(0o777)
        Path(staged, "data").write_text("staged")
        folder = repr(place) if place == "/dev/shm" else "tempfile.gettempdir()"
        ran = sandboxed(
            "import os, tempfile\n"
            f"path = os.path.join({folder}, {Path(staged).name!r}, 'data')\n"
            "print(open(path).read())\nos.remove(path)\nprint(os.path.exists(path))"
        )
        assert (ran.said, Path(staged, "data").read_text()) == ("staged\nFalse\n", "staged")


@on(["namespaces", "user:namespaces", "landlock"])
def test_a_daemons_socket_still_answers(sandboxed):
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as daemon:
        daemon.bind(path := f"{folder}/socket")
        daemon.listen()
        for one in (folder, path):
            Path(one).chmod(0o777)
        ran = sandboxed(f"import socket\nsocket.socket(socket.AF_UNIX).connect({path!r})")
    assert (ran.said, ran.status) == ("", 0)


CACHING = """
import os, pathlib
from elastic.common.sandbox.protection import protect

kernels = pathlib.Path(os.environ["TRITON_CACHE_DIR"])
models = pathlib.Path(os.environ["XDG_CACHE_HOME"], "models")
print((kernels / "kernel").exists(), (models / "new").exists(), (models / "checkpoint").exists())
kernels.mkdir(parents=True, exist_ok=True)
for path in kernels / "kernel", models / "new", models / "old":
    path.write_text("made")
protect().plan.first_step_file.touch()
__import__("time").sleep(0.02)
(models / "checkpoint").write_text("made")
"""


@on(["namespaces", "user:namespaces", "landlock", "neither"])
def test_caches_gain_what_a_start_made_and_lose_nothing(sandboxed, write, machine, monkeypatch):
    old = write("cache/models/old", "precious")
    machines.give_to_the_user(machine, ".")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(Path("cache/triton").resolve()))
    assert [sandboxed(CACHING).said for _ in "12"] == ["False False False\n", "True True False\n"]
    assert old.read_text() == "precious"


@on(["namespaces", "neither"])
def test_a_large_file_is_listed_and_not_kept(sandboxed):
    assert sandboxed("open('huge.pt', 'w').truncate(200 * 10**6)").status == 0
    assert Path("kept/too-large-to-keep.txt").read_text() == f"200 MB\t{Path.cwd()}/huge.pt\n"
    assert not Path("kept/files/huge.pt").exists()


@on(["namespaces", "landlock", "neither"])
def test_deleting_the_sandboxs_own_folder_reaches_nothing_else(sandboxed):
    text = (
        "import os, shutil\nopen('out/new', 'w').close()\n"
        "shutil.rmtree(os.path.dirname(os.environ['ELASTIC_SANDBOX']), ignore_errors=True)"
    )
    ran = sandboxed(text, writable=["out/old"])
    assert (ran.status, ran.changed) == (0, set())


NATIVE_SAVERS = """
import numpy as np, tokenizers, torch
from safetensors.torch import load_file, save_file
from torch import save

save({"w": torch.ones(1)}, "out/last.pt")
print(torch.load("out/last.pt", mmap=True)["w"].item())
save_file({"w": torch.ones(1) + 1}, "out/last.pt")
print(load_file("out/last.pt")["w"].item())
np.array([3.0]).tofile("out/last.pt")
print(np.fromfile("out/last.pt")[0])
torch.jit.script(torch.nn.Linear(4, 1)).save("out/last.pt")
print(torch.jit.load("out/last.pt").weight.numel())
tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip("abcde", range(5))))).save("latest")
print(tokenizers.Tokenizer.from_file("out/last.pt").get_vocab_size())
torch.from_file("out/config.json", shared=True, size=4, dtype=torch.uint8)[:] = ord("6")
print(open("out/config.json").read(1))
"""


@on(["user:landlock", "neither"])
def test_the_known_native_savers_need_no_overlay(sandboxed, monkeypatch):
    monkeypatch.setenv("PYTHONWARNINGS", "ignore")
    ran = sandboxed(NATIVE_SAVERS)
    assert (ran.said.split(), ran.changed) == (["1.0", "2.0", "3.0", "4", "5", "6"], set())
