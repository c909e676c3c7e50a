"""Keeps optap's faults and its unfinished work away from the program that it observes.

It serves before optap's other packages may be imported: they load numpy, and the program may have modules of
their names. The few files that it needs of them use only the standard library and keep no state, so they are
loaded by their paths.
"""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import TYPE_CHECKING, Any

from optap.live.isolation import ROOT

_said: set[str] = set()
_MAX_FORK_WAIT_S = 30  # the thread may itself be waiting for the one that forks
_FORK_POLL_S = 0.002


@functools.cache
def load_by_path(file: str) -> Any:
    module = ModuleType(file)
    SourceFileLoader(file, ROOT + file).exec_module(module)
    return module


if TYPE_CHECKING:
    from sinks.delivery.resources import OwnSocket as OwnSocket
    from sinks.delivery.resources import start_thread as start_thread
    from sinks.delivery.resources import unpatched as unpatched
else:
    OwnSocket = load_by_path("sinks/delivery/resources.py").OwnSocket
    start_thread = load_by_path("sinks/delivery/resources.py").start_thread
    unpatched = load_by_path("sinks/delivery/resources.py").unpatched


def raise_if_interruption(error: BaseException) -> None:
    """As `instrument.raise_if_interruption`."""
    load_by_path("instrument/errors.py").raise_if_interruption(error)


def say(message: str) -> None:
    """Write one line to stderr, which the program may have closed."""
    text = "".join(c if c.isprintable() else "?" for c in " ".join(message.split()))
    with ignored(AttributeError, OSError, ValueError, RuntimeError):
        sys.stderr.write(f"optap: {text}\n")
        sys.stderr.flush()


@contextmanager
def ignored(*kinds: type[Exception]) -> Iterator[None]:
    """As `contextlib.suppress`, but what a signal handler raises is the program's, and goes on to it."""
    try:
        yield
    except kinds as error:
        raise_if_interruption(error)


@contextmanager
def contained(consequence: str) -> Iterator[None]:
    """Turn an error in the block into a warning, which a process gives once for each consequence."""
    try:
        yield
    except Exception as error:
        raise_if_interruption(error)
        warn_once(consequence, f"{type(error).__name__}: {error}")


def leave_out_this_frame(error: BaseException) -> None:
    """Call this before a bare `raise` in a wrapper, so that the program's traceback is as without it."""
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next


def warn_once(consequence: str, cause: str) -> None:
    if consequence not in _said:
        _said.add(consequence)
        say(f"warning: {consequence}: {cause}")


_this_thread, _sleep = unpatched("_thread", "get_ident"), unpatched("time", "sleep")


class _ForkGate:
    """Makes a fork wait while another thread imports, taps or attaches for optap.

    A child would inherit half a module, and the lock of its import, without the thread that was to finish it.
    `os.register_at_fork` comes too late for this wait. By then `logging` holds a lock that most imports need,
    and an exception that a signal handler raises there is discarded.
    """

    def __init__(self) -> None:
        self.lock = unpatched("_thread", "RLock")()
        """A fork holds it, so that no work starts meanwhile."""
        self.work: dict[object, int] = {}
        """Each piece of work that is under way, with its thread."""
        self.is_installed = False

    def guarding(self, fork: Callable[[], Any]) -> Callable[[], Any]:
        @functools.wraps(fork)
        def wait_and_fork() -> Any:
            deadline_s = time.monotonic() + _MAX_FORK_WAIT_S
            while True:
                with self.lock:
                    if {*self.work.values()} <= {_this_thread()} or time.monotonic() >= deadline_s:
                        return fork()
                _sleep(_FORK_POLL_S)

        wait_and_fork.__module__ = "os"  # where pickle will look for it
        return wait_and_fork

    def after_fork(self) -> None:
        self.lock, self.work = unpatched("_thread", "RLock")(), {}


_GATE = _ForkGate()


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
