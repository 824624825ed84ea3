"""What a program that follows the manual can rely on, as data.

To pin a release, bring `documented.toml` up to date, and run `python surface.py > COMMIT.json`.
"""

import importlib
import inspect
import io
import json
import re
import shlex
import tempfile
import tomllib
from contextlib import chdir, redirect_stdout, suppress
from pathlib import Path

import typer

from elastic.cli import app

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
FITS = ["fit EXAMPLES/timings.csv --parameters 25M", "fit EXAMPLES/one-gpu.csv"]
JSON_COMMANDS = [
    *FITS,
    "show",
    "show timings",
    "show timings one-gpu",
    "predict timings --at EXAMPLES/points.csv",
    "plan --candidates EXAMPLES/points.csv --count 2",
    "advise timings",
    "advise timings one-gpu",
    "inspect EXAMPLES/sacct.txt",
    "cluster EXAMPLES/campus.txt",
    "audit EXAMPLES/campus.txt --cluster EXAMPLES/cluster.toml --buy 8 --workers 1",
    "replay EXAMPLES/sacct.txt",
    "run EXAMPLES/jobs.toml --gpus 2 --dry-run",
    "compare EXAMPLES/sacct.txt --gpus 32 --seeds 1 --mix even --elastic-share 1,0.5 --workers 1",
    "compare EXAMPLES/campus.txt --cluster EXAMPLES/cluster.toml --cluster EXAMPLES/cluster.toml"
    " --workers 1",
    "generate --like EXAMPLES/sacct.txt --out jobs.csv",
    "size EXAMPLES/usage.csv --ladder",
    "bench --classes queries --hours 0.2 --seeds 2 --agents spark,planner --workers 1",
]
WORKER_COMMANDS = [
    "doctor",
    "profile --model shufflenet_v2_x0_5 --dataset cifar100 --device cpu --gpus 2 --batch-sizes 2",
]
# Their keys are the user's names.
_MAPS = ("jobs_by_profile", "skipped_by_reason", "refused_by_reason")


def described(thing, members):
    """A function's signature, or these members of a class, in the form of a pin."""
    if not inspect.isclass(thing):
        return {"call": _signature(thing)} if callable(thing) else {}
    found = {"members": {name: _member(thing, name) for name in members if _has(thing, name)}}
    if inspect.isabstract(thing):
        found["must_define"] = sorted(thing.__abstractmethods__)
    return found


def _has(kind, name):
    """Whether instances have this member: on the class, as a field, or set by a method."""
    if hasattr(kind, name):
        return True
    for base in kind.__mro__:
        if name in inspect.get_annotations(base):
            return True
        with suppress(OSError, TypeError):  # a built-in or compiled class has no source
            if re.search(rf"\bself\.{name}\b", inspect.getsource(base)):
                return True
    return False


def _member(kind, name):
    """A method's signature, or None for a field or a property."""
    member = kind if name == "__init__" else getattr(kind, name, None)
    return _signature(member) if callable(member) else None


def _signature(function):
    """As `a b= * c d= **kwargs`, where `=` marks a default."""
    words = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind == parameter.KEYWORD_ONLY and not {"*", "*args"} & set(words):
            words.append("*")
        if parameter.kind == parameter.VAR_POSITIONAL:
            words.append("*args")
        elif parameter.kind == parameter.VAR_KEYWORD:
            words.append("**kwargs")
        elif parameter.default is not parameter.empty:
            words.append(f"{parameter.name}=")
        elif parameter.name != "self":
            words.append(parameter.name)
    return " ".join(words)


def python_surface():
    """Everything in `documented.toml`, by module and name."""
    documented = tomllib.loads(Path(__file__).with_name("documented.toml").read_text())
    surface = {}
    for module_name, names in documented.items():
        module = importlib.import_module(module_name)
        surface[module_name] = {}
        for name, members in names.items():
            found = described(getattr(module, name), members.split())
            assert list(found.get("members", ())) == members.split(), f"{name} lacks a member"
            surface[module_name][name] = found
    return surface


def command_surface(command=None, name="elastic"):
    command = command or typer.main.get_command(app)
    options = [p for p in command.params if p.param_type_name == "option"]
    found = {
        name: {
            "flags": {
                flag: _values(p, command) for p in options for flag in (*p.opts, *p.secondary_opts)
            },
            "required": sorted(p.opts[0] for p in options if p.required),
            "arguments": [p.required for p in command.params if p not in options],
        }
    }
    for word, inner in getattr(command, "commands", {}).items():
        found |= command_surface(inner, f"{name} {word}")
    return found


def _values(option, command):
    choices = re.search(r"\w[\w-]*(\|[\w-]+)+", option.get_help_record(typer.Context(command))[0])
    return "" if option.is_flag else choices[0].replace("|", " ") if choices else "VALUE"


def json_keys(line):
    """Each as a path, such as `choices[].cost.low`. The command runs in the current folder."""
    words = [word.replace("EXAMPLES", str(EXAMPLES)) for word in shlex.split(line)]
    with redirect_stdout(io.StringIO()) as output:
        app([*words, "--json"], obj=words, standalone_mode=False)
    return sorted(set(_paths(json.loads(output.getvalue()), "")))


def _paths(content, above):
    if isinstance(content, list):
        for item in content:
            yield from _paths(item, above + "[]")
    elif isinstance(content, dict) and not above.endswith(_MAPS):
        for key, value in content.items():
            yield (path := f"{above}.{key}".lstrip("."))
            yield from _paths(value, path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        pin = {
            "python": python_surface(),
            "commands": command_surface(),
            "json": {line: json_keys(line) for line in JSON_COMMANDS + WORKER_COMMANDS},
        }
    print(json.dumps(pin, indent=1))
