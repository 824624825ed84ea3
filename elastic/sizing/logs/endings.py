"""How a task ended, from the words and exit codes of the usual schedulers."""

import re
from collections.abc import Collection, Iterable
from functools import cache

import numpy as np

from elastic.common.tables import Ints
from elastic.sites.slurm.states import MEMORY_KILL_EXIT_CODES
from elastic.sizing.usage import Ending
from elastic.traces.formats.log import RUNNING_STATES, WAITING_STATES

# SIGKILL, which the kernel sends on running out of memory, as a shell and as Python pass it on.
MEMORY_KILL_CODES = (137, 247, -9)

_OUT_OF_MEMORY = r"out.?of.?me|(?<![a-z])oom|mem(ory)?.?(limit|error)|exceeded.*mem|mem.*exceeded"
_WORDS = {
    Ending.KILLED_ON_GPU: rf"(cuda|gpu).*({_OUT_OF_MEMORY})",
    Ending.KILLED: rf"{_OUT_OF_MEMORY}|^killed$",
    Ending.UNFINISHED: f"^({'|'.join((*WAITING_STATES, *RUNNING_STATES))}|submitted|new)",
    # A job that times out has run for as long as it ever will, so that is not here.
    Ending.CUT_SHORT: r"fail|abort|cancel|kill|error|preempt|requeue|evict|deadline|revoked",
}
_CODE = re.compile(r"(-?\d{1,9})(\.0|:0)?")


def endings(states: Iterable[str], exit_codes: Iterable[str], kill_codes: Collection[int]) -> Ints:
    """`kill_codes` are those that the user knows to mean a kill for memory, beside the usual."""

    @cache
    def ending(state: str, exit_code: str) -> Ending:
        state, number = state.lower(), _CODE.fullmatch(exit_code)
        code = int(number[1]) if number else 0
        is_kill = code in (*MEMORY_KILL_CODES, *kill_codes) or exit_code in MEMORY_KILL_EXIT_CODES
        said = next((kind for kind, words in _WORDS.items() if re.search(words, state)), None)
        # A cancelled task gets SIGKILL too, so the code counts only for one that failed by itself.
        if is_kill and (not state or re.match("fail|error|kill", state)):
            return Ending.KILLED
        if said is not None:
            return said
        return Ending.CUT_SHORT if code and not state else Ending.FINISHED

    return np.fromiter(map(ending, states, exit_codes), np.int64)
