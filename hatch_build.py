"""Compiles the one C file. If that fails the install goes on, and operators are timed stepwise."""

import os
import shlex
import subprocess
import sysconfig
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE = Path("runtime/backends/litert/clock.c")
LIBRARY = SOURCE.with_name("libclock.so")


class ClockHook(BuildHookInterface):
    def initialize(self, version, build_data):
        library = Path(self.root, LIBRARY)
        draft = library.with_name(
            f"libclock.{os.getpid()}.so"
        )  # a running process may have the old one mapped
        compiler = shlex.split(os.environ.get("CC") or "cc")
        try:
            subprocess.run(
                [*compiler, "-O2", "-shared", "-fPIC", SOURCE, "-o", draft], cwd=self.root, check=True
            )
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(
                f"optap is built without its clock, and will time LiteRT stepwise: {error}"
            )
            return
        draft.replace(library)
        if version != "editable":
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(artifacts=[LIBRARY.as_posix()], pure_python=False, tag=f"py3-none-{platform}")
