"""The manual's links lead somewhere, its examples run, and it lists the public names."""

import importlib
import inspect
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
PUBLIC = [
    "elastic",
    *(
        f"elastic.{m}"
        for m in (
            "estimate",
            "profiler",
            "profiles",
            "fit",
            "traces",
            "sched",
            "clusters",
            "compare",
            "audit",
            "bench",
            "bench.env",
            "live",
            "sizing",
            "report.html",
        )
    ),
]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def signature_of(function):
    """As docs/python.md shows it: with no annotations, and `...` for a default that is code."""
    words = []
    for one in inspect.signature(function).parameters.values():
        if one.kind is one.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        default = str(one.default) if isinstance(one.default, Path) else one.default
        shown = "" if default is one.empty else "=..." if callable(default) else f"={default!r}"
        stars = {one.VAR_POSITIONAL: "*", one.VAR_KEYWORD: "**"}.get(one.kind, "")
        words.append(stars + one.name + shown.replace("'", '"'))
    return f"{function.__name__}({', '.join(words)})"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([\w-]*)\)", page.read_text()):
        text = (page.parent / file if file else page).read_text(errors="replace")
        headings = {
            re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
            for title in re.findall(r"^#+ (.+)", text, re.M)
        }
        assert not anchor or anchor in headings, f"{file}#{anchor}"


def examples_of(page):
    """Each command that can be run in a clone, with the lines that the page shows it to print.

    A `console` block shows the output of the `sh` block before it, or of its own `$` lines. One of
    those with no output is only an illustration.
    """
    examples = []
    for language, block in re.findall(r"```(sh|console)\n(.*?)```", page.read_text(), re.S):
        for line in block.replace("\\\n", "").splitlines():
            if language == "sh" or line.startswith("$ "):
                examples.append((shlex.split(line.removeprefix("$ "), comments=True), [], language))
            elif line.strip() not in ("", "..."):
                examples[-1][1].append(line)
    return [(words, shown) for words, shown, language in examples if shown or language == "sh"]


def is_printed(line, output):
    """Whether the output has this line, but for its spacing and whatever `...` stands for."""
    pattern = ".*".join(r"\s+".join(map(re.escape, part.split())) for part in line.split("..."))
    return re.search(rf"^\s*{pattern}\s*$", output, re.M)


@pytest.mark.slow
@each_page
def test_examples_run_and_print_what_is_shown(page, elastic, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    shutil.copytree(ROOT / "examples", "examples")
    # Profiling takes minutes and has tests of its own, so a table stands in for its result.
    Path("profiles").mkdir()
    shutil.copy("examples/timings.csv", "profiles/resnet50-food101.measurements.csv")
    for words, shown in examples_of(page):
        if words[:1] == ["elastic"] and words[1] != "profile":
            result = elastic(*words[1:])
            assert result.status == 0, f"{words}: {result.err}"
            assert [line for line in shown if not is_printed(line, result.out)] == [], result.out
        else:
            assert not shown, f"nothing checks the output of {words}"
    for code in blocks(page, "python"):
        exec(code, {})


@pytest.mark.parametrize(
    ("page", "file"),
    [
        ("policies.md", "smallest_first.py"),
        ("agents.md", "backlog_agent.py"),
        ("own-models.md", "my_model.py"),
    ],
)
def test_an_example_is_shown_as_it_is(page, file):
    assert blocks(ROOT / "docs" / page, "python") == [(ROOT / "examples" / file).read_text()]


@pytest.mark.parametrize("module", PUBLIC)
def test_every_public_name_is_listed_and_each_function_has_its_signature(module):
    module, page = importlib.import_module(module), (ROOT / "docs" / "python.md").read_text()
    for name in module.__all__:
        thing = getattr(module, name)
        assert (signature_of(thing) if inspect.isfunction(thing) else f"`{name}`") in " ".join(
            page.split()
        )


@pytest.mark.parametrize("module", PUBLIC)
def test_every_public_class_and_function_is_explained(module):
    module, unexplained = importlib.import_module(module), []
    for name in module.__all__:
        thing = getattr(module, name)
        if inspect.isclass(thing) or inspect.isfunction(thing):
            text = thing.__doc__ or ""
            if not text or text.startswith(f"{name}("):  # which dataclasses make up
                unexplained.append(name)
        if inspect.isfunction(thing):
            arguments = inspect.signature(thing).parameters
            unexplained += [f"{name}({one})" for one in arguments if one not in text]
    assert unexplained == []
