"""How Slurm says that a job ended. Other schedulers' logs are put in these words too."""

COMPLETED, FAILED, TIMEOUT, OUT_OF_MEMORY = "COMPLETED", "FAILED", "TIMEOUT", "OUT_OF_MEMORY"
PENDING, RUNNING, REQUEUED = "PENDING", "RUNNING", "REQUEUED"
CANCELLED = "CANCELLED"
"""It may be followed by ` by` and a user's id."""
RUN_AGAIN = (REQUEUED, "RESIZING", "PREEMPTED", "NODE_FAIL")
"""After these, a job may have another run under the same id."""
UNFINISHED = (FAILED, TIMEOUT, CANCELLED, OUT_OF_MEMORY, "NODE_FAIL", "BOOT_FAIL", "DEADLINE")
MEMORY_KILL_EXIT_CODES = ("0:9", "0:125")
"""An exit code and a signal: SIGKILL, and what Slurm puts for a cgroup's kill."""

_BY_NUMBER = (
    *(PENDING, RUNNING, "SUSPENDED", COMPLETED, CANCELLED, FAILED, TIMEOUT, "NODE_FAIL"),
    *("PREEMPTED", "BOOT_FAIL", "DEADLINE", OUT_OF_MEMORY),
)
_BY_FLAG = {0x400: REQUEUED, 0x2000: "RESIZING"}


_BY_OTHER_NAME = {
    **dict.fromkeys(("CD", "PASS", "PASSED", "SUCCESS", "SUCCEEDED", "COMPLETE"), COMPLETED),
    **dict.fromkeys(("DONE", "FINISHED"), COMPLETED),
    **dict.fromkeys(("F", "FAIL", "FAILURE", "ERROR"), FAILED),
    **dict.fromkeys(("CA", "CANCELED", "CANCELLE", "KILLED", "ABORTED"), CANCELLED),
    **dict.fromkeys(("TO", "TIME_OUT", "TIMED_OUT", "TIMEDOUT"), TIMEOUT),
    **dict.fromkeys(("OOM", "OUT_OF_ME", "OOMKILLED"), OUT_OF_MEMORY),
    "NF": "NODE_FAIL",
    "BF": "BOOT_FAIL",
    "DL": "DEADLINE",
    "PR": "PREEMPTED",
    "RQ": REQUEUED,
    "R": RUNNING,
    "PD": PENDING,
    "": "UNKNOWN",
}


def usual_name(state: str) -> str:
    """Slurm's word for its own short forms and for other logs' words. Any other is kept."""
    name = "_".join(state.upper().partition(" BY ")[0].rstrip("+").replace("-", " ").split())
    return _BY_OTHER_NAME.get(name, name)


def named(state: str) -> str:
    """The accounting database has numbers: a state in the low byte, and flags above it."""
    if not (state.isascii() and state.isdecimal() and len(state) < 12):
        return state
    number = int(state)
    flagged = (name for flag, name in _BY_FLAG.items() if number & flag)
    return next(flagged, dict(enumerate(_BY_NUMBER)).get(number & 0xFF, state))
