import os
import shutil
import subprocess
import sys

import pytest

from elastic import compiled

pytestmark = pytest.mark.skipif(not compiled.folder().is_dir(), reason="run make compile")


@pytest.fixture
def clone(tmp_path):
    shutil.copytree(compiled.PACKAGE, tmp_path / "elastic")
    return tmp_path


def runs_source(clone, switch="1"):
    script = "import elastic.sched.sim.engine as engine; print(engine.__file__)"
    file = subprocess.check_output(
        [sys.executable, "-c", script],
        cwd=clone,
        env={**os.environ, "ELASTIC_COMPILED": switch},
        text=True,
    )
    assert file.startswith(str(clone))
    return file.strip().endswith(".py")


def test_a_build_is_used_unless_it_is_switched_off(clone):
    assert not runs_source(clone)
    assert runs_source(clone, switch="0")


def test_an_edit_takes_effect_with_no_new_build(clone):
    with (clone / "elastic/sched/placement.py").open("a") as stream:
        stream.write("EDITED = True\n")
    assert runs_source(clone)
