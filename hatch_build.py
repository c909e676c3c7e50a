"""Compiles each engine's clock. If that fails the install goes on, and optap says later what it lacks."""

import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import mac_platforms

# With -fexceptions, a clock's cleanup also runs when an engine's C++ exception passes through it.
FLAGS = "-O2", "-fexceptions", "-shared", "-fPIC", "-pthread"

# The first bytes of a 64-bit library, and the codes that its header has for each processor.
ELF, ELF_MACHINES = b"\x7fELF\x02\x01", {62: "x86_64", 183: "aarch64"}
MACH_O, MACH_O_MACHINES = b"\xcf\xfa\xed\xfe", {7: "x86_64", 12: "arm64"}


def platform_of(library):
    """Return a library's platform tag. Python's own is wrong for universal2, and for a cross compiler."""
    header = library.read_bytes()
    if header.startswith(ELF) and (machine := ELF_MACHINES.get(int.from_bytes(header[18:20], "little"))):
        return f"linux_{machine}"
    if header.startswith(MACH_O) and (machine := MACH_O_MACHINES.get(header[4])):
        return next(mac_platforms(arch=machine))  # this release of macOS, which the compiler builds for
    raise ValueError("the compiler's target is not Linux or macOS on x86-64 or 64-bit Arm")


class ClockHook(BuildHookInterface):
    def initialize(self, version, build_data):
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
