"""Small versions of benchmarks/live_runs.py, with wide margins."""

import pytest
from live_proof import compared, ddp_jobs, sleeping_jobs
from slurm_cluster import slurm_cluster

from elastic.live import RunSettings

pytestmark = pytest.mark.slow


def check(found):
    for predicted, real in found.values():
        assert predicted.avg_jct_s == pytest.approx(real.avg_jct_s, rel=0.4)


@pytest.mark.alone
def test_real_training_takes_as_long_as_predicted(tmp_path):
    settings = RunSettings(2, "cpu", profiles=tmp_path / "profiles")
    check(compared(tmp_path, ddp_jobs(tmp_path, settings, 2, 8), settings, ["greedy"]))


def test_sleeping_jobs_take_as_long_as_predicted(tmp_path):
    settings = RunSettings(4, "cpu", profiles=tmp_path / "profiles", gpus_per_node=4)
    check(compared(tmp_path, sleeping_jobs(tmp_path, settings, 4, 8), settings))


def test_so_they_do_through_slurm(tmp_path, monkeypatch):
    settings = RunSettings(4, "cpu", slurm=True, gpus_per_node=4, profiles=tmp_path / "profiles")
    with slurm_cluster(gpus={"t4": 4}) as slurm:
        for name, value in slurm.env.items():
            monkeypatch.setenv(name, value)
        check(compared(tmp_path, sleeping_jobs(tmp_path, settings, 4, 8), settings, ["greedy"]))
