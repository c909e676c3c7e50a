"""Threads of the operating system, even where gevent has turned Python's threads into greenlets.

All greenlets of a thread stop while one of them waits for the disk, so a writer must not be one.
"""

from __future__ import annotations

import importlib
import signal
import sys
import time
from _queue import Empty, SimpleQueue  # gevent replaces the one in `queue`, but not this
from collections.abc import Callable
from typing import Any

__all__ = ["start_thread", "unpatched"]

_POLL_S = 0.002
_FAULTS = "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT"


def unpatched(module: str, name: str) -> Any:
    """Return an object of the standard library as it was before gevent replaced it."""
    if get_original := getattr(sys.modules.get("gevent.monkey"), "get_original", None):
        return get_original(module, name)
    return getattr(importlib.import_module(module), name)


def start_thread(function: Callable[..., object], *arguments: object) -> None:
    """Start a daemon thread. `threading` does not list it, so a program that joins all threads still ends.

    It takes no signal: one that it took would neither wake the main thread nor reach a `sigwait`.
    """
    if sys.is_finalizing():  # as Python itself says from 3.12 on
        raise RuntimeError("no thread can start while Python shuts down")
    start = unpatched("_thread", "start_new_thread")
    if not hasattr(signal, "pthread_sigmask"):
        start(function, arguments)
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:  # the thread inherits the mask
        signal.pthread_sigmask(
            signal.SIG_BLOCK, signal.valid_signals() - {getattr(signal, name) for name in _FAULTS}
        )
        start(function, arguments)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Latch:
    """One thread opens it, and others wait for that. A signal handler may interrupt a wait and wait too."""

    def __init__(self) -> None:
        self.is_open = False
        self._waiters: list[SimpleQueue[None]] = []

    def open(self) -> None:
        self.is_open = True
        for waiter in self._waiters:
            waiter.put(None)

    def wait(self, timeout_s: float | None) -> bool:
        """Return whether it opened in time. Under gevent, the other greenlets run meanwhile."""
        if _can_switch_greenlets():
            deadline_s = time.monotonic() + (float("inf") if timeout_s is None else timeout_s)
            while not self.is_open and time.monotonic() < deadline_s:
                sys.modules["gevent"].sleep(_POLL_S)
        elif not self.is_open:
            waiter: SimpleQueue[None] = SimpleQueue()
            self._waiters.append(waiter)
            try:
                if not self.is_open:
                    waiter.get(timeout=None if timeout_s is None else max(0, timeout_s))
            except Empty:
                pass
        return self.is_open


def _can_switch_greenlets() -> bool:
    """It cannot in gevent's event loop, which is where a signal handler usually runs."""
    find_loop = getattr(sys.modules.get("gevent._hub_local"), "get_hub_if_exists", None)
    loop = find_loop and find_loop()
    return loop is not None and loop is not sys.modules["greenlet"].getcurrent()
