"""In a sandbox, any series of file operations goes as it does on the real files."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import machines
import pytest

OPERATIONS = """
import os, random, shutil
from pathlib import Path

def listing(folder):
    for entry in sorted(os.scandir(folder), key=lambda one: one.name):
        if entry.is_symlink():
            yield entry.path, os.readlink(entry.path), os.path.isfile(entry)
        elif entry.is_dir():
            yield from [entry.path, *listing(entry.path)]
        else:
            yield entry.path, Path(entry.path).read_text(), entry.stat().st_mode

def write(path, mode, text):
    with open(path, mode) as file:
        return file.write(text)

operations = [
    lambda a, b: write(a, draw.choice(["w", "a", "x", "r+"]), b),
    lambda a, b: write(a, "w", b),
    lambda a, b: Path(a).read_text(),
    lambda a, b: sorted(os.listdir(a)),
    lambda a, b: os.mkdir(a),
    lambda a, b: os.remove(a),
    lambda a, b: os.rmdir(a),
    lambda a, b: os.replace(a, b),
    lambda a, b: os.replace(a, b),
    lambda a, b: os.symlink(os.path.basename(b), a),
    lambda a, b: os.truncate(a, 2),
    lambda a, b: os.path.isfile(a) and os.chmod(a, 0o640),
    lambda a, b: shutil.copy2(a, b),
    lambda a, b: a.count("/") and shutil.rmtree(a),
]
for seed in sorted(os.listdir("trees"), key=int):
    draw = random.Random(seed)
    os.chdir(f"trees/{seed}")
    for _ in range(40):
        paths = ["/".join(draw.choices("abc", k=draw.choice([1, 2, 2, 3]))) for _ in "12"]
        at = draw.randrange(len(operations))
        try:
            result = operations[at](*paths)
        except OSError as error:
            # Where several things are wrong, kernels too differ on which they name.
            result = type(error).__name__ if at < 7 else "failed"
        print(seed, at, *paths, result)
    print(seed, list(listing(".")))
    os.chdir("../..")
"""


@pytest.mark.parametrize("machine", ["user:namespaces", "namespaces", "landlock", "neither"])
def test_random_operations(sandboxed, write, machine, tmp_path_factory):
    for seed in range(int(os.environ.get("FUZZ_ROUNDS", 40))):
        for name in ("a/a/a", "a/a/b", "a/b", "b/a/c", "c"):
            write(f"trees/{seed}/{name}", f"was {name}")
        Path(f"trees/{seed}/b/b").symlink_to("../a/a")
    machines.give_to_the_user(machine, ".")
    real = tmp_path_factory.mktemp("real")
    shutil.copytree("trees", real / "trees", symlinks=True)
    expected = subprocess.check_output([sys.executable, "-c", OPERATIONS], cwd=real, text=True)

    ran = sandboxed(OPERATIONS)
    assert ran.said.splitlines() == expected.splitlines()
    assert ran.changed == set()
