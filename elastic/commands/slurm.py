"""Running a command on every node of the Slurm allocation that it was typed in."""

import os
import shutil
import sys

from typer import Context

from elastic.common.errors import InputError
from elastic.report import terminal
from elastic.sites.slurm.allocation import srun_prefix


def relaunch_with_srun(context: Context) -> None:
    """In an allocation of several nodes, replace this process with the same command under srun."""
    if not (srun := srun_prefix()):
        return
    if not shutil.which(srun[0]):
        raise InputError(
            "This is a Slurm allocation of several nodes, and srun is not on the path. "
            "Start the command with srun, or unset SLURM_JOB_NUM_NODES to use this node alone."
        )
    terminal.tell(f"Starting on every node, with: {' '.join(srun)}")
    os.execvp(srun[0], [*srun, sys.executable, "-m", "elastic", *context.obj])
