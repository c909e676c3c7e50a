"""Times PyTorch's operators, such as `aten::addmm`, on the thread that calls a model, with clock.c."""

from __future__ import annotations

import ctypes
import functools
import logging
from pathlib import Path
from time import perf_counter_ns
from typing import NamedTuple

import torch

from runtime.engines.clocks import why_unproved

_log = logging.getLogger("optap")

_LIBRARY = Path(__file__).with_name("libclock.so")
_TORCH_LIBRARY = Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"
_TORCH_FUNCTIONS = (
    "_ZN2at22addThreadLocalCallbackENS_22RecordFunctionCallbackE",
    "_ZN2at14removeCallbackEm",
    "_ZNK2at14RecordFunction4nameEv",
)


class Tape(ctypes.Structure):
    """The start of the struct in clock.c. `readings` says at any moment how many times it holds."""

    _fields_ = (
        ("readings", ctypes.c_int64),
        ("script_bytes", ctypes.c_int64),
        ("lost_operators", ctypes.c_int64),
        ("times_ns", ctypes.c_void_p),
        ("script", ctypes.c_void_p),
    )


class Readings(NamedTuple):
    """What a tape held when it was stopped."""

    script: bytes = b""
    """Equal for all the runs that dispatched the same operators. `names_in` reads it."""
    times: bytes = b""
    """Nanoseconds on the `perf_counter_ns` clock, as native 64-bit integers."""
    lost_operators: int = 0
    """How many found the tape full."""


def names_in(script: bytes) -> list[str]:
    """For each reading, return the name of the operator that began, or "" if the innermost one ended."""
    return script.decode(errors="replace").split("\0")[:-1]


class Clock:
    """Any number of threads may use it. It keeps as many tapes as were ever in use at once."""

    def __init__(self) -> None:
        # A PyDLL keeps the interpreter lock, which a busy process would be slow to give back.
        library, engine = ctypes.PyDLL(str(_LIBRARY)), ctypes.CDLL(str(_TORCH_LIBRARY))
        library.optap_connect(*(engine[name] for name in _TORCH_FUNCTIONS))
        library.optap_new_tape.restype = ctypes.POINTER(Tape)
        self._library = library
        self._spare_tapes: list[Tape] = []

    def start(self) -> Tape:
        """Begin to write the calling thread's operators on an empty tape, in place of any other."""
        try:
            tape = self._spare_tapes.pop()
        except IndexError:
            tape = self._library.optap_new_tape().contents
        self._library.optap_start(ctypes.byref(tape))
        return tape

    def switch_to(self, tape: Tape | None) -> None:
        """Go back to the tape of an enclosing run or, with None, take the callback out of PyTorch."""
        self._library.optap_resume(None if tape is None else ctypes.byref(tape))

    def take(self, tape: Tape) -> Readings:
        """Copy a tape that is no longer written to. It must not be used afterwards."""
        script = ctypes.string_at(tape.script, tape.script_bytes)
        readings = Readings(script, ctypes.string_at(tape.times_ns, 8 * tape.readings), tape.lost_operators)
        self._spare_tapes.append(tape)
        return readings


@functools.cache
def why_no_clock() -> str | None:
    """Return why operators cannot be timed, or None if they can. For a new build this takes seconds."""
    return why_unproved("runtime.engines.torch.clock", _LIBRARY, [_TORCH_LIBRARY])


@functools.cache
def proved_clock() -> Clock | None:
    """Return the process's clock, or say once why there is none."""
    if reason := why_no_clock():
        _log.warning("PyTorch's modules are timed, but not the operators inside them: %s", reason)
        return None
    return Clock()


def prove() -> None:
    """Raise unless the clock hears known operators, with their nesting and times, and only while it is on."""
    clock, matrix = Clock(), torch.ones(4, 4)
    expected = torch.matmul(matrix, matrix)
    start_ns, tape = perf_counter_ns(), clock.start()
    product = torch.matmul(matrix, matrix)
    try:
        torch.dot(matrix, matrix)
    except RuntimeError:  # an operator that throws must end too
        torch.neg(matrix)
    clock.switch_to(None)
    end_ns = perf_counter_ns()
    is_equal = torch.equal(product, expected)
    readings = clock.take(tape)
    names = names_in(readings.script)
    times_ns = [start_ns, *memoryview(readings.times).cast("q"), end_ns]
    if names[:2] != ["aten::matmul", "aten::mm"] or names[-3:] != ["", "aten::neg", ""]:
        raise RuntimeError(f"the clock heard {names}")
    if "aten::dot" not in names or 2 * names.count("") != len(names):
        raise RuntimeError("the clock missed the end of an operator")
    if times_ns != sorted(times_ns) or not is_equal:
        raise RuntimeError("the clock gave wrong times, or changed an answer")
