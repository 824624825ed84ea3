"""The flags that ask `sbatch` for each resource."""

from collections.abc import Sequence

SIZE_FLAGS = {"memory": "--mem={}M", "disk": "--tmp={}M"}
"""By resource, the flag that asks for some MB of it on each node."""


def cores_flag(cores: int) -> str:
    """The flag that asks for this many cores for each task."""
    return f"--cpus-per-task={cores}"


def gpu_flag(gpu_type: str, gpus_per_node: int) -> str:
    """The flag that asks for this many GPUs of one type on each node."""
    return f"--gres=gpu:{gpu_type}:{gpus_per_node}"


def placement_flags(
    gpus: int, nodes: int, gpu_type: str | None, other_gres: Sequence[str] = ()
) -> list[str]:
    """The flags that ask for `gpus` in all on `nodes` nodes, with one task on each node."""
    type_prefix = f"{gpu_type}:" if gpu_type else ""
    flags, gres = [f"--nodes={nodes}", "--ntasks-per-node=1"], list(other_gres)
    if gpus % nodes:  # only --gpus can share them unevenly, and not every cluster takes it
        flags.append(f"--gpus={type_prefix}{gpus}")
    else:
        gres.insert(0, f"gpu:{type_prefix}{gpus // nodes}")
    return [*flags, f"--gres={','.join(gres)}"] if gres else flags
