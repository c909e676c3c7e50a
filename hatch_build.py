"""Compiles each engine's clock. If that fails the install goes on, and optap says later what it lacks."""

import os
import shlex
import subprocess
import sysconfig
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# With -fexceptions, a clock's cleanup also runs when an engine's C++ exception passes through it.
FLAGS = "-O2", "-fexceptions", "-shared", "-fPIC"


class ClockHook(BuildHookInterface):
    def initialize(self, version, build_data):
        sources = sorted(Path(self.root, "runtime").rglob("clock.c"))
        libraries = [library for source in sources if (library := self.compile(source))]
        if libraries and version != "editable":
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            artifacts = [library.relative_to(self.root).as_posix() for library in libraries]
            build_data.update(artifacts=artifacts, pure_python=False, tag=f"py3-none-{platform}")

    def compile(self, source):
        """Return the library that was built beside `source`, or None."""
        draft = source.with_name(
            f"libclock.{os.getpid()}.so"
        )  # a running process may have the old one mapped
        compiler = shlex.split(os.environ.get("CC") or "cc")
        try:
            subprocess.run([*compiler, *FLAGS, source, "-o", draft], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"optap is built without its clock for {source.parent.name}: {error}")
            return None
        return draft.replace(source.with_name("libclock.so"))
