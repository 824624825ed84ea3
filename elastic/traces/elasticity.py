"""Which of a log's jobs could be elastic."""

import re
from typing import Literal, TypeAlias

import numpy as np

from elastic.common.tables import Bools, Ints
from elastic.traces.trace import Trace

ElasticJobs: TypeAlias = Literal["likely", "all"]
SHORTEST_S = 600
"""The shortest job that is likely to be worth resizing."""
_UNFINISHED_STATE = re.compile(
    r"fail|cancel|kill|abort|error|time.?out|timed|oom|out.of|preempt|requeue|deadline|stop|evict"
    r"|^(ca|f|to|nf|pr)$",
    re.I,
)
_INTERACTIVE_NAME = re.compile(
    r"jupyter|notebook|interact|vs.?code|code.?server|rstudio|tensorboard|desktop|sys/dashboard"
    r"|ondemand|spawner|(?<![a-z])(ood|vnc|tunnel|ipython|salloc|sinteract)(?![a-z])"
    r"|^(.*/)?((ba|z|c|tc|k|fi)?sh|shell|stdin|tmux|screen|sshd?)$",
    re.I,
)


def could_be_elastic(trace: Trace, *, guesses: bool = True) -> Bools:
    """Whether each job could be resized.

    The `elastic` column decides where it is filled in. Other jobs could be, with one exception. If
    `guesses` and the log has states or names, a job that is short, is interactive or did not finish
    could not, unless it names a profile or gives a range of GPUs or batches.
    """
    is_likely = np.ones(len(trace), bool)
    if guesses and (trace.state or trace.job_name):
        is_likely &= ~(trace.duration < SHORTEST_S)
        is_likely &= ~_matching(_UNFINISHED_STATE, trace.texts("state"))
        is_likely &= ~_matching(_INTERACTIVE_NAME, trace.texts("job_name"))
        is_likely |= np.array(list(map(bool, trace.profile)), bool)
        is_likely |= _has_range(trace.min_gpus, trace.gpus, trace.max_gpus)
        is_likely |= _has_range(trace.min_batch, trace.batch, trace.max_batch)
    flags = trace.amounts("elastic")
    return np.where(np.isnan(flags), is_likely, flags == 1)


def _matching(pattern: re.Pattern[str], texts: list[str]) -> Bools:
    matches = set(filter(pattern.search, set(texts)))
    return np.array([text in matches for text in texts], bool)


def _has_range(least: Ints, asked: Ints, most: Ints) -> Bools:
    """Whether each job gives bounds, other than two that pin it to what it asks for."""
    is_pinned: Bools = (least == asked) & (most == asked)
    return (least + most > 0) & ~is_pinned
