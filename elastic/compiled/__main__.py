"""Compile the replay's inner loops with mypyc, unless that is done, and delete older builds."""

import shutil
from contextlib import chdir
from tempfile import TemporaryDirectory

from mypyc.build import mypycify
from setuptools import Distribution

from elastic.compiled import LIBRARY, MODULES, PACKAGE, folder


def build() -> None:
    """Compile `MODULES` in a scratch folder, and move the result to `folder()`."""
    sources = [name.replace(".", "/") + ".py" for name in MODULES]
    # Only our own types matter, and an install builds with no dependencies at hand.
    options = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
    with TemporaryDirectory() as scratch, chdir(scratch):
        shutil.copytree(PACKAGE, "elastic", ignore=shutil.ignore_patterns("built-*", "*.pyc"))
        extensions = mypycify([*options, *sources], group_name=LIBRARY, opt_level="3")
        for extension in extensions:
            # Fused arithmetic rounds differently, and decisions must not depend on the build.
            extension.extra_compile_args.append("-ffp-contract=off")
            # So that the modules call each other directly, and small functions are inlined.
            extension.extra_compile_args += ["-fvisibility=hidden", "-fno-plt"]
        distribution = Distribution({"ext_modules": extensions, "packages": []})
        distribution.get_command_obj("build_ext").build_lib = "built"
        distribution.run_command("build_ext")
        for older in folder().parent.glob("built-*"):
            shutil.rmtree(older)
        # In two steps, so that a folder of the right name is always whole.
        shutil.move("built", partial := folder().with_suffix(".partial"))
        partial.rename(folder())


if __name__ == "__main__" and not folder().is_dir():
    build()
