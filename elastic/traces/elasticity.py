"""Which of a log's jobs could be elastic."""

import re
from typing import Literal, TypeAlias

import numpy as np

from elastic.common.tables import Bools
from elastic.traces.trace import Trace

ElasticJobs: TypeAlias = Literal["likely", "all"]
SHORTEST_S = 600
_UNFINISHED = re.compile(
    r"fail|cancel|kill|abort|error|time.?out|timed|oom|out.of|preempt|requeue|deadline|stop|evict"
    r"|^(ca|f|to|nf|pr)$",
    re.I,
)
_INTERACTIVE = re.compile(
    r"jupyter|notebook|interact|vs.?code|code.?server|rstudio|tensorboard|desktop|sys/dashboard"
    r"|ondemand|spawner|(?<![a-z])(ood|vnc|tunnel|ipython|salloc|sinteract)(?![a-z])"
    r"|^(.*/)?((ba|z|c|tc|k|fi)?sh|shell|stdin|tmux|screen|sshd?)$",
    re.I,
)


def could_be_elastic(trace: Trace, *, guesses: bool = True) -> Bools:
    """The `elastic` column decides, and then a profile or a range. Other jobs are judged by
    their states, names and lengths, if `guesses` and the log has states or names."""
    flags = trace.amounts("elastic")
    likely = np.ones(len(trace), bool)
    if guesses and (trace.state or trace.job_name):
        for column, sign in (("state", _UNFINISHED), ("job_name", _INTERACTIVE)):
            if ruled_out := set(filter(sign.search, set(texts := trace.texts(column)))):
                likely &= ~np.fromiter(map(ruled_out.__contains__, texts), bool, len(trace))
        likely &= ~(trace.duration < SHORTEST_S)
        likely |= np.array(list(map(bool, trace.profile)), bool)
        for least, asked, most in (
            (trace.min_gpus, trace.gpus, trace.max_gpus),
            (trace.min_batch, trace.batch, trace.max_batch),
        ):
            likely |= (least + most > 0) & ~((least == asked) & (asked == most))
    return np.where(np.isnan(flags), likely, flags == 1)
