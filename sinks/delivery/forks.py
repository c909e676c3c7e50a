"""Makes a fork wait until the writer threads are between two rounds of work.

A child inherits every lock as it was, but not the thread that held it. pyarrow takes locks of its own while
it works without the interpreter lock, so a child forked at such a moment could never write its runs.
"""

from __future__ import annotations

import os
import time
import weakref
from typing import Any

from sinks.delivery.resources import unpatched

# A writer that takes longer is waiting for its disk, where it holds no such lock. A fork must not wait too.
_MAX_WAIT_S = 0.5

_LOCKS: weakref.WeakSet[Any] = weakref.WeakSet()
_HELD_BY_THREAD: dict[int, list[Any]] = {}


def lock_against_forks() -> Any:
    """Return a new lock. While a thread holds it, a fork of this process waits for up to half a second."""
    lock = unpatched("_thread", "allocate_lock")()
    _LOCKS.add(lock)
    return lock


def _hold_writers() -> None:
    deadline_s = time.monotonic() + _MAX_WAIT_S
    held = _HELD_BY_THREAD.setdefault(unpatched("_thread", "get_ident")(), [])
    for lock in list(_LOCKS):
        if lock.acquire(timeout=max(0.0, deadline_s - time.monotonic())):
            held.append(lock)


def _release_writers() -> None:
    for lock in _HELD_BY_THREAD.pop(unpatched("_thread", "get_ident")(), ()):
        lock.release()


def _forget_writers() -> None:
    _LOCKS.clear()
    _HELD_BY_THREAD.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_hold_writers, after_in_parent=_release_writers, after_in_child=_forget_writers
    )
