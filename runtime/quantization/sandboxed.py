"""What runs inside a Sandbox's process."""

from __future__ import annotations

import ctypes
import faulthandler
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_PR_SET_PDEATHSIG = 1
_WALL_TIME_PER_CPU_TIME = 60


def serve(parent_pid: int) -> None:
    """Answer the requests on stdin until it closes. What anyone prints goes to stderr, which is a file."""
    _end_with(parent_pid)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    replies.write(b"\0ready\n")

    def reply(kind: str, value: object) -> None:
        replies.write(pickle.dumps((kind, value), pickle.HIGHEST_PROTOCOL))
        replies.flush()

    held = None
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        kind, function, arguments, has_progress = pickle.load(sys.stdin.buffer)
        options: dict[str, Any] = {"progress": lambda *step: reply("progress", step)} if has_progress else {}
        try:
            if kind == "make":
                held = function(*arguments)
            reply("returned", None if kind == "make" else function(held, *arguments, **options))
        except Exception as error:
            reply("raised", _portable(error))


@contextmanager
def time_limit(cpu_s: float) -> Iterator[None]:
    """End this process if the block takes more processor time, or is stuck without taking any.

    Processor time does not grow on a busy machine. Neither timer needs Python to be running.
    """
    faulthandler.dump_traceback_later(cpu_s * _WALL_TIME_PER_CPU_TIME, exit=True, file=2)
    if hasattr(signal, "setitimer"):
        signal.setitimer(signal.ITIMER_PROF, cpu_s)
    try:
        yield
    finally:
        if hasattr(signal, "setitimer"):
            signal.setitimer(signal.ITIMER_PROF, 0)
        faulthandler.cancel_dump_traceback_later()


def _portable(error: Exception) -> Exception:
    """Return the error, or a stand-in if pickle cannot carry it."""
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note("In the sandbox:\n" + "".join(traceback.format_tb(error.__traceback__)))
    return copy


def _end_with(parent_pid: int) -> None:
    """Also leave no core dump, since a crash here is expected and handled."""
    if sys.platform == "win32":
        return  # it ends when it finds its pipe closed
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        os._exit(1)

    if sys.platform != "linux":
        threading.Thread(target=watch, daemon=True).start()
