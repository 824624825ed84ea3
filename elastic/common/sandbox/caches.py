"""Where compilers and libraries keep caches. A script may add files there, but change none."""

import getpass
import os
import tempfile
from pathlib import Path


def inductor_folder_name() -> str:
    """The name of the cache that `torch.compile` keeps in the folder of temporary files."""
    try:
        return f"torchinductor_{getpass.getuser()}"
    except (KeyError, OSError):
        return f"torchinductor_uid_{os.getuid()}"


def kernel_caches() -> dict[str, Path]:
    """The folders of compiled kernels, keyed by the environment variable that moves each."""
    defaults = {
        "TORCHINDUCTOR_CACHE_DIR": Path(tempfile.gettempdir(), inductor_folder_name()),
        "TRITON_CACHE_DIR": Path.home() / ".triton" / "cache",
        "CUDA_CACHE_PATH": Path.home() / ".nv" / "ComputeCache",
        "TORCH_EXTENSIONS_DIR": _cache_home() / "torch_extensions",
        "PYTORCH_KERNEL_CACHE_PATH": _cache_home() / "torch" / "kernels",
    }
    return {name: Path(os.environ.get(name) or usual).resolve() for name, usual in defaults.items()}


def download_caches() -> list[Path]:
    """Where libraries keep models and prepared datasets."""
    names = "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME"
    moved = [Path(os.environ[name]).expanduser() for name in names if os.environ.get(name)]
    usual = _cache_home(), _cache_home() / "huggingface", _cache_home() / "torch"  # may be links
    return [folder.resolve() for folder in (*usual, *moved)]


def _cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
