"""How `sbatch` is asked for each resource."""

from collections.abc import Sequence

SIZE_FLAGS = {"memory": "--mem={}M", "disk": "--tmp={}M"}


def cores_flag(cores: int) -> str:
    return f"--cpus-per-task={cores}"


def gpu_flag(gpu_type: str, gpus_a_node: int) -> str:
    return f"--gres=gpu:{gpu_type}:{gpus_a_node}"


def placement_flags(
    gpus: int, nodes: int, gpu_type: str | None, other_gres: Sequence[str] = ()
) -> list[str]:
    """One task a node. Only `--gpus` can share GPUs unevenly, and not every cluster takes it."""
    kind, gres = f"{gpu_type}:" if gpu_type else "", list(other_gres)
    flags = [f"--nodes={nodes}", "--ntasks-per-node=1"]
    if gpus % nodes:
        flags.append(f"--gpus={kind}{gpus}")
    else:
        gres.insert(0, f"gpu:{kind}{gpus // nodes}")
    return [*flags, f"--gres={','.join(gres)}"] if gres else flags
