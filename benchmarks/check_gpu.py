"""Check elastic on this machine's GPUs within ten minutes, and write one file of the results.

It needs no network and installs nothing lasting. Missing packages are taken from `wheels/`, which
`make wheels` fills on a machine that has a network. So this file imports none of them.
"""

import argparse
import json
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / "wheels"
LIMIT_S, BUNDLED_LIMIT_S = 590, 3600
STEPS = ("doctor", "commands", "overhead", "memory", "emulation", "tests")
PYTHON = (sys.executable,)
ELASTIC = (*PYTHON, "-m", "elastic")


class Result(NamedTuple):
    title: str
    fault: str | None
    took_s: float
    output: str

    def line(self):
        return f"{'FAILED' if self.fault else 'ok':7}{self.title} ({self.took_s:.0f} s)" + (
            f": {self.fault}" if self.fault else ""
        )


class Checker:
    """Runs one thing at a time, since two would spoil each other's timings."""

    def __init__(self, folder, out):
        self.folder, self.out, self.results = folder, out, []
        self.ends_s = time.monotonic() + LIMIT_S
        paths = [os.environ.get("PYTHONPATH"), str(ROOT), str(folder / "site")]
        self.env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        self.env |= {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}

    def run(self, title, command, most_s=LIMIT_S, judge=lambda output: None):
        """Gives whether it passed. `judge` may find a fault in what a command printed."""
        command, began_s = list(map(str, command)), time.monotonic()
        most_s = max(0, min(most_s, self.ends_s - began_s))
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            options = {"cwd": self.folder, "env": self.env, "stdout": log, "stderr": log}
            process = subprocess.Popen(command, start_new_session=True, **options)
            try:
                fault = f"exit status {status}" if (status := process.wait(most_s)) else None
            except subprocess.TimeoutExpired:
                fault = f"stopped after {most_s:.0f} s"
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            log.seek(0)
            output = log.read()
        took_s = time.monotonic() - began_s
        self.note(
            Result(title, fault or judge(output), took_s, f"$ {shlex.join(command)}\n{output}")
        )
        return not self.results[-1].fault

    def note(self, result):
        """The file is written anew each time, so that an interruption leaves one too."""
        self.results.append(result)
        print(result.line(), flush=True)
        parts = [f"{time.strftime('%Y-%m-%d %H:%M %Z')}, {platform.platform()}"]
        parts += ["\n".join(map(Result.line, self.results))]
        parts += [f"=== {one.title}\n{one.output}" for one in self.results if one.output]
        for file in sorted(path for path in self.folder.glob("profiles/**/*") if path.is_file()):
            parts.append(f"=== {file.relative_to(self.folder)}\n{file.read_text(errors='replace')}")
        self.out.write_text("\n\n".join(parts) + "\n", errors="replace")


def requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return [*project["dependencies"], "hypothesis", "pytest", "pytest-timeout"]


def name_of(requirement):
    return re.match(r"[\w.-]+", requirement)[0]


def is_installed(requirement):
    return any(metadata.distributions(name=name_of(requirement)))


def provide_packages(checker):
    if not (missing := [one for one in requirements() if not is_installed(one)]):
        return True
    if not WHEELS.is_dir():
        names = ", ".join(map(name_of, missing))
        fix = "Install them, or run `make wheels` where there is a network and copy wheels/ here"
        checker.note(Result("packages", f"{sys.executable} lacks {names}. {fix}", 0, ""))
        return False
    # --target alone would ignore what is installed, and want a wheel for that too.
    pip, plan = (*PYTHON, "-m", "pip", "install", "--no-index"), checker.folder / "plan.json"
    command = [*pip, "--find-links", WHEELS, "--dry-run", "--report", plan, *missing]
    if not checker.run("finding the missing packages in wheels/", command):
        return False
    files = [one["download_info"]["url"] for one in json.loads(plan.read_text())["install"]]
    return checker.run("unpacking them", [*pip, "--no-deps", "--target", "site", *files])


def download_wheels(python_version):
    wanted = [one for one in requirements() if not one.startswith("torch")]
    command = [*PYTHON, "-m", "pip", "download", "--dest", WHEELS, "--only-binary", ":all:"]
    return subprocess.run([*command, "--python-version", python_version, *wanted]).returncode


def count_gpus(checker):
    def judge(output):
        return "PyTorch sees none, so nothing was checked" if "GPUs: 0" in output else None

    code = "import torch; print(torch.__version__, 'GPUs:', torch.cuda.device_count())"
    if not checker.run("looking for GPUs", [*PYTHON, "-c", code], 120, judge):
        return 0
    return int(re.search(r"GPUs: (\d+)", checker.results[-1].output)[1])


def three_commands(checker, gpus):
    def judge(_):
        saved = checker.folder / "profiles/resnet50-food101.measurements.json"
        counts = {point["gpus"] for point in json.loads(saved.read_text())["points"]}
        return None if counts == {1, gpus} else f"it measured only the counts {sorted(counts)}"

    # The memory limit keeps the search and the largest batch short.
    profile = [*ELASTIC, "profile", "--model", "resnet50", "--dataset", "food101"]
    profile += ["--gpus", f"1,{gpus}", "--budget", 120, "--memory-limit", 16]
    if checker.run("elastic profile", profile, 180, judge):
        checker.run("elastic fit", [*ELASTIC, "fit"], 30)
        checker.run("elastic replay", [*ELASTIC, "replay", ROOT / "examples/trace.csv"], 30)


def emulation(checker):
    def judge(_):
        saved = json.loads((checker.folder / "profiles/emulated.measurements.json").read_text())
        if len(saved["points"]) < 2:
            return "a count could not be emulated"
        few, many = saved["points"]
        if not many["peak_memory_bytes"] < few["peak_memory_bytes"]:
            return "64 ranks needed as much memory each as 8"
        gathers = [one for one in many["collectives"] if one["kind"] == "all_gather"]
        if not any(one["needed_s"] > one["start_s"] for one in gathers):
            return "no all-gather was seen to overlap with compute"
        return None

    profile = [*ELASTIC, "profile", "--name", "emulated", "--emulate-gpus", "8,64", "--budget", 20]
    script = ROOT / "benchmarks/parallel_script.py"
    profile += ["--batch-sizes", 256, "--", script, "fsdp", "{batch}"]
    checker.run("8 and 64 emulated GPUs", profile, 90, judge)


def check(checker, steps):
    if shutil.which("nvidia-smi"):
        checker.run("nvidia-smi", ["nvidia-smi"], 30)
    if not provide_packages(checker):
        return
    gpus = count_gpus(checker)
    if "doctor" in steps:  # which also says why PyTorch sees no GPU
        checker.run("elastic doctor", [*ELASTIC, "doctor"], 90)
    if gpus and "commands" in steps:
        three_commands(checker, gpus)
    if gpus and "overhead" in steps:
        benchmark = [*PYTHON, ROOT / "benchmarks/profiler_overhead.py", "--pairs", 3]
        checker.run("overhead of at most 2%", [*benchmark, "--at-most", 1.02], 150)
    if gpus and "memory" in steps and all(map(is_installed, ("transformers", "peft"))):
        benchmark = [*PYTHON, ROOT / "benchmarks/estimate_memory.py", "--device", "cuda"]
        checker.run("estimated memory within 5%", [*benchmark, "--at-most", 0.05], 60)
    if gpus and "emulation" in steps:
        emulation(checker)
    if gpus and "tests" in steps:
        pytest = [*PYTHON, "-m", "pytest", "-v", "--durations=0", "-p", "no:cacheprovider"]
        checker.run("GPU tests", [*pytest, *sorted(ROOT.glob("tests/*/test_gpu*.py")), "-m", "gpu"])
    if gpus and "bundled" in steps:  # no part of the check, nor of its ten minutes
        checker.ends_s = time.monotonic() + BUNDLED_LIMIT_S
        measure = [*PYTHON, ROOT / "benchmarks/measure_bundled.py", "--device", "cuda"]
        checker.run("the bundled profiles", measure, BUNDLED_LIMIT_S)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.txt"))
    parser.add_argument("--only", nargs="+", choices=[*STEPS, "bundled"], default=STEPS)
    parser.add_argument("--wheels-for", metavar="3.12", help="only fill wheels/, for this Python")
    options = parser.parse_args()
    if options.wheels_for:
        return download_wheels(options.wheels_for)
    with tempfile.TemporaryDirectory(prefix="elastic-check-") as folder:
        checker = Checker(Path(folder), options.out)
        check(checker, options.only)
    print(f"Saved {options.out}. Attach it to a report.")
    return int(any(result.fault for result in checker.results))


if __name__ == "__main__":
    sys.exit(main())
