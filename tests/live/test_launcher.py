"""The address that a job's first node gives the others."""

import socket

import pytest

from elastic.live import launcher

ROUTES = {"self": "127.0.0.1", "peer": "10.0.0.7", "unknown": None}


@pytest.mark.parametrize(
    ("by_slurm", "nodes", "published"),
    [
        ("10.0.0.5", ["self", "peer"], "10.0.0.5"),
        ("127.0.1.1", ["self", "peer"], "10.0.0.7"),
        ("127.0.1.1", ["self", "unknown"], socket.gethostname()),
        ("127.0.1.1", ["self", "self"], "127.0.0.1"),
    ],
)
def test_it_is_the_loopback_only_on_one_machine(monkeypatch, by_slurm, nodes, published):
    monkeypatch.setenv("SLURM_LAUNCH_NODE_IPADDR", by_slurm)
    monkeypatch.setenv("SLURM_JOB_NODELIST", "node[1-2]")
    monkeypatch.setattr(launcher.commands, "node_addresses", lambda _: nodes)
    monkeypatch.setattr(launcher, "address_towards", ROUTES.get)
    assert launcher.first_nodes_address() == published
