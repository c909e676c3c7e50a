"""Has the last word however a process ends, and lets it end as it would have."""

from __future__ import annotations

import atexit
import functools
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import NoReturn

from sinks.process.stop_signals import StopSignals

__all__ = ["call_at_end", "is_terminated"]


def call_at_end(finish: Callable[[], object]) -> None:
    """Call `finish` at exit, at `os._exit`, and before SIGTERM or SIGINT kills this process.

    The latest function is called first. It may be called again, even while it runs, since a signal can arrive
    during an exit. A forked child starts with no such functions.
    """
    _ENDINGS.add(finish)


def cancel_at_end(finish: Callable[[], object]) -> None:
    """Undo `call_at_end`. Once no function is left, the signals kill at once again."""
    _ENDINGS.remove(finish)


def is_terminated() -> bool:
    """Return whether a signal has told this process to stop since `call_at_end`, whoever handled it."""
    return _ENDINGS.signals.terminated_pid == os.getpid()


class _Endings:
    def __init__(self) -> None:
        self._pid = os.getpid()
        self._functions: dict[Callable[[], object], None] = {}
        self.signals = StopSignals(self._finish)
        self._has_exit_hook = False
        atexit.register(self._finish_at_exit)

    def add(self, finish: Callable[[], object]) -> None:
        if self._pid != os.getpid():
            self._pid, self._functions = os.getpid(), {}
        self._functions[finish] = None
        self._hook_into_exit()
        self.signals.catch()

    def remove(self, finish: Callable[[], object]) -> None:
        self._functions.pop(finish, None)
        if not self._functions:
            self.signals.release()

    def _finish(self) -> None:
        with ExitStack() as calls:  # which makes every call, even if one raises
            for function in list(self._functions) if self._pid == os.getpid() else ():
                calls.callback(function)

    def _finish_at_exit(self) -> None:
        try:
            self._finish()
        finally:
            self.signals.die_if_stopped()

    def _hook_into_exit(self) -> None:
        """Forked workers end with `os._exit`, which skips `atexit`."""
        had_hook, self._has_exit_hook = self._has_exit_hook, True
        if had_hook:
            return
        exit_now = os._exit

        @functools.wraps(exit_now)
        def finish_and_exit(status: int) -> NoReturn:
            try:
                self._finish_at_exit()
            finally:
                exit_now(status)

        finish_and_exit.__module__ = "os"  # where pickle will look for it
        os._exit = finish_and_exit


_ENDINGS = _Endings()
