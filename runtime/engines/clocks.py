"""Proves an engine's clock in a child process, before it touches the user's.

A clock rests on layouts in memory that its engine does not promise, so on an unknown build it might crash.
The verdict is remembered on disk, for that build of the engine and of the clock.
"""

from __future__ import annotations

import hashlib
import os
import platform
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from instrument import raise_if_interruption
from sinks.files import written_atomically

_ROOT = Path(__file__).resolve().parents[2]
_TIMEOUT_S = 120
_CRASH_NAMES = "SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT"
_CRASHES = {int(number): number.name for number in signal.Signals if number.name in _CRASH_NAMES}
_BEGAN, _HOLDS, _FAILS = "optap proof: began", "optap proof: holds", "optap proof: fails: "

# The verdict is printed, because a program that reaps all its children would take the exit status away.
_CHILD = f"""
import importlib, resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
module, sys.path[:] = sys.argv[1], sys.argv[2:]
prove = importlib.import_module(module).prove
print("\\n{_BEGAN}", flush=True)
try:
    prove()
except Exception as error:
    print("\\n{_FAILS}" + " ".join(f"{{type(error).__name__}}: {{error}}".split()), flush=True)
else:
    print("\\n{_HOLDS}", flush=True)
import os; os._exit(0)
"""


def why_unproved(module: str, clock: Path, engine_files: Sequence[Path]) -> str | None:
    """Return why a clock must not be used, or None if it may. Cache the answer: a first call takes seconds.

    `module` is the import name of a module whose function `prove()` times a small model and raises if
    anything is amiss. `clock` is the clock's library, and `engine_files` are those that it reaches into.
    """
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        return "the clock works only on Linux, on x86-64 and aarch64"
    if not clock.exists():
        return "optap was installed without a C compiler"
    if missing := [file for file in engine_files if not file.exists()]:
        return f"this build of the engine has no {missing[0].name}"
    try:
        remembered = _verdict_file(module, clock, engine_files)
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            return _reason(remembered.read_text(encoding="utf-8"))
        if not sys.executable or getattr(sys, "frozen", False):  # the child would be the application again
            return "the clock cannot be tried, since this program has no Python executable"
        verdict = _verdict_of_child(module)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise_if_interruption(error)
        return f"the clock could not be tried in a child process ({error})"
    if verdict is None:
        return "the process that tried the clock ended without a verdict"
    try:
        with written_atomically(remembered, overwrite=True) as draft:
            draft.write_text(verdict, encoding="utf-8")
    except OSError as error:  # on a read-only disk, each process proves the clock again
        raise_if_interruption(error)
    return _reason(verdict)


def _reason(verdict: str) -> str | None:
    if verdict == _HOLDS:
        return None
    return f"this build of the engine is not laid out as optap expects ({verdict.removeprefix(_FAILS)})"


def _verdict_file(module: str, clock: Path, engine_files: Sequence[Path]) -> Path:
    digest = hashlib.sha256(clock.read_bytes())
    for source in sorted(clock.parent.glob("clock*.py")):
        digest.update(source.read_bytes())
    for file in engine_files:
        status = file.stat()
        digest.update(repr((os.fspath(file), status.st_size, status.st_mtime_ns)).encode())
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(cache, "optap", "clocks", f"{module}-{digest.hexdigest()[:32]}")


def _verdict_of_child(module: str) -> str | None:
    """Return None if the child was killed from outside or never began, which says nothing of the clock."""
    paths = [os.fspath(_ROOT), *filter(None, sys.path)]
    child = subprocess.run(
        # With -I and -S, no start-up hook runs there: not the program's, and not that of `optap run`.
        [sys.executable, "-I", "-S", "-c", _CHILD, module, *paths],
        env={**os.environ, "ORT_DISABLE_TELEMETRY": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        errors="replace",
        timeout=_TIMEOUT_S,
    )
    lines = child.stdout.splitlines()
    if verdicts := [line for line in lines if line == _HOLDS or line.startswith(_FAILS)]:
        return verdicts[-1]
    if _BEGAN in lines and (crash := _CRASHES.get(-child.returncode)):
        return f"{_FAILS}it crashed with {crash}"
    return None
