"""Keeps the engines' announcements out of a command's output.

The engines write straight to the process's stderr, and LiteRT has no switch for that. So a small process
reads that stream and passes on all other lines. Unlike a thread, it outlives an engine that aborts, whose
last words are the ones that matter.
"""

from __future__ import annotations

import functools
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from typing import ParamSpec

P = ParamSpec("P")

_STDERR = 2
_PATIENCE_S = 2

# A session of onnxruntime logs only if its options ask for that, so only the default logger is filtered.
_FILTER = r"""
import re, sys
chatter = re.compile(rb"(INFO|VERBOSE|WARNING): |.{0,60}\[[VIW]:onnxruntime:Default,")
for line in sys.stdin.buffer:
    if not chatter.match(line):
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()
"""


def without_chatter(command: Callable[P, None]) -> Callable[P, None]:
    """Wrap a command that runs a model in this process. What Python itself prints is not filtered."""

    @functools.wraps(command)
    def quiet(*arguments: P.args, **options: P.kwargs) -> None:
        if sys.stderr is None or sys.stderr is not sys.__stderr__:  # closed, or in a caller's hands
            return command(*arguments, **options)
        with _stderr_filtered():
            return command(*arguments, **options)

    return quiet


@contextmanager
def _stderr_filtered() -> Iterator[None]:
    sys.stderr.flush()
    with os.fdopen(os.dup(_STDERR), "w", 1, sys.stderr.encoding, "backslashreplace") as real:
        # In a session of its own, so that Ctrl-C does not reach it.
        reader = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _FILTER],
            stdin=subprocess.PIPE,
            stdout=real,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert reader.stdin
        with reader.stdin:
            os.dup2(reader.stdin.fileno(), _STDERR)
        try:
            with redirect_stderr(real):
                yield
        finally:
            os.dup2(real.fileno(), _STDERR)
            with suppress(subprocess.TimeoutExpired):  # a child of ours may still hold the pipe
                reader.wait(_PATIENCE_S)
