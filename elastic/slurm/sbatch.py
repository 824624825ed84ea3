"""How `sbatch` is asked for each resource."""

SIZE_FLAGS = {"memory": "--mem={}M", "disk": "--tmp={}M"}


def cores_flag(cores: int) -> str:
    return f"--cpus-per-task={cores}"


def gpu_flag(gpu_type: str, gpus_a_node: int) -> str:
    return f"--gres=gpu:{gpu_type}:{gpus_a_node}"
