"""What `--emit` writes, read back as its scheduler would."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml
from sacct_logs import export, on_gpus

from elastic.sizing import settings_for, size, usage_from_columns

NAMES = ["it's", 'say "hi"', "$(touch made) `touch made`", "a.b*", "!not", "back\\slash", "é #"]


def emitted(scheduler, names=("align",), **more):
    """Each category starts at 100 MB and 2 cores, and retries at 400."""
    usage = usage_from_columns(
        category=[name for name in names for _ in range(10)],
        memory=([100] * 9 + [400]) * len(names),
        cores=[2] * 10 * len(names),
        wall_time=[60] * 10 * len(names),
    )
    return settings_for(size(usage, mode="waste"), scheduler, **more)


def test_nextflow():
    assert emitted("nextflow").text.splitlines()[5:-1] == [
        "    withName: 'align' {",
        "        cpus = 2",
        "        memory = { [100.MB, 400.MB, 800.MB, 1600.MB][Math.min(task.attempt, 4) - 1] }",
        "        errorStrategy = { task.exitStatus in [-1, 130, 137, 140, 143, 247, 2147483647] ? "
        "'retry' : 'finish' }",
        "        maxRetries = 3",
        "    }",
    ]


def test_a_nextflow_selector_matches_its_own_name_alone():
    quoted = re.findall(r"withName: '((?:[^'\\]|\\.)*)' \{\n", emitted("nextflow", NAMES).text)
    selectors = [re.sub(r"\\(.)", r"\1", text) for text in quoted]
    assert not any(selector.startswith("!") for selector in selectors)
    matched = [[name for name in [*NAMES, "aab"] if re.fullmatch(s, name)] for s in selectors]
    assert matched == [[name] for name in sorted(NAMES)]


def test_snakemake():
    profile = yaml.safe_load(emitted("snakemake", NAMES).text)
    assert (profile["retries"], profile["set-threads"]) == (3, dict.fromkeys(NAMES, 2))
    memory = profile["set-resources"]["it's"]["mem_mb"]
    # Its MB are decimal.
    assert [eval(memory, {"attempt": n}) for n in range(1, 6)] == [105, 420, 839, 1678, 1678]


@pytest.mark.parametrize(
    ("scheduler", "name"),
    [
        *(("snakemake", n) for n in ("a:mem_mb=exit()", "?exit()", "__definitions__", "<")),
        *((s, "a\nb") for s in ("nextflow", "snakemake", "slurm")),
    ],
)
def test_a_name_that_no_quoting_protects_is_left_out(scheduler, name):
    settings = emitted(scheduler, ["align", name])
    assert settings.text == emitted(scheduler).text
    assert f"Left out {name}" in settings.warnings[0]


def test_a_log_with_no_categories_sets_the_defaults():
    assert "withName" not in emitted("nextflow", [""]).text
    assert "mem_mb" in yaml.safe_load(emitted("snakemake", [""]).text)["default-resources"]


@pytest.fixture
def submit(write):
    """Runs the script against a Slurm whose jobs end as told, and gives what sbatch was asked."""

    def run(text, category, *endings, script=""):
        write("job.sh", f"#!/bin/sh\n{script}")
        for job, rows in enumerate(endings, 1):
            write(f"job{job}", rows)
        programs = {
            "sbatch": 'echo "$*" >>asked; n=$(grep -c "" asked); echo "$n;cluster"\n'
            '! grep -qv COMPLETED "job$n"',
            "sacct": 'cat "job${1#--jobs=}"',
        }
        for name, script in programs.items():
            write(f"bin/{name}", f"#!/bin/sh\n{script}\n").chmod(0o755)
        command = ["bash", write("submit.sh", text), category, "--time=5", "job.sh", "x"]
        path = f"{Path('bin').resolve()}{os.pathsep}{os.environ['PATH']}"
        status = subprocess.run(command, env={"PATH": path}, check=False).returncode
        asked = Path("asked").read_text() if Path("asked").exists() else ""
        return status, asked.replace("--parsable --wait --time=5 ", "").splitlines()

    return run


@pytest.mark.parametrize("name", NAMES)
def test_slurm_retries_a_job_that_ran_out_of_memory(submit, name):
    endings = "1|FAILED|1:0\n1.0|OUT_OF_MEMORY|0:125\n", "2|COMPLETED|0:0\n"
    assert submit(emitted("slurm", NAMES).text, name, *endings) == (
        0,
        [f"--mem={mb}M --cpus-per-task=2 job.sh x" for mb in (100, 400)],
    )
    assert not Path("made").exists()


def test_slurm_does_not_retry_a_bug(submit):
    status, asked = submit(emitted("slurm").text, "align", "1|FAILED|1:0\n")
    assert (status, len(asked)) == (1, 1)


def test_slurm_knows_no_other_category(submit):
    assert submit(emitted("slurm", ["a*"]).text, "align") == (2, [])


def test_slurm_retries_only_part_of_an_array_and_remembers_the_rest(submit):
    first = "1_1|COMPLETED|0:0\n1_2|OUT_OF_MEMORY|0:125\n1_3|FAILED|2:0\n1_4|FAILED|0:9\n"
    status, asked = submit(emitted("slurm").text, "align", first, "2_2|COMPLETED|0:0\n")
    assert (status, asked[1]) == (1, "--mem=400M --cpus-per-task=2 --array=2,4 job.sh x")


def test_slurm_steps_through_mig_slices(elastic, write, submit):
    log = write("log.csv", "category,gpu_memory,wall_time\n" + "a,9000,60\n" * 30)
    text = elastic("size", log, "--sizes", "1g.10gb:9.5G,3g.40gb:39.25G", "--emit", "slurm").out
    assert submit(text, "a", "1|FAILED|1:0\n", "2|COMPLETED|0:0\n") == (
        0,
        ["--gres=gpu:1g.10gb:1 job.sh x", "--gres=gpu:3g.40gb:1 job.sh x"],
    )


@pytest.fixture
def for_gpus(elastic, write):
    def emit(*jobs, scheduler="slurm"):
        log = write("sacct.txt", export(*[job for job in jobs for _ in range(25)]))
        options = "--sizes", "a100:39.5G,h100:79G", "--mode", "fixed", "--emit", scheduler
        return elastic("size", log, *options)

    return emit


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("", "--gres=gpu:a100:4"),
        ("#SBATCH --gres=gpu:v100:2,scratch:9\n", "--gres=gpu:a100:2,scratch:9"),
        ("#SBATCH --gres scratch:9\n", "--gres=gpu:a100:4,scratch:9"),
        ('#SBATCH -J x --gres="gpu" # --gres=gpu:3\r\n', "--gres=gpu:a100:1"),
        ("#SBATCH -G 8\n", "--gpus=a100:8"),
        ("#SBATCH --gpus-per-node=v100:1,t4:2\n", "--gpus-per-node=a100:3"),
        ("##SBATCH --gres=gpu:2\ntrue\n#SBATCH --gres=gpu:3\n", "--gres=gpu:a100:4"),
        ("#SBATCH --gres=gpu:x[$(>made)] -N y[$(>made)]\n", "--gres=gpu:a100:1"),
    ],
)
def test_slurm_changes_the_type_of_gpu_and_not_the_count(for_gpus, submit, script, flags):
    _, asked = submit(for_gpus(on_gpus(4)).out, "train", "1|COMPLETED|0:0\n", script=script)
    assert asked == [f"--mem=16000M --cpus-per-task=4 {flags} job.sh x"]
    assert not Path("made").exists()


@pytest.mark.parametrize(
    ("category", "script", "memory_mb"),
    [
        ("train", "#SBATCH --gres=gpu:1\n", 4000),
        ("train", "#SBATCH --nodes=2 --gpus=4\n", 8000),
        ("train", "#SBATCH -n2 --gpus-per-task=1\n", 8000),
        ("train", "#SBATCH --gres=gpu:3\n", 32_000),
        ("train (2 GPUs)", "", 8000),
    ],
)
def test_slurm_takes_the_sizes_of_the_jobs_own_gpus(for_gpus, submit, category, script, memory_mb):
    text = for_gpus(on_gpus(1), on_gpus(2), on_gpus(8)).out
    _, (asked,) = submit(text, category, "1|COMPLETED|0:0\n", script=script)
    assert asked.startswith(f"--mem={memory_mb}M ")


def test_a_pipeline_gets_one_setting_for_a_name_that_was_split(for_gpus):
    emit = for_gpus(on_gpus(1), on_gpus(8), scheduler="snakemake")
    assert list(yaml.safe_load(emit.out)["set-resources"]) == ["train"]
    assert "train is sized over all its counts of GPUs" in emit.err


def test_cores_alone_may_change_memory():
    sizing = size(usage_from_columns(category=["a"], cores=[2], wall_time=[60]))
    assert "given for each CPU" in settings_for(sizing, "slurm").warnings[0]
    assert "mem_mb_per_cpu" not in settings_for(sizing, "snakemake").text


def test_settings_go_to_a_file_beside_the_json(elastic, write):
    log = write("log.csv", "category,memory,wall_time\na,5,60\n")
    result = elastic("size", log, "--emit", "nextflow", "--out", "sizes.config", "--json")
    assert f"[{result.json[1]['first_allocation']:.0f}.MB" in Path("sizes.config").read_text()
    assert "may not hold a task's shell" in result.err
