"""Starts the `supervisor` for a batch script that an earlier release left in Slurm's queue.

Slurm keeps its own copy of such a script, which runs this module by name. Nothing imports it.
"""

from elastic.live.supervisor import main

if __name__ == "__main__":
    main()
