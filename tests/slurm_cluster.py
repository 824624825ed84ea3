"""A real Slurm of one node on loopback, with made-up GPUs, for any test that needs one.

from slurm_cluster import slurm_cluster

@pytest.fixture(scope="module")
def slurm():
    with slurm_cluster(gpus={"a100": 4}) as cluster:
        yield cluster
"""

import getpass
import ipaddress
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "scontrol", "sinfo")
CONFIG = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={root}/munge.socket
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SlurmdParameters=config_overrides
EnforcePartLimits=ALL
GresTypes=gpu,scratch
NodeName=localhost NodeAddr=127.0.0.1 CPUs={cpus} RealMemory={memory_mb} Gres={gres}scratch:100
PartitionName=main Nodes=localhost Default=YES State=UP
"""


@dataclass(frozen=True)
class SlurmCluster:
    env: dict[str, str]
    """In which Slurm's commands reach this cluster, and no other."""

    def run(self, *command):
        return subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=120)


@contextmanager
def slurm_cluster(*, gpus=None, cpus=32, memory_mb=256_000):
    """`gpus` is a count for each type. Skips the test where Slurm is not installed."""
    if absent := [name for name in PROGRAMS if not shutil.which(name, path=PATH)]:
        pytest.skip(f"needs {absent[0]}, as from Debian's slurm-wlm")
    on_loopback = _on_loopback()
    with ExitStack() as stack:
        # Not under pytest's folder, since a socket's path must be short.
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        _configure(root, gpus or {}, cpus, memory_mb)
        cluster = SlurmCluster({"PATH": PATH, "SLURM_CONF": str(root / "slurm.conf")})
        log = stack.enter_context((root / "log").open("w"))

        def start(*command):
            daemon = subprocess.Popen(command, env=cluster.env, stdout=log, stderr=log)
            stack.callback(_stop, daemon)

        def wait_for(is_ready):
            deadline = time.monotonic() + 60
            while not is_ready():
                assert time.monotonic() < deadline, (root / "log").read_text()
                time.sleep(0.2)

        files = ("socket", "key-file", "pid-file", "seed-file")
        start("munged", "--foreground", "--force", *(f"--{f}={root}/munge.{f}" for f in files))
        wait_for((root / "munge.socket").exists)
        start(*on_loopback, "slurmctld", "-D")
        start(*on_loopback, "slurmd", "-D", "-N", "localhost")
        wait_for(lambda: cluster.run("sinfo", "--noheader", "--format=%T").stdout == "idle\n")
        stack.callback(cluster.run, "scancel", f"--user={getpass.getuser()}")
        yield cluster


def _on_loopback():
    """The daemons listen at the address of the host's name, so that is made localhost."""
    rename = ["sh", "-c", 'hostname localhost && exec "$@"', "sh"]
    prefix = ["unshare", "--uts", *rename]
    if shutil.which("unshare") and not subprocess.run([*prefix, "true"]).returncode:
        return prefix
    hosts = Path("/etc/hosts").read_text().splitlines()
    own = [line.split()[0] for line in hosts if socket.gethostname() in line.split("#")[0].split()]
    if not own or not all(ipaddress.ip_address(address).is_loopback for address in own):
        pytest.skip("cannot keep Slurm on loopback without root")
    return []


def _configure(root, gpus, cpus, memory_mb):
    for folder in ("state", "spool"):
        (root / folder).mkdir()
    (root / "munge.key-file").write_bytes(os.urandom(128))
    (root / "munge.key-file").chmod(0o600)
    lines = ["Name=scratch Count=100"]
    for kind, count in gpus.items():
        for number in range(count):
            (device := root / f"{kind}-{number}").touch()
            lines.append(f"Name=gpu Type={kind} File={device}")
    (root / "gres.conf").write_text("\n".join(lines) + "\n")
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        ports = [one.getsockname()[1], two.getsockname()[1]]
    gres = "".join(f"gpu:{kind}:{count}," for kind, count in gpus.items())
    (root / "slurm.conf").write_text(
        CONFIG.format(
            root=root,
            ports=ports,
            user=getpass.getuser(),
            cpus=cpus,
            memory_mb=memory_mb,
            gres=gres,
        )
    )


def _stop(daemon):
    daemon.terminate()
    try:
        daemon.wait(20)
    except subprocess.TimeoutExpired:
        daemon.kill()
        daemon.wait()
