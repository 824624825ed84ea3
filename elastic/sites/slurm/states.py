"""Slurm's job states. Other schedulers' logs are put in these words too."""

COMPLETED, FAILED, TIMEOUT, OUT_OF_MEMORY = "COMPLETED", "FAILED", "TIMEOUT", "OUT_OF_MEMORY"
PENDING, RUNNING, REQUEUED = "PENDING", "RUNNING", "REQUEUED"
PREEMPTED = "PREEMPTED"
CANCELLED = "CANCELLED"
"""In a log, this state may be followed by ` by` and a user's id."""
PAUSED = "PAUSED"
"""Not one of Slurm's: a part of a run that ended when PBS suspended the job."""
MAY_RUN_AGAIN = (REQUEUED, PAUSED, "RESIZING", PREEMPTED, "NODE_FAIL")
"""The states after which a job may have another run under the same id."""
UNFINISHED = (FAILED, TIMEOUT, CANCELLED, OUT_OF_MEMORY, "NODE_FAIL", "BOOT_FAIL", "DEADLINE")
"""The states of a job that ended without finishing its work."""
OTHERS = (COMPLETED, PENDING, RUNNING, "SUSPENDED", *MAY_RUN_AGAIN)
"""The other states whose meaning is known."""
MEMORY_KILL_EXIT_CODES = ("0:9", "0:125")
"""The ExitCode of a job that was killed for memory: by SIGKILL, or by its cgroup."""

_BY_NUMBER = (
    *(PENDING, RUNNING, "SUSPENDED", COMPLETED, CANCELLED, FAILED, TIMEOUT, "NODE_FAIL"),
    *("PREEMPTED", "BOOT_FAIL", "DEADLINE", OUT_OF_MEMORY),
)
_BY_FLAG = {0x400: REQUEUED, 0x2000: "RESIZING"}
_BY_SYNONYM = {
    **dict.fromkeys(("CD", "PASS", "PASSED", "SUCCESS", "SUCCEEDED", "COMPLETE"), COMPLETED),
    **dict.fromkeys(("DONE", "FINISHED"), COMPLETED),
    **dict.fromkeys(("F", "FAIL", "FAILURE", "ERROR", "EXIT"), FAILED),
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


def canonical_name(state: str) -> str:
    """Slurm's full name for a state that is abbreviated, or is in another scheduler's words."""
    words = state.upper().partition(" BY ")[0].rstrip("+").replace("-", " ").split()
    name = "_".join(words)
    return _BY_SYNONYM.get(name, name)


def decode(state: str) -> str:
    """The name of a state that Slurm's database gives as a number. Other text is kept as it is."""
    if not (state.isascii() and state.isdecimal() and len(state) < 12):
        return state
    for flag, name in _BY_FLAG.items():
        if int(state) & flag:
            return name
    number = int(state) & 0xFF  # the flags lie above the low byte
    return _BY_NUMBER[number] if number < len(_BY_NUMBER) else state
