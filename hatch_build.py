"""Compiles each engine's clock. If that fails the install goes on, and optap says later what it lacks."""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# With -fexceptions, a clock's cleanup also runs when an engine's C++ exception passes through it.
FLAGS = "-O2", "-fexceptions", "-shared", "-fPIC", "-pthread"
ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
PLATFORM_OF_ELF_MACHINE = {62: "linux_x86_64", 183: "linux_aarch64"}


def platform_of(library):
    """Return a library's platform tag. It is read from the file, since CC may be a cross compiler."""
    header = library.read_bytes()[:20]
    platform = PLATFORM_OF_ELF_MACHINE.get(int.from_bytes(header[18:], "little"))
    if platform is None or not header.startswith(ELF_64_LITTLE_ENDIAN):
        raise ValueError("the clocks work only on x86-64 and aarch64")
    return platform


class ClockHook(BuildHookInterface):
    def initialize(self, version, build_data):
        if sys.platform != "linux":  # no clock works there, so the wheel is pure
            return
        # A wheel's clocks are built outside the tree, whose own may be in use or for another machine.
        self.scratch = tempfile.TemporaryDirectory()
        for source in sorted(Path(self.root, "runtime").rglob("clock.c")):
            library = source.with_name("libclock.so")
            if version == "editable":
                draft = source.with_name(f"libclock.{os.getpid()}.so")
                if self.compile(source, draft):
                    draft.replace(library)  # not written in place: a running process may have it mapped
                continue
            draft = Path(self.scratch.name, f"{source.parent.name}.so")
            if platform := self.compile(source, draft):
                build_data["force_include"][str(draft)] = library.relative_to(self.root).as_posix()
                # The clocks are loaded by ctypes and use nothing of Python's, so one wheel serves all.
                build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, version, build_data, artifact_path):
        if sys.platform == "linux":
            self.scratch.cleanup()

    def compile(self, source, library):
        """Build `library` and return its platform tag, or warn and return None."""
        compiler = shlex.split(os.environ.get("CC") or "cc")
        try:
            subprocess.run([*compiler, *FLAGS, source, "-o", library], check=True)
            return platform_of(library)
        except (OSError, ValueError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"optap is built without its clock for {source.parent.name}: {error}")
            library.unlink(missing_ok=True)
            return None
