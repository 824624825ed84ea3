"""What `elastic profile` looks at before it measures, so as to stop or to say so at once."""

from collections.abc import Sequence

from elastic.errors import InputError
from elastic.profiler import ladder, machine
from elastic.profiler.doctor import checks
from elastic.profiler.doctor.survey import survey
from elastic.profiler.settings import Settings
from elastic.profiler.workloads import PREFETCH_BATCHES
from elastic.profiles.measurements import MAX_GPUS, ProfiledWorkload

_LOOK_S = 0.25
_LEAST_LOADED_BATCH = 8


def device_warnings(settings: Settings) -> list[str]:
    """Of the GPUs that the run would use. What `elastic doctor` calls a problem is raised."""
    if settings.device == "cpu":
        return []
    found = survey(settings.gpus_per_node or max(settings.gpus or [MAX_GPUS]))
    faults = checks.checks_of(found)
    if problems := [check for check in faults if check.status == "problem"]:
        # The later checks find the causes of the earlier.
        findings = "; ".join(f"{check.subject}: {check.finding}" for check in problems)
        raise InputError(f"{findings}. {problems[-1].fix} To time the CPU, give --device cpu.")
    return [_sentence(check) for check in faults if check.status == "warning"]


def busy_core_warnings(workload: ProfiledWorkload, ranks: int) -> list[str]:
    """Ask while this node's `ranks` are idle."""
    cores, wanted = machine.cores(), ranks * (workload.threads + workload.loader_workers)
    for _ in range(2):  # so as to pass over a moment's work
        if not checks.is_crowded(busy_cores := machine.busy_cores(_LOOK_S), cores, wanted):
            return []
    return [_sentence(checks.crowding(busy_cores, cores))]


def largest_loaded_batch(workload: ProfiledWorkload, ranks: int) -> int | None:
    """That /dev/shm has room for. None if no loader of ours uses it."""
    free_bytes = machine.free_shared_memory_bytes()
    if free_bytes is None or not workload.loader_workers:
        return None
    return free_bytes // _shared_bytes_a_sample(workload, ranks)


def shared_memory_warnings(
    workload: ProfiledWorkload, ranks: int, batches: Sequence[int]
) -> list[str]:
    """Raises if the batches that are asked for cannot be loaded, or too few others can."""
    most = largest_loaded_batch(workload, ranks)
    if most is None or most >= (wanted := max(batches, default=ladder.USUAL_TOP["cuda"])):
        return []
    told = too_little_shared_memory(workload, ranks, most, wanted)
    if batches or most < _LEAST_LOADED_BATCH:
        raise InputError(told)
    return [told]


def too_little_shared_memory(workload: ProfiledWorkload, ranks: int, most: int, wanted: int) -> str:
    needed_gb = wanted * _shared_bytes_a_sample(workload, ranks) / 1e9
    return (
        f"/dev/shm holds what {ranks * workload.loader_workers} data loaders prefetch only up to "
        f"batch {most:,}, so no larger one can be measured. Batch {wanted:,} needs {needed_gb:.2g} "
        "GB. In Docker, raise --shm-size; or lower --loader-workers."
    )


def _shared_bytes_a_sample(workload: ProfiledWorkload, ranks: int) -> int:
    """Each rank has its loaders' batches of fp32 images there, and the one that it trains on."""
    batches = ranks * (PREFETCH_BATCHES * workload.loader_workers + 1)
    return batches * 3 * 4 * (workload.image_size or 1) ** 2


def _sentence(check: checks.Check) -> str:
    return f"{check.subject}: {check.finding}. {check.fix}"
