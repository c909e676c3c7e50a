"""Reads what a process used while it served some calls: cores, CPU time, waits, pauses and Python's time.

The writer's thread does this between two rounds, so a call pays nothing for it.
A reading has these keys:
- `time_ns`, `cpu_ns`: the time since the last reading, and the CPU time of all threads in it.
- `calls`, `calls_ns`, `covered_ns`: how many calls ended, their summed time, and for how long at least one
  ran.
- `cores`, `quota`, `throttled_ns`: the cores that the calling threads may use; the cgroup's limit in cores,
  or null; and how long that stopped the group.
- `caller_cpu_ns`, `caller_wait_ns`: the CPU time of the calling threads that still live, and their wait for a
  core.
- `outside_ns`: their CPU time between calls. It may be negative, as a call counts in the reading in which it
  ends.
- `pool_threads`, `pool_cpu_ns`, `pool_wait_ns`: how many threads that are not Python's were at work, and the
  same two times for them.
- `gc_ns`, `long_pauses`, `long_pauses_ns`: how long the garbage collector ran, and its pauses of 20 ms or
  more.
- `stacks`: where calling threads were found computing between calls: `samples`, `function`, `file`, `line`
  and `leaf`.
"""

from __future__ import annotations

import os
import sys
import time
from collections import Counter, deque
from contextlib import suppress
from time import perf_counter_ns
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from instrument import pauses_between
from sinks.delivery.resources import OWN_THREADS, start_thread, unpatched
from sinks.delivery.stacks import SAMPLER
from sinks.delivery.threads import (
    NOWHERE,
    Place,
    Usage,
    cpu_time_ns,
    frames_of_other_threads,
    place_of,
    quota_cores,
    stack_of,
    throttled_ns,
    usage_of,
)

_EARLY_READINGS = 20
_EARLY_PERIOD_NS, _PERIOD_NS = 500_000_000, 5_000_000_000
_LEAST_CALLS, _LEAST_CALLS_NS = 20, 50_000_000  # so that a quiet service's log does not fill with readings
_ACTIVE_SHARE = 0.02
_LONG_PAUSE_NS = 20_000_000
_LOOKS, _LOOK_PERIOD_S, _THREADS_PER_LOOK = 24, 0.023, 4
_CHECK_S, _COMPUTING_NS = 0.0005, 100_000
_LEAST_GAP_NS = 500_000  # half of the least that advice speaks of
_MAX_PLACES = 6
_UNUSED = Usage(0, 0, 0)

_sleep = unpatched("time", "sleep")


class Calls(NamedTuple):
    """Some calls, as arrays. Where a call's CPU time was not read, its duration stands for that."""

    thread: NDArray[np.int64]
    start_ns: NDArray[np.int64]
    end_ns: NDArray[np.int64]
    cpu_ns: NDArray[np.int64]


class _Totals(NamedTuple):
    time_ns: int
    threads: dict[int, Usage]
    cpu_ns: int
    throttled_ns: int


class UsageMeter:
    """Belongs to one writer."""

    def __init__(self) -> None:
        self._before: _Totals | None = None
        self._calls: list[Calls] = []
        self._count = self._calls_ns = self._readings = self._reached_ns = 0
        self._looks: deque[tuple[int, int, Place]] = deque(maxlen=_LOOKS * _THREADS_PER_LOOK)
        """When which thread was computing where."""
        self._is_looking = False

    def add(self, calls: Calls) -> dict[str, Any] | None:
        """Take in the calls that have just ended, and return a reading if one is due."""
        if sys.platform != "linux" or not len(calls.thread):
            return None
        if self._before is None:  # what came before the first calls was the program's start
            self._before, self._reached_ns = self._totals(), int(calls.end_ns.max())
            span_ns, covered_ns = self._reached_ns - int(calls.start_ns.min()), _covered_ns(calls)
            self._look_between(calls, covered_ns, span_ns - covered_ns)
            return None
        self._calls.append(calls)
        self._count += len(calls.thread)
        self._calls_ns += int((calls.end_ns - calls.start_ns).sum())
        period_ns = _EARLY_PERIOD_NS if self._readings < _EARLY_READINGS else _PERIOD_NS
        is_due = perf_counter_ns() - self._before.time_ns >= period_ns or not self._readings
        if not is_due or (self._count < _LEAST_CALLS and self._calls_ns < _LEAST_CALLS_NS):
            return None
        calls = Calls(*map(np.concatenate, zip(*self._calls, strict=True)))
        before, self._before = self._before, self._totals()
        reading = self._reading(calls, before, self._before)
        self._calls, self._count, self._calls_ns = [], 0, 0
        self._readings, self._reached_ns = self._readings + 1, int(calls.end_ns.max())
        self._look_between(calls, reading["calls_ns"], reading["outside_ns"])
        return reading

    def _totals(self) -> _Totals:
        known, threads = self._before.threads if self._before else {}, {}
        with suppress(OSError):
            # Listing gives up the interpreter lock for each name, so it is done only if threads have changed.
            is_same = os.stat("/proc/self/task").st_nlink - 2 == len(known)  # noqa: PTH116
            is_same = is_same and None not in map(cpu_time_ns, known)
            for thread in known if is_same else map(int, os.listdir("/proc/self/task")):  # noqa: PTH208
                if usage := usage_of(thread, known.get(thread)):
                    threads[thread] = usage
        return _Totals(perf_counter_ns(), threads, time.process_time_ns(), throttled_ns())

    def _reading(self, calls: Calls, before: _Totals, now: _Totals) -> dict[str, Any]:
        used = {
            thread: Usage(*map(int.__sub__, usage, before.threads.get(thread, _UNUSED)))
            for thread, usage in now.threads.items()
        }
        callers = {thread: used[thread] for thread in np.unique(calls.thread).tolist() if thread in used}
        span_ns, covered_ns = int(calls.end_ns.max()) - self._reached_ns, _covered_ns(calls)
        outside_ns = 0
        for thread, usage in callers.items():
            is_its = calls.thread == thread
            gaps_ns = span_ns - int((calls.end_ns - calls.start_ns)[is_its].sum())
            outside_ns += min(usage.cpu_ns - int(calls.cpu_ns[is_its].sum()), max(0, gaps_ns))
        cpu_ns = now.cpu_ns - before.cpu_ns
        pythons = {*SAMPLER.threads(), *callers, *OWN_THREADS}
        pool = [
            usage
            for thread, usage in used.items()
            if thread in before.threads and thread not in pythons
            if usage.cpu_ns + usage.core_wait_ns > _ACTIVE_SHARE * cpu_ns
        ]
        pauses_ns = pauses_between(self._reached_ns, int(calls.end_ns.max()))
        long_ns = [pause_ns for pause_ns in pauses_ns if pause_ns >= _LONG_PAUSE_NS]
        return {
            "time_ns": now.time_ns - before.time_ns,
            "calls": self._count,
            "calls_ns": self._calls_ns,
            "covered_ns": covered_ns,
            "outside_ns": outside_ns,
            "cores": _cores(callers),
            "quota": quota_cores(),
            "throttled_ns": max(0, now.throttled_ns - before.throttled_ns),
            "cpu_ns": cpu_ns,
            "caller_cpu_ns": sum(usage.cpu_ns for usage in callers.values()),
            "caller_wait_ns": sum(usage.core_wait_ns for usage in callers.values()),
            "pool_threads": len(pool),
            "pool_cpu_ns": sum(usage.cpu_ns for usage in pool),
            "pool_wait_ns": sum(usage.core_wait_ns for usage in pool),
            "gc_ns": sum(pauses_ns),
            "long_pauses": len(long_ns),
            "long_pauses_ns": sum(long_ns),
            "stacks": self._places(calls),
        }

    def _places(self, calls: Calls) -> list[dict[str, Any]]:
        """Count the looks that fell between calls. After a thread's last one, another may be under way."""
        counts = Counter[Place]()
        for time_ns, thread, place in [self._looks.popleft() for _ in range(len(self._looks))]:
            later_starts_ns = calls.start_ns[(calls.thread == thread) & (calls.end_ns >= time_ns)]
            if time_ns > self._reached_ns and len(later_starts_ns) and later_starts_ns.min() > time_ns:
                counts[place] += 1
        return [{"samples": count, **place._asdict()} for place, count in counts.most_common(_MAX_PLACES)]

    def _look_between(self, calls: Calls, inside_ns: int, outside_ns: int) -> None:
        """Looking takes up to 1% of a core, so it starts only if there is enough between calls to name."""
        if outside_ns > max(inside_ns / 2, len(calls.thread) * _LEAST_GAP_NS) and not self._is_looking:
            busiest = Counter(calls.thread[-1000:].tolist()).most_common(_THREADS_PER_LOOK)
            with suppress(RuntimeError):  # Python is shutting down
                self._is_looking = True
                start_thread(self._look, [thread for thread, _ in busiest])

    def _look(self, threads: list[int]) -> None:
        """Sample the stacks of these threads for a while, whether they are in requests or not."""
        for _ in range(_LOOKS):
            _sleep(_LOOK_PERIOD_S)
            with suppress(Exception):
                found = _places_now(threads)
                _sleep(_CHECK_S)  # a thread that sleeps or waits for work uses no CPU time meanwhile
                for time_ns, thread, place, cpu_ns in found:
                    if place is not NOWHERE and (cpu_time_ns(thread) or 0) - cpu_ns > _COMPUTING_NS:
                        self._looks.append((time_ns, thread, place))
        self._is_looking = False


def _places_now(threads: list[int]) -> list[tuple[int, int, Place, int]]:
    idents, frames, time_ns = SAMPLER.threads(), frames_of_other_threads(), perf_counter_ns()
    places = [place_of(stack_of(frames.get(idents.get(thread, 0)))) for thread in threads]
    return [(time_ns, t, place, cpu_time_ns(t) or 0) for t, place in zip(threads, places, strict=True)]


def _covered_ns(calls: Calls) -> int:
    """Return for how long at least one of the calls was running."""
    order = np.argsort(calls.start_ns, kind="stable")
    start_ns, reached_ns = calls.start_ns[order], np.maximum.accumulate(calls.end_ns[order])
    return int(reached_ns[-1] - start_ns[0] - np.maximum(start_ns[1:] - reached_ns[:-1], 0).sum())


def _cores(threads: dict[int, Usage]) -> int:
    """Return how many cores these threads may run on. Each thread has an affinity of its own."""
    cores: set[int] = set()
    for thread in threads or [os.getpid()]:
        with suppress(OSError):
            cores |= os.sched_getaffinity(thread)
    return len(cores) or os.cpu_count() or 1
