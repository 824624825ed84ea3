"""A configuration file, for `nextflow run -c`."""

import re
from collections.abc import Iterator, Sequence

from elastic.sizing.logs.endings import MEMORY_KILL_CODES
from elastic.sizing.logs.nextflow import NO_EXIT_STATUS
from elastic.sizing.settings.requests import TaskRequest
from elastic.sizing.usage import POOLED

# Grid engines signal a task that is over a limit, which then exits with one of these.
_SIGNALLED_CODES = (130, 140, 143)


def can_name(name: str) -> bool:
    return name.isprintable()


def lines(requests: Sequence[TaskRequest]) -> Iterator[str]:
    yield "// Written by elastic size. Use: nextflow run PIPELINE -c THIS_FILE"
    yield "// It replaces the errorStrategy of each process that has a larger size to retry at."
    yield "// An exit status of - is 2147483647 (Integer.MAX_VALUE): the scheduler ended the task."
    yield "process {"
    for request in requests:
        yield f"    // {request.remark}"
        if request.name == POOLED:
            yield from (f"    {line}" for line in _directives(request))
            continue
        yield f"    withName: {_selector(request.name)} {{"
        yield from (f"        {line}" for line in _directives(request))
        yield "    }"
    yield "}"


def _selector(name: str) -> str:
    """Nextflow takes it for a regular expression, and a leading ! for its opposite."""
    pattern = re.sub(r"[][\\.^$*+?{}|()]|^!", r"\\\g<0>", name)
    return "'{}'".format(re.sub(r"[\\']", r"\\\g<0>", pattern))


def _directives(request: TaskRequest) -> Iterator[str]:
    if request.cores:
        yield f"cpus = {request.cores}"
    for resource, sizes in request.tries.items():
        listed = ", ".join(f"{size}.MB" for size in sizes)
        if resource == "gpu_memory":
            yield f"// Nextflow cannot ask for GPU memory. Choose a GPU with {sizes[0]} MB or more."
        elif len(sizes) == 1:
            yield f"{resource} = {listed}"
        else:
            yield f"{resource} = {{ [{listed}][Math.min(task.attempt, {len(sizes)}) - 1] }}"
    if retries := max(len(request.tries.get(r, [0])) for r in ("memory", "disk")) - 1:
        codes = [code for code in (*MEMORY_KILL_CODES, *_SIGNALLED_CODES) if code > 0]
        codes = sorted([*codes, *NO_EXIT_STATUS])
        if len(request.tries.get("disk", ())) > 1:
            yield "errorStrategy = 'retry'  // a full disk looks like any other error"
        else:
            yield f"errorStrategy = {{ task.exitStatus in {codes} ? 'retry' : 'finish' }}"
        yield f"maxRetries = {retries}"
