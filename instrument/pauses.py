"""Times the pauses of Python's garbage collector, for as long as any bus has an observer of runs.

The collector belongs to the process, so this record does too. It takes no lock, and so survives a fork.
"""

from __future__ import annotations

import gc
import weakref
from collections import deque
from contextlib import suppress
from functools import partial
from threading import get_ident
from time import perf_counter_ns

PAUSES: deque[tuple[int, int, int]] = deque([(0, 0, 0)], maxlen=8192)
"""The end, start and thread of each of the latest collections, oldest first."""

_START_NS = deque([0], maxlen=1)
_WATCHERS: set[weakref.ref[object]] = set()


class _Phases:
    """The collector calls `getattr(this, phase, info)`, so reading an attribute records that phase.

    No Python code may run in that call. Python would run a waiting signal handler there and discard its
    exception, such as KeyboardInterrupt. It would also let a stalled request end before its pause is known.
    """

    _now, _start_ns = iter(perf_counter_ns, None), iter(partial(_START_NS.__getitem__, 0), None)
    start = property(partial(next, map(_START_NS.append, _now)))
    stop = property(
        partial(next, map(PAUSES.append, zip(_now, _start_ns, iter(get_ident, None), strict=False)))
    )


_CALLBACK = partial(getattr, _Phases())


def watch_pauses(watcher: object, is_watching: bool) -> None:
    """Start or stop on behalf of `watcher`. One that is freed has stopped."""
    if is_watching:
        _WATCHERS.add(weakref.ref(watcher, _forget))
        _settle()
    else:
        _forget(weakref.ref(watcher))


def paused_ns(start_ns: int, end_ns: int, cpu_ns: int) -> int:
    """Return how long collections held up the calling thread, which used `cpu_ns` between these times.

    An engine computes on while another thread collects. So such a collection counts for no longer than this
    thread was off the processor.
    """
    own_ns = others_ns = 0
    thread = get_ident()
    try:
        for ended_ns, began_ns, collector in reversed(PAUSES):
            if ended_ns <= start_ns:
                break
            overlap_ns = max(0, min(ended_ns, end_ns) - max(began_ns, start_ns))
            if collector == thread:
                own_ns += overlap_ns
            else:
                others_ns += overlap_ns
    except RuntimeError as error:
        if "mutated" not in str(error):
            raise
        return paused_ns(start_ns, end_ns, cpu_ns)  # there was one more collection meanwhile
    return own_ns + min(others_ns, end_ns - start_ns - cpu_ns)


def pauses_between(start_ns: int, end_ns: int) -> list[int]:
    """Return the durations of the latest collections that ended between these times, on any thread."""
    return [ended_ns - began_ns for ended_ns, began_ns, _ in PAUSES.copy() if start_ns < ended_ns <= end_ns]


def _forget(watcher: weakref.ref[object]) -> None:
    _WATCHERS.discard(watcher)
    _settle()


def _settle() -> None:
    """Have the callback installed once if anybody watches, and else not. Threads may call it at once."""
    while excess := gc.callbacks.count(_CALLBACK) - bool(_WATCHERS):
        if excess > 0:
            with suppress(ValueError):
                gc.callbacks.remove(_CALLBACK)
        else:
            _START_NS.append(perf_counter_ns())  # a collection may be under way
            gc.callbacks.insert(0, _CALLBACK)  # first, since the others may be Python code
