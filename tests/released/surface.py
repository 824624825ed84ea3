"""What a program can rely on, as data. At a release, `python surface.py > COMMIT.json` pins it."""

import importlib
import inspect
import io
import json
import re
import shlex
import tempfile
from contextlib import chdir, redirect_stdout, suppress
from pathlib import Path

import pydantic
import typer

from elastic import compiled
from elastic.cli import app

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
MODULES = [
    "elastic",
    "elastic.bench",
    "elastic.bench.env",
    "elastic.compare",
    "elastic.fit",
    "elastic.profiler",
    "elastic.profiler.lightning",
    "elastic.profiles",
    "elastic.report.html",
    "elastic.sched",
    "elastic.sizing",
    "elastic.traces",
]
FITS = ["fit EXAMPLES/timings.csv --parameters 25M", "fit EXAMPLES/one-gpu.csv"]
JSON_COMMANDS = [
    *FITS,
    "show",
    "show timings",
    "predict timings --at EXAMPLES/points.csv",
    "plan --candidates EXAMPLES/points.csv --count 2",
    "advise timings",
    "inspect EXAMPLES/sacct.txt",
    "replay EXAMPLES/sacct.txt",
    "compare EXAMPLES/sacct.txt --gpus 32 --seeds 1 --mix even --elastic-share 1,0.5 --workers 1",
    "generate --like EXAMPLES/sacct.txt --out jobs.csv",
    "size EXAMPLES/usage.csv --ladder",
    "bench --classes queries --hours 0.2 --seeds 2 --agents spark,planner --workers 1",
]
WORKER_COMMANDS = [
    "doctor",
    "profile --model shufflenet_v2_x0_5 --dataset cifar100 --device cpu --gpus 2 --batch-sizes 2",
]
# Their keys are the user's names.
_MAPS = ("jobs_by_profile", "skipped_by_reason")
# The manual says that their fields are not public.
_OPAQUE = ("Usage",)


def python_surface(module_name):
    module = importlib.import_module(module_name)
    return {name: _described(getattr(module, name)) for name in module.__all__}


def _described(thing):
    if inspect.isfunction(thing):
        return {"call": _parameters(thing)}
    if not inspect.isclass(thing) or thing.__name__ in _OPAQUE:
        return {}
    found = {"members": {}}
    for base in reversed(thing.__mro__):
        if base.__module__.startswith("elastic"):
            found["members"] |= _members(base)
    if issubclass(thing, tuple):
        found["unpacks_as"] = list(thing._fields)
    if inspect.isabstract(thing):
        found["must_define"] = sorted(thing.__abstractmethods__)
    if not issubclass(thing, pydantic.BaseModel):  # whose arguments are its members
        with suppress(ValueError):  # an exception has no signature
            found["call"] = _parameters(thing)
    return found


def _members(kind):
    """Each method's parameters, and None for anything else."""
    is_compiled = kind.__module__ in compiled.MODULES  # then it has no source, and `vars` is whole
    source = "" if is_compiled else inspect.getsource(kind)
    assigned = re.findall(r"\bself\.(\w+)(?::[^=\n]+)? = ", source)
    members = dict.fromkeys(_public([*inspect.get_annotations(kind), *assigned, *vars(kind)]))
    for name in _public(vars(kind)):
        if inspect.isroutine(member := getattr(kind, name)) and callable(member):
            members[name] = _parameters(member)
    return members


def _public(names):
    return [name for name in names if not name.startswith(("_", "model_"))]


def _parameters(function):
    """As `a b= * c d= **e`, where `=` marks a default."""
    words = []
    for p in inspect.signature(function).parameters.values():
        if p.kind == p.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        words.append(stars + p.name + "=" * (p.default is not p.empty))
    return " ".join(words)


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
    choices = re.search(r"\w+(\|\w+)+", option.get_help_record(typer.Context(command))[0])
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
        surface = {
            "python": {module: python_surface(module) for module in MODULES},
            "commands": command_surface(),
            "json": {line: json_keys(line) for line in JSON_COMMANDS + WORKER_COMMANDS},
        }
    print(json.dumps(surface, indent=1))
