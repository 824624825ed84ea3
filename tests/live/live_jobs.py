"""Entries for a jobs file."""

WAIT = "while [ ! -e free ]; do sleep 0.05; done"
CPU = "--device", "cpu"


def sh(name, script, **keys):
    return {"name": name, "command": ["sh", "-c", script], **keys}
