"""How a task ended, from the words and exit codes of the usual schedulers."""

import re
from collections.abc import Iterable
from functools import cache

import numpy as np

from elastic.sizing.usage import Ending
from elastic.tables import Ints
from elastic.traces.formats.log import RUNNING_STATES, WAITING_STATES

# SIGKILL, which the kernel sends on running out of memory, as a shell and as Python pass it on.
MEMORY_KILL_CODES = (137, 247)

_WORDS = {
    Ending.KILLED: r"out.?of.?me|oom|memlimit|exceeded.*mem|mem.*exceeded|^killed",
    Ending.UNFINISHED: f"^({'|'.join((*WAITING_STATES, *RUNNING_STATES))}|submitted|new)",
    # A job that times out has run for as long as it ever will, so that is not here.
    Ending.CUT_SHORT: r"fail|abort|cancel|error|preempt|requeue|evict|deadline|revoked",
}
_KILL = re.compile(rf"({'|'.join(map(str, MEMORY_KILL_CODES))}|-9)(\.0|:0)?|0:(9|125)")
_NO_ERROR = re.compile(r"0?([.:]0)?|-|na|n/a|nan|none|null", re.I)


def endings(states: Iterable[str], exit_codes: Iterable[str]) -> Ints:
    return np.fromiter(map(cache(_ending), states, exit_codes), np.int64)


def _ending(state: str, exit_code: str) -> Ending:
    state = state.lower()
    said = next((ending for ending, words in _WORDS.items() if re.search(words, state)), None)
    # A cancelled task gets SIGKILL too, so the code counts only for one that failed by itself.
    if _KILL.fullmatch(exit_code) and (not state or re.match("fail|error", state)):
        return Ending.KILLED
    if said is not None:
        return said
    return Ending.FINISHED if state or _NO_ERROR.fullmatch(exit_code) else Ending.CUT_SHORT
