"""A reader can tell the classes apart, and each keeps its fields to itself."""

import ast
from collections import Counter
from pathlib import Path

SOURCES = sorted((Path(__file__).parents[1] / "elastic").rglob("*.py"))
RELEASED_TWINS = {"Estimate", "Settings"}
NAMED_TUPLES = {"_asdict", "_field_defaults", "_fields", "_replace"}


def nodes_of(paths, kind):
    return [
        (p, n) for p in paths for n in ast.walk(ast.parse(p.read_text())) if isinstance(n, kind)
    ]


def test_no_two_classes_share_a_name():
    names = Counter(node.name for _, node in nodes_of(SOURCES, ast.ClassDef))
    assert {name for name, count in names.items() if count > 1} == RELEASED_TWINS


def test_the_scheduler_and_its_users_read_no_private_field_of_another():
    paths = [
        p for p in SOURCES if {"sched", "sim", "compare", "audit", "bench"} & set(p.parts[-4:])
    ]
    assert not [
        f"{path.name}: {ast.unparse(node)}"
        for path, node in nodes_of(paths, ast.Attribute)
        if node.attr.startswith("_")
        and not node.attr.startswith("__")
        and node.attr not in NAMED_TUPLES
        and ast.unparse(node.value) not in ("self", "cls", "super()")
    ]
