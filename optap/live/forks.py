"""Makes a fork wait while another thread imports, taps or attaches for optap.

A child would inherit half a module, and the lock of its import, without the thread that was to finish it.
`os.register_at_fork` comes too late for this wait. By then `logging` holds a lock that most imports need, and
an exception that a signal handler raises there is discarded.
"""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from optap.live.plumbing import unpatched

_MAX_WAIT_S = 30  # the thread may itself be waiting for the one that forks
_POLL_S = 0.002

_this_thread, _sleep = unpatched("_thread", "get_ident"), unpatched("time", "sleep")


class _Gate:
    def __init__(self) -> None:
        self.lock = unpatched("_thread", "RLock")()
        """A fork holds it, so that no work starts meanwhile."""
        self.work: dict[object, int] = {}
        """Each piece of work that is under way, with its thread."""
        self.is_installed = False

    def guarding(self, fork: Callable[[], Any]) -> Callable[[], Any]:
        @functools.wraps(fork)
        def wait_and_fork() -> Any:
            deadline_s = time.monotonic() + _MAX_WAIT_S
            while True:
                with self.lock:
                    if {*self.work.values()} <= {_this_thread()} or time.monotonic() >= deadline_s:
                        return fork()
                _sleep(_POLL_S)

        wait_and_fork.__module__ = "os"  # where pickle will look for it
        return wait_and_fork

    def after_fork(self) -> None:
        self.lock, self.work = unpatched("_thread", "RLock")(), {}


_GATE = _Gate()


def guard_forks() -> None:
    """Make `os.fork` and `os.forkpty` respect `forks_held_back`. It is safe to repeat."""
    was_installed, _GATE.is_installed = _GATE.is_installed, True
    if not was_installed and hasattr(os, "fork"):
        os.fork, os.forkpty = _GATE.guarding(os.fork), _GATE.guarding(os.forkpty)
        os.register_at_fork(after_in_child=_GATE.after_fork)


@contextmanager
def forks_held_back() -> Iterator[None]:
    """Other threads' forks wait for the end of the block. Any number of threads may be in such blocks."""
    token = object()
    try:
        with _GATE.lock:
            _GATE.work[token] = _this_thread()
        yield
    finally:
        _GATE.work.pop(token, None)
