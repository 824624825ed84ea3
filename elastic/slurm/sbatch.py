"""How `sbatch` is asked for each resource."""

SIZE_FLAGS = {"memory": "--mem={}M", "disk": "--tmp={}M"}


def cores_flag(cores: int) -> str:
    return f"--cpus-per-task={cores}"


def gpu_flag(gpu_type: str, gpus_a_node: int) -> str:
    return f"--gres=gpu:{gpu_type}:{gpus_a_node}"


def placement_flags(gpus: int, nodes: int, gpu_type: str | None) -> list[str]:
    """One task a node. Only `--gpus` can share GPUs unevenly, and not every cluster takes it."""
    kind = f"{gpu_type}:" if gpu_type else ""
    wanted = f"--gpus={kind}{gpus}" if gpus % nodes else f"--gres=gpu:{kind}{gpus // nodes}"
    return [f"--nodes={nodes}", "--ntasks-per-node=1", wanted]
