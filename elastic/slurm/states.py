"""How Slurm says that a job ended."""

CANCELLED = "CANCELLED"
"""It may be followed by ` by` and a user's id."""
MEMORY_KILL_EXIT_CODES = ("0:9", "0:125")
"""An exit code and a signal: SIGKILL, and what Slurm puts for a cgroup's kill."""
