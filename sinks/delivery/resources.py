"""Descriptors and threads that stay optap's, whatever the program does to its own.

A daemon closes every descriptor, and its next files get the same numbers. So ours are moved far above the
numbers that the system gives out next, and each is compared with what it was opened as before it is used.

gevent turns Python's threads into greenlets, which all stop while one of them waits for the disk. So our
threads are the operating system's.
"""

from __future__ import annotations

import _socket  # gevent leaves this one alone
import errno
import importlib
import os
import signal
import sys
import time
from _queue import Empty, SimpleQueue  # gevent replaces the one in `queue`, but not this
from _thread import get_native_id
from collections.abc import Callable
from typing import Any

__all__ = ["OwnFile", "OwnSocket", "start_thread", "unpatched"]

_USUAL_LIMIT = 1024
_FIRST_OPEN_ONLY = os.O_CREAT | os.O_EXCL | os.O_TRUNC

OWN_THREADS: set[int] = set()
"""The native ids of the threads from `start_thread` that are running."""

_POLL_S = 0.002
_FAULTS = "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT"


class _Descriptor:
    """Takes over the descriptor `number`, which must be open on `wanted`."""

    def __init__(self, number: int, wanted: os.stat_result) -> None:
        self._status = wanted
        self.number = number
        if (high := _high_copy(number)) is not None:
            is_same_file = os.path.samestat(os.fstat(high), wanted)
            self.close()
            if is_same_file:
                self.number = high
            else:
                os.close(high)

    def is_intact(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self.number), self._status)
        except OSError as error:
            if error.errno != errno.EBADF:
                raise
            return False

    def checked(self) -> int:
        if not self.is_intact():
            raise OSError(errno.EBADF, "the program has closed optap's descriptor")
        return self.number

    def close(self) -> None:
        is_intact, number = self.is_intact(), self.number
        self.number = -1
        if is_intact:
            os.close(number)


class OwnFile:
    """An open file, which is opened again if the program closes it. As a context manager it closes on exit.

    Its position and its locks do not survive that, so append to it, or seek before each use.
    """

    def __init__(self, path: str | os.PathLike[str], flags: int, mode: int = 0o666) -> None:
        self._path, self._flags = path, flags | getattr(os, "O_BINARY", 0)
        self._descriptor = self._open(self._flags, mode)
        self._status = os.fstat(self._descriptor.checked())

    def fileno(self) -> int:
        """Return the descriptor, for use at once. Raise OSError if the file is out of reach."""
        if not self._descriptor.is_intact():
            self._descriptor = self._open(self._flags & ~_FIRST_OPEN_ONLY, 0)
            if not os.path.samestat(os.fstat(self._descriptor.checked()), self._status):
                self._descriptor.close()
                raise FileNotFoundError(errno.ENOENT, "the file was replaced", os.fspath(self._path))
        return self._descriptor.number

    def is_intact(self) -> bool:
        """Return whether the descriptor is still open, and so still has its lock."""
        return self._descriptor.is_intact()

    def close(self) -> None:
        self._descriptor.close()

    def __enter__(self) -> OwnFile:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _open(self, flags: int, mode: int) -> _Descriptor:
        number = os.open(self._path, flags, mode)
        try:
            wanted = os.stat(self._path)  # noqa: PTH116  # pathlib is slow to import
        except FileNotFoundError:  # it has just been deleted
            wanted = os.fstat(number)
        return _Descriptor(number, wanted)


class OwnSocket(_socket.socket):
    """Takes over a socket's descriptor. It blocks, whatever default timeout the program has set."""

    def __init__(self, number: int) -> None:
        self._descriptor = _Descriptor(number, os.fstat(number))
        super().__init__(fileno=self._descriptor.checked())
        self.settimeout(None)

    def is_intact(self) -> bool:
        return self._descriptor.is_intact()

    def checked(self) -> OwnSocket:
        """Return the socket, for use at once. Raise OSError if the program has closed it."""
        self._descriptor.checked()
        return self

    def close(self) -> None:
        self.detach()
        self._descriptor.close()

    __del__ = _socket.socket.detach  # the usual one would close the number without looking


def _high_copy(number: int) -> int | None:
    """Return None if no high number is free."""
    if sys.platform == "win32":
        return None
    import fcntl

    limit = os.sysconf("SC_OPEN_MAX")
    lowest = (limit if 0 < limit < _USUAL_LIMIT else _USUAL_LIMIT) * 3 // 4
    try:
        return fcntl.fcntl(number, fcntl.F_DUPFD_CLOEXEC, lowest) if number < lowest else None
    except OSError as error:
        if error.errno is None:  # a signal handler raised it
            raise
        return None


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
        start(_run_as_own, (function, arguments))
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:  # the thread inherits the mask
        signal.pthread_sigmask(
            signal.SIG_BLOCK, signal.valid_signals() - {getattr(signal, name) for name in _FAULTS}
        )
        start(_run_as_own, (function, arguments))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _run_as_own(function: Callable[..., object], arguments: tuple[object, ...]) -> None:
    OWN_THREADS.add(thread := get_native_id())
    try:
        function(*arguments)
    finally:
        OWN_THREADS.discard(thread)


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
