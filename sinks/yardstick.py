"""Fixed work, timed between a model's runs, that tells a slower machine from a slower model."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter_ns

import numpy as np

from instrument import Bus, Reading

__all__ = ["Yardstick"]

ARITHMETIC, MEMORY, PYTHON = (f"Yardstick v1 {part}" for part in ("arithmetic", "memory", "Python"))
COUNTERS = ARITHMETIC, MEMORY, PYTHON
"""Readings are comparable only while the work is the same, so any change to it needs a new version here."""

_MATRIX_SIZE = 64  # too small for a BLAS library to start threads
_VECTOR_SIZE = 2**19
_PYTHON_STEPS = 500
_SHORTEST_NS, _LONGEST_NS = 200_000, 10_000_000
_PAGE_BYTES = 4096


class Yardstick:
    """Times three kinds of work, because a busy neighbour slows each kind by a different amount."""

    def __init__(self) -> None:
        left, right, product = _aligned_ones(3, _MATRIX_SIZE, _MATRIX_SIZE)
        source, target = _aligned_ones(2, _VECTOR_SIZE)
        self._parts: dict[str, Callable[[], object]] = {
            ARITHMETIC: lambda: np.matmul(left, right, out=product),
            MEMORY: lambda: np.negative(source, out=target),
            PYTHON: lambda: [abs(step) for step in range(_PYTHON_STEPS)],
        }

    def measure(self, bus: Bus, run_ns: int) -> None:
        """Publish a counter reading for each kind of work: the nanoseconds that one repeat of it took.

        Each is repeated for about `run_ns`, the length of the model's run, so that it is as likely as the
        model to lose the processor. This displaces the model from the caches, so warm it up afterwards.
        """
        stretch_ns = min(max(run_ns, _SHORTEST_NS), _LONGEST_NS)
        for name, work in self._parts.items():
            work()
            repeats, elapsed_ns, start_ns = 0, 0, perf_counter_ns()
            while elapsed_ns < stretch_ns:
                work()
                repeats, elapsed_ns = repeats + 1, perf_counter_ns() - start_ns
            bus.add_reading(name, Reading(elapsed_ns / repeats, "ns", "Yardstick"))


def _aligned_ones(*shape: int) -> np.typing.NDArray[np.float32]:
    """Return an array that starts on a page, since otherwise its speed would differ between processes."""
    size = int(np.prod(shape))
    spare = np.ones(size + _PAGE_BYTES, np.float32)
    start = -spare.ctypes.data % _PAGE_BYTES // spare.itemsize
    return spare[start : start + size].reshape(shape)
