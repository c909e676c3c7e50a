"""What `optap run --out` says when the program has ended."""

from __future__ import annotations

import shlex
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from optap.live.faults import say
from optap.live.isolation import ROOT
from optap.live.settings import unobserved_environment

_SHORT_PROGRAM_S = 300
_SUMMARY_TIMEOUT_S = 20
_TOP_ROWS = 20
_STDERR = 2
_SUMMARY = "import sys; sys.path.insert(0, sys.argv.pop(1)); from optap.cli import main; main()"


def say_farewell(log: str, start_s: float) -> None:
    """Print the log's summary to stderr, unless the program ran long. Then only say where the log is."""
    if "://" in log:  # reading it back could hold up the exit
        from sinks.files import without_keys

        say(f"to read the log: optap summary {shlex.quote(without_keys(log))}")
        return
    if not any(file.stat().st_mtime >= start_s for file in Path(log).glob("sources/*.arrow")):
        say("the program ran no model that could be observed, so nothing was recorded")
        return
    if time.time() - start_s < _SHORT_PROGRAM_S:
        for stream in sys.stdout, sys.stderr:
            with suppress(AttributeError, OSError, ValueError, RuntimeError):
                stream.flush()
        # In a process of its own, since this one is shutting down or inside a signal handler.
        with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            subprocess.run(
                [sys.executable, "-P", "-c", _SUMMARY, ROOT, "summary", log, "--top", str(_TOP_ROWS)],
                env=unobserved_environment(),
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,
                timeout=_SUMMARY_TIMEOUT_S,
            )
    say(f"to read the log: optap summary {shlex.quote(log)}")
