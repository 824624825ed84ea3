"""What `--emit` writes, given to the real Snakemake and the real Slurm."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from sacct_logs import export, on_gpus
from slurm_cluster import slurm_cluster

pytestmark = pytest.mark.slow

SNAKEFILE = """
import json

def record(output, threads, resources):
    with open(output[0], "w") as stream:
        json.dump(dict(resources.items()) | {"threads": threads}, stream)

rule all:
    input: "card", "dye", "spin"
rule card:
    output: "card"
    resources: mem="8GB"
    run: record(output, threads, resources)
rule dye:
    output: "dye"
    resources: mem_mb_per_cpu=500
    run: record(output, threads, resources)
rule spin:
    output: "spin"
    run: record(output, threads, resources)
"""
SITE = """
cores: 8
default-resources: {slurm_account: loomlab, runtime: 30, mem_mb_per_cpu: 1800}
set-threads: {spin: 3, card: 8}
set-resources:
  card: {slurm_partition: gpuq, gres: "'gpu:1'", runtime: 600, mem: 64GB}
  spin: {mem_mb: 777}
"""
LISTED_SITE = """
cores: 8
default-resources: [slurm_account=loomlab, runtime=30, mem_mb_per_cpu=1800]
set-threads: [spin=3, card=8]
set-resources:
  - card:slurm_partition=gpuq
  - card:gres='gpu:1'
  - card:runtime=600
  - card:mem_mib=64000
  - spin:mem_mb=777
"""
USE = "rule,memory,cores,wall_time\ncard,3000,4,60\ndye,9000,2,60\n"


@pytest.fixture
def snakemake(elastic, write):
    if not (program := shutil.which("snakemake")):
        pytest.skip("needs snakemake on the path")

    def run(use, *options, site=SITE, snakefile=SNAKEFILE, out="profiles/default", env=None):
        write("Snakefile", snakefile)
        write("site/config.yaml", site)
        emit = elastic("size", write("use.csv", use), "--mode", "waste", "--emit", "snakemake")
        write(f"{out}/config.yaml", emit.out)
        done = subprocess.run(
            [program, *options], env=os.environ | (env or {}), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr

    return run


def given(rule, *names):
    resources = json.loads(Path(rule).read_text())
    return [str(resources.get(name)).strip("'") for name in names]


@pytest.mark.parametrize(
    ("options", "how"),
    [
        (["--profile", "site"], {}),
        (["--profile=site"], {"site": LISTED_SITE}),
        ([], {"env": {"SNAKEMAKE_PROFILE": "site"}}),
        (["--profile", "site", "--workflow-profile", "sizes"], {"out": "sizes"}),
    ],
)
def test_snakemake_keeps_all_of_the_sites_profile_but_the_sizes(snakemake, options, how):
    snakemake(USE, *options, **how)
    kept = given("card", "slurm_partition", "gres", "runtime", "slurm_account")
    assert kept == ["gpuq", "gpu:1", "600", "loomlab"]
    sized = "mem_mb", "mem_mb_per_cpu", "threads"
    assert given("card", *sized) == ["3146", "None", "4"]
    assert given("dye", *sized) == ["9438", "None", "2"]
    assert given("spin", *sized) == ["777", "1800", "3"]


def test_snakemake_keeps_the_sites_defaults_under_a_log_with_no_rules(snakemake):
    snakemake("memory,wall_time\n3000,60\n", "--profile", "site", site=SITE.split("set-")[0])
    names = "mem_mb", "mem_mb_per_cpu", "slurm_account", "runtime"
    assert given("spin", *names) == ["3146", "None", "loomlab", "30"]


def test_snakemake_needs_no_site_and_runs_no_name(snakemake):
    names = ["?open('made', 'w')", "__definitions__", "<", "a.b*", "a/b", "it's", "é #", "[0]"]
    snakemake(
        USE + "".join(f'"{name}",100,1,60\n' for name in names),
        "--profile",
        "profiles/default",
        "--cores=8",
    )
    assert given("dye", "mem_mb") == ["9438"]
    assert not Path("made").exists()


def test_snakemake_retries_at_the_next_size_as_often_as_the_site_would(snakemake):
    snakefile = """
rule card:
    output: "card"
    shell: "echo {resources.mem_mb} >>tries; [ $(wc -l <tries) = 5 ] && touch card"
"""
    snakemake(USE, "--profile", "site", site="cores: 4\nrestart-times: 4\n", snakefile=snakefile)
    assert Path("tries").read_text().split() == ["3146", "6292", "12583", "12583", "12583"]


@pytest.fixture(scope="module")
def slurm():
    with slurm_cluster(gpus={"a100": 4, "h100": 4}) as cluster:
        yield cluster


@pytest.fixture
def submit(slurm, elastic, write):
    def run(directives, *options, job=None):
        log = write("sacct.txt", export(*[job or on_gpus(4)] * 25))
        emit = elastic("size", log, "--sizes", "a100:39.5G,h100:79G", "--emit", "slurm")
        lines = "".join(f"#SBATCH {directive}\n" for directive in directives)
        script = write("job.sh", f"#!/bin/sh\n{lines}scontrol show job $SLURM_JOB_ID >seen\n")
        return slurm.run("bash", write("submit.sh", emit.out), "train", *options, script)

    return run


def seen(*names):
    shown = dict(re.findall(r"(\S+?)=(\S*)", Path("seen").read_text()))
    return [re.sub("gres[:/]", "", shown.get(name, "")) for name in names]


@pytest.mark.parametrize(
    "gpus",
    [
        "--gres=gpu:4",
        "--gres gpu:h100:4",
        "--gpus=4",
        "-G4",
        "--gpus-per-node=4",
        "--gpus-per-task=1",
    ],
)
def test_slurm_accepts_the_sizes_however_the_gpus_are_asked_for(submit, gpus):
    done = submit(["--ntasks=4", gpus], "--test-only")
    assert done.returncode == 0, done.stderr
    assert "using 16 processors" in done.stderr


def test_slurm_refuses_more_gpus_than_a_node_has(submit):
    done = submit(["--ntasks=4"], "--test-only", job=on_gpus(8))
    assert done.returncode
    assert "configuration is not available" in done.stderr


@pytest.mark.parametrize(
    ("directives", "field", "value"),
    [
        ([], "TresPerNode", "gpu:a100:4"),
        (["--gres=scratch:7,gpu:2"], "TresPerNode", "gpu:a100:2,scratch:7"),
        (["--gpus=3"], "TresPerJob", "gpu:a100:3"),
        (["--gpus-per-task=1", "--mem=99G"], "TresPerTask", "gpu:a100:1"),
    ],
)
def test_a_slurm_job_keeps_all_but_its_sizes(submit, directives, field, value):
    done = submit(["--ntasks=4", "--time=7", *directives])
    assert done.returncode == 0, done.stderr
    assert seen(field, "TimeLimit", "NumTasks") == [value, "00:07:00", "4"]
    assert seen("MinMemoryNode", "NumCPUs") == ["16128M", "16"]


def test_ranks_that_slurm_did_not_see_do_not_multiply_the_cores(submit):
    done = submit(["--ntasks=16", "--gres=gpu:4"], "--test-only", job=on_gpus(4, tasks=1))
    assert "using 16 processors" in done.stderr
    assert "Cores stay as the job asks" in done.stderr
