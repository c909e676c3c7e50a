"""What `optap run --out` says when the program has ended."""

from __future__ import annotations

import os
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from optap.live.faults import ignored, say
from optap.live.isolation import ROOT
from optap.live.settings import outermost_pid, unobserved_environment

if TYPE_CHECKING:
    from subprocess import Popen

_FILE_CLOCK_LAG_S = 0.05
_POLL_S = 0.02
_SHORT_PROGRAM_S = 300
_SUMMARY_TIMEOUT_S = 20
_TOP_ROWS = 20
_STDERR = 2
_NO_MODEL = "the program ran no model that could be observed"
_SUMMARY = "import sys; sys.path.insert(0, sys.argv.pop(1)); from optap.cli import main; main()"


class Farewell:
    """Only the outermost Python process says it, and only once. Making it imports nothing."""

    def __init__(self, log: str) -> None:
        self._log = log
        self._start_s = time.time() - _FILE_CLOCK_LAG_S
        self._pid: int | None = outermost_pid()
        self._summary: Popen[bytes] | None = None

    def say(self, *, has_models: bool) -> None:
        """Say where the log is. Print its summary first, unless the program ran long or was told to stop."""
        if self._summary:  # a signal has come in the middle of it
            self._summary.kill()
        if self._pid != os.getpid():
            return
        self._pid = None
        import shlex
        from pathlib import Path

        from sinks.process.endings import is_terminated

        log = self._log
        if "://" in log:  # reading it back could hold up the exit
            from sinks.files import without_keys

            log = without_keys(log)
        elif not any(file.stat().st_mtime >= self._start_s for file in Path(log).glob("sources/*.arrow")):
            say(f"{'no run reached the log' if has_models else _NO_MODEL}, so nothing was recorded")
            return
        elif time.time() - self._start_s < _SHORT_PROGRAM_S and not is_terminated():
            self._print_summary()
        say(f"to read the log: optap summary {shlex.quote(log)}")

    def _print_summary(self) -> None:
        """It takes a process of its own, since this one is shutting down."""
        import subprocess

        from sinks.process.endings import is_terminated

        for stream in sys.stdout, sys.stderr:
            with ignored(AttributeError, OSError, ValueError, RuntimeError):
                stream.flush()
        command = [sys.executable, "-P", "-c", _SUMMARY, ROOT, "summary", self._log, "--top", str(_TOP_ROWS)]
        deadline_s = time.monotonic() + _SUMMARY_TIMEOUT_S
        self._summary = summary = subprocess.Popen(
            command, env=unobserved_environment(), stdin=subprocess.DEVNULL, stdout=_STDERR
        )
        try:
            with suppress(KeyboardInterrupt):  # which is meant for the summary: the program has ended
                while summary.poll() is None and not is_terminated() and time.monotonic() < deadline_s:
                    time.sleep(_POLL_S)
        finally:
            summary.kill()
            summary.wait()
