"""What a cluster's own settings mean for the jobs that we submit to it."""

import os
import re

from elastic.sites.slurm import commands
from elastic.sites.slurm.tres import gpus_in


class SubmissionRules:
    """Each question is put to Slurm once. `cluster` is empty for the one that we are on."""

    def __init__(self, cluster: str) -> None:
        self._cluster = cluster
        self._answers: dict[tuple[str, ...], str] = {}

    def hides_jobs(self) -> bool:
        """Whether `squeue` leaves out other users' jobs."""
        private = re.search(r"^PrivateData\s*=.*\bjobs\b", self._configuration(), re.M)
        return bool(private) and os.getuid() != 0

    def cpus_to_ask_per_gpu(self, partitions: str | None) -> int | None:
        """A GPU's share of the CPUs, on the poorest node. None if the site has its own default.

        With neither, Slurm gives a job one CPU however many GPUs it has.
        """
        nodes = self._ask("sinfo", "--all", "--noheader", "--exact", "--format=%P|%c|%G")
        shares, names = [], set()
        for name, cpus, gres in re.findall(r"^(.*?)\|(\d+).*?\|(.*)$", nodes, re.M):
            is_default, name = name.endswith("*"), name.removesuffix("*")
            if name in partitions.split(",") if partitions else is_default:
                names.add(name)
                if gpus := gpus_in(re.sub(r"\(.*?\)", "", gres))[0]:
                    shares.append(int(cpus) // gpus)
        described = self._ask("scontrol", "--all", "--oneliner", "show", "partition")
        own = [line for line in described.splitlines() if _partition_in(line) in names]
        if any("defcpupergpu" in text.lower() for text in (self._configuration(), *own)):
            return None
        return min(shares, default=1) or None

    def _configuration(self) -> str:
        return self._ask("scontrol", "show", "config")

    def _ask(self, *command: str) -> str:
        """Empty if Slurm will never say."""
        if command not in self._answers:
            try:
                self._answers[command] = commands.call(*command, cluster=self._cluster)
            except commands.SlurmError as error:
                if error.may_pass:
                    raise
                self._answers[command] = ""
        return self._answers[command]


def _partition_in(line: str) -> str:
    return line.partition(" ")[0].removeprefix("PartitionName=")
