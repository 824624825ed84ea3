"""What `elastic doctor` found."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from elastic.profiler import Check
from elastic.report import terminal

_STYLES = {"ok": "", "warning": "yellow", "problem": "bold red"}


def print_checks(checks: Sequence[Check]) -> None:
    """What holds on several nodes is said once."""
    nodes_of = defaultdict(list)
    for check in checks:
        nodes_of[replace(check, node=0)].append(str(check.node))
    all_nodes = len({check.node for check in checks})
    for check, nodes in nodes_of.items():
        where = f" (node {', '.join(nodes)})" * (
            len(nodes) < all_nodes and check.subject != "all-reduce"
        )
        terminal.say(
            f"{check.status:8}{check.subject}: {check.finding}{where}", _STYLES[check.status]
        )
        if check.fix:
            terminal.say(f"{'':8}Fix: {check.fix}")
    problems = sum(check.status == "problem" for check in nodes_of)
    terminal.say(f"Problems: {problems}." if problems else "No problem was found.", "bold")
