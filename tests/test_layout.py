"""Each class keeps its fields to itself."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1] / "elastic"
SOURCES = sorted(ROOT.rglob("*.py"))
NAMED_TUPLES = {"_asdict", "_field_defaults", "_fields", "_replace"}


def nodes_of(paths, kind):
    return [
        (p, n) for p in paths for n in ast.walk(ast.parse(p.read_text())) if isinstance(n, kind)
    ]


def test_the_scheduler_and_its_users_read_no_private_field_of_another():
    paths = [
        p
        for p in SOURCES
        if {"sched", "compare", "audit", "bench"} & set(p.relative_to(ROOT).parts)
    ]
    assert not [
        f"{path.name}: {ast.unparse(node)}"
        for path, node in nodes_of(paths, ast.Attribute)
        if node.attr.startswith("_")
        and not node.attr.startswith("__")
        and node.attr not in NAMED_TUPLES
        and ast.unparse(node.value) not in ("self", "cls", "super()")
    ]
