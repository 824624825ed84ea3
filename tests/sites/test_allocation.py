import pytest

from elastic.sites.slurm.allocation import gpus_on_node, srun_prefix


@pytest.mark.parametrize(
    ("tasks", "each", "asked"), [("4(x2)", "1", 4), ("4,2", "a100:2", 4), ("8(x2)", "", None)]
)
def test_the_one_task_of_a_node_asks_for_the_gpus_of_all_its_tasks(tasks, each, asked):
    env = {"SLURM_JOB_NUM_NODES": "2", "SLURM_TASKS_PER_NODE": tasks, "SLURM_GPUS_PER_TASK": each}
    flags = [flag for flag in srun_prefix(env) if "gpus" in flag]
    assert flags == ([f"--gpus-per-node={asked}"] if asked else [])


def test_the_gpus_that_a_slurm_job_has_on_a_node():
    assert gpus_on_node({}) == 0
    assert gpus_on_node({"SLURM_JOB_GPUS": "0,1,2,3", "SLURM_GPUS_ON_NODE": "1"}) == 4
    assert gpus_on_node({"SLURM_GPUS_ON_NODE": "4", "SLURM_STEP_GPUS": "2"}) == 4
    assert gpus_on_node({"SLURM_GPUS_PER_NODE": "2080:2,1g.5gb:1"}) == 3
