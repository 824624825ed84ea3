"""Compile the replay's inner loops into the install, if this machine can."""

import subprocess
import sys

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileHook(BuildHookInterface):
    def initialize(self, version, build_data):
        if subprocess.run([sys.executable, "-m", "elastic.compiled"], cwd=self.root).returncode:
            self.app.display_warning("Nothing was compiled. Replays will work, at half the speed.")
        elif version != "editable":
            build_data["artifacts"].append("/elastic/compiled/built-*/")
            build_data.update(pure_python=False, infer_tag=True)
