"""What `elastic doctor` found."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from elastic.profiler import Check
from elastic.report import terminal

_STYLES = {"ok": "", "warning": "yellow", "problem": "bold red"}


def print_checks(checks: Sequence[Check]) -> None:
    """Print each check with its fix. One that holds on several nodes is printed once."""
    nodes_of = defaultdict(list)
    for check in checks:
        nodes_of[replace(check, node=0)].append(str(check.node))
    all_nodes = len({check.node for check in checks})
    for check, nodes in nodes_of.items():
        line = f"{check.status:8}{check.subject}: {check.finding}"
        if len(nodes) < all_nodes and check.subject != "all-reduce":
            line += f" (node {', '.join(nodes)})"
        terminal.say(line, _STYLES[check.status])
        if check.fix:
            terminal.say(f"{'':8}Fix: {check.fix}")
    problems = sum(check.status == "problem" for check in nodes_of)
    terminal.say(f"Problems: {problems}." if problems else "No problem was found.", "bold")
