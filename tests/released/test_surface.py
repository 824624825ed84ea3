"""A program that follows a release's manual keeps working. Never edit or regenerate a pin."""

import importlib
import json
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
from surface import FITS, WORKER_COMMANDS, command_surface, described, json_keys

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
                marks=pytest.mark.slow if name in WORKER_COMMANDS else (),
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
        ("a= b= d= c= **kwargs", True),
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
    module = importlib.import_module(name)
    for public, before in released.items():
        members = before.get("members", {})
        now = described(getattr(module, public), members)
        assert takes_every_call(now.get("call", ""), before.get("call", "")), public
        assert set(now.get("must_define", ())) <= set(before.get("must_define", ())), public
        for member, signature in members.items():
            where = f"{public}.{member}"
            assert member in now["members"], f"{where} is gone"
            if signature is None:
                assert now["members"][member] is None, f"{where} has become a method"
            else:
                assert now["members"][member] is not None, f"{where} is no longer a method"
                assert takes_every_call(now["members"][member], signature), where


@pytest.fixture(scope="module")
def commands():
    return command_surface()


@each("commands")
def test_flags(name, released, commands):
    now = commands[name]
    for flag, values in released["flags"].items():
        takes = now["flags"][flag]
        assert bool(takes) == bool(values), flag
        assert takes == "VALUE" or set(values.split()) <= set(takes.split()), flag
    assert set(now["required"]) <= set(released["required"])
    assert len(now["arguments"]) >= len(released["arguments"])
    assert sum(now["arguments"]) <= sum(released["arguments"])


@pytest.fixture(scope="module")
def fitted_profiles(tmp_path_factory):
    """The folder of profiles that `FITS` make, for the commands that name one."""
    folder = tmp_path_factory.mktemp("fitted")
    with chdir(folder):
        for line in FITS:
            json_keys(line)
    return folder / "profiles"


@each("json")
def test_json_keys(name, released, fitted_profiles):
    if name.startswith(("show", "predict", "advise")):
        shutil.copytree(fitted_profiles, "profiles")
    assert set(released) - set(json_keys(name)) == set()
