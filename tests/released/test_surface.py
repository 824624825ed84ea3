"""A program written against a release keeps working. Never edit or regenerate a pinned file."""

import json
from pathlib import Path

import pytest
from surface import FITS, WORKER_COMMANDS, command_surface, json_keys, python_surface

RELEASES = {
    path.stem: json.loads(path.read_text()) for path in Path(__file__).parent.glob("*.json")
}


def each(part):
    return pytest.mark.parametrize(
        ("name", "released"),
        [
            pytest.param(
                name,
                released,
                id=f"{release} {name[:30]}",
                marks=[pytest.mark.slow] * (name in WORKER_COMMANDS),
            )
            for release, surface in RELEASES.items()
            for name, released in surface[part].items()
        ],
    )


def takes_every_call(now, released):
    def positional(words):
        stars = [at for at, word in enumerate(words) if word.startswith("*")]
        return [word.rstrip("=") for word in words[: min(stars, default=None)]]

    now, released = now.split(), released.split()
    return (
        positional(now)[: len(positional(released))] == positional(released)
        and all(word in now or f"{word}=" in now for word in released if word != "*")
        and all(word in released or word.endswith("=") or word[0] == "*" for word in now)
    )


@pytest.mark.parametrize(
    ("now", "is_kept"),
    [
        ("a b= * c=", True),
        ("a= b= d= c= **more", True),
        ("a d= b= * c=", False),
        ("a * b= c=", False),
        ("a b * c=", False),
        ("a b=", False),
        ("a b= * c= d", False),
    ],
)
def test_what_counts_as_keeping_a_signature(now, is_kept):
    assert takes_every_call(now, "a b= * c=") == is_kept


@each("python")
def test_names_and_arguments(name, released):
    surface = python_surface(name)
    assert set(released) <= set(surface)
    for public, before in released.items():
        now = surface[public]
        assert takes_every_call(now.get("call", ""), before.get("call", "")), public
        assert now.get("unpacks_as") == before.get("unpacks_as"), public
        assert set(now.get("must_define", ())) <= set(before.get("must_define", ())), public
        for member, call in before.get("members", {}).items():
            assert member in now["members"], public
            assert not call or takes_every_call(now["members"][member], call), (public, member)


@each("commands")
def test_flags(name, released):
    now = command_surface()[name]
    for flag, values in released["flags"].items():
        takes = now["flags"][flag]
        assert bool(takes) == bool(values), flag
        assert takes == "VALUE" or set(values.split()) <= set(takes.split()), flag
    assert set(now["required"]) <= set(released["required"])
    assert len(now["arguments"]) >= len(released["arguments"])
    assert sum(now["arguments"]) <= sum(released["arguments"])


@each("json")
def test_json_keys(name, released):
    for line in FITS if name.startswith(("show", "predict", "advise")) else ():
        json_keys(line)
    assert set(released) - set(json_keys(name)) == set()
