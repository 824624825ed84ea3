"""A real Slurm on loopback, with made-up GPUs, for any test that needs one.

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
ACCOUNTING_PROGRAMS = ("slurmdbd", "sacctmgr", "mariadbd", "mariadb-install-db")
CONFIG = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={root}/munge.socket
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool/%n
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd-%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SlurmdParameters=config_overrides
EnforcePartLimits=ALL
GresTypes=gpu,scratch
"""
ACCOUNTING = """\
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePort={port}
AccountingStoragePass={root}/munge.socket
AccountingStorageEnforce=associations,limits
AccountingStorageTRES=gres/gpu
"""
DATABASE = """\
AuthInfo=socket={root}/munge.socket
CommunicationParameters=NoInAddrAny
DbdHost=localhost
DbdAddr=127.0.0.1
DbdPort={port}
SlurmUser={user}
PidFile={root}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StoragePort={sql_port}
StorageUser={user}
"""


@dataclass(frozen=True)
class SlurmCluster:
    env: dict[str, str]
    """In which Slurm's commands reach this cluster, and no other."""

    def run(self, *command):
        return subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=120)


@contextmanager
def slurm_cluster(*, gpus=None, partitions=None, accounts=None, settings=""):
    """`gpus` is a node's count for each type, and `partitions` each one's count of nodes.

    With `accounts`, each a name and its limits, there is a database too. Skips the test where
    Slurm is not installed.
    """
    partitions = partitions or {"main": 1}
    programs = PROGRAMS + ACCOUNTING_PROGRAMS if accounts else PROGRAMS
    if absent := [name for name in programs if not shutil.which(name, path=PATH)]:
        pytest.skip(f"needs {absent[0]}, as from Debian's slurm-wlm")
    on_loopback = _on_loopback()
    with ExitStack() as stack:
        # Not under pytest's folder, since a socket's path must be short.
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        root.chmod(0o755)  # so that other users can submit
        nodes, sql_port = _configure(root, gpus or {}, partitions, bool(accounts), settings)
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
        if accounts:
            own = "--no-defaults", f"--datadir={root}/sql", f"--user={getpass.getuser()}"
            own += (f"--tmpdir={root}",)  # or servers that start together delete each other's files
            assert not cluster.run("mariadb-install-db", *own, "--skip-test-db").returncode
            listen = "--bind-address=127.0.0.1", f"--port={sql_port}", f"--socket={root}/sql.socket"
            start("mariadbd", *own, *listen, "--skip-grant-tables")
            wait_for((root / "sql.socket").exists)
            start(*on_loopback, "slurmdbd", "-D")
            wait_for(lambda: not cluster.run("sacctmgr", "-i", "add", "cluster", "test").returncode)
            for name in accounts:
                cluster.run("sacctmgr", "-i", "add", "account", name)
                cluster.run("sacctmgr", "-i", "add", "user", getpass.getuser(), f"account={name}")
        start(*on_loopback, "slurmctld", "-D")
        for node in nodes:
            start(*on_loopback, "slurmd", "-D", "-N", node)
        wait_for(lambda: cluster.run("sinfo", "--noheader", "--format=%T").stdout == "idle\n")
        # Only now does the database know of GPUs.
        for name, limits in (accounts or {}).items():
            if limits:
                assert not cluster.run(
                    "sacctmgr", "-i", "modify", "account", name, "set", limits
                ).returncode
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


def _configure(root, gpus, partitions, has_accounts, settings):
    """Gives the nodes' names, and the port for the database."""
    nodes = {f"{name}{at}": name for name, count in partitions.items() for at in range(count)}
    for folder in ("state", *(f"spool/{node}" for node in nodes)):
        (root / folder).mkdir(parents=True)
    (root / "munge.key-file").write_bytes(os.urandom(128))
    (root / "munge.key-file").chmod(0o600)
    lines = ["Name=scratch Count=100"]
    for kind, count in gpus.items():
        for number in range(count):
            (device := root / f"{kind}-{number}").touch()
            lines.append(f"Name=gpu Type={kind} File={device}")
    (root / "gres.conf").write_text("\n".join(lines) + "\n")
    with ExitStack() as stack:
        servers = (socket.create_server(("127.0.0.1", 0)) for _ in range(3 + len(nodes)))
        ports = [stack.enter_context(server).getsockname()[1] for server in servers]

    facts = {"root": root, "user": getpass.getuser(), "ports": ports, "port": ports[1]}
    accounting = ACCOUNTING.format(**facts) if has_accounts else ""
    config = CONFIG.format(**facts) + accounting + settings + "\n"
    gres = "".join(f"gpu:{kind}:{count}," for kind, count in gpus.items())
    for node, port in zip(nodes, ports[3:], strict=True):
        config += f"NodeName={node} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port} "
        config += f"CPUs=32 RealMemory=256000 Gres={gres}scratch:100\n"
    for name in partitions:
        own = ",".join(node for node in nodes if nodes[node] == name)
        config += f"PartitionName={name} Nodes={own} Default=YES DefMemPerCPU=100\n"
    (root / "slurm.conf").write_text(config)
    (root / "slurmdbd.conf").write_text(DATABASE.format(**facts, sql_port=ports[2]))
    (root / "slurmdbd.conf").chmod(0o600)
    return list(nodes), ports[2]


def _stop(daemon):
    daemon.terminate()
    try:
        daemon.wait(20)
    except subprocess.TimeoutExpired:
        daemon.kill()
        daemon.wait()
