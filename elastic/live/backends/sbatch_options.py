"""The options with which a run is submitted: the user's own, and those that place it."""

import math
import os
from pathlib import Path

from elastic.common.errors import InputError
from elastic.live.jobs_file import JobSpec
from elastic.live.records import Run
from elastic.sites.slurm import sbatch
from elastic.sites.slurm.submission_rules import SubmissionRules
from elastic.sites.slurm.tres import gpus_in

_MOST_CPUS_PER_GPU = 4  # a rank and its loader's workers. More would keep other jobs waiting
_ABOUT_CPUS = ("cpus-per-gpu", "cpus-per-task", "mincpus", "exclusive")
_LONGEST_WARNING_S = 65_535


def options_for(spec: JobSpec, run: Run, output: Path, site: SubmissionRules) -> list[str]:
    # A second --gres would replace the user's, so the two are joined.
    own_gres = _given(spec, "gres") or ""
    other_gres = [one for one in own_gres.split(",") if one and not _is_gpu(one)]
    gpu_type = spec.gpu_type or next(iter(gpus_in(own_gres)[1]), None)
    options = [option for option in spec.sbatch if not option.startswith("--gres=")]
    options += sbatch.placement_flags(run.gpus, run.nodes, gpu_type, other_gres)
    partitions = spec.partition or _given(spec, "partition")
    has_cpus = any(_given(spec, name) is not None for name in _ABOUT_CPUS)
    if not has_cpus and (share := site.cpus_to_ask_per_gpu(partitions)):
        cpus = min(share, _MOST_CPUS_PER_GPU)
        if other_gres:  # beside one, Slurm 22.05 ignores --cpus-per-gpu
            options.append(sbatch.cores_flag(cpus * -(-run.gpus // run.nodes)))
        else:
            options.append(f"--cpus-per-gpu={cpus}")
    labels = {"partition": spec.partition, "account": spec.account, "qos": spec.qos}
    options += [f"--{name}={value}" for name, value in labels.items() if value]
    if spec.time_limit:
        options.append(f"--time={math.ceil(spec.time_limit / 60)}")
    if spec.elastic and spec.time_limit and spec.time_limit > 2 * spec.save_timeout + 120:
        options.append(f"--signal=B:USR1@{min(math.ceil(spec.save_timeout), _LONGEST_WARNING_S)}")
    options += [f"--job-name={spec.name}", "--no-requeue", f"--chdir={spec.directory}"]
    return [*options, f"--output={str(output).replace('%', '%%')}"]


def clusters_of(spec: JobSpec) -> str:
    """Those that it may be sent to, with commas between. Empty for the one that we are on."""
    named = _given(spec, "clusters") or _given(spec, "cluster")
    return named or os.environ.get("SLURM_CLUSTERS", "")


def check_gres(spec: JobSpec) -> None:
    listed = ",".join(one for one in spec.sbatch if one.startswith("--gres="))
    gpus = gpus_in(listed.replace("--gres=", ""))[0] * (spec.nodes or 1)
    if gpus > spec.gpus:
        raise InputError(
            f"Job {spec.name}: its --gres asks for {gpus} GPUs, and its gpus for {spec.gpus}. "
            "Give the count as gpus."
        )


def _given(spec: JobSpec, name: str) -> str | None:
    """The value that sbatch would take for an option: the last one, or else its variable's."""
    for option in reversed(spec.sbatch):
        given, _, value = option.removeprefix("--").partition("=")
        if given == name:
            return value
    return os.environ.get(f"SBATCH_{name.upper().replace('-', '_')}")


def _is_gpu(gres: str) -> bool:
    return gres.removeprefix("gres:").removeprefix("gres/").partition(":")[0] == "gpu"
