"""What a cluster's own settings mean for the jobs that we submit to it."""

import os
import re

from elastic.sites.slurm.commands import SlurmError, call
from elastic.sites.slurm.tres import gpus_in


class SubmissionRules:
    """The settings of one cluster that bear on the jobs that we submit, each asked of Slurm once.

    `cluster` is empty for the one that we are on.
    """

    def __init__(self, cluster: str) -> None:
        self._cluster = cluster
        self._outputs: dict[tuple[str, ...], str] = {}

    def hides_jobs(self) -> bool:
        """Whether `squeue` leaves out other users' jobs."""
        config = self._output("scontrol", "show", "config")
        return bool(re.search(r"^PrivateData\s*=.*\bjobs\b", config, re.M)) and os.getuid() != 0

    def cpus_to_ask_per_gpu(self, partitions: str | None) -> int | None:
        """The CPUs for each GPU on the poorest node of these partitions, or of the default one.

        None if the site has a default of its own. With neither, Slurm gives a job one CPU however
        many GPUs it has.
        """
        nodes = self._output("sinfo", "--all", "--noheader", "--exact", "--format=%P|%c|%G")
        cpus_per_gpu, names = [], set()
        for marked_name, cpus, gres in re.findall(r"^(.*?)\|(\d+).*?\|(.*)$", nodes, re.M):
            name = marked_name.removesuffix("*")  # the star marks the default partition
            is_wanted = name in partitions.split(",") if partitions else name != marked_name
            if is_wanted:
                names.add(f"PartitionName={name}")
                if gpus := gpus_in(re.sub(r"\(.*?\)", "", gres))[0]:
                    cpus_per_gpu.append(int(cpus) // gpus)
        lines = self._output("scontrol", "--all", "--oneliner", "show", "partition").splitlines()
        settings = [line for line in lines if line.partition(" ")[0] in names]
        settings.append(self._output("scontrol", "show", "config"))
        if any("defcpupergpu" in text.lower() for text in settings):
            return None
        return min(cpus_per_gpu, default=1) or None

    def _output(self, *command: str) -> str:
        """What a command prints, or "" if it fails in a way that will not pass."""
        if command not in self._outputs:
            try:
                self._outputs[command] = call(*command, cluster=self._cluster)
            except SlurmError as error:
                if error.may_pass:
                    raise
                self._outputs[command] = ""
        return self._outputs[command]
