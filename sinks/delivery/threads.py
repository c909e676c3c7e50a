"""What can be learned about a running thread from another: where its code is, and how it spent its time.

Nothing here lets go of the interpreter lock. To get it back would take 5 ms in a busy process, and would stop
a serving thread once more.
"""

from __future__ import annotations

import ctypes
import gc
import os
import re
import sys
import time
from collections.abc import Callable
from functools import cache, lru_cache, partial
from itertools import chain, islice, takewhile
from operator import attrgetter, call
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from instrument import function_name, is_programs_file
from sinks.delivery.resources import unpatched

__all__ = ["frames_of_other_threads", "quota_cores"]

get_ident = unpatched("_thread", "get_ident")

_MAX_DEPTH = 200
_MAX_TEXT_LENGTH = 256
_OPTAP, _ENGINE, _LOOP, _LIBRARY, _PROGRAM = "optap", "engine", "loop", "library", "program"
_ROOT = Path(__file__).parents[2]
_OWN_FOLDERS = tuple(f"{_ROOT / package}{os.sep}" for package in ("optap", "sinks", "instrument"))
_ENGINE_FOLDER = f"{_ROOT / 'runtime'}{os.sep}"
_EVENT_LOOP = re.compile(r"[/\\]asyncio[/\\](base_events|runners)\.py$")
_IDLE_LOOP = "Selector.select", "IocpProactor._poll", "Hub.run"
_THROTTLED = re.compile(rb"throttled_(usec|time) (\d+)")


class Place(NamedTuple):
    """The program's own innermost function in a stack or, if it has none there, the innermost of all."""

    function: str | None = None
    file: str | None = None
    line: int | None = None
    leaf: str | None = None
    """The library's function in which the stack ended, if that is another one."""


NOWHERE = Place()


def frames_of_other_threads() -> dict[int, FrameType]:
    """Return each thread's innermost frame, by Python's id. The caller's own would form a cycle."""
    frames: dict[int, FrameType] = without_collecting(sys._current_frames)
    frames.pop(get_ident(), None)
    return frames


def stack_of(frame: FrameType | None) -> list[FrameType]:
    """List a frame and its callers."""
    stack: list[Any] = [frame] if frame else []
    callers = takewhile(bool, map(attrgetter("f_back"), islice(stack, _MAX_DEPTH)))
    without_collecting(partial(stack.extend, callers))  # the list feeds itself
    return stack


def place_of(stack: list[FrameType]) -> Place:
    """Return where a stack is, given its frames from the innermost outwards. optap's own do not count."""
    leaf = None
    for frame in stack:
        kind = _kind_of(frame.f_code.co_filename)
        if kind == _PROGRAM:
            module = leaf and leaf.f_globals.get("__name__")
            return _place(frame, leaf and _text(f"{module}.{leaf.f_code.co_qualname}"))
        if kind == _LOOP:  # the frames beyond it only started the loop
            break
        # What optap called, it called for itself.
        leaf = (leaf or frame) if kind == _LIBRARY else None
    return _place(leaf, None) if leaf and not leaf.f_code.co_qualname.endswith(_IDLE_LOOP) else NOWHERE


def is_in_engine(stack: list[FrameType]) -> bool:
    """Return whether the stack ends in a model's call, where a thread computes without the lock."""
    kinds = (_kind_of(frame.f_code.co_filename) for frame in stack)
    return next((kind for kind in kinds if kind in (_ENGINE, _PROGRAM)), None) == _ENGINE


def without_collecting(function: Callable[[], Any]) -> Any:
    """Call a native function that makes frame objects, with the garbage collector off.

    Python 3.11 may deadlock or crash if it collects just then. No bytecode runs between these steps, so no
    other thread can see the collector off, or have its own choice undone.
    """
    steps = {True: (gc.disable, function, gc.enable), False: (bool, function)}
    chosen: Any = chain.from_iterable(map(steps.__getitem__, map(call, [gc.isenabled])))
    return list(map(call, chosen))[1]


def _place(frame: FrameType, leaf: str | None) -> Place:
    return Place(_text(function_name(frame.f_code)), _text(frame.f_code.co_filename), frame.f_lineno, leaf)


def _text(text: str) -> str:
    return text[-_MAX_TEXT_LENGTH:].encode(errors="replace").decode()


@lru_cache(maxsize=4096)
def _kind_of(file: str) -> str:
    if file.startswith(_OWN_FOLDERS):
        return _OPTAP
    if file.startswith(_ENGINE_FOLDER):
        return _ENGINE
    if _EVENT_LOOP.search(file):
        return _LOOP
    return _PROGRAM if is_programs_file(file) else _LIBRARY


class Usage(NamedTuple):
    """A thread's totals since it began. Only Linux tells them."""

    cpu_ns: int
    core_wait_ns: int
    """How long it was ready to run while others had the cores. A wait is added only when it ends."""
    wakings: int


def cpu_time_ns(thread: int) -> int | None:
    """Return the CPU time of the thread with this native id, which may have ended."""
    try:
        return time.clock_gettime_ns(~thread << 3 | 6) if sys.platform == "linux" else None  # its own clock
    except OSError:
        return None


def usage_of(thread: int, earlier: Usage | None = None) -> Usage | None:
    """Return None if the thread has ended, and `earlier` if it has not run since that was read."""
    if (cpu_ns := cpu_time_ns(thread)) is None:
        return None
    if earlier and earlier.cpu_ns == cpu_ns:
        return earlier
    fields = _read(b"/proc/self/task/%d/schedstat" % thread).split()
    return Usage(cpu_ns, int(fields[1]), int(fields[2])) if len(fields) == 3 else Usage(cpu_ns, 0, 0)


def throttled_ns() -> int:
    """Return how long the process's control group has been stopped for using up its quota of CPU time."""
    found = _THROTTLED.search(_read(file)) if (file := _quota_file()) else None
    return int(found[2]) * (1000 if found[1] == b"usec" else 1) if found else 0


def quota_cores() -> float | None:
    """Return how many cores' worth of CPU time the process's control group may use, if that is limited."""
    if (file := _quota_file()) is None:
        return None
    names = b"cpu.max", b"cpu.cfs_quota_us", b"cpu.cfs_period_us"  # version 2 has the first
    fields = b" ".join(_read(file.removesuffix(b"cpu.stat") + name) for name in names).split()
    return round(int(fields[0]) / int(fields[1]), 3) if fields[1:] and fields[0].isdigit() else None


@cache
def _quota_file() -> bytes | None:
    groups = re.findall(rb"(?m)^\d+:(|cpu|cpu,cpuacct):(.*)$", _read(b"/proc/self/cgroup"))
    # The limit may be on a group further up, and a container sees its own group at the root.
    places = [(kind, path.rsplit(b"/", up)[0]) for kind, path in groups for up in range(path.count(b"/") + 1)]
    files = [b"/sys/fs/cgroup/%s/%s/cpu.stat" % place for place in places]
    return next((file for file in files if re.search(rb"nr_periods [1-9]", _read(file))), None)


def _read(path: bytes) -> bytes:
    """Return the start of a small file of the kernel's, or nothing. No descriptor is kept."""
    if (libc := _libc()) is None or (number := libc.open(path, os.O_RDONLY | os.O_CLOEXEC)) < 0:
        return b""
    try:
        content = _Buffer()
        libc.read(number, content, _BUFFER_LENGTH)
        return content.value
    finally:
        libc.close(number)


_Buffer = ctypes.c_char * 1024
_BUFFER_LENGTH = ctypes.c_size_t(1023)


@cache
def _libc() -> ctypes.PyDLL | None:
    return ctypes.PyDLL(None) if sys.platform == "linux" else None
